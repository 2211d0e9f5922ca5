//! What a flow's reader tells the endpoint, and asks of it. Each read ends with [`Endpoint::handle_read`].

use super::{Endpoint, Life, Side};
use crate::protocol::failure::Failure;
use crate::protocol::flow::{Loss, Stage};
use crate::protocol::flow_id::FlowId;
use crate::protocol::host::{Region, Time};
use crate::protocol::pool::Block;
use crate::protocol::receive::receiver::Landing;
use crate::protocol::wire::frame::{Chunk, Frame};
use crate::protocol::wire::handshake::Welcome;

const WRONG_DIRECTION: Failure = Failure::Violation("a frame meant for the other direction");

impl<R: Region> Endpoint<R> {
    /// Notes that a flow can carry no more answers, though it may still hold bytes to read.
    pub fn handle_reset(&mut self, id: FlowId) {
        // A flow that was reset is never parked again, so once is enough.
        if let Some(flow) = self.flows.get_mut(id).filter(|flow| !flow.inbox.was_reset) {
            flow.inbox.was_reset = true;
            self.flows.resume_reading();
        }
    }

    /// `None` stands for an answer from something other than the peer's Braid.
    pub(in crate::protocol) fn handle_welcome(&mut self, id: FlowId, welcome: Option<Welcome>, now: Time) {
        let reaches_peer = self.flows.reach_peer();
        match (welcome, self.flows.get_mut(id)) {
            (_, None) => {}
            (Some(Welcome::Admitted { queue }), Some(flow)) => {
                flow.stage = Stage::Open;
                flow.queue = Some(queue);
                flow.silent = false;
                let (rail, handshake) = (flow.rail, now.saturating_sub(flow.born));
                self.opened(id, rail, Some(handshake), now);
            }
            (Some(Welcome::WrongKey), _) if !self.has_connected => self.fail(Failure::WrongKey, now),
            (Some(Welcome::UnknownComm), Some(flow)) if !reaches_peer && !flow.is_elsewhere => {
                self.fail(Failure::PeerClosed, now)
            }
            _ => self.handle_loss(id, Loss::Refused, now),
        }
    }

    /// Where a chunk's payload goes. A [`Landing::Buffer`] is pinned until [`unpin_landing`](Self::unpin_landing).
    pub(in crate::protocol) fn landing(
        &mut self,
        id: FlowId,
        chunk: &Chunk,
        is_compressed: bool,
        has_memory: bool,
        now: Time,
    ) -> Landing<R> {
        let landing = match (&mut self.side, self.flows.get_mut(id)) {
            (_, None) => Ok(Landing::Nowhere),
            (Side::Receiver(receiver), Some(flow)) => {
                receiver.landing(flow, chunk, is_compressed, has_memory)
            }
            (Side::Sender(_), _) => Err(WRONG_DIRECTION),
        };
        self.pins += usize::from(matches!(landing, Ok(Landing::Buffer(_))));
        if !matches!(landing, Ok(Landing::Buffer(_) | Landing::Block { .. })) {
            // What arrived before it counts, and reading goes on, so that the flow can carry the Bye.
            self.settle(Ok(()), now);
        }
        landing.unwrap_or_else(|failure| {
            self.settle(Err(failure), now);
            Landing::Nowhere
        })
    }

    pub(in crate::protocol) fn unpin_landing(&mut self, id: FlowId) {
        self.pins -= 1;
        if let Side::Receiver(receiver) = &mut self.side {
            receiver.unpin(id, self.flows.get(id).is_some());
        }
    }

    /// Takes a frame whose header is good. A chunk is in its buffer or in `block`, unless it had no landing.
    pub(in crate::protocol) fn handle_frame(
        &mut self,
        id: FlowId,
        frame: Frame,
        block: Option<Block>,
        is_intact: bool,
        now: Time,
    ) {
        if !self.has_flow(id) {
            return;
        }
        let result = match (&mut self.side, frame) {
            // The sender pads a frame whose chunk it knows to have arrived, so only a missing one is judged.
            (Side::Receiver(receiver), Frame::Data { chunk, .. })
                if !is_intact && receiver.is_missing(&chunk) =>
            {
                return self.handle_damage(id, now);
            }
            (
                Side::Receiver(receiver),
                Frame::Data { .. } | Frame::Probe { .. } | Frame::Blocked { .. } | Frame::Return,
            ) => {
                receiver.handle_frame(&mut self.flows, id, &frame, block, &mut self.tally);
                Ok(())
            }
            (Side::Sender(sender), Frame::Ack(ack)) => {
                let needs_review = sender.handle_ack(&mut self.flows, id, ack, &mut self.tally, now);
                if needs_review == Ok(true) {
                    self.wake_by(now);
                }
                needs_review.map(|_| ())
            }
            (side, Frame::Bye { received, oversize }) => {
                let result = match side {
                    Side::Sender(sender) => sender.handle_counts(received, 0, &mut self.tally, now),
                    Side::Receiver(_) => Ok(()),
                };
                self.failure.get_or_insert(oversize.map_or(Failure::PeerClosed, Failure::Oversize));
                if !matches!(self.life, Life::Answering { .. }) {
                    self.life = Life::Answering { flow: id, since: now };
                }
                result
            }
            _ => Err(WRONG_DIRECTION),
        };
        if let Err(failure) = result {
            self.fail(failure, now);
        }
    }

    /// Nothing after damage can be trusted to be in step, so the flow is replaced and its chunks are resent.
    pub(in crate::protocol) fn handle_damage(&mut self, id: FlowId, now: Time) {
        self.tally.damaged_frames += u64::from(self.has_flow(id));
        self.handle_loss(id, Loss::Broken, now);
    }

    pub(in crate::protocol) fn handle_violation(&mut self, what: &'static str, now: Time) {
        self.settle(Err(Failure::Violation(what)), now);
    }

    /// Ends a read that brought `count` bytes.
    pub(in crate::protocol) fn handle_read(&mut self, id: FlowId, count: usize, is_idle: bool, now: Time) {
        if let Some(flow) = self.flows.get_mut(id) {
            flow.inbox.was_idle |= is_idle;
            if count > 0 {
                flow.heard = now;
                flow.silent = false;
            }
        }
        self.settle(Ok(()), now);
    }
}
