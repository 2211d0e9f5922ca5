//! Decides, chunk by chunk, whether to compress: only if that chunk and those after it arrive no later.

use std::time::Duration;

use super::rate::Ratio;
use crate::protocol::flow::Flow;
use crate::protocol::wire::frame::Chunk;

/// A smaller chunk shares a packet with its header, or nearly.
const SMALLEST_CHUNK: u32 = 2048;
/// Decoding takes the receiver about as long as encoding takes the sender.
const CODEC_PASSES: f64 = 2.0;
/// The network is the limit while at least this share of writes leave bytes waiting in the kernel.
const BACKLOGGED_SHARE: f64 = 0.5;
/// A comm that has stopped compressing tries one chunk in this many, in case its data has changed.
const SAMPLE_EVERY: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Off,
    Auto,
    On,
}

#[derive(Debug)]
pub(in crate::protocol) struct Compressor {
    mode: Compression,
    pub receiver_has_time: bool,
    backlogged: Ratio,
    /// Bytes saved, and seconds spent, for each byte that was tried.
    saving: Ratio,
    cost: Ratio,
    /// Chunks since the last that was tried.
    skipped: u32,
}

impl Compressor {
    pub fn new(mode: Compression) -> Self {
        let none = Ratio::default();
        Self { mode, receiver_has_time: false, backlogged: none, saving: none, cost: none, skipped: 0 }
    }

    /// The work is free while the flow has other bytes to send, and pays if it shortens the chunk's own
    /// time on the wire by more than it takes. Where the CPU is the limit, no bytes wait and none are compressed.
    pub fn should_try(&mut self, flow: &Flow, chunk: &Chunk) -> bool {
        if chunk.len < SMALLEST_CHUNK || self.mode != Compression::Auto {
            return chunk.len >= SMALLEST_CHUNK && self.mode == Compression::On;
        }
        if !self.receiver_has_time || self.backlogged.get() < Some(BACKLOGGED_SHARE) {
            return false;
        }
        let (len, rate) =
            (f64::from(chunk.len), flow.outbox.estimate.rate().unwrap_or(flow.outbox.typical_rate));
        let pays = self.saving.get().zip(self.cost.get()).is_none_or(|(saving, cost)| {
            saving > 0.0 && (flow.outbox.unsent as f64 + saving * len) / rate > CODEC_PASSES * cost * len
        });
        self.skipped += 1;
        pays || self.skipped >= SAMPLE_EVERY
    }

    pub fn handle_tried(&mut self, len: u32, wire_len: u32, took: Duration) {
        self.skipped = 0;
        self.saving.sample((len - wire_len).into(), len.into());
        self.cost.sample(took.as_secs_f64(), len.into());
    }

    /// Notes whether a write of data left bytes waiting in the kernel.
    pub fn handle_write(&mut self, is_backlogged: bool) {
        self.backlogged.sample(u8::from(is_backlogged).into(), 1.0);
    }
}
