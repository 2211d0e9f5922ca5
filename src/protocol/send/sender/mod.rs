//! Joins a comm's queue of sends to its flows.

mod early;
mod return_flow;
mod review;

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use super::budget::{FlowBudget, Report, Share};
use super::compression::{Compression, Compressor};
use super::loss::LossDetector;
use super::path_delay::PathDelay;
use super::path_mtu::{HANDSHAKE_BYTES, PathMtu, PeerHost, size_of};
use super::paths;
use super::queue::Queue;
use super::scheduler::Scheduler;
use super::spare::Spare;
use crate::protocol::failure::Failure;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::flow_id::FlowId;
use crate::protocol::host::{Region, Time};
use crate::protocol::limits::{BULK, LONG_PATH};
use crate::protocol::tally::{Tally, Wait};
use crate::protocol::wire::frame::{Ack, Chunk, Frame};
use crate::protocol::wire::handshake::Role;

/// Well below the silence after which a spare flow is tried.
const LONE_REVIEW: Duration = Duration::from_millis(10);
/// A comm tells the interface what it has delivered at most this often.
const REPORT_EVERY: Duration = Duration::from_micros(200);
/// Flows that each fall short by the same losses add up, so a lossy long path gets this many.
const LOSSY_PATH_FLOWS: usize = 16;
/// More slow handshakes in a row than this point to a queue that all paths share, or to a busy peer.
const UNLUCKY_HANDSHAKES: usize = 4;

#[derive(Debug)]
pub(in crate::protocol) struct Sender<R> {
    pub queue: Queue<R>,
    pub path_mtu: PathMtu,
    pub compressor: Compressor,
    /// When a flow was last lost with data that has yet to arrive.
    pub data_lost_at: Option<Time>,
    /// Silent flows whose chunks were resent and have still not arrived, at the last review.
    stuck_flows: usize,
    /// How many of the latest flows, in a row, opened far more slowly than a working one answers.
    slow_handshakes: usize,
    scheduler: Scheduler,
    loss: LossDetector,
    spare: Spare,
    return_flow: Option<FlowId>,
    budget: Arc<FlowBudget>,
    share: Share,
    /// What the next [`Report`] will say of bytes and of writing, and when it is due.
    unreported: u64,
    leftover: u64,
    writing: Duration,
    report_at: Time,
    rails: usize,
    max_flows: usize,
    threads: usize,
    fan_in: usize,
    is_loss_limited: bool,
    /// How many flows each rail should have.
    wanted: usize,
    path: PathDelay,
    in_doubt: bool,
    is_held_up: bool,
    held_up_at: Option<Time>,
    /// The receiver has owed news for longer than a probe's timeout, though TCP has delivered all it can.
    is_receiver_late: bool,
    /// When the receiver last had news, or the sender began to need some.
    news_at: Time,
    /// When a probe last asked for news, if there has been none since.
    asked_at: Option<Time>,
    posted_at: Option<Time>,
    /// When a send was last posted, or something large delivered.
    moved_at: Time,
}

impl<R: Region> Sender<R> {
    pub fn new(
        rails: usize,
        max_flows: usize,
        compression: Compression,
        budget: Arc<FlowBudget>,
        peer_host: Arc<PeerHost>,
    ) -> Self {
        Self {
            queue: Queue::new(),
            path_mtu: PathMtu::new(peer_host),
            compressor: Compressor::new(compression),
            data_lost_at: None,
            stuck_flows: 0,
            slow_handshakes: 0,
            scheduler: Scheduler::default(),
            loss: LossDetector::new(budget.clone()),
            spare: Spare::default(),
            return_flow: None,
            budget,
            share: Share::default(),
            unreported: 0,
            leftover: 0,
            writing: Duration::ZERO,
            report_at: Time::ZERO,
            rails,
            max_flows,
            threads: 1,
            fan_in: 0,
            is_loss_limited: false,
            wanted: 1,
            path: PathDelay::default(),
            in_doubt: false,
            is_held_up: false,
            held_up_at: None,
            is_receiver_late: false,
            news_at: Time::ZERO,
            asked_at: None,
            posted_at: None,
            moved_at: Time::ZERO,
        }
    }

    pub fn waiting_for(&self) -> Wait {
        // The receiver's count comes with acknowledgements, so it is stale while the network holds those up.
        match (self.queue.done < self.queue.posted(), self.queue.may_be_parked() && !self.is_held_up) {
            (false, _) => Wait::Nothing,
            (true, true) => Wait::Peer,
            (true, false) => Wait::Network,
        }
    }

    /// A flow's own round trip cannot say, since one that opens behind a standing queue measures that.
    pub fn is_on_long_path(&self) -> bool {
        self.path.shortest >= Some(LONG_PATH)
    }

    pub fn post(&mut self, region: R, now: Time) {
        if !self.queue.has_undelivered() {
            self.handle_news(now);
        }
        (self.posted_at, self.moved_at) = (Some(now), now);
        self.queue.post(region);
    }

