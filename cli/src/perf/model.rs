//! What a recommender's traffic depends on: its tables, its batch and its dense layers. The presets are
//! derived from MLPerf's reference models, not traced.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::data::Precision;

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
/// The rows of the tables of Criteo's Kaggle set. Generated lookups use them where a model gives none.
const CRITEO_ROWS: [usize; TABLES] = [
    1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194, 27, 14_992,
    5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572,
];

#[derive(Clone, Copy, Debug, ValueEnum, Serialize, Deserialize)]
pub enum Preset {
    /// MLPerf's DLRM: one index a table, 9.5 MB of dense gradients
    Dlrm,
    /// MLPerf's DLRM-DCNv2: 214 indices a sample, 64 MB of dense gradients
    Dcnv2,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub name: String,
    /// Samples in a step, over all GPUs.
    pub batch: usize,
    pub dense_weights: usize,
    pub precision: Precision,
    pub index_bytes: usize,
    /// How many GPUs each rank of the benchmark stands for.
    pub gpus_per_host: usize,
    pub tables: Vec<Table>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    /// 1 if it is not known.
    pub rows: usize,
    pub dimension: usize,
    /// The mean number that a sample looks up.
    pub indices: f64,
    /// Tables of this shape.
    pub count: usize,
    /// Whether every GPU has some of its rows. Otherwise one has them all.
    pub row_wise: bool,
    /// Stands in for unknown `rows`.
    #[serde(skip)]
    pub typical_rows: usize,
}

/// Sums over some tables.
#[derive(Clone, Copy)]
pub struct Totals {
    pub tables: usize,
    pub indices: f64,
    pub dimensions: usize,
}

impl Totals {
    fn of(tables: &[Table]) -> Self {
        Self {
            tables: tables.len(),
            indices: tables.iter().map(|table| table.indices).sum(),
            dimensions: tables.iter().map(|table| table.dimension).sum(),
        }
    }
}

impl Table {
    /// How many different indices it has.
    pub fn cardinality(&self) -> usize {
        if self.rows > 1 { self.rows } else { self.typical_rows }
    }
}

impl Model {
    /// Every table, with repeats written out.
    pub fn tables(&self) -> Vec<Table> {
        let each = self.tables.iter().flat_map(|table| std::iter::repeat_n(table, table.count));
        each.zip(CRITEO_ROWS.iter().cycle())
            .map(|(table, &typical_rows)| Table { typical_rows, ..*table })
            .collect()
    }

    /// Deals the tables that are sharded whole, the largest first, each to the GPU that holds least. That
    /// evens out memory and not traffic, so all-to-alls are uneven.
    pub fn deal(&self, gpus: usize) -> Vec<Vec<Table>> {
        let mut tables = self.tables();
        tables.retain(|table| !table.row_wise);
        tables.sort_by_key(|table| Reverse(table.rows * table.dimension));
        let mut shards = vec![Vec::new(); gpus];
        let mut loads: BinaryHeap<_> = (0..gpus).map(|gpu| Reverse((0_usize, gpu))).collect();
        for table in tables {
            let Reverse((weights, gpu)) = &mut *loads.peek_mut().expect("there are GPUs");
            *weights = weights.saturating_add(table.rows * table.dimension);
            shards[*gpu].push(table);
        }
        shards
    }

    /// The whole tables of each host. GPUs take their turns across the hosts, which keeps those even.
    pub fn shards(&self, hosts: usize) -> Vec<Totals> {
        let dealt = self.deal(hosts * self.gpus_per_host);
        let of_host = |host| Vec::from_iter(dealt.iter().skip(host).step_by(hosts).flatten().copied());
        (0..hosts).map(|host| Totals::of(&of_host(host))).collect()
    }

    pub fn row_wise(&self) -> Totals {
        Totals::of(&Vec::from_iter(self.tables().into_iter().filter(|table| table.row_wise)))
    }
}

fn weights(widths: &[usize]) -> usize {
    widths.windows(2).map(|layer| (layer[0] + 1) * layer[1]).sum()
}

impl Preset {
    pub fn model(self) -> Model {
        let table = |table| Table {
            rows: 1,
            dimension: DIMENSION,
            indices: self.indices(table) as f64,
            count: 1,
            row_wise: false,
            typical_rows: 0,
        };
        Model {
            name: format!("{self:?}").to_lowercase(),
            batch: GLOBAL_BATCH,
            dense_weights: self.dense_weights(),
            precision: Precision::Fp32,
            index_bytes: 4,
            gpus_per_host: 1,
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
