//! The wire's checksum: XXH3, and for a long input a tree of it over four quarters.
//!
//! A send's buffer is in no cache, and a processor fetches four streams of memory half again as fast as one.

#[cfg(target_arch = "x86_64")]
mod avx2;

use twox_hash::XxHash3_64;

const LANES: usize = 4;
/// What XXH3 takes at a time. A lane holds whole ones.
const STRIPE_BYTES: usize = 64;
/// A lane of less than a page is over before the prefetcher has found it.
const SMALLEST_TREE: usize = LANES * 4096;

/// The low half of the hash, as RocksDB takes it. It is over twice as fast as CRC32C on processors without
/// wide carry-less multiplication.
pub fn checksum(bytes: &[u8]) -> [u8; 4] {
    let hash = if bytes.len() < SMALLEST_TREE { XxHash3_64::oneshot(bytes) } else { hash_tree(bytes) };
    (hash as u32).to_le_bytes()
}

fn hash_tree(bytes: &[u8]) -> u64 {
    let len = bytes.len() / LANES / STRIPE_BYTES * STRIPE_BYTES;
    let mut leaves = [XxHash3_64::oneshot(&bytes[LANES * len..]); LANES + 1];
    leaves[..LANES].copy_from_slice(&hash_lanes(std::array::from_fn(|lane| &bytes[lane * len..][..len])));
    XxHash3_64::oneshot(leaves.map(u64::to_le_bytes).as_flattened())
}

fn hash_lanes(lanes: [&[u8]; LANES]) -> [u64; LANES] {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { avx2::hash_lanes(lanes) };
    }
    lanes.map(XxHash3_64::oneshot)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        bytes
    }

    /// By the rule in `docs/wire.md`, with the reference library, xxHash 0.8.4.
    #[test]
    fn the_values_on_the_wire_are_the_documented_ones() {
        let bytes: Vec<_> = (0..251).cycle().take(100_000).collect();
        let values = [0, 24, 16_383, 16_384, 100_000].map(|len| u32::from_le_bytes(checksum(&bytes[..len])));
        assert_eq!(values, [0x38d3_94c2, 0xa3b5_397a, 0x1f5a_ec47, 0xb960_2ec2, 0xe512_5b56]);
    }

    /// Ranks on different processors must agree.
    #[test]
    fn lanes_in_lockstep_hash_as_the_crate_does_one_by_one() {
        let bytes = noise(2 << 20);
        let lengths = (SMALLEST_TREE / LANES..10_000).step_by(STRIPE_BYTES).chain([64 << 10, 256 << 10]);
        for (misalignment, len) in lengths.enumerate() {
            let lanes = std::array::from_fn(|lane| &bytes[misalignment + lane * len..][..len]);
            assert_eq!(hash_lanes(lanes), lanes.map(XxHash3_64::oneshot), "{len} bytes");
        }
    }

    #[test]
    fn every_byte_counts_and_so_does_the_order_of_the_lanes() {
        for len in [SMALLEST_TREE - 1, SMALLEST_TREE, SMALLEST_TREE + LANES * STRIPE_BYTES - 1] {
            let mut bytes = noise(len);
            let intact = checksum(&bytes);
            for at in 0..len {
                bytes[at] ^= 1 << (at % 8);
                assert_ne!(checksum(&bytes), intact, "byte {at} of {len}");
                bytes[at] ^= 1 << (at % 8);
            }
            bytes[..SMALLEST_TREE / 2].rotate_left(SMALLEST_TREE / LANES);
            assert_ne!(checksum(&bytes), intact);
        }
    }
}
