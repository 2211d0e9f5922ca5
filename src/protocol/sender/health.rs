//! Finds flows that are late, slow or silent, moves their chunks, and gives them up.
//!
//! Lateness alone proves nothing, since the receiver may be the one who is late. A flow is at
//! fault only when the receiver has promptly answered something newer on another flow, or when
//! its kernel has stopped answering on this one.

use std::time::Duration;

use super::messages::Messages;
use super::outbox::{Delivery, Standing};
use super::scheduler::{MIN_CHUNK, chunk_size, is_active};
use crate::protocol::card::MAX_RAILS;
use crate::protocol::flow::{Flow, FlowSet, Flows, Stage};
use crate::protocol::frame::Frame;
use crate::protocol::{FlowId, Host, MAX_FLOWS, Region, Time};

/// A chunk is late after this many times its expected duration, plus the usual wait for an answer,
/// which grows when flows take turns on a full link.
const LATE_FACTOR: f32 = 1.5;
/// Added to that for the jitter of two polling threads.
const LATE_SLACK: Duration = Duration::from_micros(500);
/// Longer than TCP's delayed acknowledgement (40 ms), so a healthy flow is never this silent.
const SILENT_AFTER: Duration = Duration::from_millis(50);
/// The kernel reports times in ticks of up to this length.
const KERNEL_TICK: Duration = Duration::from_millis(10);
/// A flow gets this long to recover from a lost packet; a new one is quicker than TCP's timeout.
const BENCH_LIMIT: Duration = Duration::from_millis(50);
/// A flow that is benched again this soon is given up: it only passed its probe on a burst.
const RELAPSE_WITHIN: Duration = Duration::from_millis(250);
/// A rested flow may carry one probe on a shaper's burst, so it must carry this many in a row.
const PASSES_TO_RETURN: u32 = 2;
/// A replacement may take a path as bad as the last, and has no past to tell: it needs this many.
const PASSES_TO_START: u32 = 4;
/// With fewer flows at work, waiting for a replacement costs more than a bad one would.
const ENOUGH_TO_WAIT: usize = 8;
/// Round trips added to the limits on silence and on the bench, for distant peers.
const GRACE_ROUND_TRIPS: u32 = 4;
/// Allows for a network 65,536 times slower than expected.
const MOST_DOUBLINGS: u32 = 16;
/// A flow this many times slower than the best may get no chunks, and so no chance to show that
/// it has recovered. After the next time without one it is measured with filler.
const SHUNNED_FACTOR: f64 = 1.5;
const STALE_AFTER: Duration = Duration::from_millis(100);
/// On a saturated core, answers are late because threads are, and probes only add to their work.
/// A lone flow then waits this long, which is still soon enough to find a silence on time.
const BUSY_RETICENCE: Duration = Duration::from_millis(25);
/// Probes back off to this, which bounds how long a fault hides behind a late peer.
pub(super) const MAX_PROBE_GAP: Duration = Duration::from_millis(400);
/// Reviews are no closer than this, to bound their cost.
const MIN_REVIEW_GAP: Duration = Duration::from_micros(100);
/// The shortest round trip is forgotten at this pace, in case the route has changed.
const ROUND_TRIP_MEMORY: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Health {
    shortest_trip: Option<(Duration, Time)>,
    /// How long a bare probe has lately taken, which includes the receiver's delay.
    usual_answer: Duration,
    /// The receiver is known to have read its sockets at this time or later.
    vouched: Time,
    /// A flow is late, and awaits the verdict of a probe.
    pub in_doubt: bool,
    /// Flows given up since a chunk last arrived. Each doubles the time that the next is allowed,
    /// or on a network slower than expected no chunk would ever get through.
    fruitless: u32,
    /// Flows given up whose replacements have yet to open.
    vacancies: usize,
    /// The least wait before asking for news.
    reticence: Duration,
}

pub(super) fn probe(flow: &mut Flow, filler: u32, dirty: &mut FlowSet, now: Time) {
    flow.outbox.push(Frame::Probe { filler }, now);
    dirty.insert(flow.id);
}

/// Asks for the receiver's state on the flow that is likeliest to bring it quickly.
pub(super) fn probe_an_idle_flow(flows: &mut Flows, now: Time) {
    let idle = flows.iter().filter(|flow| is_active(flow) && flow.outbox.awaited().is_none());
    let chosen = idle.max_by_key(|flow| flow.heard).map(|flow| flow.id);
    flows.each(|flow, dirty| {
        if Some(flow.id) == chosen {
            probe(flow, 0, dirty, now);
        }
    });
}

impl Health {
    pub fn round_trip(&self) -> Duration {
        self.shortest_trip.map_or(Duration::ZERO, |(trip, _)| trip)
    }

    /// How long to wait for news before asking for it.
    pub fn patience(&self) -> Duration {
        self.reticence.max(2 * (LATE_SLACK + self.usual_answer.max(self.round_trip())))
    }

