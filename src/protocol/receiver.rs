//! The receiving half: places chunks, and answers with acknowledgements and credit.
//!
//! It only ever reacts. Whatever it says may be lost with a flow, and the sender asks again.

use std::collections::VecDeque;

use super::cells::Cells;
use super::flow::{Flow, Flows};
use super::frame::{Ack, Chunk, Frame, HEADER_BYTES, Oversize};
use super::ring::Ring;
use super::tally::{Tally, Wait};
use super::{
    EAGER_MAX, EAGER_RING, EAGER_STREAK, Failure, FlowId, MAX_REQUESTS, MESSAGE_WINDOW, ReadPlan, Region,
    STAGING_BYTES, WORTH_A_CALL,
};

/// While the sender holds this much unused credit, more can wait for the next acknowledgement.
const AMPLE_CREDIT: u64 = 2;
/// Beside a message this large a packet of credit costs nothing, and waiting could cost a round trip.
const PROMPT_CREDIT_FROM: u32 = 256 << 10;
/// A busy receiver confirms this many messages at a time: half of what a ring keeps in flight.
const MESSAGES_PER_ACK: u64 = 2;
/// The sender hears of freed stash well before it can run out.
const REPORT_FREED_BYTES: usize = EAGER_RING / 4;
const REPORT_FREED_MESSAGES: u64 = MESSAGE_WINDOW / 2;

/// What the receiver keeps for each flow.
#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// The frame whose payload is being read, and how much of that is still to come.
    current: Option<(Frame, usize)>,
    /// The chunk whose payload has been read, and whose seal comes next.
    unsealed: Option<Chunk>,
    /// An abort resets a flow before it gives buffers back, so the sealed chunks still to be read are
    /// dropped, lest a seal was copied on its way. After any other reset the sender resends them.
    pub was_reset: bool,
    pub consumed: u64,
    pub discarded: u64,
    pub ack_due: bool,
    /// The sender has asked outright, and is timing the answer.
    probed: bool,
    /// The last chunk was large, so the next is best read straight into its buffer.
    bulk: bool,
}

impl Inbox {
    pub fn in_payload(&self) -> bool {
        self.current.is_some()
    }

    fn trusts(&self, chunk: &Chunk) -> bool {
        chunk.is_eager() || !self.was_reset
    }
}

#[derive(Debug)]
struct Slot<R> {
    region: Option<R>,
    /// What has yet to arrive; `None` before the first chunk.
    missing: Option<Cells>,
    /// Set when the message began to arrive before its receive was posted.
    stash_at: Option<usize>,
    /// What no chunk's header has named yet.
    unclaimed: Option<Cells>,
    /// Two chunks have named the same bytes, so one may overwrite what the other's seal vouched for.
    contested: bool,
    /// Reads in progress into `region`, or of a seal.
    pins: u32,
}

impl<R> Slot<R> {
    const EMPTY: Self =
        Self { region: None, missing: None, stash_at: None, unclaimed: None, contested: false, pins: 0 };

    fn is_whole(&self) -> bool {
        self.missing.is_some_and(|cells| cells.is_empty())
    }

    fn claim(&mut self, chunk: &Chunk) {
        let unclaimed = self.unclaimed.get_or_insert_with(|| Cells::all(chunk.total));
        self.contested |= !unclaimed.contains(chunk.bytes());
        unclaimed.remove(chunk.bytes());
    }
}

#[derive(Debug)]
pub(super) struct Receiver<R> {
    /// Messages from `done` on.
    slots: VecDeque<Slot<R>>,
    pub done: u64,
    pub posted: u64,
    pub received: u64,
    sizes: [u32; MAX_REQUESTS],
    stash: Ring,
    /// One past the highest message seen, and its size.
    started: u64,
    latest_size: u32,
    /// One past the highest message seen that is not eager.
    large_started: u64,
    eager_streak: u32,
    /// One past the last receive that is large enough to need credit.
    credit_needed: u64,
    /// What the last acknowledgement gave as `posted`.
    advertised: u64,
    /// And as `received`.
    reported: u64,
    freed_bytes: usize,
    /// The flow on which the sender was last heard, which is the likeliest to work.
    latest_flow: Option<FlowId>,
    /// No buffer may be touched any more.
    stopped: bool,
}

