//! The benchmarks that can be asked for.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::data::{self, Content, Data, Part, Pool};
use super::dlrm::{self, Dlrm};
use super::dump::Dump;
use super::engine::Wiring;
use super::plan::{LONGEST_MESSAGE, Shape};
use super::sweep::{Collective, Sweep};
use super::tensors;
use crate::job::memory;
use crate::size;

/// What a pool takes at most, with the parts that it is made from.
const POOL_BYTES: usize = 52 << 20;

#[derive(clap::Subcommand, Clone, Debug, Serialize, Deserialize)]
#[command(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Workload {
    /// Every rank gets the reduction of all ranks' buffers
    #[command(aliases = ["allreduce", "all-reduce", "all_reduce_perf"])]
    AllReduce(Sweep),
    /// Every rank gets every rank's block
    #[command(aliases = ["allgather", "all-gather", "all_gather_perf"])]
    AllGather(Sweep),
    /// Every rank gets one block of the reduction
    #[command(aliases = ["reducescatter", "reduce-scatter", "reduce_scatter_perf"])]
    ReduceScatter(Sweep),
    /// Every rank gets the root's buffer
    #[command(alias = "broadcast_perf")]
    Broadcast(Sweep),
    /// The root gets the reduction
    #[command(alias = "reduce_perf")]
    Reduce(Sweep),
    /// Every rank sends a block to every other
    #[command(aliases = ["all_to_all", "all-to-all", "alltoall_perf"])]
    Alltoall(Sweep),
    /// Every rank sends its buffer to the next
    #[command(aliases = ["send_recv", "sendrecv_perf"])]
    Sendrecv(Sweep),
    /// A recommender's training step: skewed all-to-alls, an all-reduce and compute gaps
    Dlrm(Dlrm),
}

pub enum Kind<'a> {
    Sweep(Collective, &'a Sweep),
    Training(&'a Dlrm),
}

impl Workload {
    /// Reads a built-in command line.
    pub fn from_words(words: &str) -> Self {
        #[derive(clap::Parser)]
        #[command(no_binary_name = true)]
        struct Line {
            #[command(subcommand)]
            workload: Workload,
        }
        <Line as clap::Parser>::parse_from(words.split(' ')).workload
    }

    /// Applies `--data` and `--precision`, whose defaults depend on the benchmark.
    pub(super) fn set_content(&mut self, flags: &data::Flags) -> Result<()> {
        match self {
            Self::AllReduce(sweep)
            | Self::AllGather(sweep)
            | Self::ReduceScatter(sweep)
            | Self::Broadcast(sweep)
            | Self::Reduce(sweep)
            | Self::Alltoall(sweep)
            | Self::Sendrecv(sweep) => sweep.set_content(flags)?,
            Self::Dlrm(model) => model.set_content(flags),
        }
        if let Data::File(path) = &self.content().data {
            Dump::open(path)?;
        }
        Ok(())
    }

    pub(super) fn content(&self) -> &Content {
        match self.kind() {
            Kind::Sweep(_, sweep) => &sweep.content,
            Kind::Training(model) => &model.content,
        }
    }

    pub(super) fn pool(&self, ranks: usize) -> Result<Pool> {
        let Content { data, precision } = self.content();
        let bytes = match (data, self.kind()) {
            (Data::Tensors, Kind::Training(model)) => return Ok(Pool::new(&model.tensors(ranks))),
            (Data::Tensors, Kind::Sweep(..)) => tensors::dense_gradients(ranks, *precision),
            (Data::Random, _) => data::random(),
            (Data::File(path), _) => Dump::open(path)?.read()?,
        };
        Ok(Pool::new(&[Part { bytes, longest_message: LONGEST_MESSAGE }]))
    }

    /// What Braid's codec leaves of each part of the pool, with the part's name.
    pub(super) fn compressed_sizes(pool: &Pool) -> Vec<(String, f64)> {
        let shares = pool.compressed_shares();
        let names = if shares.len() == 1 { &["all"][..] } else { &dlrm::TENSOR_NAMES };
        names.iter().map(|&name| name.into()).zip(shares).collect()
    }

    pub(super) fn kind(&self) -> Kind<'_> {
        match self {
            Self::AllReduce(sweep) => Kind::Sweep(Collective::AllReduce, sweep),
            Self::AllGather(sweep) => Kind::Sweep(Collective::AllGather, sweep),
            Self::ReduceScatter(sweep) => Kind::Sweep(Collective::ReduceScatter, sweep),
            Self::Broadcast(sweep) => Kind::Sweep(Collective::Broadcast, sweep),
            Self::Reduce(sweep) => Kind::Sweep(Collective::Reduce, sweep),
            Self::Alltoall(sweep) => Kind::Sweep(Collective::AllToAll, sweep),
            Self::Sendrecv(sweep) => Kind::Sweep(Collective::SendReceive, sweep),
            Self::Dlrm(model) => Kind::Training(model),
        }
    }

    pub fn name(&self) -> &'static str {
        match self.kind() {
            Kind::Sweep(collective, _) => collective.name(),
            Kind::Training(_) => "dlrm",
        }
    }

    pub fn describe(&self, ranks: usize) -> String {
        match self.kind() {
            Kind::Sweep(_, sweep) => sweep.describe(),
            Kind::Training(model) => model.describe(ranks),
        }
    }

    pub fn validate(&self, ranks: usize) -> Result<()> {
        match self.kind() {
            Kind::Sweep(_, sweep) => sweep.validate(ranks),
            Kind::Training(model) => model.validate(ranks),
        }
    }

    pub(super) fn ignored_flags(&self) -> Option<String> {
        match self.kind() {
            Kind::Sweep(_, sweep) => sweep.gpu_flags.given(),
            Kind::Training(_) => None,
        }
    }

    pub(super) fn wiring(&self, shape: Shape) -> Wiring {
        match self.kind() {
            Kind::Sweep(collective, _) => Wiring::of(shape, [&collective.plan(shape, 0, 0)]),
            Kind::Training(model) => Wiring::of(shape, model.phases(shape).iter().map(|phase| &phase.plan)),
        }
    }

    /// Refuses work for which this host has no room, with `neighbours` ranks like this one on it.
    pub(super) fn ensure_room(&self, shape: Shape, neighbours: usize) -> Result<()> {
        let data = match self.kind() {
            Kind::Sweep(_, sweep) => sweep.data_bytes(),
            Kind::Training(model) => model.data_bytes(shape),
        };
        let each = data + POOL_BYTES + self.wiring(shape).buffer_bytes();
        let (needed, allowed) = (neighbours * each, memory::allowed_to_a_process());
        ensure!(
            each <= allowed,
            "out of memory: a rank needs {}, and ulimit allows {}; use a smaller size, or -c 0",
            size::rounded(each),
            size::rounded(allowed)
        );
        let available = memory::available().unwrap_or(usize::MAX);
        ensure!(
            needed <= available,
            "the {neighbours} ranks on this host need {} of memory, but {} is available: \
             use a smaller size, fewer ranks or channels, or -c 0",
            size::rounded(needed),
            size::rounded(available)
        );
        Ok(())
    }
}
