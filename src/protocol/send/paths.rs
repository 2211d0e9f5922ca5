//! Chooses which of a comm's flows take chunks, and which are closed.

use std::time::Duration;

use super::outbox::Standing;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::flow_id::FlowId;
use crate::protocol::host::{Host, Time};
use crate::protocol::limits::MAX_FLOWS;

/// Assumed before anything is measured: 500 Mbit/s, in bytes a second.
pub(super) const INITIAL_RATE: f64 = 62.5e6;
/// Handshakes on an empty path differ by less than this.
const JITTER: Duration = Duration::from_micros(200);

fn on_rail(flows: &Flows, rail: usize) -> impl Iterator<Item = &Flow> + Clone {
    flows.iter().filter(move |flow| flow.rail == rail && flow.is_open())
}

/// The flows of a rail that work, or may yet.
pub(super) fn usable(flows: &Flows, rail: usize, now: Time) -> usize {
    on_rail(flows, rail).filter(|flow| !is_condemned(flow, now)).count()
}

/// Whether a flow should make way for a new one.
pub(super) fn is_condemned(flow: &Flow, now: Time) -> bool {
    flow.is_open() && (flow.silent || matches!(flow.outbox.standing, Standing::Benched { by } if now >= by))
}

/// When every active flow has been benched, a standby that has been quiet since may share their fault.
pub(super) fn suspect_standby(flows: &Flows) -> Option<FlowId> {
    let benched = flows.iter().filter(|flow| flow.outbox.is_benched());
    let since = benched.filter_map(|flow| Some(flow.outbox.awaited()?.0)).min()?;
    let is_quiet = |it: &Flow| it.is_open() && it.outbox.standing == Standing::Standby && it.heard <= since;
    flows.find(is_quiet).filter(|_| !flows.iter().any(|flow| flow.outbox.is_active()))
}

/// The comm's round trip is that of its best path.
pub(super) fn round_trip(flows: &Flows) -> Option<Duration> {
    flows
        .iter()
        .filter(|flow| flow.outbox.is_active())
        .filter_map(|flow| flow.outbox.estimate.round_trip)
        .min()
}

/// What the active flows carry together, in bytes a second.
pub(super) fn total_rate(flows: &Flows) -> f64 {
    let rates = flows.iter().filter(|flow| flow.outbox.is_active()).map(|flow| flow.outbox.typical_rate);
    rates.reduce(|sum, rate| sum + rate).unwrap_or(INITIAL_RATE).max(1.0)
}

/// Whether a new flow's handshake met the queue that holds up the others. Delay is how RFC 8382 tells a
/// shared bottleneck: it took over twice the shortest round trip on its rail, and at least half of theirs.
pub(super) fn judge_new_flow(flows: &mut Flows, host: &impl Host) -> Option<(FlowId, bool)> {
    let &Flow { id, rail, .. } =
        flows.iter().find(|flow| flow.is_open() && flow.outbox.met_queue.is_none())?;
    let shortest =
        flows.iter().filter(|it| it.rail == rail).filter_map(|it| host.min_round_trip(it.id)).min();
    let working = on_rail(flows, rail).filter(|it| it.outbox.is_active());
    let theirs = working.filter_map(|it| host.round_trip(it.id)).min().unwrap_or_default();
    let is_delayed = |(own, least)| own > 2 * least + JITTER && own >= theirs / 2;
    let met_queue = host.min_round_trip(id).zip(shortest).is_some_and(is_delayed);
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
    let mut rates = [0.0; MAX_FLOWS];
    let measured = rates.iter_mut().zip(peers.filter_map(|flow| flow.outbox.estimate.rate()));
    let typical = match measured.map(|(slot, rate)| *slot = rate).count() {
        0 => flows
            .iter()
            .map(|flow| flow.outbox.typical_rate)
            .filter(|&rate| rate > 0.0)
            .reduce(f64::max)
            .unwrap_or(INITIAL_RATE),
        count => *rates[..count].select_nth_unstable_by(count / 2, f64::total_cmp).1,
    };
    flows.iter_mut().filter(|flow| flow.rail == rail).for_each(|flow| flow.outbox.typical_rate = typical);
}

/// Makes `wanted` flows of a rail active, or as many as it has. An active flow keeps its place
/// unless it is benched, since TCP has found its window. One that met a queue would only lengthen it,
/// unless the interface is known to have several paths.
pub(super) fn select(flows: &mut Flows, rail: usize, wanted: usize, is_multipath: bool) {
    loop {
        let with =
            |standing| on_rail(flows, rail).filter(move |it| it.outbox.standing == standing && !it.silent);
        let active = with(Standing::Active);
        // Keeps flows that are not far slower than the rest, then those that spread over the most
        // receive queues, then the oldest.
        let demerit = |flow: &&Flow| {
            let slow = flow.outbox.estimate.rate().is_some_and(|rate| 2.0 * rate < flow.outbox.typical_rate);
            let crowding = active.clone().filter(|it| it.id != flow.id && it.queue == flow.queue).count();
            (slow, crowding, flow.born)
        };
        let change = match active.clone().count() {
            count if count > wanted => {
                active.clone().max_by_key(demerit).map(|it| (it.id, Standing::Standby))
            }
            count if count < wanted => with(Standing::Standby)
                .filter(|it| count == 0 || is_multipath || it.outbox.met_queue == Some(false))
                .min_by_key(demerit)
                .map(|it| (it.id, Standing::Active)),
            _ => None,
        };
        drop(active);
        let Some((flow, standing)) = change.and_then(|(id, to)| Some((flows.get_mut(id)?, to))) else {
            return;
        };
        flow.outbox.standing = standing;
    }
}
