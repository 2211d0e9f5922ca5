//! `braid postmortem`: what went wrong first in a job, and where, from its records.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use nccl_net_braid::telemetry::record::{Event, Level, unix_ms};

use super::records::{self, SLACK_MS, Saved};
use super::verdict;

/// One failure brings one from every other rank, which add nothing.
const LINES_SHOWN: usize = 12;
/// The end of the year 9999, past which no date can be written.
const LATEST_MS: u64 = 253_402_300_799_000;

#[derive(clap::Args)]
pub struct Args {
    /// The folder in NCCL_BRAID_RECORD_DIR, or several, or single records
    #[arg(required = true, env = "NCCL_BRAID_RECORD_DIR", value_name = "FOLDER")]
    paths: Vec<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let reports: Vec<_> = records::load(&args.paths)?.iter().map(|run| report(run, unix_ms())).collect();
    super::print(&reports.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}

fn date(ms: u64) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_millis(ms.min(LATEST_MS)))
        .to_string()
}

/// Its stalls and warnings.
fn troubles(saved: &Saved) -> impl Iterator<Item = &Event> {
    saved.record.events.iter().filter(|event| event.level != Level::Info)
}

/// Whether the job stood still, and did not go on afterwards. Advice and outages that passed are no cause.
fn is_fatal(saved: &Saved, event: &Event) -> bool {
    let is_waiting = event.level == Level::Stall || event.text.contains(" is still trying: ");
    event.text.contains(" failed: ")
        || is_waiting && event.at_ms.saturating_add(SLACK_MS) >= saved.record.status.moved_ms
}

fn ending(saved: &Saved, now_ms: u64) -> Option<&'static str> {
    let vanished =
        saved.is_overdue(now_ms).then_some("wrote its last record, and then was killed, crashed or froze");
    saved.record.status.ended.then_some("ended").or(vanished)
}

fn first_cause(run: &[Saved], now_ms: u64) -> String {
    let fatal = run
        .iter()
        .flat_map(|it| troubles(it).filter(|event| is_fatal(it, event)).map(move |event| (it, event)));
    let fatal = fatal.min_by_key(|(_, event)| event.at_ms);
    let last_write_ms = run.iter().map(|it| it.record.status.written_ms).max().unwrap_or(0);
    let horizon_ms = fatal.map_or(last_write_ms, |(_, event)| event.at_ms);
    // A peer that the first complaint names, and that wrote nothing after it, went before it.
    let is_named = |it: &Saved, event: &Event| {
        it.record.status.written_ms
            <= event.at_ms.saturating_add(if it.record.status.ended { SLACK_MS } else { 0 })
            && it.publisher.listeners.iter().any(|address| event.text.contains(&format!("({address})")))
            && !troubles(it).any(|own| is_fatal(it, own))
    };
    let gone = run
        .iter()
        .filter(|it| it.is_overdue(horizon_ms) || fatal.is_some_and(|(_, event)| is_named(it, event)));
    if let Some(it) = gone.min_by_key(|it| it.alive_until_ms()) {
        let how = ending(it, u64::MAX).unwrap_or_default();
        return format!("First: at {}, {} {how}.", date(it.record.status.written_ms), it.publisher.name());
    }
    let culprits = verdict::culprits(&records::history(run).0);
    let culprits: String = culprits.iter().map(|it| format!("\nCulprit: {}", it.reason)).collect();
    let verdict = match fatal {
        Some((it, event)) => format!("First: at {}, {} said: {}", date(event.at_ms), it.publisher.name(), event.text),
        None if run.iter().all(|it| it.record.status.ended) => "No comm failed or stalled, and every process ended.".into(),
        None if run.iter().any(|it| ending(it, now_ms).is_none()) => "No comm has failed or stalled so far.".into(),
        None => "No comm failed or stalled. The processes were killed together, or too soon after each other to tell.".into(),
    };
    verdict + &culprits
}

fn report(run: &[Saved], now_ms: u64) -> String {
    let mut timeline = Vec::new();
    for it in run {
        let name = it.publisher.name();
        timeline.extend(troubles(it).map(|event| (event.at_ms, format!("{name}: {}", event.text))));
        timeline.extend(ending(it, now_ms).map(|how| (it.record.status.written_ms, format!("{name} {how}"))));
    }
    timeline.sort();
    let started = date(run[0].record.status.started_ms);
    let mut text =
        format!("A run of {} process(es), from {started}\n{}\n", run.len(), first_cause(run, now_ms));
    text.extend(
        timeline.iter().take(LINES_SHOWN).map(|(at_ms, what)| format!("  {} {what}\n", date(*at_ms))),
    );
    text.extend(
        (timeline.len() > LINES_SHOWN).then(|| format!("  and {} more\n", timeline.len() - LINES_SHOWN)),
    );
    text
}
