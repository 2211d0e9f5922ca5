//! Which sends are copied, so that they are done before their acknowledgement.

use std::time::Duration;

use super::Sender;
use crate::protocol::copy::CopyJob;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::host::Region;
use crate::protocol::limits::EAGER_MAX;

/// A send is copied only if its acknowledgement takes longer than this, which is more than any rack's
/// round trip, and longer than a copy at [`COPY_RATE`] bytes a second.
const SHORT_PATH: Duration = Duration::from_micros(100);
const COPY_RATE: f64 = 4e9;
/// With this many round trips' worth behind a send, the link stays busy until its acknowledgement.
const DEEP_QUEUE: f64 = 3.0;

impl<R: Region> Sender<R> {
    /// Whether to copy the oldest send once TCP has sent it. A copy lets NCCL post more, which for a large
    /// message gains nothing until less is waiting to be sent than is on its way.
    pub(super) fn wants_copy(&self, flows: &Flows) -> bool {
        self.queue.next_to_keep().is_some_and(|size| {
            let is_far =
                || self.path.round_trip > SHORT_PATH.max(Duration::from_secs_f64(size as f64 / COPY_RATE));
            size <= EAGER_MAX
                || self.is_receiver_late
                || (is_far() && !self.has_deep_queue() && self.queue.peek().is_none() && {
                    flows.iter().all(|flow| flow.outbox.unwritten() == 0)
                })
        })
    }

    fn has_deep_queue(&self) -> bool {
        let deep = |rate: f64| DEEP_QUEUE * rate * self.path.round_trip.as_secs_f64();
        self.share.queueing_rate.is_some_and(|rate| self.queue.bytes_behind_oldest() as f64 > deep(rate))
    }

    pub fn poll_copy(&mut self, flows: &Flows) -> Option<CopyJob<R>> {
        self.queue.poll_copy(self.wants_copy(flows) && !self.holds_last_send(flows))
    }

    /// Once all its sends are done, a process may end with no warning. So the last waits while an acknowledgement
    /// could cross a chunk that TCP may have to resend, and while a resend of Braid's own is not with the kernel.
    fn holds_last_send(&self, flows: &Flows) -> bool {
        let is_at_risk = |flow: &Flow| {
            let may_be_reset = flow.outbox.crossing.is_possible() && flow.tcp_acked < flow.tcp_written;
            (may_be_reset || flow.outbox.unwritten() > 0) && self.holds_data(flow)
        };
        self.queue.done + 1 == self.queue.posted()
            && (self.queue.has_resend() || flows.iter().any(is_at_risk))
    }
}
