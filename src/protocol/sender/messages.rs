//! The sender's window of messages, from the post of each until the receiver has taken it.

use std::collections::VecDeque;
use std::ops::Range;

use crate::protocol::cells::Cells;
use crate::protocol::frame::Chunk;
use crate::protocol::ring::{LINE, Ring};
use crate::protocol::{
    Batch, EAGER_MAX, EAGER_RING, EAGER_STREAK, MESSAGE_WINDOW, Part, Region, Tally, WORTH_A_CALL,
};

#[derive(Debug)]
struct Message<R> {
    region: R,
    /// What no working flow has been given yet.
    unsent: Cells,
    /// What no flow was ever given; the rest of `unsent` is a resend.
    fresh_from: u32,
    /// Where an eager message was copied to, counted in bytes since the ring was last empty.
    ring_at: Option<usize>,
    /// Chunks that a flow holds but has not handed to the kernel.
    unwritten: u32,
    /// Writes in progress from `region`.
    pins: u32,
}

impl<R> Message<R> {
    fn is_eager(&self) -> bool {
        self.unsent.total() as usize <= EAGER_MAX
    }
}

/// `base <= done <= admitted <= posted`, and `base <= received <= admitted`.
#[derive(Debug)]
pub(super) struct Messages<R> {
    window: VecDeque<Message<R>>,
    base: u64,
    /// Sends that are over for the caller.
    pub done: u64,
    /// Messages that may travel: each has credit, or a place in the ring.
    admitted: u64,
    /// No message before this one has unsent cells.
    first_unsent: u64,
    pub received: u64,
    credit: u64,
    ring: Ring,
    ring_head: usize,
    eager_streak: u32,
    /// Messages from this one on were taken back, and are never sent.
    limit: u64,
}

impl<R: Region> Messages<R> {
    pub fn new() -> Self {
        Self {
            window: VecDeque::new(),
            base: 0,
            done: 0,
            admitted: 0,
            first_unsent: 0,
            received: 0,
            credit: 0,
            ring: Ring::default(),
            ring_head: 0,
            eager_streak: 0,
            limit: u64::MAX,
        }
    }

    pub fn posted(&self) -> u64 {
        self.base + self.window.len() as u64
    }

    pub fn post(&mut self, region: R) {
        let unsent = Cells::all(region.size() as u32);
        self.window.push_back(Message {
            region,
            unsent,
            fresh_from: 0,
            ring_at: None,
            unwritten: 0,
            pins: 0,
        });
    }

    /// Gives up every message that is not done.
    pub fn abandon(&mut self) {
        self.limit = self.done;
    }

    pub fn is_abandoned(&self, message: u64) -> bool {
        message >= self.limit
    }

    /// Whether a message has yet to reach the receiver.
    pub fn has_undelivered(&self) -> bool {
        self.received < self.posted().min(self.limit)
    }

    /// Whether the oldest message that is not done waits for the receiver to post.
    pub fn is_starved(&self) -> bool {
        self.done == self.admitted && self.admitted < self.posted()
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
        for message in self.received..received {
            tally.messages += 1;
            tally.bytes += u64::from(self.window[(message - self.base) as usize].unsent.total());
        }
        self.received = self.received.max(received);
        self.credit = self.credit.max(credit);
        self.complete();
        Ok(news)
    }

    /// Advances `done`, and forgets what both ends have finished with.
    pub fn complete(&mut self) {
        while self.done < self.admitted.min(self.limit) {
            let message = &self.window[(self.done - self.base) as usize];
            let replayable = message.is_eager() && message.unsent.is_empty() && message.unwritten == 0;
            if message.pins > 0 || !(replayable || self.done < self.received) {
                break;
            }
            self.done += 1;
        }
        while self.base < self.done.min(self.received).min(self.credit) {
            self.window.pop_front();
            self.base += 1;
        }
    }

