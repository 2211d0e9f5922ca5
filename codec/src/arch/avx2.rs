//! AVX2. It uses no `pext`, which is slow before Zen 3, and no shuffle across a register's halves.

use std::arch::x86_64::*;

use super::bit_operators;
use super::shuffles::{COMPRESS, EXPAND};
use crate::DecodeError;
use crate::chunk::{self, Scratch};
use crate::vector::{Bytes, Row, Vector};

#[target_feature(enable = "avx2,popcnt")]
pub(super) fn encode(scratch: &mut Scratch, input: &[u8], output: &mut [u8]) -> Option<usize> {
    chunk::encode::<Avx2>(scratch, input, output)
}

#[target_feature(enable = "avx2,popcnt")]
pub(super) fn decode(scratch: &mut Scratch, input: &[u8], output: &mut [u8]) -> Result<(), DecodeError> {
    chunk::decode::<Avx2>(scratch, input, output)
}

/// Private, so that its methods run only under the two functions above.
#[derive(Clone, Copy)]
struct Avx2(__m256i);

/// Calls intrinsics that touch no memory.
macro_rules! avx2 {
    ($intrinsics:expr) => {
        // SAFETY: `Avx2` is used only under `encode` and `decode`, whose callers have detected AVX2.
        unsafe { $intrinsics }
    };
}

bit_operators!(
    Avx2,
    |a, b| Avx2(avx2!(_mm256_and_si256(a.0, b.0))),
    Avx2(avx2!(_mm256_or_si256(a.0, b.0))),
    Avx2(avx2!(_mm256_xor_si256(a.0, b.0)))
);

impl Avx2 {
    #[inline(always)]
    fn from_halves(low: &[u8; 16], high: &[u8; 16]) -> Self {
        // SAFETY: AVX2 was detected, and each reference covers the 16 bytes that are read.
        Self(unsafe { _mm256_loadu2_m128i(high.as_ptr().cast(), low.as_ptr().cast()) })
    }

    /// Looks up each byte of `indices` in the same half of `self`.
    #[inline(always)]
    fn shuffle(self, indices: Self) -> Self {
        Self(avx2!(_mm256_shuffle_epi8(self.0, indices.0)))
    }
}

impl Vector for Avx2 {
    #[inline(always)]
    fn splat(value: u16) -> Self {
        Self(avx2!(_mm256_set1_epi16(value.cast_signed())))
    }

    #[inline(always)]
    fn load(row: &Row) -> Self {
        // SAFETY: AVX2 was detected, and the reference covers the 32 bytes that are read.
        Self(unsafe { _mm256_loadu_si256(row.as_ptr().cast()) })
    }

    #[inline(always)]
    fn store(self, row: &mut Row) {
        // SAFETY: AVX2 was detected, and the reference covers the 32 bytes that are written.
        unsafe { _mm256_storeu_si256(row.as_mut_ptr().cast(), self.0) }
    }

    #[inline(always)]
    fn read(bytes: &Bytes) -> Self {
        // SAFETY: as for `load`.
        Self(unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) })
    }

    #[inline(always)]
    fn write(self, bytes: &mut Bytes) {
        // SAFETY: as for `store`.
        unsafe { _mm256_storeu_si256(bytes.as_mut_ptr().cast(), self.0) }
    }

    #[inline(always)]
    fn prefetch(address: *const Bytes) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(avx2!(_mm256_add_epi16(self.0, other.0)))
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self(avx2!(_mm256_sub_epi16(self.0, other.0)))
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self(avx2!(_mm256_mullo_epi16(self.0, other.0)))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(avx2!(_mm256_min_epu16(self.0, other.0)))
    }

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        Self(avx2!(_mm256_sll_epi16(self.0, _mm_cvtsi32_si128(bits.cast_signed()))))
    }

    #[inline(always)]
    fn shr(self, bits: u32) -> Self {
        Self(avx2!(_mm256_srl_epi16(self.0, _mm_cvtsi32_si128(bits.cast_signed()))))
    }

    #[inline(always)]
    fn reverse_bits(self) -> Self {
        const REVERSED_NIBBLES: &[u8; 16] = &[0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15];
        const SWAP_BYTES: &[u8; 16] = &[1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14];
        let reversed = Self::from_halves(REVERSED_NIBBLES, REVERSED_NIBBLES);
        let nibbles = Self::splat(0x0f0f);
        let bytes = reversed.shl(4).shuffle(self & nibbles) | reversed.shuffle(self.shr(4) & nibbles);
        bytes.shuffle(Self::from_halves(SWAP_BYTES, SWAP_BYTES))
    }

    #[inline(always)]
    fn equals(self, other: Self) -> Self {
        Self(avx2!(_mm256_cmpeq_epi16(self.0, other.0)))
    }

    #[inline(always)]
    fn negative(self) -> Self {
        Self(avx2!(_mm256_srai_epi16::<15>(self.0)))
    }

    #[inline(always)]
    fn mask(self) -> u16 {
        let (low, high) = avx2!((_mm256_castsi256_si128(self.0), _mm256_extracti128_si256::<1>(self.0)));
        avx2!(_mm_movemask_epi8(_mm_packs_epi16(low, high))) as u16
    }

    #[inline(always)]
    fn sum(self) -> u16 {
        self.lanes().into_iter().fold(0, u16::wrapping_add)
    }

    #[inline(always)]
    fn transpose_lanes(self, other: Self) -> (Self, Self) {
        const ODD: i32 = 0b1010_1010;
        let even = avx2!(_mm256_blend_epi16::<ODD>(self.0, _mm256_slli_epi32::<16>(other.0)));
        let odd = avx2!(_mm256_blend_epi16::<ODD>(_mm256_srli_epi32::<16>(self.0), other.0));
        (Self(even), Self(odd))
    }

    #[inline(always)]
    fn transpose_words(self, other: Self) -> (Self, Self) {
        const ODD: i32 = 0b1010_1010;
        let even = avx2!(_mm256_blend_epi32::<ODD>(self.0, _mm256_slli_epi64::<32>(other.0)));
        let odd = avx2!(_mm256_blend_epi32::<ODD>(_mm256_srli_epi64::<32>(self.0), other.0));
        (Self(even), Self(odd))
    }

    #[inline(always)]
    fn compress(self, mask: u16, row: &mut Row) {
        let [low, high] = mask.to_le_bytes();
        let packed = self.shuffle(Self::from_halves(COMPRESS.of(low), COMPRESS.of(high)));
        let start = row.as_mut_ptr();
        // SAFETY: AVX2 was detected. Each store covers 8 of the row's 16 values, from at most the 8th.
        unsafe {
            _mm_storeu_si128(start.cast(), _mm256_castsi256_si128(packed.0));
            let second = start.add(low.count_ones() as usize);
            _mm_storeu_si128(second.cast(), _mm256_extracti128_si256::<1>(packed.0));
        }
    }

    #[inline(always)]
    fn expand(mask: u16, row: &Row) -> Self {
        let [low, high] = mask.to_le_bytes();
        let start = row.as_ptr();
        // SAFETY: AVX2 was detected. Each load covers 8 of the row's 16 values, from at most the 8th.
        let packed =
            unsafe { _mm256_loadu2_m128i(start.add(low.count_ones() as usize).cast(), start.cast()) };
        Self(packed).shuffle(Self::from_halves(EXPAND.of(low), EXPAND.of(high)))
    }
}
