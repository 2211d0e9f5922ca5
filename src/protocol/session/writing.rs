//! What a flow's writer asks of the endpoint, and tells it. Each write ends with [`Endpoint::handle_write`].

use std::time::Duration;

use super::{Endpoint, Side};
use crate::protocol::flow::Stage;
use crate::protocol::flow_id::FlowId;
use crate::protocol::host::{Region, Time};
use crate::protocol::send::queue::Source;
use crate::protocol::send::sender::Sender;
use crate::protocol::wire::frame::{Chunk, Frame};

impl<R: Region> Endpoint<R> {
    /// The next frame of an open flow, and whether to try compressing it.
    pub(in crate::protocol) fn poll_frame(&mut self, id: FlowId) -> Option<(Frame, bool)> {
        match &mut self.side {
            Side::Receiver(receiver) => Some((receiver.poll_frame(&mut self.flows, id)?, false)),
            Side::Sender(sender) => {
                let flow = self.flows.get_mut(id)?;
                let frame = flow.outbox.take()?;
                Some((frame, frame.chunk().is_some_and(|chunk| sender.should_compress(&chunk, flow))))
            }
        }
    }

    /// Whether a flow that awaits its welcome should write something, for TCP to show if the path is dead.
    pub(in crate::protocol) fn poll_nudge(&mut self, id: FlowId) -> bool {
        self.flows.get_mut(id).is_some_and(|flow| std::mem::take(&mut flow.outbox.nudge_due))
    }

    /// The bytes of a chunk that an open flow has taken; `None` if the receiver has them. A
    /// [`Source::Buffer`] is pinned until [`unpin_source`](Self::unpin_source).
    pub(in crate::protocol) fn source(&mut self, chunk: &Chunk) -> Option<Source<R>> {
        let Side::Sender(sender) = &mut self.side else { return None };
        let source = sender.queue.borrow(chunk)?;
        self.pins += usize::from(matches!(source, Source::Buffer(_)));
        Some(source)
    }

    /// A message that was `zero_copied` is done only when the receiver has it, and would drop whatever
    /// else the kernel sends of it.
    pub(in crate::protocol) fn unpin_source(&mut self, chunk: &Chunk, zero_copied: bool) {
        self.pins -= 1;
        if let Side::Sender(sender) = &mut self.side {
            sender.queue.unpin(chunk.message, zero_copied);
        }
    }

    pub(in crate::protocol) fn handle_compressed(&mut self, chunk: &Chunk, wire_len: u32, took: Duration) {
        if let Side::Sender(sender) = &mut self.side {
            sender.compressor.handle_tried(chunk.len, wire_len, took);
            self.tally.saved_bytes += u64::from(chunk.len - wire_len);
        }
    }

    /// Notes that the flow's next frame is with the kernel, as `size` bytes.
    pub(in crate::protocol) fn handle_written(&mut self, id: FlowId, size: usize) {
        match (&mut self.side, self.flows.get_mut(id)) {
            (Side::Sender(sender), Some(flow)) => sender.handle_written(flow, size),
            (Side::Receiver(_), Some(flow)) => flow.inbox.unwritten -= 1,
            (_, None) => {}
        }
    }

    /// Ends a write of `count` bytes, after which the kernel has `unsent` bytes of whole frames to send.
    pub(in crate::protocol) fn handle_write(
        &mut self,
        id: FlowId,
        count: usize,
        unsent: usize,
        is_full: bool,
        began: Time,
        now: Time,
    ) {
        if let Some(flow) = self.flows.get_mut(id) {
            flow.blocked = is_full;
            flow.tcp_written += count as u64;
            if count > 0 && matches!(flow.stage, Stage::Dialing { .. }) {
                flow.stage = Stage::Greeting;
            }
            if let Side::Sender(sender) = &mut self.side {
                sender.handle_unsent(flow, unsent, now.saturating_sub(began));
            }
            if flow.is_open() && (flow.outbox.has_untaken() || flow.inbox.has_unsaid()) {
                self.flows.dirty.insert(id);
            }
        }
        self.settle(Ok(()), now);
    }

    /// Whether a send is waiting for this flow's kernel to send all that it holds.
    pub(in crate::protocol) fn awaits_drain(&self, id: FlowId) -> bool {
        self.flows.get(id).is_some_and(Sender::<R>::awaits_drain)
    }
}
