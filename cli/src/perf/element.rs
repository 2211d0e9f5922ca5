//! nccl-tests' data types and reductions, and test values whose result is exact in any order.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use clap::ValueEnum;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum DataType {
    Int8,
    Uint8,
    Int32,
    Uint32,
    Int64,
    Uint64,
    #[value(aliases = ["fp16", "float16", "f16"])]
    Half,
    #[value(aliases = ["fp32", "float32", "f32"])]
    Float,
    #[value(aliases = ["fp64", "float64", "f64"])]
    Double,
    #[value(alias = "bf16")]
    Bfloat16,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Op {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
}

/// At most this many ranks put a telling value into one floating-point sum or product, so that
/// even bfloat16 holds the result exactly.
const CONTRIBUTORS: usize = 8;

trait Element: Pod {
    /// A value made from random `bits`; a neutral one unless this rank `contributes`.
    fn sample(op: Op, bits: u64, contributes: bool) -> Self;
    fn combine(self, other: Self, op: Op) -> Self;
    fn divide(self, ranks: usize) -> Self;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Element for $type {
            fn sample(op: Op, bits: u64, _: bool) -> Self {
                // Odd factors keep a wrapping product from collapsing to zero.
                (bits | u64::from(op == Op::Prod)) as Self
            }

            fn combine(self, other: Self, op: Op) -> Self {
                match op {
                    Op::Sum | Op::Avg => self.wrapping_add(other),
                    Op::Prod => self.wrapping_mul(other),
                    Op::Max => self.max(other),
                    Op::Min => self.min(other),
                }
            }

            fn divide(self, ranks: usize) -> Self {
                (i128::from(self) / ranks as i128) as Self
            }
        }
    )+};
}

macro_rules! floats {
    ($($type:ty: $narrow:expr),+) => {$(
        impl Element for $type {
            fn sample(op: Op, bits: u64, contributes: bool) -> Self {
                let largest = (1 << Self::MANTISSA_DIGITS) / CONTRIBUTORS as u64;
                $narrow(match (op, contributes) {
                    (Op::Sum | Op::Avg, false) => 0.0,
                    (Op::Prod, false) => 1.0,
                    (Op::Prod, true) => [2.0, -2.0, 0.5, -0.5][bits as usize % 4],
                    _ => (1 + bits % largest) as f64,
                })
            }

            fn combine(self, other: Self, op: Op) -> Self {
                match op {
                    Op::Sum | Op::Avg => self + other,
                    Op::Prod => self * other,
                    Op::Max => self.max(other),
                    Op::Min => self.min(other),
                }
            }

            fn divide(self, ranks: usize) -> Self {
                $narrow(f64::from(self) / ranks as f64)
            }
        }
    )+};
}

integers!(i8, u8, i32, u32, i64, u64);
floats!(f16: f16::from_f64, bf16: bf16::from_f64, f32: |value| value as f32, f64: std::convert::identity);

macro_rules! with_type {
    ($data_type:expr, $function:ident($($argument:expr),*)) => {
        match $data_type {
            DataType::Int8 => $function::<i8>($($argument),*),
            DataType::Uint8 => $function::<u8>($($argument),*),
            DataType::Int32 => $function::<i32>($($argument),*),
            DataType::Uint32 => $function::<u32>($($argument),*),
            DataType::Int64 => $function::<i64>($($argument),*),
            DataType::Uint64 => $function::<u64>($($argument),*),
            DataType::Half => $function::<f16>($($argument),*),
            DataType::Float => $function::<f32>($($argument),*),
            DataType::Double => $function::<f64>($($argument),*),
            DataType::Bfloat16 => $function::<bf16>($($argument),*),
        }
    };
}

/// SplitMix64's finaliser.
pub fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

impl DataType {
    pub fn bytes(self) -> usize {
        with_type!(self, size_of())
    }
}

/// What is computed, on slices of whole elements.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub data_type: DataType,
    pub op: Op,
    pub ranks: usize,
}

impl Arithmetic {
    /// The first `count` elements of a rank's input.
    pub fn input(self, seed: u64, rank: usize, count: usize) -> Vec<u8> {
        fn input<T: Element>(this: Arithmetic, seed: u64, rank: usize, count: usize) -> Vec<u8> {
            let element = |index| {
                let shared = mix(mix(seed).wrapping_add(index as u64));
                let contributes = (rank + shared as usize % this.ranks) % this.ranks < CONTRIBUTORS;
                T::sample(this.op, mix(shared ^ rank as u64), contributes)
            };
            bytemuck::cast_slice(&(0..count).map(element).collect::<Vec<T>>()).to_vec()
        }
        with_type!(self.data_type, input(self, seed, rank, count))
    }

    pub fn combine(self, into: &mut [u8], other: &[u8]) {
        fn combine<T: Element>(op: Op, into: &mut [u8], other: &[u8]) {
            for (into, other) in into.chunks_exact_mut(size_of::<T>()).zip(other.chunks_exact(size_of::<T>()))
            {
                let result = pod_read_unaligned::<T>(into).combine(pod_read_unaligned(other), op);
                into.copy_from_slice(bytes_of(&result));
            }
        }
        with_type!(self.data_type, combine(self.op, into, other));
    }

    /// Applies what is due once every rank's input is combined.
    pub fn finish(self, values: &mut [u8]) {
        fn divide<T: Element>(ranks: usize, values: &mut [u8]) {
            for value in values.chunks_exact_mut(size_of::<T>()) {
                let result = pod_read_unaligned::<T>(value).divide(ranks);
                value.copy_from_slice(bytes_of(&result));
            }
        }
        if self.op == Op::Avg {
            with_type!(self.data_type, divide(self.ranks, values));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reductions_give_their_textbook_values() {
        for (op, expected) in
            [(Op::Sum, 9.0), (Op::Prod, 18.0), (Op::Max, 6.0), (Op::Min, 3.0), (Op::Avg, 4.5_f32)]
        {
            let arithmetic = Arithmetic { data_type: DataType::Float, op, ranks: 2 };
            let mut value = 3_f32.to_ne_bytes();
            arithmetic.combine(&mut value, &6_f32.to_ne_bytes());
            arithmetic.finish(&mut value);
            assert_eq!(f32::from_ne_bytes(value), expected);
        }
    }

    #[test]
    fn results_do_not_depend_on_the_order_of_many_ranks() {
        const RANKS: usize = 300;
        for &data_type in DataType::value_variants() {
            for &op in Op::value_variants() {
                let arithmetic = Arithmetic { data_type, op, ranks: RANKS };
                let from = |first: usize| {
                    let mut result = arithmetic.input(1, first, 64);
                    for rank in 1..RANKS {
                        arithmetic.combine(&mut result, &arithmetic.input(1, (first + rank) % RANKS, 64));
                    }
                    result
                };
                assert_eq!(from(0), from(123), "{data_type:?} {op:?}");
            }
        }
    }
}
