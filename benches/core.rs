//! The protocol core's own cost, with no kernel: framing, scheduling, and a post-to-done cycle.

#[path = "../tests/simulator/driver.rs"]
pub mod driver;
#[path = "../tests/allocation/hollow.rs"]
mod hollow;
#[path = "../tests/allocation/pair.rs"]
mod pair;

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use nccl_net_braid::protocol::Features;
use nccl_net_braid::protocol::frame::{Chunk, Frame};
use pair::Pair;

fn framing(criterion: &mut Criterion) {
    let frame = Frame::Data(Chunk {
        message: 7,
        total: 1 << 20,
        offset: 4096,
        len: 65536,
        ring_at: 0,
        wants_ack: true,
    });
    criterion.bench_function("framing/encode and decode", |it| {
        it.iter(|| Frame::decode(&black_box(frame).encode()))
    });
}

fn scheduling(criterion: &mut Criterion) {
    for flows in [1, 8] {
        let mut pair = Pair::new(Features::ALL, flows);
        criterion.bench_function(&format!("scheduling/1 MiB over {flows} flows"), |it| {
            it.iter(|| pair.transfer(1 << 20))
        });
    }
}

fn post_to_done(criterion: &mut Criterion) {
    for size in [8, 4 << 10, 128 << 10] {
        let mut pair = Pair::new(Features::ALL, 1);
        criterion.bench_function(&format!("post to done/{size} bytes"), |it| it.iter(|| pair.transfer(size)));
    }
}

criterion_group!(benches, framing, scheduling, post_to_done);
criterion_main!(benches);
