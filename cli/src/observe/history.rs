//! Each process's latest counters beside earlier ones, which gives rates.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use nccl_net_braid::telemetry::stats::{Counters, Peer, PeerKey, Snapshot};

use super::publisher::Publisher;

/// Shares of time spent waiting are compared in this many steps, so that the rate decides between
/// peers that are about equally busy.
const WAIT_STEPS: f64 = 10.0;

pub struct Window {
    pub latest: Publisher,
    pub earlier: Option<Snapshot>,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub publisher: &'a Publisher,
    pub peer: &'a Peer,
    pub pace: Option<Pace>,
}

/// What happened between two snapshots. The waits are shares of the time of the open comms.
#[derive(Clone, Copy, Default)]
pub struct Pace {
    pub messages: u64,
    pub bytes_per_second: f64,
    pub wire_bytes_per_second: f64,
    pub network: f64,
    pub late: f64,
    /// The mean, if the peer was there for all of the time.
    pub round_trip_us: Option<u64>,
}

impl Row<'_> {
    /// A queue comes and goes within a collective, so this is the mean where there is one.
    pub fn round_trip_us(&self) -> Option<u64> {
        self.pace.and_then(|pace| pace.round_trip_us).or(self.peer.round_trip_us())
    }
}

impl Pace {
    fn of(peer: &Peer, before: &Counters, elapsed_ms: u64) -> Self {
        let per_second =
            |now: u64, before: u64| now.saturating_sub(before) as f64 * 1e3 / elapsed_ms.max(1) as f64;
        let share = |now, before| (per_second(now, before) / 1e6 / peer.gauges.comms as f64).min(1.0);
        Self {
            messages: peer.counters.messages.saturating_sub(before.messages),
            bytes_per_second: per_second(peer.counters.bytes, before.bytes),
            wire_bytes_per_second: per_second(peer.counters.wire_bytes(), before.wire_bytes()),
            network: share(peer.counters.network_wait_us, before.network_wait_us),
            late: share(peer.counters.peer_wait_us, before.peer_wait_us),
            round_trip_us: (before.round_trip_sum_us > 0)
                .then(|| per_second(peer.counters.round_trip_sum_us, before.round_trip_sum_us) as u64),
        }
    }
}

impl Window {
    /// One for each peer with an open comm.
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        let publisher = &self.latest;
        let uptime_ms = publisher.snapshot.process.uptime_ms;
        // A record's own span is the longer, and so the steadier.
        let earlier = publisher
            .earlier
            .iter()
            .chain(&self.earlier)
            .find(|it| !publisher.is_frozen && it.process.uptime_ms < uptime_ms);
        let before: HashMap<&PeerKey, &Counters> =
            earlier.iter().flat_map(|it| &it.peers).map(|peer| (&peer.key, &peer.counters)).collect();
        publisher.snapshot.peers.iter().filter(|peer| peer.gauges.comms > 0).map(move |peer| {
            let pace = earlier.map(|earlier| {
                let elapsed = uptime_ms - earlier.process.uptime_ms;
                Pace::of(peer, before.get(&peer.key).copied().unwrap_or(&Counters::default()), elapsed)
            });
            Row { publisher, peer, pace }
        })
    }
}

/// A window for each file of counters. Our clock and the publisher's drift, so two scans may meet the
/// same snapshot.
#[derive(Default)]
pub struct History(pub Vec<Window>);

impl History {
    pub fn add(&mut self, publishers: Vec<Publisher>) {
        let key =
            |it: &Publisher| (it.host().to_owned(), it.snapshot.origin.machine.clone(), it.pid, it.file);
        let mut known: BTreeMap<_, _> =
            self.0.drain(..).map(|window| (key(&window.latest), window)).collect();
        // An exporter may be named twice.
        let present: BTreeMap<_, _> = publishers.into_iter().map(|it| (key(&it), it)).collect();
        for (key, now) in present {
            let earlier = known.remove(&key).and_then(|Window { latest, earlier }| {
                let is_older = latest.snapshot.process.uptime_ms < now.snapshot.process.uptime_ms;
                if is_older { Some(latest.snapshot) } else { earlier }
            });
            self.0.push(Window { latest: now, earlier });
        }
    }
}

/// The slowest first.
pub fn rows<'a>(windows: &[&'a Window]) -> Vec<Row<'a>> {
    let mut rows: Vec<_> = windows.iter().flat_map(|window| window.rows()).collect();
    rows.sort_by_key(|&Row { publisher, peer, pace }| {
        let Pace { bytes_per_second, network, late, .. } = pace.unwrap_or_default();
        let waiting = ((network + late) * WAIT_STEPS).round() as u64;
        let idle = bytes_per_second == 0.0 && waiting == 0;
        (
            Reverse((publisher.is_frozen, peer.gauges.stalled_s, waiting)),
            idle,
            bytes_per_second as u64,
            publisher.pid,
            &peer.key,
        )
    });
    rows
}
