//! The frames that one flow was given, kept until the receiver has read them.

use std::collections::VecDeque;
use std::time::Duration;

use super::gauge::Gauge;
use super::messages::Messages;
use crate::protocol::frame::{Frame, HEADER_BYTES};
use crate::protocol::{Batch, Part, Region, Time};

/// A peer paused for hours is probed for hours; only this many probes are remembered.
const REMEMBERED_PROBES: usize = 16;

/// Smaller chunks are bound by latency, which more flows do not help.
const BULK_CHUNK: u32 = 1 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Standing {
    #[default]
    Active,
    /// Late, slow or on trial: gets no chunks until probes show that it is well.
    Benched { since: Time, relapse: bool, passes_owed: u32 },
    /// Surplus: closed once its frames have arrived.
    Retiring,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub frame: Frame,
    /// The stream offset just past the frame.
    pub end: u64,
    pub queued_at: Time,
    /// Its bytes were handed back, for another flow to carry.
    superseded: bool,
}

impl Entry {
    fn size(&self) -> u64 {
        self.frame.size() as u64
    }

    fn wants_ack(&self) -> bool {
        matches!(self.frame, Frame::Probe { .. })
            || matches!(self.frame, Frame::Data(chunk) if chunk.wants_ack)
    }

    fn is_awaited_chunk(&self) -> bool {
        matches!(self.frame, Frame::Data(chunk) if chunk.wants_ack && chunk.len >= BULK_CHUNK && !self.superseded)
    }
}

/// What one acknowledgement covered, among the frames that asked for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Delivery {
    pub bytes: u64,
    /// Of `bytes`, the payload that no other flow was asked to carry.
    pub useful: u64,
    pub carried_filler: bool,
    pub carried_large: bool,
    /// How long the flow worked on them.
    pub took: Duration,
    /// The last of the frames.
    pub last: Entry,
}

/// Offsets count the bytes of frames: `acked <= written <= queued`.
#[derive(Debug, Default)]
pub(in crate::protocol) struct Outbox {
    entries: VecDeque<Entry>,
    queued: u64,
    written: u64,
    pub acked: u64,
    acked_at: Time,
    /// Chunks that ask for an acknowledgement, and that no other flow was asked to carry.
    pub(super) awaited_chunks: usize,
    pub(super) standing: Standing,
    pub(super) benched_at: Option<Time>,
    pub(super) gauge: Gauge,
    /// The time that its deliveries took since the kernel's count was `time_on_network`.
    pub(super) worked: Duration,
    pub(super) time_on_network: Duration,
    /// Payload that was handed back for other flows to carry.
    pub resent_bytes: u64,
}

impl Outbox {
    pub fn backlog(&self) -> u64 {
        self.queued - self.acked
    }

    pub fn unwritten(&self) -> u64 {
        self.queued - self.written
    }

    pub fn is_benched(&self) -> bool {
        matches!(self.standing, Standing::Benched { .. })
    }

    pub fn measured_rate(&self) -> Option<f64> {
        self.gauge.measured()
    }

