//! A comm's sends, from the post of each until the receiver has taken it.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use crate::protocol::copy::CopyJob;
use crate::protocol::host::Region;
use crate::protocol::limits::{BYTE_WINDOW, CHUNK_ALIGNMENT, MESSAGE_WINDOW};
use crate::protocol::pool::Block;
use crate::protocol::tally::Tally;
use crate::protocol::wire::frame::Chunk;

/// An abort copies at most this much: what a socket holds by default, and so what NCCL's would deliver.
const KEPT_AT_ABORT: u64 = 4 << 20;

/// Where the bytes of a message are.
#[derive(Clone, Debug)]
pub enum Source<R> {
    /// Pinned until the writer hands it back.
    Buffer(R),
    Copy(Block),
}

#[derive(Debug)]
enum Replay {
    None,
    /// A copy is being made, or there was no memory for one.
    Tried,
    /// Stands in for the buffer until the receiver has the message.
    Kept(Block),
}

#[derive(Debug)]
struct Message<R> {
    region: R,
    replay: Replay,
    /// The bytes of all messages before it.
    start: u64,
    /// Chunks that a flow holds and has not handed to the kernel, and those that TCP has yet to send.
    unwritten: u32,
    unsent: u32,
    /// Writes and copies in progress from `region`.
    pins: u32,
    /// The kernel may read `region` until the receiver has the message.
    zero_copied: bool,
}

/// `base <= done <= admitted <= posted`, `base <= received <= admitted`, and `base <= peer_posted`.
#[derive(Debug)]
pub(in crate::protocol) struct Queue<R> {
    messages: VecDeque<Message<R>>,
    base: u64,
    /// Sends that are over for the caller.
    pub done: u64,
    /// Messages that flow control has let go.
    admitted: u64,
    /// The message and the offset from which no chunk has been cut yet.
    cursor: (u64, u32),
    /// Chunks that no working flow holds.
    resends: BTreeSet<Chunk>,
    pub received: u64,
    peer_posted: u64,
    posted_bytes: u64,
    /// Messages from this one on were taken back, and are never sent.
    limit: u64,
    /// The receiver is owed the messages before this one, as well as those that are done.
    promised: u64,
    /// The caller is about to take the buffers back. The messages before this one are copied, and no others.
    keep_until: Option<u64>,
    /// Grows whenever some of the oldest undelivered message arrives.
    pub progress: u64,
}

impl<R: Region> Queue<R> {
    pub fn new() -> Self {
        Self {
            messages: VecDeque::new(),
            base: 0,
            done: 0,
            admitted: 0,
            cursor: (0, 0),
            resends: BTreeSet::new(),
            received: 0,
            peer_posted: 0,
            posted_bytes: 0,
            limit: u64::MAX,
            promised: 0,
            keep_until: None,
            progress: 0,
        }
    }

    pub fn posted(&self) -> u64 {
        self.base + self.messages.len() as u64
    }

    pub fn post(&mut self, region: R) {
        let start = self.posted_bytes;
        self.posted_bytes += region.size() as u64;
        let replay = Replay::None;
        self.messages.push_back(Message {
            region,
            replay,
            start,
            unwritten: 0,
            unsent: 0,
            pins: 0,
            zero_copied: false,
        });
    }

    /// The size of the send that was posted last, while that is known.
    pub fn latest_size(&self) -> Option<usize> {
        self.messages.back().map(|message| message.region.size())
    }

    /// Asks for copies of the first sends that are not done, for [`abandon`](Self::abandon) to keep.
    pub fn keep_pending(&mut self) {
        let first = self.done.max(self.received);
        let fitting = (first..self.admitted).take_while(|&last| self.bytes(first..last + 1) <= KEPT_AT_ABORT);
        self.keep_until = Some(first + fitting.count() as u64);
    }

    /// Whether some thread is still making one of those copies, or one that it had begun before.
    pub fn is_keeping(&self) -> bool {
        let mut pending = (self.done.max(self.received)..self.admitted).map(|number| self.message(number));
        pending.any(|message| matches!(message.replay, Replay::Tried) && message.pins > 0)
    }

