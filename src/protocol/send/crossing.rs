//! Whether an acknowledgement could cross a flow's chunks.
//!
//! One that reaches the socket of a process that has ended resets it, and TCP then resends nothing that the network
//! has lost. A receiver writes only what is asked for, so the sender knows what is still to come.

use crate::protocol::wire::frame::{Ack, Frame};

/// What an [`Ack`] says of a flow and its comm.
#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    frames: u64,
    received: u64,
    posted: u64,
}

#[derive(Debug, Default)]
pub(super) struct Crossing {
    /// What the last acknowledgement on this flow will say at least: for all its frames, and for those ahead of
    /// its latest chunk. One that a chunk itself asks for comes when that has arrived.
    due: Counts,
    due_ahead: Counts,
    heard: Counts,
    /// It carries the acknowledgements of other flows, until the receiver has read a chunk from it.
    is_return: bool,
}

impl Crossing {
    pub fn is_possible(&self) -> bool {
        let (due, heard) = (self.due_ahead, self.heard);
        due.frames > heard.frames || due.received > heard.received || due.posted > heard.posted
    }

    /// Notes the flow's next frame, which has this `number`.
    pub fn handle_frame(&mut self, frame: &Frame, number: u64) {
        let ask = frame.ask();
        match *frame {
            Frame::Data { chunk, .. } => {
                if std::mem::take(&mut self.is_return) {
                    self.due.frames = number;
                }
                self.due_ahead = self.due;
                if ask.when_whole && !ask.is_aside {
                    self.due.received = self.due.received.max(chunk.message + 1);
                }
            }
            Frame::Blocked { posted } => self.due.posted = posted + 1,
            Frame::Return => self.is_return = true,
            _ => {}
        }
        if (ask.at_once || ask.when_whole) && !ask.is_aside {
            self.due.frames = number;
        }
    }

    /// Takes an acknowledgement that the flow has carried for itself.
    pub fn handle_ack(&mut self, &Ack { frames, received, posted, .. }: &Ack) {
        self.heard = Counts { frames, received, posted };
    }
}
