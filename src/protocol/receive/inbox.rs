//! What the receiver keeps for each flow.

use crate::protocol::frame::{Chunk, Frame};

#[derive(Debug, Default)]
pub(in crate::protocol) struct Inbox {
    /// The frame whose payload is being read, and how much of that is still to come.
    pub(super) current: Option<(Frame, usize)>,
    /// The last chunk is followed by a seal, as release 0.1.0's large ones are.
    pub(super) sealed: bool,
    /// The chunk whose payload has been read, and whose seal comes next.
    pub(super) before_seal: Option<Chunk>,
    pub was_reset: bool,
    /// Its next message has no receive yet, and waits in the socket.
    pub parked: bool,
    pub consumed: u64,
    pub discarded: u64,
    pub ack_due: bool,
    /// The sender has asked outright, and is timing the answer.
    pub(super) probed: bool,
    /// The last chunk was large, so the next is best read straight into its buffer.
    pub(super) bulk: bool,
}

impl Inbox {
    pub fn in_payload(&self) -> bool {
        self.current.is_some()
    }

    /// Release 0.1.0 resets a flow before an abort gives buffers back, so the sealed chunks still to
    /// be read are dropped, lest a seal was copied on its way. After any other reset they are resent.
    pub(super) fn is_trusted(&self) -> bool {
        !(self.sealed && self.was_reset)
    }

    /// The chunk that is being read, and how much of its payload is still to come.
    pub(super) fn chunk(&self) -> Option<(Chunk, usize)> {
        match self.current {
            Some((Frame::Data(chunk), left)) => Some((chunk, left)),
            _ => self.before_seal.map(|chunk| (chunk, 0)),
        }
    }
}
