//! Takes in what a flow has brought, and hands each frame to the sender or the receiver.

use super::{Endpoint, Life, Side};
use crate::protocol::failure::Failure;
use crate::protocol::features::Features;
use crate::protocol::flow::{Loss, Stage};
use crate::protocol::flow_id::FlowId;
use crate::protocol::frame::{Frame, Welcome};
use crate::protocol::host::{Region, Time};
use crate::protocol::limits::HEADER_BYTES;
use crate::protocol::transfer::ReadPlan;

/// Room for the acknowledgements that can gather between two polls.
const ACK_STAGING: usize = 64 * HEADER_BYTES;

impl<R: Region> Endpoint<R> {
    /// Plans a read. If this returns a plan, [`handle_read`](Self::handle_read) must follow.
    /// If not, the flow is parked, or another read is out and the driver asks again after that.
    pub fn poll_read(&mut self, id: FlowId) -> Option<ReadPlan<R>> {
        let flow = self.flows.get_mut(id).filter(|flow| !flow.reading)?;
        let plan = match &mut self.side {
            Side::Sender(_) => ReadPlan::staged(ACK_STAGING),
            Side::Receiver(receiver) => receiver.plan_read(flow)?,
        };
        flow.reading = true;
        self.lent += usize::from(plan.pinned.is_some());
        Some(plan)
    }

    /// Takes what a read brought: `direct` bytes in the plan's buffer, and then `staged`.
    pub fn handle_read(&mut self, id: FlowId, plan: ReadPlan<R>, direct: usize, staged: &[u8], now: Time) {
        self.lent -= usize::from(plan.pinned.is_some());
        if let Side::Receiver(receiver) = &mut self.side {
            receiver.unpin(&plan);
        }
        if let Some(flow) = self.flows.get_mut(id) {
            flow.reading = false;
            if direct + staged.len() > 0 {
                (flow.heard, flow.silent) = (now, false);
            }
            if let Side::Receiver(receiver) = &mut self.side {
                receiver.handle_placed(flow, direct);
            }
        }
        let result = self.parse(id, staged, now);
        if let Side::Receiver(receiver) = &mut self.side {
            receiver.finish_read(&mut self.flows, id, &mut self.tally);
        }
        self.settle(result, now);
    }

    fn parse(&mut self, id: FlowId, mut input: &[u8], now: Time) -> Result<(), Failure> {
        while !input.is_empty()
            && let Some(flow) = self.flows.get_mut(id)
        {
            if let Side::Receiver(receiver) = &mut self.side
                && flow.inbox.in_payload()
            {
                receiver.handle_payload(flow, &mut input, &mut self.tally);
                continue;
            }
            let Some(header) = flow.take_header(&mut input) else { break };
            if !flow.is_open() {
                self.handle_welcome(id, &header, now)?;
                continue;
            }
            let features = Features::used_in(&header);
            if !self.offered.contains(features) {
                return Err(Failure::Violation("a feature that was not offered"));
            }
            match (&mut self.side, Frame::decode(&header).map_err(Failure::Violation)?) {
                (
                    Side::Receiver(receiver),
                    frame @ (Frame::Data(_) | Frame::Seal { .. } | Frame::Probe { .. }),
                ) => {
                    // Parsing goes on, so that the flow stays in step and can carry the farewell.
                    if let Err(failure) = receiver.handle_frame(flow, frame, features) {
                        receiver.finish_read(&mut self.flows, id, &mut self.tally);
                        self.fail(failure, now);
                    }
                }
                (Side::Sender(sender), Frame::Ack(ack)) => {
                    if sender.handle_ack(&mut self.flows, id, ack, &mut self.tally, now)? {
                        self.wake_by(now);
                    }
                }
                (side, Frame::Bye { received, oversize }) => {
                    match side {
                        Side::Sender(sender) => sender.handle_counts(received, 0, &mut self.tally, now)?,
                        Side::Receiver(receiver) => {
                            receiver.finish_read(&mut self.flows, id, &mut self.tally)
                        }
                    }
                    self.failure.get_or_insert(oversize.map_or(Failure::PeerClosed, Failure::Oversize));
                    if !matches!(self.life, Life::Answering { .. }) {
                        self.life = Life::Answering { flow: id, since: now };
                    }
                }
                _ => return Err(Failure::Violation("a frame meant for the other direction")),
            }
        }
        Ok(())
    }

    fn handle_welcome(&mut self, id: FlowId, header: &[u8; HEADER_BYTES], now: Time) -> Result<(), Failure> {
        let stranded = self.flows.is_stranded();
        match (Welcome::decode(header), self.flows.get_mut(id)) {
            (Some(Welcome::Admitted { queue }), Some(flow)) => {
                (flow.stage, flow.queue) = (Stage::Open, Some(queue));
                let (rail, handshake) = (flow.rail, now.saturating_sub(flow.born));
                if let Side::Sender(sender) = &mut self.side {
                    sender.queue.features = self.offered.agreed_with(header);
                }
                self.opened(id, rail, Some(handshake), now);
            }
            (Some(Welcome::Incompatible { oldest, newest }), _) => {
                return Err(Failure::Incompatible { oldest, newest });
            }
            (Some(Welcome::UnknownToken), _) if stranded => return Err(Failure::PeerClosed),
            _ => self.handle_loss(id, Loss::Refused, now),
        }
        Ok(())
    }
}
