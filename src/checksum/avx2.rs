//! Multi-buffer XXH3-64: several inputs in lockstep, in the terms of the algorithm's specification.

use std::arch::x86_64::{
    __m256i, _mm256_add_epi64, _mm256_mul_epu32, _mm256_set1_epi64x, _mm256_shuffle_epi32, _mm256_slli_epi64,
    _mm256_srli_epi64, _mm256_xor_si256,
};

use twox_hash::xxhash3_64::{RawHasher, SecretBuffer};

use super::{LANES, STRIPE_BYTES};

const PRIME32: [u64; 3] = [0x9e37_79b1, 0x85eb_ca77, 0xc2b2_ae3d];
const PRIME64: [u64; 5] = [
    0x9e37_79b1_85eb_ca87,
    0xc2b2_ae3d_27d4_eb4f,
    0x1656_67b1_9e37_79f9,
    0x85eb_ca77_c2b2_ae63,
    0x27d4_eb2f_1656_67c5,
];
const PRIME_MX1: u64 = 0x1656_6791_9e37_79f9;
const INITIAL: [u64; 8] =
    [PRIME32[2], PRIME64[0], PRIME64[1], PRIME64[2], PRIME64[3], PRIME32[1], PRIME64[4], PRIME32[0]];
const STRIPES_PER_BLOCK: usize = 16;
/// Offsets into the secret: from one stripe to the next, and for the last stripe, a scramble and the merge.
const SECRET_STEP: usize = 8;
const SECRET_LAST: usize = 121;
const SECRET_SCRAMBLE: usize = 128;
const SECRET_MERGE: usize = 11;

type Stripe = [__m256i; 2];

/// The lanes have one length, in whole stripes, and above the 240 bytes up to which XXH3 works otherwise.
#[target_feature(enable = "avx2")]
pub fn hash_lanes(lanes: [&[u8]; LANES]) -> [u64; LANES] {
    let secret = RawHasher::new(SecretBuffer::default()).into_secret();
    let (len, last) = (lanes[0].len(), lanes[0].len() / STRIPE_BYTES - 1);
    let mut accumulators = [load(INITIAL.map(u64::to_le_bytes).as_flattened()); LANES];
    for stripe in 0..=last {
        if stripe > 0 && stripe % STRIPES_PER_BLOCK == 0 {
            for accumulator in &mut accumulators {
                scramble(accumulator, load(&secret[SECRET_SCRAMBLE..]));
            }
        }
        let offset = if stripe == last { SECRET_LAST } else { stripe % STRIPES_PER_BLOCK * SECRET_STEP };
        let key = load(&secret[offset..]);
        for (accumulator, lane) in accumulators.iter_mut().zip(lanes) {
            accumulate(accumulator, load(&lane[stripe * STRIPE_BYTES..]), key);
        }
    }
    accumulators.map(|accumulator| merge(words(accumulator), words(load(&secret[SECRET_MERGE..])), len))
}

fn load(bytes: &[u8]) -> Stripe {
    // SAFETY: any 64 bytes are two valid vectors.
    unsafe {
        std::mem::transmute::<[u8; STRIPE_BYTES], Stripe>(*bytes.first_chunk().expect("a whole stripe"))
    }
}

fn words(stripe: Stripe) -> [u64; 8] {
    // SAFETY: any 64 bytes are eight valid integers.
    unsafe { std::mem::transmute(stripe) }
}

#[target_feature(enable = "avx2")]
fn accumulate(accumulator: &mut Stripe, stripe: Stripe, key: Stripe) {
    const SWAP_NEIGHBOURS: i32 = 0b01_00_11_10;
    for half in 0..2 {
        let keyed = _mm256_xor_si256(stripe[half], key[half]);
        let product = _mm256_mul_epu32(keyed, _mm256_srli_epi64::<32>(keyed));
        let sum = _mm256_add_epi64(product, _mm256_shuffle_epi32::<SWAP_NEIGHBOURS>(stripe[half]));
        accumulator[half] = _mm256_add_epi64(accumulator[half], sum);
    }
}

#[target_feature(enable = "avx2")]
fn scramble(accumulator: &mut Stripe, key: Stripe) {
    let prime = _mm256_set1_epi64x(PRIME32[0] as i64);
    for (half, key) in accumulator.iter_mut().zip(key) {
        let mixed = _mm256_xor_si256(_mm256_xor_si256(*half, _mm256_srli_epi64::<47>(*half)), key);
        let high = _mm256_mul_epu32(_mm256_srli_epi64::<32>(mixed), prime);
        *half = _mm256_add_epi64(_mm256_mul_epu32(mixed, prime), _mm256_slli_epi64::<32>(high));
    }
}

fn merge(accumulator: [u64; 8], key: [u64; 8], len: usize) -> u64 {
    let keyed = |index: usize| u128::from(accumulator[index] ^ key[index]);
    let products = (0..accumulator.len()).step_by(2).map(|index| keyed(index) * keyed(index + 1));
    let folded = products.map(|product| product as u64 ^ (product >> 64) as u64);
    let sum = folded.fold((len as u64).wrapping_mul(PRIME64[0]), u64::wrapping_add);
    let mixed = (sum ^ (sum >> 37)).wrapping_mul(PRIME_MX1);
    mixed ^ (mixed >> 32)
}
