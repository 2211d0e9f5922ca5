//! One end of a comm: joins flows, dialling and liveness to a sender or a receiver.

mod closing;
mod dialer;
mod liveness;
mod reading;
mod timers;
mod writing;

#[cfg(test)]
pub(super) mod tests;

use std::sync::Arc;
use std::time::Duration;

use self::dialer::Dialer;
use self::liveness::Liveness;
use super::copy::{Copied, CopyJob};
use super::failure::{Failure, Symptom};
use super::flow::{Action, Flow, Flows, Loss, Stage};
use super::flow_id::FlowId;
use super::host::{Region, Time};
use super::receive::receiver::Receiver;
use super::send::budget::FlowBudget;
use super::send::compression::Compression;
use super::send::path_mtu::PeerHost;
use super::send::sender::Sender;
use super::tally::{FlowReport, Tally, Wait};
use super::wire::handshake::Role;

/// A flow makes way for a new one only if it has been quiet for longer than TCP delays an acknowledgement.
const QUIET_AFTER: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct Setup {
    pub role: Role,
    /// How many pairs of interfaces join it to the peer.
    pub rails: usize,
    pub max_flows: usize,
    /// How long the peer may be unreachable with work pending; `None` is for ever.
    pub timeout: Option<Duration>,
    pub compression: Compression,
    /// The peer's address is this host's own, so no firewall that is still starting lies between.
    pub is_on_this_host: bool,
    /// For the jitter of its dials.
    pub seed: u64,
    /// What it shares with the process's other comms on its interface, and with those to its peer's host.
    pub budget: Arc<FlowBudget>,
    pub peer_host: Arc<PeerHost>,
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
    /// Delivers what it owes, then says Bye and waits for the peer's.
    Closing {
        since: Time,
    },
    /// The peer said Bye on this flow, and the answer is being written.
    Answering {
        flow: FlowId,
        since: Time,
    },
    Over,
}

/// After any change, the driver drains [`poll_action`](Self::poll_action), [`poll_ready`](Self::poll_ready)
/// and [`poll_copy`](Self::poll_copy), and arms [`poll_timeout`](Self::poll_timeout).
#[derive(Debug)]
pub struct Endpoint<R> {
    side: Side<R>,
    flows: Flows,
    dialer: Dialer,
    liveness: Liveness,
    timeout: Option<Duration>,
    life: Life,
    has_connected: bool,
    is_on_this_host: bool,
    symptom: Option<Symptom>,
    failure: Option<Failure>,
    tally: Tally,
    deadline: Option<Time>,
    /// Reads, writes and copies in progress that use a caller's buffer.
    pins: usize,
}

impl<R: Region> Endpoint<R> {
    /// A sender dials at its first timeout. A receiver is made when its first flow arrives.
    pub fn new(setup: Setup, now: Time) -> Self {
        let Setup { role, rails, max_flows, timeout, compression, is_on_this_host, seed, budget, peer_host } =
            setup;
        let (side, life) = match role {
            Role::Sender => {
                let sender = Sender::new(rails, max_flows, compression, budget, peer_host);
                (Side::Sender(Box::new(sender)), Life::Connecting)
            }
            Role::Receiver => {
                (Side::Receiver(Box::new(Receiver::new(compression != Compression::Off, budget))), Life::Open)
            }
        };
        let mut liveness = Liveness::default();
        liveness.rest(now);
        Self {
            side,
            flows: Flows::default(),
            dialer: Dialer::new(rails, seed),
            liveness,
            timeout,
            life,
            has_connected: false,
            is_on_this_host,
            symptom: None,
            failure: None,
            tally: Tally::default(),
            deadline: (life == Life::Connecting).then_some(now),
            pins: 0,
        }
    }

