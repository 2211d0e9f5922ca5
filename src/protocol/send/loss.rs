//! Finds the flow that holds a comm up, after RACK-TLP (RFC 8985), and resends its chunks on others.
//!
//! Lateness alone proves nothing: the receiver may be busy, or all flows may share one queue. A flow
//! is at fault only if TCP still has its bytes in flight, and another flow has delivered on time
//! something that was sent later. If it has gone silent, that delivery need not be on time.

use std::sync::Arc;
use std::time::Duration;

use super::budget::FlowBudget;
use super::outbox::{Delivery, Standing};
use super::path_mtu::HANDSHAKE_BYTES;
use super::queue::Queue;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::host::{Host, Region, Time};
use crate::protocol::limits::BULK;
use crate::protocol::wire::frame::Frame;

/// A frame is late after this many times its expected duration. A needless resend doubles the
/// margin, and a useful one narrows it again.
const MARGIN: std::ops::RangeInclusive<f64> = 1.5..=6.0;
/// Added for the jitter of two polling threads, as in QUIC's timers.
pub(super) const GRANULARITY: Duration = Duration::from_millis(1);
/// Longer than TCP's delayed acknowledgement (40 ms), so a healthy flow is never this quiet.
const PATIENCE: Duration = Duration::from_millis(50);
/// TCP has timed out twice by now, so the path is more likely dead than crowded.
const DEAD_AFTER: Duration = Duration::from_secs(1);
/// A late flow is looked at again after this part of its wait.
const REVIEWS_PER_WAIT: u32 = 8;
/// The kernel reports times in ticks of up to this length.
const KERNEL_TICK: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct LossDetector {
    pub round_trip: Duration,
    /// The least that a flow should carry, even if its siblings do not.
    pub expected_rate: f64,
    /// Until resends or more flows are known to help, a flow must also be late by [`Self::patience`].
    pub paths_differ: bool,
    margin: f64,
    /// When the last frame was sent that arrived on time, that arrived at all, and that was large and arrived.
    on_time: Time,
    delivered: Time,
    bulk_delivered: Time,
    budget: Arc<FlowBudget>,
}

/// What a review found.
#[derive(Debug, Default)]
pub(super) struct Findings {
    /// A flow is late, and the next acknowledgement may show it at fault.
    pub in_doubt: bool,
    /// A flow is late with bytes in flight, so it is the network that the comm waits for.
    pub is_held_up: bool,
    /// The filler with which another flow can show that it does better than a silent one.
    pub filler: Option<u32>,
    pub next_review: Option<Time>,
}

impl Findings {
    pub fn review_by(&mut self, at: Time) {
        self.next_review = Some(self.next_review.map_or(at, |other| other.min(at)));
    }
}

/// The longest that a bare frame's answer should take on a path with this round trip.
pub(super) fn probe_timeout(round_trip: Duration) -> Duration {
    2 * (GRANULARITY + round_trip)
}

impl LossDetector {
    pub fn new(budget: Arc<FlowBudget>) -> Self {
        Self {
            round_trip: Duration::ZERO,
            expected_rate: 0.0,
            paths_differ: false,
            margin: *MARGIN.start(),
            on_time: Time::ZERO,
            delivered: Time::ZERO,
            bulk_delivered: Time::ZERO,
            budget,
        }
    }

    pub fn patience(&self) -> Duration {
        PATIENCE + 4 * self.round_trip
    }

    /// How long the answer to `bytes` may take on a flow that is well.
    fn allowance(&self, bytes: u64, flow: &Flow) -> Duration {
        let rate = flow.outbox.typical_rate.max(self.expected_rate).max(1.0);
        let expected = self.round_trip.as_secs_f64() + bytes as f64 / rate;
        (GRANULARITY + Duration::from_secs_f64(expected * self.margin)).min(DEAD_AFTER + self.patience())
    }

