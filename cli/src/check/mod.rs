//! `braid check`: whether a job started from here would run on Braid, and what would slow it.

mod limits;
mod loading;
pub mod probe;
mod settings;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use nccl_net_braid::VERSION;

use crate::launch::Plugin;
use crate::launch::variables::Variables;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    plugin: Plugin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    Ok,
    Note,
    /// The job would run, but may be slower than it could be.
    Warning,
    /// The job would fail, or not run as it was told to.
    Fault,
}

#[derive(Debug)]
struct Finding {
    level: Level,
    text: String,
    remedy: Option<String>,
}

impl Finding {
    fn ok(text: impl Into<String>) -> Self {
        Self { level: Level::Ok, text: text.into(), remedy: None }
    }

    fn note(text: impl Into<String>) -> Self {
        Self { level: Level::Note, text: text.into(), remedy: None }
    }

    fn warning(text: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { level: Level::Warning, text: text.into(), remedy: Some(remedy.into()) }
    }

    fn fault(text: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { level: Level::Fault, text: text.into(), remedy: Some(remedy.into()) }
    }
}

#[derive(Default)]
struct Report {
    levels: Vec<Level>,
}

impl Report {
    /// Prints at once, so that a step that takes long shows which it is.
    fn section(&mut self, title: &str, findings: Vec<Finding>) {
        let mut lines = vec![String::new(), title.into()];
        for Finding { level, text, remedy } in findings {
            let label = match level {
                Level::Ok => "ok",
                Level::Note => "note",
                Level::Warning => "warning",
                Level::Fault => "FAULT",
            };
            lines.push(format!("  {label:8} {text}"));
            lines.extend(remedy.map(|remedy| format!("  {:8} remedy: {remedy}", "")));
            self.levels.push(level);
        }
        lines.iter().for_each(|line| say(line));
    }

    fn count(&self, level: Level) -> usize {
        self.levels.iter().filter(|&&found| found == level).count()
    }
}

/// The exit status still tells the result when nobody reads to the end.
fn say(line: &str) {
    let _ = writeln!(std::io::stdout(), "{}", line.replace(char::is_control, "?"));
}

pub fn run(args: Args) -> Result<ExitCode> {
    let variables = Variables::read();
    let loaded = variables.load();
    let mut report = Report::default();
    say(&format!("Braid {VERSION} on {}", nccl_net_braid::host::name()));

    let (library, findings) = loading::examine(args.plugin.path.as_deref(), &variables);
    report.section("Plugin", findings);
    report.section("Interfaces", settings::interfaces(&variables));
    report.section("Settings", settings::examine(&variables, &loaded));
    report.section("Kernel and limits", limits::examine(&loaded.settings));
    let transfer = match library.map(|library| probe::transfer(&library, &variables)) {
        None => Finding::note("not tried, for want of a plugin"),
        Some(Ok(summary)) => Finding::ok(summary),
        Some(Err(error)) => Finding::fault(
            format!("the transfer failed: {error:#}"),
            "see that lo is up, that no firewall drops its packets, and that NCCL_BRAID_PORT_RANGE has a free port",
        ),
    };
    report.section("Loopback transfer", vec![transfer]);

    let faults = report.count(Level::Fault);
    say("");
    say(&format!("{faults} fault(s), {} warning(s)", report.count(Level::Warning)));
    Ok(if faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
