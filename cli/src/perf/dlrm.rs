//! The traffic of a recommender's training step, with tables sharded whole or by rows as TorchRec does.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;
use serde::{Deserialize, Serialize};

use super::data::{self, Content, Data, Part, Pool};
use super::element::{Arithmetic, DataType, Op};
use super::engine::Engine;
use super::kernels::{Check, SpotCheck};
use super::meter::{Meter, cpu_seconds_per_gb};
use super::model::{Model, Preset};
use super::plan::{ALIGNMENT, DIRECT_STEP_BYTES, LONGEST_MESSAGE, Plan, Shape};
use super::report::{PhaseTimes, Report, Training};
use super::soak::{self, Length, StepTimes};
use super::sweep::MAX_BYTES;
use super::{model_file, tensors};
use crate::job::team::Team;
use crate::size;

/// A length is an int32.
const LENGTH_BYTES: usize = 4;
/// A GPU announces three 64-bit sizes to each peer: lengths, indices and batch.
const SPLITS_BYTES: usize = 24;
/// A multiply and an add, once forward and twice backward.
const FLOP_PER_WEIGHT: f64 = 6.0;
/// An assumed sustained rate for one GPU, which sets the default compute gaps.
const FLOP_PER_SECOND: f64 = 100e12;
/// Longer than any training step's computation.
const MAX_COMPUTE_MS: f64 = 10_000.0;

#[derive(clap::Args, Clone, Debug, Serialize, Deserialize)]
#[command(next_help_heading = "Model", allow_negative_numbers = true)]
pub struct Dlrm {
    /// Which model's traffic to replay
    #[arg(long, value_enum, ignore_case = true, default_value = "dlrm")]
    preset: Preset,
    /// Your own model's tables, batch and dense size, in JSON
    #[arg(long, value_name = "FILE", value_parser = model_file::read, conflicts_with = "preset")]
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<Model>,
    /// Divide the batch, the dense gradients and the compute time by this
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    scale: u32,
    /// Compute time in each step [default: the dense layers at 100 TFLOP/s]
    #[arg(long, value_name = "MS")]
    compute_ms: Option<f64>,
    /// Timed steps
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    iters: u32,
    /// Run steps for this long instead, such as 90s, 5m or 12h
    #[arg(long, value_name = "TIME", value_parser = soak::parse_duration, conflicts_with = "iters")]
    #[serde(skip_serializing_if = "Option::is_none")]
    duration: Option<Duration>,
    /// Steps before the timed ones
    #[arg(short = 'w', long = "warmup_iters", alias = "warmup-iters", value_name = "N", default_value_t = 3)]
    warmup_iters: u32,
    /// Steps whose whole result is computed and checked; 0 for none
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1)]
    check: u32,
    #[arg(skip)]
    pub(super) content: Content,
}

/// The kinds of tensor, in the order of the pool's parts.
#[derive(Clone, Copy)]
enum Tensor {
    Lengths,
    Indices,
    Embeddings,
    Gradients,
    Dense,
    /// Last, since only a model with tables sharded by rows has it.
    PartialSums,
}

pub const TENSOR_NAMES: [&str; 6] = ["lengths", "indices", "embeddings", "gradients", "dense", "row-sums"];

/// A collective, and the computation that it has to wait for.
pub struct Phase {
    name: &'static str,
    tensor: Tensor,
    compute: Duration,
    pub plan: Plan,
}

/// What a step moves, in bytes. Each rank plays a host, and only what leaves a host counts.
struct Volumes {
    /// What each host is sent by each other one.
    lengths: Vec<usize>,
    indices: Vec<usize>,
    /// What each host sends to each other one, and gets back as gradients.
    pooled: Vec<usize>,
    /// Each host's block in the reduce-scatter and the all-gather of the tables that are sharded by rows.
    row_block: usize,
    dense: usize,
}

impl Dlrm {
    fn model(&self) -> Model {
        self.model.clone().unwrap_or_else(|| self.preset.model())
    }

    pub fn set_content(&mut self, flags: &data::Flags) {
        let data = flags.data.clone().unwrap_or(Data::Tensors);
        self.content = Content { data, precision: flags.precision.unwrap_or(self.model().precision) };
    }

