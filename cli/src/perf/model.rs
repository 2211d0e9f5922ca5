//! What a recommender's traffic depends on: its tables, its batch and its dense layers. The presets are
//! derived from MLPerf's reference models, not traced.

use std::cmp::Reverse;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

const GLOBAL_BATCH: usize = 65_536;
const TABLES: usize = 26;
const DIMENSION: usize = 128;
const BOTTOM_MLP: [usize; 4] = [13, 512, 256, DIMENSION];
const TOP_MLP: [usize; 5] = [1024, 1024, 512, 256, 1];
const CROSS_LAYERS: usize = 3;
const CROSS_RANK: usize = 512;
/// How many indices a sample has in each table of DCNv2.
const MULTI_HOT: [usize; TABLES] =
    [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1];
/// The model travels to every rank in its greeting, which must stay small.
const MAX_ENTRIES: usize = 500;
const MAX_FILE_BYTES: u64 = 1 << 20;
/// Each is far beyond any published model, and together they keep every product within 64 bits.
const MAX_TABLES: usize = 10_000;
const MAX_WIDTH: usize = 100_000;
const MAX_BATCH: usize = 1 << 26;
const MAX_WEIGHTS: usize = 1 << 40;

#[derive(Clone, Copy, Debug, ValueEnum, Serialize, Deserialize)]
pub enum Preset {
    /// MLPerf's DLRM: one index a table, 9.5 MB of dense gradients
    Dlrm,
    /// MLPerf's DLRM-DCNv2: 214 indices a sample, 64 MB of dense gradients
    Dcnv2,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    #[serde(default)]
    pub name: String,
    /// Samples in a step, over all ranks.
    pub batch: usize,
    pub dense_weights: usize,
    tables: Vec<Table>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    #[serde(default = "one")]
    rows: usize,
    dimension: usize,
    /// Looked up for each sample.
    #[serde(default = "one")]
    indices: usize,
    /// Tables of this shape.
    #[serde(default = "one")]
    count: usize,
}

/// Sums over the tables that one rank owns.
#[derive(Clone, Copy, Default)]
pub struct Shard {
    pub tables: usize,
    pub indices: usize,
    pub dimensions: usize,
    weights: usize,
}

fn one() -> usize {
    1
}

impl Model {
    pub fn read(path: &str) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than {MAX_FILE_BYTES} bytes");
        let mut model: Self = serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)?;
        if model.name.is_empty() {
            model.name = Path::new(path).file_stem().unwrap_or_default().to_string_lossy().into();
        }
        model.name = model.name.replace(|it: char| !it.is_alphanumeric() && !"-.".contains(it), "_");
        model.validate().map(|()| model)
    }

    fn validate(&self) -> Result<()> {
        let within = |what: &str, value: usize, most: usize| {
            ensure!((1..=most).contains(&value), "{what} must be 1 to {most}, not {value}");
            Ok(())
        };
        within("batch", self.batch, MAX_BATCH)?;
        within("dense_weights", self.dense_weights, MAX_WEIGHTS)?;
        within("the entries of tables, in which count stands for repeats,", self.tables.len(), MAX_ENTRIES)?;
        for table in &self.tables {
            within("rows", table.rows, MAX_WEIGHTS)?;
            within("dimension", table.dimension, MAX_WIDTH)?;
            within("indices", table.indices, MAX_WIDTH)?;
            within("count", table.count, MAX_TABLES)?;
        }
        within("the number of tables", self.tables.iter().map(|table| table.count).sum(), MAX_TABLES)
    }

    /// Deals the tables, the largest first, each to the rank that holds least. That evens out memory
    /// and not traffic, so all-to-alls are uneven.
    pub fn shards(&self, ranks: usize) -> Vec<Shard> {
        let mut tables: Vec<_> =
            self.tables.iter().flat_map(|it| std::iter::repeat_n(it, it.count)).collect();
        tables.sort_by_key(|table| Reverse(table.rows * table.dimension));
        let mut shards = vec![Shard::default(); ranks];
        for table in tables {
            let shard = shards.iter_mut().min_by_key(|shard| shard.weights).expect("there are ranks");
            shard.tables += 1;
            shard.indices += table.indices;
            shard.dimensions += table.dimension;
            shard.weights = shard.weights.saturating_add(table.rows * table.dimension);
        }
        shards
    }
}

fn weights(widths: &[usize]) -> usize {
    widths.windows(2).map(|layer| (layer[0] + 1) * layer[1]).sum()
}

impl Preset {
    pub fn model(self) -> Model {
        let table = |table| Table { rows: 1, dimension: DIMENSION, indices: self.indices(table), count: 1 };
        Model {
            name: format!("{self:?}").to_lowercase(),
            batch: GLOBAL_BATCH,
            dense_weights: self.dense_weights(),
            tables: (0..TABLES).map(table).collect(),
        }
    }

    fn indices(self, table: usize) -> usize {
        match self {
            Self::Dlrm => 1,
            Self::Dcnv2 => MULTI_HOT[table],
        }
    }

    fn dense_weights(self) -> usize {
        let features = TABLES + 1;
        let (top_input, cross) = match self {
            Self::Dlrm => (DIMENSION + features * TABLES / 2, 0),
            Self::Dcnv2 => (features * DIMENSION, CROSS_LAYERS * features * DIMENSION * (2 * CROSS_RANK + 1)),
        };
        weights(&BOTTOM_MLP) + cross + weights(&[top_input, TOP_MLP[0]]) + weights(&TOP_MLP)
    }
}
