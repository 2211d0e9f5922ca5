//! One end of a comm: joins flows, dialling and liveness to a sender or a receiver.

mod closing;
mod reading;
mod timers;

use std::sync::Arc;
use std::time::Duration;

use super::dialer::Dialer;
use super::failure::{Failure, Symptom};
use super::features::Features;
use super::flow::{Action, Flow, Flows, Loss, Stage};
use super::flow_id::FlowId;
use super::frame::Welcome;
use super::handle::{Handle, Role, Trailer};
use super::host::{Region, Time};
use super::liveness::Liveness;
use super::pool::Pool;
use super::receive::receiver::Receiver;
use super::send::budget::FlowBudget;
use super::send::sender::Sender;
use super::tally::{FlowReport, Tally, Wait};
use super::transfer::Batch;

/// A sender replaces a flow for silence no sooner than this.
const QUIET_AFTER: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct Setup {
    /// This endpoint's own handle.
    pub card: Handle,
    /// How many pairs of interfaces join it to the peer.
    pub rails: usize,
    pub max_flows: usize,
    /// How long the peer may be unreachable with work pending; `None` is for ever.
    pub timeout: Option<Duration>,
}

/// What an endpoint offers its peer, and what it shares with the process's other endpoints.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub features: Features,
    /// One for each interface.
    pub budget: Arc<FlowBudget>,
    pub pool: Arc<Pool>,
    pub trailer: Trailer,
    /// The peer's address is this host's own, so no firewall that is still starting lies between.
    pub is_on_this_host: bool,
}

