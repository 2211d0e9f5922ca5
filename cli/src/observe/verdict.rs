//! Names what holds a job up.
//!
//! In a collective everyone waits for a neighbour, so a long wait points at nobody. The cause is the
//! process that has stopped, the one whose bytes move slowly, or the one that waits least.

use serde::Serialize;

use super::history::Window;
use super::processes::Publisher;

/// Longer than any pause between the collectives of one step.
const STALLED_AFTER_S: u64 = 2;
/// A link is slow below this share of the median's rate. One at half speed is well below it, and
/// uneven all-to-alls stay above it.
const SLOW_SHARE: f64 = 0.65;
/// A rank is late if it waits for its peers less than this share of what the median does...
const LATE_SHARE: f64 = 0.35;
/// ...and the difference is this many seconds a second, summed over its comms. Less is noise.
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

/// One direction of one process: sums over its comms, for each second.
#[derive(Clone, Copy, Default)]
struct Load {
    bytes: f64,
    network: f64,
    late: f64,
}

impl Load {
    fn of(window: &Window, direction: &str) -> Option<Self> {
        let mut load = Self::default();
        for row in window.rows().filter(|row| row.peer.key.direction == direction) {
            let (pace, comms) = (row.pace?, row.peer.gauges.comms as f64);
            load.bytes += pace.bytes_per_second;
            load.network += pace.network * comms;
            load.late += pace.late * comms;
        }
        (load.bytes > 0.0).then_some(load)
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

fn loads<'a>(windows: &'a [Window], direction: &str) -> Vec<(&'a Publisher, Load)> {
    windows.iter().filter_map(|window| Some((&window.latest, Load::of(window, direction)?))).collect()
}

/// Each cause brings the signs of those after it, so only the first that is found counts.
pub fn culprits(windows: &[Window]) -> Vec<Culprit> {
    let causes = [frozen, absent, slow_links, late].into_iter().map(|find| find(windows));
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
    let peers = || windows.iter().flat_map(|window| &window.latest.snapshot.peers);
    let is_idle = |it: &&Publisher| it.snapshot.peers.iter().all(|peer| peer.gauges.pending == 0);
    let find = |it: &Publisher| {
        let waiting =
            peers().filter(|peer| peer.key.address.parse().is_ok_and(|to| it.listeners.contains(&to)));
        let seconds = waiting.map(|peer| peer.gauges.stalled_s).max().filter(|&it| it >= STALLED_AFTER_S)?;
        let reason = format!(
            "{} is late to post: it has nothing pending, and a peer has waited {seconds} s for it",
            it.name()
        );
        Some(culprit(Cause::Late, it, reason))
    };
    windows.iter().map(|window| &window.latest).filter(is_idle).filter_map(find).collect()
}

/// The processes that are slow in a direction, each with its share of the median's rate.
fn slow<'a>(windows: &'a [Window], direction: &str) -> Vec<(&'a Publisher, f64)> {
    let loads = loads(windows, direction);
    let (rate, network) =
        (median(loads.iter().map(|it| it.1.rate())), median(loads.iter().map(|it| it.1.network)));
    // Small messages have a low rate too, but take no time.
    let is_slow = |load: Load| load.rate() < SLOW_SHARE * rate && load.network > network + LEAST_WAIT;
    loads.into_iter().filter(|it| is_slow(it.1)).map(|(it, load)| (it, 100.0 * load.rate() / rate)).collect()
}

fn slow_links(windows: &[Window]) -> Vec<Culprit> {
    let (mut senders, mut found) = (slow(windows, "send"), Vec::new());
    for (receiver, percent) in slow(windows, "receive") {
        let feeds = |(sender, _): &mut (&Publisher, f64)| {
            let mut sources = receiver.snapshot.peers.iter().filter(|peer| peer.key.direction == "receive");
            sources.any(|peer| peer.key.address.parse().is_ok_and(|from| sender.listeners.contains(&from)))
        };
        // One link alone cannot show which of its ends is at fault.
        let from = match senders.extract_if(.., feeds).collect::<Vec<_>>()[..] {
            [(sender, _)] => format!(" from {}", sender.name()),
            _ => String::new(),
        };
        let reason =
            format!("a slow link: {} receives{from} at {percent:.0}% of the median's rate", receiver.name());
        found.push(culprit(Cause::SlowLink, receiver, reason));
    }
    found.extend(senders.into_iter().map(|(sender, percent)| {
        let reason = format!("a slow link: {} sends at {percent:.0}% of the median's rate", sender.name());
        culprit(Cause::SlowLink, sender, reason)
    }));
    found
}

fn late(windows: &[Window]) -> Vec<Culprit> {
    let loads = loads(windows, "receive");
    let usual = median(loads.iter().map(|it| it.1.late));
    let least = loads.into_iter().min_by(|a, b| a.1.late.total_cmp(&b.1.late));
    let least = least.filter(|(_, load)| load.late < LATE_SHARE * usual && load.late + LEAST_WAIT < usual);
    Vec::from_iter(least.map(|(it, load)| {
        let percent = 100.0 * load.late / usual;
        let reason = format!(
            "{} is late to post: it waits for its peers {percent:.0}% as long as the median does",
            it.name()
        );
        culprit(Cause::Late, it, reason)
    }))
}
