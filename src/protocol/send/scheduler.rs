//! Earliest completion first: each chunk goes to the flow that will finish it soonest, and goes as
//! late as it can without starving TCP. A tiny message only follows the chunk before it.

use std::time::Duration;

use super::loss::GRANULARITY;
use super::queue::Queue;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::host::{Region, Time};
use crate::protocol::limits::{BULK, EAGER_MAX, MAX_CHUNK, MESSAGE_WINDOW};
use crate::protocol::tally::Tally;
use crate::protocol::wire::frame::{Ask, Chunk, Frame};

/// A chunk takes about this long, which is how soon a late flow shows.
pub(super) const CHUNK_TIME: Duration = Duration::from_millis(2);
/// One of TCP's largest segments. Below it, acknowledgements cost more than finer balance gains.
pub(super) const MIN_CHUNK: u32 = 64 << 10;
/// Work that takes a flow less than this is not worth a stripe or an acknowledgement of its own: no timer
/// could tell that it is late.
const STRIPE_TIME: Duration = GRANULARITY;
/// This much is worth a stripe however fast the flow is, since a second thread then saves more than its system
/// calls and its wake-up cost.
const THREAD_STRIPE: u32 = 256 << 10;
/// A rate that was measured in bursts is low, and a window must leave it room to grow, as BBR's does.
const WINDOW_GAIN: u32 = 3;
/// While the best flow is busy, another takes the chunk if it needs at most this many times as long.
const WORTH_WAITING: f64 = 2.0;
/// A new message of up to this size follows the last chunk on its flow, where it may share a write and a packet. It
/// could not be done before that chunk anyway. NCCL ends each small step of a ring with an empty one.
const RIDES_ALONG: u32 = 4 << 10;
/// Small messages ask for an acknowledgement at least once in this many bytes, which bounds their copies.
const UNASKED_BYTES: u64 = 256 << 10;

#[derive(Debug, Default)]
pub(super) struct Scheduler {
    /// Sent since a chunk last asked for an acknowledgement.
    unasked_chunks: u64,
    /// A chunk has asked for nothing, so the last to arrive may be one that draws no acknowledgement.
    has_unasked: bool,
    pub asks_aside: bool,
    /// What a flow of the interface is known to carry on its own, in bytes a second.
    pub flow_rate: f64,
    pub round_trip: Duration,
    /// A message is cut for this many threads even on fewer flows, where its reads then overlap its writes.
    pub threads: usize,
    /// Whether the comm has one flow, which is left to TCP with no window above it.
    pub is_lone: bool,
}

