//! The frames that one flow was given, kept until the receiver has read them.

use std::collections::VecDeque;
use std::time::Duration;

use super::queue::Queue;
use super::rate::Estimate;
use crate::protocol::features::Features;
use crate::protocol::frame::{Chunk, Frame};
use crate::protocol::host::{Region, Time};
use crate::protocol::limits::HEADER_BYTES;
use crate::protocol::transfer::{Batch, Part};

/// A peer paused for hours is probed for hours; only this many probes are remembered.
const REMEMBERED_PROBES: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Standing {
    /// Takes chunks.
    Active,
    /// Beyond the comm's share of flows, for now.
    #[default]
    Standby,
    /// Its chunks were resent. It is replaced unless it delivers them `by` this time.
    Benched { by: Time },
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    frame: Frame,
    features: Features,
    /// The stream offset just past the frame.
    end: u64,
    queued_at: Time,
    /// No frame was ahead of it.
    alone: bool,
    /// Its bytes were handed back, for another flow to carry.
    superseded: bool,
}

impl Entry {
    fn is_sealed(&self) -> bool {
        self.frame.is_sealed() && !self.features.contains(Features::NO_SEALS)
    }

    fn size(&self) -> u64 {
        (HEADER_BYTES + self.frame.payload() + if self.is_sealed() { HEADER_BYTES } else { 0 }) as u64
    }

    fn wants_ack(&self) -> bool {
        matches!(self.frame, Frame::Probe { .. } | Frame::Data(Chunk { wants_ack: true, .. }))
    }
}

/// What one acknowledgement covered.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Delivery {
    pub bytes: u64,
    /// How long the flow worked on them.
    pub took: Duration,
    /// When the last of them was sent.
    pub sent_at: Time,
}

/// Offsets count the bytes of frames: `acked <= written <= queued`.
#[derive(Debug, Default)]
pub(in crate::protocol) struct Outbox {
    entries: VecDeque<Entry>,
    queued: u64,
    written: u64,
    pub acked: u64,
    acked_at: Time,
    /// The end of the last frame that asks for an acknowledgement.
    asked: u64,
    /// When it last took a chunk, or opened.
    pub(super) used_at: Time,
    /// When it was last late with nothing in flight, which is the receiver's doing and not the path's.
    pub(super) excused_at: Time,
    pub(super) standing: Standing,
    /// Whether its handshake met a standing queue; `None` until the kernel has been asked.
    pub(super) met_queue: Option<bool>,
    pub estimate: Estimate,
    /// The median rate of the flows on its rail.
    pub(super) typical_rate: f64,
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

    pub(super) fn unasked(&self) -> u64 {
        self.queued - self.asked.max(self.acked)
    }

    pub fn is_benched(&self) -> bool {
        matches!(self.standing, Standing::Benched { .. })
    }