impl<R: Region> Receiver<R> {
    pub fn new() -> Self {
        Self {
            slots: VecDeque::new(),
            done: 0,
            posted: 0,
            received: 0,
            sizes: [0; MAX_REQUESTS],
            stash: Ring::default(),
            started: 0,
            latest_size: 0,
            large_started: 0,
            eager_streak: 0,
            credit_needed: 0,
            advertised: 0,
            reported: 0,
            freed_bytes: 0,
            latest_flow: None,
            stopped: false,
        }
    }

    pub fn post(&mut self, region: R, tally: &mut Tally) -> Result<(), Failure> {
        let message = self.posted;
        self.posted += 1;
        if self.stopped {
            return Ok(());
        }
        let room = region.size();
        if room > EAGER_MAX {
            self.credit_needed = self.posted;
        }
        let slot = self.slot(message);
        slot.region = Some(region);
        slot.missing.map_or(Ok(()), |cells| fits(cells.total(), room))?;
        self.advance(tally);
        Ok(())
    }

    /// The size of a message that is done, and among the last [`MAX_REQUESTS`].
    pub fn size_of(&self, message: u64) -> usize {
        self.sizes[message as usize % MAX_REQUESTS] as usize
    }

    pub fn stop(&mut self) {
        self.stopped = true;
    }

    pub fn waiting_for(&self) -> Wait {
        match (self.done < self.posted, self.done < self.started) {
            (false, _) => Wait::Nothing,
            (true, true) => Wait::Network,
            (true, false) => Wait::Peer,
        }
    }

    /// `None` while another flow reads a contested message. Such reads take turns, so that the seal
    /// which completes the message is read after every byte of it.
    pub fn plan_read(&mut self, flow: &Flow) -> Option<ReadPlan<R>> {
        let inbox = &flow.inbox;
        let sealed = inbox.unsealed.is_some() || inbox.current.is_some_and(|it| it.0.is_sealed());
        // A read that ran past a header could bring a resend out of turn.
        let large_under_way = self.received < self.large_started;
        let staging = match (sealed, inbox.bulk || large_under_way) {
            (true, _) => 2 * HEADER_BYTES,
            (false, true) => HEADER_BYTES,
            (false, false) => STAGING_BYTES,
        };
        let (chunk, left) = match inbox.current {
            Some((Frame::Data(chunk), left)) => (Some(chunk), left),
            current => (inbox.unsealed, current.map_or(0, |it| it.1)),
        };
        if let Some(chunk) = chunk.filter(|chunk| inbox.trusts(chunk))
            && let Some(slot) = self.incomplete(chunk.message)
            && let (Some(region), None) = (&slot.region, slot.stash_at)
        {
            if slot.contested && slot.pins > 0 {
                return None;
            }
            slot.pins += 1;
            let end = chunk.bytes().end as usize;
            let direct = (left > 0).then(|| (region.clone(), end - left..end));
            return Some(ReadPlan { direct, staging, pinned: Some(chunk.message) });
        }
        Some(ReadPlan::staged((left + staging).min(STAGING_BYTES)))
    }

    pub fn unpin(&mut self, plan: &ReadPlan<R>) {
        if let Some(message) = plan.pinned {
            self.slot(message).pins -= 1;
        }
    }

