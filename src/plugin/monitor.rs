//! Once a second: sums the counters by peer, publishes and records them, and logs stalls.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use super::directory::Pairing;
use crate::engine::connection::Connection;
use crate::host;
use crate::protocol::Time;
use crate::sys::clock;
use crate::sys::descriptor::Descriptor;
use crate::telemetry::log;
use crate::telemetry::record::Recorder;
use crate::telemetry::stats::{Counters, FILE_NAME, Flow, Gauges, Origin, Peer, PeerKey, Process, Snapshot};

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
    recorder: Option<Recorder>,
    origin: Origin,
    listeners: BTreeSet<SocketAddr>,
    /// By peer, what no open comm counts: the comms that have ended, and the round trips up to `summed_at`.
    past: BTreeMap<PeerKey, Counters>,
    summed_at: Time,
    watches: HashMap<u64, Watch>,
}

impl Monitor {
    pub fn new(publish: bool) -> Self {
        let file = publish.then(|| Descriptor::open(|| host::memory_file(FILE_NAME)));
        let file = file.transpose().unwrap_or_else(|error| {
            log::info(&format!("counters will not be published: {error}"));
            None
        });
        let (listeners, past, watches) = Default::default();
        Self {
            file,
            recorder: Recorder::open(),
            origin: Origin::of_this_process(),
            listeners,
            past,
            summed_at: clock::now(),
            watches,
        }
    }

    pub fn update(
        &mut self,
        process: Process,
        mut pairings: Vec<Arc<Pairing>>,
        ended: &[Arc<Pairing>],
        now: Time,
    ) {
        pairings.sort_unstable_by_key(|pairing| pairing.serial);
        self.watch(&pairings, now);
        if self.file.is_none() && self.recorder.is_none() {
            return;
        }
        for pairing in ended {
            *self.past.entry(key(pairing)).or_default() += &counters(&pairing.connection);
        }
        let origin = self.origin(pairings.iter().chain(ended));
        let snapshot = Snapshot { process, origin, peers: self.peers(&pairings, now) };
        if let Some(file) = &self.file {
            let text = snapshot.to_string();
            // A reader rejects a torn text, and the next second brings another.
            let _ = file.write_all_at(text.as_bytes(), 0).and_then(|()| file.set_len(text.len() as u64));
        }
        if let Some(recorder) = &self.recorder {
            recorder.update(snapshot);
        }
    }

    fn origin<'a>(&mut self, pairings: impl Iterator<Item = &'a Arc<Pairing>>) -> Origin {
        // A handle does not carry the scope of a link-local address.
        let unscoped = |address: SocketAddr| SocketAddr::new(address.ip(), address.port());
        self.listeners.extend(pairings.map(|pairing| unscoped(pairing.terms.handle.addresses[0])));
        let listeners: Vec<_> = self.listeners.iter().map(SocketAddr::to_string).collect();
        Origin { listeners: listeners.join(","), ..self.origin.clone() }
    }

    fn watch(&mut self, pairings: &[Arc<Pairing>], now: Time) {
        let mut stalls = Vec::new();
        let before = std::mem::take(&mut self.watches);
        for pairing in pairings {
            let seen = pairing
                .connection
                .inspect(|it| (it.done(), it.posted() - it.done(), it.tally(now), it.failure()));
            let Some((done, pending @ 1.., tally, None)) = seen else { continue };
            let fresh = Watch { done, pending, since: now, report_after: FIRST_STALL_REPORT };
            let mut watch =
                before.get(&pairing.serial).copied().filter(|watch| watch.done == done).unwrap_or(fresh);
            let stalled = now - watch.since;
            if stalled >= watch.report_after {
                watch.report_after *= 2;
                let culprit =
                    if tally.waits_for_peer() { "the peer to post its half" } else { "the network" };
                let (who, seconds) = (&pairing.connection.link.label, stalled.as_secs());
                stalls.push(format!(
                    "{who} has stalled: {pending} request(s) have waited {seconds} s for {culprit}"
                ));
            }
            self.watches.insert(pairing.serial, Watch { pending, ..watch });
        }
        stalls.iter().take(STALLS_NAMED).for_each(|stall| log::stall(stall));
        if stalls.len() > STALLS_NAMED {
            log::info(&format!(
                "{} more comms have stalled; braid top lists them",
                stalls.len() - STALLS_NAMED
            ));
        }
    }

    fn peers(&mut self, pairings: &[Arc<Pairing>], now: Time) -> Vec<Peer> {
        let mut peers: BTreeMap<PeerKey, Peer> = BTreeMap::new();
        let mut listed = 0;
        for pairing in pairings {
            let (peer, connection) = (peers.entry(key(pairing)).or_default(), &pairing.connection);
            peer.counters += &counters(connection);
            let watch = self.watches.get(&pairing.serial);
            peer.gauges += &Gauges {
                comms: 1,
                flows: connection.inspect(|endpoint| endpoint.flows().count() as u64).unwrap_or(0),
                pending: watch.map_or(0, |watch| watch.pending),
                stalled_s: watch.map_or(0, |watch| (now - watch.since).as_secs()),
            };
            // Every peer gets at least one comm's flows, and so a round trip.
            for view in (listed < FLOWS_LISTED || peer.flows.is_empty())
                .then(|| connection.flows())
                .into_iter()
                .flatten()
            {
                let (flow, socket) = (view.report, view.socket());
                listed += 1;
                peer.flows.push(Flow {
                    comm: pairing.serial,
                    serial: flow.id.serial().into(),
                    interface: connection.link.interface(flow.rail),
                    bytes: flow.bytes,
                    rate: flow.rate.unwrap_or(0.0) as u64,
                    round_trip_us: socket.round_trip().as_micros() as u64,
                    resent_bytes: flow.resent_bytes,
                    benched: flow.benched,
                });
            }
        }
        let seconds = now.saturating_sub(std::mem::replace(&mut self.summed_at, now)).as_secs_f64();
        for (key, peer) in &peers {
            let longest = peer.round_trip_us().unwrap_or(0);
            self.past.entry(key.clone()).or_default().round_trip_sum_us += (longest as f64 * seconds) as u64;
        }
        if self.past.len() > peers.len() + DEPARTED_PEERS_KEPT {
            self.past.retain(|key, _| peers.contains_key(key));
        }
        for (key, counters) in &self.past {
            peers.entry(key.clone()).or_default().counters += counters;
        }
        peers.into_iter().map(|(key, peer)| Peer { key, ..peer }).collect()
    }
}

fn key(pairing: &Pairing) -> PeerKey {
    let direction = if pairing.connection.sends() { "send" } else { "receive" };
    let peer = &pairing.peer;
    PeerKey {
        host: peer.host.clone(),
        address: peer.addresses[0].to_string(),
        interface: pairing.terms.device.clone(),
        direction: direction.into(),
    }
}

pub(super) fn counters(connection: &Connection) -> Counters {
    let tally = connection.inspect(|endpoint| endpoint.tally(clock::now())).unwrap_or_default();
    Counters {
        messages: tally.messages,
        bytes: tally.bytes,
        resent_bytes: tally.resent_bytes,
        replacements: tally.replacements,
        network_wait_us: tally.network_wait.as_micros() as u64,
        peer_wait_us: tally.peer_wait.as_micros() as u64,
        damaged_frames: tally.damaged_frames,
        saved_bytes: tally.saved_bytes,
        round_trip_sum_us: 0,
    }
}
