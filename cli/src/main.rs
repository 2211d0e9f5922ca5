//! The `braid` command. Each subcommand has its module; this file only dispatches.

mod compare;
mod job;
mod launch;
mod perf;
mod plugin;
mod scale;
mod size;

use std::process::ExitCode;

use clap::Parser;

/// Benchmarks, checks and monitors the Braid NCCL network plugin
#[derive(Parser)]
#[command(name = "braid", version)]
enum Command {
    /// Start a command with the variables that make NCCL use Braid
    Run(launch::RunArgs),
    /// Print those variables, for `eval "$(braid env)"`
    Env(launch::EnvArgs),
    /// Run nccl-tests' benchmarks or a recommender's training step through a plugin, with no GPU
    Perf(perf::Args),
    /// Compare Braid with NCCL's Socket transport, in fresh runs or from saved nccl-tests logs
    Compare(compare::Args),
    /// Measure how Braid scales from 0 to 8 workers, beside NCCL's Socket transport
    Scale(scale::Args),
    /// One rank of a benchmark that another `braid` process supervises
    #[command(hide = true)]
    Rank(perf::rank::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => launch::run(args),
        Command::Env(args) => launch::env(args),
        Command::Perf(args) => perf::run(args),
        Command::Compare(args) => compare::run(args),
        Command::Scale(args) => scale::run(args),
        Command::Rank(args) => perf::rank::run(args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("braid: {error:#}");
        ExitCode::FAILURE
    })
}