    /// Returns whether to ask for credit, which the receiver has stopped volunteering.
    pub fn admit(&mut self) -> bool {
        while self.admitted < self.posted().min(self.base + MESSAGE_WINDOW).min(self.limit) {
            let index = (self.admitted - self.base) as usize;
            if self.window[index].is_eager() {
                let size = self.window[index].region.size();
                let Some(at) = self.place_in_ring(size) else { break };
                self.ring.grow(at % EAGER_RING + size);
                self.window[index].region.read(&mut self.ring[at % EAGER_RING..][..size]);
                self.window[index].ring_at = Some(at);
                self.eager_streak = self.eager_streak.saturating_add(1);
            } else {
                let must_ask = std::mem::take(&mut self.eager_streak) >= EAGER_STREAK;
                if self.admitted >= self.credit {
                    return must_ask;
                }
            }
            self.admitted += 1;
        }
        false
    }

    fn place_in_ring(&mut self, size: usize) -> Option<usize> {
        let oldest = self.window.iter().find_map(|message| message.ring_at);
        let mut at = oldest.map_or(0, |_| self.ring_head);
        if at % EAGER_RING + size > EAGER_RING {
            at = at.next_multiple_of(EAGER_RING);
        }
        (at + size - oldest.unwrap_or(0) <= EAGER_RING).then(|| {
            self.ring_head = (at + size).next_multiple_of(LINE);
            at
        })
    }

    /// The oldest message with cells to send, and those cells.
    pub fn next_unsent(&mut self) -> Option<(u64, Cells)> {
        self.first_unsent = self.first_unsent.max(self.received);
        while self.first_unsent < self.admitted.min(self.limit) {
            let unsent = self.window[(self.first_unsent - self.base) as usize].unsent;
            if !unsent.is_empty() {
                return Some((self.first_unsent, unsent));
            }
            self.first_unsent += 1;
        }
        None
    }

    /// Hands out unsent bytes as a chunk, and says how many of them are a resend.
    pub fn take(&mut self, message: u64, bytes: Range<u32>) -> (Chunk, u32) {
        let entry = &mut self.window[(message - self.base) as usize];
        let resent = entry.fresh_from.clamp(bytes.start, bytes.end) - bytes.start;
        entry.fresh_from = entry.fresh_from.max(bytes.end);
        entry.unsent.remove(bytes.clone());
        entry.unwritten += 1;
        let chunk = Chunk {
            message,
            total: entry.unsent.total(),
            offset: bytes.start,
            len: bytes.end - bytes.start,
            ring_at: (entry.ring_at.unwrap_or(0) % EAGER_RING) as u32,
            wants_ack: false,
        };
        (chunk, resent)
    }

    /// Makes a chunk's bytes unsent again.
    pub fn requeue(&mut self, chunk: &Chunk) {
        if let Some(message) = self.undelivered(chunk.message) {
            message.unsent.insert(chunk.bytes());
            self.first_unsent = self.first_unsent.min(chunk.message);
        }
    }

    /// Notes that a chunk arrived, which makes a resend of it needless.
    pub fn handle_delivered(&mut self, chunk: &Chunk) {
        if let Some(message) = self.undelivered(chunk.message) {
            message.unsent.remove(chunk.bytes());
        }
    }

    /// Notes that a chunk was written, or never will be.
    pub fn handle_written(&mut self, chunk: &Chunk) {
        if let Some(message) = self.undelivered(chunk.message) {
            message.unwritten -= 1;
        }
    }

    /// Adds a chunk's payload, less its first `skip` bytes, to a write. Returns `false`, adding
    /// nothing, once the receiver has the message: its buffer may then be the caller's again.
    pub fn gather(&mut self, chunk: &Chunk, skip: usize, batch: &mut Batch<R>) -> bool {
        let bytes = chunk.offset as usize + skip..chunk.bytes().end as usize;
        let still_lent = (self.done..self.limit).contains(&chunk.message);
        let Some(message) = self.undelivered(chunk.message) else { return false };
        if chunk.is_eager() && !(still_lent && bytes.len() >= WORTH_A_CALL) {
            batch.push_inline(&self.ring[chunk.ring_at as usize..][bytes]);
        } else {
            message.pins += 1;
            batch.push(Part::Payload { message: chunk.message, region: message.region.clone(), bytes });
        }
        true
    }

    pub fn unpin(&mut self, batch: &Batch<R>) {
        for part in batch.parts() {
            if let Part::Payload { message, .. } = part {
                self.window[(message - self.base) as usize].pins -= 1;
            }
        }
    }

    fn undelivered(&mut self, message: u64) -> Option<&mut Message<R>> {
        (message >= self.received).then(|| &mut self.window[(message - self.base) as usize])
    }
}
