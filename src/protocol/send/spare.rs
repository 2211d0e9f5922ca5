//! Tells a bad path from a busy destination, by trying one more flow.
//!
//! When all of a comm's flows are held up in the network while the interface has room, they cannot be
//! compared with each other. A spare flow either meets the same queue, and nothing changes, or it does
//! not. It then replaces flows that are far slower, or joins them if they are not.

use std::time::Duration;

use crate::protocol::backoff::Backoff;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::flow_id::FlowId;
use crate::protocol::host::{Host, Time};

/// An interface that carries more than this share of its peak has little to gain from a spare.
const UNDERUSED: f64 = 0.5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unwanted,
    Wanted,
    /// It carries filler as large as a chunk.
    Probing(FlowId),
    /// It has delivered that, and the others are still held up.
    Passed,
}

#[derive(Debug, Default)]
pub(super) struct Spare {
    stage: Stage,
    backoff: Backoff,
    /// Since when every active flow has had work.
    busy_since: Option<Time>,
}

impl Spare {
    pub fn is_wanted(&self) -> bool {
        self.stage == Stage::Wanted
    }

    /// Whether it has found a free path beside those of the flows that are held up.
    pub fn has_found_path(&self) -> bool {
        matches!(self.stage, Stage::Probing(_) | Stage::Passed)
    }

    /// Whether it needs the kernel's word on the flows, which is so while they may all be held up.
    pub fn is_watching(&self, utilization: Option<f64>) -> bool {
        self.busy_since.is_some() || utilization.is_some_and(|share| share < UNDERUSED)
    }

    pub fn handle_idle_flow(&mut self) {
        self.busy_since = None;
    }

    /// Returns whether a new flow is the spare, and must now be probed.
    pub fn handle_new_flow(&mut self, id: FlowId, met_queue: bool) -> bool {
        if !self.is_wanted() {
            return false;
        }
        self.stage = if met_queue { Stage::Unwanted } else { Stage::Probing(id) };
        !met_queue
    }

    pub fn handle_replaced(&mut self) {
        self.backoff = Backoff::default();
    }

    /// Returns when to be called again.
    pub fn review(
        &mut self,
        flows: &Flows,
        host: &Host,
        utilization: Option<f64>,
        may_try: impl FnOnce() -> bool,
        patience: Duration,
        now: Time,
    ) -> Option<Time> {
        let mut active = flows.iter().filter(|flow| flow.outbox.is_active()).peekable();
        // With nothing to compare a rate with, only a silence is suspect.
        let is_held_up = |flow: &Flow| match utilization {
            _ if flow.outbox.awaited().is_none() => false,
            Some(share) => share < UNDERUSED && host.silence(flow.id).is_some(),
            None => host.silence(flow.id) >= Some(patience / 2),
        };
        let is_busy = active.peek().is_some() && active.all(is_held_up);
        self.busy_since = is_busy.then(|| self.busy_since.unwrap_or(now));
        let due = self.busy_since.map(|since| (since + patience / 2).max(self.backoff.not_before));
        match self.stage {
            Stage::Probing(id) if flows.get(id).is_none_or(|flow| flow.outbox.backlog() == 0) => {
                self.stage = if flows.get(id).is_some() { Stage::Passed } else { Stage::Unwanted };
            }
            Stage::Wanted | Stage::Passed if !is_busy => self.stage = Stage::Unwanted,
            _ if due.is_some_and(|due| now >= due) && may_try() => {
                self.stage = Stage::Wanted;
                self.backoff.wait(patience, now);
            }
            _ => {}
        }
        due.map(|_| now + patience / 8)
    }
}
