//! The frames that one flow was given, kept until the receiver has read them.

use std::collections::VecDeque;
use std::time::Duration;

use super::crossing::Crossing;
use super::queue::Queue;
use super::rate::Estimate;
use crate::protocol::host::{Region, Time};
use crate::protocol::wire::frame::{Ack, Ask, Chunk, Frame};
use crate::protocol::wire::record::HEADER_BYTES;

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
    /// Its place among the flow's frames, from 1.
    number: u64,
    /// Its bytes on the wire, which are known for sure once it is written.
    size: u64,
    queued_at: Time,
    /// No frame was ahead of it, or it is a probe behind others, as all are on a path that has grown longer.
    alone: bool,
    /// Its chunk was handed back, for another flow to carry.
    superseded: bool,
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

/// A frame is queued, then taken by the writer, written to the kernel, and sent by TCP. Each of those
/// fields counts the leading entries that have come so far.
#[derive(Debug, Default)]
pub(in crate::protocol) struct Outbox {
    entries: VecDeque<Entry>,
    taken: usize,
    written: usize,
    sent: usize,
    /// Frames that were ever queued, and the last that the writer has reported as written.
    frames: u64,
    reported: u64,
    /// The frames that the receiver has read. An acknowledgement that comes aside may overtake the writer's report.
    read: u64,
    backlog: u64,
    unwritten: u64,
    /// Bytes queued since a frame last asked for an acknowledgement.
    unasked: u64,
    pub acked: u64,
    acked_at: Time,
    /// When it last took a chunk, or opened.
    pub(super) used_at: Time,
    /// When it was last late with nothing in flight, which is the receiver's doing and not the path's,
    /// and whether it was still so at the last look.
    pub(super) cleared_at: Time,
    pub(super) is_clear: bool,
    /// When a flow that awaits its welcome was last told to write something, and whether it has yet to.
    pub(super) nudged_at: Time,
    pub nudge_due: bool,
    pub(super) standing: Standing,
    /// Whether its handshake met a standing queue; `None` until the kernel has been asked.
    pub(super) met_queue: Option<bool>,
    /// Its writer waits to hear that the kernel has sent all that it holds.
    pub(super) awaits_drain: bool,
    pub(super) crossing: Crossing,
    pub estimate: Estimate,
    /// The median rate of the flows on its rail.
    pub(super) typical_rate: f64,
    /// Payload that was handed back for other flows to carry.
    pub resent_bytes: u64,
}

impl Outbox {
    pub fn backlog(&self) -> u64 {
        self.backlog
    }

    pub fn unwritten(&self) -> u64 {
        self.unwritten
    }

    pub(super) fn unasked(&self) -> u64 {
        self.unasked.min(self.backlog)
    }

    /// Whether the kernel may hold frames that it has not sent.
    pub fn has_unsent(&self) -> bool {
        self.sent < self.written
    }

    pub fn is_benched(&self) -> bool {
        matches!(self.standing, Standing::Benched { .. })
    }

