//! Generated tensors that shrink about as much as those captured from training.
//!
//! They are made as the real ones are: rounded to a precision, summed over ranks, and looked up with
//! repeats. Only integers and basic arithmetic are used, so that every host generates the same bytes.

use fastrand::Rng;
use half::{bf16, f16};

use super::data::{CHUNK_BYTES, Precision};
use super::element::mix;
use super::model::{Model, Table};

/// The length of each kind of tensor.
pub const BYTES: usize = 32 * CHUNK_BYTES;
/// A table's lengths or indices lie together. This many stand for one rank's batch.
const RUN_VALUES: usize = 4096;
/// Lookups fall on the first 2^12 rows, ever more rarely. A chunk then repeats as many as one of Criteo's does.
const POPULAR_BITS: u32 = 12;
/// The share of a DLRM's dense gradients that are zero, behind a ReLU that never fires.
const DEAD_PERCENT: u64 = 12;
/// A sum's mantissa grows with the logarithm of its terms, so more would change little and take long.
const MOST_TERMS: usize = 32;
/// Weights that share a unit, and so a scale.
const UNIT_VALUES: usize = 256;
/// A typical gradient, far from fp16's limits.
const GRADIENT: f32 = 1.0 / 1024.0;

impl Precision {
    fn round(self, value: f32) -> f32 {
        match self {
            Self::Fp32 => value,
            Self::Autocast | Self::Bf16 => bf16::from_f32(value).into(),
            Self::Fp16 => f16::from_f32(value).into(),
        }
    }

    fn write(self, value: f32, bytes: &mut Vec<u8>) {
        match self {
            Self::Fp32 | Self::Autocast => bytes.extend(value.to_le_bytes()),
            Self::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
            Self::Fp16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
        }
    }
}

/// Nearly normal: the sum of four uniform numbers.
fn normal(rng: &mut Rng) -> f32 {
    let bits = rng.u64(..);
    let sum: i64 = (0..4).map(|quarter| (bits << (16 * quarter)).cast_signed() >> 8).sum();
    sum as f32 / (1u64 << 55) as f32
}

/// A factor from 1 to 2^`octaves`, about evenly spread over them.
fn scale(rng: &mut Rng, octaves: u32) -> f32 {
    f32::from_bits(1f32.to_bits() + rng.u32(..octaves << (f32::MANTISSA_DIGITS - 1)))
}

/// Calls `more` until there are enough bytes.
fn generate(mut more: impl FnMut(&mut Rng, &mut Vec<u8>)) -> Vec<u8> {
    let (mut rng, mut bytes) = (Rng::with_seed(0), Vec::with_capacity(BYTES));
    while bytes.len() < BYTES {
        more(&mut rng, &mut bytes);
    }
    bytes.truncate(BYTES);
    bytes
}

/// Which row of a table a sample looks up, as its rank in popularity.
fn popular_row(rng: &mut Rng, table: &Table) -> u64 {
    let most = table.cardinality().ilog2().min(POPULAR_BITS);
    let bits = rng.u32(..=most).min(rng.u32(..=most));
    rng.u64(1 << bits..2 << bits)
}

/// The sizes of bags, in int32.
pub fn lengths(model: &Model) -> Vec<u8> {
    let tables = model.tables();
    generate(|rng, bytes| {
        let mean = tables[rng.usize(..tables.len())].indices;
        // Even from 1 to twice the mean, or else a feature that some samples lack.
        let length = |rng: &mut Rng| {
            if mean < 1.0 { u32::from(rng.f64() < mean) } else { rng.u32(1..(2.0 * mean).round() as u32) }
        };
        bytes.extend((0..RUN_VALUES).flat_map(|_| length(rng).to_le_bytes()));
    })
}

/// Hashed ids. A table has as large a share of them as of the lookups.
pub fn indices(model: &Model) -> Vec<u8> {
    let tables = model.tables();
    let lookups: f64 = tables.iter().map(|table| table.indices).sum();
    generate(|rng, bytes| {
        let mut left = rng.f64() * lookups;
        let is_drawn = |table: &&Table| {
            left -= table.indices;
            left < 0.0
        };
        let table = tables.iter().find(is_drawn).unwrap_or(&tables[0]);
        for _ in 0..RUN_VALUES {
            let index = mix(popular_row(rng, table)) % table.cardinality() as u64;
            bytes.extend_from_slice(&index.to_le_bytes()[..model.index_bytes]);
        }
    })
}

