//! The tables of `braid top`.

use std::time::Duration;

use nccl_net_braid::telemetry::stats::{Counters, Flow, Peer};

use super::history::Row;
use super::hosts::Host;
use crate::size;

const HOST_HEADINGS: [&str; 10] =
    ["HOST", "ADDRESS", "RANKS", "IN/Gbit", "OUT/Gbit", "NET%", "LATE%", "SAVED%", "DAMAGED", "STATE"];
const HEADINGS: [&str; 18] = [
    "HOST", "PID", "RANK", "PEER", "ADDRESS", "VIA", "DIR", "COMMS", "FLOWS", "Gbit/s", "RTT/ms", "NET%",
    "LATE%", "RESENT", "REPLACED", "SAVED%", "DAMAGED", "STATE",
];
/// Columns of words are aligned to the left, and the others to the right.
const WORD_COLUMNS: [&str; 7] = ["HOST", "RANKS", "PEER", "ADDRESS", "VIA", "DIR", "STATE"];
/// On a narrow terminal, columns go in this order.
const DISPENSABLE: [&str; 10] =
    ["ADDRESS", "COMMS", "VIA", "SAVED%", "REPLACED", "RESENT", "DAMAGED", "RTT/ms", "FLOWS", "PID"];
/// And a name keeps only its end, which is where those of a cluster differ.
const SHORT_NAME: usize = 16;

type Cells = [String; HEADINGS.len()];

#[derive(Clone, Copy)]
pub struct Layout {
    pub has_hosts: bool,
    pub has_flows: bool,
    /// That of the terminal, if there is one.
    pub width: Option<usize>,
}

fn cells(row: &Row) -> Cells {
    let Row { publisher, peer: Peer { key, counters, gauges, .. }, pace } = row;
    [
        publisher.host().into(),
        publisher.pid.to_string(),
        or_dash(publisher.rank.map(|rank| rank.to_string())),
        or_dash(Some(key.host.clone()).filter(|host| !host.is_empty())),
        key.address.clone(),
        key.interface.clone(),
        key.direction.clone(),
        gauges.comms.to_string(),
        gauges.flows.to_string(),
        or_dash(pace.map(|pace| gigabits(pace.bytes_per_second))),
        or_dash(row.peer.round_trip_us().map(milliseconds)),
        or_dash(pace.map(|pace| percent(pace.network))),
        or_dash(pace.map(|pace| percent(pace.late))),
        size::rounded(counters.resent_bytes as usize).replace(' ', ""),
        counters.replacements.to_string(),
        saved(counters),
        counters.damaged_frames.to_string(),
        state(publisher.is_frozen.then_some(publisher.age), gauges.stalled_s),
    ]
}

fn host_cells(host: &Host) -> [String; HOST_HEADINGS.len()] {
    let (load, mut counters) = (host.load(), Counters::default());
    host.peers().for_each(|peer| counters += &peer.counters);
    let measured = |text: String| or_dash((!host.lacks_rates && load.comms > 0.0).then_some(text));
    [
        host.name.into(),
        or_dash(host.address.map(|address| address.to_string())),
        or_dash(host.ranks()),
        measured(gigabits(host.inbound.bytes)),
        measured(gigabits(host.outbound.bytes)),
        measured(percent(load.network / load.comms)),
        measured(percent(load.late / load.comms)),
        saved(&counters),
        counters.damaged_frames.to_string(),
        state(host.members.iter().filter(|it| it.is_frozen).map(|it| it.age).max(), host.stalled_s()),
    ]
}

fn state(frozen: Option<Duration>, stalled_s: u64) -> String {
    match (frozen, stalled_s) {
        (Some(age), _) => format!("frozen {} s", age.as_secs()),
        (None, 0) => String::new(),
        (None, seconds) => format!("stalled {seconds} s"),
    }
}

fn saved(counters: &Counters) -> String {
    percent(counters.saved_bytes as f64 / counters.bytes.max(1) as f64)
}