    fn gpus(&self, ranks: usize) -> usize {
        ranks * self.model().gpus_per_host
    }

    fn gpu_batch(&self, ranks: usize) -> usize {
        self.model().batch / self.scale as usize / self.gpus(ranks)
    }

    fn batch(&self, ranks: usize) -> usize {
        self.gpu_batch(ranks) * self.gpus(ranks)
    }

    fn compute(&self, ranks: usize) -> Duration {
        let flop = FLOP_PER_WEIGHT * self.model().dense_weights as f64 * self.gpu_batch(ranks) as f64;
        Duration::from_secs_f64(self.compute_ms.map_or(flop / FLOP_PER_SECOND, |ms| ms / 1e3))
    }

    fn volumes(&self, hosts: usize) -> Volumes {
        let (model, value_bytes) = (self.model(), self.content.precision.bytes());
        let (shards, row_wise) = (model.shards(hosts), model.row_wise());
        let (gpus, samples) = (self.gpus(hosts), self.batch(hosts) / hosts);
        // Checked as fp32, so in whole words.
        let values = |count: usize| (count * value_bytes).next_multiple_of(size_of::<f32>());
        // A ring of GPUs takes gpus - 1 of its shares over each link, where a ring of hosts takes hosts - 1.
        let ring = |share: f64| share * (gpus - 1) as f64 / (hosts - 1) as f64;
        // Every GPU gets a length for each bag of a row-wise table, and its share of the indices.
        let lengths = |tables| samples * (tables + model.gpus_per_host * row_wise.tables) * LENGTH_BYTES;
        let indices =
            |mean: f64| (samples as f64 * (mean + row_wise.indices / hosts as f64)).round() as usize;
        let row_block = ring((self.gpu_batch(hosts) * row_wise.dimensions) as f64) as usize;
        let dense = ring((model.dense_weights / self.scale as usize) as f64 / gpus as f64) * hosts as f64;
        Volumes {
            lengths: shards.iter().map(|shard| lengths(shard.tables)).collect(),
            indices: shards.iter().map(|shard| indices(shard.indices) * model.index_bytes).collect(),
            pooled: shards.iter().map(|shard| values(samples * shard.dimensions)).collect(),
            row_block: values(row_block).next_multiple_of(ALIGNMENT),
            dense: values(dense.round() as usize),
        }
    }

    pub fn validate(&self, ranks: usize) -> Result<()> {
        ensure!(
            self.gpu_batch(ranks) > 0,
            "a batch of {} at --scale {} leaves less than one sample for each of {} GPUs",
            self.model().batch,
            self.scale,
            self.gpus(ranks)
        );
        let Volumes { lengths, indices, pooled, row_block, dense } = self.volumes(ranks);
        let widest = [lengths, indices, pooled].concat().into_iter().fold(row_block, usize::max);
        let most = widest.saturating_mul(ranks).max(dense);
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
        let Model { name, gpus_per_host, .. } = self.model();
        let (batch, compute) = (self.batch(ranks), self.compute(ranks).as_secs_f64() * 1e3);
        let length = match self.duration {
            Some(time) => format!("duration: {}", humantime::format_duration(time)),
            None => format!("iters: {iters}"),
        };
        let gpus = if gpus_per_host > 1 { format!(" GPUs a host: {gpus_per_host}") } else { String::new() };
        format!(
            "preset {name} scale 1/{scale} batch {batch} compute {compute:.2} ms warmup iters: {warmup_iters} \
             {length} validation: {check}{gpus}"
        )
    }

    /// A part for each [`Tensor`].
    pub fn tensors(&self, ranks: usize) -> Vec<Part> {
        let (model, gpus, precision) = (self.model(), self.gpus(ranks), self.content.precision);
        let direct = |bytes| Part { bytes, longest_message: DIRECT_STEP_BYTES };
        let ring = |bytes| Part { bytes, longest_message: LONGEST_MESSAGE };
        let mut parts = vec![
            direct(tensors::lengths(&model)),
            direct(tensors::indices(&model)),
            direct(tensors::embeddings(&model, gpus, precision)),
            ring(tensors::embedding_gradients(precision)),
            ring(tensors::dense_gradients(gpus, precision)),
        ];
        parts.extend((model.row_wise().tables > 0).then(|| ring(tensors::partial_sums(precision))));
        parts
    }

