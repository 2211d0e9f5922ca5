//! Says where each chunk lands.
//!
//! A chunk lands in its receive's buffer and is checked there, or else in a block, from which it is placed
//! once it has passed its check. Only the first flow to bring a chunk may write it to the buffer, so a
//! damaged duplicate never overwrites bytes that were checked.
//!
//! A large message that has no receive yet waits in its socket, where it costs no copy. It is read into
//! blocks instead if it could hold up a posted receive, or if the wait is long and there is memory.

mod acks;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use self::acks::Asker;
use super::arrivals::Arrivals;
use crate::protocol::copy::Placement;
use crate::protocol::failure::Failure;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::flow_id::FlowId;
use crate::protocol::host::{Region, Time};
use crate::protocol::limits::{BULK, BYTE_WINDOW, MAX_REQUESTS, MESSAGE_WINDOW};
use crate::protocol::pool::Block;
use crate::protocol::send::budget::FlowBudget;
use crate::protocol::tally::{Tally, Wait};
use crate::protocol::wire::frame::{Chunk, Oversize};

/// A message waits in its socket for at most this long. Its send may be done, and a sender that is
/// closing or exiting waits only a second to hear that it arrived.
const LONGEST_PARKING: Duration = Duration::from_millis(100);

/// Where the payload of a chunk goes.
#[derive(Debug)]
pub enum Landing<R> {
    /// Its receive's buffer, which is pinned until the reader lets go of it.
    Buffer(R),
    /// A block. If that is optional and the pool is spent, the reader asks again.
    Block { is_optional: bool },
    /// It has arrived on another flow, or the comm is closed.
    Nowhere,
    /// It stays in the socket until the flow is named as ready.
    Later,
}

#[derive(Debug)]
struct Slot<R> {
    region: Option<R>,
    /// `None` before the first chunk.
    size: Option<u32>,
    is_whole: bool,
    /// Chunks in blocks, and readers that have the buffer pinned.
    holds: u32,
    /// Who is to hear when it and all before it are whole.
    asker: Option<Asker>,
}

/// A flow's right to write a chunk to its buffer.
#[derive(Debug)]
struct Claim {
    flow: FlowId,
    chunk: Chunk,
    is_pinned: bool,
}

#[derive(Debug)]
pub(in crate::protocol) struct Receiver<R> {
    /// Messages from `done` on.
    slots: VecDeque<Slot<R>>,
    arrivals: Arrivals,
    claims: Vec<Claim>,
    /// Chunks that have passed their check and wait to be placed.
    blocks: VecDeque<(Chunk, Block)>,
    pub done: u64,
    pub posted: u64,
    pub received: u64,
    /// Grows with every chunk that is new.
    pub progress: u64,
    sizes: [u32; MAX_REQUESTS],
    /// The size of the message that began to arrive last.
    pub latest_size: usize,
    /// The size of the messages that have begun to arrive and have no receive.
    early_bytes: u64,
    /// When parked flows must be read after all. It stands until no message is waiting.
    parking_ends: Option<Time>,
    may_park: bool,
    /// One past the highest message seen.
    started: u64,
    /// The latest flow that the sender has offered for the acknowledgements that it asks aside.
    return_flow: Option<FlowId>,
    decompresses: bool,
    budget: Arc<FlowBudget>,
    is_busy: bool,
    /// No buffer may be touched any more.
    stopped: bool,
}

impl<R: Region> Receiver<R> {
    pub fn new(decompresses: bool, budget: Arc<FlowBudget>) -> Self {
        Self {
            slots: VecDeque::new(),
            arrivals: Arrivals::default(),
            claims: Vec::new(),
            blocks: VecDeque::new(),
            done: 0,
            posted: 0,
            received: 0,
            progress: 0,
            sizes: [0; MAX_REQUESTS],
            latest_size: 0,
            early_bytes: 0,
            parking_ends: None,
            may_park: true,
            started: 0,
            return_flow: None,
            decompresses,
            budget,
            is_busy: false,
            stopped: false,
        }
    }

