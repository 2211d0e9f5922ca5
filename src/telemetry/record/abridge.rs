//! Makes the counters of a process with thousands of peers fit a small file.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use crate::telemetry::stats::{Peer, PeerKey, Snapshot};

/// These two keep a file under 400 KiB with the longest names, and near 100 KiB on 64 hosts.
const PEERS_KEPT: usize = 64;
const SUMS_KEPT: usize = 256;
/// The host of the sum over the hosts past a limit. No host can have this name.
pub const OTHERS: &str = "(others)";

/// Keeps the peers that were waited for longest, each with the flow that has the longest round trip.
/// The rest are summed by host, so that a host's totals stay whole and never fall.
pub(super) fn abridge(earlier: &Snapshot, latest: &Snapshot) -> [Snapshot; 2] {
    let mut by_wait: Vec<&Peer> = latest.peers.iter().collect();
    by_wait.sort_by_key(|Peer { gauges, counters, .. }| {
        Reverse((gauges.stalled_s, gauges.comms > 0, counters.network_wait_us + counters.peer_wait_us))
    });
    let kept: BTreeSet<_> = by_wait.iter().take(PEERS_KEPT).map(|peer| &peer.key).collect();
    let hosts: BTreeSet<_> = latest.peers.iter().map(|peer| without_port(&peer.key)).collect();
    let hosts: BTreeSet<_> = hosts.into_iter().take(SUMS_KEPT).collect();
    let sum_for = |key: &PeerKey| match without_port(key) {
        _ if kept.contains(key) => key.clone(),
        host if hosts.contains(&host) => host,
        PeerKey { direction, .. } => PeerKey { host: OTHERS.into(), direction, ..PeerKey::default() },
    };
    [earlier, latest].map(|Snapshot { process, origin, peers }| {
        let mut sums = BTreeMap::<_, Peer>::new();
        for peer in peers {
            let sum = sums.entry(sum_for(&peer.key)).or_default();
            sum.counters += &peer.counters;
            sum.gauges += &peer.gauges;
            if kept.contains(&peer.key) {
                sum.flows.extend(peer.flows.iter().max_by_key(|flow| flow.round_trip_us).cloned());
            }
        }
        let peers = sums.into_iter().map(|(key, sum)| Peer { key, ..sum }).collect();
        Snapshot { process: process.clone(), origin: origin.clone(), peers }
    })
}

fn without_port(key: &PeerKey) -> PeerKey {
    let address = key.address.parse().map(|it: SocketAddr| SocketAddr::new(it.ip(), 0).to_string());
    PeerKey { address: address.unwrap_or_default(), ..key.clone() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::record::{Event, Level, Record, Status};
    use crate::telemetry::stats::{Counters, Flow, Gauges};

    #[test]
    fn a_record_is_bounded_and_keeps_the_stalled_peer_and_the_totals() {
        // A year's counts, and the longest names.
        const LARGE: u64 = 1 << 50;
        let peer = |port: u64| Peer {
            key: PeerKey {
                host: format!("{:064}", port / 8),
                address: format!("[{}1]:{port}", "abcd:".repeat(7)),
                interface: "i".repeat(15),
                direction: "receive".into(),
            },
            counters: Counters {
                bytes: LARGE,
                network_wait_us: LARGE,
                peer_wait_us: LARGE,
                ..Counters::default()
            },
            gauges: Gauges { stalled_s: (port == 4000).into(), ..Gauges::default() },
            flows: vec![Flow { bytes: LARGE, ..Flow::default() }; 8],
        };
        let full = Snapshot { peers: (1..=5000).map(peer).collect(), ..Snapshot::default() };
        let [earlier, latest] = abridge(&full, &full);
        let bytes = |host: Option<u64>| -> u64 {
            let is_meant = |it: &&Peer| host.is_none_or(|host| it.key.host.parse() == Ok(host));
            latest.peers.iter().filter(is_meant).map(|it| it.counters.bytes / LARGE).sum()
        };
        assert_eq!([None, Some(1), Some(200)].map(bytes), [5000, 8, 8]);
        let events = vec![Event::new(LARGE, Level::Warning, &"x".repeat(9999)); 64];
        let text = Record { status: Status::default(), events, earlier, latest }.to_string();
        assert!(text.len() < 400 << 10 && text.matches("]:4000 ").count() == 2, "{}", text.len());
    }
}
