//! Joins a comm's queue of sends to its flows.

use std::sync::Arc;
use std::time::Duration;

use super::black_hole::BlackHole;
use super::budget::{FlowBudget, Report, Share};
use super::capacity::GAIN;
use super::loss::{GRANULARITY, LossDetector};
use super::outbox::Standing;
use super::paths;
use super::queue::Queue;
use super::rate::epoch;
use super::scheduler::{MIN_CHUNK, Scheduler};
use super::spare::Spare;
use crate::protocol::failure::Failure;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::flow_id::FlowId;
use crate::protocol::frame::{Ack, Frame};
use crate::protocol::host::{Host, Region, Time};
use crate::protocol::limits::{BULK, LONG_PATH};
use crate::protocol::pool::Pool;
use crate::protocol::tally::{Tally, Wait};
use crate::protocol::transfer::Batch;

/// A send waits at least this long for its acknowledgement before it is copied: about what a copy takes.
const COPY_AFTER: Duration = Duration::from_micros(200);
/// A standby flow is closed once the comm has worked for this long without it...
const UNUSED_AFTER: Duration = Duration::from_secs(1);
/// ...or, if it was a ping, once the liveness check has had time to put it to use...
const PING_UNUSED_AFTER: Duration = Duration::from_secs(2);
/// ...or the comm has rested for longer than any gap between training steps.
const IDLE_AFTER: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(in crate::protocol) struct Sender<R> {
    pub queue: Queue<R>,
    pub black_hole: BlackHole,
    /// When a flow was last lost with data that has yet to arrive.
    pub setback_at: Option<Time>,
    scheduler: Scheduler,
    loss: LossDetector,
    budget: Arc<FlowBudget>,
    share: Share,
    report: Report,
    report_at: Time,
    rails: usize,
    max_flows: usize,
    /// How many flows each rail should have.
    wanted: usize,
    spare: Spare,
    in_doubt: bool,
    is_held_up: bool,
    cpu_bound: bool,
    /// The oldest send that is not done, and since when it has only awaited its acknowledgement.
    unacknowledged: Option<(u64, Time)>,
    /// When the receiver last had news, or the sender began to need some.
    news_at: Time,
    /// When a probe last asked for news, if there has been none since.
    asked_at: Option<Time>,
    posted_at: Option<Time>,
}

impl<R: Region> Sender<R> {
    pub fn new(rails: usize, max_flows: usize, budget: Arc<FlowBudget>, pool: Arc<Pool>) -> Self {
        Self {
            queue: Queue::new(pool),
            black_hole: BlackHole::default(),
            setback_at: None,
            scheduler: Scheduler::default(),
            loss: LossDetector::default(),
            budget,
            share: Share::default(),
            report: Report::default(),
            report_at: Time::ZERO,
            rails,
            max_flows,
            wanted: 1,
            spare: Spare::default(),
            in_doubt: false,
            is_held_up: false,
            cpu_bound: false,
            unacknowledged: None,
            news_at: Time::ZERO,
            asked_at: None,
            posted_at: None,
        }
    }

    pub fn waiting_for(&self) -> Wait {
        // Credit comes with acknowledgements, so it is stale while the network holds those up.
        match (self.queue.done < self.queue.posted(), self.queue.may_be_parked() && !self.is_held_up) {
            (false, _) => Wait::Nothing,
            (true, true) => Wait::Peer,
            (true, false) => Wait::Network,
        }
    }

    pub fn post(&mut self, region: R, now: Time) {
        if !self.queue.has_undelivered() {
            (self.news_at, self.asked_at) = (now, None);
        }
        self.posted_at = Some(now);
        self.queue.post(region);
    }

    /// Hands out whatever can now be sent. Returns the latest that the next review may be.
    pub fn pump(&mut self, flows: &mut Flows, tally: &mut Tally, now: Time) -> Option<Time> {
        self.scheduler.schedule(&mut self.queue, flows, tally, now);
        self.queue.complete();
        if self.queue.is_blocked() && self.asked_at.is_none() {
            self.ask_for_news(flows, now);
        }
        let is_busy = self.queue.has_undelivered() && self.queue.bytes_under_way() >= BULK as u64;
        let working = if is_busy { flows.iter().filter(|flow| flow.outbox.is_active()).count() } else { 0 };
        self.budget.set_working(&mut self.share, working, now);
        let oldest = self.queue.done;
        self.unacknowledged = (!self.cpu_bound && self.queue.can_finish_early())
            .then(|| self.unacknowledged.filter(|it| it.0 == oldest).unwrap_or((oldest, now)));
        match self.unacknowledged {
            Some((_, since)) => Some(self.copy_at(since, flows).min(now + self.loss.probe_timeout())),
            None => self.queue.has_undelivered().then(|| now + self.loss.probe_timeout()),
        }
    }

