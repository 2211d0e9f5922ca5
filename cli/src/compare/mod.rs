//! `braid compare`: several transports side by side, as a table of ratios and a chart.

mod chart;
mod conclusion;
mod facts;
mod json;
pub mod live;
mod log;
pub mod results;
mod run;
mod saved;

use std::io::{Write, stderr, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::perf::Workload;
use crate::perf::report::is_stdout;
use crate::plugin::Choice;
use results::Results;

/// Socket as shipped, then NCCL's own tunings for AWS and Google Cloud, and many sockets, up to its limit.
const DEFAULT_PLUGINS: [&str; 6] =
    ["braid", "socket", "socket-2x8", "socket-4x1", "socket-1x16", "socket-1x64"];
/// Short enough for Socket as shipped on a capped network.
const DEFAULT_WORKLOAD: &str = "all_reduce -b 64K -e 16M -f 4 -n 5 -w 2";

#[derive(clap::Args)]
#[command(subcommand_value_name = "BENCHMARK", subcommand_help_heading = "Benchmarks")]
#[command(after_help = format!("Without a benchmark or a log, it runs: {DEFAULT_WORKLOAD}"))]
pub struct Args {
    #[command(subcommand)]
    workload: Option<Workload>,
    /// Read a saved log or JSON file, of nccl-tests or of braid, and run nothing; repeat a NAME for repeated runs
    #[arg(long, value_name = "NAME=FILE", conflicts_with_all = ["plugin", "net", "runs", "ranks", "rank"])]
    log: Vec<saved::NamedLog>,
    /// A transport to run, as in `braid perf`; give it once for each
    #[arg(long, global = true, value_name = "TRANSPORT", default_values = DEFAULT_PLUGINS)]
    plugin: Vec<Choice>,
    #[command(flatten)]
    outputs: Outputs,
    #[command(flatten)]
    trials: live::Trials,
}

#[derive(clap::Args)]
pub struct Outputs {
    /// Draw a chart in this file
    #[arg(long, global = true, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Write every figure and every run to this file as JSON, or with - to standard output
    #[arg(short = 'J', long, global = true, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.log.is_empty() {
        let workload = args.workload.unwrap_or_else(|| Workload::from_words(DEFAULT_WORKLOAD));
        let results = Results::new(args.plugin.iter().map(|plugin| plugin.label.clone()).collect());
        return measure(&args.trials, &workload, &args.plugin, results, &args.outputs);
    }
    ensure!(args.workload.is_none(), "give either --log or a benchmark to run, not both");
    args.outputs.publish(&saved::compare(&args.log)?)?;
    Ok(ExitCode::SUCCESS)
}

/// Runs the trials and publishes their results, also those from before a failure.
pub fn measure(
    trials: &live::Trials,
    workload: &Workload,
    plugins: &[Choice],
    mut results: Results,
    outputs: &Outputs,
) -> Result<ExitCode> {
    if trials.leads()? {
        outputs.ensure_writable()?;
    }
    let outcome = trials.run(workload, plugins, &mut results);
    if !results.groups.is_empty() {
        outputs.publish(&results)?;
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

impl Outputs {
    /// Finds a bad path before the runs rather than after them, and leaves no trace.
    fn ensure_writable(&self) -> Result<()> {
        for path in self.svg.iter().chain(self.json.iter().filter(|path| !is_stdout(path))) {
            let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
            let probe = if path.exists() {
                std::fs::File::options().append(true).open(path)
            } else {
                tempfile::tempfile_in(folder)
            };
            probe.with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    fn publish(&self, results: &Results) -> Result<()> {
        let write = |path: &Path, text: String| {
            std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
        };
        let takes_stdout = self.json.as_deref().is_some_and(is_stdout);
        let mut tables: Box<dyn Write> = if takes_stdout { Box::new(stderr()) } else { Box::new(stdout()) };
        tables.write_all(results.tables().as_bytes())?;
        if let Some(path) = &self.svg {
            write(path, chart::draw(results)?)?;
        }
        if let Some(path) = &self.json {
            let text = serde_json::to_string_pretty(&results.all_lines())? + "\n";
            if takes_stdout { stdout().write_all(text.as_bytes())? } else { write(path, text)? }
        }
        Ok(())
    }
}

/// Names a kind of row, such as `reduce float sum root 0`.
fn describe_kind(test: &str, data_type: &str, op: Option<&str>, root: Option<u32>) -> String {
    let op = op.filter(|op| *op != "none").map(|op| format!(" {op}")).unwrap_or_default();
    let root = root.map(|root| format!(" root {root}")).unwrap_or_default();
    format!("{test} {data_type}{op}{root}")
}
