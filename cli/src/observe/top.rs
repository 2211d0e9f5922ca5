//! `braid top`: the peers of the jobs on this host, the slowest first.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use nccl_net_braid::stats::{Counters, Flow, Peer, PeerKey};

use super::Selection;
use super::processes::{self, Publisher, Scan};
use crate::size;

/// A process that has missed this many rewrites is stopped, or starved of CPU.
const FROZEN_AFTER: Duration = Duration::from_secs(3);
/// Shares of time spent waiting are compared in this many steps, so that the rate decides between
/// peers that are about equally busy.
const WAIT_STEPS: f64 = 10.0;
const HEADINGS: [&str; 15] = [
    "PID", "RANK", "PEER", "ADDRESS", "VIA", "DIR", "COMMS", "FLOWS", "Gbit/s", "RTT/ms", "NET%", "LATE%",
    "RESENT", "REPLACED", "STATE",
];
/// Columns of words are aligned to the left, and the others to the right.
const WORD_COLUMNS: [&str; 5] = ["PEER", "ADDRESS", "VIA", "DIR", "STATE"];
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

type Cells = [String; HEADINGS.len()];

#[derive(clap::Args)]
pub struct Args {
    /// Time between views, over which rates are measured
    #[arg(long, short = 'd', value_name = "SECONDS", default_value = "2", value_parser = super::interval)]
    interval: Duration,
    /// Stop after this many views [default: never on a terminal, otherwise 1]
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// List each peer's flows under it
    #[arg(long)]
    flows: bool,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let live = args.count.is_none() && std::io::stdout().is_terminal();
    let mut history = History::default();
    history.add(&processes::scan(&args.selection.pids)?);
    for view in 0..args.count.unwrap_or(if live { u64::MAX } else { 1 }) {
        std::thread::sleep(args.interval);
        let scan = processes::scan(&args.selection.pids)?;
        history.add(&scan);
        let lines = render(&scan, &history, args.flows);
        let gap = if view > 0 { "\n" } else { "" };
        let text = if live { fit_to_screen(lines) } else { format!("{gap}{}\n", lines.join("\n")) };
        if !super::print(&text)? {
            break;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn fit_to_screen(mut lines: Vec<String>) -> String {
    if let Some((width, height)) = terminal_size::terminal_size() {
        // The last row is the cursor's, and a line that wraps takes more than one.
        let widest = lines.iter().map(String::len).max().unwrap_or(1);
        let room = (usize::from(height.0).saturating_sub(1) / widest.div_ceil(width.0.into())).max(1);
        if lines.len() > room {
            let hidden = lines.drain(room - 1..).count();
            lines.push(format!("{hidden} more lines; braid top -n 1 prints them all"));
        }
    }
    format!("{CLEAR_SCREEN}{}\n", lines.join("\n"))
}

/// For each file, its latest snapshot and the one before. Our clock and the publisher's drift, so
/// two scans may meet the same snapshot.
#[derive(Default)]
struct History(HashMap<u64, (Publisher, Option<Publisher>)>);

impl History {
    fn add(&mut self, scan: &Scan) {
        let mut known = std::mem::take(&mut self.0);
        for now in &scan.publishers {
            let earlier = known.remove(&now.file).and_then(|(latest, earlier)| {
                if latest.snapshot.process.uptime_ms < now.snapshot.process.uptime_ms {
                    Some(latest)
                } else {
                    earlier
                }
            });
            self.0.insert(now.file, (now.clone(), earlier));
        }
    }

    fn rows(&self) -> Vec<Row<'_>> {
        let mut rows = Vec::new();
        for (publisher, earlier) in self.0.values() {
            let earlier = earlier.as_ref().filter(|_| publisher.age < FROZEN_AFTER).map(|it| &it.snapshot);
            let before: HashMap<&PeerKey, &Counters> =
                earlier.iter().flat_map(|it| &it.peers).map(|peer| (&peer.key, &peer.counters)).collect();
            for peer in publisher.snapshot.peers.iter().filter(|peer| peer.gauges.comms > 0) {
                let pace = earlier.map(|earlier| {
                    let elapsed =
                        publisher.snapshot.process.uptime_ms.saturating_sub(earlier.process.uptime_ms);
                    Pace::of(peer, before.get(&peer.key).copied().unwrap_or(&Counters::default()), elapsed)
                });
                rows.push(Row { publisher, peer, pace });
            }
        }
        rows.sort_by_key(|&Row { publisher, peer, pace }| {
            let Pace { bytes_per_second, network, late } = pace.unwrap_or_default();
            let waiting = ((network + late) * WAIT_STEPS).round() as u64;
            let idle = bytes_per_second == 0.0 && waiting == 0;
            (
                Reverse((publisher.age >= FROZEN_AFTER, peer.gauges.stalled_s, waiting)),
                idle,
                bytes_per_second as u64,
                publisher.pid,
                &peer.key,
            )
        });
        rows
    }
}

/// What happened between two snapshots. The waits are shares of the time of the open comms.
#[derive(Clone, Copy, Default)]
struct Pace {
    bytes_per_second: f64,
    network: f64,
    late: f64,
}

impl Pace {
    fn of(peer: &Peer, before: &Counters, elapsed_ms: u64) -> Self {
        let per_second =
            |now: u64, before: u64| now.saturating_sub(before) as f64 * 1e3 / elapsed_ms.max(1) as f64;
        let share = |now, before| (per_second(now, before) / 1e6 / peer.gauges.comms as f64).min(1.0);
        Self {
            bytes_per_second: per_second(peer.counters.bytes, before.bytes),
            network: share(peer.counters.network_wait_us, before.network_wait_us),
            late: share(peer.counters.peer_wait_us, before.peer_wait_us),
        }
    }
}

struct Row<'a> {
    publisher: &'a Publisher,
    peer: &'a Peer,
    pace: Option<Pace>,
}

impl Row<'_> {
    fn cells(&self) -> Cells {
        let Self { publisher, peer: Peer { key, counters, gauges, flows }, pace } = self;
        let percent = |share: f64| format!("{:.0}", share * 100.0);
        let state = match gauges.stalled_s {
            _ if publisher.age >= FROZEN_AFTER => format!("frozen {} s", publisher.age.as_secs()),
            0 => String::new(),
            seconds => format!("stalled {seconds} s"),
        };
        [
            publisher.pid.to_string(),
            or_dash(publisher.rank.map(|rank| rank.to_string())),
            or_dash(Some(key.host.clone()).filter(|host| !host.is_empty())),
            key.address.clone(),
            key.interface.clone(),
            key.direction.clone(),
            gauges.comms.to_string(),
            gauges.flows.to_string(),
            or_dash(pace.map(|pace| gigabits(pace.bytes_per_second))),
            or_dash(flows.iter().map(|flow| flow.round_trip_us).max().map(milliseconds)),
            or_dash(pace.map(|pace| percent(pace.network))),
            or_dash(pace.map(|pace| percent(pace.late))),
            size::rounded(counters.resent_bytes as usize).replace(' ', ""),
            counters.replacements.to_string(),
            state,
        ]
    }
}