    /// Posts a send or a receive, and returns its number. Requests are done in that order.
    pub fn post(&mut self, region: R, now: Time) -> u64 {
        let number = self.posted();
        if !self.has_work() {
            self.liveness.rest(now);
            self.symptom = self.symptom.filter(|_| self.failure.is_some());
        }
        let result = match &mut self.side {
            Side::Sender(sender) => {
                sender.post(region, now);
                Ok(())
            }
            Side::Receiver(receiver) => receiver.post(region, &mut self.flows),
        };
        if !self.flows.reach_peer() {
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

    /// The size of the newest message. A receive's own says little, since NCCL offers its whole slot.
    pub fn latest_size(&self) -> Option<usize> {
        match &self.side {
            Side::Sender(sender) => sender.queue.latest_size(),
            Side::Receiver(receiver) => Some(receiver.latest_size),
        }
    }

    /// Why the requests that are not done never will be. It waits for the pins to end, since one of them
    /// may still complete a request, and for the flows that could make more.
    pub fn failure(&self) -> Option<Failure> {
        let can_place = matches!(&self.side, Side::Receiver(receiver) if receiver.can_place());
        self.failure.filter(|_| self.pins == 0 && !can_place && !matches!(self.life, Life::Answering { .. }))
    }

    /// Whether a flow has ever opened, whatever has happened since.
    pub fn has_connected(&self) -> bool {
        self.has_connected
    }

    /// Whether some open flow reaches the peer.
    pub fn reaches_peer(&self) -> bool {
        self.flows.reach_peer()
    }

    pub fn has_flow(&self, id: FlowId) -> bool {
        self.flows.get(id).is_some()
    }

    /// Whether a flow is dialled only to hear whether the peer runs.
    pub fn is_ping(&self, id: FlowId) -> bool {
        self.flows.get(id).is_some_and(|flow| flow.is_ping)
    }

    /// Before a [`close`](Self::close) at which the buffers are still whole: asks for copies of the first
    /// sends that are not done, so that they arrive all the same.
    pub fn keep_pending_sends(&mut self) {
        if let (Side::Sender(sender), None) = (&mut self.side, self.failure) {
            sender.queue.keep_pending();
        }
    }

    /// Whether a copy is under way, whose send would be lost to a close.
    pub fn is_keeping_sends(&self) -> bool {
        matches!(&self.side, Side::Sender(sender) if sender.queue.is_keeping())
    }

    /// Makes [`owes_peer`](Self::owes_peer) count the sends that are under way, done or not.
    pub fn promise_delivery(&mut self) {
        if let Side::Sender(sender) = &mut self.side {
            sender.queue.promise_delivery();
        }
    }

    /// Abandons the requests that are not done, and starts to say Bye.
    /// Their buffers are free once [`has_pins`](Self::has_pins) is false.
    pub fn close(&mut self, now: Time) {
        if !self.has_work() {
            self.liveness.rest(now);
        }
        self.settle(Err(Failure::Abandoned), now);
    }

    pub fn has_pins(&self) -> bool {
        self.pins > 0
    }

    /// Whether the peer could lose something if this process ended now.
    pub fn owes_peer(&self) -> bool {
        match &self.side {
            Side::Sender(sender) => self.life != Life::Over && sender.queue.owes_receiver(),
            Side::Receiver(receiver) => {
                self.flows.iter().any(|flow| flow.is_open() && flow.inbox.has_unsaid())
                    || (receiver.received > 0 && matches!(self.life, Life::Closing { .. }))
            }
        }
    }

    /// Whether the endpoint has no flows and will never want one.
    pub fn is_over(&self) -> bool {
        self.life == Life::Over
    }

    /// Takes a flow that the peer dialled, with the rail and serial of its hello.
    pub fn handle_accepted(&mut self, rail: usize, serial: u32, now: Time) -> Option<FlowId> {
        if matches!(self.life, Life::Answering { .. } | Life::Over) {
            return None;
        }
        if self.flows.is_full() {
            self.drop_stalest(Time::MAX, now);
        }
        let rail = rail % self.dialer.rails();
        let id = self.flows.add(rail, Stage::Open, now);
        let flow = self.flows.get_mut(id)?;
        (flow.is_ping, flow.peers_serial) = (true, Some(serial));
        self.opened(id, rail, None, now);
        self.settle(Ok(()), now);
        self.flows.get(id).map(|flow| flow.id)
    }

    /// For want of descriptors, trades a flow that has gone quiet for a new one. Returns whether
    /// there is room.
    pub fn make_room(&mut self, now: Time) -> bool {
        !self.flows.reach_peer() || self.drop_stalest(now.saturating_sub(QUIET_AFTER), now)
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
        let Some(id) = stalest.map(|flow| flow.id) else { return false };
        self.handle_loss(id, Loss::Broken, now);
        true
    }

    /// Notes that a flow is dialled to a listener whose refusals may say nothing of the peer.
    pub fn handle_elsewhere(&mut self, id: FlowId) {
        self.flows.get_mut(id).into_iter().for_each(|flow| flow.is_elsewhere = true);
    }

    /// Notes that a flow could not be dialled, or that reading from it has ended.
    pub fn handle_loss(&mut self, id: FlowId, loss: Loss, now: Time) {
        let Some(flow) = self.flows.close(id, false) else { return };
        let is_stray = loss == Loss::Refused && flow.is_elsewhere && self.has_connected;
        let loss = if is_stray { Loss::Broken } else { loss };
        // A peer that is gone would have reset the others, so refusals beside them are a firewall's.
        let was_last = self.flows.find(Flow::is_open).is_none();
        let failure = self.dialer.handle_loss(&flow, loss, was_last, now);
        match &mut self.side {
            Side::Sender(sender) => {
                self.tally.replacements += u64::from(flow.is_open() && self.life == Life::Open);
                sender.handle_closed(flow, now);
            }
            Side::Receiver(receiver) => receiver.drop_claim(id),
        }
        self.wake_by(now);
        self.settle(failure.map_or(Ok(()), Err), now);
    }

    /// Notes that the kernel could not read or write a caller's buffer.
    pub fn handle_bad_buffer(&mut self, now: Time) {
        self.settle(Err(Failure::BadBuffer), now);
    }

    /// [`Action::Dial`] comes only of [`handle_timeout`](Self::handle_timeout).
    pub fn poll_action(&mut self) -> Option<Action> {
        self.flows.actions.pop_front()
    }

    /// A flow whose writer has something to do, or whose reader may go on after a parking.
    pub fn poll_ready(&mut self) -> Option<FlowId> {
        self.flows.pop_dirty()
    }

    /// If this returns a job, [`handle_copied`](Self::handle_copied) must follow.
    pub fn poll_copy(&mut self) -> Option<CopyJob<R>> {
        let job = match &mut self.side {
            Side::Sender(sender) if self.failure.is_none() => sender.poll_copy(&self.flows),
            Side::Sender(_) => None,
            Side::Receiver(receiver) => receiver.poll_placement().map(CopyJob::Place),
        };
        self.pins += usize::from(job.is_some());
        job
    }

    pub fn handle_copied(&mut self, copied: Copied, now: Time) {
        self.pins -= 1;
        match (&mut self.side, copied) {
            (Side::Sender(sender), Copied::Kept { message, block }) => {
                sender.queue.handle_kept(message, block)
            }
            (Side::Receiver(receiver), Copied::Placed(chunk)) => receiver.handle_placed(&chunk),
            _ => self.fail(Failure::Violation("a chunk that cannot be decompressed"), now),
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
        if let Side::Sender(sender) = &mut self.side {
            sender.handle_opened(&mut self.flows, id, handshake, now);
        }
        self.wake_by(now);
    }

    fn has_work(&self) -> bool {
        match (&self.side, self.life) {
            (_, Life::Over) => false,
            (Side::Sender(sender), Life::Open) => sender.queue.has_undelivered(),
            // A message that is only waiting to be copied to its buffer needs no peer.
            (Side::Receiver(receiver), Life::Open) => receiver.received < receiver.posted,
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
            Side::Sender(sender) => {
                sender.stop(now);
                (None, Wait::Nothing)
            }
            Side::Receiver(receiver) => {
                receiver.complete(&mut self.tally);
                let waiting = if running { receiver.waiting_for() } else { Wait::Nothing };
                receiver.report(waiting != Wait::Nothing);
                (receiver.review(&mut self.flows, now), waiting)
            }
        };
        self.tally.wait_for(waiting, now);
        if matches!(self.life, Life::Closing { .. } | Life::Answering { .. }) {
            self.say_bye(now);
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
    pub fn unconfirmed_bytes(&self) -> u64 {
        if let Side::Sender(sender) = &self.side { sender.queue.unconfirmed_bytes() } else { 0 }
    }

    pub fn flows(&self) -> impl Iterator<Item = FlowReport> {
        self.flows.iter().filter(|flow| flow.is_open()).map(|flow| FlowReport {
            id: flow.id,
            rail: flow.rail,
            bytes: flow.inbox.bytes + flow.outbox.acked,
            rate: flow.outbox.estimate.rate(),
            resent_bytes: flow.inbox.discarded + flow.outbox.resent_bytes,
            benched: flow.outbox.is_benched(),
        })
    }
}
