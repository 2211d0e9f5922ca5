//! Names what holds a job up.
//!
//! In a collective everyone waits for a neighbour, so a long wait points at nobody. The cause is the
//! process that has stopped, the one whose bytes move slowly, or the one that waits least.

use std::collections::{BTreeMap, HashMap};

use nccl_net_braid::telemetry::stats::Peer;
use serde::Serialize;

use super::history::{Row, Window};
use super::processes::Publisher;

/// Longer than any pause between the collectives of one step.
const STALLED_AFTER_S: u64 = 2;
/// A link is slow below this share of the median's rate, which uneven all-to-alls stay above...
const SLOW_SHARE: f64 = 0.65;
/// ...and it is waited for over this share of the time that is spent on it. On a healthy ring the queue
/// sits before some link by chance, but that link is idle most of the time.
const BUSY_SHARE: f64 = 0.75;
/// A rank is late if it waits less than the median does, by this share of the median's whole wait, both
/// in all and for its peers to send.
const LATE_SHARE: f64 = 0.25;
/// Differences under this many seconds a second, summed over comms, are noise.
const LEAST_WAIT: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Frozen,
    SlowLink,
    Late,
}

#[derive(Debug, Serialize)]
pub struct Culprit {
    pub cause: Cause,
    pub rank: Option<u32>,
    pub host: String,
    pub pid: u32,
    pub reason: String,
}

/// Sums over some comms, for each second.
#[derive(Clone, Copy, Default)]
struct Load {
    bytes: f64,
    network: f64,
    late: f64,
}

impl Load {
    fn add(&mut self, row: &Row) {
        let (pace, comms) = (row.pace.unwrap_or_default(), row.peer.gauges.comms as f64);
        self.bytes += pace.bytes_per_second;
        self.network += pace.network * comms;
        self.late += pace.late * comms;
    }

    fn wait(self) -> f64 {
        self.network + self.late
    }

    /// The rate while bytes are on their way.
    fn rate(self) -> f64 {
        self.bytes / self.network
    }
}

fn culprit(cause: Cause, it: &Publisher, reason: String) -> Culprit {
    Culprit { cause, rank: it.rank, host: it.host.clone(), pid: it.pid, reason }
}

/// The upper one, so that of two the better sets the standard.
fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or_default()
}

/// The load of each process that has one, over the rows that `owner` gives to it by its index.
fn loads(windows: &[Window], owner: impl Fn(usize, &Row) -> Option<usize>) -> BTreeMap<usize, Load> {
    let mut loads = BTreeMap::<_, Load>::new();
    for (index, window) in windows.iter().enumerate() {
        for row in window.rows() {
            owner(index, &row).inspect(|&owner| loads.entry(owner).or_default().add(&row));
        }
    }
    loads.retain(|_, load| load.bytes > 0.0);
    loads
}

fn received(index: usize, row: &Row) -> Option<usize> {
    (row.peer.key.direction == "receive").then_some(index)
}

/// Finds the index of the process that a peer is.
fn directory(windows: &[Window]) -> impl Fn(&Peer) -> Option<usize> + use<> {
    let listeners = windows
        .iter()
        .enumerate()
        .flat_map(|(index, it)| it.latest.listeners.iter().map(move |&at| (at, index)));
    let indices: HashMap<_, _> = listeners.collect();
    move |peer| indices.get(&peer.key.address.parse().ok()?).copied()
}

/// Each cause brings the signs of those after it, so only the first that is found counts.
pub fn culprits(windows: &[Window]) -> Vec<Culprit> {
    let causes = [frozen, absent, late, slow_links].into_iter().map(|find| find(windows));
    causes.into_iter().find(|found| !found.is_empty()).unwrap_or_default()
}

fn frozen(windows: &[Window]) -> Vec<Culprit> {
    let reason = |it: &Publisher| {
        format!("{} is frozen or gone: it has been silent for {} s", it.name(), it.age.as_secs())
    };
    let stopped = windows.iter().map(|window| &window.latest).filter(|it| it.is_frozen());
    stopped.map(|it| culprit(Cause::Frozen, it, reason(it))).collect()
}

/// Processes with nothing pending, for which a stalled one waits.
fn absent(windows: &[Window]) -> Vec<Culprit> {
    let (find, mut awaited) = (directory(windows), BTreeMap::new());
    for peer in windows.iter().flat_map(|window| &window.latest.snapshot.peers) {
        let seconds = peer.gauges.stalled_s;
        awaited.extend(find(peer).filter(|_| seconds >= STALLED_AFTER_S).map(|index| (index, seconds)));
    }
    awaited
        .retain(|&index, _| windows[index].latest.snapshot.peers.iter().all(|peer| peer.gauges.pending == 0));
    let blame = |(index, seconds): (usize, u64)| {
        let it = &windows[index].latest;
        let reason = format!(
            "{} is late to post: it has nothing pending, and a peer has waited {seconds} s for it",
            it.name()
        );
        culprit(Cause::Late, it, reason)
    };
    awaited.into_iter().map(blame).collect()
}

/// The sender into a slow link waits little for its peers too, but that much longer for its sends.
fn late(windows: &[Window]) -> Vec<Culprit> {
    let (whole, inbound) = (loads(windows, |index, _| Some(index)), loads(windows, received));
    let (usual, usually_late) =
        (median(whole.values().map(|it| it.wait())), median(inbound.values().map(|it| it.late)));
    let margin = LEAST_WAIT.max(LATE_SHARE * usual);
    let idlers = inbound.iter().filter(|(_, load)| load.late + margin < usually_late);
    let least = idlers.map(|(index, _)| (*index, whole[index].wait())).min_by(|a, b| a.1.total_cmp(&b.1));
    Vec::from_iter(least.filter(|(_, wait)| wait + margin < usual).map(|(index, wait)| {
        let (it, percent) = (&windows[index].latest, 100.0 * wait / usual);
        culprit(
            Cause::Late,
            it,
            format!("{} is late to post: it waits {percent:.0}% as long as the median rank", it.name()),
        )
    }))
}

