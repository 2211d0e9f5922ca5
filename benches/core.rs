//! The protocol core's own cost, with no kernel: framing, scheduling, and a post-to-done cycle.

#[path = "../tests/simulator/driver.rs"]
pub mod driver;
#[path = "../tests/allocation/hollow.rs"]
pub mod hollow;
#[path = "../tests/allocation/pair.rs"]
mod pair;

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use nccl_net_braid::protocol::MAX_CHUNK;
use nccl_net_braid::protocol::wire::frame::{Ask, Chunk, Frame};
use nccl_net_braid::protocol::wire::record::Records;
use pair::Pair;
use twox_hash::XxHash3_64;

fn framing(criterion: &mut Criterion) {
    let chunk = Chunk { message: 7, total: 1 << 20, offset: 4096, len: 65536 };
    let frame = Frame::Data { chunk, wire_len: chunk.len, ask: Ask::AT_ONCE };
    criterion.bench_function("framing/encode and decode", |it| {
        it.iter(|| Frame::decode(&black_box(frame).encode()))
    });
}

fn protection(criterion: &mut Criterion) {
    let (mut group, mut payload) = (criterion.benchmark_group("protection"), vec![7; MAX_CHUNK]);
    group.throughput(Throughput::Bytes(MAX_CHUNK as u64));
    for (name, records) in [("checksum", Records::clear(true)), ("encryption", Records::encrypted(&[1; _]))] {
        group.bench_function(name, |it| it.iter(|| records.seal_payload(black_box(&mut payload))));
    }
}

/// A send's buffer is in no cache, and this much is more than any holds.
const COLD_BYTES: usize = 1 << 30;

fn cold_checksums(criterion: &mut Criterion) {
    let (mut group, memory) = (criterion.benchmark_group("checksum of cold memory"), vec![7; COLD_BYTES]);
    let mut chunks = memory.chunks(MAX_CHUNK).cycle();
    group.throughput(Throughput::Bytes(MAX_CHUNK as u64));
    group.bench_function("four lanes", |it| it.iter(|| chunks.next().map(Records::checksum)));
    group.bench_function("plain XXH3", |it| it.iter(|| chunks.next().map(XxHash3_64::oneshot)));
}

fn scheduling(criterion: &mut Criterion) {
    for flows in [1, 8] {
        let mut pair = Pair::new(flows);
        criterion.bench_function(&format!("scheduling/1 MiB over {flows} flows"), |it| {
            it.iter(|| pair.transfer(1 << 20))
        });
    }
}

fn post_to_done(criterion: &mut Criterion) {
    for size in [8, 4 << 10, 128 << 10] {
        let mut pair = Pair::new(1);
        criterion.bench_function(&format!("post to done/{size} bytes"), |it| it.iter(|| pair.transfer(size)));
    }
}

criterion_group!(benches, framing, protection, cold_checksums, scheduling, post_to_done);
criterion_main!(benches);
