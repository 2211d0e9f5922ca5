//! nccl-tests' benchmark of one collective over a range of sizes.

use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::{ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

use super::data::{self, Content, Data, Pool, Precision};
use super::element::{Arithmetic, DataType, Op};
use super::engine::Engine;
use super::gpu_flags::GpuFlags;
use super::kernels::{Check, SpotCheck};
use super::meter::{Meter, Reading, cpu_seconds_per_gb};
use super::plan::{ALIGNMENT, Plan, Shape};
use super::report::{Measurement, Report, Row};
use super::soak;
use crate::job::team::Team;
use crate::size;

const DEFAULT_BYTES: usize = 32 << 20;
/// Four times the largest size in common use. Even an unchecked run holds a list of its messages.
pub(super) const MAX_BYTES: usize = 64 << 30;
/// More than this is a forgotten -f rather than a plan.
const MAX_SIZES: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    AllToAll,
    SendReceive,
}

impl Collective {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::AllToAll => "alltoall",
            Self::SendReceive => "sendrecv",
        }
    }

    /// Bus bandwidth over algorithm bandwidth.
    fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::AllGather | Self::ReduceScatter | Self::AllToAll => others,
            Self::Broadcast | Self::Reduce | Self::SendReceive => 1.0,
        }
    }

    /// Rounds a size as nccl-tests does. Returns the bytes behind its `count` and its `size` column.
    pub fn round(self, bytes: usize, data_type: DataType, ranks: usize) -> (usize, usize) {
        if matches!(self, Self::AllGather | Self::ReduceScatter | Self::AllToAll) {
            let block = bytes / ranks / ALIGNMENT * ALIGNMENT;
            (block, block * ranks)
        } else {
            let whole = bytes - bytes % data_type.bytes();
            (whole, whole)
        }
    }

    pub fn plan(self, shape: Shape, block: usize, root: usize) -> Plan {
        match self {
            Self::AllReduce => shape.all_reduce(block),
            Self::AllGather => shape.all_gather(block),
            Self::ReduceScatter => shape.reduce_scatter(block),
            Self::Broadcast => shape.broadcast(block, root),
            Self::Reduce => shape.reduce(block, root),
            Self::AllToAll => shape.all_to_all(|_, _| block),
            Self::SendReceive => shape.send_receive(block),
        }
    }
}

/// One value of a flag, or `all`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OneOrAll<T>(Option<T>);

impl<T: Copy> OneOrAll<T> {
    fn among(self, all: impl IntoIterator<Item = T>) -> Vec<T> {
        self.0.map_or_else(|| all.into_iter().collect(), |one| vec![one])
    }
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no variant is hidden").get_name().into()
}

fn named<T: ValueEnum>(text: &str) -> Result<OneOrAll<T>, String> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(OneOrAll(None));
    }
    let names = || T::value_variants().iter().cloned().map(name).collect::<Vec<_>>().join(", ");
    T::from_str(text, true).map(|one| OneOrAll(Some(one))).map_err(|_| format!("expected {} or all", names()))
}

fn root(text: &str) -> Result<OneOrAll<usize>, &'static str> {
    if text.eq_ignore_ascii_case("all") || text == "-1" {
        return Ok(OneOrAll(None));
    }
    usize::from_str(text).map(|rank| OneOrAll(Some(rank))).map_err(|_| "expected a rank or all")
}

fn one(text: &str) -> Result<u8, String> {
    (text == "1").then_some(1).ok_or_else(|| {
        format!("every rank is a process of its own here: use --ranks {text}, or have the launcher start that many on each host")
    })
}

