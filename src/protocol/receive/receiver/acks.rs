//! Counts what arrives, and acknowledges it when and where the sender asks, and never otherwise.

use super::{Receiver, Slot};
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::flow_id::{FlowId, FlowSet};
use crate::protocol::host::Region;
use crate::protocol::pool::Block;
use crate::protocol::tally::Tally;
use crate::protocol::wire::frame::{Ack, Frame, MAX_FAN_IN};
use crate::protocol::wire::handshake::Role;

/// A flow that has asked for an acknowledgement.
#[derive(Clone, Copy, Debug)]
pub(super) struct Asker {
    flow: FlowId,
    is_aside: bool,
}

/// Answers a sender that is blocked.
pub(super) fn announce_post(flows: &mut Flows) {
    flows.each(|flow, dirty| {
        if std::mem::take(&mut flow.inbox.awaits_post) {
            flow.inbox.acks_due.insert(flow.id);
            dirty.insert(flow.id);
        }
    });
}

impl<R: Region> Receiver<R> {
    /// Takes a sender's frame. A chunk is intact, in its buffer or in `block`, or else is not missing.
    pub fn handle_frame(
        &mut self,
        flows: &mut Flows,
        id: FlowId,
        frame: &Frame,
        block: Option<Block>,
        tally: &mut Tally,
    ) {
        let Some(flow) = flows.get_mut(id) else { return };
        flow.inbox.frames += 1;
        flow.inbox.bytes += frame.payload() as u64;
        match *frame {
            Frame::Data { chunk, wire_len, .. } => self.handle_chunk(flow, chunk, wire_len, block, tally),
            Frame::Blocked { posted } => flow.inbox.awaits_post |= self.posted <= posted,
            Frame::Return => (self.return_flow, flow.inbox.is_return) = (Some(id), true),
            _ => {}
        }
        // Its own acknowledgement is the last on a return flow that has come to carry chunks.
        if frame.chunk().is_some() && std::mem::take(&mut flow.inbox.is_return) {
            flow.inbox.acks_due = FlowSet::default();
            self.return_flow.take_if(|it| *it == id);
            self.answer(Asker { flow: id, is_aside: false }, flows);
        }
        let ask = frame.ask();
        let asker = Asker { flow: id, is_aside: ask.is_aside };
        let awaited =
            frame.chunk().filter(|it| ask.when_whole && it.message >= self.received && !self.stopped);
        if let Some(chunk) = awaited {
            self.slot(chunk.message).asker = Some(asker);
        }
        if ask.at_once || (ask.when_whole && awaited.is_none()) {
            self.answer(asker, flows);
        }
        // Another thread may write an acknowledgement before this one has finished its read.
        while let Some(Slot { is_whole: true, asker, .. }) =
            self.slots.get((self.received - self.done) as usize)
        {
            asker.inspect(|&asker| self.answer(asker, flows));
            self.received += 1;
        }
    }

    fn answer(&self, asker: Asker, flows: &mut Flows) {
        let carrier = if asker.is_aside { self.return_flow } else { Some(asker.flow) };
        if let Some(Flow { id, inbox, .. }) = carrier.and_then(|id| flows.get_mut(id)) {
            inbox.acks_due.insert(asker.flow);
            let id = *id;
            flows.dirty.insert(id);
        }
    }

    /// The next frame to write. An acknowledgement is made as late as possible, so that it is the newest.
    pub fn poll_frame(&self, flows: &mut Flows, id: FlowId) -> Option<Frame> {
        let frame = loop {
            let Flow { inbox, blocked, .. } = flows.get_mut(id)?;
            // One that cannot be written yet must not be followed by more.
            let Some(slot) = (!*blocked).then(|| inbox.acks_due.pop()).flatten() else {
                break inbox.bye_due.take()?;
            };
            if let Some(asker) = flows.in_slot(slot) {
                break Frame::Ack(Ack {
                    aside_for: (asker.id != id).then(|| asker.name(Role::Receiver)),
                    frames: asker.inbox.frames,
                    received: self.received,
                    posted: self.posted,
                    has_spare_time: std::mem::take(&mut asker.inbox.was_idle) && self.decompresses,
                    fan_in: self.budget.fan_in().min(MAX_FAN_IN.into()) as u8,
                });
            }
        };
        flows.get_mut(id)?.inbox.unwritten += 1;
        Some(frame)
    }
}
