//! The sending half. It drives all recovery: the receiver only answers.

mod gauge;
mod growth;
mod health;
mod messages;
mod outbox;
mod scheduler;
mod survey;

use std::cmp::Reverse;
use std::time::Duration;

use self::growth::Growth;
use self::health::{Health, MAX_PROBE_GAP};
use self::messages::Messages;
pub(super) use self::outbox::Outbox;
use self::outbox::Standing;
use self::scheduler::is_active;
use self::survey::Survey;
use super::flow::{Flow, Flows};
use super::frame::{Ack, Frame};
use super::tally::{Tally, Wait};
use super::{Batch, Failure, FlowId, Host, Region, Time};

/// A comm keeps its spare flows through any gap between training steps, but not much longer.
const IDLE_AFTER: Duration = Duration::from_secs(30);
/// How often an idle comm with spare flows checks whether the process needs them back.
const IDLE_REVIEW_GAP: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Sender<R> {
    messages: Messages<R>,
    health: Health,
    growth: Growth,
    rails: usize,
    /// Sent since a chunk last asked for an acknowledgement.
    unasked_bytes: usize,
    unasked_chunks: u64,
    /// When the receiver last had news, or the sender began to need some.
    news_at: Time,
    asked_at: Time,
    posted_at: Option<Time>,
}

impl<R: Region> Sender<R> {
    pub fn new(rails: usize, max_flows: usize) -> Self {
        Self {
            messages: Messages::new(),
            health: Health::default(),
            growth: Growth::new(rails, max_flows),
            rails,
            unasked_bytes: 0,
            unasked_chunks: 0,
            news_at: Time::ZERO,
            asked_at: Time::ZERO,
            posted_at: None,
        }
    }

    pub fn posted(&self) -> u64 {
        self.messages.posted()
    }

    pub fn done(&self) -> u64 {
        self.messages.done
    }

    pub fn has_undelivered(&self) -> bool {
        self.messages.has_undelivered()
    }

    /// Whether a send that was reported done has yet to arrive.
    pub fn owes_delivery(&self) -> bool {
        self.messages.received < self.messages.done
    }

    pub fn waiting_for(&self) -> Wait {
        match (self.done() < self.posted(), self.messages.is_starved()) {
            (false, _) => Wait::Nothing,
            (true, true) => Wait::Peer,
            (true, false) => Wait::Network,
        }
    }

    /// The latest that the next review may be, after a post or an acknowledgement.
    pub fn review_within(&self) -> Duration {
        self.health.patience()
    }

    pub fn post(&mut self, region: R, now: Time) {
        if !self.has_undelivered() {
            self.news_at = now;
        }
        self.posted_at = Some(now);
        self.messages.post(region);
    }

    /// Hands out whatever can now be sent.
    pub fn pump(&mut self, flows: &mut Flows, tally: &mut Tally, now: Time) {
        self.schedule(flows, tally, now);
        self.messages.complete();
    }

    pub fn gather(&mut self, flow: &Flow, batch: &mut Batch<R>) {
        flow.outbox.gather(&mut self.messages, batch);
    }

    pub fn handle_written(&mut self, flow: Option<&mut Flow>, batch: &Batch<R>, count: usize) {
        self.messages.unpin(batch);
        if let Some(flow) = flow {
            flow.outbox.handle_written(batch.start + count as u64, &mut self.messages);
        }
        self.messages.complete();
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
        let delivery = flow.outbox.handle_consumed(ack.consumed, &mut self.messages, now);
        if let Some(delivery) = delivery.map_err(Failure::Violation)? {
            if delivery.useful > 0 {
                self.growth.handle_delivered(delivery.useful, delivery.took, delivery.carried_large);
            }
            self.health.handle_delivery(flow, &delivery, now);
        }
        let needs_review = self.health.in_doubt || !is_active(flow) || flow.outbox.gauge.is_slow();
        self.handle_counts(ack.received, ack.posted, tally, now)?;
        flows.iter_mut().for_each(|flow| flow.outbox.forget_received(self.messages.received));
        Ok(needs_review)
    }

    pub fn handle_counts(
        &mut self,
        received: u64,
        credit: u64,
        tally: &mut Tally,
        now: Time,
    ) -> Result<(), Failure> {
        if self.messages.handle_counts(received, credit, tally).map_err(Failure::Violation)? {
            self.news_at = now;
        }
        Ok(())
    }

    /// Notes a flow that has opened, after a handshake of two round trips if it was dialled.
    pub fn handle_opened(&mut self, flows: &mut Flows, id: FlowId, handshake: Option<Duration>, now: Time) {
        if let Some(handshake) = handshake {
            self.health.sample_round_trip(handshake / 2, now);
        }
        health::share_typical_rates(flows);
        self.health.handle_opened(flows, id, now);
    }

    pub fn handle_closed(&mut self, flow: Flow) {
        flow.outbox.dissolve(&mut self.messages);
    }

