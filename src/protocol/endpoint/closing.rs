//! How a comm ends: by a failure, or by an exchange of farewells.

use std::time::Duration;

use super::{Endpoint, Life, Side};
use crate::protocol::failure::Failure;
use crate::protocol::flow::Flow;
use crate::protocol::flow_id::FlowId;
use crate::protocol::frame::Frame;
use crate::protocol::host::{Region, Time};

/// A closed comm that owes nothing but its farewell gives up on the answer after this long,
/// which outlasts any outage that the default timeout would ride out.
const FAREWELL_LIMIT: Duration = Duration::from_secs(120);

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
            Side::Sender(sender) if failure == Failure::Abandoned => sender.abandon(&mut self.flows, now),
            // What is whole in the stash can still be received after the peer has gone.
            Side::Receiver(receiver) if matches!(failure, Failure::Abandoned | Failure::Oversize(_)) => {
                receiver.stop(&mut self.flows)
            }
            _ => {}
        }
    }

    pub(super) fn say_farewell(&mut self, now: Time) {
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
                    Side::Sender(sender) => flow.outbox.push(
                        Frame::Bye { received: 0, oversize: None },
                        sender.queue.features,
                        now,
                    ),
                    Side::Receiver(receiver) => {
                        flow.control.extend(Frame::Bye { received: receiver.received, oversize }.encode());
                    }
                }
                dirty.insert(flow.id);
            }
        });
        let is_written =
            |flow: &Flow| flow.blocked || (flow.control.is_empty() && flow.outbox.unwritten() == 0);
        if only.is_some_and(|id| self.flows.get(id).is_none_or(is_written)) || now >= since + FAREWELL_LIMIT {
            self.end(only);
        }
    }

    /// Closes every flow, letting what was written on `flushed` go out.
    fn end(&mut self, flushed: Option<FlowId>) {
        while let Some(id) = self.flows.find(|_| true) {
            self.flows.close(id, Some(id) == flushed);
        }
        (self.life, self.deadline) = (Life::Over, None);
    }
}
