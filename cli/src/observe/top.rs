//! `braid top`: the peers of a job, the slowest first, and what holds it up.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::history::{History, Row};
use super::processes::{self, BLIND, Scan};
use super::table::{self, Layout};
use super::{Selection, records, remote, verdict};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
/// What a terminal that does not tell its size is taken to have.
const USUAL_SIZE: (usize, usize) = (80, 24);

#[derive(clap::Args)]
pub struct Args {
    /// Exporters (`braid metrics --listen`) as HOST or HOST:PORT, or records and their folders
    /// [default: the processes of this host]
    #[arg(value_name = "SOURCE", conflicts_with = "pids")]
    sources: Vec<String>,
    /// Time between views, over which rates are measured
    #[arg(long, short = 'd', value_name = "SECONDS", default_value = "2", value_parser = super::interval)]
    interval: Duration,
    /// Stop after this many views [default: never on a terminal, otherwise 1]
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// List each peer's flows under it
    #[arg(long)]
    flows: bool,
    /// Print each view as one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    selection: Selection,
}

/// What is known at one moment.
#[derive(Default)]
struct View {
    history: History,
    /// Says what was looked at, and what could not be.
    notes: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let is_file =
        |source: &&String| Path::new(source).exists() || source.contains('/') && !source.contains("://");
    let (files, exporters): (Vec<_>, Vec<_>) = args.sources.iter().partition(is_file);
    let screen = std::io::stdout().is_terminal().then(|| {
        terminal_size::terminal_size().map_or(USUAL_SIZE, |(width, height)| (width.0.into(), height.0.into()))
    });
    if !files.is_empty() {
        ensure!(exporters.is_empty(), "give either records or exporters: {:?} is no file", exporters[0]);
        let mut runs = records::load(&files.iter().map(PathBuf::from).collect::<Vec<_>>())?;
        let history = records::history(&runs.pop().unwrap_or_default());
        let notes = vec![format!("{} process(es) left records of the latest run", history.0.len())];
        super::print(&args.present(&View { history, notes }, screen.map(|size| size.0)))?;
        return Ok(ExitCode::SUCCESS);
    }
    let exporters = remote::addresses(&exporters)?;
    let live = screen.filter(|_| args.count.is_none() && !args.json);
    let mut view = View::default();
    view.refresh(&exporters, &args.selection)?;
    for number in 0..args.count.unwrap_or(if live.is_some() { u64::MAX } else { 1 }) {
        std::thread::sleep(args.interval);
        view.refresh(&exporters, &args.selection)?;
        let text = args.present(&view, screen.map(|size| size.0));
        let gap = if number > 0 && !args.json { "\n" } else { "" };
        if !super::print(&live.map_or(format!("{gap}{text}"), |(_, height)| fit_to_screen(&text, height)))? {
            break;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl View {
    fn refresh(&mut self, exporters: &[String], selection: &Selection) -> Result<()> {
        let (scan, notes) = if exporters.is_empty() {
            let scan = processes::scan(&selection.pids)?;
            let notes = describe(&scan);
            (scan, notes)
        } else {
            remote::scan(exporters)?
        };
        self.history.add(scan.publishers);
        self.notes = notes;
        Ok(())
    }
}

fn describe(scan: &Scan) -> Vec<String> {
    let mut lines = vec![match scan.publishers.len() {
        0 => "No process here publishes Braid's counters. One does while it has a communicator, unless \
              NCCL_BRAID_STATS is off."
            .into(),
        count => format!("{count} process(es) use Braid on {}", nccl_net_braid::host::name()),
    }];
    if scan.denied > 0 {
        lines.push(format!("{} process(es) are closed to this user, and may use Braid too.", scan.denied));
    } else if scan.is_blind {
        lines.push(format!("Note that {BLIND}."));
    }
    if scan.unreadable > 0 {
        lines
            .push(format!("{} process(es) publish counters that this version cannot read.", scan.unreadable));
    }
    lines
}

impl Args {
    fn present(&self, View { history, notes }: &View, width: Option<usize>) -> String {
        let (rows, culprits) = (history.rows(), verdict::culprits(&history.0));
        if self.json {
            let peers: Vec<_> = rows.iter().map(|row| to_json(row, self.flows)).collect();
            let processes = history.0.len();
            return format!(
                "{}\n",
                json!({ "processes": processes, "notes": notes, "suspects": culprits, "peers": peers })
            );
        }
        let is_whole_job = !self.sources.is_empty();
        let layout = Layout { has_hosts: is_whole_job, has_flows: self.flows, width };
        let table = if rows.is_empty() { Vec::new() } else { table::render(&rows, layout) };
        let mut verdict: Vec<_> = culprits.iter().map(|it| format!("Culprit: {}", it.reason)).collect();
        verdict.extend((verdict.is_empty() && is_whole_job).then(|| "No rank or link stands out.".into()));
        let lines = match width {
            Some(width) => {
                let prose = notes.iter().chain(&verdict).flat_map(|line| textwrap::wrap(line, width));
                prose.map(String::from).chain(table).collect()
            }
            // Scripts read this host's table by position, so nothing else goes with it.
            None if !is_whole_job => {
                verdict.iter().for_each(|line| eprintln!("{line}"));
                [notes.clone(), table].concat()
            }
            None => [notes.clone(), verdict, table].concat(),
        };
        lines.join("\n") + "\n"
    }
}

fn to_json(Row { publisher, peer, pace }: &Row, has_flows: bool) -> Value {
    let (key, counters, gauges) = (&peer.key, &peer.counters, &peer.gauges);
    let flows = peer.flows.iter().map(|flow| {
        json!({
            "comm": flow.comm, "serial": flow.serial, "interface": flow.interface, "bytes": flow.bytes,
            "bytes_per_second": flow.rate, "round_trip_us": flow.round_trip_us,
            "resent_bytes": flow.resent_bytes, "benched": flow.benched,
        })
    });
    json!({
        "host": publisher.host, "pid": publisher.pid, "rank": publisher.rank, "frozen": publisher.is_frozen(),
        "peer": key.host, "address": key.address, "interface": key.interface, "direction": key.direction,
        "comms": gauges.comms, "flows": gauges.flows, "pending": gauges.pending, "stalled_s": gauges.stalled_s,
        "bytes_per_second": pace.map(|it| it.bytes_per_second),
        "network_share": pace.map(|it| it.network), "late_share": pace.map(|it| it.late),
        "round_trip_us": peer.flows.iter().map(|flow| flow.round_trip_us).max(),
        "resent_bytes": counters.resent_bytes, "replacements": counters.replacements,
        "flow_list": has_flows.then(|| flows.collect::<Vec<_>>()),
    })
}

fn fit_to_screen(text: &str, height: usize) -> String {
    // The last row is the cursor's.
    let (mut lines, room): (Vec<_>, _) =
        (text.lines().map(String::from).collect(), height.saturating_sub(1).max(1));
    if lines.len() > room {
        let hidden = lines.drain(room - 1..).count();
        lines.push(format!("{hidden} more lines; braid top -n 1 prints them all"));
    }
    format!("{CLEAR_SCREEN}{}\n", lines.join("\n"))
}