/// Pooled embeddings as each of `owners` sends them: for every sample, a row from each of its tables. A bag of
/// one index gives that row again, bit for bit, and a larger bag gives a sum that is new.
pub fn embeddings(model: &Model, owners: usize, precision: Precision) -> Vec<u8> {
    let mut shards = model.deal(owners);
    shards.retain(|tables| !tables.is_empty());
    if shards.is_empty() {
        return partial_sums(precision);
    }
    let mut turn = 0;
    generate(|rng, bytes| {
        let (tables, end) = (&shards[turn % shards.len()], bytes.len() + CHUNK_BYTES);
        turn += 1;
        for (position, table) in tables.iter().enumerate().cycle() {
            if bytes.len() >= end {
                break;
            }
            let id = if table.indices <= 1.0 { popular_row(rng, table) } else { rng.u64(..) };
            let mut row = Rng::with_seed(mix(id) ^ position as u64);
            // Weights start within one over the root of the rows, and most stay near there.
            let size = (table.cardinality() as f32).sqrt().recip();
            (0..table.dimension).for_each(|_| precision.write(normal(&mut row) * size, bytes));
        }
        bytes.truncate(end);
    })
}

/// Embeddings of tables that are sharded by rows, as a ring adds them up.
pub fn partial_sums(precision: Precision) -> Vec<u8> {
    generate(|rng, bytes| precision.write(normal(rng) * GRADIENT, bytes))
}

/// The gradients of pooled embeddings. Each is the sum of two products, from either side of the interaction.
pub fn embedding_gradients(precision: Precision) -> Vec<u8> {
    generate(|rng, bytes| {
        let size = GRADIENT * scale(rng, 3);
        for _ in 0..UNIT_VALUES {
            let sides = [size, size / 2.0].map(|size| precision.round(normal(rng) * size * scale(rng, 5)));
            precision.write(sides[0] + sides[1], bytes);
        }
    })
}

/// Dense gradients at every hop of a ring: sums of 1 to `ranks` - 1 terms, and as many times the whole sum.
/// DDP divides each term by the ranks first.
pub fn dense_gradients(ranks: usize, precision: Precision) -> Vec<u8> {
    /// Coprime with the number of chunks, so that neighbours are from hops far apart.
    const STRIDE: usize = 13;
    let (chunks, share) = (BYTES / CHUNK_BYTES, (ranks as f32).recip());
    // Drawing each term from a table is several times faster than making it.
    let mut rng = Rng::with_seed(1);
    let terms: Vec<_> = (0..=u16::MAX)
        .map(|_| precision.round(normal(&mut rng) * GRADIENT * scale(&mut rng, 3)) * share)
        .collect();
    generate(|rng, bytes| {
        let hop = bytes.len() / CHUNK_BYTES * STRIDE % chunks * 2 * (ranks - 1) / chunks;
        // A power of two changes no mantissa.
        let size = f32::from(1u8 << rng.u8(..3));
        for _ in 0..UNIT_VALUES {
            let count = if rng.u64(..100) < DEAD_PERCENT { 0 } else { (hop + 1).min(ranks).min(MOST_TERMS) };
            let sum = (0..count).fold(0.0, |sum, _| sum + terms[usize::from(rng.u16(..))]);
            precision.write(sum * size, bytes);
        }
    })
}

#[cfg(test)]
mod tests {
    use super::super::data::compressed_share;
    use super::super::model::Preset;
    use super::*;

    /// The figures are what the codec leaves of tensors that were captured from training on 8 ranks: a DLRM
    /// on Criteo's data, and for the last two GPT-2.
    #[test]
    fn generated_tensors_shrink_within_five_points_of_captured_ones() {
        let (one_hot, mut multi_hot) = (Preset::Dlrm.model(), Preset::Dcnv2.model());
        multi_hot.index_bytes = 8;
        let mut misses = Vec::new();
        for (name, bytes, captured) in [
            ("lengths", lengths(&multi_hot), 0.084),
            ("indices", indices(&multi_hot), 0.239),
            ("one-hot embeddings", embeddings(&one_hot, 8, Precision::Fp32), 0.383),
            ("multi-hot embeddings", embeddings(&multi_hot, 8, Precision::Fp32), 0.632),
            ("their gradients", embedding_gradients(Precision::Fp32), 0.852),
            ("their gradients, autocast", embedding_gradients(Precision::Autocast), 0.508),
            ("dense", dense_gradients(8, Precision::Fp32), 0.821),
            ("dense, autocast", dense_gradients(8, Precision::Autocast), 0.516),
            ("dense, autocast, 6 ranks", dense_gradients(6, Precision::Autocast), 0.600),
            ("dense, bf16", dense_gradients(8, Precision::Bf16), 0.716),
        ] {
            let share = compressed_share(&bytes);
            println!("{name}: {share:.3}, captured {captured:.3}");
            misses.extend(((share - captured).abs() > 0.05).then_some(name));
        }
        assert_eq!(misses, [""; 0]);
    }
}
