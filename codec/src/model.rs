//! What the 16-bit values of a half seem to be, and the reversible maps that make such values small.

use crate::column::{SAMPLE_VALUES, Sample};
use crate::vector::Vector;

/// As the top of a float this would be under 2^-95 and positive, so most values below it mean integers.
const SMALL_INTEGER: u16 = 0x1000;
/// A quarter of random bytes lie this near to any centre, and nearly all exponents and rounding errors do.
const NEAR: u16 = 32;
/// The odd parts of the usual numbers of ranks, by which DDP divides a gradient before it is summed.
const DIVISORS: [u8; 7] = [3, 5, 7, 9, 11, 13, 15];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Model {
    /// Nothing to gain, as in the low half of fp32.
    Random,
    Integer,
    /// Sign, exponent and 7 more bits: bf16, fp16 or the high half of fp32.
    Float {
        centre: u8,
    },
    /// The low half of an fp32 sum of a few bf16 values, which ends in zeros.
    ShortMantissa,
    /// The same after division by an odd number. Multiplying by it gives the zeros back, but for a small
    /// rounding error, and loses nothing, since an odd number has an inverse modulo 2^16.
    Quotient {
        divisor: u8,
    },
}

impl Model {
    /// Judges by the values that are not zero, since a zero fits any model.
    #[inline(always)]
    pub(crate) fn of<V: Vector>(sample: &Sample<V>, zeros: u32) -> Self {
        let values = SAMPLE_VALUES - zeros;
        // Random values pass none of the tests below by chance, at 5 in 8 of a sample.
        let most = |count: u32| 8 * count >= 5 * values;

        if most(
            sample.count(
                #[inline(always)]
                |v| v.at_most(V::splat(SMALL_INTEGER)),
            ) - zeros,
        ) {
            return Self::Integer;
        }
        if 2 * (sample.count(
            #[inline(always)]
            |v| v.shl(8).equals(V::zero()),
        ) - zeros)
            >= values
        {
            return Self::ShortMantissa;
        }
        // Magnitudes thin out slowly below their peak, so the commonest exponent is above the mean.
        let centre = ((4 * u32::from(sample.sum(exponent)) + 3 * values) / (4 * values)) as u8;
        let near_zeros = if u16::from(centre).wrapping_add(NEAR) & 0xff <= 2 * NEAR { zeros } else { 0 };
        let near_centre = sample.count(
            #[inline(always)]
            |v| near_zero(exponent(v).sub(V::splat(centre.into()))),
        );
        if most(near_centre.saturating_sub(near_zeros)) {
            return Self::Float { centre };
        }
        for divisor in DIVISORS {
            if most(
                sample.count(
                    #[inline(always)]
                    |v| near_zero(v.mul(V::splat(divisor.into()))),
                ) - zeros,
            ) {
                return Self::Quotient { divisor };
            }
        }
        Self::Random
    }
}

#[inline(always)]
pub(crate) fn count_zeros<V: Vector>(sample: &Sample<V>) -> u32 {
    sample.count(
        #[inline(always)]
        |values| values.equals(V::zero()),
    )
}

#[inline(always)]
fn exponent<V: Vector>(values: V) -> V {
    values.shl(1).shr(8)
}

/// Compares the low bytes, as signed numbers.
#[inline(always)]
fn near_zero<V: Vector>(values: V) -> V {
    (values.add(V::splat(NEAR)) & V::splat(0xff)).at_most(V::splat(2 * NEAR))
}

/// Renumbers the high bytes 0, -1, 1, -2 ... as 0, 1, 2, 3 ..., and keeps the low bytes.
#[inline(always)]
fn zigzag<V: Vector>(values: V) -> V {
    let high = V::splat(0xff00);
    values.add(values & high) ^ values.negative() & high
}

#[inline(always)]
fn unzigzag<V: Vector>(values: V) -> V {
    let halved = values.shr(1) & V::splat(0x7f00) | values & V::splat(0xff);
    halved ^ values.shl(7).negative() & V::splat(0xff00)
}

/// The bits that `fold_float` leaves as they are, below the exponent.
pub(crate) const SIGN_AND_MANTISSA_BITS: u32 = 8;

/// Puts the exponent's distance from `centre` in the high byte, above the mantissa and the sign.
#[inline(always)]
pub(crate) fn fold_float<V: Vector>(values: V, centre: u8) -> V {
    zigzag((values.shl(1) | values.shr(15)).sub(V::splat(u16::from(centre) << 8)))
}

#[inline(always)]
pub(crate) fn unfold_float<V: Vector>(folded: V, centre: u8) -> V {
    let rotated = unzigzag(folded).add(V::splat(u16::from(centre) << 8));
    rotated.shr(1) | rotated.shl(15)
}

/// Multiplies by `divisor`, and returns the nearest multiple of 256 with its bits reversed, and the error.
#[inline(always)]
pub(crate) fn split_quotient<V: Vector>(values: V, divisor: u8) -> (V, V) {
    let product = values.mul(V::splat(divisor.into()));
    let rounded = product.add(V::splat(0x80)) & V::splat(0xff00);
    (rounded.reverse_bits(), zigzag(product.shl(8)).shr(8))
}

/// `inverse` is that of the divisor.
#[inline(always)]
pub(crate) fn join_quotient<V: Vector>(reversed: V, error: V, inverse: u16) -> V {
    let signed = error.shr(1) ^ error.shl(15).negative();
    reversed.reverse_bits().add(signed).mul(V::splat(inverse))
}

/// The inverse of an odd number modulo 2^16. It is its own for 3 bits, and each of Newton's steps doubles them.
pub(crate) fn inverse(odd: u8) -> u16 {
    let odd = u16::from(odd);
    (0..3).fold(odd, |inverse, _| inverse.wrapping_mul(2u16.wrapping_sub(odd.wrapping_mul(inverse))))
}
