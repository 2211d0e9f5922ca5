//! The reference: each operation lane by lane, in safe Rust.

use std::array::from_fn;

use super::bit_operators;
use crate::vector::{Bytes, LANES, Row, Vector};

#[derive(Clone, Copy)]
pub(super) struct Portable(Row);

impl Portable {
    fn zip(self, other: Self, operation: impl Fn(u16, u16) -> u16) -> Self {
        Self(from_fn(|lane| operation(self.0[lane], other.0[lane])))
    }

    /// Exchanges the odd groups of `group` lanes in `self` with the even ones in `other`.
    fn transpose(mut self, mut other: Self, group: usize) -> (Self, Self) {
        for even in (0..LANES).step_by(2 * group) {
            self.0[even + group..][..group].swap_with_slice(&mut other.0[even..][..group]);
        }
        (self, other)
    }
}

fn lanes_of(mask: u16) -> impl Iterator<Item = usize> {
    (0..LANES).filter(move |lane| mask >> lane & 1 == 1)
}

fn all_ones_if(condition: bool) -> u16 {
    if condition { u16::MAX } else { 0 }
}

bit_operators!(Portable, |a, b| a.zip(b, |a, b| a & b), a.zip(b, |a, b| a | b), a.zip(b, |a, b| a ^ b));

impl Vector for Portable {
    fn splat(value: u16) -> Self {
        Self([value; LANES])
    }

    fn load(row: &Row) -> Self {
        Self(*row)
    }

    fn store(self, row: &mut Row) {
        *row = self.0;
    }

    fn read(bytes: &Bytes) -> Self {
        Self(from_fn(|lane| u16::from_le_bytes([bytes[2 * lane], bytes[2 * lane + 1]])))
    }

    fn write(self, bytes: &mut Bytes) {
        bytes.copy_from_slice(self.0.map(u16::to_le_bytes).as_flattened());
    }

    fn add(self, other: Self) -> Self {
        self.zip(other, u16::wrapping_add)
    }

    fn sub(self, other: Self) -> Self {
        self.zip(other, u16::wrapping_sub)
    }

    fn mul(self, other: Self) -> Self {
        self.zip(other, u16::wrapping_mul)
    }

    fn min(self, other: Self) -> Self {
        self.zip(other, Ord::min)
    }

    fn shl(self, bits: u32) -> Self {
        Self(self.0.map(|value| value.unbounded_shl(bits)))
    }

    fn shr(self, bits: u32) -> Self {
        Self(self.0.map(|value| value.unbounded_shr(bits)))
    }

    fn reverse_bits(self) -> Self {
        Self(self.0.map(u16::reverse_bits))
    }

    fn equals(self, other: Self) -> Self {
        self.zip(other, |a, b| all_ones_if(a == b))
    }

    fn negative(self) -> Self {
        Self(self.0.map(|value| all_ones_if(value.cast_signed() < 0)))
    }

    fn mask(self) -> u16 {
        (0..LANES).fold(0, |mask, lane| mask | self.0[lane] & 1 << lane)
    }

    fn sum(self) -> u16 {
        self.0.into_iter().fold(0, u16::wrapping_add)
    }

    fn transpose_lanes(self, other: Self) -> (Self, Self) {
        self.transpose(other, 1)
    }

    fn transpose_words(self, other: Self) -> (Self, Self) {
        self.transpose(other, 2)
    }

    fn compress(self, mask: u16, row: &mut Row) {
        for (slot, lane) in row.iter_mut().zip(lanes_of(mask)) {
            *slot = self.0[lane];
        }
    }

    fn expand(mask: u16, row: &Row) -> Self {
        let mut lanes = [0; LANES];
        for (value, lane) in row.iter().zip(lanes_of(mask)) {
            lanes[lane] = *value;
        }
        Self(lanes)
    }
}