#[derive(clap::Args, Clone, Debug, Serialize, Deserialize)]
#[command(next_help_heading = "As in nccl-tests", allow_negative_numbers = true)]
pub struct Sweep {
    /// Smallest size; K, M and G are powers of 1024 [default: 32M]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = size::parse)]
    minbytes: Option<usize>,
    /// Largest size [default: 32M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size::parse)]
    maxbytes: Option<usize>,
    /// Step between sizes
    #[arg(short = 'i', long, value_name = "SIZE", default_value = "1M", value_parser = size::parse)]
    stepbytes: usize,
    /// Factor between sizes; above 1 it replaces the step
    #[arg(short = 'f', long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    stepfactor: u32,
    /// Timed iterations
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    iters: u32,
    /// Iterations before the timed ones, for each size
    #[arg(short = 'w', long = "warmup_iters", alias = "warmup-iters", value_name = "N", default_value_t = 1)]
    warmup_iters: u32,
    /// Iterations whose whole result is computed and checked; 0 for none
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1)]
    check: u32,
    /// int8, uint8, int32, uint32, int64, uint64, half (fp16), float (fp32), double, bfloat16 (bf16) or all
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "float", value_parser = named::<DataType>)]
    datatype: OneOrAll<DataType>,
    /// sum, prod, max, min, avg or all
    #[arg(short = 'o', long, default_value = "sum", value_parser = named::<Op>)]
    op: OneOrAll<Op>,
    /// Root of broadcast and reduce, or all
    #[arg(short = 'r', long, value_name = "RANK", default_value = "0", value_parser = root)]
    root: OneOrAll<usize>,
    /// Operations in each iteration
    #[arg(short = 'm', long = "agg_iters", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    agg_iters: u32,
    /// Times to run the whole table; 0 for no end
    #[arg(short = 'N', long = "run_cycles", value_name = "N", default_value_t = 1)]
    run_cycles: u32,
    /// Run the table over and over for this long instead, such as 90s, 5m or 12h
    #[arg(long, value_name = "TIME", value_parser = soak::parse_duration, conflicts_with = "run_cycles")]
    #[serde(skip_serializing_if = "Option::is_none")]
    duration: Option<Duration>,
    /// Whose time to give: 0 rank 0's, 1 the mean, 2 the least, 3 the most
    #[arg(short = 'a', long, value_name = "0-3", default_value_t = 1, value_parser = value_parser!(u8).range(..=3))]
    average: u8,
    /// 1 waits and meets the other ranks after each operation, 2 only waits, 3 meets after each iteration
    #[arg(short = 'z', long, value_name = "0-3", default_value_t = 0, value_parser = value_parser!(u8).range(..=3))]
    blocking: u8,
    /// 1 ends each row with the time of day
    #[arg(short = 'S', long = "report_timestamps", value_name = "0|1", default_value_t = 0)]
    report_timestamps: u8,
    #[command(flatten)]
    #[serde(skip)]
    pub(super) gpu_flags: GpuFlags,
    /// Only 1, so that the usual command lines work
    #[arg(short = 'g', long, value_name = "1", value_parser = one)]
    ngpus: Option<u8>,
    /// Only 1, likewise
    #[arg(short = 't', long, value_name = "1", value_parser = one)]
    nthreads: Option<u8>,
    #[arg(skip)]
    pub(super) content: Content,
}

/// One row of the table.
struct Case {
    bytes: usize,
    data_type: DataType,
    op: Op,
    root: Option<usize>,
}

/// What one rank saw out of place or in place.
#[derive(Serialize, Deserialize)]
struct Outcome {
    reading: Reading,
    wrong: u64,
}

impl Sweep {
    pub fn set_content(&mut self, flags: &data::Flags) -> Result<()> {
        let usual = if flags.precision.is_some() { Data::Tensors } else { Data::Random };
        let data = flags.data.clone().unwrap_or(usual);
        let precision = match (&data, flags.precision, self.datatype.0) {
            (Data::Tensors, Some(precision), _) => precision,
            (_, Some(_), _) => bail!("--precision is for --data tensors, and for dlrm"),
            (Data::Tensors, _, Some(DataType::Bfloat16)) => Precision::Bf16,
            (Data::Tensors, _, Some(DataType::Half)) => Precision::Fp16,
            (Data::Tensors, _, other) if other != Some(DataType::Float) => {
                bail!(
                    "--data tensors makes gradients for -d float, bfloat16 or half; for others, give a file"
                )
            }
            _ => Precision::Fp32,
        };
        self.content = Content { data, precision };
        Ok(())
    }

    /// One end that is given moves the other's default out of its way.
    fn bounds(&self) -> (usize, usize) {
        let smallest = self.minbytes.unwrap_or(DEFAULT_BYTES.min(self.maxbytes.unwrap_or(DEFAULT_BYTES)));
        (smallest, self.maxbytes.unwrap_or(DEFAULT_BYTES.max(smallest)))
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        let (smallest, largest) = self.bounds();
        let next = |&bytes: &usize| match self.stepfactor {
            1 => bytes.checked_add(self.stepbytes),
            factor => bytes.checked_mul(factor as usize),
        };
        std::iter::successors(Some(smallest), next).take_while(move |&bytes| bytes <= largest)
    }

