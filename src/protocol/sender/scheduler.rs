//! Gives each chunk to the flow that will finish it first, and does so as late as it can.

use std::time::Duration;

use super::Sender;
use super::outbox::Standing;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::frame::Frame;
use crate::protocol::{EAGER_RING, MESSAGE_WINDOW, Region, Tally, Time};

/// A chunk takes about this long, which is how soon a late flow shows.
const CHUNK_SECONDS: f64 = 2e-3;
/// Below this, system calls and acknowledgements cost more than finer balance gains.
pub(super) const MIN_CHUNK: f64 = (64 << 10) as f64;
/// A lone flow has nothing to balance.
const MIN_LONE_CHUNK: f64 = (128 << 10) as f64;
const MAX_CHUNK: f64 = (1 << 20) as f64;
/// A message is spread over all flows, unless its stripes would be smaller or briefer than this.
const MIN_STRIPE: f64 = (32 << 10) as f64;
const MIN_STRIPE_SECONDS: f64 = 50e-6;
/// A flow holds a round trip's worth and this much more, so that it outlasts a late poll.
const WINDOW_SECONDS: f64 = 4e-3;
/// Chunks that a flow may always hold: one on the wire and one behind it, or NCCL's own window.
const MIN_WINDOW_CHUNKS: f64 = 2.0;
const MIN_LONE_WINDOW_CHUNKS: f64 = 4.0;
/// An acknowledgement for each small message would double its cost, so one is asked for only
/// this often: early enough that the answer comes before the ring or the window fills.
const ACK_EVERY_BYTES: usize = EAGER_RING * 3 / 8;
const ACK_EVERY_CHUNKS: u64 = MESSAGE_WINDOW * 3 / 8;
/// With several flows to balance, every chunk of this size is timed.
const TIMED_CHUNK: u32 = 16 << 10;

pub(super) fn is_active(flow: &Flow) -> bool {
    flow.is_open() && flow.outbox.standing == Standing::Active
}

pub(super) fn chunk_size(flow: &Flow, lone: bool) -> f64 {
    (flow.outbox.gauge.rate() * CHUNK_SECONDS).clamp(if lone { MIN_LONE_CHUNK } else { MIN_CHUNK }, MAX_CHUNK)
}

fn window(flow: &Flow, lone: bool, round_trip: Duration) -> f64 {
    let chunks = if lone { MIN_LONE_WINDOW_CHUNKS } else { MIN_WINDOW_CHUNKS };
    (flow.outbox.gauge.rate() * (round_trip.as_secs_f64() + WINDOW_SECONDS))
        .max(chunks * chunk_size(flow, lone))
}

impl<R: Region> Sender<R> {
    pub(super) fn schedule(&mut self, flows: &mut Flows, tally: &mut Tally, now: Time) {
        if self.messages.admit() {
            super::health::probe_an_idle_flow(flows, now);
        }
        let active = flows.iter().filter(|flow| is_active(flow)).count();
        let lone = active == 1;
        while let Some((message, unsent)) = self.messages.next_unsent() {
            let total = f64::from(unsent.total());
            let stripe = (total / active as f64).max(MIN_STRIPE).min(total);
            let size = |flow: &Flow| {
                stripe.max(flow.outbox.gauge.rate() * MIN_STRIPE_SECONDS).min(chunk_size(flow, lone))
            };
            let finish = |flow: &Flow| {
                (flow.outbox.backlog() as f64 + size(flow).min(total)) / flow.outbox.gauge.rate()
            };
            let candidates = flows.iter_mut().filter(|flow| is_active(flow)).map(|flow| (finish(flow), flow));
            // Among equals, the one that has rested longest.
            let best = candidates.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.heard.cmp(&b.1.heard)));
            let Some((_, flow)) = best else { break };
            // When the best flow is full, waiting for it beats using a worse one.
            if flow.outbox.backlog() as f64 >= window(flow, lone, self.health.round_trip()) {
                break;
            }
            let Some(bytes) = unsent.first_run(size(flow) as u32) else { break };
            let (mut chunk, resent) = self.messages.take(message, bytes);
            self.unasked_bytes += chunk.len as usize;
            self.unasked_chunks += 1;
            chunk.wants_ack = !chunk.is_eager()
                || resent > 0
                || (!lone && chunk.len >= TIMED_CHUNK)
                || self.unasked_bytes >= ACK_EVERY_BYTES
                || self.unasked_chunks >= ACK_EVERY_CHUNKS;
            if chunk.wants_ack {
                (self.unasked_bytes, self.unasked_chunks) = (0, 0);
            }
            tally.resent_bytes += u64::from(resent);
            flow.outbox.push(Frame::Data(chunk), now);
            let id = flow.id;
            flows.dirty.insert(id);
        }
        self.growth.set_busy(flows.iter().any(|flow| flow.outbox.awaited_chunks > 0), now);
    }
}
