//! Puts chunks where they belong, and decides when to acknowledge them.
//!
//! A message that has no receive yet waits in its socket, where it costs no copy. It is read into a
//! stash instead if it is small, if it could hold up a posted receive, or if the wait is long and
//! the process has memory to spare.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::cells::Cells;
use crate::protocol::failure::Failure;
use crate::protocol::features::Features;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::flow_id::FlowId;
use crate::protocol::frame::{Ack, Chunk, Frame, Oversize};
use crate::protocol::host::{Region, Time};
use crate::protocol::limits::{
    BULK, BYTE_WINDOW, EAGER_MAX, HEADER_BYTES, MAX_REQUESTS, MESSAGE_WINDOW, STAGING_BYTES,
};
use crate::protocol::pool::{Block, Pool};
use crate::protocol::tally::{Tally, Wait};
use crate::protocol::transfer::ReadPlan;

/// A message waits in its socket for at most this long. Its send may be done, and a sender that is
/// closing or exiting waits only a second to hear that it arrived.
const LONGEST_PARKING: Duration = Duration::from_millis(100);
/// A busy receiver confirms this many messages at a time: half of what a ring keeps in flight.
const MESSAGES_PER_ACK: u64 = 2;
/// Release 0.1.0's senders expect credit unasked, except after this many eager messages in a row.
const EAGER_STREAK: u32 = 4;

#[derive(Debug)]
struct Slot<R> {
    region: Option<R>,
    /// Holds what was read before the receive was posted.
    stash: Option<Block>,
    /// What has yet to arrive; `None` before the first chunk.
    missing: Option<Cells>,
    /// What no sealed chunk has named yet.
    unclaimed: Option<Cells>,
    /// Two sealed chunks have named the same bytes, so one may overwrite what the other's seal covered.
    contested: bool,
    /// Reads in progress into `region`, or of a seal.
    pins: u32,
}

impl<R> Slot<R> {
    const EMPTY: Self =
        Self { region: None, stash: None, missing: None, unclaimed: None, contested: false, pins: 0 };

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
pub(in crate::protocol) struct Receiver<R> {
    /// Messages from `done` on.
    slots: VecDeque<Slot<R>>,
    pub done: u64,
    pub posted: u64,
    pub received: u64,
    sizes: [u32; MAX_REQUESTS],
    pool: Arc<Pool>,
    /// The size of the messages that have begun to arrive and have no receive.
    early_bytes: u64,
    /// When parked flows must be read after all. It stands until no message is waiting.
    parking_ends: Option<Time>,
    may_park: bool,
    /// One past the highest message seen, and the highest that is sealed.
    started: u64,
    sealed_started: u64,
    eager_streak: u32,
    /// What the sender's last frame used.
    features: Features,
    /// The sender has probed since the last post, so it may be waiting for credit.
    credit_wanted: bool,
    /// What the last acknowledgement gave as `received`.
    reported: u64,
    /// The flow on which the sender was last heard, which is the likeliest to work.
    latest_flow: Option<FlowId>,
    /// No buffer may be touched any more.
    stopped: bool,
}

impl<R: Region> Receiver<R> {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self {
            slots: VecDeque::new(),
            done: 0,
            posted: 0,
            received: 0,
            sizes: [0; MAX_REQUESTS],
            pool,
            early_bytes: 0,
            parking_ends: None,
            may_park: true,
            started: 0,
            sealed_started: 0,
            eager_streak: 0,
            features: Features::NONE,
            credit_wanted: false,
            reported: 0,
            latest_flow: None,
            stopped: false,
        }
    }

    pub fn post(&mut self, region: R, flows: &mut Flows, tally: &mut Tally) -> Result<(), Failure> {
        let message = self.posted;
        self.posted += 1;
        if self.stopped {
            return Ok(());
        }
        flows.resume_reading();
        let slot = self.slot(message);
        let (missing, stash) = (slot.missing, slot.stash.take());
        missing.map_or(Ok(()), |cells| fits(cells.total(), region.size()))?;
        if let (Some(missing), Some(stash)) = (missing, stash) {
            let reading =
                flows.iter().filter_map(|flow| flow.inbox.chunk()).filter(|it| it.0.message == message);
            let partial = reading.map(|(chunk, left)| chunk.offset..chunk.bytes().end - left as u32);
            for bytes in missing.gaps().chain(partial) {
                region.write(bytes.start as usize, &stash[bytes.start as usize..bytes.end as usize]);
            }
        }
        slot.region = Some(region);
        self.early_bytes -= missing.map_or(0, |cells| cells.total().into());
        let expects_credit = !self.features.contains(Features::AHEAD_OF_CREDIT)
            && (self.eager_streak < EAGER_STREAK || missing.is_some());
        if self.advance(tally) | std::mem::take(&mut self.credit_wanted) | expects_credit {
            self.announce(flows);
        }
        Ok(())
    }

    /// The size of a message that is done, and among the last [`MAX_REQUESTS`].
    pub fn size_of(&self, message: u64) -> usize {
        self.sizes[message as usize % MAX_REQUESTS] as usize
    }