    /// Whether a flow has waited for an answer for longer than it should.
    pub fn is_late(&self, flow: &Flow, now: Time) -> bool {
        match flow.outbox.awaited() {
            Some((since, bytes)) => now >= since.max(flow.outbox.cleared_at) + self.allowance(bytes, flow),
            None => flow.is_greeting() && now >= flow.born + self.patience(),
        }
    }

    /// The first wait before a probe asks for news.
    pub fn probe_timeout(&self) -> Duration {
        probe_timeout(self.round_trip)
    }

    /// The longer a comm has stood still, the less often it is looked at.
    pub fn next_review(&self, still_since: Time, now: Time) -> Time {
        now + (now.saturating_sub(still_since).min(DEAD_AFTER) / REVIEWS_PER_WAIT).max(self.probe_timeout())
    }

    /// Probes are as far apart as the wait has been long, but a fault hides for less than a second.
    pub fn next_probe(&self, since: Time, last_sent: Time, first: Duration) -> Time {
        last_sent + last_sent.saturating_sub(since).min(DEAD_AFTER / 2).max(first)
    }

    pub fn handle_delivery(&mut self, flow: &mut Flow, delivery: Delivery, now: Time) {
        let is_bulk = delivery.bytes >= BULK as u64;
        match flow.outbox.standing {
            Standing::Benched { by } if now < by && flow.outbox.chunks().next().is_none() => {
                if is_bulk {
                    self.budget.handle_resend(false);
                    self.margin = (2.0 * self.margin).min(*MARGIN.end());
                }
                flow.outbox.standing = Standing::Standby;
            }
            Standing::Benched { .. } => {}
            _ => {
                self.delivered = self.delivered.max(delivery.sent_at);
                if is_bulk {
                    self.bulk_delivered = self.bulk_delivered.max(delivery.sent_at);
                }
                if delivery.took <= self.allowance(delivery.bytes, flow) {
                    self.on_time = self.on_time.max(delivery.sent_at);
                }
            }
        }
    }

    /// Notes that a benched flow did not catch up, so the resend was useful.
    pub fn handle_replaced(&mut self) {
        self.budget.handle_resend(true);
        self.margin = (self.margin / 2.0).max(*MARGIN.start());
    }

    /// Probes and benches flows. With no `room` on the interface, a resend would only add to a queue.
    pub fn review<R: Region>(
        &mut self,
        flows: &mut Flows,
        queue: &mut Queue<R>,
        host: &Host,
        has_room: bool,
        now: Time,
    ) -> Findings {
        let mut findings = Findings::default();
        flows.each(|flow, dirty| {
            let was_due = self.probe(flow, &mut findings, now);
            if was_due {
                dirty.insert(flow.id);
            }
            if flow.is_greeting() {
                flow.silent |=
                    host.silence(flow.id).is_some_and(|it| self.silence(flow, it, now) >= self.patience());
            } else {
                self.judge(flow, queue, host, has_room, &mut findings, now);
            }
        });
        let is_idle = |flow: &Flow| {
            flow.outbox.is_active()
                && flow.outbox.awaited().is_none()
                && now >= flow.heard + self.round_trip + GRANULARITY
        };
        // One flow that is on time is evidence enough. After a silence all are tried, as each may take as long to fail.
        let witnesses =
            if findings.filler.is_some() { usize::MAX } else { (findings.in_doubt && has_room).into() };
        for _ in 0..witnesses {
            let Some(idle) = flows.iter().filter(|flow| is_idle(flow)).min_by_key(|flow| flow.heard) else {
                break;
            };
            flows.send(idle.id, Frame::Probe { filler: findings.filler.unwrap_or(0) }, now);
        }
        findings
    }