    pub fn phases(&self, shape: Shape) -> Vec<Phase> {
        let Volumes { lengths, indices, pooled, row_block, dense } = self.volumes(shape.ranks);
        let splits = SPLITS_BYTES * self.model().gpus_per_host.pow(2);
        // The forward pass is a third of the work. Part of it comes before the embeddings are needed.
        let (compute, none) = (self.compute(shape.ranks), Duration::ZERO);
        let phase = |name, tensor, compute, plan| Some(Phase { name, tensor, compute, plan });
        let by_rows = |name, tensor, plan| phase(name, tensor, none, plan).filter(|_| row_block > 0);
        let phases = [
            phase("splits", Tensor::Lengths, none, shape.all_to_all(|_, _| splits)),
            phase("lengths", Tensor::Lengths, none, shape.all_to_all(|_, to| lengths[to])),
            phase("indices", Tensor::Indices, none, shape.all_to_all(|_, to| indices[to])),
            phase("embeddings", Tensor::Embeddings, compute / 6, shape.all_to_all(|from, _| pooled[from])),
            by_rows("row-sums", Tensor::PartialSums, shape.reduce_scatter(row_block)),
            phase("gradients", Tensor::Gradients, compute * 4 / 6, shape.all_to_all(|_, to| pooled[to])),
            by_rows("row-grads", Tensor::Gradients, shape.all_gather(row_block)),
            phase("dense", Tensor::Dense, compute / 6, shape.all_reduce(dense)),
        ];
        phases.into_iter().flatten().collect()
    }

    pub fn run(
        &self,
        shape: Shape,
        team: &Team,
        engine: &mut Engine,
        pool: &Pool,
        report: &mut Report,
    ) -> Result<()> {
        let (phases, mut spot_check) = (self.phases(shape), SpotCheck::new(pool));
        team.barrier()?;
        for _ in 0..self.warmup_iters {
            step(&phases, engine, &mut spot_check)?;
        }
        report.warmed_up()?;

        let sent_bytes: Vec<_> = phases.iter().map(|phase| phase.plan.sent_bytes()).collect();
        let meter = Meter::start()?;
        let (steps, times) = self.time(team, || step(&phases, engine, &mut spot_check))?;
        let reading = meter.stop(sent_bytes.iter().sum::<usize>() as f64 * steps as f64)?;

        let arithmetic = Arithmetic { data_type: DataType::Float, op: Op::Sum, ranks: shape.ranks };
        let mut wrong = spot_check.wrong;
        for (seed, phase) in (0..).zip((0..self.check).flat_map(|_| &phases)) {
            wrong += Check { arithmetic, rank: shape.rank, seed }.run(engine, &phase.plan, None)?;
        }

        let (readings, sent_bytes, wrong) =
            (team.gather(reading)?, team.gather(sent_bytes)?, team.gather(wrong)?);
        if team.rank > 0 {
            return Ok(());
        }
        let phase_times = phases.iter().enumerate().map(|(index, phase)| PhaseTimes {
            name: phase.name.into(),
            most_bytes_sent: sent_bytes.iter().map(|of_rank| of_rank[index]).max().unwrap_or(0),
            time: times.percentiles(index),
        });
        let training = Training {
            preset: self.model().name,
            batch: self.batch(shape.ranks),
            steps,
            phases: phase_times.collect(),
            step: times.percentiles(phases.len()),
            cpu_seconds_per_gb: cpu_seconds_per_gb(readings.iter()),
        };
        report.training(training, wrong.iter().sum())
    }

