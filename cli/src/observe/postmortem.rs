//! `braid postmortem`: what went wrong first in each run of a job, and where, from its records.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use nccl_net_braid::telemetry::record::{Level, Status, unix_ms};
use serde::Serialize;
use serde_json::{Value, json};

use super::departure::{self, First};
use super::hosts::Cluster;
use super::jobs;
use super::records::{self, Saved};
use super::verdict::Verdict;

/// One failure brings one from every other rank, which add nothing.
const LINES_SHOWN: usize = 12;
const NAMES_SHOWN: usize = 4;
/// The end of the year 9999, past which no date can be written.
const LATEST_MS: u64 = 253_402_300_799_000;

#[derive(clap::Args)]
pub struct Args {
    /// The folder in NCCL_BRAID_RECORD_DIR, or several, or single records
    #[arg(required = true, env = "NCCL_BRAID_RECORD_DIR", value_name = "FOLDER")]
    paths: Vec<PathBuf>,
    /// Only the runs of this job
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// Print one JSON object, with the whole timeline of each run
    #[arg(long, short = 'J')]
    json: bool,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Killed,
    Exited,
    Silent,
    Complaint,
    CannotTell,
    Nothing,
}

/// What went wrong first.
#[derive(Serialize)]
struct Finding<'a> {
    kind: Kind,
    host: Option<&'a str>,
    rank: Option<u32>,
    pid: Option<u32>,
    at: Option<String>,
    text: String,
}

struct Report<'a> {
    run: &'a [Saved],
    first: Finding<'a>,
    /// What held the job up at its end, if no process went first.
    verdict: Verdict,
    timeline: Vec<(u64, String)>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let all = records::load(&args.paths)?;
    let runs = jobs::select(&all, args.job.as_deref(), |it| it.publisher.job())?;
    let reports = runs.iter().map(|run| Report::of(run, &all, unix_ms()));
    super::print(&match args.json {
        true => format!("{}\n", json!({ "runs": Vec::from_iter(reports.map(|it| it.to_json())) })),
        false => Vec::from_iter(reports.map(|it| it.to_text())).join("\n"),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn date(ms: u64) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_millis(ms.min(LATEST_MS)))
        .to_string()
}

fn ending(status: &Status) -> String {
    match status.exit_status {
        _ if !status.ended => "wrote its last record".into(),
        0 => "ended".into(),
        code => format!("exited with status {code}"),
    }
}

impl<'a> Finding<'a> {
    fn of(run: &'a [Saved], now_ms: u64) -> Self {
        match departure::first(run) {
            First::Departed(all) => {
                let (it, suspects) = (&all[0], Vec::from_iter(all.iter().map(|it| it.who)));
                if it.who.status.ended {
                    return Self::among(
                        &suspects,
                        Kind::Exited,
                        it.at_ms,
                        &format!("{}.", ending(&it.who.status)),
                    );
                }
                let how = format!("was killed or crashed, and {} other(s) saw it go.", it.witnesses.len());
                Self::among(&suspects, Kind::Killed, it.at_ms, &how)
            }
            First::Silent(all) => {
                let how = "wrote its last record, and then was killed, crashed or froze.";
                Self::among(&all, Kind::Silent, all[0].status.written_ms, how)
            }
            First::Complaint(it, event) => {
                Self::among(&[it], Kind::Complaint, event.at_ms, &format!("said: {}", event.text))
            }
            First::Nothing if run.iter().all(|it| it.status.ended) => {
                Self::nobody(Kind::Nothing, "No comm failed or stalled, and every process ended.".into())
            }
            First::Nothing if run.iter().any(|it| !it.status.ended && !it.is_overdue(now_ms)) => {
                Self::nobody(Kind::Nothing, "No comm has failed or stalled so far.".into())
            }
            First::Nothing => Self::nobody(
                Kind::CannotTell,
                "Cannot tell which process went first: no comm failed or stalled, and none was seen to go well before the rest."
                    .into(),
            ),
        }
    }

