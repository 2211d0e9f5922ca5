//! A comm's sends, from the post of each until the receiver has taken it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::eager_ring::EagerRing;
use crate::protocol::cells::Cells;
use crate::protocol::features::Features;
use crate::protocol::frame::Chunk;
use crate::protocol::host::Region;
use crate::protocol::limits::{BYTE_WINDOW, EAGER_MAX, MESSAGE_WINDOW};
use crate::protocol::pool::{Block, Pool};
use crate::protocol::tally::Tally;
use crate::protocol::transfer::{Batch, Part};

/// A message this small is copied behind its header, which costs less than a slice of its own.
const INLINE_MAX: usize = 1 << 10;
/// An abort copies at most this much: what a socket holds by default, and so what NCCL's would deliver.
const SALVAGE_BYTES: u64 = 4 << 20;

#[derive(Debug)]
struct Message<R> {
    region: R,
    /// Stands in for `region` once the send is done or salvaged, until the receiver has the message.
    replay: Option<Block>,
    /// The bytes of all messages before it.
    start: u64,
    /// What no working flow has been given yet.
    unsent: Cells,
    /// What no flow was ever given; the rest of `unsent` is a resend.
    fresh_from: u32,
    ring_at: Option<usize>,
    /// Chunks that a flow holds but has not handed to the kernel.
    unwritten: u32,
    /// Writes in progress from `region`.
    pins: u32,
    /// The kernel may read `region` until the receiver has the message.
    zero_copied: bool,
}

impl<R> Message<R> {
    fn size(&self) -> usize {
        self.unsent.total() as usize
    }

    fn is_with_the_kernel(&self) -> bool {
        self.unsent.is_empty() && self.unwritten == 0 && self.pins == 0 && !self.zero_copied
    }
}

/// `base <= done <= admitted <= posted`, `base <= received <= admitted`, and `base <= credit`.
#[derive(Debug)]
pub(in crate::protocol) struct Queue<R> {
    messages: VecDeque<Message<R>>,
    base: u64,
    /// Sends that are over for the caller.
    pub done: u64,
    /// Messages that flow control has let go.
    admitted: u64,
    /// No message before this one has unsent cells.
    first_unsent: u64,
    pub received: u64,
    credit: u64,
    posted_bytes: u64,
    /// Messages from this one on were taken back, and are never sent.
    limit: u64,
    /// The receiver is owed the messages before this one, as well as those that are done.
    promised: u64,
    /// Grows whenever some of the oldest undelivered message arrives.
    pub progress: u64,
    pub features: Features,
    ring: EagerRing,
    pool: Arc<Pool>,
}

