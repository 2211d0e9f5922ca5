//! The traffic of a recommender's training step, with tables sharded whole as TorchRec does.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;
use serde::{Deserialize, Serialize};

use super::element::{Arithmetic, DataType, Op};
use super::engine::Engine;
use super::kernels::{Check, Stamps};
use super::meter::{Meter, Reading, cpu_seconds_per_gb};
use super::model::{Model, Preset};
use super::plan::{Plan, Shape};
use super::report::{Percentiles, PhaseTimes, Report, Training};
use super::sweep::MAX_BYTES;
use crate::job::team::Team;
use crate::size;

/// Values are fp32; lengths and indices are 32-bit.
const WORD: usize = 4;
/// A rank announces three 64-bit sizes to each peer: lengths, indices and batch.
const SPLITS_BYTES: usize = 24;
/// A multiply and an add, once forward and twice backward.
const FLOP_PER_WEIGHT: f64 = 6.0;
/// An assumed sustained rate for one GPU, which sets the default compute gaps.
const FLOP_PER_SECOND: f64 = 100e12;
/// Every rank's time for every phase of every step goes to rank 0.
const MAX_STEPS: i64 = 10_000;
/// Longer than any training step's computation.
const MAX_COMPUTE_MS: f64 = 10_000.0;

#[derive(clap::Args, Clone, Debug, Serialize, Deserialize)]
#[command(next_help_heading = "Model", allow_negative_numbers = true)]
pub struct Dlrm {
    /// Which model's traffic to replay
    #[arg(long, value_enum, ignore_case = true, default_value = "dlrm")]
    preset: Preset,
    /// Your own model's tables, batch and dense size, in JSON
    #[arg(long, value_name = "FILE", value_parser = Model::read, conflicts_with = "preset")]
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<Model>,
    /// Divide the batch, the dense gradients and the compute time by this
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    scale: u32,
    /// Compute time in each step [default: the dense layers at 100 TFLOP/s]
    #[arg(long, value_name = "MS")]
    compute_ms: Option<f64>,
    /// Timed steps
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..=MAX_STEPS))]
    iters: u32,
    /// Steps before the timed ones
    #[arg(short = 'w', long = "warmup_iters", alias = "warmup-iters", value_name = "N", default_value_t = 3)]
    warmup_iters: u32,
    /// Steps whose whole result is computed and checked; 0 for none
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1)]
    check: u32,
}

/// A collective, and the computation that it has to wait for.
pub struct Phase {
    name: &'static str,
    compute: Duration,
    pub plan: Plan,
}

#[derive(Serialize, Deserialize)]
struct Outcome {
    reading: Reading,
    /// Microseconds, for each step: those of its phases, then its own.
    times: Vec<Vec<f64>>,
    sent_bytes: Vec<usize>,
    wrong: u64,
}

/// The nearest-rank percentiles of some times.
fn percentiles(mut times: Vec<f64>) -> Percentiles {
    times.sort_by(f64::total_cmp);
    let at = |percent: usize| times[(times.len() * percent).div_ceil(100) - 1];
    Percentiles { p50_us: at(50), p99_us: at(99) }
}

impl Dlrm {
    fn model(&self) -> Model {
        self.model.clone().unwrap_or_else(|| self.preset.model())
    }

    fn local_batch(&self, ranks: usize) -> usize {
        self.model().batch / self.scale as usize / ranks
    }

    fn compute(&self, ranks: usize) -> Duration {
        let flop = FLOP_PER_WEIGHT * self.model().dense_weights as f64 * self.local_batch(ranks) as f64;
        Duration::from_secs_f64(self.compute_ms.map_or(flop / FLOP_PER_SECOND, |ms| ms / 1e3))
    }

    pub fn validate(&self, ranks: usize) -> Result<()> {
        ensure!(
            self.local_batch(ranks) > 0,
            "--scale {} leaves less than one sample for each rank",
            self.scale
        );
        let model = self.model();
        let widest = model.shards(ranks).iter().map(|it| it.dimensions.max(it.indices)).max().unwrap_or(0);
        let most =
            (widest * self.local_batch(ranks) * ranks).max(model.dense_weights / self.scale as usize) * WORD;
        ensure!(
            most <= MAX_BYTES,
            "a rank would send {} at once, over the limit of {}: raise --scale",
            size::rounded(most),
            size::exact(MAX_BYTES)
        );
        let allowed = self.compute_ms.is_none_or(|ms| (0.0..=MAX_COMPUTE_MS).contains(&ms));
        ensure!(allowed, "--compute-ms must be 0 to {MAX_COMPUTE_MS}");
        Ok(())
    }

    /// The memory that a rank needs for checking.
    pub fn data_bytes(&self, shape: Shape) -> usize {
        let largest =
            self.phases(shape).iter().map(|phase| phase.plan.input_bytes + phase.plan.output_bytes).max();
        largest.filter(|_| self.check > 0).unwrap_or(0)
    }

    pub fn describe(&self, ranks: usize) -> String {
        let Self { scale, warmup_iters, iters, check, .. } = self;
        let (batch, compute) = (self.local_batch(ranks) * ranks, self.compute(ranks).as_secs_f64() * 1e3);
        format!(
            "preset {} scale 1/{scale} batch {batch} compute {compute:.2} ms warmup iters: {warmup_iters} \
             iters: {iters} validation: {check}",
            self.model().name
        )
    }