    fn nobody(kind: Kind, text: String) -> Self {
        Self { kind, host: None, rank: None, pid: None, at: None, text }
    }

    /// Names the process if there is one, and the host if they share it. `how` is true of the first.
    fn among(suspects: &[&'a Saved], kind: Kind, at_ms: u64, how: &str) -> Self {
        let (first, at, others) = (&suspects[0].publisher, date(at_ms), suspects.len() - 1);
        if suspects.iter().any(|it| it.publisher.host_key() != first.host_key()) {
            let names =
                Vec::from_iter(suspects.iter().take(NAMES_SHOWN).map(|it| it.publisher.name())).join(", ");
            let text = format!(
                "Cannot tell which went first: {} processes stopped at about {at}, such as {names}.",
                suspects.len()
            );
            return Self::nobody(Kind::CannotTell, text);
        }
        let mut text = format!("First: at {at}, {} {how}", first.name());
        text.extend((others > 0).then(|| format!(" {others} more on that host went at the same time.")));
        let sole = (others == 0).then_some(first);
        let (rank, pid) = (sole.and_then(|it| it.rank), sole.map(|it| it.pid));
        Self { kind, host: Some(first.host()), rank, pid, at: Some(at), text }
    }
}

impl<'a> Report<'a> {
    fn of(run: &'a [Saved], all: &[Vec<Saved>], now_ms: u64) -> Self {
        let mut timeline = Vec::new();
        for it in run {
            let name = it.publisher.name();
            let troubles =
                it.events.iter().filter(|event| matches!(event.level, Level::Stall | Level::Warning));
            timeline.extend(troubles.map(|event| (event.at_ms, format!("{name}: {}", event.text))));
            if it.status.ended || it.is_overdue(now_ms) {
                timeline.push((it.status.written_ms, format!("{name} {}", ending(&it.status))));
            }
        }
        let vanished = departure::departures(run).into_iter().filter(|it| !it.who.status.ended);
        timeline.extend(vanished.map(|it| (it.at_ms, format!("{} was seen to go", it.who.publisher.name()))));
        timeline.sort();
        let (first, history) = (Finding::of(run, now_ms), records::history(run));
        let verdict = match first.kind {
            Kind::Complaint | Kind::Nothing => {
                let sharing = records::sharing(all, records::last_write_ms(run));
                Verdict::on(&Cluster::of(&Vec::from_iter(&history.0), &sharing))
            }
            _ => Verdict::default(),
        };
        Self { run, first, verdict, timeline }
    }

    fn job(&self) -> Option<&str> {
        jobs::name(self.run.iter().map(|it| &it.publisher))
    }

    fn hosts(&self) -> usize {
        BTreeSet::from_iter(self.run.iter().map(|it| it.publisher.host_key())).len()
    }

    fn to_text(&self) -> String {
        let job = self.job().map(|job| format!(", job {job}")).unwrap_or_default();
        let (count, hosts, started) = (self.run.len(), self.hosts(), date(self.run[0].status.started_ms));
        let mut lines = vec![format!("A run of {count} process(es) on {hosts} host(s){job}, from {started}")];
        lines.push(self.first.text.clone());
        lines.extend(self.verdict.lines());
        lines.extend(
            self.timeline.iter().take(LINES_SHOWN).map(|(at_ms, what)| format!("  {} {what}", date(*at_ms))),
        );
        let hidden = self.timeline.len().saturating_sub(LINES_SHOWN);
        lines.extend((hidden > 0).then(|| format!("  and {hidden} more")));
        lines.join("\n") + "\n"
    }

    fn to_json(&self) -> Value {
        let timeline = self.timeline.iter().map(|(at_ms, text)| json!({ "at": date(*at_ms), "text": text }));
        json!({
            "job": self.job(), "processes": self.run.len(), "hosts": self.hosts(),
            "started": date(self.run[0].status.started_ms), "first": self.first,
            "suspects": self.verdict.culprits, "undecided": self.verdict.doubts,
            "timeline": Vec::from_iter(timeline),
        })
    }
}
