//! The table of `braid top`.

use nccl_net_braid::telemetry::stats::{Flow, Peer};

use super::history::Row;
use crate::size;

const HEADINGS: [&str; 16] = [
    "HOST", "PID", "RANK", "PEER", "ADDRESS", "VIA", "DIR", "COMMS", "FLOWS", "Gbit/s", "RTT/ms", "NET%",
    "LATE%", "RESENT", "REPLACED", "STATE",
];
/// Columns of words are aligned to the left, and the others to the right.
const WORD_COLUMNS: [&str; 6] = ["HOST", "PEER", "ADDRESS", "VIA", "DIR", "STATE"];
/// On a narrow terminal, columns go in this order.
const DISPENSABLE: [&str; 8] = ["ADDRESS", "COMMS", "VIA", "REPLACED", "RESENT", "RTT/ms", "FLOWS", "PID"];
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
    let Row { publisher, peer: Peer { key, counters, gauges, flows }, pace } = row;
    let percent = |share: f64| format!("{:.0}", share * 100.0);
    let state = match gauges.stalled_s {
        _ if publisher.is_frozen() => format!("frozen {} s", publisher.age.as_secs()),
        0 => String::new(),
        seconds => format!("stalled {seconds} s"),
    };
    [
        publisher.host.clone(),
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

pub fn render(rows: &[Row], layout: Layout) -> Vec<String> {
    let mut table = vec![HEADINGS.map(String::from)];
    for row in rows {
        table.push(cells(row));
        let mut flows: Vec<_> = row.peer.flows.iter().filter(|_| layout.has_flows).collect();
        flows.sort_by_key(|flow| (flow.rate == 0, flow.rate));
        table.extend(flows.into_iter().map(flow_cells));
    }
    let mut columns: Vec<_> = (usize::from(!layout.has_hosts)..HEADINGS.len()).collect();
    let is_too_wide = |table: &[Cells], columns: &[usize]| {
        layout.width.is_some_and(|room| columns.iter().map(|&it| width(table, it) + 1).sum::<usize>() > room)
    };
    if is_too_wide(&table, &columns) {
        for cells in &mut table {
            let names =
                cells.iter_mut().zip(HEADINGS).filter(|(_, heading)| ["HOST", "PEER"].contains(heading));
            for (name, _) in names.filter(|(name, _)| name.len() > SHORT_NAME) {
                name.replace_range(..=name.len() - SHORT_NAME, "~");
            }
        }
    }
    for heading in DISPENSABLE {
        if is_too_wide(&table, &columns) {
            columns.retain(|&column| HEADINGS[column] != heading);
        }
    }
    let widths: Vec<_> = columns.iter().map(|&column| width(&table, column)).collect();
    let line = |cells: &Cells| {
        let padded = columns.iter().zip(&widths).map(|(&column, &width)| match &cells[column] {
            cell if WORD_COLUMNS.contains(&HEADINGS[column]) => format!("{cell:<width$} "),
            cell => format!("{cell:>width$} "),
        });
        padded.collect::<String>().trim_end().chars().take(layout.width.unwrap_or(usize::MAX)).collect()
    };
    table.iter().map(line).collect()
}

fn width(table: &[Cells], column: usize) -> usize {
    table.iter().map(|cells| cells[column].len()).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use nccl_net_braid::telemetry::stats::{Counters, Gauges, PeerKey, Process, Snapshot};

    use super::super::history::History;
    use super::super::processes::Publisher;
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
        let snapshot = Snapshot { process, peers: peers.map(peer).into() };
        Publisher { snapshot, ..Publisher::default() }
    }

    fn view(scans: &[Publisher]) -> Vec<String> {
        let mut history = History::default();
        scans.iter().for_each(|scan| history.add(vec![scan.clone()]));
        let summary = |cells: Cells| [3, 9, 11, 12, 15].map(|column| &*cells[column]).join(" ").trim().into();
        history.rows().iter().map(cells).map(summary).collect()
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
        frozen.age = std::time::Duration::from_secs(3);
        assert_eq!(view(&[scan_at(10), restarted])[1], "full - - -");
        assert_eq!(view(&[scan_at(10), frozen])[1], "full - - - frozen 3 s");
    }

    #[test]
    fn a_terminal_gets_what_fits_and_a_pipe_every_column() {
        let mut history = History::default();
        for mut scan in [scan_at(10), scan_at(12)] {
            (scan.pid, scan.host) = (4_000_000, "h".repeat(63));
            scan.snapshot.peers[0].key.host = "p".repeat(63);
            history.add(vec![scan]);
        }
        let layout = |width| render(&history.rows(), Layout { has_hosts: true, has_flows: false, width });
        assert_eq!(layout(None)[0].split_whitespace().collect::<Vec<_>>(), HEADINGS);
        let narrow = layout(Some(80));
        assert!(
            narrow.iter().all(|line| line.len() <= 80) && narrow[1].ends_with("stalled 7 s"),
            "{narrow:#?}"
        );
        assert!(["HOST", "PEER", "Gbit/s", "NET%", "LATE%"].iter().all(|it| narrow[0].contains(it)));
    }
}