impl<R: Region> Queue<R> {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self {
            messages: VecDeque::new(),
            base: 0,
            done: 0,
            admitted: 0,
            first_unsent: 0,
            received: 0,
            credit: 0,
            posted_bytes: 0,
            limit: u64::MAX,
            promised: 0,
            progress: 0,
            features: Features::NONE,
            ring: EagerRing::default(),
            pool,
        }
    }

    pub fn posted(&self) -> u64 {
        self.base + self.messages.len() as u64
    }

    pub fn post(&mut self, region: R) {
        let (start, size) = (self.posted_bytes, region.size());
        self.posted_bytes += size as u64;
        self.messages.push_back(Message {
            region,
            replay: None,
            start,
            unsent: Cells::all(size as u32),
            fresh_from: 0,
            ring_at: None,
            unwritten: 0,
            pins: 0,
            zero_copied: false,
        });
    }

    /// Copies the first sends that are not done, for [`abandon`](Self::abandon) to keep.
    pub fn salvage(&mut self) {
        if !self.features.contains(Features::AHEAD_OF_CREDIT) {
            return;
        }
        let first = self.done.max(self.received);
        for number in first..self.admitted {
            let size = self.message(number).size();
            let fits = self.bytes(first..number + 1) <= SALVAGE_BYTES;
            let Some(mut block) = fits.then(|| self.pool.try_take(size)).flatten() else { return };
            let message = self.message(number);
            message.region.read(&mut block);
            message.replay = Some(block);
        }
    }

    /// Reads no buffer again, and gives up the messages from the first that would need its own.
    pub fn abandon(&mut self) {
        if self.is_abandoned() {
            return;
        }
        self.limit = self.done;
        // Only with this feature does the driver say which buffers the kernel refers to.
        while self.features.contains(Features::AHEAD_OF_CREDIT) && self.limit < self.admitted {
            let message = &self.messages[(self.limit - self.base) as usize];
            if self.limit >= self.received && message.replay.is_none() && !message.is_with_the_kernel() {
                break;
            }
            self.limit += 1;
        }
        self.promise_delivery();
    }

    fn is_abandoned(&self) -> bool {
        self.limit != u64::MAX
    }

    /// After an abort, whether a flow with a chunk of this message, or its kernel, may read the buffer.
    pub fn needs_buffer(&self, number: u64) -> bool {
        let Some(message) = self.messages.get(number.wrapping_sub(self.base) as usize) else { return false };
        number >= self.done && (number >= self.limit || message.zero_copied || message.pins > 0)
    }

    pub fn promise_delivery(&mut self) {
        self.promised = self.admitted;
    }

    pub fn owes_receiver(&self) -> bool {
        self.received < self.promised.min(self.limit).max(self.done)
    }

    /// Whether a message has yet to reach the receiver.
    pub fn has_undelivered(&self) -> bool {
        self.received < self.posted().min(self.limit)
    }

    /// The bytes that are free to travel, and have yet to arrive.
    pub fn bytes_under_way(&self) -> u64 {
        self.bytes(self.received..self.admitted)
    }

    /// The bytes of sends that are done, and not yet acknowledged.
    pub fn unconfirmed_bytes(&self) -> u64 {
        self.bytes(self.received.min(self.done)..self.done)
    }

    /// Whether flow control holds a message back.
    pub fn is_blocked(&self) -> bool {
        self.admitted < self.posted().min(self.limit)
    }

    /// Whether the oldest message that has yet to arrive has, for all that is known, no receive. It may
    /// then be waiting in the receiver's socket.
    pub fn may_be_parked(&self) -> bool {
        self.received >= self.credit && self.has_undelivered()
    }

    /// Takes in the receiver's counts. Returns whether they are news.
    pub fn handle_counts(
        &mut self,
        received: u64,
        credit: u64,
        tally: &mut Tally,
    ) -> Result<bool, &'static str> {
        if received > self.admitted {
            return Err("an acknowledgement of a message that was not sent");
        }
        let news = received > self.received || credit > self.credit;
        for number in self.received..received {
            let message = self.message(number);
            message.replay = None;
            tally.messages += 1;
            tally.bytes += message.size() as u64;
        }
        self.progress += received.saturating_sub(self.received);
        self.received = self.received.max(received);
        self.credit = self.credit.max(credit);
        self.complete();
        Ok(news)
    }

    /// Advances `done`, and forgets what both ends have finished with.
    pub fn complete(&mut self) {
        while self.done < self.admitted.min(self.limit) {
            let message = &self.messages[(self.done - self.base) as usize];
            if self.done < self.received && message.pins == 0 {
                self.done += 1;
            } else if message.size() <= EAGER_MAX && message.is_with_the_kernel() && !self.is_abandoned() {
                self.finish_with_copy(self.pool.take(message.size()));
            } else {
                break;
            }
        }
        while self.base < self.done.min(self.received).min(self.credit) {
            self.messages.pop_front();
            self.base += 1;
        }
    }

    /// Whether the caller may be waiting for nothing but the acknowledgement of its oldest send.
    pub fn can_finish_early(&mut self) -> bool {
        self.features.contains(Features::AHEAD_OF_CREDIT)
            && !self.is_abandoned()
            && (self.received..self.admitted).contains(&self.done)
            && self.message(self.done).is_with_the_kernel()
            && self.bytes(self.received..self.done + 1) <= BYTE_WINDOW
            && self.next_unsent().is_none()
    }

    /// Copies that send and reports it done. Returns whether there was memory for it.
    pub fn finish_early(&mut self) -> bool {
        let size = self.message(self.done).size();
        self.pool.try_take(size).map(|block| self.finish_with_copy(block)).is_some()
    }

    fn finish_with_copy(&mut self, mut block: Block) {
        let message = self.message(self.done);
        message.region.read(&mut block);
        message.replay = Some(block);
        self.done += 1;
    }

    /// Lets go of the messages that the receiver has room for.
    pub fn admit(&mut self) {
        while self.admitted < self.posted().min(self.base + MESSAGE_WINDOW).min(self.limit) {
            let size = self.message(self.admitted).size();
            let has_room = if self.features.contains(Features::AHEAD_OF_CREDIT) {
                self.admitted < self.credit || self.bytes(self.credit..self.admitted + 1) <= BYTE_WINDOW
            } else if size <= EAGER_MAX {
                let at = self.ring.place(size, self.messages.iter().find_map(|message| message.ring_at));
                self.message(self.admitted).ring_at = at;
                at.is_some()
            } else {
                self.admitted < self.credit
            };
            if !has_room {
                break;
            }
            self.admitted += 1;
        }
    }

    /// The oldest message with cells to send, and those cells.
    pub fn next_unsent(&mut self) -> Option<(u64, Cells)> {
        self.first_unsent = self.first_unsent.max(self.received);
        while self.first_unsent < self.admitted.min(self.limit) {
            let unsent = self.message(self.first_unsent).unsent;
            if !unsent.is_empty() {
                return Some((self.first_unsent, unsent));
            }
            self.first_unsent += 1;
        }
        None
    }

    /// Hands out unsent bytes as a chunk, and says how many of them are a resend.
    pub fn take(&mut self, number: u64, bytes: Range<u32>) -> (Chunk, u32) {
        let message = self.message(number);
        let resent = message.fresh_from.clamp(bytes.start, bytes.end) - bytes.start;
        message.fresh_from = message.fresh_from.max(bytes.end);
        message.unsent.remove(bytes.clone());
        message.unwritten += 1;
        let chunk = Chunk {
            message: number,
            total: message.unsent.total(),
            offset: bytes.start,
            len: bytes.end - bytes.start,
            ring_at: message.ring_at.map_or(0, EagerRing::offset),
            wants_ack: false,
        };
        (chunk, resent)
    }

    /// Makes a chunk's bytes unsent again.
    pub fn requeue(&mut self, chunk: &Chunk) {
        if let Some(message) = self.undelivered(chunk.message) {
            message.unsent.insert(chunk.bytes());
            if message.replay.is_none() && self.is_abandoned() {
                self.limit = self.limit.min(chunk.message);
            }
            self.first_unsent = self.first_unsent.min(chunk.message);
        }
    }

    /// Notes that a chunk arrived, which makes a resend of it needless.
    pub fn handle_delivered(&mut self, chunk: &Chunk) {
        if let Some(message) = self.undelivered(chunk.message) {
            message.unsent.remove(chunk.bytes());
            self.progress += u64::from(chunk.message == self.received);
        }
    }

    /// Notes that a chunk was written, or never will be.
    pub fn handle_written(&mut self, chunk: &Chunk) {
        if let Some(message) = self.undelivered(chunk.message) {
            message.unwritten -= 1;
        }
    }

    /// Adds a chunk's payload, less its first `skip` bytes, to a write. Returns whether it all fitted.
    pub fn gather(&mut self, chunk: &Chunk, skip: usize, batch: &mut Batch<R>) -> bool {
        let bytes = chunk.offset as usize + skip..chunk.bytes().end as usize;
        match self.undelivered(chunk.message) {
            _ if bytes.is_empty() => {}
            // The buffer may be the caller's again, and the receiver drops whatever comes.
            None => return batch.pad(bytes.len()),
            Some(Message { replay: Some(replay), .. }) => return batch.push_what_fits(&replay[bytes]),
            Some(message) if bytes.len() == message.size() && bytes.len() <= INLINE_MAX => {
                batch.push_copy_of(&message.region);
            }
            Some(message) => {
                message.pins += 1;
                batch.push(Part::Payload { message: chunk.message, region: message.region.clone(), bytes });
            }
        }
        true
    }

    pub fn unpin(&mut self, batch: &Batch<R>) {
        for part in batch.parts() {
            if let Part::Payload { message, .. } = part {
                let message = self.message(*message);
                message.pins -= 1;
                message.zero_copied |= batch.zero_copied && message.size() > EAGER_MAX;
            }
        }
    }

    fn bytes(&self, messages: Range<u64>) -> u64 {
        let start = |number: u64| {
            self.messages.get((number - self.base) as usize).map_or(self.posted_bytes, |it| it.start)
        };
        start(messages.end) - start(messages.start)
    }

    fn message(&mut self, number: u64) -> &mut Message<R> {
        &mut self.messages[(number - self.base) as usize]
    }

    fn undelivered(&mut self, number: u64) -> Option<&mut Message<R>> {
        (number >= self.received).then(|| self.message(number))
    }
}
