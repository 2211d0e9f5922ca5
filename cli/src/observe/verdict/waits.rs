//! Finds the host that the others wait for.
//!
//! A late rank starves the ring after it and backs it up before it. Every other host has a receive
//! pending or a send, and only the late rank's host has neither.

use super::{Cause, LEAST_WAIT, Verdict, median};
use crate::observe::hosts::{Cluster, Host};

/// Longer than any pause between the collectives of one step.
const STALLED_AFTER_S: u64 = 2;
/// A host is late if it waits less than the median does, by this share of the median's whole wait.
const LATE_SHARE: f64 = 0.25;
/// Another host is as likely the cause if it waits longer by under this share of that margin.
const EVEN_SHARE: f64 = 0.5;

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

pub fn lateness(cluster: &Cluster, verdict: &mut Verdict) {
    let hosts: Vec<_> =
        cluster.observed().filter(|host| !host.lacks_rates && host.inbound.bytes > 0.0).collect();
    let usual = |measure: fn(&Host) -> f64| median(hosts.iter().map(|host| measure(host)));
    let wait = |host: &Host| host.load().wait();
    let share = |host: &Host| host.load().wait() / host.load().comms;
    let (usual_wait, usual_share, usual_late) = (usual(wait), usual(share), usual(|host| host.inbound.late));
    let margin = LEAST_WAIT.max(LATE_SHARE * usual_wait);
    let is_late = |host: &Host| {
        wait(host) + margin < usual_wait
            // A tree's leaf waits less in all, since it has fewer comms.
            && share(host) < (1.0 - LATE_SHARE) * usual_share
            // What a late host is sent has long been waiting for it.
            && host.inbound.late + margin < usual_late
            // The receiver of a slow link waits for no peer either, but for the network.
            && host.inbound.network < usual(|host| host.inbound.network) + margin
    };
    let Some(least) =
        hosts.iter().copied().min_by(|a, b| wait(a).total_cmp(&wait(b))).filter(|it| is_late(it))
    else {
        return;
    };
    let even: Vec<_> =
        hosts.iter().copied().filter(|it| wait(it) < wait(least) + EVEN_SHARE * margin).collect();
    let percent = 100.0 * wait(least) / usual_wait;
    if let [host] = even[..] {
        let reason =
            format!("{} is late to post: it waits {percent:.0}% as long as the median host", host.title());
        verdict.blame(Cause::Late, host, reason);
    } else {
        let titles = Vec::from_iter(even.iter().map(|it| it.title())).join(" and ");
        let reason =
            format!("which host is late: {titles} wait about {percent:.0}% as long as the median host");
        verdict.doubt(Cause::Late, &even, reason);
    }
}