fn flow_cells(flow: &Flow) -> Cells {
    HEADINGS.map(|heading| match heading {
        "PEER" => format!("  flow {}.{}", flow.comm, flow.serial),
        "ADDRESS" => format!("{} so far", size::rounded(flow.bytes as usize)),
        "VIA" => flow.interface.clone(),
        "Gbit/s" => or_dash((flow.rate > 0).then(|| gigabits(flow.rate as f64))),
        "RTT/ms" => milliseconds(flow.round_trip_us),
        "RESENT" => size::rounded(flow.resent_bytes as usize).replace(' ', ""),
        "STATE" if flow.benched => "benched".into(),
        _ => String::new(),
    })
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or("-".into())
}

fn gigabits(bytes_per_second: f64) -> String {
    format!("{:.3}", bytes_per_second * 8e-9)
}

fn milliseconds(microseconds: u64) -> String {
    format!("{:.2}", microseconds as f64 / 1e3)
}

fn render(scan: &Scan, history: &History, with_flows: bool) -> Vec<String> {
    let mut lines = vec![match scan.publishers.len() {
        0 => "No process here publishes Braid's counters. One does while it has a communicator, unless \
              NCCL_BRAID_STATS is off."
            .into(),
        count => format!("{count} process(es) use Braid on {}", nccl_net_braid::host::name()),
    }];
    if scan.denied > 0 {
        lines.push(format!("{} process(es) are closed to this user, and may use Braid too.", scan.denied));
    }
    if scan.unreadable > 0 {
        lines
            .push(format!("{} process(es) publish counters that this version cannot read.", scan.unreadable));
    }
    let mut table = vec![HEADINGS.map(String::from)];
    for row in history.rows() {
        table.push(row.cells());
        let mut flows: Vec<_> = row.peer.flows.iter().filter(|_| with_flows).collect();
        flows.sort_by_key(|flow| (flow.rate == 0, flow.rate));
        table.extend(flows.into_iter().map(flow_cells));
    }
    if table.len() > 1 {
        lines.extend(align(&table));
    }
    lines
}

