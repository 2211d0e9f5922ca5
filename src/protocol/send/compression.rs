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
/// The least gain behind bytes that TCP has yet to send, where encoding delays nothing...
const LEAST_GAIN_IN_QUEUE: f64 = 1.0;
/// ...and elsewhere, where a chunk waits for its encoding and for as long again to be decoded.
const LEAST_GAIN: f64 = 2.0;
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

    /// The chunk's flow `is_backed_up` if its kernel holds bytes that it has not sent.
    pub(super) fn should_try(
        &mut self,
        chunk: &Chunk,
        is_backed_up: bool,
        share: &Share,
        threads: usize,
    ) -> bool {
        chunk.len >= SMALLEST_CHUNK
            && match self.mode {
                Compression::Off => false,
                Compression::Auto => self.may_pay(is_backed_up, share, threads),
                Compression::On => true,
            }
    }

    fn may_pay(&mut self, is_backed_up: bool, share: &Share, threads: usize) -> bool {
        let receiver_has_time = self.idle_acks.get() > Some(LEAST_IDLE_ACKS);
        let Some(link_rate) = share.queueing_rate.filter(|_| receiver_has_time) else { return false };
        if !is_backed_up && share.writing >= MOST_WRITING {
            return false;
        }
        // The time saved on the wire, over the time that the threads take for it.
        let gain =
            self.saving.get().zip(self.cost).map(|(saving, cost)| saving / link_rate * threads as f64 / cost);
        let least_gain = if is_backed_up { LEAST_GAIN_IN_QUEUE } else { LEAST_GAIN };
        let tries = gain.is_none_or(|gain| gain > least_gain) || self.skipped + 1 >= SAMPLE_EVERY;
        self.skipped = if tries { 0 } else { self.skipped + 1 };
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

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: Chunk = Chunk { message: 0, offset: 0, len: 100_000, total: 100_000 };

    /// How many of 128 chunks are tried, where one halves in 50 µs. On 1 GB/s that is a gain of 1.
    fn tried(link_rate: f64, is_backed_up: bool, writing: f64, receiver_has_time: bool) -> usize {
        let (mut compressor, mut share) = (Compressor::new(Compression::Auto), Share::default());
        (share.queueing_rate, share.writing) = (Some(link_rate), writing);
        compressor.handle_ack(receiver_has_time);
        compressor.handle_tried(CHUNK.len, CHUNK.len / 2, Duration::from_micros(50));
        (0..128).filter(|_| compressor.should_try(&CHUNK, is_backed_up, &share, 1)).count()
    }

    #[test]
    fn a_chunk_must_save_its_encoding_behind_a_queue_and_its_decoding_too_elsewhere() {
        let on = |is_backed_up| [0.45e9, 0.9e9, 1.1e9].map(|rate| tried(rate, is_backed_up, 0.0, true));
        assert_eq!([on(true), on(false)], [[128, 128, 2], [128, 2, 2]]);
    }

    /// Busy threads lower the measured rate, which must not pass for a slow link.
    #[test]
    fn busy_threads_compress_only_behind_a_queue_and_never_for_a_busy_receiver() {
        assert_eq!([true, false].map(|is_backed_up| tried(1e6, is_backed_up, 0.9, true)), [128, 0]);
        assert_eq!(tried(1e6, true, 0.0, false), 0);
    }
}
