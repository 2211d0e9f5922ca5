//! One saved run of a benchmark, whatever file it came from.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};

use super::facts::Facts;
use super::results::Sample;

/// Bandwidths are printed to a hundredth.
pub const ROUNDING: f64 = 0.011;
/// Times are printed to at least three digits, and the factors of two tests differ by far more.
const FACTOR_TOLERANCE: f64 = 0.03;
/// With `-C 1`, nccl-tests puts the time that it took to enqueue an operation where the time would be.
pub const NO_TIME: &str = "it gives cputime and not time: run nccl-tests without -C 1";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    /// A training step has none.
    pub size: Option<usize>,
    /// For a training step, its batch.
    pub data_type: String,
    pub op: Option<String>,
    pub root: Option<u32>,
    pub sample: Sample,
}

/// Older releases of nccl-tests, and logs that were cut, state less.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub test: Option<String>,
    pub ranks: Option<usize>,
    pub hosts: Option<usize>,
    /// What `braid perf` says carried the traffic.
    pub setting: Option<String>,
    pub facts: Facts,
    /// The transports that it says it used.
    pub networks: BTreeSet<String>,
    /// Its name, in a file that compares several.
    pub transport: Option<String>,
    pub rows: Vec<Row>,
    pub finished: bool,
}

/// Counts what is read from all the files, so that tabulating it takes bounded time and memory.
#[derive(Default)]
pub struct Tally {
    runs: usize,
    rows: usize,
}

impl Tally {
    /// Every run is held against every other.
    const MAX_RUNS: usize = 5000;
    /// Five runs of the longest sweep that `braid perf` takes. A row costs about 1 KiB.
    const MAX_ROWS: usize = 500_000;

    pub fn add_run(&mut self) -> Result<()> {
        self.runs += 1;
        ensure!(self.runs <= Self::MAX_RUNS, "the files hold over {} runs", Self::MAX_RUNS);
        Ok(())
    }

    pub fn add_row(&mut self) -> Result<()> {
        self.rows += 1;
        ensure!(self.rows <= Self::MAX_ROWS, "the files hold over {} results", Self::MAX_ROWS);
        Ok(())
    }
}

impl Row {
    pub fn of_step(batch: &str, p50_us: f64, p99_us: Option<f64>) -> Self {
        let sample = Sample { time_us: p50_us, speed: 1e6 / p50_us, p99_us, ..Sample::default() };
        Self { data_type: format!("batch {batch}"), sample, ..Self::default() }
    }
}

impl Run {
    /// Bus bandwidth over size by time, which tells an all-reduce from an all-gather.
    pub fn bus_factor(&self) -> Option<RangeInclusive<f64>> {
        let rates =
            self.rows.iter().filter_map(|row| Some((row.size? as f64 / row.sample.time_us / 1e3, row)));
        let (rate, row) = rates.max_by(|a, b| a.0.total_cmp(&b.0))?;
        let edge =
            |sign: f64| (row.sample.speed + sign * ROUNDING / 2.0) / rate * (1.0 + sign * FACTOR_TOLERANCE);
        Some(edge(-1.0)..=edge(1.0))
    }
}