/// Those that are slow, each with its percentage of the median's rate.
fn slow(loads: BTreeMap<usize, Load>) -> BTreeMap<usize, f64> {
    let (rate, network) =
        (median(loads.values().map(|it| it.rate())), median(loads.values().map(|it| it.network)));
    // Small messages have a low rate too, but take no time.
    let is_busy = |load: Load| load.network > (network + LEAST_WAIT).max(BUSY_SHARE * load.wait());
    let slow = loads.into_iter().filter(|&(_, load)| load.rate() < SLOW_SHARE * rate && is_busy(load));
    slow.map(|(index, load)| (index, 100.0 * load.rate() / rate)).collect()
}

/// Only receivers are asked, since a send may be done long before its bytes arrive.
fn slow_links(windows: &[Window]) -> Vec<Culprit> {
    let (find, name) = (directory(windows), |index: usize| windows[index].latest.name());
    let mut senders = slow(loads(windows, |index, row| received(index, row).and(find(row.peer))));
    let blame = |index: usize, what: &str, percent: f64| {
        let reason = format!("a slow link: {} {what} at {percent:.0}% of the median's rate", name(index));
        culprit(Cause::SlowLink, &windows[index].latest, reason)
    };
    let mut found = Vec::new();
    for (receiver, percent) in slow(loads(windows, received)) {
        let sources = windows[receiver].rows().filter_map(|row| received(receiver, &row).and(find(row.peer)));
        // One link alone cannot show which of its ends is at fault.
        found.push(match sources.filter(|source| senders.remove(source).is_some()).collect::<Vec<_>>()[..] {
            [sender] => blame(receiver, &format!("receives from {}", name(sender)), percent),
            _ => blame(receiver, "receives", percent),
        });
    }
    found.extend(senders.into_iter().map(|(sender, percent)| blame(sender, "sends", percent)));
    found
}

#[cfg(test)]
mod tests {
    use nccl_net_braid::telemetry::stats::{Counters, Gauges, PeerKey, Process, Snapshot};

    use super::*;

    /// A ring in which each rank has waited these hundredths of a second in one second, on two comms:
    /// for the network and for its peer to send, and for its own sends.
    fn ring(waits: [[u64; 3]; 6], change: impl Fn(usize, &mut Peer)) -> Vec<(u32, Cause)> {
        let address = |rank: usize| std::net::SocketAddr::from(([192, 0, 2, rank as u8 % 6], 1));
        let window = |(rank, [network, late, sending]): (usize, [u64; 3])| {
            let peer = |(other, direction, network, late): (_, &str, u64, u64)| Peer {
                key: PeerKey {
                    address: address(other).to_string(),
                    direction: direction.into(),
                    ..PeerKey::default()
                },
                counters: Counters {
                    bytes: 1,
                    network_wait_us: network * 10_000,
                    peer_wait_us: late * 10_000,
                    ..Counters::default()
                },
                gauges: Gauges { comms: 2, ..Gauges::default() },
                flows: Vec::new(),
            };
            let mut peers = [(rank + 5, "receive", network, late), (rank + 1, "send", sending, 0)].map(peer);
            peers.iter_mut().for_each(|peer| change(rank, peer));
            let snapshot =
                Snapshot { process: Process { uptime_ms: 1000, ..Process::default() }, peers: peers.into() };
            let latest = Publisher {
                pid: rank as u32,
                listeners: vec![address(rank)],
                snapshot,
                ..Publisher::default()
            };
            Window { latest, earlier: Some(Snapshot::default()) }
        };
        culprits(&Vec::from_iter(waits.into_iter().enumerate().map(window)))
            .iter()
            .map(|it| (it.pid, it.cause))
            .collect()
    }

    /// Each was measured behind the emulated switch.
    #[test]
    fn healthy_rings_wait_unevenly_and_have_no_culprit() {
        let small = [[38, 157, 2], [30, 164, 2], [11, 184, 1], [37, 157, 1], [48, 147, 2], [70, 125, 2]];
        let large =
            [[192, 7, 147], [162, 37, 137], [163, 36, 96], [165, 34, 83], [171, 28, 53], [160, 6, 191]];
        assert_eq!([small, large].map(|waits| ring(waits, |_, _| ())), [[], []]);
    }

    #[test]
    fn neither_the_sender_into_a_slow_link_nor_the_receiver_from_a_late_rank_is_blamed() {
        let slow = [[69, 102, 58], [71, 104, 18], [21, 9, 172], [177, 0, 7], [64, 110, 49], [63, 108, 55]];
        assert_eq!(ring(slow, |_, _| ()), [(3, Cause::SlowLink)]);
        let late = [[1, 190, 1], [7, 186, 1], [1, 195, 1], [0, 21, 1], [66, 116, 4], [3, 190, 1]];
        assert_eq!(ring(late, |_, _| ()), [(3, Cause::Late)]);
    }

    #[test]
    fn in_a_stall_the_rank_with_nothing_pending_is_the_cause() {
        let stall = |seconds| {
            move |rank, peer: &mut Peer| {
                (peer.gauges.pending, peer.gauges.stalled_s) = if rank == 4 { (0, 0) } else { (8, seconds) };
            }
        };
        assert_eq!([1, 2].map(|seconds| ring([[0; 3]; 6], stall(seconds))), [vec![], vec![(4, Cause::Late)]]);
    }
}
