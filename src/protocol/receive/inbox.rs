//! What the receiver keeps for each flow.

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
    pub ack_due: bool,
    pub bye_due: Option<Frame>,
    /// Frames that its writer has taken and not yet written.
    pub unwritten: usize,
}

impl Inbox {
    pub fn has_unsaid(&self) -> bool {
        self.ack_due || self.bye_due.is_some() || self.unwritten > 0
    }

    pub(super) fn count(&mut self, payload: usize, wants_ack: bool) {
        self.frames += 1;
        self.bytes += payload as u64;
        self.ack_due |= wants_ack;
    }
}