    /// A copy lets NCCL post more, which gains nothing until the flows are about to run dry. On a long
    /// path the measured rate lags too far behind TCP's window to tell when that is.
    fn copy_at(&self, since: Time, flows: &Flows) -> Time {
        if self.loss.round_trip >= LONG_PATH {
            return since + COPY_AFTER;
        }
        let work = Duration::from_secs_f64(self.queue.bytes_under_way() as f64 / paths::total_rate(flows));
        since + work.saturating_sub(2 * self.loss.round_trip).max(COPY_AFTER)
    }

    /// Takes the comm out of the interface's count, when it will send no more.
    pub fn stop(&mut self, now: Time) {
        self.budget.set_working(&mut self.share, 0, now);
    }

    /// Sends a probe, unless an answer is coming anyway. The caller then asks again after that.
    fn ask_for_news(&mut self, flows: &mut Flows, now: Time) {
        let active = flows.iter().filter(|flow| flow.outbox.is_active());
        if active.clone().all(|flow| flow.outbox.awaited().is_none())
            && let Some(flow) = active.max_by_key(|flow| flow.heard)
        {
            flows.send(flow.id, Frame::Probe { filler: 0 }, self.queue.features, now);
            self.asked_at = Some(now);
        }
    }

    pub fn gather(&mut self, flow: &Flow, batch: &mut Batch<R>) {
        flow.outbox.gather(&mut self.queue, batch);
        batch.short_path = self.loss.round_trip < GRANULARITY;
    }

    pub fn handle_written(&mut self, flow: Option<&mut Flow>, batch: &Batch<R>, count: usize) {
        self.queue.unpin(batch);
        if let Some(flow) = flow {
            flow.outbox.handle_written(batch.start + count as u64, &mut self.queue);
        }
        self.queue.complete();
    }

    /// Returns whether a review is due at once.
    pub fn handle_ack(
        &mut self,
        flows: &mut Flows,
        id: FlowId,
        ack: Ack,
        tally: &mut Tally,
        now: Time,
    ) -> Result<bool, Failure> {
        let Some(flow) = flows.get_mut(id) else { return Ok(false) };
        let delivery = flow.outbox.handle_consumed(ack.consumed, &mut self.queue, now);
        let mut needs_review = self.in_doubt || !flow.outbox.is_active();
        if let Some(delivery) = delivery.map_err(Failure::Violation)? {
            let sustained =
                flow.outbox.estimate.sustained_rate(delivery.bytes, epoch(self.loss.round_trip), now);
            self.report.fastest = self.report.fastest.max(sustained.unwrap_or(0.0));
            self.report.backlogged |= self.can_grow() && now > delivery.sent_at + 2 * self.loss.round_trip;
            self.budget.handle_delivered(delivery.bytes);
            self.loss.handle_delivery(flow, delivery, now);
            if flow.outbox.is_active() && flow.outbox.backlog() == 0 && self.queue.next_unsent().is_none() {
                self.spare.handle_idle_flow();
            }
            needs_review |= delivery.bytes >= BULK as u64 && now >= self.report_at;
        }
        self.handle_counts(ack.received, ack.posted, tally, now)?;
        flows.iter_mut().for_each(|flow| flow.outbox.forget_received(self.queue.received));
        Ok(needs_review)
    }

    pub fn handle_counts(
        &mut self,
        received: u64,
        credit: u64,
        tally: &mut Tally,
        now: Time,
    ) -> Result<(), Failure> {
        if self.queue.handle_counts(received, credit, tally).map_err(Failure::Violation)? {
            (self.news_at, self.asked_at) = (now, None);
        }
        Ok(())
    }