    pub fn post(&mut self, region: R, flows: &mut Flows) -> Result<(), Failure> {
        let message = self.posted;
        self.posted += 1;
        if self.stopped {
            return Ok(());
        }
        flows.resume_reading();
        let slot = self.slot(message);
        let size = slot.size.unwrap_or(0);
        fits(size, region.size())?;
        slot.region = Some(region);
        self.early_bytes -= u64::from(size);
        acks::announce_post(flows);
        Ok(())
    }

    /// The size of a message that is done, and among the last [`MAX_REQUESTS`].
    pub fn size_of(&self, message: u64) -> usize {
        self.sizes[message as usize % MAX_REQUESTS] as usize
    }

    pub fn stop(&mut self, flows: &mut Flows) {
        self.stopped = true;
        self.blocks.clear();
        flows.resume_reading();
    }

    pub fn waiting_for(&self) -> Wait {
        match (self.done < self.posted, self.done < self.started) {
            (false, _) => Wait::Nothing,
            (true, true) => Wait::Network,
            (true, false) => Wait::Peer,
        }
    }

    /// Tells the interface whether large messages are due on this comm.
    pub fn report(&mut self, is_waiting: bool) {
        let is_busy = is_waiting && self.latest_size > BULK;
        if std::mem::replace(&mut self.is_busy, is_busy) != is_busy {
            self.budget.count_receiver(is_busy);
        }
    }

    /// Ends a long parking. Returns when to be called again.
    pub fn review(&mut self, flows: &mut Flows, now: Time) -> Option<Time> {
        if self.started <= self.posted.max(self.received) {
            self.parking_ends = None;
            self.may_park = true;
            return None;
        }
        let ends = *self.parking_ends.get_or_insert(now + LONGEST_PARKING);
        if self.may_park && now >= ends {
            flows.resume_reading();
        }
        self.may_park = now < ends;
        self.may_park.then_some(ends)
    }

    /// A reader asks before each read to the buffer, since a duplicate may have arrived meanwhile.
    pub fn landing(
        &mut self,
        flow: &mut Flow,
        chunk: &Chunk,
        is_compressed: bool,
        has_memory: bool,
    ) -> Result<Landing<R>, Failure> {
        self.admit(chunk)?;
        if !self.is_missing(chunk) {
            return Ok(Landing::Nowhere);
        }
        let Some(region) = &self.slots[(chunk.message - self.done) as usize].region else {
            // No resend can be stuck behind it, since no receive is waiting for one.
            let may_wait = self.received >= self.posted && !flow.inbox.was_reset;
            flow.inbox.parked = may_wait && (!has_memory || (self.may_park && chunk.total as usize > BULK));
            return Ok(if flow.inbox.parked {
                Landing::Later
            } else {
                Landing::Block { is_optional: may_wait }
            });
        };
        let is_contested =
            self.claims.iter().any(|claim| claim.flow != flow.id && claim.chunk.overlaps(chunk));
        if is_compressed || is_contested || region.is_polled() {
            return Ok(Landing::Block { is_optional: false });
        }
        let region = region.clone();
        self.claims.retain(|claim| claim.flow != flow.id);
        self.claims.push(Claim { flow: flow.id, chunk: *chunk, is_pinned: true });
        self.slot(chunk.message).holds += 1;
        Ok(Landing::Buffer(region))
    }

    fn admit(&mut self, chunk: &Chunk) -> Result<(), Failure> {
        const BEYOND_WINDOW: Failure = Failure::Violation("a message beyond its window");
        if self.stopped || chunk.message < self.received {
            return Ok(());
        }
        if chunk.message >= self.done + MESSAGE_WINDOW + MAX_REQUESTS as u64 {
            return Err(BEYOND_WINDOW);
        }
        if chunk.message >= self.started {
            self.started = chunk.message + 1;
            self.latest_size = chunk.total as usize;
        }
        let early_bytes = self.early_bytes + u64::from(chunk.total);
        let slot = self.slot(chunk.message);
        match (slot.size, &slot.region) {
            (Some(size), _) if size == chunk.total => return Ok(()),
            (Some(_), _) => return Err(Failure::Violation("two sizes for one message")),
            (None, Some(region)) => fits(chunk.total, region.size())?,
            (None, None) if early_bytes > BYTE_WINDOW => return Err(BEYOND_WINDOW),
            (None, None) => self.early_bytes = early_bytes,
        }
        self.slot(chunk.message).size = Some(chunk.total);
        Ok(())
    }