    pub fn sample_round_trip(&mut self, trip: Duration, now: Time) {
        self.shortest_trip = match self.shortest_trip {
            Some((shortest, at)) if shortest < trip && now < at + ROUND_TRIP_MEMORY => Some((shortest, at)),
            Some((shortest, _)) => Some((trip.min(2 * shortest), now)),
            None => Some((trip.min(KERNEL_TICK), now)),
        };
    }

    pub fn handle_delivery(&mut self, flow: &mut Flow, delivery: &Delivery, now: Time) {
        let trip = now.saturating_sub(delivery.last.queued_at);
        self.sample_round_trip(trip, now);
        // A slow answer vouches for less: the receiver may have woken only just now.
        let delay = trip.saturating_sub(self.round_trip());
        self.vouched = self.vouched.max(delivery.last.queued_at.saturating_sub(delay));
        flow.outbox.gauge.sample(delivery.bytes, delivery.took);
        if delivery.useful > 0 {
            self.fruitless = 0;
        }
        if !flow.outbox.is_benched() {
            if delivery.last.frame == (Frame::Probe { filler: 0 }) {
                self.usual_answer = (7 * self.usual_answer + trip.min(2 * self.patience())) / 8;
            }
        } else if let Standing::Benched { since, passes_owed, .. } = &mut flow.outbox.standing
            && delivery.carried_filler
        {
            if flow.outbox.gauge.is_slow_sample(delivery.bytes, delivery.took) {
                *passes_owed = PASSES_TO_RETURN.max(*passes_owed);
            } else {
                // A probe that passes uses up none of the time allowed on the bench.
                (*since, *passes_owed) = (*since + delivery.took, *passes_owed - 1);
            }
            if *passes_owed == 0 {
                reinstate(flow);
            }
        }
    }

    /// Starts a replacement on the bench, where it costs no message anything if it is slow too.
    pub fn handle_opened(&mut self, flows: &mut Flows, id: FlowId, now: Time) {
        let is_replacement = self.vacancies > 0;
        self.vacancies -= usize::from(is_replacement);
        // Only flows on its own rail can tell what rate to expect of it.
        let rail = flows.get(id).map(|flow| flow.rail);
        let peers = flows.iter().filter(|flow| Some(flow.rail) == rail && is_active(flow));
        let others = peers.filter_map(|flow| flow.outbox.measured_rate()).count();
        // Over a longer path, the probes would time TCP's slow start and fail every newcomer.
        if let Some(flow) = flows.get_mut(id).filter(|_| is_replacement && others >= ENOUGH_TO_WAIT)
            && self.round_trip() <= probe_time(flow) / 2
        {
            flow.outbox.standing =
                Standing::Benched { since: now, relapse: false, passes_owed: PASSES_TO_START };
        }
    }

    /// Benches, probes and reinstates flows. Returns when to be called again.
    pub fn review<R: Region>(
        &mut self,
        flows: &mut Flows,
        messages: &mut Messages<R>,
        host: &impl Host,
        now: Time,
    ) -> Option<Time> {
        share_typical_rates(flows);
        let mut active = flows.iter().filter(|flow| is_active(flow)).count();
        self.reticence = if active == 1 && host.cpu_bound() { BUSY_RETICENCE } else { Duration::ZERO };
        let best_rate = flows.iter().map(|flow| flow.outbox.gauge.rate()).fold(0.0, f64::max);
        let busy = flows.iter().any(|flow| flow.outbox.awaited_chunks > 0);
        let mut next: Option<Time> = None;
        let mut wake = |at: Time| next = Some(next.map_or(at, |other| other.min(at)));
        self.in_doubt = false;
        flows.each(|flow, dirty| {
            if flow.stage == Stage::Greeting && flow.outbox.awaited().is_none() {
                // A lost welcome is only noticed if something is unanswered.
                match flow.born + SILENT_AFTER {
                    due if due <= now => probe(flow, 0, dirty, now),
                    due => wake(due),
                }
            }
            if flow.outbox.is_benched() && active == 0 && !flow.silent {
                reinstate(flow);
                active += 1;
            } else if is_active(flow) && active > 1 && flow.outbox.gauge.is_slow() {
                bench(flow, messages, now);
                active -= 1;
            }
            if let Standing::Benched { since, .. } = flow.outbox.standing {
                if flow.outbox.backlog() == 0 && !flow.silent {
                    probe(flow, chunk_size(flow, false) as u32, dirty, now);
                }
                wake(self.bench_ends(flow, since).max(now + self.patience()));
            }
            let is_shunned =
                flow.outbox.gauge.rate() * SHUNNED_FACTOR < best_rate && now >= flow.heard + STALE_AFTER;
            if is_shunned && busy && is_active(flow) && flow.outbox.backlog() == 0 {
                flow.outbox.gauge.reset();
                probe(flow, chunk_size(flow, false) as u32, dirty, now);
            }
            let Some((since, bytes)) = flow.outbox.awaited() else { return };
            let expected = flow.outbox.gauge.expected(bytes.max(MIN_CHUNK as u64)) * (1 << self.fruitless);
            let allowance = self.round_trip().max(self.usual_answer).max(self.reticence)
                + LATE_SLACK
                + expected.mul_f32(LATE_FACTOR);
            let age = now.saturating_sub(since);
            if age >= self.silence_limit() {
                flow.silent = self.is_silent(flow, host, now);
            }
            let late = age >= allowance;
            if flow.is_open() && !flow.outbox.is_benched() {
                let others = active - usize::from(is_active(flow));
                if flow.silent || (late && others > 0 && self.vouched >= since + allowance * 7 / 8) {
                    bench(flow, messages, now);
                    active = others;
                } else {
                    self.in_doubt |= late && others > 0;
                }
            }
            if late
                && !flow.silent
                && flow.outbox.unwritten() == 0
                && is_time_to_poke(flow, since, allowance, now)
            {
                // Draws an answer that lets TCP repair a lost tail, in either direction, at once.
                probe(flow, 0, dirty, now);
            }
            let gap = if late { (age / 4).min(MAX_PROBE_GAP / 4) } else { allowance - age };
            wake(now + gap.min(self.silence_limit().max(age / 4)));
        });
        if self.in_doubt {
            probe_an_idle_flow(flows, now);
        }
        next.map(|at| at.max(now + MIN_REVIEW_GAP))
    }

