//! Finds in a run's records what went wrong first, and where.
//!
//! When one rank dies the launcher ends the others, so nearly every record stops short. The order
//! comes from the losses that the others noted, and from the times at which records fell due.

use std::collections::{BTreeSet, HashMap};

use nccl_net_braid::telemetry::record::{Event, Level, OUTLIVED_AFTER_MS, loss_of_process};

use super::records::{SLACK_MS, Saved, last_write_ms};

/// The clocks of a cluster agree to about this, and a launcher that cancels a job needs about as long
/// to reach every host. Nearer times put nothing in order.
const EVEN_MS: u64 = 10;

/// The end of a process, whose time is known.
#[derive(Clone)]
pub struct Departure<'a> {
    pub who: &'a Saved,
    pub at_ms: u64,
    /// The processes that saw it go, and so outlived it.
    pub witnesses: Vec<&'a Saved>,
    /// The longest that one of those is known to have run on, by its own clock.
    outlived_by_ms: u64,
}

impl Departure<'_> {
    /// Whether the job went on without it. When a whole job is killed, a process or two may still note a loss, so
    /// most must have of those that could: for the process, or for its host, whose ranks a launcher ends at once.
    fn was_outlived(&self, run: &[Saved], all: &[Departure]) -> bool {
        let is_local = |it: &&Saved| it.publisher.host_key() == self.who.publisher.host_key();
        let host = Vec::from_iter(run.iter().filter(is_local));
        let host_witnesses =
            all.iter().filter(|it| is_local(&it.who)).flat_map(|it| it.witnesses.iter().copied());
        let remote = BTreeSet::from_iter(host_witnesses.filter(|it| !is_local(it)).map(std::ptr::from_ref));
        self.who.status.ended
            || self.outlived_by_ms >= OUTLIVED_AFTER_MS
            || 2 * self.witnesses.len() > count_peers(&[self.who]) + host.len() - 1
            || (remote.len() > 1 && 2 * remote.len() > count_peers(&host))
    }
}

fn count_peers(processes: &[&Saved]) -> usize {
    let peers = processes.iter().flat_map(|it| &it.publisher.snapshot.peers);
    BTreeSet::from_iter(peers.filter(|peer| peer.gauges.comms > 0).map(|peer| &peer.key.address)).len()
}

pub enum First<'a> {
    /// These ended first, too near together to be put in order.
    Departed(Vec<Departure<'a>>),
    /// These stopped writing well before the others, too near together to be put in order.
    Silent(Vec<&'a Saved>),
    Complaint(&'a Saved, &'a Event),
    Nothing,
}

/// Whether the job stood still, and did not go on afterwards. Advice and outages that passed are no cause.
fn is_fatal(saved: &Saved, event: &Event) -> bool {
    let is_waiting = event.level == Level::Stall || event.text.contains(" is still trying: ");
    event.text.contains(" failed: ")
        || is_waiting && event.at_ms.saturating_add(SLACK_MS) >= saved.status.moved_ms
}

fn complaint(saved: &Saved) -> Option<&Event> {
    let troubles = saved.events.iter().filter(|event| matches!(event.level, Level::Stall | Level::Warning));
    troubles.filter(|event| is_fatal(saved, event)).min_by_key(|event| event.at_ms)
}

/// Finds the process that an event of `observer` is about.
fn directory(run: &[Saved]) -> impl Fn(&Saved, &Event) -> Option<usize> {
    let (mut listeners, mut neighbours) = (HashMap::new(), HashMap::new());
    for (index, Saved { publisher, .. }) in run.iter().enumerate() {
        listeners.extend(publisher.listeners.iter().map(|address| (address.to_string(), index)));
        neighbours.insert((publisher.host_key(), loss_of_process(publisher.pid)), index);
    }
    move |observer, event| {
        let peer = event.text.split(['(', ')']).find_map(|part| listeners.get(part));
        peer.or_else(|| neighbours.get(&(observer.publisher.host_key(), event.text.clone()))).copied()
    }
}

/// Those of the processes that failed or vanished, the earliest first.
pub fn departures(run: &[Saved]) -> Vec<Departure<'_>> {
    let (subject, mut losses) = (directory(run), HashMap::new());
    for (observer, saved) in run.iter().enumerate() {
        for event in saved.events.iter().filter(|event| event.level == Level::Loss) {
            if let Some(lost) = subject(saved, event) {
                losses.entry((lost, observer)).or_insert_with(Vec::new).push(event.at_ms);
            }
        }
    }
    let mut all: Vec<_> = run
        .iter()
        .map(|who| Departure { who, at_ms: u64::MAX, witnesses: Vec::new(), outlived_by_ms: 0 })
        .collect();
    for (&(lost, observer), times) in &losses {
        // Where the network reset their flows, each of two processes has lost the other, and both go on.
        let is_mutual = |at_ms: u64| {
            losses.get(&(observer, lost)).into_iter().flatten().any(|other| other.abs_diff(at_ms) <= SLACK_MS)
        };
        let is_last = |at_ms: u64| run[lost].status.written_ms <= at_ms.saturating_add(SLACK_MS);
        if let Some(&at_ms) = times.iter().filter(|&&at_ms| is_last(at_ms) && !is_mutual(at_ms)).min() {
            all[lost].at_ms = all[lost].at_ms.min(at_ms);
            all[lost].witnesses.push(&run[observer]);
            all[lost].outlived_by_ms =
                all[lost].outlived_by_ms.max(run[observer].status.written_ms.saturating_sub(at_ms));
        }
    }
    for it in all.iter_mut().filter(|it| it.who.status.ended) {
        it.at_ms = if it.who.status.exit_status == 0 { u64::MAX } else { it.who.status.written_ms };
    }
    all.retain(|it| it.at_ms < u64::MAX);
    all.sort_by_key(|it| it.at_ms);
    all
}