    /// Notes a flow that has opened, after a handshake of two round trips if it was dialled.
    pub fn handle_opened(&mut self, flows: &mut Flows, id: FlowId, handshake: Option<Duration>, now: Time) {
        let Some(flow) = flows.get_mut(id) else { return };
        // A peer that was paused took longer than its path.
        let longest = self.loss.patience().max(self.loss.round_trip);
        flow.outbox.estimate.round_trip = handshake.map(|took| (took / 2).min(longest));
        flow.outbox.used_at = now;
        let rail = flow.rail;
        // The credit may be caught in flows that a proxy swallows.
        if flow.is_ping && self.queue.may_be_parked() {
            flows.send(id, Frame::Probe { filler: 0 }, self.queue.features, now);
        }
        self.arrange(flows, rail);
    }

    pub fn handle_closed(&mut self, flow: Flow, now: Time) {
        if self.holds_data(&flow) {
            self.setback_at = Some(now);
        }
        // An answer may have been lost with it.
        self.asked_at = None;
        flow.outbox.dissolve(&mut self.queue);
    }

    fn holds_data(&self, flow: &Flow) -> bool {
        flow.outbox.chunks().any(|chunk| chunk.message >= self.queue.received)
    }

    /// Gives the caller's buffers back. A flow that needs one must be reset: the rest of its frame
    /// cannot be read any more, and the receiver would take padding for data.
    pub fn abandon(&mut self, flows: &mut Flows, now: Time) {
        self.queue.abandon();
        while let Some(id) =
            flows.find(|flow| flow.outbox.chunks().any(|it| self.queue.needs_buffer(it.message)))
        {
            self.discard(flows, id, now);
        }
    }

    /// Returns when to be called again.
    pub fn review(
        &mut self,
        flows: &mut Flows,
        host: &impl Host,
        tally: &mut Tally,
        now: Time,
    ) -> Option<Time> {
        self.cpu_bound = host.cpu_bound();
        self.loss.cpu_bound = self.cpu_bound && self.scheduler.is_lone;
        self.judge_new_flows(flows, host, now);
        self.update_share(host, now);
        self.loss.is_multipath = self.share.is_multipath;
        if self.unacknowledged.is_some_and(|(_, since)| now >= self.copy_at(since, flows)) {
            self.unacknowledged = None;
            while self.queue.can_finish_early() && self.queue.finish_early() {}
        }
        (0..self.rails).for_each(|rail| self.arrange(flows, rail));
        let utilization = self.share.utilization.filter(|_| self.share.is_busy());
        let has_room = self.share.is_multipath || utilization.is_none_or(|share| share * GAIN < 1.0);
        self.loss.expected_rate = if has_room { self.share.peak_rate / 2.0 } else { 0.0 };
        let mut findings = self.loss.review(flows, &mut self.queue, host, has_room, now);
        (self.in_doubt, self.is_held_up) = (findings.in_doubt, findings.is_held_up);
        let may_try = || self.budget.may_try_spare(epoch(self.loss.round_trip), now);
        if let Some(at) = self.spare.review(flows, host, utilization, may_try, self.loss.patience(), now) {
            findings.review_by(at);
        }
        while let Some(id) = paths::suspect_standby(flows) {
            self.discard(flows, id, now);
        }
        (0..self.rails).for_each(|rail| paths::select(flows, rail, self.wanted, self.share.is_multipath));
        self.close_flows(flows, host, tally, now);
        if self.queue.has_undelivered() {
            // What the receiver volunteers may be lost with a flow.
            let asked_at = self.asked_at.unwrap_or(self.news_at);
            let due = self.loss.next_probe(self.news_at, asked_at, self.loss.probe_timeout());
            if now >= due {
                self.ask_for_news(flows, now);
            }
            findings.review_by(if now < due { due } else { now + self.loss.patience() });
        }
        if flows.iter().count() > self.rails {
            findings.review_by(now + UNUSED_AFTER);
        }
        findings.next_review
    }

    fn judge_new_flows(&mut self, flows: &mut Flows, host: &impl Host, now: Time) {
        while let Some((id, met_queue)) = paths::judge_new_flow(flows, host) {
            *if met_queue { &mut self.report.queued } else { &mut self.report.unqueued } += 1;
            if self.spare.handle_new_flow(id, met_queue) {
                flows.send(id, Frame::Probe { filler: MIN_CHUNK }, self.queue.features, now);
            }
        }
    }

