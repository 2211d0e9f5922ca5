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
/// Threads that write for this share of their time read for the rest. Compressing counts as writing, so near this
/// limit only a share of the chunks is compressed.
const MOST_WRITING: f64 = 0.5;
/// A receiver has time if it ran out of work before this share of its acknowledgements.
const LEAST_IDLE_ACKS: f64 = 0.1;
/// A comm whose data does not pay backs off to one chunk in this many, in case that has changed. It does so by
/// doubling, since its first measure of the cost may be of a thread that lost its core.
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
    /// Chunks in a row for which it did not seem to pay.
    unprofitable: u32,
}

impl Compressor {
    pub fn new(mode: Compression) -> Self {
        Self { mode, idle_acks: Ratio::default(), saving: Ratio::default(), cost: None, unprofitable: 0 }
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
        // Behind bytes that TCP has yet to send, this thread is spare whatever the others do.
        let spare_threads =
            (threads as f64 * (1.0 - share.writing / MOST_WRITING)).max(u8::from(is_backed_up).into());
        let pays = |(saving, cost): (f64, f64)| saving / link_rate > cost / spare_threads;
        let pays = self.saving.get().zip(self.cost).is_none_or(pays);
        self.unprofitable = if pays { 0 } else { self.unprofitable.wrapping_add(1) };
        self.unprofitable.is_power_of_two() || self.unprofitable.is_multiple_of(SAMPLE_EVERY)
    }

    pub fn handle_tried(&mut self, len: u32, wire_len: u32, took: Duration) {
        self.saving.sample((len - wire_len).into(), len.into());
        // A coarse clock may show no time, and zero would never rise.
        let cost = took.max(Duration::from_nanos(1)).as_secs_f64() / f64::from(len);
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

    /// How many of 128 chunks are tried, where one halves in 50 µs. One thread breaks even on 1 GB/s.
    fn tried(
        link_rate: f64,
        is_backed_up: bool,
        threads: usize,
        writing: f64,
        receiver_has_time: bool,
    ) -> usize {
        let (mut compressor, mut share) = (Compressor::new(Compression::Auto), Share::default());
        (share.queueing_rate, share.writing) = (Some(link_rate), writing);
        compressor.handle_ack(receiver_has_time);
        compressor.handle_tried(CHUNK.len, CHUNK.len / 2, Duration::from_micros(50));
        (0..128).filter(|_| compressor.should_try(&CHUNK, is_backed_up, &share, threads)).count()
    }

    /// The 1st, the 2nd, the 4th and so on.
    const SAMPLES: usize = 8;

    #[test]
    fn a_chunk_must_save_more_time_than_it_takes_the_threads_that_are_spare() {
        assert_eq!([0.9e9, 1.1e9].map(|rate| tried(rate, false, 1, 0.0, true)), [128, SAMPLES]);
        assert_eq!([0.2, 0.3].map(|writing| tried(5e9, true, 10, writing, true)), [128, SAMPLES]);
    }

    /// Busy threads lower the measured rate, which must not pass for a slow link.
    #[test]
    fn busy_threads_compress_only_behind_a_queue_and_never_for_a_busy_receiver() {
        assert_eq!([true, false].map(|is_backed_up| tried(1e6, is_backed_up, 1, 0.9, true)), [128, SAMPLES]);
        assert_eq!(tried(1e6, true, 1, 0.0, false), 0);
    }

    #[test]
    fn one_chunk_whose_thread_lost_its_core_does_not_hold_back_the_next() {
        let (mut compressor, mut share) = (Compressor::new(Compression::Auto), Share::default());
        share.queueing_rate = Some(1e8);
        compressor.handle_ack(true);
        for took_us in [10_000].into_iter().chain([50; 10]) {
            assert!(compressor.should_try(&CHUNK, false, &share, 1));
            compressor.handle_tried(CHUNK.len, CHUNK.len / 2, Duration::from_micros(took_us));
        }
    }
}