    /// Gives up the sends that are not done. A flow with a frame of theirs must be reset: the
    /// rest of that frame cannot be read any more, and the receiver would take padding for data.
    pub fn abandon(&mut self, flows: &mut Flows) {
        self.messages.abandon();
        while let Some(id) = flows.find(|flow| {
            let mut frames = flow.outbox.entries().map(|entry| entry.frame);
            frames
                .any(|frame| matches!(frame, Frame::Data(chunk) if self.messages.is_abandoned(chunk.message)))
        }) {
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
        let nudge = self.nudge(flows, now);
        let health = self.health.review(flows, &mut self.messages, host, now);
        let serving = flows.iter().filter(|flow| self.serves(flow, now)).count();
        let growth = self.growth.review(serving, &mut Survey { flows, host }, now);
        // A condemned flow goes only when another works: until then it may be the first to recover.
        if flows.iter().any(is_active) {
            while let Some(id) = flows.find(|flow| self.health.is_condemned(flow, now)) {
                tally.replacements += 1;
                self.health.handle_given_up();
                self.discard(flows, id);
            }
        }
        for rail in 0..self.rails {
            self.retire_surplus(flows, rail, now);
        }
        while let Some(id) =
            flows.find(|flow| flow.outbox.standing == Standing::Retiring && flow.outbox.backlog() == 0)
        {
            self.discard(flows, id);
        }
        let idle = (flows.iter().count() > self.rails).then_some(now + IDLE_REVIEW_GAP);
        [nudge, health, growth, idle].into_iter().flatten().min()
    }

    /// Asks for news that should have come unasked: lazy acknowledgements, and credit.
    fn nudge(&mut self, flows: &mut Flows, now: Time) -> Option<Time> {
        if !self.has_undelivered() {
            return None;
        }
        let due = |sender: &Self| {
            let last = sender.asked_at.max(sender.news_at);
            last + (last - sender.news_at).max(sender.health.patience()).min(MAX_PROBE_GAP)
        };
        if now >= due(self) {
            self.asked_at = now;
            let mut answer_coming = false;
            flows.each(|flow, dirty| {
                if flow.outbox.backlog() > 0 && flow.outbox.awaited().is_none() {
                    health::probe(flow, 0, dirty, now);
                }
                answer_coming |= is_active(flow) && flow.outbox.backlog() > 0;
            });
            if !answer_coming {
                health::probe_an_idle_flow(flows, now);
            }
        }
        Some(due(self))
    }

    fn is_idle(&self, now: Time) -> bool {
        !self.has_undelivered() && self.posted_at.is_none_or(|at| now >= at + IDLE_AFTER)
    }

    fn wanted_on_each_rail(&self, now: Time) -> usize {
        if self.is_idle(now) { 1 } else { self.growth.wanted().div_ceil(self.rails) }
    }

    /// How many flows should be dialled on a rail.
    pub fn missing(&self, flows: &Flows, rail: usize, now: Time) -> usize {
        let wanted = if self.is_idle(now) { 0 } else { self.wanted_on_each_rail(now) };
        wanted.saturating_sub(flows.iter().filter(|flow| flow.rail == rail && self.serves(flow, now)).count())
    }

    /// Whether a flow counts towards the number wanted.
    fn serves(&self, flow: &Flow, now: Time) -> bool {
        let leaving = flow.outbox.standing == Standing::Retiring || self.health.is_condemned(flow, now);
        flow.is_open() && !flow.silent && !leaving
    }

    fn retire_surplus(&mut self, flows: &mut Flows, rail: usize, now: Time) {
        while let Some(surplus) = least_useful(flows, rail, self.wanted_on_each_rail(now)) {
            flows.each(|flow, dirty| {
                if flow.id == surplus {
                    flow.outbox.standing = Standing::Retiring;
                    if flow.outbox.backlog() > 0 {
                        health::probe(flow, 0, dirty, now);
                    }
                }
            });
        }
    }

    fn discard(&mut self, flows: &mut Flows, id: FlowId) {
        if let Some(flow) = flows.close(id, false) {
            self.handle_closed(flow);
        }
    }
}

/// The flow to drop if a rail has more than `wanted`. Those that stay are spread over the most
/// receive queues, and then the fastest.
fn least_useful(flows: &Flows, rail: usize, wanted: usize) -> Option<FlowId> {
    let peers = flows.iter().filter(|flow| flow.rail == rail && is_active(flow));
    peers.clone().nth(wanted)?;
    let crowding = |flow: &Flow| peers.clone().filter(|other| other.queue == flow.queue).count();
    let speed = |flow: &Flow| flow.outbox.measured_rate().unwrap_or(0.0) as u64;
    peers.clone().min_by_key(|flow| (Reverse(crowding(flow)), speed(flow))).map(|flow| flow.id)
}
