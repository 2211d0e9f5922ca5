//! One job at one moment, as `braid top` shows it: its verdict, its hosts, and then its peers.

use std::cmp::Reverse;

use serde_json::{Value, json};

use super::history::{self, Row, Window};
use super::hosts::{Cluster, Host};
use super::jobs;
use super::sharing::Sharing;
use super::table::{self, Layout};
use super::verdict::Verdict;

/// A faulty NIC damages the frames of all its peers, and the table has the rest.
const DAMAGED_PATHS_NAMED: usize = 4;

pub struct JobView<'a> {
    name: Option<&'a str>,
    cluster: Cluster<'a>,
    verdict: Verdict,
    rows: Vec<Row<'a>>,
}

impl<'a> JobView<'a> {
    pub fn of(windows: &[&'a Window], sharing: &Sharing) -> Self {
        let cluster = Cluster::of(windows, sharing);
        Self {
            name: jobs::name(windows.iter().map(|window| &window.latest)),
            verdict: Verdict::on(&cluster),
            cluster,
            rows: history::rows(windows),
        }
    }

    pub fn processes(&self) -> usize {
        self.cluster.observed().map(|host| host.members.len()).sum()
    }

    pub fn heading(&self) -> String {
        let job = self.name.map_or("A job with no name".into(), |name| format!("Job {name}"));
        format!("{job}: {} process(es) on {} host(s)", self.processes(), self.cluster.observed().count())
    }

    /// The verdict, and the paths that damage data.
    pub fn findings(&self) -> Vec<String> {
        let mut damaged: Vec<_> =
            self.rows.iter().filter(|row| row.peer.counters.damaged_frames > 0).collect();
        damaged.sort_by_key(|row| Reverse(row.peer.counters.damaged_frames));
        let damage = damaged.into_iter().take(DAMAGED_PATHS_NAMED).map(|Row { publisher, peer, .. }| {
            let (count, key) = (peer.counters.damaged_frames, &peer.key);
            format!(
                "Damage: {count} frame(s) from {} ({}) reached {} damaged on {}, and were sent again",
                key.host,
                key.address,
                publisher.name(),
                key.interface
            )
        });
        self.verdict.lines().into_iter().chain(damage).collect()
    }

    pub fn rows(&self) -> &[Row<'a>] {
        &self.rows
    }

    /// Those that the verdict is about come first.
    fn hosts(&self) -> Vec<&Host<'a>> {
        let Verdict { culprits, doubts } = &self.verdict;
        let named: Vec<_> =
            culprits.iter().map(|it| &it.host).chain(doubts.iter().flat_map(|it| &it.hosts)).collect();
        let mut hosts: Vec<_> = self.cluster.observed().collect();
        hosts.sort_by_key(|host| (named.iter().all(|name| *name != host.name), host.members[0].rank));
        hosts
    }

    pub fn host_table(&self, width: Option<usize>) -> Vec<String> {
        table::render_hosts(&self.hosts(), width)
    }

    pub fn peer_table(&self, layout: Layout) -> Vec<String> {
        table::render_peers(&self.rows, layout)
    }

    /// The entries that it adds to each of a view's lists.
    pub fn to_json(&self, has_flows: bool) -> [(&'static str, Vec<Value>); 4] {
        let mut lists = [
            ("suspects", Vec::from_iter(self.verdict.culprits.iter().map(|it| json!(it)))),
            ("undecided", Vec::from_iter(self.verdict.doubts.iter().map(|it| json!(it)))),
            ("hosts", Vec::from_iter(self.hosts().into_iter().map(host_to_json))),
            ("peers", Vec::from_iter(self.rows.iter().map(|row| peer_to_json(row, has_flows)))),
        ];
        lists.iter_mut().flat_map(|(_, entries)| entries).for_each(|entry| entry["job"] = json!(self.name));
        lists
    }
}

fn host_to_json(host: &Host) -> Value {
    let (load, measured) = (host.load(), |value: f64| (!host.lacks_rates).then_some(value));
    json!({
        "host": host.name, "address": host.address,
        "ranks": Vec::from_iter(host.members.iter().filter_map(|it| it.rank)),
        "frozen": host.members.iter().any(|it| it.is_frozen), "stalled_s": host.stalled_s(),
        "received_bytes_per_second": measured(host.inbound.bytes),
        "sent_bytes_per_second": measured(host.outbound.bytes),
        "network_share": measured(load.network / load.comms), "late_share": measured(load.late / load.comms),
    })
}

fn peer_to_json(Row { publisher, peer, pace }: &Row, has_flows: bool) -> Value {
    let (key, counters, gauges) = (&peer.key, &peer.counters, &peer.gauges);
    let flows = peer.flows.iter().map(|flow| {
        json!({
            "comm": flow.comm, "serial": flow.serial, "interface": flow.interface, "bytes": flow.bytes,
            "bytes_per_second": flow.rate, "round_trip_us": flow.round_trip_us,
            "resent_bytes": flow.resent_bytes, "benched": flow.benched,
        })
    });
    json!({
        "host": publisher.host(), "pid": publisher.pid, "rank": publisher.rank, "frozen": publisher.is_frozen,
        "peer": key.host, "address": key.address, "interface": key.interface, "direction": key.direction,
        "comms": gauges.comms, "flows": gauges.flows, "pending": gauges.pending, "stalled_s": gauges.stalled_s,
        "bytes_per_second": pace.map(|it| it.bytes_per_second),
        "wire_bytes_per_second": pace.map(|it| it.wire_bytes_per_second),
        "network_share": pace.map(|it| it.network), "late_share": pace.map(|it| it.late),
        "round_trip_us": peer.round_trip_us(),
        "resent_bytes": counters.resent_bytes, "replacements": counters.replacements,
        "saved_bytes": counters.saved_bytes, "damaged_frames": counters.damaged_frames,
        "flow_list": has_flows.then(|| flows.collect::<Vec<_>>()),
    })
}