    /// Whether a chunk that was admitted is still needed.
    pub fn is_missing(&self, chunk: &Chunk) -> bool {
        let slot = chunk.message.checked_sub(self.done).and_then(|index| self.slots.get(index as usize));
        !self.stopped && slot.is_some_and(|slot| !slot.is_whole) && !self.arrivals.has_part_of(chunk)
    }

    /// Ends the pin of a [`Landing::Buffer`]. The claim ends with it if the flow is gone.
    pub fn unpin(&mut self, id: FlowId, is_open: bool) {
        if let Some(claim) = self.claims.iter_mut().find(|claim| claim.flow == id && claim.is_pinned) {
            claim.is_pinned = false;
            let message = claim.chunk.message;
            self.slot(message).holds -= 1;
        }
        if !is_open {
            self.drop_claim(id);
        }
    }

    pub fn drop_claim(&mut self, id: FlowId) {
        self.claims.retain(|claim| claim.flow != id || claim.is_pinned);
    }

    fn handle_chunk(
        &mut self,
        flow: &mut Flow,
        chunk: Chunk,
        wire_len: u32,
        block: Option<Block>,
        tally: &mut Tally,
    ) {
        self.drop_claim(flow.id);
        if !self.is_missing(&chunk) {
            flow.inbox.discarded += u64::from(wire_len);
            tally.resent_bytes += u64::from(wire_len);
            return;
        }
        self.progress += 1;
        tally.saved_bytes += u64::from(chunk.len - wire_len);
        let is_whole = self.arrivals.insert(&chunk);
        let slot = self.slot(chunk.message);
        slot.is_whole = is_whole;
        if let Some(block) = block {
            slot.holds += 1;
            self.blocks.push_back((chunk, block));
        }
    }

    /// The first block that can go to its buffer now: the receive is posted, and no reader is writing there.
    fn next_to_place(&self) -> Option<(usize, &R)> {
        self.blocks.iter().enumerate().find_map(|(index, (chunk, _))| {
            let region = self.slots[(chunk.message - self.done) as usize].region.as_ref()?;
            self.claims.iter().all(|it| !it.is_pinned || !it.chunk.overlaps(chunk)).then_some((index, region))
        })
    }

    pub fn can_place(&self) -> bool {
        self.next_to_place().is_some()
    }

    pub fn poll_placement(&mut self) -> Option<Placement<R>> {
        let (index, region) = self.next_to_place()?;
        let region = region.clone();
        self.blocks.remove(index).map(|(chunk, block)| Placement { chunk, block, region })
    }

    pub fn handle_placed(&mut self, chunk: &Chunk) {
        self.slot(chunk.message).holds -= 1;
    }

    pub fn complete(&mut self, tally: &mut Tally) {
        if self.stopped {
            return;
        }
        while let Some(Slot { size: Some(size), .. }) =
            self.slots.pop_front_if(|slot| slot.is_whole && slot.holds == 0 && slot.region.is_some())
        {
            self.sizes[self.done as usize % MAX_REQUESTS] = size;
            self.done += 1;
            tally.messages += 1;
            tally.bytes += u64::from(size);
        }
    }

    fn slot(&mut self, message: u64) -> &mut Slot<R> {
        let index = (message - self.done) as usize;
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, || Slot {
                region: None,
                size: None,
                is_whole: false,
                holds: 0,
                asker: None,
            });
        }
        &mut self.slots[index]
    }
}

fn fits(sent: u32, room: usize) -> Result<(), Failure> {
    if sent as usize <= room { Ok(()) } else { Err(Failure::Oversize(Oversize { sent, room: room as u32 })) }
}