pub fn first(run: &[Saved]) -> First<'_> {
    let fatal = run.iter().filter_map(|it| Some((it, complaint(it)?))).min_by_key(|(_, event)| event.at_ms);
    let fatal_ms = fatal.map_or(u64::MAX, |(_, event)| event.at_ms);
    let all = departures(run);
    let departed_ms = all.first().map_or(u64::MAX, |it| it.at_ms);

    let horizon_ms = last_write_ms(run).min(fatal_ms).min(departed_ms);
    let mut silent: Vec<_> = run.iter().filter(|it| it.is_overdue(horizon_ms)).collect();
    if let Some(due_ms) = silent.iter().map(|it| it.alive_until_ms()).min() {
        silent.retain(|it| it.status.written_ms <= due_ms.saturating_add(EVEN_MS));
        return First::Silent(silent);
    }

    let mut departed = all.clone();
    departed.retain(|it| it.at_ms <= departed_ms.saturating_add(EVEN_MS));
    departed.retain(|it| complaint(it.who).is_none_or(|own| own.at_ms > it.at_ms));
    let outlived: BTreeSet<_> =
        departed.iter().flat_map(|it| &it.witnesses).map(|it| std::ptr::from_ref(*it)).collect();
    departed.retain(|it| !outlived.contains(&std::ptr::from_ref(it.who)));
    if !departed.is_empty() && departed_ms <= fatal_ms.saturating_add(EVEN_MS) {
        return if departed.iter().any(|it| it.was_outlived(run, &all)) {
            First::Departed(departed)
        } else {
            First::Nothing
        };
    }

    let Some((saved, event)) = fatal else { return First::Nothing };
    // A peer that the first failure names, and that wrote nothing after it, went before it.
    let went_before = |it: &&Saved| {
        let slack = if it.status.ended { SLACK_MS } else { 0 };
        event.text.contains(" failed: ")
            && it.status.written_ms <= event.at_ms.saturating_add(slack)
            && complaint(it).is_none()
    };
    match directory(run)(saved, event).map(|index| &run[index]).filter(went_before) {
        Some(who) if who.status.ended => First::Departed(vec![Departure {
            who,
            at_ms: who.status.written_ms,
            witnesses: Vec::new(),
            outlived_by_ms: 0,
        }]),
        Some(who) => First::Silent(vec![who]),
        None => First::Complaint(saved, event),
    }
}

#[cfg(test)]
mod tests {
    use nccl_net_braid::telemetry::record::Status;
    use nccl_net_braid::telemetry::stats::{Gauges, Origin, Peer, PeerKey, Snapshot};

    use super::*;
    use crate::observe::publisher::Publisher;

    fn address(rank: usize) -> String {
        format!("192.0.2.{}:1", rank % 4)
    }

