//! The counters in Prometheus's text format, with a bounded number of series.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use nccl_net_braid::telemetry::record::OTHERS;
use nccl_net_braid::telemetry::stats::{Flow, Origin, Peer, PeerKey};

use super::publisher::{Publisher, Scan};

#[derive(Clone, Copy, clap::Args)]
pub struct Limits {
    /// Processes that get series; the default is eight times the GPUs of a large host
    #[arg(long, value_name = "N", default_value_t = 64)]
    pub max_processes: u16,
    /// Sets of peer series for each process; further peers are summed under peer="(others)"
    #[arg(long, value_name = "N", default_value_t = 256)]
    pub max_peers: u16,
    /// Flows of each process that get series of their own, the slowest first
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub max_flows: u16,
}

/// A metric's name after `braid_`, its help, and its value if it has one. By Prometheus's
/// convention, it is a counter exactly if its name ends in `_total`.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

fn count(number: u64) -> Option<f64> {
    Some(number as f64)
}

fn seconds(microseconds: u64) -> Option<f64> {
    Some(microseconds as f64 / 1e6)
}

fn measured_rates(peer: &Peer) -> impl Iterator<Item = u64> {
    peer.flows.iter().map(|flow| flow.rate).filter(|&rate| rate > 0)
}

const HOST: &[Metric<Scan>] =
    &[
        ("processes", "Processes that publish counters, exported or not.", |it| {
            count(it.publishers.len() as u64)
        }),
        ("processes_denied", "Processes that the exporter may not look into.", |it| count(it.denied as u64)),
        ("processes_unreadable", "Processes whose counters are damaged or in an unknown format.", |it| {
            count(it.unreadable as u64)
        }),
        ("exporter_blind", "1 if the exporter finds no job, and may be unable to see them.", |it| {
            count(it.blindness.is_some().into())
        }),
    ];

const INFO: &[Metric<Publisher>] = &[("process_info", "The plugin's version and I/O driver.", |_| count(1))];

const PROCESS: &[Metric<Publisher>] = &[
    ("workers", "Worker threads started.", |it| count(it.snapshot.process.workers)),
    ("refused_connections_total", "Callers that were turned away.", |it| count(it.snapshot.process.refused)),
    (
        "counters_age_seconds",
        "Time since the process last published. It grows while the process is stopped.",
        |it| seconds(it.age.as_micros() as u64),
    ),
];

const PEER: &[Metric<Peer>] = &[
    ("peer_messages_total", "Messages completed.", |it| count(it.counters.messages)),
    ("peer_bytes_total", "Payload of completed messages.", |it| count(it.counters.bytes)),
    ("peer_saved_bytes_total", "The part of that payload which compression kept off the wire.", |it| {
        count(it.counters.saved_bytes)
    }),
    (
        "peer_damaged_frames_total",
        "Frames from the peer that failed their check, and were sent again.",
        |it| count(it.counters.damaged_frames),
    ),
    ("peer_resent_bytes_total", "Payload sent again, or received and dropped.", |it| {
        count(it.counters.resent_bytes)
    }),
    ("peer_flow_replacements_total", "Flows lost, or given up as slow or silent.", |it| {
        count(it.counters.replacements)
    }),
    ("peer_network_wait_seconds_total", "Time with bytes on their way, summed over comms.", |it| {
        seconds(it.counters.network_wait_us)
    }),
    (
        "peer_late_wait_seconds_total",
        "Time waiting for the peer to post its half, summed over comms.",
        |it| seconds(it.counters.peer_wait_us),
    ),
    ("peer_comms", "Open comms.", |it| count(it.gauges.comms)),
    ("peer_flows", "Open flows.", |it| count(it.gauges.flows)),
    ("peer_pending_requests", "Requests posted and not done.", |it| count(it.gauges.pending)),
    ("peer_stalled_seconds", "The longest that a comm has had requests pending and completed none.", |it| {
        count(it.gauges.stalled_s)
    }),
    ("peer_round_trip_seconds", "The longest smoothed round trip among the flows.", |it| {
        seconds(it.round_trip_us()?)
    }),
    ("peer_slowest_flow_bytes_per_second", "The lowest measured rate of a sending flow.", |it| {
        count(measured_rates(it).min()?)
    }),
    ("peer_fastest_flow_bytes_per_second", "The highest measured rate of a sending flow.", |it| {
        count(measured_rates(it).max()?)
    }),
];

const FLOW: &[Metric<Flow>] = &[
    ("flow_bytes_total", "Bytes that the flow has delivered.", |it| count(it.bytes)),
    ("flow_resent_bytes_total", "Payload sent again, or received and dropped.", |it| count(it.resent_bytes)),
    ("flow_bytes_per_second", "The rate of a sending flow while it has work.", |it| {
        count(it.rate).filter(|_| it.rate > 0)
    }),
    ("flow_round_trip_seconds", "TCP's smoothed round trip.", |it| seconds(it.round_trip_us)),
    ("flow_benched", "1 while the flow is passed over as a straggler.", |it| count(it.benched.into())),
];

