//! What the receiver keeps for each flow.

use crate::protocol::flow_id::FlowSet;
use crate::protocol::wire::frame::Frame;

#[derive(Debug, Default)]
pub(in crate::protocol) struct Inbox {
    /// Frames that arrived intact, and their payload.
    pub frames: u64,
    pub bytes: u64,
    /// The part of that payload which had arrived on another flow.
    pub discarded: u64,
    pub was_reset: bool,
    /// Its next message has no receive yet, and waits in the socket.
    pub parked: bool,
    /// Since the last acknowledgement, a read has left the socket empty while no other flow was waiting.
    pub was_idle: bool,
    /// The flows whose acknowledgements it is to carry: its own, and any that asked aside.
    pub acks_due: FlowSet,
    /// The sender is blocked, and has asked on it to hear of the next receive.
    pub awaits_post: bool,
    /// The sender has offered it as the return flow, and sent no chunk on it since.
    pub is_return: bool,
    pub bye_due: Option<Frame>,
    /// Frames that its writer has taken and not yet written.
    pub unwritten: usize,
}

impl Inbox {
    pub fn has_unsaid(&self) -> bool {
        !self.acks_due.is_empty() || self.bye_due.is_some() || self.unwritten > 0
    }
}