fn bytes_in(time: Duration, rate: f64) -> u32 {
    (rate * time.as_secs_f64()) as u32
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
        while let Some(rest) = queue.peek() {
            let active = flows.iter().filter(|flow| flow.outbox.is_active());
            let stripe = rest.total.div_ceil(active.clone().count().max(self.threads).max(1) as u32);
            let is_resend = queue.has_resend();
            let rides_along = rest.total <= RIDES_ALONG && !is_resend;
            let flow = if rides_along {
                active.max_by_key(|flow| (flow.outbox.used_at, flow.outbox.unwritten()))
            } else {
                self.earliest(active, stripe, rest.len)
            };
            let Some(flow) = flow else { return };
            let chunk = queue.take(rest, self.chunk_size(flow, stripe));
            let (id, mut ask) = (flow.id, self.ask(flow, &chunk, is_resend));
            if is_resend {
                tally.resent_bytes += u64::from(chunk.len);
            }
            if let Some(Flow { outbox, .. }) = flows.get_mut(id) {
                outbox.used_at = now;
                // An acknowledgement of the chunk before could cross it, and would keep its send waiting.
                let before = if rides_along { outbox.withdraw_ask() } else { Ask::default() };
                (ask.at_once, ask.when_whole) =
                    (ask.at_once || before.at_once, ask.when_whole || before.when_whole);
            }
            flows.send(id, Frame::Data { chunk, wire_len: chunk.len, ask }, now);
        }
    }

    fn ask(&mut self, flow: &Flow, chunk: &Chunk, is_resend: bool) -> Ask {
        // A comm's window of messages stays open only if one is acknowledged now and then.
        let at_once =
            is_resend || self.unasked_chunks + 1 >= MESSAGE_WINDOW / 3 || self.needs_ack(flow, chunk);
        self.unasked_chunks = if at_once { 0 } else { self.unasked_chunks + 1 };
        self.has_unasked |= !at_once;
        let ends_large = chunk.is_last() && chunk.total as usize > self.largest_eager();
        Ask {
            at_once,
            when_whole: ends_large && (is_resend || std::mem::take(&mut self.has_unasked)),
            is_aside: self.asks_aside,
        }
    }

    /// The flow that would finish the next chunk of `len` bytes first, if one has room and is worth using.
    fn earliest<'a>(
        &self,
        active: impl Iterator<Item = &'a Flow> + Clone,
        stripe: u32,
        len: u32,
    ) -> Option<&'a Flow> {
        let finish = |flow: &Flow| {
            let bytes = flow.outbox.backlog() + u64::from(self.chunk_size(flow, stripe).min(len));
            bytes as f64 / self.planned_rate(flow)
        };
        let order = |flow: &&Flow| (finish(flow).to_bits(), flow.outbox.used_at);
        let best = active.clone().filter(|flow| self.has_room(flow)).min_by_key(order)?;
        active.map(finish).all(|other| WORTH_WAITING * other >= finish(best)).then_some(best)
    }

    /// An acknowledgement would double the cost of a small message, and add a sixth to that of a chunk on a
    /// fast flow. A large message gets one anyway when it is whole.
    fn needs_ack(&self, flow: &Flow, chunk: &Chunk) -> bool {
        let (size, unasked) = (chunk.total as usize, flow.outbox.unasked() + u64::from(chunk.len));
        if size <= self.largest_eager() {
            // Until the answer the comm counts as busy, which would make a slow flow seem slower still.
            let work = u64::from(bytes_in(STRIPE_TIME, flow.outbox.typical_rate)).max(BULK as u64);
            unasked >= work.min(UNASKED_BYTES).min(self.window(flow) / 2)
        } else if self.is_lone {
            chunk.is_last() || unasked >= bytes_in(CHUNK_TIME, flow.outbox.typical_rate).into()
        } else {
            let is_fast = |rate| unasked < u64::from(bytes_in(STRIPE_TIME, rate)).min(self.window(flow) / 2);
            size <= EAGER_MAX || !flow.outbox.estimate.rate().is_some_and(is_fast)
        }
    }

    /// The largest message that asks for no acknowledgement of its own. Flows are balanced by those.
    fn largest_eager(&self) -> usize {
        if self.is_lone { EAGER_MAX } else { BULK }
    }

    /// A lone flow has nothing to balance, so it takes larger chunks.
    fn chunk_size(&self, flow: &Flow, stripe: u32) -> u32 {
        let (rate, smallest) =
            (flow.outbox.typical_rate, if self.is_lone { 2 * MIN_CHUNK } else { MIN_CHUNK });
        let worthwhile = bytes_in(STRIPE_TIME, rate.max(self.flow_rate)).clamp(MIN_CHUNK / 2, THREAD_STRIPE);
        bytes_in(CHUNK_TIME, rate).max(smallest).min(stripe.max(worthwhile)).min(MAX_CHUNK as u32)
    }

    /// A flow has one large chunk at a time that is not written, so a slow thread holds up no more than that.
    fn has_room(&self, flow: &Flow) -> bool {
        flow.outbox.unwritten() < (MIN_CHUNK / 2).into() && flow.outbox.backlog() < self.window(flow)
    }

    /// A flow holds a few round trips' worth, so that little is caught in it if its path turns bad.
    fn window(&self, flow: &Flow) -> u64 {
        if self.is_lone {
            return u64::MAX;
        }
        bytes_in(WINDOW_GAIN * self.round_trip + 2 * CHUNK_TIME, self.planned_rate(flow))
            .max(2 * MIN_CHUNK)
            .into()
    }

    /// No flow is planned above the typical rate: a rested one has only been lucky with a shaper's burst.
    fn planned_rate(&self, flow: &Flow) -> f64 {
        let typical = flow.outbox.typical_rate;
        flow.outbox.estimate.rate().map_or(typical, |rate| rate.min(typical.max(self.flow_rate)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::flow::Stage;

    #[test]
    fn a_fast_flow_takes_its_whole_stripe_and_a_slow_one_what_it_soon_carries() {
        let mut flows = Flows::default();
        let id = flows.add(0, Stage::Open, Time::ZERO);
        let flow = flows.get_mut(id).unwrap();
        let mut sizes_at = |rate| {
            flow.outbox.typical_rate = rate;
            [64, 512, 4096].map(|stripe| Scheduler::default().chunk_size(flow, stripe << 10) >> 10)
        };
        assert_eq!([sizes_at(2e9), sizes_at(1e6)], [[256, 512, 1024], [64, 64, 64]]);
    }
}