    pub fn validate(&self, ranks: usize) -> Result<()> {
        let (smallest, largest) = self.bounds();
        ensure!(
            largest <= MAX_BYTES,
            "{} is above the limit of {}",
            size::rounded(largest),
            size::exact(MAX_BYTES)
        );
        ensure!(
            smallest <= largest,
            "-b {} is larger than -e {}",
            size::exact(smallest),
            size::exact(largest)
        );
        ensure!(self.iters.checked_mul(self.agg_iters).is_some(), "-n times -m is over {}", u32::MAX);
        ensure!(self.stepfactor == 1 || smallest > 0, "-f cannot multiply its way up from -b 0");
        ensure!(self.stepfactor > 1 || self.stepbytes > 0, "-i 0 would never get past the first size");
        ensure!(self.sizes().nth(MAX_SIZES).is_none(), "that is over {MAX_SIZES} sizes: raise -i, or use -f");
        if let Some(root) = self.root.0.filter(|&root| root >= ranks) {
            bail!("-r {root} is not one of the {ranks} ranks, which count from 0");
        }
        Ok(())
    }

    /// The memory that a rank needs for checking.
    pub fn data_bytes(&self) -> usize {
        if self.check == 0 { 0 } else { 2 * self.sizes().last().unwrap_or(0) }
    }

    pub fn describe(&self) -> String {
        let Self { stepbytes, stepfactor, warmup_iters, iters, agg_iters, check, .. } = self;
        let (smallest, largest) = self.bounds();
        let step =
            if *stepfactor > 1 { format!("{stepfactor}(factor)") } else { format!("{stepbytes}(bytes)") };
        let unusual =
            |name, value, usual| if value == usual { String::new() } else { format!(" {name}: {value}") };
        let timing = unusual("blocking", self.blocking, 0) + &unusual("average", self.average, 1);
        format!(
            "nThread 1 nGpus 1 minBytes {smallest} maxBytes {largest} step: {step} warmup iters: {warmup_iters} \
             iters: {iters} agg iters: {agg_iters} validation: {check} graph: 0{timing}"
        )
    }

    fn operations(&self) -> f64 {
        f64::from(self.iters) * f64::from(self.agg_iters)
    }

    fn cases(&self, collective: Collective, ranks: usize) -> impl Iterator<Item = Case> {
        let ops = match collective {
            Collective::AllReduce | Collective::ReduceScatter | Collective::Reduce => {
                self.op.among(Op::value_variants().iter().copied())
            }
            _ => vec![Op::Sum],
        };
        let roots = match collective {
            Collective::Broadcast | Collective::Reduce => {
                self.root.among(0..ranks).into_iter().map(Some).collect()
            }
            _ => vec![None],
        };
        let mut kinds = Vec::new();
        for data_type in self.datatype.among(DataType::value_variants().iter().copied()) {
            for &op in &ops {
                kinds.extend(roots.iter().map(|&root| (data_type, op, root)));
            }
        }
        let cycles = if self.run_cycles == 0 { usize::MAX } else { self.run_cycles as usize };
        kinds.into_iter().flat_map(move |(data_type, op, root)| {
            let sizes = (0..cycles).flat_map(|_| self.sizes());
            sizes.map(move |bytes| Case { bytes, data_type, op, root })
        })
    }
}

/// A sweep on one rank.
pub struct Run<'a, 'net> {
    pub sweep: &'a Sweep,
    pub collective: Collective,
    pub shape: Shape,
    pub team: &'a Team,
    pub engine: &'a mut Engine<'net>,
    pub pool: &'a Pool,
    /// Whether to fill the in-place columns too.
    pub in_place: bool,
}

