//! NEON, with two registers to a vector.

use std::arch::aarch64::*;
use std::arch::asm;

use super::bit_operators;
use super::shuffles::{COMPRESS, EXPAND};
use crate::DecodeError;
use crate::chunk::{self, Scratch};
use crate::vector::{Bytes, Row, Vector};

#[target_feature(enable = "neon")]
pub(super) fn encode(scratch: &mut Scratch, input: &[u8], output: &mut [u8]) -> Option<usize> {
    chunk::encode::<Neon>(scratch, input, output)
}

#[target_feature(enable = "neon")]
pub(super) fn decode(scratch: &mut Scratch, input: &[u8], output: &mut [u8]) -> Result<(), DecodeError> {
    chunk::decode::<Neon>(scratch, input, output)
}

/// Private, so that its methods run only under the two functions above.
#[derive(Clone, Copy)]
struct Neon(uint16x8_t, uint16x8_t);

/// Calls intrinsics that touch no memory.
macro_rules! neon {
    ($intrinsics:expr) => {
        // SAFETY: `Neon` is used only under `encode` and `decode`, whose callers have detected NEON.
        unsafe { $intrinsics }
    };
}

/// Applies an intrinsic to the first registers of its operands, and then to the second.
macro_rules! both {
    ($intrinsic:ident, $($operand:expr),+) => {
        neon!(Neon($intrinsic($($operand.0),+), $intrinsic($($operand.1),+)))
    };
}

bit_operators!(Neon, |a, b| both!(vandq_u16, a, b), both!(vorrq_u16, a, b), both!(veorq_u16, a, b));

#[inline(always)]
fn shuffle(register: uint16x8_t, indices: &[u8; 16]) -> uint16x8_t {
    // SAFETY: NEON was detected, and the reference covers the 16 bytes that are read.
    let indices = unsafe { vld1q_u8(indices.as_ptr()) };
    neon!(vreinterpretq_u16_u8(vqtbl1q_u8(vreinterpretq_u8_u16(register), indices)))
}

#[inline(always)]
fn reverse_bits(register: uint16x8_t) -> uint16x8_t {
    neon!(vreinterpretq_u16_u8(vrev16q_u8(vrbitq_u8(vreinterpretq_u8_u16(register)))))
}

#[inline(always)]
fn transpose_words(a: uint16x8_t, b: uint16x8_t) -> (uint16x8_t, uint16x8_t) {
    let words = neon!(vtrnq_u32(vreinterpretq_u32_u16(a), vreinterpretq_u32_u16(b)));
    neon!((vreinterpretq_u16_u32(words.0), vreinterpretq_u16_u32(words.1)))
}

impl Neon {
    /// Shifts left, or right if `bits` is negative.
    #[inline(always)]
    fn shift(self, bits: i16) -> Self {
        neon!(Self(vshlq_u16(self.0, vdupq_n_s16(bits)), vshlq_u16(self.1, vdupq_n_s16(bits))))
    }
}

impl Vector for Neon {
    #[inline(always)]
    fn splat(value: u16) -> Self {
        neon!(Self(vdupq_n_u16(value), vdupq_n_u16(value)))
    }

    #[inline(always)]
    fn load(row: &Row) -> Self {
        // SAFETY: NEON was detected, and the reference covers the 32 bytes that are read.
        let registers = unsafe { vld1q_u16_x2(row.as_ptr()) };
        Self(registers.0, registers.1)
    }

    #[inline(always)]
    fn store(self, row: &mut Row) {
        // SAFETY: NEON was detected, and the reference covers the 32 bytes that are written.
        unsafe { vst1q_u16_x2(row.as_mut_ptr(), uint16x8x2_t(self.0, self.1)) }
    }

    #[inline(always)]
    fn read(bytes: &Bytes) -> Self {
        // SAFETY: as for `load`.
        let registers = unsafe { vld1q_u8_x2(bytes.as_ptr()) };
        both!(vreinterpretq_u16_u8, registers)
    }

    #[inline(always)]
    fn write(self, bytes: &mut Bytes) {
        let registers = neon!(uint8x16x2_t(vreinterpretq_u8_u16(self.0), vreinterpretq_u8_u16(self.1)));
        // SAFETY: as for `store`.
        unsafe { vst1q_u8_x2(bytes.as_mut_ptr(), registers) }
    }

    #[inline(always)]
    fn prefetch(address: *const Bytes) {
        // SAFETY: a prefetch never faults. Its intrinsic is not stable yet.
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        both!(vaddq_u16, self, other)
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        both!(vsubq_u16, self, other)
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        both!(vmulq_u16, self, other)
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        both!(vminq_u16, self, other)
    }

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        self.shift(bits as i16)
    }

    #[inline(always)]
    fn shr(self, bits: u32) -> Self {
        self.shift(-(bits as i16))
    }

    #[inline(always)]
    fn reverse_bits(self) -> Self {
        Self(reverse_bits(self.0), reverse_bits(self.1))
    }

    #[inline(always)]
    fn equals(self, other: Self) -> Self {
        both!(vceqq_u16, self, other)
    }

    #[inline(always)]
    fn negative(self) -> Self {
        both!(vtstq_u16, self, Self::splat(1 << 15))
    }

    #[inline(always)]
    fn mask(self) -> u16 {
        (self & Self::load(&crate::vector::LANE_BIT)).sum()
    }

    #[inline(always)]
    fn sum(self) -> u16 {
        neon!(vaddvq_u16(vaddq_u16(self.0, self.1)))
    }

    #[inline(always)]
    fn transpose_lanes(self, other: Self) -> (Self, Self) {
        (both!(vtrn1q_u16, self, other), both!(vtrn2q_u16, self, other))
    }

    #[inline(always)]
    fn transpose_words(self, other: Self) -> (Self, Self) {
        let (first, second) = (transpose_words(self.0, other.0), transpose_words(self.1, other.1));
        (Self(first.0, second.0), Self(first.1, second.1))
    }

    #[inline(always)]
    fn compress(self, mask: u16, row: &mut Row) {
        let [low, high] = mask.to_le_bytes();
        let start = row.as_mut_ptr();
        // SAFETY: NEON was detected. Each store covers 8 of the row's 16 values, from at most the 8th.
        unsafe {
            vst1q_u16(start, shuffle(self.0, COMPRESS.of(low)));
            vst1q_u16(start.add(low.count_ones() as usize), shuffle(self.1, COMPRESS.of(high)));
        }
    }

    #[inline(always)]
    fn expand(mask: u16, row: &Row) -> Self {
        let [low, high] = mask.to_le_bytes();
        let start = row.as_ptr();
        // SAFETY: NEON was detected. Each load covers 8 of the row's 16 values, from at most the 8th.
        let packed = unsafe { (vld1q_u16(start), vld1q_u16(start.add(low.count_ones() as usize))) };
        Self(shuffle(packed.0, EXPAND.of(low)), shuffle(packed.1, EXPAND.of(high)))
    }
}
