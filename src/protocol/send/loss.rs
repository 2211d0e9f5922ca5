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

/// A frame is late after this many times its expected duration. A needless resend doubles the
/// margin, and a useful one narrows it again.
const MARGIN: std::ops::RangeInclusive<f64> = 2.0..=16.0;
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
    margin: f64,
    /// The delivery that was sent last, with the rate that was expected of it.
    newest: (Delivery, f64),
    resends: TokenBucket<RESEND_BURST>,
}

/// What a review found.
#[derive(Debug, Default)]
pub(super) struct Findings {
    /// A flow is late, and the next acknowledgement may convict it.
    pub in_doubt: bool,
    /// Every active flow is held up in the network, so only a new one can tell why.
    pub all_stuck: bool,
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
            newest: (Delivery::default(), 1.0),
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
        let expected = self.round_trip.as_secs_f64() + bytes as f64 / rate.max(1.0);
        GRANULARITY + Duration::from_secs_f64(expected * self.margin)
    }

    /// The first wait before a probe asks for news.
    pub fn probe_timeout(&self) -> Duration {
        if self.cpu_bound { self.patience() } else { 2 * (GRANULARITY + self.round_trip) }
    }

    /// Probes are as far apart as the wait has been long, but a fault hides for less than a second.
    pub fn next_probe(&self, since: Time, last_sent: Time, first: Duration) -> Time {
        last_sent + (last_sent - since).min(DEAD_AFTER / 2).max(first)
    }

    pub fn handle_delivery(&mut self, flow: &mut Flow, delivery: Delivery, now: Time) {
        match flow.outbox.standing {
            Standing::Benched { by } if now < by && flow.outbox.chunks().next().is_none() => {
                self.margin = (2.0 * self.margin).min(*MARGIN.end());
                flow.outbox.standing = Standing::Standby;
            }
            Standing::Benched { .. } => {}
            _ => {
                self.resends.fill(delivery.bytes / DELIVERED_PER_RESENT);
                if delivery.sent_at >= self.newest.0.sent_at {
                    self.newest = (delivery, flow.outbox.typical_rate);
                }
            }
        }
    }

    /// Notes that a benched flow did not catch up, so the resend was useful.
    pub fn handle_replaced(&mut self) {
        self.margin = (self.margin / 2.0).max(*MARGIN.start());
    }

    /// Probes and benches flows.
    pub fn review<R: Region>(
        &mut self,
        flows: &mut Flows,
        queue: &mut Queue<R>,
        host: &impl Host,
        now: Time,
    ) -> Findings {
        let (newest, rate) = self.newest;
        let on_time = (newest.took <= self.allowance(newest.bytes, rate)).then_some(newest.sent_at);
        let mut findings = Findings { all_stuck: queue.has_undelivered(), ..Findings::default() };
        flows.each(|flow, dirty| {
            if let Some(due) = self.probe_due(flow) {
                if due <= now {
                    flow.outbox.push(Frame::Probe { filler: 0 }, queue.features, now);
                    dirty.insert(flow.id);
                }
                findings.review_by(due.max(now + self.probe_timeout()).min(if due > now {
                    due
                } else {
                    Time::MAX
                }));
            }
            let (was_active, mut stuck) = (flow.outbox.is_active(), false);
            if let Some((since, bytes)) = flow.outbox.awaited() {
                let allowance =
                    self.allowance(bytes, flow.outbox.typical_rate).min(DEAD_AFTER + self.patience());
                let waited = now.saturating_sub(since);
                let silence = (waited >= allowance).then(|| silence(flow, host, now)).flatten();
                let limit = if flow.is_open() { DEAD_AFTER + self.patience() } else { self.patience() };
                flow.silent |= silence.is_some_and(|silence| silence >= limit);
                if silence.is_some() && flow.is_open() && !flow.outbox.is_benched() {
                    let overtaken = on_time.is_some_and(|sent_at| sent_at >= since + allowance / 2);
                    if flow.silent || (overtaken && self.resends.take(flow.outbox.backlog())) {
                        flow.outbox.standing = Standing::Benched { by: now + waited };
                        flow.outbox.supersede(queue);
                    } else {
                        findings.in_doubt = true;
                        // A flow that has never been measured may be on a network that is slow.
                        let measured = flow.outbox.estimate.rate().is_some();
                        stuck = if measured { Some(waited) } else { silence } >= Some(self.patience());
                    }
                }
                let pause = allowance.checked_sub(waited).unwrap_or(waited / 8).min(DEAD_AFTER / 8);
                findings
                    .review_by(now + pause.max(if self.cpu_bound { PATIENCE / 8 } else { GRANULARITY / 4 }));
            }
            findings.all_stuck &= stuck || !was_active;
        });
        findings.all_stuck &= findings.in_doubt;
        let is_idle = |flow: &&Flow| flow.outbox.is_active() && flow.outbox.awaited().is_none();
        if findings.in_doubt
            && let Some(idle) = flows.iter().filter(is_idle).min_by_key(|flow| flow.heard)
            && now >= newest.sent_at + self.probe_timeout() / 2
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