fn align(table: &[Cells]) -> impl Iterator<Item = String> {
    let widths: [usize; HEADINGS.len()] =
        std::array::from_fn(|column| table.iter().map(|cells| cells[column].len()).max().unwrap_or(0));
    table.iter().map(move |cells| {
        let padded = cells.iter().zip(widths).zip(HEADINGS).map(|((cell, width), heading)| {
            if WORD_COLUMNS.contains(&heading) {
                format!("{cell:<width$} ")
            } else {
                format!("{cell:>width$} ")
            }
        });
        padded.collect::<String>().trim_end().into()
    })
}

#[cfg(test)]
mod tests {
    use nccl_net_braid::stats::{Gauges, Process, Snapshot};

    use super::*;

    /// Each peer has two comms, and goes at a steady pace.
    fn scan_at(seconds: u64) -> Scan {
        let peer =
            |(host, megabytes, network_percent, late_percent, stalled_s): (&str, u64, u64, u64, u64)| Peer {
                key: PeerKey { host: host.into(), ..PeerKey::default() },
                counters: Counters {
                    bytes: seconds * megabytes * 1_000_000,
                    network_wait_us: seconds * network_percent * 20_000,
                    peer_wait_us: seconds * late_percent * 20_000,
                    ..Counters::default()
                },
                gauges: Gauges { comms: 2, stalled_s, ..Gauges::default() },
                flows: Vec::new(),
            };
        let peers = [
            ("idle", 0, 0, 0, 0),
            ("quick", 500, 2, 0, 0),
            ("full", 1000, 99, 0, 0),
            ("late", 500, 10, 50, 0),
            ("narrow", 125, 97, 0, 0),
            ("stuck", 0, 0, 50, 7),
        ];
        let process = Process { uptime_ms: seconds * 1000, ..Process::default() };
        let snapshot = Snapshot { process, peers: peers.map(peer).into() };
        Scan { publishers: vec![Publisher { snapshot, ..Publisher::default() }], ..Scan::default() }
    }

    fn view(scans: &[Scan]) -> Vec<String> {
        let mut history = History::default();
        scans.iter().for_each(|scan| history.add(scan));
        let summary = |cells: Cells| [2, 8, 10, 11, 14].map(|column| &*cells[column]).join(" ").trim().into();
        history.rows().iter().map(Row::cells).map(summary).collect()
    }

    #[test]
    fn the_slowest_peer_comes_first() {
        let expected = [
            "stuck 0.000 0 50 stalled 7 s",
            "narrow 1.000 97 0",
            "full 8.000 99 0",
            "late 4.000 10 50",
            "quick 4.000 2 0",
            "idle 0.000 0 0",
        ];
        assert_eq!(view(&[scan_at(10), scan_at(12)]), expected);
        assert_eq!(view(&[scan_at(10), scan_at(11), scan_at(11)]), expected);
    }

    #[test]
    fn a_new_or_frozen_process_has_no_rate() {
        let (mut restarted, mut frozen) = (scan_at(12), scan_at(12));
        restarted.publishers[0].file += 1;
        frozen.publishers[0].age = FROZEN_AFTER;
        assert_eq!(view(&[scan_at(10), restarted])[1], "full - - -");
        assert_eq!(view(&[scan_at(10), frozen])[1], "full - - - frozen 3 s");
    }
}
