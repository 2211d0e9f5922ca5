//! Decides, chunk by chunk, whether to compress: only while the network is the limit, the threads at both
//! ends have time, and the wire saves more time than encoding takes.

use std::time::Duration;

use super::budget::Share;
use super::rate::Ratio;
use crate::protocol::wire::frame::Chunk;

/// A smaller chunk shares a packet with its header, or nearly.
const SMALLEST_CHUNK: u32 = 2048;
/// A measure of the codec's cost falls at once and rises by this factor, since a thread may have lost its core.
const COST_RISE: f64 = 1.1;
/// Threads that write for this share of their time read for about as much, and have little left. Compressing
/// counts as writing, so near this limit only a share of the chunks is compressed.
const MOST_WRITING: f64 = 0.4;
/// A gain of this many times the cost covers decoding too, so it may take time from reading.
const LARGE_GAIN: f64 = 3.0;
const MOST_WRITING_FOR_LARGE_GAIN: f64 = 0.8;
/// A receiver has time if it had nothing else to do at this share of its acknowledgements.
const LEAST_IDLE_ACKS: f64 = 0.1;
/// A comm whose data does not pay tries one chunk in this many, in case that has changed.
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
    idle_acks: Ratio,
    /// Bytes saved, and seconds spent, for each byte that was tried.
    saving: Ratio,
    cost: Option<f64>,
    /// Chunks since the last that was tried.
    skipped: u32,
}

impl Compressor {
    pub fn new(mode: Compression) -> Self {
        Self { mode, idle_acks: Ratio::default(), saving: Ratio::default(), cost: None, skipped: 0 }
    }

    pub(super) fn should_try(&mut self, chunk: &Chunk, share: &Share, threads: usize) -> bool {
        if chunk.len < SMALLEST_CHUNK || self.mode != Compression::Auto {
            return chunk.len >= SMALLEST_CHUNK && self.mode == Compression::On;
        }
        let receiver_has_time = self.idle_acks.get() > Some(LEAST_IDLE_ACKS);
        let Some(link_rate) = share.queueing_rate.filter(|_| receiver_has_time) else { return false };
        // The time saved on the wire, over the time that the threads take for it.
        let gain =
            self.saving.get().zip(self.cost).map(|(saving, cost)| saving / link_rate * threads as f64 / cost);
        if share.writing >= if gain > Some(LARGE_GAIN) { MOST_WRITING_FOR_LARGE_GAIN } else { MOST_WRITING } {
            return false;
        }
        self.skipped += 1;
        let tries = gain.is_none_or(|gain| gain > 1.0) || self.skipped >= SAMPLE_EVERY;
        self.skipped *= u32::from(!tries);
        tries
    }

    pub fn handle_tried(&mut self, len: u32, wire_len: u32, took: Duration) {
        self.saving.sample((len - wire_len).into(), len.into());
        let cost = took.as_secs_f64() / f64::from(len);
        self.cost = Some(self.cost.map_or(cost, |known| cost.min(COST_RISE * known)));
    }

    pub(super) fn handle_ack(&mut self, has_spare_time: bool) {
        self.idle_acks.sample(u8::from(has_spare_time).into(), 1.0);
    }
}
