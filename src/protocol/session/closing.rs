//! How a comm ends: by a failure, or by an exchange of Byes.

use std::time::Duration;

use super::{Endpoint, Life, Side};
use crate::protocol::failure::Failure;
use crate::protocol::flow::Flow;
use crate::protocol::flow_id::FlowId;
use crate::protocol::host::{Region, Time};
use crate::protocol::wire::frame::Frame;

/// A closed comm that owes nothing but its Bye gives up on the answer after this long,
/// which outlasts any outage that the default timeout would ride out.
const BYE_LIMIT: Duration = Duration::from_secs(120);

impl<R: Region> Endpoint<R> {
    pub(super) fn fail(&mut self, failure: Failure, now: Time) {
        self.failure.get_or_insert(failure);
        // Only here can the peer still be told, or be owed anything.
        if !matches!(failure, Failure::Abandoned | Failure::Oversize(_)) || self.life == Life::Connecting {
            self.end(None);
        } else if self.life == Life::Open {
            self.life = Life::Closing { since: now };
            self.wake_by(now);
        }
        match &mut self.side {
            Side::Sender(sender) if failure == Failure::Abandoned => sender.abandon(&mut self.flows),
            // What is whole in blocks can still be received after the peer has gone.
            Side::Receiver(receiver) if matches!(failure, Failure::Abandoned | Failure::Oversize(_)) => {
                receiver.stop(&mut self.flows)
            }
            _ => {}
        }
    }

    pub(super) fn say_bye(&mut self, now: Time) {
        let (only, since) = match (self.life, &self.side) {
            (Life::Closing { .. }, Side::Sender(sender)) if sender.queue.has_undelivered() => {
                self.life = Life::Closing { since: now };
                return;
            }
            (Life::Closing { since }, _) => (None, since),
            (Life::Answering { flow, since }, _) => (Some(flow), since),
            _ => return,
        };
        let oversize = if let Some(Failure::Oversize(sizes)) = self.failure { Some(sizes) } else { None };
        self.flows.each(|flow, dirty| {
            if flow.is_open()
                && only.is_none_or(|id| id == flow.id)
                && !std::mem::replace(&mut flow.said_bye, true)
            {
                match &self.side {
                    Side::Sender(_) => flow.outbox.push(Frame::Bye { received: 0, oversize: None }, now),
                    Side::Receiver(receiver) => {
                        flow.inbox.bye_due = Some(Frame::Bye { received: receiver.received, oversize });
                    }
                }
                dirty.insert(flow.id);
            }
        });
        let is_written =
            |flow: &Flow| flow.blocked || (!flow.inbox.has_unsaid() && flow.outbox.unwritten() == 0);
        if only.is_some_and(|id| self.flows.get(id).is_none_or(is_written)) || now >= since + BYE_LIMIT {
            self.end(only);
        }
    }

    /// Closes every flow, letting what was written on `flushed` go out.
    fn end(&mut self, flushed: Option<FlowId>) {
        while let Some(id) = self.flows.find(|_| true) {
            self.flows.close(id, Some(id) == flushed);
        }
        self.life = Life::Over;
        self.deadline = None;
    }
}