    fn handle_news(&mut self, now: Time) {
        self.news_at = now;
        self.asked_at = None;
        self.is_receiver_late = false;
    }

    /// Hands out whatever can now be sent. Returns the latest that the next review may be.
    pub fn pump(&mut self, flows: &mut Flows, tally: &mut Tally, now: Time) -> Option<Time> {
        self.scheduler.asks_aside = self.may_ask_aside(flows, now);
        self.scheduler.schedule(&mut self.queue, flows, tally, now);
        self.queue.complete();
        if self.queue.waits_for_news() && self.asked_at.is_none() {
            self.ask_for_news(flows, now);
        }
        let wants_copy = self.wants_copy(flows);
        flows.each(|flow, dirty| {
            let awaits_drain = wants_copy && flow.outbox.has_unsent();
            if awaits_drain && !flow.outbox.awaits_drain {
                dirty.insert(flow.id);
            }
            flow.outbox.awaits_drain = awaits_drain;
        });
        // A wait for a receive says nothing of the interface. TCP also has nothing in flight while this host's
        // own queue is full, so that alone does not show one.
        let awaits_receive = self.is_receiver_late && self.queue.may_be_parked();
        let is_busy =
            self.queue.has_undelivered() && self.queue.bytes_under_way() > BULK as u64 && !awaits_receive;
        let is_working = |flow: &&Flow| flow.outbox.is_active() || flow.outbox.backlog() > BULK as u64;
        let allowed_before = self.share.flows.min(self.max_flows);
        self.report(if is_busy { flows.iter().filter(is_working).count() } else { 0 }, flows, now);
        if self.share.flows.min(self.max_flows) != allowed_before {
            return Some(now);
        }
        self.queue.has_undelivered().then(|| self.next_review(now))
    }

    /// Each review wakes a thread, and a lone flow has no sibling that could show it late.
    fn next_review(&self, now: Time) -> Time {
        let soonest = if self.scheduler.is_lone { now + LONE_REVIEW } else { now };
        self.loss.next_review(self.moved_at.max(self.news_at), now).max(soonest)
    }

    fn report(&mut self, working: usize, flows: &Flows, now: Time) {
        if working != self.share.working || ((working > 0 || self.unreported > 0) && now >= self.report_at) {
            let (delivered, round_trip) = (std::mem::take(&mut self.unreported), self.loss.round_trip);
            let backlog = if working > 0 { flows.iter().map(|flow| flow.outbox.backlog()).sum() } else { 0 };
            let report = Report {
                delivered,
                leftover: std::mem::take(&mut self.leftover),
                writing: std::mem::take(&mut self.writing),
                backlog,
                working,
                round_trip,
                threads: self.threads,
                least_flows: if self.is_loss_limited { LOSSY_PATH_FLOWS } else { 1 },
                min_round_trip: self.path.round_trip,
                fan_in: self.fan_in,
            };
            self.budget.update(&mut self.share, report, now);
            self.report_at = now + REPORT_EVERY;
        }
    }

    /// Takes the comm out of the interface's count, when it will send no more.
    pub fn stop(&mut self, now: Time) {
        self.queue.complete();
        self.report(0, &Flows::default(), now);
    }

    pub fn should_compress(&mut self, chunk: &Chunk, flow: &Flow) -> bool {
        self.compressor.should_try(chunk, flow.outbox.has_unsent(), &self.share, self.threads)
    }

    pub fn awaits_drain(flow: &Flow) -> bool {
        flow.outbox.awaits_drain
    }

    /// Sends a probe, unless an answer is coming anyway. The caller then asks again after that.
    fn ask_for_news(&mut self, flows: &mut Flows, now: Time) {
        let active = flows.iter().filter(|flow| flow.outbox.is_active());
        if active.clone().all(|flow| flow.outbox.awaited().is_none())
            && let Some(flow) = active.max_by_key(|flow| flow.heard)
        {
            let frame = self
                .queue
                .blocked_at()
                .map_or(Frame::Probe { filler: 0 }, |posted| Frame::Blocked { posted });
            flows.send(flow.id, frame, now);
            self.asked_at = Some(now);
        }
    }

    /// Notes that the writer's next frame is with the kernel, as `size` bytes.
    pub fn handle_written(&mut self, flow: &mut Flow, size: usize) {
        flow.outbox.handle_written(size as u64, &mut self.queue);
    }