    fn silence_limit(&self) -> Duration {
        SILENT_AFTER + GRACE_ROUND_TRIPS * self.round_trip()
    }

    fn is_silent(&self, flow: &Flow, host: &impl Host, now: Time) -> bool {
        let Some(silence) = host.silence(flow.id) else { return false };
        let answered = now.saturating_sub(silence);
        // The kernel had nothing to answer until the next frame was written.
        let asked =
            flow.outbox.entries().map(|entry| entry.queued_at).find(|&at| at > answered + KERNEL_TICK);
        now >= asked.unwrap_or(answered) + self.silence_limit()
    }

    fn bench_ends(&self, flow: &Flow, since: Time) -> Time {
        since + BENCH_LIMIT + GRACE_ROUND_TRIPS * (self.round_trip() + probe_time(flow))
    }

    pub fn handle_given_up(&mut self) {
        self.fruitless = (self.fruitless + 1).min(MOST_DOUBLINGS);
        self.vacancies = (self.vacancies + 1).min(MAX_FLOWS);
    }

    /// Whether a flow should make way for a new one.
    pub fn is_condemned(&self, flow: &Flow, now: Time) -> bool {
        matches!(flow.outbox.standing, Standing::Benched { since, relapse, .. } if relapse || flow.silent || now >= self.bench_ends(flow, since))
    }
}

fn probe_time(flow: &Flow) -> Duration {
    flow.outbox.gauge.expected(chunk_size(flow, false) as u64)
}

/// Pokes are as far apart as the flow has been late, so they back off by doubling.
fn is_time_to_poke(flow: &Flow, since: Time, allowance: Duration, now: Time) -> bool {
    let last = flow.outbox.entries().next_back().map_or(since, |entry| entry.queued_at.max(since));
    now >= last + (last - since).max(allowance).min(MAX_PROBE_GAP)
}

fn bench<R: Region>(flow: &mut Flow, messages: &mut Messages<R>, now: Time) {
    let relapse = flow.outbox.benched_at.replace(now).is_some_and(|before| now < before + RELAPSE_WITHIN);
    flow.outbox.standing = Standing::Benched { since: now, relapse, passes_owed: PASSES_TO_RETURN };
    flow.outbox.supersede(messages);
}

fn reinstate(flow: &mut Flow) {
    flow.outbox.standing = Standing::Active;
    flow.outbox.gauge.reset();
}

/// Tells each flow the median rate on its rail. Rails may differ, and are not compared.
pub(super) fn share_typical_rates(flows: &mut Flows) {
    let rails = flows.iter().map(|flow| flow.rail + 1).max().unwrap_or(0).min(MAX_RAILS);
    for rail in 0..rails {
        let peers = flows.iter().filter(|flow| flow.rail == rail && is_active(flow));
        let mut rates = [0.0; MAX_FLOWS];
        let measured = rates.iter_mut().zip(peers.filter_map(|flow| flow.outbox.gauge.measured()));
        let count = measured.map(|(slot, rate)| *slot = rate).count();
        if count > 0 {
            let typical = *rates[..count].select_nth_unstable_by(count / 2, f64::total_cmp).1;
            flows
                .iter_mut()
                .filter(|flow| flow.rail == rail)
                .for_each(|flow| flow.outbox.gauge.set_typical(typical));
        }
    }
}
