//! The `braid` command. Each subcommand has its module; this file only dispatches.

mod check;
mod compare;
mod job;
mod launch;
mod observe;
mod perf;
mod plugin;
mod scale;
mod size;
mod survey;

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
    /// Tell whether NCCL will use Braid here, and what would slow it
    Check(check::Args),
    /// Measure the network between hosts before a job, and name those that would slow it
    Survey(survey::Args),
    /// Show the peers of a job, the slowest first, and name the rank or link that holds it up
    Top(observe::top::Args),
    /// Read a job's records, and say what went wrong first and where
    Postmortem(observe::postmortem::Args),
    /// Print the counters of the jobs on this host for Prometheus, or write or serve them
    Metrics(observe::metrics::Args),
    /// Run nccl-tests' benchmarks or a recommender's training step through a plugin, with no GPU
    Perf(perf::Args),
    /// Compare Braid with NCCL's Socket transport, in fresh runs or from saved nccl-tests logs
    Compare(compare::Args),
    /// Measure how Braid scales from 0 to 8 workers, beside NCCL's Socket transport
    Scale(scale::Args),
    /// One rank of a benchmark that another `braid` process supervises
    #[command(hide = true)]
    Rank(job::supervisor::Assignment),
    /// One rank of a survey, likewise
    #[command(hide = true)]
    Surveyor(job::supervisor::Assignment),
    /// A step of `braid check` that runs a library's code
    #[command(hide = true)]
    Probe(check::probe::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => launch::run(args),
        Command::Env(args) => launch::env(args),
        Command::Check(args) => check::run(args),
        Command::Survey(args) => survey::run(args),
        Command::Surveyor(assignment) => survey::run_child(assignment),
        Command::Postmortem(args) => observe::postmortem::run(args),
        Command::Top(args) => observe::top::run(args),
        Command::Metrics(args) => observe::metrics::run(args),
        Command::Perf(args) => perf::run(args),
        Command::Compare(args) => compare::run(args),
        Command::Scale(args) => scale::run(args),
        Command::Rank(args) => perf::rank::run(args),
        Command::Probe(args) => check::probe::run(args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("braid: {error:#}");
        ExitCode::FAILURE
    })
}
