//! Finds the host that the others wait for.
//!
//! A late rank starves the ring after it and backs it up before it. Every other host has a receive
//! pending or a send, and only the late rank's host has neither.

use super::{Cause, LEAST_WAIT, Verdict, median};
use crate::observe::hosts::{Cluster, Host};

/// Longer than any pause between the collectives of one step.
const STALLED_AFTER_S: u64 = 2;
/// A host is late if its receives wait less than the median host's do, by this share. Hosts that
/// compete for processors differ by a third by chance.
const LATE_SHARE: f64 = 0.4;
/// A host before a slow link sends for nearly all the time that the median host spends in collectives.
const BACKED_UP_SHARE: f64 = 0.8;
/// Fewer messages are a collective or two, in which some host is last by chance.
const FEWEST_MESSAGES: f64 = 100.0;

/// One comm may wait long for good reasons, so this is for a job in which half of the hosts stand still.
pub fn stall(cluster: &Cluster, verdict: &mut Verdict) {
    let stalled = cluster.observed().filter(|host| host.stalled_s() >= STALLED_AFTER_S).count();
    if cluster.observed().count() < 2 || 2 * stalled < cluster.observed().count() {
        return;
    }
    let mut awaited_s = vec![0; cluster.hosts.len()];
    for (&(from, to), link) in &cluster.links {
        awaited_s[from] = link.receiver_stalled_s.max(awaited_s[from]);
        awaited_s[to] = link.sender_stalled_s.max(awaited_s[to]);
    }
    for (host, seconds) in cluster.hosts.iter().zip(awaited_s) {
        let is_idle = !host.members.is_empty() && host.peers().all(|peer| peer.gauges.pending == 0);
        if is_idle && seconds >= STALLED_AFTER_S {
            let reason = format!(
                "{} is late to post: it has nothing pending, and a peer has waited {seconds} s for it",
                host.title()
            );
            verdict.blame(Cause::Late, host, reason);
        }
    }
    if verdict.is_empty() {
        let reason = format!(
            "why {stalled} host(s) have stalled: each one that is waited for waits too, or is not in view"
        );
        verdict.doubt(Cause::Late, &[], reason);
    }
}

/// NCCL posts its receives when a collective starts, so their wait is the time spent in collectives.
pub fn lateness(cluster: &Cluster, verdict: &mut Verdict) {
    let mut awaited = vec![0.0; cluster.hosts.len()];
    cluster.links.iter().for_each(|(&(from, _), link)| awaited[from] += link.load.late);
    let is_measured = |(host, _): &(&Host, f64)| !host.lacks_rates && host.inbound.bytes > 0.0;
    let hosts: Vec<_> = cluster.hosts.iter().zip(awaited).filter(is_measured).collect();
    let usual = |measure: fn(&Host) -> f64| median(hosts.iter().map(|(host, _)| measure(host)));
    let share = |host: &Host| host.inbound.wait() / host.inbound.comms;
    let (usual_wait, usual_share) = (usual(|host| host.inbound.wait()), usual(share));
    let (usual_total, usual_late) = (usual(|host| host.load().wait()), usual(|host| host.inbound.late));
    let margin = LEAST_WAIT.max(LATE_SHARE * usual_wait);
    let is_late = |&&(host, awaited): &&(&Host, f64)| {
        let spared = usual_wait - host.inbound.wait();
        spared > margin
            && host.inbound.messages >= FEWEST_MESSAGES
            // A host whose bytes only arrive faster waits less for the network, and as long for its peers.
            && usual_late - host.inbound.late > LEAST_WAIT
            // A tree's leaf waits less in all, since it has fewer comms.
            && share(host) < (1.0 - LATE_SHARE) * usual_share
            // A host that is backed up posts few receives too, but waits that much longer for its sends...
            && usual_total - host.load().wait() > spared / 2.0
            && host.outbound.network <= BACKED_UP_SHARE * usual_share * host.outbound.comms
            // ...and the next host does not wait for it.
            && awaited > margin / 2.0
    };
    let late: Vec<_> = hosts.iter().filter(is_late).map(|&(host, _)| host).collect();
    if let [host] = late[..] {
        let percent = 100.0 * host.inbound.wait() / usual_wait;
        let reason =
            format!("{} is late to post: it waits {percent:.0}% as long as the median host", host.title());
        verdict.blame(Cause::Late, host, reason);
    } else if !late.is_empty() {
        let titles = Vec::from_iter(late.iter().map(|it| it.title())).join(" and ");
        verdict.doubt(
            Cause::Late,
            &late,
            format!("which host is late: {titles} wait far less than the median host"),
        );
    }
}