    /// Reads no buffer again, and gives up the messages from the first that would need its own.
    pub fn abandon(&mut self) {
        if self.is_abandoned() {
            return;
        }
        let can_arrive = |&number: &u64| {
            let message = self.message(number);
            let is_with_kernel = self.is_handed_out(number) && message.unwritten + message.pins == 0;
            let is_kept = matches!(message.replay, Replay::Kept(_));
            number < self.received || is_kept || (is_with_kernel && !message.zero_copied)
        };
        self.limit = self.done + (self.done..self.admitted).take_while(can_arrive).count() as u64;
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

    /// The bytes that are free to travel after the oldest send that is not done.
    pub fn bytes_behind_oldest(&self) -> u64 {
        self.bytes((self.done + 1).min(self.admitted)..self.admitted)
    }

    /// The bytes of sends that are done, and not yet acknowledged.
    pub fn unconfirmed_bytes(&self) -> u64 {
        self.bytes(self.received.min(self.done)..self.done)
    }

    /// Whether nothing but an answer from the receiver can move the caller on: flow control holds a
    /// message back, or there was no memory to copy the oldest send.
    pub fn waits_for_news(&self) -> bool {
        let lacks_copy = |message: &Message<R>| matches!(message.replay, Replay::Tried) && message.pins == 0;
        self.blocked_at().is_some()
            || (self.done < self.admitted.min(self.limit) && lacks_copy(self.message(self.done)))
    }

    /// The receives that are known to be posted, if flow control holds a message back.
    pub fn blocked_at(&self) -> Option<u64> {
        (self.admitted < self.posted().min(self.limit)).then_some(self.peer_posted)
    }

    /// Whether the oldest message that has yet to arrive has, for all that is known, no receive. It may
    /// then be waiting in the receiver's socket.
    pub fn may_be_parked(&self) -> bool {
        self.received >= self.peer_posted && self.has_undelivered()
    }

    /// Takes in the receiver's counts. Returns whether they are news.
    pub fn handle_counts(
        &mut self,
        received: u64,
        posted: u64,
        tally: &mut Tally,
    ) -> Result<bool, &'static str> {
        if received > self.cursor.0 {
            return Err("an acknowledgement of a message that was not sent");
        }
        let news = received > self.received || posted > self.peer_posted;
        for number in self.received..received {
            let message = self.message_mut(number);
            message.replay = Replay::Tried;
            tally.messages += 1;
            tally.bytes += message.region.size() as u64;
        }
        while self.resends.first().is_some_and(|chunk| chunk.message < received) {
            self.resends.pop_first();
        }
        self.progress += received.saturating_sub(self.received);
        self.received = self.received.max(received);
        self.peer_posted = self.peer_posted.max(posted);
        self.complete();
        Ok(news)
    }

    /// Advances `done`, and forgets what both ends have finished with.
    pub fn complete(&mut self) {
        while self.done < self.admitted.min(self.limit) {
            let message = self.message(self.done);
            let is_kept = matches!(message.replay, Replay::Kept(_)) && self.is_sent(self.done);
            if message.pins > 0 || !(self.done < self.received || (is_kept && !self.is_abandoned())) {
                break;
            }
            self.done += 1;
        }
        while self.base < self.done.min(self.received).min(self.peer_posted) {
            self.messages.pop_front();
            self.base += 1;
        }
    }

    fn is_handed_out(&self, number: u64) -> bool {
        number < self.cursor.0 && self.resends.iter().all(|chunk| chunk.message != number)
    }

    /// Whether all of a message has left this host. What is still in the kernel would be lost if the
    /// process ended and an acknowledgement then reset the socket.
    fn is_sent(&self, number: u64) -> bool {
        let message = self.message(number);
        self.is_handed_out(number) && message.unsent == 0 && !message.zero_copied
    }

    /// The size of the oldest send that is not done, if a copy could make it so.
    pub fn next_to_keep(&self) -> Option<usize> {
        let is_waiting = (self.received..self.cursor.0).contains(&self.done) && !self.is_abandoned();
        let message = is_waiting.then(|| self.message(self.done))?;
        let has_room = self.bytes(self.received..self.done + 1) <= BYTE_WINDOW;
        (has_room && matches!(message.replay, Replay::None) && !message.zero_copied)
            .then(|| message.region.size())
    }

    /// A send to copy: one that an abort is about to take back, or the oldest if that `is_wanted`.
    pub fn poll_copy(&mut self, is_wanted: bool) -> Option<CopyJob<R>> {
        let is_untried = |&number: &u64| matches!(self.message(number).replay, Replay::None);
        let number = match self.keep_until {
            Some(end) if !self.is_abandoned() => (self.done.max(self.received)..end).find(is_untried)?,
            None if is_wanted && self.is_sent(self.done) => self.done,
            _ => return None,
        };
        let message = self.message_mut(number);
        message.replay = Replay::Tried;
        message.pins += 1;
        Some(CopyJob::Keep { message: number, region: message.region.clone() })
    }

