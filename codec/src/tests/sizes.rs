use fastrand::Rng;

use super::data::Kind;
use super::seeds;
use crate::Codec;

const CHUNK: usize = 128 * 1024;

#[test]
fn each_kind_of_tensor_shrinks() {
    let (mut codec, mut output) = (Codec::new(), vec![0; CHUNK - 1]);
    for (kind, most) in [
        (Kind::Constant, 0.001),
        (Kind::Fp32, 0.86),
        (Kind::Bf16, 0.71),
        (Kind::Autocast(1), 0.36),
        (Kind::Autocast(8), 0.56),
        (Kind::Autocast(6), 0.68),
        (Kind::Autocast(7), 0.72),
        (Kind::Counts, 0.30),
        (Kind::Indices, 0.28),
        (Kind::LowLatency, 0.36),
        (Kind::Sparse, 0.29),
        (Kind::Rows, 0.07),
    ] {
        let length = codec.encode(&kind.generate(&mut Rng::with_seed(1), CHUNK), &mut output);
        let ratio = length.map_or(1.0, |length| length as f64 / CHUNK as f64);
        assert!(ratio <= most, "{kind:?} came to {ratio}");
    }
}

#[test]
fn a_short_low_latency_message_loses_its_flags() {
    let input = Kind::LowLatency.generate(&mut Rng::with_seed(1), 1024);
    let length = Codec::new().encode(&input, &mut [0; 1023]).unwrap();
    assert!(length < 512, "{length}");
}

#[test]
fn random_bytes_are_refused_before_anything_is_written() {
    let (mut codec, mut output) = (Codec::new(), vec![0xaa; CHUNK - 1]);
    for seed in seeds(20) {
        let input = Kind::Random.generate(&mut Rng::with_seed(seed), CHUNK);
        assert_eq!(codec.encode(&input, &mut output), None);
        assert!(output.iter().all(|&byte| byte == 0xaa), "seed {seed}");
    }
}

#[test]
fn a_random_start_does_not_hide_the_rest() {
    let mut input = Kind::Random.generate(&mut Rng::with_seed(1), CHUNK / 2);
    input.extend(Kind::Bf16.generate(&mut Rng::with_seed(2), CHUNK / 2));
    let length = Codec::new().encode(&input, &mut vec![0; CHUNK - 1]).unwrap();
    assert!(length < CHUNK * 86 / 100, "{length}");
}
