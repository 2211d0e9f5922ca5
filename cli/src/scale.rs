//! `braid scale`: Braid with each number of workers, beside NCCL's Socket transport.

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::value_parser;

use crate::compare::results::{Reference, Results};
use crate::compare::{self, Outputs, live};
use crate::perf::Workload;
use crate::plugin::Choice;

/// As shipped, which is the baseline, and with as many threads as the middle and top of the range.
const SOCKETS: [&str; 3] = ["socket", "socket-4x1", "socket-8x1"];
/// Large messages, and enough warm-up for flows to reach their workers.
const DEFAULT_WORKLOAD: &str = "all_reduce -b 64M -e 64M -n 20 -w 5";

#[derive(clap::Args)]
#[command(subcommand_value_name = "BENCHMARK", subcommand_help_heading = "Benchmarks")]
#[command(after_help = format!("Without a benchmark, it runs: {DEFAULT_WORKLOAD}"))]
pub struct Args {
    #[command(subcommand)]
    workload: Option<Workload>,
    /// The values of NCCL_BRAID_WORKERS to try, separated by commas
    #[arg(long, global = true, value_name = "N", value_delimiter = ',', default_value = "0,1,2,3,4,5,6,7,8", value_parser = value_parser!(u8).range(..=64))]
    workers: Vec<u8>,
    #[command(flatten)]
    outputs: Outputs,
    #[command(flatten)]
    trials: live::Trials,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let sockets = SOCKETS.map(|name| (name.to_owned(), name.to_owned()));
    let forced = args
        .workers
        .iter()
        .map(|count| (format!("braid-{count}"), format!("braid,NCCL_BRAID_WORKERS={count}")));
    let automatic = ("braid-auto".to_owned(), "braid,NCCL_BRAID_WORKERS=".to_owned());
    let (names, choices): (Vec<_>, Vec<_>) = sockets.into_iter().chain(forced).chain([automatic]).unzip();
    let plugins = choices
        .iter()
        .map(|text| text.parse())
        .collect::<Result<Vec<Choice>, _>>()
        .map_err(|error| anyhow!(error))?;

    // Each rank has its calling thread besides its workers.
    let (cores, most) =
        (std::thread::available_parallelism()?.get(), args.workers.iter().max().copied().unwrap_or(0));
    let threads = args.trials.local_ranks()? * (usize::from(most) + 1);
    if threads > cores && args.trials.leads()? {
        eprintln!(
            "braid: warning: up to {threads} busy threads will share {cores} cores, which cannot show scaling"
        );
    }

    let results = Results { reference: Reference::Baseline(0), ..Results::new(names) };
    let workload = args.workload.unwrap_or_else(|| Workload::from_words(DEFAULT_WORKLOAD));
    compare::measure(&args.trials, &workload, &plugins, results, &args.outputs)
}