    pub fn stop(&mut self, flows: &mut Flows) {
        self.stopped = true;
        flows.resume_reading();
    }

    pub fn waiting_for(&self) -> Wait {
        match (self.done < self.posted, self.done < self.started) {
            (false, _) => Wait::Nothing,
            (true, true) => Wait::Network,
            (true, false) => Wait::Peer,
        }
    }

    /// Ends a long parking. Returns when to be called again.
    pub fn review(&mut self, flows: &mut Flows, now: Time) -> Option<Time> {
        if self.started <= self.posted.max(self.received) {
            (self.parking_ends, self.may_park) = (None, true);
            return None;
        }
        let ends = *self.parking_ends.get_or_insert(now + LONGEST_PARKING);
        if std::mem::replace(&mut self.may_park, now < ends) && now >= ends {
            flows.resume_reading();
        }
        self.may_park.then_some(ends)
    }

    /// `None` if the flow is parked, or while another flow reads a contested message. Those reads take
    /// turns, so that the seal which completes the message is read after every byte of it.
    pub fn plan_read(&mut self, flow: &mut Flow) -> Option<ReadPlan<R>> {
        // Only `resume_reading` ends a parking, since it tells the driver to watch the flow again.
        let inbox = Some(&mut flow.inbox).filter(|inbox| !inbox.parked)?;
        // A read that ran past a sealed chunk's header could bring a resend out of turn.
        let staging = match (inbox.chunk(), inbox.bulk || self.received < self.sealed_started) {
            (Some(_), _) if inbox.sealed => 2 * HEADER_BYTES,
            (_, true) => HEADER_BYTES,
            (_, false) => STAGING_BYTES,
        };
        // No resend can be stuck behind a parked message, since no receive is waiting for one.
        let is_early = self.received >= self.posted && !inbox.was_reset;
        if let Some((chunk, left)) = inbox.chunk().filter(|_| inbox.is_trusted())
            && let Some(index) = self.incomplete_index(chunk.message)
        {
            let slot = &mut self.slots[index];
            if is_early && slot.region.is_none() && !chunk.is_eager() {
                if !self.may_park && slot.stash.is_none() {
                    slot.stash = self.pool.try_take(chunk.total as usize);
                }
                inbox.parked = self.may_park || slot.stash.is_none();
            }
            if inbox.parked || (slot.contested && slot.pins > 0) {
                return None;
            }
            if let Some(region) = &slot.region {
                slot.pins += 1;
                let end = chunk.bytes().end as usize;
                let (direct, staging) = match region.is_polled() {
                    true => (None, (left + staging).min(STAGING_BYTES)),
                    false => ((left > 0).then(|| (region.clone(), end - left..end)), staging),
                };
                return Some(ReadPlan { direct, staging, pinned: Some(chunk.message) });
            }
        }
        Some(ReadPlan::staged((inbox.current.map_or(0, |it| it.1) + staging).min(STAGING_BYTES)))
    }

    pub fn unpin(&mut self, plan: &ReadPlan<R>) {
        if let Some(message) = plan.pinned {
            self.slot(message).pins -= 1;
        }
    }

    pub fn handle_frame(&mut self, flow: &mut Flow, frame: Frame, features: Features) -> Result<(), Failure> {
        self.latest_flow = Some(flow.id);
        flow.inbox.consumed += HEADER_BYTES as u64;
        match (flow.inbox.before_seal.take(), frame) {
            (Some(chunk), Frame::Seal { intact }) => {
                self.handle_chunk(flow, &chunk, intact);
                return Ok(());
            }
            (None, Frame::Data(_) | Frame::Probe { .. }) => {}
            _ => return Err(Failure::Violation("a seal out of place")),
        }
        self.features = features;
        flow.inbox.current = Some((frame, frame.payload()));
        flow.inbox.sealed = frame.is_sealed() && !features.contains(Features::NO_SEALS);
        if let Frame::Data(chunk) = frame {
            flow.inbox.bulk = !chunk.is_eager() || chunk.len as usize >= BULK;
            self.admit(&chunk, flow.inbox.sealed)?;
            if let Some(slot) = self.incomplete(chunk.message).filter(|_| flow.inbox.sealed) {
                slot.claim(&chunk);
                self.sealed_started = self.sealed_started.max(chunk.message + 1);
            }
        } else {
            (self.eager_streak, self.credit_wanted) = (0, true);
        }
        self.handle_placed(flow, 0);
        Ok(())
    }

