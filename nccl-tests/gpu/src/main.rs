//! Checks real NCCL collectives over Braid. Each rank is a process that claims a host of its own, so one
//! GPU is enough and all traffic crosses the plugin.

mod case;
mod comm;
mod job;
mod libraries;
mod rank;
mod resets;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};

use case::Case;
use job::Launcher;

/// Checks real all-reduce, all-gather and all-to-all over Braid, on one GPU or more.
#[derive(Parser)]
struct Arguments {
    /// Run only the cases whose name has this text, such as `tree/ll128` or `resets`
    #[arg(default_value = "")]
    filter: String,
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/release/libnccl_net_braid.so"))]
    plugin: PathBuf,
    /// NCCL 2.26 or later
    #[arg(long, default_value = "libnccl.so.2")]
    nccl: PathBuf,
    /// Three is the least with which a ring forwards data
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(2..=16))]
    ranks: u32,
    #[command(flatten)]
    role: rank::Role,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = match arguments.role.rank {
        Some(rank) => rank::run(rank, arguments.ranks, &arguments.role),
        None => run_cases(&arguments),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("FAILED: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run_cases(arguments: &Arguments) -> Result<()> {
    let filter = arguments.filter.to_lowercase();
    let cases: Vec<_> = Case::all().filter(|case| case.to_string().contains(&filter)).collect();
    ensure!(!cases.is_empty(), "no case has {filter:?} in its name");
    if let Some(reason) = libraries::why_no_gpu()? {
        println!("SKIPPED: {reason}, so no collective ran on a GPU");
        println!("0 passed, 0 failed, {} skipped", cases.len());
        return Ok(());
    }
    let plugin = &arguments.plugin;
    let plugin = plugin.canonicalize().with_context(|| format!("there is no plugin at {plugin:?}"))?;
    let launcher = Launcher::new(plugin, &libraries::find(&arguments.nccl)?, arguments.ranks)?;
    let mut failed = 0;
    for case in &cases {
        match launcher.run(case) {
            Ok(remark) => println!("{case} ... ok{remark}"),
            Err(error) => {
                println!("{case} ... FAILED: {error:#}");
                failed += 1;
            }
        }
    }
    println!("{} passed, {failed} failed", cases.len() - failed);
    ensure!(failed == 0, "see above");
    Ok(())
}
