//! Chooses which of a comm's flows take chunks.

use std::time::Duration;

use super::loss::probe_timeout;
use super::outbox::Standing;
use super::path_mtu::size_of;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::flow_id::FlowId;
use crate::protocol::host::{Host, Time};
use crate::protocol::limits::MAX_FLOWS;

/// Assumed before anything is measured: 500 Mbit/s, in bytes a second.
const INITIAL_RATE: f64 = 62.5e6;
/// Handshakes on an empty path differ by less than this.
const JITTER: Duration = Duration::from_micros(200);

fn on_rail(flows: &Flows, rail: usize) -> impl Iterator<Item = &Flow> + Clone {
    flows.iter().filter(move |flow| flow.rail == rail && flow.is_open())
}

/// The flows of a rail that work at the present packet size, or may yet.
pub(super) fn usable(flows: &Flows, rail: usize, packet_limit: Option<u16>, now: Time) -> usize {
    on_rail(flows, rail)
        .filter(|flow| flow.packet_limit == packet_limit && !needs_replacing(flow, now))
        .count()
}

/// Whether a flow should make way for a new one.
pub(super) fn needs_replacing(flow: &Flow, now: Time) -> bool {
    flow.is_open() && (flow.silent || matches!(flow.outbox.standing, Standing::Benched { by } if now >= by))
}

/// Whether a rail's flows have been benched to the last, while another rail works.
pub(super) fn is_outdone(flows: &Flows, rail: usize) -> bool {
    let mut active = flows.iter().filter(|flow| flow.outbox.is_active()).peekable();
    active.peek().is_some()
        && active.all(|flow| flow.rail != rail)
        && on_rail(flows, rail).any(|flow| flow.outbox.is_benched())
}

/// The comm's round trip is that of its best path.
pub(super) fn round_trip(flows: &Flows) -> Option<Duration> {
    flows
        .iter()
        .filter(|flow| flow.outbox.is_active())
        .filter_map(|flow| flow.outbox.estimate.round_trip)
        .min()
}

/// Whether a flow with this round trip is far behind one that works on its rail, with the same size of packet.
pub(super) fn has_quicker_sibling(flows: &Flows, id: FlowId, round_trip: Duration, now: Time) -> bool {
    let Some(&Flow { rail, packet_limit, .. }) = flows.get(id) else { return false };
    on_rail(flows, rail)
        .filter(|it| it.outbox.is_active() && it.is_answering(now) && it.packet_limit == packet_limit)
        .filter_map(|it| it.outbox.estimate.round_trip)
        .any(|theirs| round_trip > probe_timeout(theirs))
}

/// Whether a new flow's handshake met the queue that holds up the others. Delay is how RFC 8382 tells a
/// shared bottleneck: it took over twice the shortest round trip on its rail, and at least half of theirs.
pub(super) fn judge_new_flow(
    flows: &mut Flows,
    host: &Host,
    least_known: Option<Duration>,
) -> Option<(FlowId, bool)> {
    let is_new =
        |flow: &&Flow| flow.is_open() && flow.outbox.met_queue.is_none() && host.tcp(flow.id).is_some();
    let &Flow { id, rail, .. } = flows.iter().find(is_new)?;
    let shortest = flows
        .iter()
        .filter(|it| it.rail == rail)
        .filter_map(|it| host.tcp(it.id)?.min_round_trip)
        .chain(least_known)
        .min();
    let working = on_rail(flows, rail).filter(|it| it.outbox.is_active());
    let theirs = working.filter_map(|it| Some(host.tcp(it.id)?.round_trip)).min().unwrap_or_default();
    let is_delayed = |(own, least)| own > 2 * least + JITTER && own >= theirs / 2;
    let met_queue = host.tcp(id)?.min_round_trip.zip(shortest).is_some_and(is_delayed);
    flows.get_mut(id)?.outbox.met_queue = Some(met_queue);
    Some((id, met_queue))
}

/// A flow that was slow once gets no chunks, and so no chance to show that it has recovered.
pub(super) fn forget_stale_rates(flows: &mut Flows, after: Duration) {
    let latest = flows.iter().map(|flow| flow.outbox.used_at).max().unwrap_or_default();
    for flow in flows.iter_mut().filter(|flow| flow.outbox.used_at + after < latest) {
        flow.outbox.estimate.forget_rate();
    }
}

/// Tells each flow the median rate on its rail. Rails may differ, and are not compared, but one that
/// has no rate is taken to match the fastest, so that it gets chunks to measure.
pub(super) fn share_typical_rate(flows: &mut Flows, rail: usize) {
    let peers = on_rail(flows, rail).filter(|flow| flow.outbox.is_active());
    let (mut rates, mut count) = ([0.0; MAX_FLOWS], 0);
    for rate in peers.filter_map(|flow| flow.outbox.estimate.rate()).take(MAX_FLOWS) {
        rates[count] = rate;
        count += 1;
    }
    let typical = if count > 0 {
        *rates[..count].select_nth_unstable_by(count / 2, f64::total_cmp).1
    } else {
        let known = flows.iter().map(|flow| flow.outbox.typical_rate).filter(|&rate| rate > 0.0);
        known.reduce(f64::max).unwrap_or(INITIAL_RATE)
    };
    flows.iter_mut().filter(|flow| flow.rail == rail).for_each(|flow| flow.outbox.typical_rate = typical);
}

/// Makes `wanted` flows of a rail active, or as many as it has. An active flow keeps its place, since
/// TCP has found its window, unless it is silent, or its packets are not of the size that a standby's are. The
/// `reserved` flow is taken only if there is no other.
pub(super) fn select(
    flows: &mut Flows,
    rail: usize,
    wanted: usize,
    packet_limit: Option<u16>,
    reserved: Option<FlowId>,
) {
    let can_work = |flow: &Flow| {
        !flow.silent && !flow.outbox.is_on_probation() && size_of(flow.packet_limit) <= size_of(packet_limit)
    };
    let has_best_size = on_rail(flows, rail).any(|it| can_work(it) && it.packet_limit == packet_limit);
    let is_fit = |flow: &Flow| can_work(flow) && (flow.packet_limit == packet_limit || !has_best_size);
    for flow in flows.iter_mut().filter(|it| it.rail == rail && it.outbox.is_active() && !is_fit(it)) {
        flow.outbox.standing = Standing::Standby;
    }
    loop {
        let with =
            |standing| on_rail(flows, rail).filter(move |it| it.outbox.standing == standing && is_fit(it));
        let active = with(Standing::Active);
        // Keeps flows that are not far slower than the rest, then those that spread over the most
        // receive queues, then the oldest.
        let rank = |flow: &&Flow| {
            let slow = flow.outbox.estimate.rate().is_some_and(|rate| 2.0 * rate < flow.outbox.typical_rate);
            let crowding = active.clone().filter(|it| it.id != flow.id && it.queue == flow.queue).count();
            (slow, crowding, flow.born)
        };
        let change = match active.clone().count() {
            count if count > wanted => active.clone().max_by_key(rank).map(|it| (it.id, Standing::Standby)),
            count if count < wanted => {
                let is_reserved = |it: &&Flow| Some(it.id) == reserved;
                let next = with(Standing::Standby).filter(|it| count == 0 || !is_reserved(it));
                next.min_by_key(|it| (is_reserved(it), rank(it))).map(|it| (it.id, Standing::Active))
            }
            _ => None,
        };
        drop(active);
        let Some((flow, standing)) = change.and_then(|(id, to)| Some((flows.get_mut(id)?, to))) else {
            return;
        };
        flow.outbox.standing = standing;
    }
}
