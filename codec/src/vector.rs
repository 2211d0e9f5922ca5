//! The operations that the codec is written in. `arch` implements them for each processor.
//!
//! Whatever is generic over [`Vector`] is `#[inline(always)]`, closures included. It is then compiled
//! inside a back end's entry point, which is where that back end's instructions are enabled. A method passed
//! by its path is not inlined, and halves the speed.

use std::ops::{BitAnd, BitOr, BitXor};

/// The format's width. It is the same on every processor, so that all write the same bytes.
pub(crate) const LANES: usize = 16;
pub(crate) const LANE_BITS: u32 = u16::BITS;

/// A vector as it lies in a chunk, each lane little-endian.
pub(crate) type Bytes = [u8; 2 * LANES];
/// A vector as it lies in scratch memory.
pub(crate) type Row = [u16; LANES];

/// Sixteen lanes of `u16`. Arithmetic wraps, and bit `i` of a mask stands for lane `i`.
pub(crate) trait Vector:
    Copy + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    fn splat(value: u16) -> Self;
    fn load(row: &Row) -> Self;
    fn store(self, row: &mut Row);
    fn read(bytes: &Bytes) -> Self;
    fn write(self, bytes: &mut Bytes);

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    /// `bits` is at most 16, which gives zero.
    fn shl(self, bits: u32) -> Self;
    /// `bits` is at most 16, which gives zero.
    fn shr(self, bits: u32) -> Self;
    fn reverse_bits(self) -> Self;

    /// All ones in the lanes that are equal, and zero in the others.
    fn equals(self, other: Self) -> Self;
    /// All ones in the lanes whose top bit is set, and zero in the others.
    fn negative(self) -> Self;
    /// The mask of a comparison's result.
    fn mask(self) -> u16;
    fn sum(self) -> u16;

    /// Exchanges the odd lanes of `self` with the even lanes of `other`. It is its own inverse.
    fn transpose_lanes(self, other: Self) -> (Self, Self);
    /// The same for pairs of lanes, which are 32-bit words.
    fn transpose_words(self, other: Self) -> (Self, Self);
    /// Stores the lanes of `mask` side by side at the start of `row`, and anything after them.
    fn compress(self, mask: u16, row: &mut Row);
    /// Deals the first values of `row` to the lanes of `mask`, and zero to the others.
    fn expand(mask: u16, row: &Row) -> Self;

    /// Asks for a cache line. Any address will do.
    #[inline(always)]
    fn prefetch(_address: *const Bytes) {}

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0)
    }

    #[inline(always)]
    fn at_least(self, other: Self) -> Self {
        self.min(other).equals(other)
    }

    #[inline(always)]
    fn at_most(self, other: Self) -> Self {
        self.min(other).equals(self)
    }

    #[inline(always)]
    fn is_zero(self) -> bool {
        self.equals(Self::zero()).mask() == u16::MAX
    }

    #[inline(always)]
    fn lanes(self) -> Row {
        let mut row = [0; LANES];
        self.store(&mut row);
        row
    }
}

/// A value whose low `bits` are set, for up to 16.
pub(crate) const fn low_bits(bits: u32) -> u16 {
    ((1u32 << bits) - 1) as u16
}

/// Each lane's bit in a mask.
pub(crate) const LANE_BIT: Row =
    [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768];
