//! `braid scale`: Braid with each number of workers, beside NCCL's Socket transport.

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::value_parser;

use crate::compare::results::{Reference, Results};
use crate::compare::{self, Outputs, live};
use crate::job::cores::real_cores;
use crate::job::launcher::Placement;
use crate::perf::Workload;
use crate::plugin::Choice;

/// As shipped, which is the baseline, and with as many threads as the middle and top of the range.
const SOCKETS: [&str; 3] = ["socket", "socket-4x1", "socket-8x1"];
/// Large messages, and enough warm-up for flows to reach their workers.
const DEFAULT_WORKLOAD: &str = "all_reduce -b 64M -e 64M -n 20 -w 5";
/// On a slowed clock the same would take a minute a run, and a full check longer than the timed part.
const SLOWED_WORKLOAD: &str = "all_reduce -b 32M -e 32M -n 4 -w 2 -c 0";
/// What a rank has on a large GPU host.
const USUAL_CORES: u16 = 12;

#[derive(clap::Args)]
#[command(subcommand_value_name = "BENCHMARK", subcommand_help_heading = "Benchmarks")]
#[command(after_help = format!("Without a benchmark, it runs: {DEFAULT_WORKLOAD}\nOn a slowed clock: {SLOWED_WORKLOAD}"))]
pub struct Args {
    #[command(subcommand)]
    workload: Option<Workload>,
    /// The values of NCCL_BRAID_WORKERS to try, separated by commas
    #[arg(long, global = true, value_name = "N", value_delimiter = ',', default_value = "0,1,2,3,4,5,6,7,8", value_parser = value_parser!(u8).range(..=64))]
    workers: Vec<u8>,
    /// Use only the machine's own cores, even if they are too few
    #[arg(long, global = true, conflicts_with = "cores")]
    real_cores: bool,
    #[command(flatten)]
    outputs: Outputs,
    #[command(flatten)]
    trials: live::Trials,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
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

    choose_clock(&mut args)?;
    let usual = if args.trials.setup.cores.cores.is_some() { SLOWED_WORKLOAD } else { DEFAULT_WORKLOAD };
    let workload = args.workload.unwrap_or_else(|| Workload::from_words(usual));
    let results =
        Results { reference: Reference::Baseline(0), subject: names.len() - 1, ..Results::new(names) };
    compare::measure(&args.trials, &workload, &plugins, results, &args.outputs)
}

/// Slows the clock if the machine has too few cores for the ranks that this process starts.
fn choose_clock(args: &mut Args) -> Result<()> {
    let (setup, real) = (&mut args.trials.setup, real_cores());
    let placement = setup.placement.placement()?;
    // Each rank has its calling thread besides its workers.
    let each = u16::from(args.workers.iter().max().copied().unwrap_or(0)) + 1;
    let threads = usize::from(each) * if let Placement::Local(ranks) = placement { ranks } else { 1 };
    if threads <= real || setup.cores.cores.is_some() || !placement.leads() {
        return Ok(());
    }
    if args.real_cores || matches!(placement, Placement::Seated(_)) {
        eprintln!(
            "braid: warning: up to {threads} busy threads will share {real} cores, which cannot show scaling"
        );
        return Ok(());
    }
    let cores = each.max(USUAL_CORES);
    eprintln!(
        "braid: {threads} busy threads need more than these {real} cores, so each rank gets {cores} by a slowed \
         clock; --real-cores turns that off"
    );
    setup.cores.cores = Some(cores);
    Ok(())
}