    fn update_share(&mut self, host: &impl Host, now: Time) {
        if now >= self.report_at && self.share.is_busy() {
            let epoch = epoch(self.loss.round_trip);
            self.report_at = now + epoch / 4;
            self.report.votes = std::mem::take(&mut self.spare.votes);
            self.budget.update(
                &mut self.share,
                std::mem::take(&mut self.report),
                self.rails,
                epoch,
                host,
                now,
            );
            self.scheduler.peak_rate = self.share.peak_rate;
        }
        let needs_few = self.is_idle(now) || host.spare_flows() < 0;
        self.wanted =
            if needs_few { 1 } else { self.share.flows.clamp(1, self.max_flows.max(1)).div_ceil(self.rails) };
    }

    fn arrange(&mut self, flows: &mut Flows, rail: usize) {
        paths::forget_stale_rates(flows, 2 * self.loss.patience());
        paths::select(flows, rail, self.wanted, self.share.is_multipath);
        paths::share_typical_rate(flows, rail);
        self.loss.round_trip = paths::round_trip(flows).unwrap_or(self.loss.round_trip);
        self.scheduler.is_lone = self.wanted * self.rails == 1;
        self.scheduler.round_trip = self.loss.round_trip;
        // A trial's flows need chunks that the first has not taken. On a long path trials are slow to come.
        let awaits_trial = self.can_grow()
            && (self.share.flows == 0 || self.share.is_trial_due)
            && self.loss.round_trip < LONG_PATH / 2;
        self.scheduler.is_plain = self.scheduler.is_lone && !awaits_trial;
    }

    fn close_flows(&mut self, flows: &mut Flows, host: &impl Host, tally: &mut Tally, now: Time) {
        if flows.iter().any(|flow| flow.outbox.is_active()) {
            while let Some(id) = flows.find(|flow| paths::is_condemned(flow, now)) {
                tally.replacements += 1;
                self.loss.handle_replaced();
                self.spare.handle_replaced();
                // Only a flow that this end dialled, and so was told its queue, keeps to the limit.
                let tests_limit =
                    |flow: &Flow| flow.queue.is_some() || self.black_hole.packet_limit.is_none();
                if let Some(flow) = flows.get(id).filter(|flow| self.holds_data(flow) && tests_limit(flow))
                    && self.black_hole.handle_stuck(flow.born, host.path_mtu(id), self.queue.progress, now)
                {
                    // A flow's packet size is fixed by its handshake.
                    while let Some(id) = flows.find(|_| true) {
                        self.discard(flows, id, now);
                    }
                }
                self.discard(flows, id, now);
            }
        } else if let Some(flow) = flows.iter_mut().find(|flow| flow.is_open() && !flow.silent) {
            flow.outbox.standing = Standing::Active;
        }
        let at_once = self.is_idle(now) || host.spare_flows() < 0;
        let unused_since = self.posted_at.unwrap_or_default().saturating_sub(UNUSED_AFTER);
        while let Some(id) = flows.find(|flow @ Flow { outbox, .. }| {
            let is_spare =
                flow.is_open() && outbox.standing == Standing::Standby && outbox.chunks().next().is_none();
            let is_unused = match flow.is_ping {
                true => now >= outbox.used_at + PING_UNUSED_AFTER,
                false => at_once || outbox.used_at < unused_since,
            };
            is_spare && is_unused
        }) {
            self.discard(flows, id, now);
        }
    }

    /// Otherwise a trial would try nothing, and only make the interface forget its peak.
    fn can_grow(&self) -> bool {
        self.max_flows > self.rails
    }

    fn is_idle(&self, now: Time) -> bool {
        !self.queue.has_undelivered() && self.posted_at.is_none_or(|at| now >= at + IDLE_AFTER)
    }

    /// How many flows should be dialled on a rail, and whether the rail can do without them.
    pub fn missing(&self, flows: &Flows, rail: usize, is_open: bool, now: Time) -> (usize, bool) {
        let usable = paths::usable(flows, rail, now);
        let wanted = if self.is_idle(now) || !is_open { 0 } else { self.wanted };
        (wanted.saturating_sub(usable).max(self.spare.is_wanted().into()), usable > 0)
    }

    pub fn may_dial(&self, host: &impl Host, now: Time) -> bool {
        (self.spare.is_wanted() || host.spare_flows() > 0) && self.budget.may_dial(now)
    }

    fn discard(&mut self, flows: &mut Flows, id: FlowId, now: Time) {
        if let Some(flow) = flows.close(id, false) {
            self.handle_closed(flow, now);
        }
    }
}
