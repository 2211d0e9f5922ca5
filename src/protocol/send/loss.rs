//! Finds the flow that holds a comm up, after RACK-TLP (RFC 8985), and resends its chunks on others.
//!
//! Lateness alone proves nothing: the receiver may be busy, or all flows may share one queue. A flow
//! is at fault only if TCP still has its bytes in flight, and another flow has delivered on time
//! something that was sent later.

use std::time::Duration;

use super::outbox::{Delivery, Standing};
use super::queue::Queue;
use crate::protocol::backoff::TokenBucket;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::frame::Frame;
use crate::protocol::host::{Host, Region, Time};
use crate::protocol::limits::BULK;

/// A frame is late after this many times its expected duration. A needless resend doubles the
/// margin, and a useful one narrows it again.
const MARGIN: std::ops::RangeInclusive<f64> = 1.5..=6.0;
/// Added for the jitter of two polling threads, as in QUIC's timers.
pub(super) const GRANULARITY: Duration = Duration::from_millis(1);
/// Longer than TCP's delayed acknowledgement (40 ms), so a healthy flow is never this quiet.
const PATIENCE: Duration = Duration::from_millis(50);
/// TCP has timed out twice by now, so the path is dead rather than crowded.
const DEAD_AFTER: Duration = Duration::from_secs(1);
/// Each byte of a resend is paid for by this many that were delivered...
const DELIVERED_PER_RESENT: u64 = 8;
/// ...and this many can be saved up: NCCL's window on a channel.
const RESEND_BURST: u64 = 4 << 20;

#[derive(Debug)]
pub(super) struct LossDetector {
    pub round_trip: Duration,
    /// On a saturated core answers are late because threads are, and probes add to their work.
    pub cpu_bound: bool,
    /// The least that a flow should carry, even if its siblings do not.
    pub expected_rate: f64,
    /// Until more flows are known to help, a flow must also be late by [`Self::patience`].
    pub is_multipath: bool,
    margin: f64,
    /// When the last frame that arrived on time was sent.
    on_time: Time,
    resends: TokenBucket<RESEND_BURST>,
}

/// What a review found.
#[derive(Debug, Default)]
pub(super) struct Findings {
    /// A flow is late, and the next acknowledgement may convict it.
    pub in_doubt: bool,
    /// A flow is late with bytes in flight, so it is the network that the comm waits for.
    pub is_held_up: bool,
    pub next_review: Option<Time>,
}

impl Findings {
    pub fn review_by(&mut self, at: Time) {
        self.next_review = Some(self.next_review.map_or(at, |other| other.min(at)));
    }
}

impl Default for LossDetector {
    fn default() -> Self {
        Self {
            round_trip: Duration::ZERO,
            cpu_bound: false,
            margin: *MARGIN.start(),
            on_time: Time::ZERO,
            expected_rate: 0.0,
            is_multipath: false,
            resends: TokenBucket::default(),
        }
    }
}

impl LossDetector {
    pub fn patience(&self) -> Duration {
        PATIENCE + 4 * self.round_trip
    }

    /// How long the answer to `bytes` may take on a flow that is well.
    fn allowance(&self, bytes: u64, rate: f64) -> Duration {
        let expected = self.round_trip.as_secs_f64() + bytes as f64 / rate.max(self.expected_rate).max(1.0);
        GRANULARITY + Duration::from_secs_f64(expected * self.margin)
    }

    /// The first wait before a probe asks for news.
    pub fn probe_timeout(&self) -> Duration {
        if self.cpu_bound { self.patience() } else { 2 * (GRANULARITY + self.round_trip) }
    }

    /// Probes are as far apart as the wait has been long, but a fault hides for less than a second.
    pub fn next_probe(&self, since: Time, last_sent: Time, first: Duration) -> Time {
        last_sent + last_sent.saturating_sub(since).min(DEAD_AFTER / 2).max(first)
    }

    pub fn handle_delivery(&mut self, flow: &mut Flow, delivery: Delivery, now: Time) {
        match flow.outbox.standing {
            Standing::Benched { by } if now < by && flow.outbox.chunks().next().is_none() => {
                if delivery.bytes >= BULK as u64 {
                    self.margin = (2.0 * self.margin).min(*MARGIN.end());
                }
                flow.outbox.standing = Standing::Standby;
            }
            Standing::Benched { .. } => {}
            _ => {
                self.resends.fill(delivery.bytes / DELIVERED_PER_RESENT);
                if delivery.took <= self.allowance(delivery.bytes, flow.outbox.typical_rate) {
                    self.on_time = self.on_time.max(delivery.sent_at);
                }
            }
        }
    }