    pub fn handle_unsent(&mut self, flow: &mut Flow, unsent: usize, took: Duration) {
        if self.share.working > 0 {
            self.writing += took;
        }
        flow.outbox.handle_unsent(unsent as u64, &mut self.queue);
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
        let named = |name| flows.find(|flow| flow.name(Role::Sender) == name);
        let Some(flow) = ack.aside_for.map_or(Some(id), named).and_then(|id| flows.get_mut(id)) else {
            return self.handle_counts(ack.received, ack.posted, tally, now).map(|()| false);
        };
        let (id, was_on_probation) = (flow.id, flow.outbox.is_on_probation());
        (flow.heard, flow.silent) = (now, false);
        let delivery = flow.outbox.handle_ack(&ack, &mut self.queue, now).map_err(Failure::Violation)?;
        self.fan_in = ack.fan_in.into();
        let acked = delivery.map_or(0, |delivery| delivery.bytes);
        let needs_review = self.in_doubt || was_on_probation || flow.outbox.is_benched();
        if let Some(delivery) = delivery {
            if delivery.bytes >= BULK as u64 {
                self.moved_at = now;
                self.path_mtu.handle_passed(flow);
                self.compressor.handle_ack(ack.has_spare_time);
            }
            self.loss.handle_delivery(flow, delivery, now);
            if flow.outbox.is_active() && flow.outbox.backlog() == 0 && self.queue.peek().is_none() {
                self.spare.handle_idle_flow();
            }
        }
        self.handle_counts(ack.received, ack.posted, tally, now)?;
        for flow in flows.iter_mut() {
            let bytes = flow.outbox.forget_received(&mut self.queue) + if flow.id == id { acked } else { 0 };
            if self.share.working > 0 {
                self.unreported += bytes;
                self.leftover += if flow.outbox.is_active() { 0 } else { bytes };
            }
        }
        Ok(needs_review)
    }

    pub fn handle_counts(
        &mut self,
        received: u64,
        posted: u64,
        tally: &mut Tally,
        now: Time,
    ) -> Result<(), Failure> {
        if self.queue.handle_counts(received, posted, tally).map_err(Failure::Violation)? {
            self.handle_news(now);
        }
        Ok(())
    }

    /// Notes a flow that has opened, after a handshake of two round trips if it was dialled.
    pub fn handle_opened(&mut self, flows: &mut Flows, id: FlowId, handshake: Option<Duration>, now: Time) {
        let is_stuck = |flow: &Flow| flow.silent && flow.outbox.backlog() > HANDSHAKE_BYTES;
        let others_are_stuck = flows.iter().any(is_stuck);
        let is_slow = handshake.is_some_and(|took| paths::has_quicker_sibling(flows, id, took / 2, now));
        self.slow_handshakes = if is_slow { self.slow_handshakes + 1 } else { 0 };
        // Hashing puts a share of new flows on bad paths too, and another dial costs less than a resend.
        let is_unwanted = self.share.paths_differ
            && !self.spare.is_wanted()
            && (1..=UNLUCKY_HANDSHAKES).contains(&self.slow_handshakes);
        let Some(flow) = flows.get_mut(id) else { return };
        // A peer that was paused took longer than its path.
        let longest = self.loss.patience().max(self.loss.round_trip);
        flow.outbox.estimate.round_trip = handshake.map(|took| (took / 2).min(longest));
        flow.outbox.used_at = now;
        let rail = flow.rail;
        if others_are_stuck || size_of(flow.packet_limit) > size_of(self.path_mtu.limit) {
            self.path_mtu.handle_probing();
            flows.send(id, Frame::Probe { filler: BULK as u32 }, now);
        } else if flow.is_ping && self.queue.may_be_parked() {
            // The receiver's answers may be caught in flows that a proxy swallows.
            flows.send(id, Frame::Probe { filler: 0 }, now);
        } else if is_unwanted && !flow.is_ping {
            self.discard(flows, id);
        }
        self.arrange(flows, rail);
    }

    pub fn handle_closed(&mut self, flow: Flow, now: Time) {
        if self.holds_data(&flow) || flow.outbox.is_on_probation() {
            self.data_lost_at = Some(now);
        }
        self.forget(flow);
    }

    fn forget(&mut self, flow: Flow) {
        // An answer may have been lost with it.
        self.asked_at = None;
        flow.outbox.dissolve(&mut self.queue);
    }

    fn holds_data(&self, flow: &Flow) -> bool {
        flow.outbox.chunks().any(|chunk| chunk.message >= self.queue.received)
    }

    /// Gives the caller's buffers back. A flow that needs one must be reset: the rest of its frame
    /// cannot be read any more, and the receiver would take padding for data.
    pub fn abandon(&mut self, flows: &mut Flows) {
        self.queue.abandon();
        self.discard_where(flows, |queue, flow| {
            flow.outbox.chunks().any(|it| queue.needs_buffer(it.message))
        });
    }

    fn discard_where(&mut self, flows: &mut Flows, is_unwanted: impl Fn(&Queue<R>, &Flow) -> bool) {
        while let Some(id) = flows.find(|flow| is_unwanted(&self.queue, flow)) {
            self.discard(flows, id);
        }
    }

    fn discard(&mut self, flows: &mut Flows, id: FlowId) {
        if let Some(flow) = flows.close(id, false) {
            self.forget(flow);
        }
    }
}