    pub(super) fn is_active(&self) -> bool {
        self.standing == Standing::Active
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = Chunk> {
        self.entries.iter().filter_map(|entry| entry.frame.chunk())
    }

    /// Whether it has yet to deliver the filler with which it is to prove itself.
    pub(super) fn is_on_probation(&self) -> bool {
        self.entries.front().is_some_and(|entry| matches!(entry.frame, Frame::Probe { filler: 1.. }))
    }

    /// When each frame was sent, or the flow last had an answer if that is later.
    pub(super) fn waits(&self) -> impl DoubleEndedIterator<Item = Time> {
        self.entries.iter().map(|entry| entry.queued_at.max(self.acked_at))
    }

    pub fn push(&mut self, frame: Frame, now: Time) {
        let is_bare_probe = |entry: &&Entry| entry.frame == Frame::Probe { filler: 0 };
        let probes = self.entries.iter().rev().take_while(is_bare_probe).count();
        if probes >= REMEMBERED_PROBES && self.written == self.entries.len() {
            self.backlog -= self.entries.pop_back().map_or(0, |entry| entry.size);
            self.written = self.entries.len();
            self.taken = self.written;
            self.sent = self.sent.min(self.written);
        }
        let size = (HEADER_BYTES + frame.payload()) as u64;
        let alone = self.entries.iter().all(|entry| is_bare_probe(&entry) && frame.chunk().is_none());
        self.frames += 1;
        self.backlog += size;
        self.unwritten += size;
        self.unasked = if frame.wants_ack() { 0 } else { self.unasked + size };
        self.entries.push_back(Entry {
            frame,
            number: self.frames,
            size,
            queued_at: now,
            alone,
            superseded: false,
        });
    }

    /// Since when an acknowledgement is awaited, and how many bytes must arrive before it.
    pub fn awaited(&self) -> Option<(Time, u64)> {
        let last = self.entries.iter().position(|entry| entry.frame.wants_ack())?;
        let bytes = self.entries.range(..=last).map(|entry| entry.size).sum();
        Some((self.entries[last].queued_at.max(self.acked_at), bytes))
    }

    /// Since when an acknowledgement is awaited, if TCP has meanwhile been seen with nothing in flight.
    pub fn unanswered_since(&self) -> Option<Time> {
        self.awaited().map(|(since, _)| since).filter(|&since| self.cleared_at > since)
    }

    pub fn has_untaken(&self) -> bool {
        self.taken < self.entries.len()
    }

    pub fn take(&mut self) -> Option<Frame> {
        let Entry { frame, number, .. } = *self.entries.get(self.taken)?;
        self.taken += 1;
        self.crossing.handle_frame(&frame, number);
        Some(frame)
    }

    /// Takes back what the last frame asks, if it is a chunk that the writer has yet to take.
    pub(super) fn withdraw_ask(&mut self) -> Ask {
        match self.entries.range_mut(self.taken..).next_back() {
            Some(Entry { frame: Frame::Data { ask, .. }, .. }) => std::mem::take(ask),
            _ => Ask::default(),
        }
    }

    /// Notes that the writer's next frame is with the kernel, as `size` bytes.
    pub(super) fn handle_written<R: Region>(&mut self, size: u64, queue: &mut Queue<R>) {
        self.reported += 1;
        let entry = &mut self.entries[self.written];
        self.backlog = self.backlog - entry.size + size;
        self.unwritten = self.unwritten - entry.size + size;
        entry.size = size;
        self.advance(self.written + 1, 0, queue);
        if self.reported <= self.read {
            self.pop(queue).frame.chunk().iter().for_each(|chunk| queue.handle_delivered(chunk));
        }
    }

    /// Notes that the kernel has sent all but the last `unsent` bytes of the frames that are written.
    pub(super) fn handle_unsent<R: Region>(&mut self, unsent: u64, queue: &mut Queue<R>) {
        let (mut sent, mut left) = (self.written, unsent);
        while sent > self.sent && left > 0 {
            sent -= 1;
            left = left.saturating_sub(self.entries[sent].size);
        }
        self.advance(0, sent, queue);
    }

    /// Counts at least this many entries as written, and as sent.
    fn advance<R: Region>(&mut self, written: usize, sent: usize, queue: &mut Queue<R>) {
        for entry in self.entries.range(self.written..written.max(self.written)) {
            self.unwritten -= entry.size;
            entry.frame.chunk().iter().for_each(|chunk| queue.handle_written(chunk));
        }
        for entry in self.entries.range(self.sent..sent.max(self.sent)) {
            entry.frame.chunk().iter().for_each(|chunk| queue.handle_sent(chunk));
        }
        self.written = self.written.max(written);
        self.sent = self.sent.max(sent);
    }

    /// Removes the first entry, which the receiver has read.
    fn pop<R: Region>(&mut self, queue: &mut Queue<R>) -> Entry {
        self.advance(1, 1, queue);
        let entry = self.entries.pop_front().expect("the caller has seen it");
        self.taken -= 1;
        self.written -= 1;
        self.sent -= 1;
        self.backlog -= entry.size;
        self.acked += entry.size;
        entry
    }

    pub(super) fn handle_ack<R: Region>(
        &mut self,
        ack: &Ack,
        queue: &mut Queue<R>,
        now: Time,
    ) -> Result<Option<Delivery>, &'static str> {
        if ack.frames > if ack.aside_for.is_some() { self.frames } else { self.reported } {
            return Err("an acknowledgement of frames that were not sent");
        }
        if ack.aside_for.is_none() {
            self.crossing.handle_ack(ack);
        }
        self.read = self.read.max(ack.frames);
        let frames = self.read.min(self.reported);
        let (before, since) = (self.acked, self.waits().next().unwrap_or(now));
        let mut sent_at = None;
        while self.entries.front().is_some_and(|entry| entry.number <= frames) {
            let entry = self.pop(queue);
            self.acked_at = now;
            sent_at = Some(entry.queued_at);
            entry.frame.chunk().iter().for_each(|chunk| queue.handle_delivered(chunk));
            if entry.frame.wants_ack() {
                self.estimate.sample_round_trip(now.saturating_sub(entry.queued_at), entry.alone);
            }
        }
        let (bytes, took) = (self.acked - before, now.saturating_sub(since));
        self.estimate.sample_rate(bytes, took);
        Ok(sent_at.map(|sent_at| Delivery { bytes, took, sent_at }))
    }

    /// Forgets chunks that asked for no acknowledgement, once another flow's has covered them.
    /// Returns their bytes.
    pub(super) fn forget_received<R: Region>(&mut self, queue: &mut Queue<R>) -> u64 {
        let before = self.acked;
        while self.written > 0
            && let Frame::Data { chunk, ask: Ask { at_once: false, .. }, .. } = self.entries[0].frame
            && chunk.message < queue.received
        {
            self.pop(queue);
        }
        self.acked - before
    }

    /// Hands every chunk back for other flows to carry. This flow still finishes its frames.
    pub(super) fn supersede<R: Region>(&mut self, queue: &mut Queue<R>) {
        for entry in self.entries.iter_mut().filter(|entry| !entry.superseded) {
            if let Some(chunk) = entry.frame.chunk() {
                queue.requeue(&chunk);
                self.resent_bytes += u64::from(chunk.len);
                entry.superseded = true;
            }
        }
    }

    /// Hands every chunk back, because the flow is gone.
    pub(super) fn dissolve<R: Region>(mut self, queue: &mut Queue<R>) {
        self.supersede(queue);
        self.advance(self.entries.len(), self.entries.len(), queue);
    }
}