    fn judge<R: Region>(
        &mut self,
        flow: &mut Flow,
        queue: &mut Queue<R>,
        host: &Host,
        has_room: bool,
        findings: &mut Findings,
        now: Time,
    ) {
        let Some((asked, bytes)) = flow.outbox.awaited() else { return };
        let (since, allowance) = (asked.max(flow.outbox.cleared_at), self.allowance(bytes, flow));
        let waited = now.saturating_sub(since);
        let pause = allowance.saturating_sub(waited).max(now.saturating_sub(asked) / REVIEWS_PER_WAIT);
        findings.review_by(now + pause.clamp(GRANULARITY, DEAD_AFTER / REVIEWS_PER_WAIT));
        if !flow.silent {
            let Some(tcp) = host.tcp(flow.id).filter(|_| waited >= allowance) else { return };
            // A flow that has waited for its receiver gets a full allowance from when it is seen to move again.
            let was_clear = std::mem::replace(&mut flow.outbox.is_clear, tcp.silence.is_none());
            let Some(silence) = tcp.silence.filter(|_| !was_clear || asked > flow.outbox.cleared_at) else {
                return flow.outbox.cleared_at = now;
            };
            flow.silent = self.silence(flow, silence, now) >= self.patience() + DEAD_AFTER;
        }
        findings.is_held_up = true;
        if flow.outbox.is_benched() {
            return;
        }
        let is_overtaken =
            self.on_time >= since + allowance / 2 && (self.paths_differ || waited >= self.patience());
        let is_early = !self.paths_differ && waited < self.patience() / 2;
        // A path may pass small packets and lose large ones.
        let filler = if flow.outbox.backlog() > HANDSHAKE_BYTES { BULK as u32 } else { 0 };
        let is_outlived =
            flow.silent && if filler > 0 { self.bulk_delivered } else { self.delivered } > asked;
        if (is_outlived || (is_overtaken && has_room))
            && self.budget.may_resend(flow.outbox.backlog(), is_outlived, now)
        {
            flow.outbox.standing = Standing::Benched { by: now + allowance.div_f64(self.margin) };
            flow.outbox.supersede(queue);
        } else if !is_outlived && (flow.silent || !(is_overtaken || is_early)) {
            findings.in_doubt = true;
            findings.filler = findings.filler.max(flow.silent.then_some(filler));
        }
    }

    /// A probe draws the acknowledgement that small messages did not ask for, lets TCP repair a lost
    /// tail at once, and shows up a dead path on which nothing else is in flight. Returns whether one was due.
    fn probe(&self, flow: &mut Flow, findings: &mut Findings, now: Time) -> bool {
        let outbox = &flow.outbox;
        // Only a flow that owes an answer is judged, so one that is stuck must be asked once.
        let is_asked = flow.is_greeting() || outbox.awaited().is_some();
        let due = match (outbox.waits().next(), outbox.waits().next_back()) {
            _ if is_asked && (flow.silent || outbox.unwritten() > 0) => return false,
            _ if flow.is_greeting() => {
                self.next_probe(flow.born, outbox.nudged_at.max(flow.born), self.patience())
            }
            (Some(since), Some(last_sent)) => {
                let first = outbox.awaited().map_or(Duration::ZERO, |(_, bytes)| self.allowance(bytes, flow));
                self.next_probe(since, last_sent, first.min(DEAD_AFTER / 2).max(self.probe_timeout()))
            }
            _ => return false,
        };
        if due > now {
            findings.review_by(due);
        } else if flow.is_greeting() {
            flow.outbox.nudged_at = now;
            flow.outbox.nudge_due = true;
            findings.review_by(now + self.patience());
        } else {
            flow.outbox.push(Frame::Probe { filler: 0 }, now);
            findings.review_by(now + self.probe_timeout());
        }
        due <= now
    }

    /// How long the peer's kernel has owed an answer. It had none to give until the next frame was written.
    fn silence(&self, flow: &Flow, since_last_answer: Duration, now: Time) -> Duration {
        let answered = now.saturating_sub(since_last_answer);
        let mut writes = flow.outbox.waits().chain(flow.is_greeting().then_some(flow.outbox.nudged_at));
        now.saturating_sub(writes.find(|&at| at > answered + KERNEL_TICK).unwrap_or(answered))
    }
}
