//! Finds slow links, and then the host that is to blame for them.
//!
//! A host with several slow links is their cause. In a ring there is only one, with a host at each
//! end. The queue before a slow port also delays the acknowledgements of that host's other
//! neighbour, so the round trips on either side tell the ends apart.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cause, LEAST_WAIT, Verdict, median};
use crate::observe::hosts::{Cluster, Load};

/// A link is slow below this share of the median host's rate, which uneven all-to-alls stay above...
const SLOW_SHARE: f64 = 0.65;
/// ...and it is waited for over this share of the time that is spent on it. On a healthy ring the queue
/// sits before some link by chance, but that link is idle most of the time.
const BUSY_SHARE: f64 = 0.6;
/// A link that carries under this share of what its receiver's busiest does has only small messages,
/// whose rate says nothing.
const BULK_SHARE: f64 = 0.1;
/// One end has the queue if the slow link's round trip and its other ones are this many times those of the other end...
const QUEUE_FACTOR: f64 = 3.0;
/// ...and the others are at least this share of the slow link's, which passes the same queue.
const QUEUE_SHARE: f64 = 0.4;

type Ends = (usize, usize);

pub fn slow(cluster: &Cluster, verdict: &mut Verdict) {
    let bulk = bulk_links(cluster);
    let (mut received, mut sent) = (BTreeMap::<_, Load>::new(), BTreeMap::<_, Load>::new());
    for (&(from, to), &load) in &bulk {
        *sent.entry(from).or_default() += load;
        *received.entry(to).or_default() += load;
    }
    let usual = median(received.values().map(|load| load.rate()));
    let (receivers, senders) = (slow_hosts(&received), slow_hosts(&sent));
    let is_slow = |&(from, to): &Ends| {
        // Jobs that meet on a link each get only their share of it.
        let jobs = cluster.hosts[from].jobs.max(cluster.hosts[to].jobs).max(1);
        bulk[&(from, to)].rate() * (jobs as f64) < SLOW_SHARE * usual
            && (senders.contains(&from) || receivers.contains(&to))
    };
    let mut slow: Vec<Ends> = bulk.keys().copied().filter(is_slow).collect();
    // The median's own figure would mislead: what arrived before its receive was posted took no time.
    let pace = |links: &[Ends]| {
        let mbit = links.iter().map(|ends| bulk[ends].rate()).sum::<f64>() / links.len() as f64 * 8e-6;
        format!("at {mbit:.0} Mbit/s a comm, far below the median host")
    };

    if let Some(index) = common_end(&slow) {
        let own: Vec<_> = slow.extract_if(.., |&mut (from, to)| from == index || to == index).collect();
        let verb = match (own.iter().any(|ends| ends.0 == index), own.iter().any(|ends| ends.1 == index)) {
            (true, true) => "sends and receives",
            (true, false) => "sends",
            (false, _) => "receives",
        };
        let (host, rate) = (&cluster.hosts[index], pace(&own));
        let reason = format!("a slow link: {} {verb} {rate}", host.title());
        verdict.blame(Cause::SlowLink, host, reason);
        // The other links share queues with these, so their round trips prove nothing.
        return;
    }
    for (from, to) in slow {
        let (sender, receiver) = (&cluster.hosts[from], &cluster.hosts[to]);
        let (source, target) = (sender.title(), receiver.title());
        let rate = pace(&[(from, to)]);
        match end_with_queue(cluster, &bulk, (from, to)) {
            Some(end) if end == from => {
                let reason =
                    format!("a slow link: {source} sends to {target} {rate}, and the queue is at the sender");
                verdict.blame(Cause::SlowLink, sender, reason);
            }
            Some(_) => {
                let reason = format!(
                    "a slow link: {target} receives from {source} {rate}, and the queue is at the receiver"
                );
                verdict.blame(Cause::SlowLink, receiver, reason);
            }
            None => {
                let reason =
                    format!("which end is slow: {source} sends to {target} {rate}; braid survey can");
                verdict.doubt(Cause::SlowLink, &[sender, receiver], reason);
            }
        }
    }
}

fn bulk_links(cluster: &Cluster) -> BTreeMap<Ends, Load> {
    let mut busiest = vec![0.0; cluster.hosts.len()];
    for (&(_, to), link) in &cluster.links {
        busiest[to] = link.load.bytes.max(busiest[to]);
    }
    let is_bulk = |&((_, to), load): &(Ends, Load)| {
        !cluster.hosts[to].lacks_rates && load.bytes > BULK_SHARE * busiest[to]
    };
    cluster.links.iter().map(|(&ends, link)| (ends, link.load)).filter(is_bulk).collect()
}

fn slow_hosts(loads: &BTreeMap<usize, Load>) -> BTreeSet<usize> {
    let rate = median(loads.values().map(|it| it.rate()));
    // Here too the better sets the standard: a slow host may slow the link after it as well.
    let network = -median(loads.values().map(|it| -it.network));
    // Small messages have a low rate too, but take no time.
    let is_busy = |load: &Load| load.network > (network + LEAST_WAIT).max(BUSY_SHARE * load.wait());
    loads
        .iter()
        .filter(|(_, load)| load.rate() < SLOW_SHARE * rate && is_busy(load))
        .map(|(&host, _)| host)
        .collect()
}

/// The host that has more slow links than any other.
fn common_end(slow: &[Ends]) -> Option<usize> {
    let mut counts = BTreeMap::<_, usize>::new();
    slow.iter().flat_map(|&(from, to)| [from, to]).for_each(|host| *counts.entry(host).or_default() += 1);
    let most = *counts.values().max()?;
    counts.retain(|_, count| *count == most);
    counts.keys().next().copied().filter(|_| counts.len() == 1)
}

fn end_with_queue(cluster: &Cluster, bulk: &BTreeMap<Ends, Load>, (from, to): Ends) -> Option<usize> {
    let round_trip = |ends: &Ends| Some(cluster.links[ends].round_trip_us? as f64);
    let shortest = |is_meant: &dyn Fn(&Ends) -> bool| {
        bulk.keys().filter(|ends| is_meant(ends)).filter_map(round_trip).min_by(f64::total_cmp)
    };
    // The sender's acknowledgements leave by its slow port, and the receiver's arrive by its own.
    let before = shortest(&|ends| ends.1 == from)?;
    let after = shortest(&|ends| ends.0 == to)?;
    let own = round_trip(&(from, to))?;
    let has_queue =
        |delay: f64| delay.min(own) > QUEUE_FACTOR * before.min(after) && delay > QUEUE_SHARE * own;
    [(from, before), (to, after)].into_iter().find(|&(_, delay)| has_queue(delay)).map(|(host, _)| host)
}