    /// Notes that a benched flow did not catch up, so the resend was useful.
    pub fn handle_replaced(&mut self) {
        self.margin = (self.margin / 2.0).max(*MARGIN.start());
    }

    /// Probes and benches flows. With no `room` on the interface, a resend would only add to a queue.
    pub fn review<R: Region>(
        &mut self,
        flows: &mut Flows,
        queue: &mut Queue<R>,
        host: &impl Host,
        has_room: bool,
        now: Time,
    ) -> Findings {
        let mut findings = Findings::default();
        flows.each(|flow, dirty| {
            match self.probe_due(flow) {
                Some(due) if due > now => findings.review_by(due),
                Some(_) => {
                    flow.outbox.push(Frame::Probe { filler: 0 }, queue.features, now);
                    dirty.insert(flow.id);
                    findings.review_by(now + self.probe_timeout());
                }
                None => {}
            }
            let Some((since, bytes)) = flow.outbox.awaited() else { return };
            let allowance = self.allowance(bytes, flow.outbox.typical_rate).min(DEAD_AFTER + self.patience());
            let since = since.max(flow.outbox.excused_at);
            let waited = now.saturating_sub(since);
            // A late flow is looked at again and again, each time a little later.
            let pause = allowance.checked_sub(waited).unwrap_or(waited / 8).min(DEAD_AFTER / 8);
            findings.review_by(now + pause.max(if self.cpu_bound { PATIENCE / 8 } else { GRANULARITY / 4 }));
            if waited < allowance {
                return;
            }
            let Some(silence) = silence(flow, host, now) else { return flow.outbox.excused_at = now };
            findings.is_held_up = true;
            flow.silent |=
                silence >= self.patience() + if flow.is_open() { DEAD_AFTER } else { Duration::ZERO };
            if !flow.is_open() || flow.outbox.is_benched() {
                return;
            }
            let overtaken =
                self.on_time >= since + allowance / 2 && (self.is_multipath || waited >= self.patience());
            if flow.silent || (overtaken && has_room && self.resends.take(flow.outbox.backlog())) {
                flow.outbox.standing = Standing::Benched { by: now + allowance.div_f64(self.margin) };
                flow.outbox.supersede(queue);
            } else {
                findings.in_doubt = true;
            }
        });
        let is_idle = |flow: &&Flow| flow.outbox.is_active() && flow.outbox.awaited().is_none();
        if findings.in_doubt
            && has_room
            && let Some(idle) = flows.iter().filter(is_idle).min_by_key(|flow| flow.heard)
            && now >= idle.heard + self.round_trip + GRANULARITY
        {
            flows.send(idle.id, Frame::Probe { filler: 0 }, queue.features, now);
        }
        findings
    }

    /// A probe draws the acknowledgement that small messages did not ask for, lets TCP repair a lost
    /// tail at once, and shows up a dead path on which nothing else is in flight.
    fn probe_due(&self, flow: &Flow) -> Option<Time> {
        let outbox = &flow.outbox;
        if flow.is_greeting() && outbox.backlog() == 0 {
            return Some(flow.born + self.patience());
        }
        let (since, last_sent) = (outbox.waits().next()?, outbox.waits().next_back()?);
        let first = outbox.awaited().map_or(Duration::ZERO, |it| self.allowance(it.1, outbox.typical_rate));
        let first = first.min(DEAD_AFTER / 2).max(self.probe_timeout());
        (!flow.silent && outbox.unwritten() == 0).then(|| self.next_probe(since, last_sent, first))
    }
}

/// How long the peer's kernel has owed an answer; `None` if it owes none.
fn silence(flow: &Flow, host: &impl Host, now: Time) -> Option<Duration> {
    /// The kernel reports times in ticks of up to this length.
    const KERNEL_TICK: Duration = Duration::from_millis(10);
    let answered = now.saturating_sub(host.silence(flow.id)?);
    // It had nothing to answer until the next frame was written.
    let asked = flow.outbox.waits().find(|&at| at > answered + KERNEL_TICK);
    Some(now.saturating_sub(asked.unwrap_or(answered)))
}