    pub(super) fn is_active(&self) -> bool {
        self.standing == Standing::Active
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = Chunk> {
        self.entries
            .iter()
            .filter_map(|it| if let Frame::Data(chunk) = it.frame { Some(chunk) } else { None })
    }

    /// When each frame was sent, or the flow last had an answer if that is later.
    pub(super) fn waits(&self) -> impl DoubleEndedIterator<Item = Time> {
        self.entries.iter().map(|entry| entry.queued_at.max(self.acked_at))
    }

    pub fn push(&mut self, frame: Frame, features: Features, now: Time) {
        let is_bare_probe = |entry: &Entry| entry.frame == Frame::Probe { filler: 0 };
        let probes = self.entries.iter().rev().take_while(|entry| is_bare_probe(entry)).count();
        if probes >= REMEMBERED_PROBES && self.unwritten() == 0 {
            self.entries.pop_back();
        }
        let alone = self.entries.is_empty();
        let mut entry = Entry { frame, features, end: 0, queued_at: now, alone, superseded: false };
        self.queued += entry.size();
        entry.end = self.queued;
        if entry.wants_ack() {
            self.asked = self.queued;
        }
        self.entries.push_back(entry);
    }

    /// Since when an acknowledgement is awaited, and how many bytes must arrive before it.
    pub fn awaited(&self) -> Option<(Time, u64)> {
        let entry = self.entries.iter().find(|entry| entry.wants_ack())?;
        Some((entry.queued_at.max(self.acked_at), entry.end - self.acked))
    }

    /// Since when an acknowledgement is awaited, if TCP has meanwhile been seen with nothing in flight.
    pub fn unanswered_since(&self) -> Option<Time> {
        self.awaited().map(|(since, _)| since).filter(|&since| self.excused_at > since)
    }

    pub(super) fn gather<R: Region>(&self, queue: &mut Queue<R>, batch: &mut Batch<R>) {
        batch.start = self.written;
        for entry in self.entries.range(self.first_unwritten()..) {
            if !batch.has_room() {
                return;
            }
            let skip = self.written.saturating_sub(entry.end - entry.size()) as usize;
            batch.push_inline(&entry.features.use_in(entry.frame.encode())[skip.min(HEADER_BYTES)..]);
            let (skip, payload) = (skip.saturating_sub(HEADER_BYTES), entry.frame.payload());
            let is_whole = match &entry.frame {
                Frame::Data(chunk) => queue.gather(chunk, skip.min(payload), batch),
                _ => batch.pad(payload - skip),
            };
            match entry.frame {
                _ if !is_whole => return,
                Frame::Data(Chunk { total, .. }) if entry.is_sealed() => batch.push(Part::Seal {
                    total: total as usize,
                    bytes: skip.saturating_sub(payload)..HEADER_BYTES,
                }),
                _ => {}
            }
        }
    }

    pub(super) fn handle_written<R: Region>(&mut self, upto: u64, queue: &mut Queue<R>) {
        for entry in self.entries.range(self.first_unwritten()..).take_while(|entry| entry.end <= upto) {
            if let Frame::Data(chunk) = &entry.frame {
                queue.handle_written(chunk);
            }
        }
        self.written = self.written.max(upto);
    }

    pub(super) fn handle_consumed<R: Region>(
        &mut self,
        consumed: u64,
        queue: &mut Queue<R>,
        now: Time,
    ) -> Result<Option<Delivery>, &'static str> {
        if consumed > self.queued {
            return Err("an acknowledgement of bytes that were not sent");
        }
        // A driver may read the answer before it has reported the write.
        self.handle_written(consumed, queue);
        let (before, since) = (self.acked, self.waits().next().unwrap_or(now));
        let mut sent_at = None;
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.end <= consumed) {
            (self.acked, self.acked_at, sent_at) = (entry.end, now, Some(entry.queued_at));
            if let Frame::Data(chunk) = &entry.frame {
                queue.handle_delivered(chunk);
            }
            if entry.wants_ack() {
                self.estimate.sample_round_trip(now.saturating_sub(entry.queued_at), entry.alone);
            }
        }
        let (bytes, took) = (self.acked - before, now.saturating_sub(since));
        self.estimate.sample_rate(bytes, took);
        Ok(sent_at.map(|sent_at| Delivery { bytes, took, sent_at }))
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
    pub(super) fn supersede<R: Region>(&mut self, queue: &mut Queue<R>) {
        for entry in self.entries.iter_mut().filter(|entry| !entry.superseded) {
            if let Frame::Data(chunk) = &entry.frame {
                queue.requeue(chunk);
                self.resent_bytes += u64::from(chunk.len);
                entry.superseded = true;
            }
        }
    }

    /// Hands every chunk back, because the flow is gone.
    pub(super) fn dissolve<R: Region>(mut self, queue: &mut Queue<R>) {
        self.supersede(queue);
        self.handle_written(self.queued, queue);
    }

    fn first_unwritten(&self) -> usize {
        self.entries.partition_point(|entry| entry.end <= self.written)
    }
}