    pub fn phases(&self, shape: Shape) -> Vec<Phase> {
        let (model, column) = (self.model(), self.local_batch(shape.ranks) * WORD);
        let shards = model.shards(shape.ranks);
        let lengths = |owner: usize| column * shards[owner].tables;
        let indices = |owner: usize| column * shards[owner].indices;
        let pooled = |owner: usize| column * shards[owner].dimensions;
        let dense = model.dense_weights / self.scale as usize * WORD;
        // The forward pass is a third of the work. Part of it comes before the embeddings are needed.
        let compute = self.compute(shape.ranks);
        let phase = |name, compute, plan| Phase { name, compute, plan };
        vec![
            phase("splits", Duration::ZERO, shape.all_to_all(|_, _| SPLITS_BYTES)),
            phase("lengths", Duration::ZERO, shape.all_to_all(|_, to| lengths(to))),
            phase("indices", Duration::ZERO, shape.all_to_all(|_, to| indices(to))),
            phase("embeddings", compute / 6, shape.all_to_all(|from, _| pooled(from))),
            phase("gradients", compute * 4 / 6, shape.all_to_all(|_, to| pooled(to))),
            phase("dense", compute / 6, shape.all_reduce(dense)),
        ]
    }

    pub fn run(&self, shape: Shape, team: &Team, engine: &mut Engine, report: &mut Report) -> Result<()> {
        let phases = self.phases(shape);
        let everyone = team.gather(self.measure(shape, &phases, team, engine, report)?)?;
        if everyone.is_empty() {
            return Ok(());
        }
        // Training goes at the pace of its slowest rank.
        let slowest = |column: usize| {
            let of_step =
                |step: usize| everyone.iter().map(|rank| rank.times[step][column]).fold(0.0, f64::max);
            percentiles((0..self.iters as usize).map(of_step).collect())
        };
        let phase_times = phases.iter().enumerate().map(|(index, phase)| PhaseTimes {
            name: phase.name.into(),
            most_bytes_sent: everyone.iter().map(|rank| rank.sent_bytes[index]).max().unwrap_or(0),
            time: slowest(index),
        });
        let wrong = everyone.iter().map(|rank| rank.wrong).sum();
        let training = Training {
            preset: self.model().name,
            batch: self.local_batch(shape.ranks) * shape.ranks,
            phases: phase_times.collect(),
            step: slowest(phases.len()),
            cpu_seconds_per_gb: cpu_seconds_per_gb(everyone.iter().map(|rank| &rank.reading)),
        };
        report.training(training, wrong)
    }

    fn measure(
        &self,
        shape: Shape,
        phases: &[Phase],
        team: &Team,
        engine: &mut Engine,
        report: &Report,
    ) -> Result<Outcome> {
        let mut stamps = Stamps::default();
        let mut step = || -> Result<Vec<f64>> {
            let (start, mut times) = (Instant::now(), Vec::with_capacity(phases.len() + 1));
            for phase in phases {
                // NCCL's proxy sleeps too while the GPU computes.
                std::thread::sleep(phase.compute);
                let start = Instant::now();
                engine.run(&phase.plan, 1, &mut stamps)?;
                times.push(start.elapsed().as_secs_f64() * 1e6);
            }
            times.push(start.elapsed().as_secs_f64() * 1e6);
            Ok(times)
        };
        team.barrier()?;
        (0..self.warmup_iters).try_for_each(|_| step().map(drop))?;
        report.warmed_up()?;
        let sent_bytes: Vec<_> = phases.iter().map(|phase| phase.plan.sent_bytes()).collect();
        let meter = Meter::start()?;
        let times = (0..self.iters).map(|_| step()).collect::<Result<_>>()?;
        let reading = meter.stop(sent_bytes.iter().sum::<usize>() as f64 * f64::from(self.iters))?;

        team.barrier()?;
        let arithmetic = Arithmetic { data_type: DataType::Float, op: Op::Sum, ranks: shape.ranks };
        let mut wrong = stamps.wrong;
        for (seed, phase) in (0..).zip((0..self.check).flat_map(|_| phases)) {
            wrong += Check { arithmetic, rank: shape.rank, seed }.run(engine, &phase.plan, None)?;
        }
        Ok(Outcome { reading, times, sent_bytes, wrong })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn presets_have_the_volumes_of_the_reference_models() {
        let model = |preset| Dlrm {
            preset,
            model: None,
            scale: 1,
            compute_ms: None,
            iters: 1,
            warmup_iters: 0,
            check: 0,
        };
        let megabytes = |preset, phase: usize| {
            let phases = model(preset).phases(Shape { rank: 0, ranks: 8, channels: 2, channels_per_peer: 1 });
            let plan = &phases[phase].plan;
            [plan.input_bytes, plan.output_bytes].map(|bytes| (bytes as f64 / 1e5).round() / 10.0)
        };
        assert_eq!(megabytes(Preset::Dcnv2, 2)[0], 7.0);
        assert_eq!(megabytes(Preset::Dlrm, 3)[1], 109.1);
        assert_eq!(megabytes(Preset::Dlrm, 5), [9.5; 2]);
        assert_eq!(megabytes(Preset::Dcnv2, 5), [64.2; 2]);
    }

    #[test]
    fn percentiles_are_times_that_were_measured() {
        let of = |count: u32| percentiles((1..=count).rev().map(f64::from).collect());
        assert_eq!(
            [of(1), of(20), of(200)].map(|p| (p.p50_us, p.p99_us)),
            [(1.0, 1.0), (10.0, 20.0), (100.0, 198.0)]
        );
    }
}
