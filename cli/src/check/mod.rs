//! `braid check`: whether a job started from here would run on Braid, and what would slow it.

mod bootstrap;
mod interfaces;
mod limits;
mod loading;
pub mod probe;
mod remedy;
mod settings;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use nccl_net_braid::{VERSION, host};
use serde_json::json;

use crate::launch::Target;
use crate::launch::rules::Rules;
use crate::launch::variables::Variables;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Print the findings as one JSON object
    #[arg(long, short = 'J')]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Note,
    /// The check could not look, which says nothing of the job.
    Skipped,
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

    fn skipped(text: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { level: Level::Skipped, text: text.into(), remedy: Some(remedy.into()) }
    }

    fn warning(text: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { level: Level::Warning, text: text.into(), remedy: Some(remedy.into()) }
    }

    fn fault(text: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { level: Level::Fault, text: text.into(), remedy: Some(remedy.into()) }
    }
}

struct Report {
    as_json: bool,
    findings: Vec<(&'static str, Finding)>,
}

impl Report {
    fn say(&self, line: &str) {
        if !self.as_json {
            print(&line.replace(char::is_control, "?"));
        }
    }

    /// Prints at once, so that a step that takes long shows which it is.
    fn section(&mut self, title: &'static str, findings: Vec<Finding>) {
        self.say("");
        self.say(title);
        for Finding { level, text, remedy } in &findings {
            let label = match level {
                Level::Ok => "ok",
                Level::Note => "note",
                Level::Skipped => "skipped",
                Level::Warning => "warning",
                Level::Fault => "FAULT",
            };
            self.say(&format!("  {label:8} {text}"));
            remedy.iter().for_each(|remedy| self.say(&format!("  {:8} remedy: {remedy}", "")));
        }
        self.findings.extend(findings.into_iter().map(|finding| (title, finding)));
    }

    /// Prints the totals, and returns whether there was no fault.
    fn finish(&self) -> bool {
        let count = |level| self.findings.iter().filter(|(_, finding)| finding.level == level).count();
        let [faults, warnings, skipped] = [Level::Fault, Level::Warning, Level::Skipped].map(count);
        self.say("");
        self.say(&format!("{faults} fault(s), {warnings} warning(s), {skipped} skipped"));
        if self.as_json {
            let entry = |(section, Finding { level, text, remedy }): &(_, _)| json!({"section": section, "level": level, "text": text, "remedy": remedy});
            let (host, findings) = (host::name(), self.findings.iter().map(entry).collect::<Vec<_>>());
            let report = json!({"version": VERSION, "host": host, "faults": faults, "warnings": warnings, "skipped": skipped, "findings": findings});
            print(&report.to_string());
        }
        faults == 0
    }
}

/// The exit status still tells the result when nobody reads to the end.
fn print(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

fn release(rules: Rules) -> Finding {
    match rules.0 {
        Some(_) => Finding::ok(format!("the rules of {rules} apply")),
        None => Finding::note(format!(
            "no libnccl is found here, so the rules of {rules} apply; --nccl names another"
        )),
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let variables = Variables::read_by(Rules(args.target.releases().pop()));
    let loaded = variables.load();
    let mut report = Report { as_json: args.json, findings: Vec::new() };
    report.say(&format!("Braid {VERSION} on {}", host::name()));

    let (library, mut findings) = match probe::obstacle() {
        Some(obstacle) => (None, vec![obstacle]),
        None => loading::examine(args.target.plugin.as_deref(), &variables),
    };
    findings.insert(0, release(variables.rules));
    report.section("Plugin", findings);
    report.section("Interfaces", interfaces::examine(&variables));
    report.section("Settings", settings::examine(&variables, &loaded));
    report.section("Kernel and limits", limits::examine(&loaded.settings));
    report.section("Loopback transfer", vec![transfer(library.as_deref(), &variables)]);
    Ok(if report.finish() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn transfer(library: Option<&Path>, variables: &Variables) -> Finding {
    let Some(library) = library else { return Finding::note("not tried, since no plugin was loaded") };
    if !host::interfaces::all().is_ok_and(|all| all.iter().any(|it| it.name == "lo" && it.address.is_ipv4()))
    {
        return Finding::skipped("the check sends over lo, which is down", "ip link set lo up");
    }
    match probe::transfer(library, variables) {
        Ok(summary) => Finding::ok(summary),
        Err(error) => Finding::fault(
            format!("the transfer failed: {error:#}"),
            "unless that names the cause, see that no firewall drops the packets of lo",
        ),
    }
}