    pub fn handle_frame(&mut self, flow: &mut Flow, frame: Frame) -> Result<(), Failure> {
        self.latest_flow = Some(flow.id);
        flow.inbox.consumed += HEADER_BYTES as u64;
        match (flow.inbox.unsealed.take(), frame) {
            (Some(chunk), Frame::Seal { intact }) => {
                self.handle_chunk(flow, &chunk, intact);
                return Ok(());
            }
            (None, Frame::Data(_) | Frame::Probe { .. }) => {}
            _ => return Err(Failure::Violation("a seal out of place")),
        }
        flow.inbox.current = Some((frame, frame.payload()));
        if let Frame::Data(chunk) = frame {
            flow.inbox.bulk = !chunk.is_eager() || chunk.len as usize >= WORTH_A_CALL;
            self.admit(&chunk)?;
            if let Some(slot) = self.incomplete(chunk.message).filter(|_| frame.is_sealed()) {
                slot.claim(&chunk);
                self.large_started = self.large_started.max(chunk.message + 1);
            }
        } else {
            self.eager_streak = 0;
        }
        self.handle_placed(flow, 0);
        Ok(())
    }

    fn admit(&mut self, chunk: &Chunk) -> Result<(), Failure> {
        if self.stopped || chunk.message < self.received {
            return Ok(());
        }
        if chunk.message - self.done >= MESSAGE_WINDOW || (!chunk.is_eager() && chunk.message >= self.posted)
        {
            return Err(Failure::Violation("a message beyond its credit"));
        }
        if chunk.message >= self.started {
            (self.started, self.latest_size) = (chunk.message + 1, chunk.total);
            self.eager_streak = if chunk.is_eager() { self.eager_streak.saturating_add(1) } else { 0 };
        }
        let slot = self.slot(chunk.message);
        match (slot.missing, &slot.region) {
            (Some(cells), _) if cells.total() == chunk.total => return Ok(()),
            (Some(_), _) => return Err(Failure::Violation("two sizes for one message")),
            (None, Some(region)) => fits(chunk.total, region.size())?,
            (None, None) => slot.stash_at = Some(chunk.ring_at as usize),
        }
        slot.missing = Some(Cells::all(chunk.total));
        if let Some(at) = slot.stash_at {
            self.stash.grow(at + chunk.total as usize);
        }
        Ok(())
    }

    /// Takes the current frame's payload from the front of `input`.
    pub fn handle_payload(&mut self, flow: &mut Flow, input: &mut &[u8], tally: &mut Tally) {
        let Some((frame, left)) = flow.inbox.current else { return };
        let (bytes, rest) = input.split_at(left.min(input.len()));
        *input = rest;
        if let Frame::Data(chunk) = frame {
            let offset = chunk.bytes().end as usize - left;
            match self.incomplete(chunk.message).filter(|_| flow.inbox.trusts(&chunk)) {
                Some(&mut Slot { stash_at: Some(at), .. }) => {
                    self.stash[at + offset..][..bytes.len()].copy_from_slice(bytes);
                }
                Some(Slot { region: Some(region), .. }) => region.write(offset, bytes),
                _ => {
                    flow.inbox.discarded += bytes.len() as u64;
                    tally.resent_bytes += bytes.len() as u64;
                }
            }
        }
        self.handle_placed(flow, bytes.len());
    }

    /// Notes that `count` more bytes of the current frame's payload are where they belong.
    pub fn handle_placed(&mut self, flow: &mut Flow, count: usize) {
        let Some((frame, left)) = flow.inbox.current else { return };
        flow.inbox.consumed += count as u64;
        flow.inbox.current = (count < left).then_some((frame, left - count));
        match frame {
            _ if count < left => {}
            Frame::Data(chunk) if frame.is_sealed() => flow.inbox.unsealed = Some(chunk),
            Frame::Data(chunk) => self.handle_chunk(flow, &chunk, true),
            _ => (flow.inbox.ack_due, flow.inbox.probed) = (true, true),
        }
    }

    /// A chunk that is not `intact` may have overwritten an earlier copy, which is then lost too.
    fn handle_chunk(&mut self, flow: &mut Flow, chunk: &Chunk, intact: bool) {
        flow.inbox.ack_due |= chunk.wants_ack;
        if let Some(Slot { missing: Some(cells), .. }) = self.incomplete(chunk.message) {
            let bytes = chunk.bytes();
            if !intact {
                cells.insert(bytes);
            } else if flow.inbox.trusts(chunk) {
                cells.remove(bytes);
            }
        }
    }

