//! The back ends, and the choice among them.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
mod portable;
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
mod shuffles;

use crate::DecodeError;
use crate::chunk::{self, Scratch};

/// An implementation of the codec that this processor can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backend(Instructions);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    Neon,
}

impl Backend {
    /// The reference, in plain Rust.
    pub const PORTABLE: Self = Self(Instructions::Portable);

    /// The vector back end if this processor has one, and else the portable one.
    pub fn fastest() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt") {
            return Self(Instructions::Avx2);
        }
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        if std::arch::is_aarch64_feature_detected!("neon") {
            return Self(Instructions::Neon);
        }
        Self::PORTABLE
    }

    /// `portable`, `avx2` or `neon`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Instructions::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => "avx2",
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Instructions::Neon => "neon",
        }
    }

    pub(crate) fn encode(self, scratch: &mut Scratch, input: &[u8], output: &mut [u8]) -> Option<usize> {
        match self.0 {
            Instructions::Portable => chunk::encode::<portable::Portable>(scratch, input, output),
            // SAFETY: only `fastest` makes this variant, after it has detected the features.
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => unsafe { avx2::encode(scratch, input, output) },
            // SAFETY: as above.
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Instructions::Neon => unsafe { neon::encode(scratch, input, output) },
        }
    }

    pub(crate) fn decode(
        self,
        scratch: &mut Scratch,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), DecodeError> {
        match self.0 {
            Instructions::Portable => chunk::decode::<portable::Portable>(scratch, input, output),
            // SAFETY: only `fastest` makes this variant, after it has detected the features.
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => unsafe { avx2::decode(scratch, input, output) },
            // SAFETY: as above.
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Instructions::Neon => unsafe { neon::decode(scratch, input, output) },
        }
    }
}

/// Implements `&`, `|` and `^` for a vector, each from an expression of its two operands.
macro_rules! bit_operators {
    ($vector:ty, |$a:ident, $b:ident| $and:expr, $or:expr, $xor:expr) => {
        bit_operators!(@one $vector, BitAnd, bitand, $a, $b, $and);
        bit_operators!(@one $vector, BitOr, bitor, $a, $b, $or);
        bit_operators!(@one $vector, BitXor, bitxor, $a, $b, $xor);
    };
    (@one $vector:ty, $operator:ident, $method:ident, $a:ident, $b:ident, $body:expr) => {
        impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, $b: Self) -> Self {
                let $a = self;
                $body
            }
        }
    };
}
use bit_operators;
