//! Seeded inputs that lead the encoder to each of its models.

use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Random,
    Constant,
    Fp32,
    Bf16,
    /// The mean over this many ranks of bf16 values, in fp32.
    Autocast(u8),
    /// Values of every length up to 16 bits, in int32.
    Counts,
    Indices,
    /// bf16 with NCCL's flags.
    LowLatency,
    /// Three zeros to each fp32 value.
    Sparse,
    /// 16 rows of 128 fp32 values, over and over.
    Rows,
    /// NaNs, infinities, denormals and both zeros.
    Specials,
}

const KINDS: [Kind; 13] = {
    use Kind::*;
    [
        Random,
        Constant,
        Fp32,
        Bf16,
        Autocast(8),
        Autocast(6),
        Autocast(7),
        Counts,
        Indices,
        LowLatency,
        Sparse,
        Rows,
        Specials,
    ]
};

fn gradient(rng: &mut Rng) -> f32 {
    (rng.f32() + rng.f32() + rng.f32() - 1.5) * 1e-3
}

fn bf16(rng: &mut Rng) -> u32 {
    gradient(rng).to_bits() >> 16
}

impl Kind {
    pub(super) fn generate(self, rng: &mut Rng, length: usize) -> Vec<u8> {
        const SPECIALS: [u32; 8] =
            [0, 1, 0x8000_0000, 0x007f_ffff, 0x7f80_0000, 0xff80_0000, 0x7fc0_0001, 0xffff_ffff];
        let constant = rng.u32(..);
        let mut row = Rng::with_seed(0);
        let mut word = |index: usize| match self {
            Self::Random => rng.u32(..),
            Self::Constant => constant,
            Self::Fp32 => gradient(rng).to_bits(),
            Self::LowLatency if index % 2 == 1 => constant,
            Self::Bf16 | Self::LowLatency => bf16(rng) << 16 | bf16(rng),
            Self::Autocast(ranks) => {
                let terms = (0..ranks).map(|_| f32::from_bits(bf16(rng) << 16) * f32::from(ranks).recip());
                terms.sum::<f32>().to_bits()
            }
            Self::Counts => rng.u32(..1 << 16) >> rng.u32(..16) >> rng.u32(..8),
            Self::Indices if index % 2 == 1 => 0,
            Self::Indices => rng.u32(..100_000),
            Self::Sparse if rng.u8(..4) > 0 => 0,
            Self::Sparse => gradient(rng).to_bits(),
            Self::Rows => {
                if index.is_multiple_of(128) {
                    row.seed(rng.u64(..16));
                }
                gradient(&mut row).to_bits()
            }
            Self::Specials => SPECIALS[rng.usize(..SPECIALS.len())],
        };
        (0..).flat_map(|index| word(index).to_le_bytes()).take(length).collect()
    }
}

/// Stretches of several kinds, mostly of whole cells, with a few stray bytes that no model expects.
pub(super) fn mixture(rng: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < length {
        let unit = if rng.u8(..8) == 0 { 1 } else { 64 };
        let stretch = rng.usize(1..=length).next_multiple_of(unit);
        bytes.extend(KINDS[rng.usize(..KINDS.len())].generate(rng, stretch));
    }
    bytes.truncate(length);
    for _ in 0..rng.usize(..4).min(length) {
        bytes[rng.usize(..length)] = rng.u8(..);
    }
    bytes
}