fn percent(share: f64) -> String {
    format!("{:.0}", share * 100.0)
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

pub fn render_hosts(hosts: &[&Host], width: Option<usize>) -> Vec<String> {
    render(HOST_HEADINGS, hosts.iter().map(|host| host_cells(host)).collect(), 0, width)
}

pub fn render_peers(rows: &[Row], layout: Layout) -> Vec<String> {
    let mut table = Vec::new();
    for row in rows {
        table.push(cells(row));
        let mut flows: Vec<_> = row.peer.flows.iter().filter(|_| layout.has_flows).collect();
        flows.sort_by_key(|flow| (flow.rate == 0, flow.rate));
        table.extend(flows.into_iter().map(flow_cells));
    }
    render(HEADINGS, table, usize::from(!layout.has_hosts), layout.width)
}

/// Lays out the columns from `first` on, in the `room` of a terminal. No rows make no table.
fn render<const N: usize>(
    headings: [&str; N],
    mut table: Vec<[String; N]>,
    first: usize,
    room: Option<usize>,
) -> Vec<String> {
    if table.is_empty() {
        return Vec::new();
    }
    table.insert(0, headings.map(String::from));
    let mut columns: Vec<_> = (first..N).collect();
    let is_too_wide = |table: &[[String; N]], columns: &[usize]| {
        room.is_some_and(|room| columns.iter().map(|&it| width(table, it) + 1).sum::<usize>() > room)
    };
    if is_too_wide(&table, &columns) {
        for cells in &mut table {
            let names =
                cells.iter_mut().zip(headings).filter(|(_, heading)| ["HOST", "PEER"].contains(heading));
            for (name, _) in names.filter(|(name, _)| name.len() > SHORT_NAME) {
                name.replace_range(..=name.len() - SHORT_NAME, "~");
            }
        }
    }
    for heading in DISPENSABLE {
        if is_too_wide(&table, &columns) {
            columns.retain(|&column| headings[column] != heading);
        }
    }
    let widths: Vec<_> = columns.iter().map(|&column| width(&table, column)).collect();
    let line = |cells: &[String; N]| {
        let padded = columns.iter().zip(&widths).map(|(&column, &width)| match &cells[column] {
            cell if WORD_COLUMNS.contains(&headings[column]) => format!("{cell:<width$} "),
            cell => format!("{cell:>width$} "),
        });
        padded.collect::<String>().trim_end().chars().take(room.unwrap_or(usize::MAX)).collect()
    };
    table.iter().map(line).collect()
}

fn width<const N: usize>(table: &[[String; N]], column: usize) -> usize {
    table.iter().map(|cells| cells[column].len()).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use nccl_net_braid::telemetry::stats::{Counters, Gauges, PeerKey, Process, Snapshot};

    use super::super::history::{self, History};
    use super::super::publisher::Publisher;
    use super::*;

    /// Each peer has two comms, and goes at a steady pace.
    fn scan_at(seconds: u64) -> Publisher {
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
        let snapshot = Snapshot { process, peers: peers.map(peer).into(), ..Snapshot::default() };
        Publisher { snapshot, ..Publisher::default() }
    }

    fn view(scans: &[Publisher]) -> Vec<String> {
        let mut history = History::default();
        scans.iter().for_each(|scan| history.add(vec![scan.clone()]));
        let summary = |cells: Cells| [3, 9, 11, 12, 17].map(|column| &*cells[column]).join(" ").trim().into();
        history::rows(&Vec::from_iter(&history.0)).iter().map(cells).map(summary).collect()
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
        restarted.file += 1;
        (frozen.age, frozen.is_frozen) = (Duration::from_secs(3), true);
        assert_eq!(view(&[scan_at(10), restarted])[1], "full - - -");
        assert_eq!(view(&[scan_at(10), frozen])[1], "full - - - frozen 3 s");
    }

    #[test]
    fn a_terminal_gets_what_fits_and_a_pipe_every_column() {
        let mut history = History::default();
        for mut scan in [scan_at(10), scan_at(12)] {
            (scan.pid, scan.snapshot.origin.host) = (4_000_000, "h".repeat(63));
            scan.snapshot.peers[0].key.host = "p".repeat(63);
            history.add(vec![scan]);
        }
        let layout = |width| {
            render_peers(
                &history::rows(&Vec::from_iter(&history.0)),
                Layout { has_hosts: true, has_flows: false, width },
            )
        };
        assert_eq!(layout(None)[0].split_whitespace().collect::<Vec<_>>(), HEADINGS);
        let narrow = layout(Some(80));
        assert!(
            narrow.iter().all(|line| line.len() <= 80) && narrow[1].ends_with("stalled 7 s"),
            "{narrow:#?}"
        );
        assert!(["HOST", "PEER", "Gbit/s", "NET%", "LATE%"].iter().all(|it| narrow[0].contains(it)));
    }
}