    /// Completes what can be completed, and decides whether `flow` must now say so.
    pub fn finish_read(&mut self, flows: &mut Flows, flow: FlowId, tally: &mut Tally) {
        let sender_waits = self.advance(tally);
        if sender_waits {
            self.announce(flows);
        }
        if flows.get(flow).is_some_and(|flow| flow.inbox.ack_due) {
            flows.dirty.insert(flow);
        } else {
            self.review_credit(flows);
        }
    }

    /// Returns whether a message arrived whose send is not done until it is acknowledged.
    fn advance(&mut self, tally: &mut Tally) -> bool {
        let mut sender_waits = false;
        while !self.stopped
            && let Some(slot) = self.slots.get((self.received - self.done) as usize)
            && slot.is_whole()
            && slot.pins == 0
        {
            sender_waits |= slot.missing.is_some_and(|cells| cells.total() as usize > EAGER_MAX);
            self.received += 1;
        }
        while !self.stopped
            && self.done < self.received.min(self.posted)
            && let Some(Slot { region: Some(region), missing: Some(cells), stash_at, .. }) =
                self.slots.pop_front()
        {
            let size = cells.total() as usize;
            if let Some(at) = stash_at {
                region.write(0, &self.stash[at..at + size]);
                self.freed_bytes += size;
            }
            self.sizes[self.done as usize % MAX_REQUESTS] = cells.total();
            self.done += 1;
            tally.messages += 1;
            tally.bytes += size as u64;
        }
        sender_waits
    }

    /// Volunteers an acknowledgement if the sender may be waiting for credit or for stash.
    pub fn review_credit(&mut self, flows: &mut Flows) {
        let short = self.advertised < self.started + AMPLE_CREDIT || self.latest_size >= PROMPT_CREDIT_FROM;
        if (short && self.credit_needed > self.advertised && self.eager_streak < EAGER_STREAK)
            || self.freed_bytes >= REPORT_FREED_BYTES
            || self.posted - self.advertised >= REPORT_FREED_MESSAGES
        {
            self.announce(flows);
        }
    }

    fn announce(&mut self, flows: &mut Flows) {
        let id = self.latest_flow.filter(|&id| flows.get(id).is_some()).or_else(|| flows.find(Flow::is_open));
        if let Some(flow) = id.and_then(|id| flows.get_mut(id)) {
            flow.inbox.ack_due = true;
            let id = flow.id;
            flows.dirty.insert(id);
        }
    }

    pub fn ack_can_wait(&self, flow: &Flow) -> bool {
        let starved = self.advertised <= self.started && self.credit_needed > self.advertised;
        self.done < self.posted
            && self.received < self.reported + MESSAGES_PER_ACK
            && !starved
            && !flow.inbox.probed
    }

    /// Writes the acknowledgement that is due, as late as possible so that it is the newest.
    pub fn prepare_write(&mut self, flow: &mut Flow) {
        if flow.control.len() < 2 * HEADER_BYTES && std::mem::take(&mut flow.inbox.ack_due) {
            let ack = Ack { consumed: flow.inbox.consumed, received: self.received, posted: self.posted };
            flow.control.extend(Frame::Ack(ack).encode());
            (self.advertised, self.reported, self.freed_bytes) = (self.posted, self.received, 0);
            flow.inbox.probed = false;
        }
    }

    fn slot(&mut self, message: u64) -> &mut Slot<R> {
        let index = (message - self.done) as usize;
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, || Slot::EMPTY);
        }
        &mut self.slots[index]
    }

    /// The slot of a message that still lacks bytes. Any other bytes are duplicates or padding.
    fn incomplete(&mut self, message: u64) -> Option<&mut Slot<R>> {
        let index = message.checked_sub(self.done).filter(|_| !self.stopped)?;
        self.slots.get_mut(index as usize).filter(|slot| !slot.is_whole())
    }
}

fn fits(sent: u32, room: usize) -> Result<(), Failure> {
    if sent as usize <= room { Ok(()) } else { Err(Failure::Oversize(Oversize { sent, room: room as u32 })) }
}
