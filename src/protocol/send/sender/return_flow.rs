//! On a long path, an idle flow carries the acknowledgements of the others. None can then
//! [cross](crate::protocol::send::crossing) a chunk, so the last send need not wait a round trip for them.

use std::time::Duration;

use super::Sender;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::host::{Region, Time};
use crate::protocol::send::outbox::Standing;
use crate::protocol::send::scheduler::CHUNK_TIME;
use crate::protocol::wire::frame::Frame;

/// A comm that the network has held up within this time gains little by it, and its return flow could be held up too.
const CALM_AFTER: Duration = Duration::from_secs(1);

impl<R: Region> Sender<R> {
    /// On a shorter path, a chunk's acknowledgement is back before the next chunk has arrived.
    fn is_long(&self) -> bool {
        self.path.round_trip >= CHUNK_TIME
    }

    fn is_calm(&self, now: Time) -> bool {
        self.held_up_at.is_none_or(|at| now >= at + CALM_AFTER)
    }

    pub(super) fn wants_return_flow(&self, rail: usize, now: Time) -> bool {
        rail == 0 && self.is_long() && (self.return_flow.is_some() || self.is_calm(now))
    }

    /// When a chunk is late, the return flow is offered again. Chunks then go without it until it has answered, and
    /// it is replaced like any other if it does not.
    pub(super) fn review_return_flow(&mut self, flows: &mut Flows, now: Time) {
        let is_fit = |flow: &&Flow| {
            let is_idle = flow.is_open() && !flow.silent && flow.outbox.standing == Standing::Standby;
            is_idle && self.wants_return_flow(flow.rail, now)
        };
        let present = self.return_flow.and_then(|id| flows.get(id)).filter(is_fit);
        let chosen = present.or_else(|| flows.iter().filter(is_fit).find(|flow| flow.outbox.backlog() == 0));
        let is_in_doubt = |flow: &Flow| {
            let is_quiet = flow.outbox.backlog() == 0 && now >= flow.heard + self.loss.round_trip;
            is_quiet && self.is_calm(now) && flows.iter().any(|it| self.loss.is_late(it, now))
        };
        let needs_offer = present.is_none_or(is_in_doubt);
        self.return_flow = chosen.map(|flow| flow.id);
        if let Some(id) = self.return_flow.filter(|_| needs_offer) {
            flows.send(id, Frame::Return, now);
        }
    }

    pub(super) fn may_ask_aside(&self, flows: &Flows, now: Time) -> bool {
        let is_ready = |flow: &Flow| flow.outbox.standing == Standing::Standby && flow.outbox.backlog() == 0;
        self.return_flow.and_then(|id| flows.get(id)).is_some_and(is_ready) && self.is_calm(now)
    }
}
