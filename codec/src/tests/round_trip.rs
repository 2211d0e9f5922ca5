use fastrand::Rng;

use super::data::{Kind, mixture};
use super::{encode, seeds};
use crate::{Backend, Codec, DecodeError, MAX_INPUT};

/// The codecs are kept from one input to the next, so that stale scratch memory would show.
struct Codecs([Codec; 2]);

impl Codecs {
    fn new() -> Self {
        Self([Codec::with_backend(Backend::PORTABLE), Codec::new()])
    }

    /// Both back ends write the same bytes and restore the input, with every buffer at `offset`.
    fn check(&mut self, input: &[u8], offset: usize, case: &str) {
        let shifted = |bytes: &[u8]| [&vec![0; offset], bytes].concat();
        let expected = encode(&mut self.0[0], input);
        let mut packed = shifted(&vec![0xaa; expected.len().max(input.len())]);
        let length = self.0[1].encode(&shifted(input)[offset..], &mut packed[offset..]);
        assert_eq!(length, Some(expected.len()), "{case}");
        let packed = &packed[offset..][..expected.len()];
        assert!(packed == expected, "the back ends differ on {case}");
        for codec in &mut self.0 {
            let mut output = vec![0xaa; offset + input.len()];
            assert_eq!(codec.decode(packed, &mut output[offset..]), Ok(()), "{case}");
            assert!(output[offset..] == *input, "{codec:?} changed {case}");
        }
    }
}

#[test]
fn every_short_length_at_every_alignment() {
    let (mut codecs, mut rng) = (Codecs::new(), Rng::with_seed(1));
    for length in 0..=260 {
        let input = mixture(&mut rng, length);
        for offset in 0..32 {
            codecs.check(&input, offset, &format!("{length} bytes at {offset}"));
        }
    }
}

#[test]
fn mixtures_of_any_length() {
    let mut codecs = Codecs::new();
    for seed in seeds(400) {
        let mut rng = Rng::with_seed(seed);
        let longest = 1 << rng.u32(8..=16);
        let length = rng.usize(..longest);
        codecs.check(&mixture(&mut rng, length), rng.usize(..64), &format!("seed {seed}"));
    }
}

#[test]
fn the_longest_chunk_and_no_longer() {
    let (mut codecs, mut rng) = (Codecs::new(), Rng::with_seed(2));
    for kind in [Kind::Constant, Kind::Rows, Kind::Bf16] {
        codecs.check(&kind.generate(&mut rng, MAX_INPUT), 0, &format!("{kind:?}"));
    }
    let mut longer = vec![0; MAX_INPUT + 1];
    assert_eq!(Codec::new().encode(&longer, &mut [0; 4096]), None);
    assert_eq!(Codec::new().decode(&[0, 0], &mut longer), Err(DecodeError::TooLong));
}

#[test]
fn an_output_is_refused_only_when_it_is_too_short() {
    let (mut codec, mut rng) = (Codec::new(), Rng::with_seed(3));
    for kind in [Kind::Rows, Kind::Autocast(6), Kind::Sparse, Kind::LowLatency] {
        let input = kind.generate(&mut rng, 12_345);
        let expected = encode(&mut codec, &input);
        let mut output = vec![0; expected.len()];
        for room in (0..expected.len()).rev().step_by(31) {
            assert_eq!(codec.encode(&input, &mut output[..room]), None, "{kind:?} in {room}");
        }
        assert_eq!(codec.encode(&input, &mut output), Some(expected.len()));
        assert!(output == expected);
    }
}

#[test]
fn a_codec_moves_between_threads() {
    let mut codec = Codec::default();
    let packed = std::thread::spawn(move || encode(&mut codec, &[7; 1000])).join().unwrap();
    let mut output = [0; 1000];
    Codec::default().decode(&packed, &mut output).unwrap();
    assert_eq!(output, [7; 1000]);
}
