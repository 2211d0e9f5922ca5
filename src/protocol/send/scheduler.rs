//! Earliest completion first: each chunk goes to the flow that will finish it soonest, and goes as
//! late as it can without starving TCP.

use std::time::Duration;

use super::queue::Queue;
use crate::protocol::features::Features;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::frame::Frame;
use crate::protocol::host::{Region, Time};
use crate::protocol::limits::{BULK, EAGER_RING, MESSAGE_WINDOW};
use crate::protocol::tally::Tally;

/// A chunk takes about this long, which is how soon a late flow shows.
const CHUNK_TIME: Duration = Duration::from_millis(2);
/// One of TCP's largest segments. Below it, acknowledgements cost more than finer balance gains.
pub(super) const MIN_CHUNK: u32 = 64 << 10;
/// However fast flows are, they share a message in stripes this small: a ring waits for each message whole.
const FAST_STRIPE: u32 = 2 * MIN_CHUNK;

#[derive(Debug, Default)]
pub(super) struct Scheduler {
    /// Sent since a chunk last asked for an acknowledgement.
    unasked_chunks: u64,
    /// The most that a flow of the interface is known to carry, in bytes a second.
    pub peak_rate: f64,
    /// Whether the comm is meant to have one flow.
    pub is_lone: bool,
    pub round_trip: Duration,
    /// Whether that flow is left to TCP altogether, with no window above it.
    pub is_plain: bool,
}

fn chunk_at(rate: f64) -> u32 {
    (rate * CHUNK_TIME.as_secs_f64()) as u32
}

/// No flow is planned above the typical rate: a rested one has only been lucky with a shaper's burst.
fn planned_rate(flow: &Flow, peak: f64) -> f64 {
    flow.outbox
        .estimate
        .rate()
        .map_or(flow.outbox.typical_rate, |rate| rate.min(flow.outbox.typical_rate.max(peak)))
}

impl Scheduler {
    pub fn schedule<R: Region>(
        &mut self,
        queue: &mut Queue<R>,
        flows: &mut Flows,
        tally: &mut Tally,
        now: Time,
    ) {
        queue.admit();
        // A lone flow has nothing to balance, so it takes larger chunks and holds more of them.
        let smallest = if self.is_lone { 2 * MIN_CHUNK } else { MIN_CHUNK };
        let smallest_stripe = (chunk_at(self.peak_rate).max(MIN_CHUNK) / 2).min(FAST_STRIPE);
        while let Some((message, unsent)) = queue.next_unsent() {
            let active = flows.iter().filter(|flow| flow.outbox.is_active()).count() as u32;
            let stripe = unsent.total().div_ceil(active.max(1)).max(smallest_stripe);
            let size = |flow: &Flow| chunk_at(flow.outbox.typical_rate).max(smallest).min(stripe);
            let finish = |flow: &Flow| {
                (flow.outbox.backlog() + u64::from(size(flow).min(unsent.total()))) as f64
                    / planned_rate(flow, self.peak_rate)
            };
            let candidates = flows.iter_mut().filter(|it| it.outbox.is_active()).map(|it| (finish(it), it));
            let rested = |flow: &Flow| flow.outbox.used_at;
            let best = candidates.min_by(|a, b| a.0.total_cmp(&b.0).then(rested(a.1).cmp(&rested(b.1))));
            let Some((_, flow)) = best else { break };
            let window = self.window(flow).max((2 * smallest).into());
            // When the best flow is full, waiting for it beats using a worse one.
            let Some(bytes) = unsent.first_run(size(flow)).filter(|_| flow.outbox.backlog() < window) else {
                break;
            };
            let (mut chunk, resent) = queue.take(message, bytes);
            // An acknowledgement for each small message would double its cost, so one is asked for
            // only in time to keep the windows open.
            let ring = if queue.features.contains(Features::AHEAD_OF_CREDIT) { 1 } else { 4 };
            self.unasked_chunks += 1;
            chunk.wants_ack = !chunk.is_eager()
                || resent > 0
                || (!self.is_lone && chunk.len as usize >= BULK)
                || flow.outbox.unasked() + u64::from(chunk.len) >= (window / 2).min(EAGER_RING as u64 / ring)
                || self.unasked_chunks >= MESSAGE_WINDOW / 3;
            if chunk.wants_ack {
                self.unasked_chunks = 0;
            }
            tally.resent_bytes += u64::from(resent);
            flow.outbox.used_at = now;
            let id = flow.id;
            flows.send(id, Frame::Data(chunk), queue.features, now);
        }
    }

    /// A flow holds just over a round trip's worth, so that little is caught in it if its path turns bad.
    fn window(&self, flow: &Flow) -> u64 {
        if self.is_plain {
            return u64::MAX;
        }
        (planned_rate(flow, self.peak_rate) * (self.round_trip + 2 * CHUNK_TIME).as_secs_f64()) as u64
    }
}