pub fn render(scan: &Scan, limits: Limits, node: Option<&str>) -> String {
    let node = node.map(|node| label("node", node));
    let (mut infos, mut processes, mut peers, mut flows) = (vec![], vec![], vec![], BTreeMap::new());
    // A process has two files only if it has loaded two copies of the plugin.
    let by_process = scan.publishers.chunk_by(|a, b| (a.host(), a.pid) == (b.host(), b.pid));
    for files in by_process.take(limits.max_processes.into()) {
        let first = &files[0];
        let process = node.iter().cloned().chain(process_labels(first)).collect::<Vec<_>>().join(",");
        let about = &first.snapshot.process;
        infos.push((
            format!("{process},{},{}", label("version", &about.version), label("io", &about.io)),
            first,
        ));
        let all = || files.iter().flat_map(|file| &file.snapshot.peers);
        peers.extend(
            by_host(all(), limits.max_peers.into()).map(|(host, sum)| (format!("{process},{host}"), sum)),
        );

        let mut own: Vec<_> =
            all().flat_map(|peer| peer.flows.iter().map(move |flow| (peer, flow))).collect();
        own.sort_by_key(|(_, flow)| (flow.rate == 0, flow.rate));
        for (peer, flow) in own.into_iter().take(limits.max_flows.into()) {
            let key = PeerKey { interface: flow.interface.clone(), ..peer.key.clone() };
            let name = label("flow", &format!("{}.{}", flow.comm, flow.serial));
            flows.insert(format!("{process},{},{name}", host_labels(&key)), flow);
        }
        processes.push((process, first));
    }
    let peers: Vec<_> = peers.iter().map(|(labels, peer)| (labels.clone(), peer)).collect();
    [
        families(HOST, &[(node.unwrap_or_default(), scan)]),
        families(INFO, &infos),
        families(PROCESS, &processes),
        families(PEER, &peers),
        families(FLOW, &Vec::from_iter(flows)),
    ]
    .concat()
}

/// Prometheus keeps the label `job` for the name of the scrape.
fn process_labels(it: &Publisher) -> Vec<String> {
    let Origin { host, job, pod, .. } = &it.snapshot.origin;
    let (pid, rank) = (it.pid.to_string(), it.rank.map(|rank| rank.to_string()).unwrap_or_default());
    let pairs = [("host", host), ("job_id", job), ("pod", pod), ("pid", &pid), ("rank", &rank)];
    pairs.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| label(name, value)).collect()
}

/// Sums over the processes of each peer host, since their ports change with every job. The cut
/// goes by name and not by traffic: a peer never leaves the sum of the others, so that never falls.
fn by_host<'a>(peers: impl Iterator<Item = &'a Peer>, most: usize) -> impl Iterator<Item = (String, Peer)> {
    let mut hosts: BTreeMap<String, Vec<&Peer>> = BTreeMap::new();
    peers.for_each(|peer| hosts.entry(host_labels(&peer.key)).or_default().push(peer));
    let mut sums: BTreeMap<String, Peer> = BTreeMap::new();
    for (place, (labels, peers)) in hosts.into_iter().enumerate() {
        for peer in peers {
            let direction = if peer.key.direction == "send" { "send" } else { "receive" };
            let others = || format!("{},{}", label("peer", OTHERS), label("direction", direction));
            let sum = sums
                .entry(if place < most && peer.key.host != OTHERS { labels.clone() } else { others() })
                .or_default();
            sum.counters += &peer.counters;
            sum.gauges += &peer.gauges;
            sum.flows.extend_from_slice(&peer.flows);
        }
    }
    sums.into_iter()
}

fn host_labels(key: &PeerKey) -> String {
    let address = key.address.parse().map(|address: SocketAddr| address.ip().to_string()).unwrap_or_default();
    let pairs = [
        ("peer", &key.host),
        ("address", &address),
        ("interface", &key.interface),
        ("direction", &key.direction),
    ];
    pairs.map(|(name, value)| label(name, value)).join(",")
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

fn families<T>(metrics: &[Metric<T>], rows: &[(String, &T)]) -> String {
    let mut text = String::new();
    for (name, help, value) in metrics.iter().filter(|_| !rows.is_empty()) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP braid_{name} {help}\n# TYPE braid_{name} {kind}\n");
        text.extend(rows.iter().filter_map(|(labels, row)| {
            let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
            Some(format!("braid_{name}{labels} {}\n", value(row)?))
        }));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_past_the_limit_are_only_counted() {
        let publishers = (0..100).map(|pid| Publisher { pid, ..Publisher::default() }).collect();
        let text = render(
            &Scan { publishers, ..Scan::default() },
            Limits { max_processes: 64, max_peers: 1, max_flows: 0 },
            None,
        );
        assert!(text.contains("\nbraid_processes 100\n"));
        assert_eq!(text.matches("braid_workers{").count(), 64);
    }

    #[test]
    fn the_manual_lists_every_metric() {
        fn names<T>(metrics: &[Metric<T>]) -> Vec<&'static str> {
            metrics.iter().map(|metric| metric.0).collect()
        }
        let page = include_str!("../../../docs/monitoring.md");
        for name in [names(HOST), names(INFO), names(PROCESS), names(PEER), names(FLOW)].concat() {
            assert!(page.contains(&format!("`braid_{name}`")), "{name}");
        }
    }
}
