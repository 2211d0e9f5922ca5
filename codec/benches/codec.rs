//! The codec beside lz4, zstd and memcpy, in chunks of 128 KiB that stream from memory.
//!
//! `BRAID_TENSORS` names a folder whose `.bin` files hold raw tensors. Without it the data is generated.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../src/tests/data.rs"]
mod data;

use std::hint::black_box;
use std::time::Duration;
use std::{env, fs};

use braid_codec::{Backend, Codec};
use criterion::{Bencher, Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use data::Kind;
use nix::time::ClockId;

const CHUNK: usize = 128 << 10;
const GENERATED: usize = 8 * CHUNK;
/// More than the cache that one core sees. The data is repeated up to this length.
const STREAM: usize = 64 << 20;

trait Compressor {
    fn encode(&mut self, input: &[u8], output: &mut [u8]) -> Option<usize>;
    fn decode(&mut self, input: &[u8], output: &mut [u8]);
}

impl Compressor for Codec {
    fn encode(&mut self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        // As in the plugin, a result is only of use if it is shorter.
        Codec::encode(self, input, &mut output[..input.len() - 1])
    }

    fn decode(&mut self, input: &[u8], output: &mut [u8]) {
        Codec::decode(self, input, output).unwrap();
    }
}

struct Lz4;

impl Compressor for Lz4 {
    fn encode(&mut self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        lz4_flex::compress_into(input, output).ok()
    }

    fn decode(&mut self, input: &[u8], output: &mut [u8]) {
        lz4_flex::decompress_into(input, output).unwrap();
    }
}

struct Zstd(zstd::bulk::Compressor<'static>, zstd::bulk::Decompressor<'static>);

impl Compressor for Zstd {
    fn encode(&mut self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        self.0.compress_to_buffer(input, output).ok()
    }

    fn decode(&mut self, input: &[u8], output: &mut [u8]) {
        self.1.decompress_to_buffer(input, output).unwrap();
    }
}

struct Memcpy;

impl Compressor for Memcpy {
    fn encode(&mut self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        output[..input.len()].copy_from_slice(input);
        Some(input.len())
    }

    fn decode(&mut self, input: &[u8], output: &mut [u8]) {
        output.copy_from_slice(input);
    }
}

fn compressors() -> [(&'static str, Box<dyn Compressor>); 4] {
    let zstd = Zstd(zstd::bulk::Compressor::new(1).unwrap(), zstd::bulk::Decompressor::new().unwrap());
    [
        (Backend::fastest().name(), Box::new(Codec::new())),
        ("lz4", Box::new(Lz4)),
        ("zstd-1", Box::new(zstd)),
        ("memcpy", Box::new(Memcpy)),
    ]
}

fn tensors() -> Vec<(String, Vec<u8>)> {
    let Some(folder) = env::var_os("BRAID_TENSORS") else {
        let kinds =
            [Kind::Random, Kind::Fp32, Kind::Bf16, Kind::Autocast(8), Kind::Autocast(6), Kind::Indices];
        let generate =
            |kind: Kind| (format!("{kind:?}"), kind.generate(&mut fastrand::Rng::with_seed(1), GENERATED));
        return kinds.map(generate).into();
    };
    let entries = fs::read_dir(folder).expect("BRAID_TENSORS is the absolute path of a folder");
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "bin"));
    paths.sort();
    paths
        .iter()
        .map(|path| (path.file_stem().unwrap().display().to_string(), fs::read(path).unwrap()))
        .collect()
}

/// By the thread's own clock, so that a busy machine changes little.
fn time(bencher: &mut Bencher, mut work: impl FnMut()) {
    let now = || Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
    bencher.iter_custom(|iterations| {
        let start = now();
        (0..iterations).for_each(|_| work());
        now() - start
    });
}

/// As on a connection, the chunk streams from or to memory, and its encoding is in one reused buffer.
fn compare(criterion: &mut Criterion) {
    for (name, tensor) in tensors() {
        let chunks = tensor.as_chunks::<CHUNK>().0;
        assert!(!chunks.is_empty(), "{name} is shorter than a chunk");
        let mut stream: Vec<_> = chunks.iter().cycle().take(STREAM / CHUNK).copied().collect();
        let mut buffer = vec![0; 2 * CHUNK];
        let mut group = criterion.benchmark_group(&name);
        group.throughput(Throughput::BytesDecimal(STREAM as u64)).sampling_mode(SamplingMode::Flat);

        for (compressor_name, mut compressor) in compressors() {
            let encode =
                |chunk: &[u8; CHUNK]| compressor.encode(chunk, &mut buffer).map(|end| buffer[..end].to_vec());
            let encoded: Vec<_> = chunks.iter().map(encode).collect();
            let bytes: usize = encoded.iter().map(|it| it.as_ref().map_or(CHUNK, Vec::len)).sum();
            println!("{name}/{compressor_name}: size {:.3}", bytes as f64 / (chunks.len() * CHUNK) as f64);

            group.bench_function(format!("{compressor_name}/encode"), |bencher| {
                time(bencher, || {
                    for chunk in &stream {
                        black_box(compressor.encode(chunk, &mut buffer));
                    }
                });
            });
            // A chunk that did not shrink is sent as it is, and there is nothing to time.
            let Some(encoded) = encoded.into_iter().collect::<Option<Vec<_>>>() else { continue };
            group.bench_function(format!("{compressor_name}/decode"), |bencher| {
                time(bencher, || {
                    for (packed, chunk) in encoded.iter().cycle().zip(&mut stream) {
                        compressor.decode(packed, chunk);
                    }
                });
            });
            assert!(stream.iter().zip(chunks.iter().cycle()).all(|(found, due)| found == due));
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1));
    targets = compare
}
criterion_main!(benches);