    pub(super) fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.iter()
    }

    pub fn push(&mut self, frame: Frame, now: Time) {
        let is_bare_probe = |entry: &Entry| entry.frame == Frame::Probe { filler: 0 };
        let probes = self.entries.iter().rev().take_while(|entry| is_bare_probe(entry)).count();
        if probes >= REMEMBERED_PROBES && self.unwritten() == 0 {
            self.entries.pop_back();
        }
        self.queued += frame.size() as u64;
        let entry = Entry { frame, end: self.queued, queued_at: now, superseded: false };
        self.awaited_chunks += usize::from(entry.is_awaited_chunk());
        self.entries.push_back(entry);
    }

    /// Since when an acknowledgement is awaited, and how many bytes must arrive before it.
    pub(super) fn awaited(&self) -> Option<(Time, u64)> {
        let entry = self.entries.iter().find(|entry| entry.wants_ack())?;
        Some((entry.queued_at.max(self.acked_at), entry.end - self.acked))
    }

    pub(super) fn gather<R: Region>(&self, messages: &mut Messages<R>, batch: &mut Batch<R>) {
        batch.start = self.written;
        for entry in self.entries.range(self.first_unwritten()..) {
            if !batch.has_room() {
                return;
            }
            let skip = self.written.saturating_sub(entry.end - entry.size()) as usize;
            batch.push_inline(&entry.frame.encode()[skip.min(HEADER_BYTES)..]);
            let skip = skip.saturating_sub(HEADER_BYTES);
            let unwritten = entry.frame.payload().saturating_sub(skip);
            let gathered = unwritten == 0
                || matches!(&entry.frame, Frame::Data(chunk) if messages.gather(chunk, skip, batch));
            if !gathered && !batch.pad(unwritten) {
                return;
            }
            if let Frame::Data(chunk) = &entry.frame
                && entry.frame.is_sealed()
            {
                let bytes = skip.saturating_sub(chunk.len as usize)..HEADER_BYTES;
                batch.push(Part::Seal { total: chunk.total as usize, bytes });
            }
        }
    }

    pub(super) fn handle_written<R: Region>(&mut self, upto: u64, messages: &mut Messages<R>) {
        for entry in self.entries.range(self.first_unwritten()..).take_while(|entry| entry.end <= upto) {
            if let Frame::Data(chunk) = &entry.frame {
                messages.handle_written(chunk);
            }
        }
        self.written = self.written.max(upto);
    }

    pub(super) fn handle_consumed<R: Region>(
        &mut self,
        consumed: u64,
        messages: &mut Messages<R>,
        now: Time,
    ) -> Result<Option<Delivery>, &'static str> {
        if consumed > self.queued {
            return Err("an acknowledgement of bytes that were not sent");
        }
        // Another thread may read the answer before the writer has reported its write.
        self.handle_written(consumed, messages);
        let mut delivery: Option<Delivery> = None;
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.end <= consumed) {
            self.acked = entry.end;
            self.awaited_chunks -= usize::from(entry.is_awaited_chunk());
            if let Frame::Data(chunk) = &entry.frame {
                messages.handle_delivered(chunk);
            }
            if entry.wants_ack() {
                let took = now.saturating_sub(entry.queued_at.max(self.acked_at));
                let sum = delivery.get_or_insert(Delivery {
                    bytes: 0,
                    useful: 0,
                    carried_filler: false,
                    carried_large: false,
                    took,
                    last: entry,
                });
                sum.bytes += entry.size();
                sum.useful += if entry.is_awaited_chunk() { entry.frame.payload() as u64 } else { 0 };
                sum.carried_filler |= matches!(entry.frame, Frame::Probe { filler: 1.. });
                sum.carried_large |= matches!(entry.frame, Frame::Data(chunk) if !chunk.is_eager());
                sum.last = entry;
            }
        }
        if let Some(delivery) = delivery {
            self.acked_at = now;
            self.worked += delivery.took;
        }
        Ok(delivery)
    }

    /// Forgets chunks that asked for no acknowledgement, once another flow's has covered them.
    pub(super) fn forget_received(&mut self, received: u64) {
        let written = self.written;
        let covered = |entry: &mut Entry| {
            let arrived = matches!(entry.frame, Frame::Data(chunk) if chunk.message < received);
            arrived && !entry.wants_ack() && entry.end <= written
        };
        while let Some(entry) = self.entries.pop_front_if(covered) {
            self.acked = entry.end;
        }
    }

    /// Hands every chunk back for other flows to carry. This flow still finishes its frames.
    pub(super) fn supersede<R: Region>(&mut self, messages: &mut Messages<R>) {
        for entry in self.entries.iter_mut().filter(|entry| !entry.superseded) {
            if let Frame::Data(chunk) = &entry.frame {
                messages.requeue(chunk);
                self.resent_bytes += u64::from(chunk.len);
                entry.superseded = true;
            }
        }
        self.awaited_chunks = 0;
    }

    /// Hands every chunk back, because the flow is gone.
    pub(super) fn dissolve<R: Region>(mut self, messages: &mut Messages<R>) {
        self.supersede(messages);
        self.handle_written(self.queued, messages);
    }

    fn first_unwritten(&self) -> usize {
        self.entries.partition_point(|entry| entry.end <= self.written)
    }
}
