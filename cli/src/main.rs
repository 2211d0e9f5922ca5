//! The `braid` command. Each subcommand has its module; this file only dispatches.

mod check;
mod compare;
mod job;
mod launch;
mod manual;
mod observe;
mod perf;
mod plugin;
mod scale;
mod size;
mod survey;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// The end of a command's help.
macro_rules! examples {
    ($($line:literal),+) => { concat!("Examples:", $("\n  ", $line),+) };
}

/// Benchmarks, checks and monitors the Braid NCCL network plugin
#[derive(Parser)]
#[command(name = "braid", version, after_help = examples!("braid check", "braid run -- torchrun train.py", "braid top"))]
enum Command {
    /// Start a command with the variables that make NCCL use Braid
    #[command(after_help = examples!("braid run -- torchrun train.py", "braid run --nccl 2.21.5 -- python train.py"))]
    Run(launch::RunArgs),
    /// Print those variables, for `eval "$(braid env)"`
    #[command(after_help = examples!("braid env", "braid env --plain"))]
    Env(launch::EnvArgs),
    /// Tell whether NCCL will use Braid here, and what would slow it
    #[command(after_help = examples!("braid check", "braid run -- braid check --json"))]
    Check(check::Args),
    /// Measure the network between hosts before a job, and name those that would slow it
    #[command(after_help = examples!("braid survey --svg rates.svg", "braid survey --ranks 6 --net lan"))]
    Survey(survey::Args),
    /// Show each job's hosts and peers, and name the host or link that holds it up
    #[command(after_help = examples!("braid top", "braid top gpu-1 gpu-2 gpu-3 -d 10", "braid top --dir /shared/records --job 4211"))]
    Top(observe::top::Args),
    /// Read a job's records, and say what went wrong first and where
    #[command(after_help = examples!("braid postmortem /shared/records", "braid postmortem /shared/records --job 4211 --json"))]
    Postmortem(observe::postmortem::Args),
    /// Print the counters of the jobs on this host for Prometheus, or write or serve them
    #[command(after_help = examples!("braid metrics --listen :9477", "braid metrics --listen :9477 --dir /var/lib/braid --prune 7d", "braid metrics --textfile braid.prom --interval 15"))]
    Metrics(observe::metrics::Args),
    /// Run nccl-tests' benchmarks or a recommender's training step through a plugin, with no GPU
    #[command(after_help = examples!("braid perf all_reduce -b 8 -e 64M -f 2", "braid perf dlrm --ranks 4"))]
    Perf(perf::Args),
    /// Compare Braid with NCCL's Socket transport, in fresh runs or from saved nccl-tests logs
    #[command(after_help = examples!("braid compare all_reduce", "braid compare --log socket=socket.log --log braid=braid.log"))]
    Compare(compare::Args),
    /// Measure how Braid scales from 0 to 8 workers, beside NCCL's Socket transport
    #[command(after_help = examples!("braid scale"))]
    Scale(scale::Args),
    /// Print the script with which a shell completes this command
    #[command(after_help = examples!("braid completions bash", "braid completions zsh"))]
    Completions(manual::CompletionsArgs),
    /// Write the man pages to a folder
    #[command(after_help = examples!("braid man share/man/man1"))]
    Man(manual::ManArgs),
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
        Command::Completions(args) => manual::completions(args, Command::command()),
        Command::Man(args) => manual::man(args, Command::command()),
        Command::Rank(args) => perf::rank::run(args),
        Command::Probe(args) => check::probe::run(args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("braid: {error:#}");
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_it_accepts() {
        for command in Command::command().get_subcommands().filter(|it| !it.is_hide_set()) {
            let help = command.get_after_help().unwrap_or_else(|| panic!("{command} has none")).to_string();
            for example in help.lines().skip(1) {
                Command::try_parse_from(example.split_whitespace())
                    .unwrap_or_else(|error| panic!("{example}: {error}"));
            }
        }
    }

    #[test]
    fn json_is_always_j() {
        for command in Command::command().get_subcommands() {
            let mut flags = command.get_arguments().filter(|it| it.get_long() == Some("json"));
            assert!(flags.all(|it| it.get_short() == Some('J')), "{command}");
        }
    }
}
