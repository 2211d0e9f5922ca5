//! These are unit tests so that CI also runs them on aarch64, where the fastest back end is NEON.

mod damage;
mod data;
mod round_trip;
mod sizes;

use crate::Codec;

/// Seeds for the property tests: `BRAID_SEEDS=0..100000` runs more, and a failure names its seed.
fn seeds(default: u64) -> std::ops::Range<u64> {
    let Ok(text) = std::env::var("BRAID_SEEDS") else { return 0..default };
    let (first, end) = text.split_once("..").expect("BRAID_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Encodes into a buffer that has room for any input.
fn encode(codec: &mut Codec, input: &[u8]) -> Vec<u8> {
    let mut output = vec![0; 2 * input.len() + 128];
    let length = codec.encode(input, &mut output).expect("room for anything");
    output.truncate(length);
    output
}