    /// Runs the timed steps in batches, and returns their number. Only rank 0 gets their times.
    fn time(&self, team: &Team, mut step: impl FnMut() -> Result<Vec<f64>>) -> Result<(u64, StepTimes)> {
        let length = self.duration.map_or(Length::Steps(self.iters.into()), Length::Time);
        let (started, mut done, mut times) = (Instant::now(), 0, StepTimes::new());
        let mut batch = length.next_batch(0, Duration::ZERO);
        while batch > 0 {
            let everyone = team.gather((0..batch).map(|_| step()).collect::<Result<Vec<_>>>()?)?;
            // Training goes at the pace of its slowest rank.
            for (index, first) in everyone.first().into_iter().flatten().enumerate() {
                let slowest =
                    |column: usize| everyone.iter().map(|rank| rank[index][column]).fold(0.0, f64::max);
                times.add((0..first.len()).map(slowest).collect());
            }
            done += batch;
            batch = team.broadcast(length.next_batch(done, started.elapsed()))?;
        }
        Ok((done, times))
    }
}

/// Returns the microseconds of each phase, and then those of the whole step.
fn step(phases: &[Phase], engine: &mut Engine, spot_check: &mut SpotCheck) -> Result<Vec<f64>> {
    let (start, mut times) = (Instant::now(), Vec::with_capacity(phases.len() + 1));
    for phase in phases {
        // NCCL's proxy sleeps too while the GPU computes.
        std::thread::sleep(phase.compute);
        spot_check.part = phase.tensor as usize;
        let start = Instant::now();
        engine.run(&phase.plan, 1, spot_check)?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    times.push(start.elapsed().as_secs_f64() * 1e6);
    Ok(times)
}

#[cfg(test)]
mod tests {
    use super::super::model::Table;
    use super::*;

    fn dlrm(model: Model) -> Dlrm {
        let content = Content { data: Data::Tensors, precision: model.precision };
        let (preset, model) = (Preset::Dlrm, Some(model));
        Dlrm {
            preset,
            model,
            scale: 1,
            compute_ms: None,
            iters: 1,
            duration: None,
            warmup_iters: 0,
            check: 0,
            content,
        }
    }

    /// What a rank sends in each phase.
    fn sent(model: &Model, rank: usize, ranks: usize) -> Vec<(&'static str, usize)> {
        let phases = dlrm(model.clone()).phases(Shape { rank, ranks, channels: 2, channels_per_peer: 1 });
        phases.iter().map(|phase| (phase.name, phase.plan.sent_bytes())).collect()
    }

    #[test]
    fn presets_have_the_volumes_of_the_reference_models() {
        let model = |preset: Preset| dlrm(preset.model());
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

    fn small_model(row_wise: bool) -> Model {
        let table = Table { rows: 1000, dimension: 64, indices: 2.5, count: 8, row_wise, typical_rows: 0 };
        Model { batch: 800, dense_weights: 6400, tables: vec![table], ..Preset::Dlrm.model() }
    }

    #[test]
    fn tables_sharded_by_rows_are_reduced_and_gathered() {
        let model = Model { precision: data::Precision::Bf16, index_bytes: 8, ..small_model(true) };
        // Each of 3 peers has a quarter of the rows, for this rank's 200 samples.
        let (bags, pooled) = (3 * 200 * 8, 3 * 200 * 8 * 64 * 2);
        let expected = [
            ("splits", 3 * 24),
            ("lengths", bags * 4),
            ("indices", bags * 5 / 2 / 4 * 8),
            ("embeddings", 0),
            ("row-sums", pooled),
            ("gradients", 0),
            ("row-grads", pooled),
            ("dense", 6400 * 2 * 3 / 2),
        ];
        assert_eq!(sent(&model, 0, 4), expected);
    }

    #[test]
    fn a_host_sends_what_its_gpus_send_to_other_hosts() {
        for row_wise in [false, true] {
            let of_gpu = sent(&small_model(row_wise), 0, 8);
            let of_host = sent(&Model { gpus_per_host: 4, ..small_model(row_wise) }, 0, 2);
            for ((name, gpu), (_, host)) in of_gpu.into_iter().zip(of_host) {
                // A ring leaves a host once. Otherwise each of 4 GPUs has 4 of its 7 peers elsewhere.
                let is_ring = ["row-sums", "row-grads", "dense"].contains(&name);
                assert_eq!(host, if is_ring { gpu } else { gpu / 7 * 4 * 4 }, "{name}");
            }
        }
    }
}