    fn admit(&mut self, chunk: &Chunk, sealed: bool) -> Result<(), Failure> {
        const BEYOND_CREDIT: Failure = Failure::Violation("a message beyond its credit");
        if self.stopped || chunk.message < self.received {
            return Ok(());
        }
        let needs_credit = sealed || !(chunk.is_eager() || self.features.contains(Features::AHEAD_OF_CREDIT));
        if chunk.message - self.done >= MESSAGE_WINDOW || (needs_credit && chunk.message >= self.posted) {
            return Err(BEYOND_CREDIT);
        }
        if chunk.message >= self.started {
            self.started = chunk.message + 1;
            self.eager_streak = if chunk.is_eager() { self.eager_streak.saturating_add(1) } else { 0 };
        }
        let early_bytes = self.early_bytes + u64::from(chunk.total);
        let slot = self.slot(chunk.message);
        match (slot.missing, &slot.region) {
            (Some(cells), _) if cells.total() == chunk.total => return Ok(()),
            (Some(_), _) => return Err(Failure::Violation("two sizes for one message")),
            (None, Some(region)) => fits(chunk.total, region.size())?,
            (None, None) if early_bytes > BYTE_WINDOW => return Err(BEYOND_CREDIT),
            (None, None) => self.early_bytes = early_bytes,
        }
        self.slot(chunk.message).missing = Some(Cells::all(chunk.total));
        Ok(())
    }

    /// Takes the current frame's payload from the front of `input`.
    pub fn handle_payload(&mut self, flow: &mut Flow, input: &mut &[u8], tally: &mut Tally) {
        let Some((frame, left)) = flow.inbox.current else { return };
        let (bytes, rest) = input.split_at(left.min(input.len()));
        *input = rest;
        if let Frame::Data(chunk) = frame {
            let offset = chunk.bytes().end as usize - left;
            match self.incomplete_index(chunk.message).filter(|_| flow.inbox.is_trusted()) {
                Some(index) => match &mut self.slots[index] {
                    Slot { region: Some(region), .. } => region.write(offset, bytes),
                    Slot { stash, .. } => stash.get_or_insert_with(|| self.pool.take(chunk.total as usize))
                        [offset..][..bytes.len()]
                        .copy_from_slice(bytes),
                },
                None => {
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
            Frame::Data(chunk) if flow.inbox.sealed => flow.inbox.before_seal = Some(chunk),
            Frame::Data(chunk) => self.handle_chunk(flow, &chunk, true),
            _ => (flow.inbox.ack_due, flow.inbox.probed) = (true, true),
        }
    }

    /// A chunk that is not `intact` may have overwritten an earlier copy, which is then lost too.
    fn handle_chunk(&mut self, flow: &mut Flow, chunk: &Chunk, intact: bool) {
        flow.inbox.ack_due |= chunk.wants_ack;
        if let Some(Slot { missing: Some(cells), .. }) = self.incomplete(chunk.message) {
            if !intact {
                cells.insert(chunk.bytes());
            } else if flow.inbox.is_trusted() {
                cells.remove(chunk.bytes());
            }
        }
    }

    /// Completes what can be completed, and decides whether `flow` must now say so.
    pub fn finish_read(&mut self, flows: &mut Flows, flow: FlowId, tally: &mut Tally) {
        let sender_waits = self.advance(tally);
        if flows.get(flow).is_some_and(|flow| flow.inbox.ack_due) {
            flows.dirty.insert(flow);
        } else if sender_waits {
            self.announce(flows);
        }
    }

    /// Returns whether a message arrived whose send may not be done until it is acknowledged.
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
            && let Some(Slot { missing: Some(cells), .. }) = self.slots.pop_front()
        {
            self.sizes[self.done as usize % MAX_REQUESTS] = cells.total();
            self.done += 1;
            tally.messages += 1;
            tally.bytes += u64::from(cells.total());
        }
        sender_waits
    }

    /// Gives a new flow the credit, if the last one may have taken it along.
    pub fn handle_opened(&mut self, flows: &mut Flows, id: FlowId) {
        if self.done < self.posted && !self.features.contains(Features::AHEAD_OF_CREDIT) {
            self.latest_flow = Some(id);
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
        self.done < self.posted
            && self.received < self.reported + MESSAGES_PER_ACK
            && self.features.contains(Features::AHEAD_OF_CREDIT)
            && !flow.inbox.probed
    }

    /// Writes the acknowledgement that is due, as late as possible so that it is the newest.
    pub fn prepare_write(&mut self, flow: &mut Flow) {
        if flow.control.len() < 2 * HEADER_BYTES && std::mem::take(&mut flow.inbox.ack_due) {
            let ack = Ack { consumed: flow.inbox.consumed, received: self.received, posted: self.posted };
            flow.control.extend(Frame::Ack(ack).encode());
            (self.reported, flow.inbox.probed) = (self.received, false);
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
        self.incomplete_index(message).map(|index| &mut self.slots[index])
    }

    fn incomplete_index(&self, message: u64) -> Option<usize> {
        let index = message.checked_sub(self.done).filter(|_| !self.stopped)? as usize;
        self.slots.get(index)?.missing.is_some_and(|cells| !cells.is_empty()).then_some(index)
    }
}

fn fits(sent: u32, room: usize) -> Result<(), Failure> {
    if sent as usize <= room { Ok(()) } else { Err(Failure::Oversize(Oversize { sent, room: room as u32 })) }
}
