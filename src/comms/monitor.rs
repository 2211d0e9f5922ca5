//! Once a second: sums the counters by peer, publishes them, and logs stalls.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use super::directory::Connection;
use super::runtime::Runtime;
use crate::io::clock;
use crate::io::descriptor::Descriptor;
use crate::io::link::Link;
use crate::protocol::{Role, Time};
use crate::stats::{Counters, FILE_NAME, Flow, Gauges, Peer, PeerKey, Process, Snapshot};
use crate::{VERSION, host, log};

/// A stall is logged after this long, well before frameworks' watchdogs, and then at each doubling.
const FIRST_STALL_REPORT: Duration = Duration::from_secs(30);
/// When one rank stalls all its peers' comms do, so only this many are named at a time.
const STALLS_NAMED: usize = 4;
/// Flows listed in all. Each costs a system call, and beyond this nobody reads them one by one.
const FLOWS_LISTED: usize = 512;
/// Departed peers whose counters are kept, which bounds an elastic job's memory.
const DEPARTED_PEERS_KEPT: usize = 4096;

/// What was seen of a comm with requests pending.
#[derive(Clone, Copy)]
struct Watch {
    done: u64,
    pending: u64,
    since: Time,
    report_after: Duration,
}

pub(super) struct Monitor {
    file: Option<Descriptor<File>>,
    /// Counters of the comms that have ended, by peer.
    ended: BTreeMap<PeerKey, Counters>,
    watches: HashMap<u64, Watch>,
}

impl Monitor {
    pub fn new(publish: bool) -> Self {
        let file = publish.then(|| Descriptor::open(|| host::memory_file(FILE_NAME)));
        let file = file.transpose().unwrap_or_else(|error| {
            log::info(&format!("counters will not be published: {error}"));
            None
        });
        Self { file, ended: BTreeMap::new(), watches: HashMap::new() }
    }

    pub fn update(&mut self, runtime: &Runtime, ended: &[Arc<Connection>], now: Time) {
        for connection in ended {
            *self.ended.entry(key(connection)).or_default() += &counters(&connection.link);
        }
        let mut connections = runtime.directory.connections();
        connections.sort_unstable_by_key(|connection| connection.serial);
        self.watch(&connections, now);
        let peers = self.peers(&connections, now);
        if let Some(file) = &self.file {
            let process = Process {
                version: VERSION.into(),
                io: runtime.reactor.driver.name().into(),
                workers: runtime.reactor.workers_started() as u64,
                refused: runtime.gate.refused(),
                uptime_ms: now.as_millis() as u64,
            };
            let text = Snapshot { process, peers }.to_string();
            // A reader rejects a torn text, and the next second brings another.
            let _ = file.write_all_at(text.as_bytes(), 0).and_then(|()| file.set_len(text.len() as u64));
        }
    }

    fn watch(&mut self, connections: &[Arc<Connection>], now: Time) {
        let mut stalls = Vec::new();
        let before = std::mem::take(&mut self.watches);
        for connection in connections {
            let seen = connection
                .link
                .inspect(|it| (it.done(), it.posted() - it.done(), it.tally(now), it.failure()));
            let Some((done, pending @ 1.., tally, None)) = seen else { continue };
            let fresh = Watch { done, pending, since: now, report_after: FIRST_STALL_REPORT };
            let mut watch =
                before.get(&connection.serial).copied().filter(|watch| watch.done == done).unwrap_or(fresh);
            let stalled = now - watch.since;
            if stalled >= watch.report_after {
                watch.report_after *= 2;
                let culprit =
                    if tally.waits_for_peer() { "the peer to post its half" } else { "the network" };
                let (who, seconds) = (connection.describe(), stalled.as_secs());
                stalls.push(format!(
                    "{who} has stalled: {pending} request(s) have waited {seconds} s for {culprit}"
                ));
            }
            self.watches.insert(connection.serial, Watch { pending, ..watch });
        }
        stalls.iter().take(STALLS_NAMED).for_each(|stall| log::info(stall));
        if stalls.len() > STALLS_NAMED {
            log::info(&format!(
                "{} more comms have stalled; braid top lists them",
                stalls.len() - STALLS_NAMED
            ));
        }
    }

    fn peers(&mut self, connections: &[Arc<Connection>], now: Time) -> Vec<Peer> {
        let mut peers: BTreeMap<PeerKey, Peer> = BTreeMap::new();
        let mut listed = 0;
        for connection in connections.iter().filter(|_| self.file.is_some()) {
            let (peer, link) = (peers.entry(key(connection)).or_default(), &connection.link);
            peer.counters += &counters(link);
            let watch = self.watches.get(&connection.serial);
            peer.gauges += &Gauges {
                comms: 1,
                flows: link.inspect(|endpoint| endpoint.flows().count() as u64).unwrap_or(0),
                pending: watch.map_or(0, |watch| watch.pending),
                stalled_s: watch.map_or(0, |watch| (now - watch.since).as_secs()),
            };
            // Every peer gets at least one comm's flows, and so a round trip.
            for (flow, round_trip) in
                (listed < FLOWS_LISTED || peer.flows.is_empty()).then(|| link.flows()).into_iter().flatten()
            {
                listed += 1;
                peer.flows.push(Flow {
                    comm: connection.serial,
                    serial: flow.id.serial().into(),
                    interface: link.routes[flow.rail].port.interface.name.clone(),
                    bytes: flow.bytes,
                    rate: flow.rate.unwrap_or(0.0) as u64,
                    round_trip_us: round_trip.as_micros() as u64,
                    resent_bytes: flow.resent_bytes,
                    benched: flow.benched,
                });
            }
        }
        if self.ended.len() > peers.len() + DEPARTED_PEERS_KEPT {
            self.ended.retain(|key, _| peers.contains_key(key));
        }
        for (key, counters) in &self.ended {
            peers.entry(key.clone()).or_default().counters += counters;
        }
        peers.into_iter().map(|(key, peer)| Peer { key, ..peer }).collect()
    }
}

fn key(connection: &Connection) -> PeerKey {
    let direction = if connection.link.role == Role::Sender { "send" } else { "receive" };
    let peer = &connection.peer;
    PeerKey {
        host: peer.host.clone(),
        address: peer.addresses[0].to_string(),
        interface: connection.terms.device.clone(),
        direction: direction.into(),
    }
}

pub(super) fn counters(link: &Link) -> Counters {
    let tally = link.inspect(|endpoint| endpoint.tally(clock::now())).unwrap_or_default();
    Counters {
        messages: tally.messages,
        bytes: tally.bytes,
        resent_bytes: tally.resent_bytes,
        replacements: tally.replacements,
        network_wait_us: tally.network_wait.as_micros() as u64,
        peer_wait_us: tally.peer_wait.as_micros() as u64,
    }
}