impl Run<'_, '_> {
    pub fn all(&mut self, report: &mut Report) -> Result<()> {
        report.has_timestamps = self.sweep.report_timestamps != 0;
        report.table_heading()?;
        let (sweep, collective, ranks) = (self.sweep, self.collective, self.shape.ranks);
        let (started, tables) = (Instant::now(), if sweep.duration.is_some() { usize::MAX } else { 1 });
        for (seed, case) in (0..).zip((0..tables).flat_map(|_| sweep.cases(collective, ranks))) {
            if let Some(duration) = sweep.duration
                && seed > 0
                && self.team.broadcast(started.elapsed() >= duration)?
            {
                break;
            }
            let (block, size) = self.collective.round(case.bytes, case.data_type, self.shape.ranks);
            let plan = self.collective.plan(self.shape, block, case.root.unwrap_or(0));
            let outcomes = self.measure(&case, &plan, seed, report)?;
            let everyone = self.team.gather(outcomes)?;
            if everyone.is_empty() {
                continue;
            }
            let column = |index: usize, checkable: bool| {
                let outcomes: Vec<_> = everyone.iter().map(|outcomes| &outcomes[index]).collect();
                self.summarise(size, &outcomes, checkable)
            };
            let moves_only = matches!(
                self.collective,
                Collective::AllGather | Collective::Broadcast | Collective::AllToAll
            );
            report.row(Row {
                size,
                count: block / case.data_type.bytes(),
                data_type: name(case.data_type),
                redop: if moves_only { "none".into() } else { name(case.op) },
                root: case.root.map_or(-1, |root| root as i64),
                out_of_place: column(0, true),
                in_place: self.in_place.then(|| column(1, plan.in_place.is_some())),
            })?;
        }
        report.table_footer()
    }

    fn measure(&mut self, case: &Case, plan: &Plan, seed: u64, report: &Report) -> Result<Vec<Outcome>> {
        let mut spot_check = SpotCheck::new(self.pool);
        // The warm-up follows the barrier, because it lines the ranks up more tightly than that does.
        self.team.barrier()?;
        self.engine.run(plan, self.sweep.warmup_iters, &mut spot_check)?;
        report.warmed_up()?;
        let mut outcomes = Vec::new();
        for _ in 0..1 + usize::from(self.in_place) {
            let meter = Meter::start()?;
            self.iterate(plan, &mut spot_check)?;
            let reading = meter.stop(plan.sent_bytes() as f64 * self.sweep.operations())?;
            outcomes.push(Outcome { reading, wrong: std::mem::take(&mut spot_check.wrong) });
        }
        // Checking would take the cores of ranks that are still being timed.
        self.team.barrier()?;
        let arithmetic = Arithmetic { data_type: case.data_type, op: case.op, ranks: self.shape.ranks };
        let layouts = std::iter::once(None).chain(plan.in_place.map(Some));
        for (outcome, layout) in outcomes.iter_mut().zip(layouts) {
            for round in 0..u64::from(self.sweep.check) {
                let seed = seed << 33 | round << 1 | u64::from(layout.is_some());
                outcome.wrong +=
                    Check { arithmetic, rank: self.shape.rank, seed }.run(self.engine, plan, layout)?;
            }
        }
        Ok(outcomes)
    }

    fn iterate(&mut self, plan: &Plan, spot_check: &mut SpotCheck) -> Result<()> {
        let &Sweep { iters, agg_iters, blocking, .. } = self.sweep;
        let at_once = [iters * agg_iters, 1, 1, agg_iters][usize::from(blocking)];
        for _ in 0..iters * agg_iters / at_once {
            self.engine.run(plan, at_once, spot_check)?;
            if matches!(blocking, 1 | 3) {
                self.team.barrier()?;
            }
        }
        Ok(())
    }

    fn summarise(&self, size: usize, outcomes: &[&Outcome], checkable: bool) -> Measurement {
        let times = outcomes.iter().map(|outcome| outcome.reading.seconds / self.sweep.operations());
        let seconds = match self.sweep.average {
            0 => times.take(1).sum(),
            1 => times.sum::<f64>() / outcomes.len() as f64,
            2 => times.fold(f64::INFINITY, f64::min),
            _ => times.fold(0.0, f64::max),
        };
        let alg_bw = if size == 0 { 0.0 } else { size as f64 / 1e9 / seconds };
        let wrong = outcomes.iter().map(|outcome| outcome.wrong).sum();
        Measurement {
            time: seconds * 1e6,
            alg_bw,
            bus_bw: alg_bw * self.collective.bus_factor(self.shape.ranks),
            // A bad spot check is reported even where nothing else is checked.
            nwrong: (wrong > 0 || checkable && self.sweep.check > 0).then_some(wrong),
            cpu_seconds_per_gb: cpu_seconds_per_gb(outcomes.iter().map(|outcome| &outcome.reading)),
        }
    }
}