#[derive(Debug)]
enum Side<R> {
    Sender(Box<Sender<R>>),
    Receiver(Box<Receiver<R>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Life {
    /// A sender that has never had a flow.
    Connecting,
    Open,
    /// Delivers what it owes, then says farewell and waits for the peer's.
    Closing {
        since: Time,
    },
    /// The peer said farewell on this flow, and the answer is being written.
    Answering {
        flow: FlowId,
        since: Time,
    },
    Over,
}

/// After any `handle_*` call, [`post`](Self::post) or [`close`](Self::close), the driver drains
/// [`poll_action`](Self::poll_action) and [`poll_writable`](Self::poll_writable), and arms
/// [`poll_timeout`](Self::poll_timeout). Every plan it takes must be handed back.
#[derive(Debug)]
pub struct Endpoint<R> {
    side: Side<R>,
    flows: Flows,
    dialer: Dialer,
    liveness: Liveness,
    timeout: Option<Duration>,
    offered: Features,
    life: Life,
    has_connected: bool,
    is_on_this_host: bool,
    symptom: Option<Symptom>,
    failure: Option<Failure>,
    tally: Tally,
    deadline: Option<Time>,
    /// Plans that are out and pin a caller's buffer.
    lent: usize,
}

impl<R: Region> Endpoint<R> {
    /// A sender dials at its first timeout. A receiver is made when its first flow arrives.
    /// It offers no optional feature, and shares nothing with other endpoints.
    pub fn new(setup: &Setup, now: Time) -> Self {
        Self::with_options(setup, Options::default(), now)
    }

    /// The driver must also drain [`poll_resumed`](Self::poll_resumed), and may send a buffer without
    /// a copy only after [`Batch::mark_zero_copied`].
    pub fn with_options(setup: &Setup, options: Options, now: Time) -> Self {
        let Options { features, budget, pool, trailer, is_on_this_host } = options;
        let (side, life) = match setup.card.role {
            Role::Sender => {
                let sender = Sender::new(setup.rails, setup.max_flows, budget, pool);
                (Side::Sender(Box::new(sender)), Life::Connecting)
            }
            Role::Receiver => (Side::Receiver(Box::new(Receiver::new(pool))), Life::Open),
        };
        let mut liveness = Liveness::default();
        liveness.rest(now);
        Self {
            side,
            flows: Flows::default(),
            dialer: Dialer::new(&setup.card, &trailer, setup.rails),
            liveness,
            timeout: setup.timeout,
            offered: features,
            life,
            has_connected: false,
            is_on_this_host,
            symptom: None,
            failure: None,
            tally: Tally::default(),
            deadline: (life == Life::Connecting).then_some(now),
            lent: 0,
        }
    }

    /// Posts a send or a receive, and returns its number. Requests are done in that order.
    pub fn post(&mut self, region: R, now: Time) -> u64 {
        let number = self.posted();
        if !self.has_work() {
            self.liveness.rest(now);
            self.symptom.take_if(|_| self.failure.is_none());
        }
        let result = match &mut self.side {
            Side::Sender(sender) => {
                sender.post(region, now);
                Ok(())
            }
            Side::Receiver(receiver) => receiver.post(region, &mut self.flows, &mut self.tally),
        };
        if self.flows.is_stranded() {
            self.wake_by(now);
        }
        self.settle(result, now);
        number
    }

    pub fn posted(&self) -> u64 {
        match &self.side {
            Side::Sender(sender) => sender.queue.posted(),
            Side::Receiver(receiver) => receiver.posted,
        }
    }

    /// How many requests are done. Their buffers are never touched again.
    pub fn done(&self) -> u64 {
        match &self.side {
            Side::Sender(sender) => sender.queue.done,
            Side::Receiver(receiver) => receiver.done,
        }
    }

    /// The size of a receive that is done, and among the last [`MAX_REQUESTS`](super::MAX_REQUESTS).
    pub fn received_size(&self, number: u64) -> Option<usize> {
        match &self.side {
            Side::Sender(_) => None,
            Side::Receiver(receiver) => Some(receiver.size_of(number)),
        }
    }

    /// Why the requests that are not done never will be. It waits for the plans that are out,
    /// since one of them may still complete a request, and for the flows that could make more.
    pub fn failure(&self) -> Option<Failure> {
        self.failure.filter(|_| self.lent == 0 && !matches!(self.life, Life::Answering { .. }))
    }

    pub fn is_connected(&self) -> bool {
        self.life != Life::Connecting && self.failure.is_none()
    }

    /// Whether a flow has ever opened, whatever has happened since.
    pub fn has_connected(&self) -> bool {
        self.has_connected
    }

    /// Whether no open flow reaches the peer.
    pub fn is_stranded(&self) -> bool {
        self.flows.is_stranded()
    }

    /// Whether a flow is dialled only to hear whether the peer runs.
    pub(crate) fn is_ping(&self, id: FlowId) -> bool {
        self.flows.get(id).is_some_and(|flow| flow.is_ping)
    }

    /// Before a [`close`](Self::close) at which the buffers are still whole: copies the first sends
    /// that are not done, so that they arrive all the same.
    pub fn salvage(&mut self) {
        if let (Side::Sender(sender), None) = (&mut self.side, self.failure) {
            sender.queue.salvage();
        }
    }

    /// Makes [`owes_peer`](Self::owes_peer) count the sends that are under way, done or not.
    pub fn promise_delivery(&mut self) {
        if let Side::Sender(sender) = &mut self.side {
            sender.queue.promise_delivery();
        }
    }

    /// Abandons the requests that are not done, and starts the farewell.
    /// Their buffers are free once [`lends_buffers`](Self::lends_buffers) is false.
    pub fn close(&mut self, now: Time) {
        if !self.has_work() {
            self.liveness.rest(now);
        }
        self.settle(Err(Failure::Abandoned), now);
    }

    pub fn lends_buffers(&self) -> bool {
        self.lent > 0
    }

    /// Whether the peer could lose something if this process ended now.
    pub fn owes_peer(&self) -> bool {
        match &self.side {
            Side::Sender(sender) => self.life != Life::Over && sender.queue.owes_receiver(),
            Side::Receiver(receiver) => {
                let unsaid = |flow: &Flow| flow.is_open() && (flow.inbox.ack_due || !flow.control.is_empty());
                self.flows.iter().any(unsaid)
                    || (receiver.received > 0 && matches!(self.life, Life::Closing { .. }))
            }
        }
    }

    /// Whether the endpoint has no flows and will never want one.
    pub fn is_over(&self) -> bool {
        self.life == Life::Over
    }

    /// Takes a flow that the peer dialled, which arrives on receive queue `queue`.
    pub fn handle_accepted(&mut self, rail: usize, queue: u32, now: Time) -> Option<FlowId> {
        if matches!(self.life, Life::Answering { .. } | Life::Over) {
            return None;
        }
        if self.flows.is_full() {
            self.drop_stalest(Time::MAX, now);
        }
        let rail = rail % self.dialer.rails();
        let id = self.flows.add(
            rail,
            Stage::Open,
            &self.offered.offer_in(Welcome::Admitted { queue }.encode()),
            now,
        );
        self.flows.get_mut(id)?.is_ping = true;
        self.opened(id, rail, None, now);
        self.settle(Ok(()), now);
        self.flows.get(id).map(|flow| flow.id)
    }

    /// For want of descriptors, trades a flow that has gone quiet for a new one. Returns whether
    /// there is room.
    pub fn make_room(&mut self, now: Time) -> bool {
        self.flows.is_stranded() || self.drop_stalest(now.saturating_sub(QUIET_AFTER), now)
    }

    /// For want of descriptors, closes half of a receiver's flows. A sender sheds its own.
    pub fn shed(&mut self, now: Time) {
        if matches!(self.side, Side::Receiver(_)) {
            for _ in 0..self.flows.iter().count() / 2 {
                self.drop_stalest(Time::MAX, now);
            }
        }
    }

    fn drop_stalest(&mut self, unheard_since: Time, now: Time) -> bool {
        let stalest =
            self.flows.iter().filter(|flow| flow.heard <= unheard_since).min_by_key(|flow| flow.heard);
        stalest.map(|flow| flow.id).inspect(|&id| self.handle_loss(id, Loss::Broken, now)).is_some()
    }

    /// Notes that a flow could not be dialled, or that reading from it has ended.
    pub fn handle_loss(&mut self, id: FlowId, loss: Loss, now: Time) {
        let Some(flow) = self.flows.close(id, false) else { return };
        let failure = self.dialer.handle_loss(&flow, loss, self.flows.is_stranded(), now);
        if let Side::Sender(sender) = &mut self.side {
            self.tally.replacements += u64::from(flow.is_open() && self.life == Life::Open);
            sender.handle_closed(flow, now);
        }
        self.wake_by(now);
        self.settle(failure.map_or(Ok(()), Err), now);
    }

    /// Notes that a flow can carry no more answers, though it may still hold bytes to read.
    pub fn handle_reset(&mut self, id: FlowId) {
        // A flow that was reset is never parked again, so once is enough.
        if let Some(flow) = self.flows.get_mut(id).filter(|flow| !flow.inbox.was_reset) {
            flow.inbox.was_reset = true;
            self.flows.resume_reading();
        }
    }

    /// Notes that the kernel could not read or write a caller's buffer.
    pub fn handle_bad_buffer(&mut self, now: Time) {
        self.settle(Err(Failure::BadBuffer), now);
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.flows.actions.pop_front()
    }

    /// A flow on which to call [`poll_write`](Self::poll_write).
    pub fn poll_writable(&mut self) -> Option<FlowId> {
        self.flows.pop_dirty()
    }

    /// Whether a flow is not to be read until [`poll_resumed`](Self::poll_resumed) names it.
    pub fn is_parked(&self, id: FlowId) -> bool {
        self.flows.get(id).is_some_and(|flow| flow.inbox.parked)
    }

    pub fn poll_resumed(&mut self) -> Option<FlowId> {
        self.flows.pop_resumed()
    }

    /// Bytes of frames that a flow has yet to write.
    pub fn unwritten(&self, id: FlowId) -> usize {
        self.flows.get(id).map_or(0, |flow| flow.outbox.unwritten() as usize)
    }

    /// Whether all that a flow has to write is an acknowledgement that the sender can do without
    /// for a moment. The caller has receives pending, so it will be back to write it.
    pub fn can_wait(&self, id: FlowId) -> bool {
        match (&self.side, self.flows.get(id)) {
            (Side::Receiver(receiver), Some(flow)) => flow.control.is_empty() && receiver.ack_can_wait(flow),
            _ => false,
        }
    }

    /// Notes that a full socket has room again, or that a dial has ended.
    pub fn handle_writable(&mut self, id: FlowId) {
        if let Some(flow) = self.flows.get_mut(id) {
            flow.blocked = false;
            self.flows.dirty.insert(id);
        }
    }

    /// Plans a write. If this returns `true`, [`handle_written`](Self::handle_written) must follow.
    pub fn poll_write(&mut self, id: FlowId, batch: &mut Batch<R>) -> bool {
        batch.clear();
        let Some(flow) = self.flows.get_mut(id).filter(|flow| !flow.writing && !flow.blocked) else {
            return false;
        };
        if let Side::Receiver(receiver) = &mut self.side {
            receiver.prepare_write(flow);
        }
        batch.push_inline(&flow.control);
        batch.control = flow.control.len();
        if let Side::Sender(sender) = &mut self.side {
            sender.gather(flow, batch);
        }
        flow.writing = batch.size() > 0;
        self.lent += usize::from(batch.names_a_buffer());
        flow.writing
    }

    /// Notes that the first `count` bytes were written, and whether the socket is now `full`.
    /// A write that fails counts as full: what the peer wrote is still read, up to the error.
    pub fn handle_written(&mut self, id: FlowId, batch: &Batch<R>, count: usize, full: bool, now: Time) {
        self.lent -= usize::from(batch.names_a_buffer());
        let control = count.min(batch.control);
        if let Side::Sender(sender) = &mut self.side {
            sender.handle_written(self.flows.get_mut(id), batch, count - control);
        }
        if let Some(flow) = self.flows.get_mut(id) {
            flow.control.drain(..control);
            (flow.writing, flow.blocked) = (false, full);
            let connected = count > 0 && matches!(flow.stage, Stage::Dialing { .. });
            if connected {
                flow.stage = Stage::Greeting;
            }
            if !flow.control.is_empty() || flow.outbox.unwritten() > 0 || flow.inbox.ack_due {
                self.flows.dirty.insert(id);
            }
        }
        self.settle(Ok(()), now);
    }

    fn opened(&mut self, id: FlowId, rail: usize, handshake: Option<Duration>, now: Time) {
        self.dialer.handle_opened(rail);
        self.liveness.handle_opened(now);
        self.has_connected = true;
        if self.life == Life::Connecting {
            self.life = Life::Open;
        }
        match &mut self.side {
            Side::Sender(sender) => sender.handle_opened(&mut self.flows, id, handshake, now),
            Side::Receiver(receiver) => receiver.handle_opened(&mut self.flows, id),
        }
        self.wake_by(now);
    }

    fn has_work(&self) -> bool {
        match (&self.side, self.life) {
            (_, Life::Over) => false,
            (Side::Sender(sender), Life::Open) => sender.queue.has_undelivered(),
            (Side::Receiver(receiver), Life::Open) => receiver.done < receiver.posted,
            _ => true,
        }
    }

    fn wake_by(&mut self, at: Time) {
        self.deadline = Some(self.deadline.map_or(at, |deadline| deadline.min(at)));
    }

    /// Ends every event: acts on its failure, sends what it made possible, and sets the timer.
    fn settle(&mut self, result: Result<(), Failure>, now: Time) {
        if let Err(failure) = result {
            self.fail(failure, now);
        }
        let running = matches!(self.life, Life::Open | Life::Closing { .. });
        let (review_at, waiting) = match &mut self.side {
            Side::Sender(sender) if running => {
                (sender.pump(&mut self.flows, &mut self.tally, now), sender.waiting_for())
            }
            Side::Receiver(receiver) if running => {
                (receiver.review(&mut self.flows, now), receiver.waiting_for())
            }
            Side::Sender(sender) => {
                sender.stop(now);
                (None, Wait::Nothing)
            }
            Side::Receiver(_) => (None, Wait::Nothing),
        };
        self.tally.wait_for(waiting, now);
        if matches!(self.life, Life::Closing { .. } | Life::Answering { .. }) {
            self.say_farewell(now);
        }
        if self.has_work() {
            self.wake_by(self.liveness.next_check());
        }
        if let Some(at) = review_at.filter(|_| !self.is_over()) {
            self.wake_by(at);
        }
    }

    pub fn tally(&self, now: Time) -> Tally {
        self.tally.at(now)
    }

    /// What the tally lacks of the sends that are done, since it counts them when they are acknowledged.
    pub(crate) fn unconfirmed_bytes(&self) -> u64 {
        if let Side::Sender(sender) = &self.side { sender.queue.unconfirmed_bytes() } else { 0 }
    }

    pub fn flows(&self) -> impl Iterator<Item = FlowReport> {
        self.flows.iter().filter(|flow| flow.is_open()).map(|flow| FlowReport {
            id: flow.id,
            rail: flow.rail,
            bytes: flow.inbox.consumed + flow.outbox.acked,
            rate: flow.outbox.estimate.rate(),
            resent_bytes: flow.inbox.discarded + flow.outbox.resent_bytes,
            benched: flow.outbox.is_benched(),
        })
    }
}
