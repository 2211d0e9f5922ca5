//! Joins a comm's queue of sends to its flows.

use std::sync::Arc;
use std::time::Duration;

use super::budget::{FlowBudget, Report, Share};
use super::loss::{GRANULARITY, LossDetector};
use super::outbox::Standing;
use super::paths;
use super::queue::Queue;
use super::rate::epoch;
use super::scheduler::{MIN_CHUNK, Scheduler};
use crate::protocol::backoff::Backoff;
use crate::protocol::failure::Failure;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::flow_id::FlowId;
use crate::protocol::frame::{Ack, Frame};
use crate::protocol::host::{Host, Region, Time};
use crate::protocol::limits::BULK;
use crate::protocol::pool::Pool;
use crate::protocol::tally::{Tally, Wait};
use crate::protocol::transfer::Batch;

/// A send waits this long for its acknowledgement before it is copied: about what a copy takes.
const COPY_AFTER: Duration = Duration::from_micros(200);
/// A standby flow is closed once the comm has worked for this long without it...
const UNUSED_AFTER: Duration = Duration::from_secs(1);
/// ...or has rested for longer than any gap between training steps.
const IDLE_AFTER: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(in crate::protocol) struct Sender<R> {
    pub queue: Queue<R>,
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
    /// A new flow is wanted, to show whether those that are stuck have a bad path or a busy peer.
    wants_spare: bool,
    next_spare: Backoff,
    in_doubt: bool,
    /// A dialled flow whose round trip has yet to be compared with the shortest that TCP has seen.
    newcomer: Option<FlowId>,
    shortest_trip: Duration,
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
            scheduler: Scheduler::default(),
            loss: LossDetector::default(),
            budget,
            share: Share::default(),
            report: Report::default(),
            report_at: Time::ZERO,
            rails,
            max_flows,
            wanted: 1,
            wants_spare: false,
            next_spare: Backoff::default(),
            in_doubt: false,
            newcomer: None,
            shortest_trip: Duration::MAX,
            unacknowledged: None,
            news_at: Time::ZERO,
            asked_at: None,
            posted_at: None,
        }
    }

    pub fn waiting_for(&self) -> Wait {
        match (self.queue.done < self.queue.posted(), self.queue.waits_for_receive()) {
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
        self.unacknowledged = (!self.loss.cpu_bound && self.queue.can_finish_early())
            .then(|| self.unacknowledged.filter(|it| it.0 == oldest).unwrap_or((oldest, now)));
        match self.unacknowledged {
            Some((_, since)) => Some(since + COPY_AFTER),
            None => self.queue.has_undelivered().then(|| now + self.loss.probe_timeout()),
        }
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
        let mut needs_review = self.in_doubt || flow.outbox.is_benched();
        if let Some(delivery) = delivery.map_err(Failure::Violation)? {
            let sustained =
                flow.outbox.estimate.sustained_rate(delivery.bytes, epoch(self.loss.round_trip), now);
            self.report.fastest = self.report.fastest.max(sustained.unwrap_or(0.0));
            self.budget.handle_delivered(delivery.bytes);
            self.loss.handle_delivery(flow, delivery, now);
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
        self.newcomer = handshake.map(|_| id);
        let rail = flow.rail;
        if std::mem::take(&mut self.wants_spare) {
            flows.send(id, Frame::Probe { filler: MIN_CHUNK }, self.queue.features, now);
        }
        self.arrange(flows, rail);
    }

    pub fn handle_closed(&mut self, flow: Flow) {
        // An answer may have been lost with it.
        self.asked_at = None;
        flow.outbox.dissolve(&mut self.queue);
    }

    /// Gives up the sends that are not done. A flow with a frame of theirs must be reset: the
    /// rest of that frame cannot be read any more, and the receiver would take padding for data.
    pub fn abandon(&mut self, flows: &mut Flows) {
        self.queue.abandon();
        while let Some(id) =
            flows.find(|flow| flow.outbox.chunks().any(|it| self.queue.is_abandoned(it.message)))
        {
            self.discard(flows, id);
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
        self.loss.cpu_bound = host.cpu_bound();
        self.update_share(host, now);
        if self.unacknowledged.take_if(|(_, since)| now >= *since + COPY_AFTER).is_some() {
            while self.queue.can_finish_early() && self.queue.finish_early() {}
        }
        (0..self.rails).for_each(|rail| self.arrange(flows, rail));
        let mut findings = self.loss.review(flows, &mut self.queue, host, now);
        self.in_doubt = findings.in_doubt;
        self.wants_spare &= findings.all_stuck;
        if findings.all_stuck && now >= self.next_spare.not_before && !self.budget.is_well_used(now) {
            self.wants_spare = true;
            self.next_spare.wait(self.loss.patience(), now);
        }
        (0..self.rails).for_each(|rail| paths::select(flows, rail, self.wanted));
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

    fn update_share(&mut self, host: &impl Host, now: Time) {
        if let Some(trip) = self.newcomer.take().and_then(|id| host.min_round_trip(id)) {
            self.shortest_trip = self.shortest_trip.min(trip);
            let queued = trip > 2 * self.shortest_trip + COPY_AFTER;
            self.report.queued = Some(queued && self.report.queued.unwrap_or(true));
        }
        if now >= self.report_at && self.share.is_busy() {
            let epoch = epoch(self.loss.round_trip);
            self.report_at = now + epoch / 4;
            self.budget.update(&mut self.share, std::mem::take(&mut self.report), epoch, host, now);
            self.scheduler.peak_rate = self.share.peak_rate;
        }
        let needs_few = self.is_idle(now) || host.spare_flows() < 0;
        self.wanted =
            if needs_few { 1 } else { self.share.flows.clamp(1, self.max_flows.max(1)).div_ceil(self.rails) };
    }

    fn arrange(&mut self, flows: &mut Flows, rail: usize) {
        // A flow that was slow once gets no chunks, and so no chance to show that it has recovered.
        let stale = self.posted_at.unwrap_or_default().saturating_sub(2 * self.loss.patience());
        let latest = flows.iter().map(|flow| flow.outbox.used_at).max().unwrap_or_default();
        for flow in flows
            .iter_mut()
            .filter(|flow| flow.outbox.used_at < stale.min(latest.saturating_sub(2 * self.loss.patience())))
        {
            flow.outbox.estimate.forget_rate();
        }
        paths::select(flows, rail, self.wanted);
        paths::share_typical_rate(flows, rail);
        self.loss.round_trip = paths::round_trip(flows).unwrap_or(self.loss.round_trip);
        self.scheduler.round_trip = self.loss.round_trip;
    }

    fn close_flows(&mut self, flows: &mut Flows, host: &impl Host, tally: &mut Tally, now: Time) {
        if flows.iter().any(|flow| flow.outbox.is_active()) {
            while let Some(id) = flows.find(|flow| paths::is_condemned(flow, now)) {
                tally.replacements += 1;
                self.loss.handle_replaced();
                self.next_spare = Backoff::default();
                self.discard(flows, id);
            }
        } else if let Some(flow) = flows.iter_mut().find(|flow| flow.is_open() && !flow.silent) {
            flow.outbox.standing = Standing::Active;
        }
        let at_once = self.is_idle(now) || host.spare_flows() < 0;
        let unused_since = self.posted_at.unwrap_or_default().saturating_sub(UNUSED_AFTER);
        while let Some(id) = flows.find(|flow @ Flow { outbox, .. }| {
            let is_spare =
                flow.is_open() && outbox.standing == Standing::Standby && outbox.chunks().next().is_none();
            is_spare && (at_once || outbox.used_at < unused_since)
        }) {
            self.discard(flows, id);
        }
    }

    fn is_idle(&self, now: Time) -> bool {
        !self.queue.has_undelivered() && self.posted_at.is_none_or(|at| now >= at + IDLE_AFTER)
    }

    /// How many flows should be dialled on a rail, and whether the rail can do without them.
    pub fn missing(&self, flows: &Flows, rail: usize, is_open: bool, now: Time) -> (usize, bool) {
        let usable = paths::usable(flows, rail, now);
        let wanted = if self.is_idle(now) || !is_open { 0 } else { self.wanted };
        (wanted.saturating_sub(usable).max(self.wants_spare.into()), usable > 0)
    }

    pub fn may_dial(&self, host: &impl Host, now: Time) -> bool {
        (self.wants_spare || host.spare_flows() > 0) && self.budget.may_dial(now)
    }

    fn discard(&mut self, flows: &mut Flows, id: FlowId) {
        if let Some(flow) = flows.close(id, false) {
            self.handle_closed(flow);
        }
    }
}