    /// A ring of four hosts, whose processes last wrote at 10 s and are due at 11.
    fn ring() -> Vec<Saved> {
        let peer = |rank| Peer {
            key: PeerKey { address: address(rank), ..PeerKey::default() },
            gauges: Gauges { comms: 2, ..Gauges::default() },
            ..Peer::default()
        };
        let saved = |rank: usize| {
            let origin = Origin { host: rank.to_string(), listeners: address(rank), ..Origin::default() };
            let snapshot =
                Snapshot { origin, peers: vec![peer(rank + 1), peer(rank + 3)], ..Snapshot::default() };
            let status = Status { written_ms: 10_000, due_ms: 11_000, ..Status::default() };
            Saved { publisher: Publisher::of(snapshot, None), status, events: Vec::new() }
        };
        (0..4).map(saved).collect()
    }

    fn write(saved: &mut Saved, at_ms: u64) {
        (saved.status.written_ms, saved.status.due_ms) = (at_ms, at_ms + 1000);
    }

    /// Each loss has its observer, the rank that was lost, its time, and that of the observer's last write.
    fn after(losses: &[(usize, usize, u64, u64)]) -> Vec<Saved> {
        let mut run = ring();
        for &(observer, lost, at_ms, written_ms) in losses {
            let text = format!("sending to {lost} ({}) on eth0", address(lost));
            run[observer].events.push(Event { at_ms, level: Level::Loss, text });
            write(&mut run[observer], written_ms);
        }
        run
    }

    fn hosts(run: &[Saved]) -> String {
        match first(run) {
            First::Departed(all) => all.iter().map(|it| it.who.publisher.host()).collect(),
            First::Silent(all) => all.iter().map(|it| format!("silent {}", it.publisher.host())).collect(),
            First::Complaint(it, _) => format!("{} complains", it.publisher.host()),
            First::Nothing => String::new(),
        }
    }

    #[test]
    fn a_process_went_first_if_its_peers_saw_it_go_and_ran_on() {
        assert_eq!(
            hosts(&after(&[(1, 2, 10_500, 10_500), (3, 2, 10_501, 10_501), (0, 1, 10_502, 10_502)])),
            "2"
        );
        assert_eq!(hosts(&after(&[(1, 2, 10_500, 10_500 + OUTLIVED_AFTER_MS)])), "2");
        assert_eq!(hosts(&after(&[(1, 2, 10_500, 10_500 + OUTLIVED_AFTER_MS - 1)])), "");
    }

    #[test]
    fn a_host_went_first_if_its_peers_saw_it_go_though_its_own_ranks_noted_nothing() {
        let with_more_ranks = |mut run: Vec<Saved>| {
            let mut neighbour = run[2].clone();
            neighbour.publisher.listeners.clear();
            neighbour.publisher.snapshot.peers.clear();
            run.extend([neighbour.clone(), neighbour]);
            hosts(&run)
        };
        assert_eq!(with_more_ranks(after(&[(1, 2, 10_500, 10_500), (3, 2, 10_501, 10_501)])), "2");
        let mut one_witness = after(&[(1, 2, 10_500, 10_500)]);
        one_witness[2].publisher.snapshot.peers.truncate(1);
        assert_eq!(with_more_ranks(one_witness), "");
    }

    #[test]
    fn losses_that_are_near_together_are_not_put_in_order() {
        let second_at = |at_ms| hosts(&after(&[(1, 2, 10_500, 10_600), (3, 0, at_ms, 10_600)]));
        assert_eq!([10_500 + EVEN_MS, 10_501 + EVEN_MS].map(second_at), ["20", "2"]);
    }

    #[test]
    fn a_reset_between_two_processes_is_the_end_of_neither() {
        assert_eq!(hosts(&after(&[(1, 2, 10_500, 10_600), (2, 1, 10_530, 10_600)])), "");
    }

    #[test]
    fn with_no_loss_only_a_record_that_is_long_overdue_names_a_process() {
        let others_write_at = |at_ms| {
            let mut run = ring();
            [0, 1, 3].into_iter().for_each(|rank| write(&mut run[rank], at_ms));
            hosts(&run)
        };
        assert_eq!([11_000 + SLACK_MS, 11_001 + SLACK_MS].map(others_write_at), ["", "silent 2"]);
    }

    #[test]
    fn a_failure_comes_before_the_exit_that_it_causes() {
        let mut run = ring();
        run[1].status = Status { written_ms: 10_500, ended: true, exit_status: 1, ..Status::default() };
        assert_eq!(hosts(&run), "1");
        let text = format!("sending to 2 ({}) on eth0 failed: the peer has been unreachable", address(2));
        run[1].events.push(Event { at_ms: 10_499, level: Level::Warning, text });
        write(&mut run[2], 10_700);
        assert_eq!(hosts(&run), "1 complains");
    }
}