    pub fn handle_kept(&mut self, number: u64, block: Option<Block>) {
        self.message_mut(number).pins -= 1;
        if let Some((message, block)) = self.undelivered(number).zip(block) {
            message.replay = Replay::Kept(block);
        }
    }

    /// Lets go of the messages that the receiver has room for.
    pub fn admit(&mut self) {
        while self.admitted < self.posted().min(self.base + MESSAGE_WINDOW).min(self.limit)
            && (self.admitted < self.peer_posted
                || self.bytes(self.peer_posted..self.admitted + 1) <= BYTE_WINDOW)
        {
            self.admitted += 1;
        }
    }

    /// The chunk to send next: a resend, or else all that is left of the oldest message that is not cut up.
    pub fn peek(&self) -> Option<Chunk> {
        let (message, offset) = self.cursor;
        let fresh = (message < self.admitted).then(|| {
            let total = self.message(message).region.size() as u32;
            Chunk { message, offset, len: total - offset, total }
        });
        self.resends.first().copied().or(fresh).filter(|chunk| chunk.message < self.limit)
    }

    /// Whether [`peek`](Self::peek) shows a resend.
    pub fn has_resend(&self) -> bool {
        !self.resends.is_empty()
    }

    /// Hands out what [`peek`](Self::peek) showed. A new chunk is cut to about `most` bytes.
    pub fn take(&mut self, mut chunk: Chunk, most: u32) -> Chunk {
        if self.resends.pop_first().is_none() {
            // Even pieces, so that no message ends in a sliver.
            let pieces = chunk.len.div_ceil(most.next_multiple_of(CHUNK_ALIGNMENT)).max(1);
            chunk.len = chunk.len.min(chunk.len.div_ceil(pieces).next_multiple_of(CHUNK_ALIGNMENT));
            self.cursor = if chunk.is_last() {
                (chunk.message + 1, 0)
            } else {
                (chunk.message, chunk.offset + chunk.len)
            };
        }
        let message = self.message_mut(chunk.message);
        message.unwritten += 1;
        message.unsent += 1;
        chunk
    }

    pub fn requeue(&mut self, chunk: &Chunk) {
        let Some(message) = self.undelivered(chunk.message) else { return };
        if !matches!(message.replay, Replay::Kept(_)) && self.is_abandoned() {
            self.limit = self.limit.min(chunk.message);
        }
        self.resends.insert(*chunk);
    }

    /// Notes that a chunk arrived, which makes a resend of it needless.
    pub fn handle_delivered(&mut self, chunk: &Chunk) {
        self.resends.remove(chunk);
        self.progress += u64::from(chunk.message == self.received);
    }

    /// Notes that a chunk was written, or never will be.
    pub fn handle_written(&mut self, chunk: &Chunk) {
        if let Some(message) = self.undelivered(chunk.message) {
            message.unwritten -= 1;
        }
    }

    /// Notes that TCP has sent a chunk, or never will.
    pub fn handle_sent(&mut self, chunk: &Chunk) {
        if let Some(message) = self.undelivered(chunk.message) {
            message.unsent -= 1;
        }
    }

    /// `None` once the receiver has the message: the buffer may be the caller's again.
    pub fn borrow(&mut self, chunk: &Chunk) -> Option<Source<R>> {
        let message = self.undelivered(chunk.message)?;
        if let Replay::Kept(block) = &message.replay {
            return Some(Source::Copy(block.clone()));
        }
        message.pins += 1;
        Some(Source::Buffer(message.region.clone()))
    }

    pub fn unpin(&mut self, number: u64, zero_copied: bool) {
        let message = self.message_mut(number);
        message.pins -= 1;
        message.zero_copied |= zero_copied;
    }

    fn bytes(&self, messages: Range<u64>) -> u64 {
        let start = |number: u64| {
            self.messages.get((number - self.base) as usize).map_or(self.posted_bytes, |it| it.start)
        };
        start(messages.end) - start(messages.start)
    }

    fn message(&self, number: u64) -> &Message<R> {
        &self.messages[(number - self.base) as usize]
    }

    fn message_mut(&mut self, number: u64) -> &mut Message<R> {
        &mut self.messages[(number - self.base) as usize]
    }

    fn undelivered(&mut self, number: u64) -> Option<&mut Message<R>> {
        (number >= self.received).then(|| self.message_mut(number))
    }
}
