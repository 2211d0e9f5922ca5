//! Turns a flow's bytes into frames, and checks each before the endpoint hears of it.

use std::ops::Range;
use std::sync::Arc;

use super::SharedEndpoint;
use crate::protocol::flow_id::FlowId;
use crate::protocol::host::Region;
use crate::protocol::limits::BULK;
use crate::protocol::pool::{Block, Pool};
use crate::protocol::receive::receiver::Landing;
use crate::protocol::wire::frame::Frame;
use crate::protocol::wire::handshake::{Greeting, Unreadable, WELCOME_BYTES};
use crate::protocol::wire::record::{Check, HEADER_BYTES, Records};

/// The most that a read may place in the driver's staging buffer. Small frames share a system call there.
pub const STAGING_BYTES: usize = BULK;

/// Where the next bytes of a flow go: first to [`Reader::target`], then to the staging buffer.
#[derive(Clone, Copy, Debug)]
pub struct ReadPlan {
    pub direct: usize,
    /// At most [`STAGING_BYTES`], and never 0.
    pub staging: usize,
}

pub enum Target<'a, R> {
    Buffer(&'a R, Range<usize>),
    Block(&'a mut [u8]),
}

enum Place<R> {
    /// The endpoint has yet to be asked, or must be asked again.
    Open,
    Buffer(R),
    Block(Block),
    Nowhere,
}

struct Payload<R> {
    frame: Frame,
    check: Check,
    read: usize,
    place: Place<R>,
}

enum Stage<R> {
    Welcome(Box<Greeting>),
    Header,
    Payload(Payload<R>),
    /// The flow is out of step, and about to be closed.
    Ended,
}

pub struct Reader<R> {
    id: FlowId,
    stage: Stage<R>,
    records: Records,
    /// What has come of a header, or of the welcome.
    partial: [u8; WELCOME_BYTES],
    partial_len: usize,
    /// Bytes that were read along with the header of a chunk that must wait.
    unread: Option<Block>,
    /// The last chunk was large, so the next is best read straight to its place.
    is_bulk: bool,
    pool: Arc<Pool>,
}

impl<R: Region> Reader<R> {
    pub(super) fn open(id: FlowId, records: Records, pool: &Arc<Pool>) -> Self {
        let (stage, pool) = (Stage::Header, pool.clone());
        Self { id, stage, records, partial: [0; _], partial_len: 0, unread: None, is_bulk: false, pool }
    }

    pub(super) fn greeting(id: FlowId, greeting: Greeting, pool: &Arc<Pool>) -> Self {
        Self { stage: Stage::Welcome(Box::new(greeting)), ..Self::open(id, Records::clear(true), pool) }
    }

    /// Whether it holds bytes that need no read to be taken in.
    pub fn has_unread(&self) -> bool {
        self.unread.is_some()
    }

    /// The bytes that must still come before the frame can be checked, or 0 between frames.
    pub fn awaited(&self) -> usize {
        if let Stage::Payload(payload) = &self.stage { payload.left() } else { 0 }
    }

    /// Plans a read, which [`Stream::finish_read`](super::Stream::finish_read) must follow. `None` if
    /// the flow is not to be read until the endpoint names it as ready.
    pub fn plan(&mut self, comm: &mut impl SharedEndpoint<R>) -> Option<ReadPlan> {
        if let Some(unread) = self.unread.take() {
            self.consume(comm, &unread);
            comm.with(|endpoint, now| endpoint.handle_read(self.id, 0, false, now));
        }
        if self.unread.is_some() || !self.find_place(comm) {
            return None;
        }
        let ahead = if self.is_bulk { self.records.header_bytes() } else { STAGING_BYTES };
        match &self.stage {
            Stage::Payload(Payload { place: Place::Nowhere, .. }) => {
                Some(ReadPlan { direct: 0, staging: STAGING_BYTES })
            }
            Stage::Payload(payload) => Some(ReadPlan { direct: payload.left(), staging: ahead }),
            Stage::Welcome(_) | Stage::Header => Some(ReadPlan { direct: 0, staging: ahead }),
            Stage::Ended => None,
        }
    }

    /// The place of a plan's `direct` bytes.
    pub fn target(&mut self) -> Option<Target<'_, R>> {
        let Stage::Payload(Payload { frame, read, place, .. }) = &mut self.stage else { return None };
        match place {
            Place::Buffer(region) => {
                frame.chunk().map(|it| Target::Buffer(region, it.bytes().start + *read..it.bytes().end))
            }
            Place::Block(block) => Some(Target::Block(&mut block[*read..])),
            Place::Open | Place::Nowhere => None,
        }
    }

    /// Returns the writer's record layer, if the read brought the welcome.
    pub(super) fn finish(
        &mut self,
        comm: &mut impl SharedEndpoint<R>,
        plan: ReadPlan,
        count: usize,
        staging: &[u8],
    ) -> Option<Records> {
        let direct = count.min(plan.direct);
        self.advance(comm, direct);
        let mut input = &staging[..count - direct];
        let writing = self.read_welcome(comm, &mut input);
        self.consume(comm, input);
        // Even a read of nothing may have held up a copy with its pin.
        if count > 0 || plan.direct > 0 {
            let is_idle = count < plan.direct + plan.staging && comm.is_idle();
            comm.with(|endpoint, now| endpoint.handle_read(self.id, count, is_idle, now));
        }
        writing
    }

    fn read_welcome(&mut self, comm: &mut impl SharedEndpoint<R>, input: &mut &[u8]) -> Option<Records> {
        if !matches!(self.stage, Stage::Welcome(_)) || !self.gather(input, WELCOME_BYTES) {
            return None;
        }
        let Stage::Welcome(greeting) = std::mem::replace(&mut self.stage, Stage::Ended) else { return None };
        let outcome = greeting.finish(&self.partial);
        comm.with(|endpoint, now| match &outcome {
            Ok((welcome, _)) => endpoint.handle_welcome(self.id, Some(*welcome), now),
            Err(Unreadable::Foreign) => endpoint.handle_welcome(self.id, None, now),
            Err(Unreadable::Damaged) => endpoint.handle_damage(self.id, now),
        });
        let keys = outcome.ok()?.1?;
        self.records = keys.reading;
        self.stage = Stage::Header;
        Some(keys.writing)
    }

    /// Takes in staged bytes. Those of a chunk that must wait are kept.
    fn consume(&mut self, comm: &mut impl SharedEndpoint<R>, mut input: &[u8]) {
        loop {
            match &self.stage {
                Stage::Header => {
                    if !self.gather(&mut input, self.records.header_bytes()) {
                        return;
                    }
                    self.open_header(comm);
                }
                Stage::Payload(payload) if input.is_empty() && payload.left() > 0 => return,
                Stage::Payload(_) => {
                    if !self.find_place(comm) {
                        self.unread.insert(self.pool.take(input.len())).copy_from_slice(input);
                        return;
                    }
                    let count = self.store(input);
                    input = &input[count..];
                    self.advance(comm, count);
                }
                Stage::Welcome(_) | Stage::Ended => return,
            }
        }
    }

    /// Takes bytes from `input` towards `size`, and returns whether they are all there.
    fn gather(&mut self, input: &mut &[u8], size: usize) -> bool {
        let (taken, rest) = input.split_at(input.len().min(size - self.partial_len));
        self.partial[self.partial_len..][..taken.len()].copy_from_slice(taken);
        *input = rest;
        self.partial_len += taken.len();
        // A dialer nudges with zeros until it has its welcome.
        while !self.records.has_begun()
            && matches!(self.stage, Stage::Header)
            && self.partial[..self.partial_len].starts_with(&[0; HEADER_BYTES])
        {
            self.partial.copy_within(HEADER_BYTES..self.partial_len, 0);
            self.partial_len -= HEADER_BYTES;
        }
        if self.partial_len < size {
            return !input.is_empty() && self.gather(input, size);
        }
        self.partial_len = 0;
        true
    }

    fn open_header(&mut self, comm: &mut impl SharedEndpoint<R>) {
        self.records.next_frame();
        self.stage = Stage::Ended;
        let Some((fields, check)) = self.records.open_header(&self.partial) else {
            comm.with(|endpoint, now| endpoint.handle_damage(self.id, now));
            return;
        };
        match Frame::decode(&fields) {
            Ok(frame) => {
                let place = if frame.chunk().is_some() { Place::Open } else { Place::Nowhere };
                self.is_bulk = frame.chunk().map_or(self.is_bulk, |chunk| chunk.total as usize > BULK);
                self.stage = Stage::Payload(Payload { frame, check, read: 0, place });
            }
            Err(what) => _ = comm.with(|endpoint, now| endpoint.handle_violation(what, now)),
        }
    }

    /// Asks the endpoint where the payload goes, if need be. Returns whether it can be read now.
    fn find_place(&mut self, comm: &mut impl SharedEndpoint<R>) -> bool {
        let Stage::Payload(payload) = &mut self.stage else { return true };
        let (size, mut has_memory) = (payload.frame.payload(), true);
        while let (Place::Open, Some(chunk)) = (&payload.place, payload.frame.chunk()) {
            let is_compressed = size < chunk.len as usize;
            match comm.with(|endpoint, now| endpoint.landing(self.id, &chunk, is_compressed, has_memory, now))
            {
                Some(Landing::Buffer(region)) => payload.place = Place::Buffer(region),
                Some(Landing::Nowhere) => payload.place = Place::Nowhere,
                Some(Landing::Block { is_optional: false }) => {
                    payload.place = Place::Block(self.pool.take(size))
                }
                Some(Landing::Block { is_optional: true }) => {
                    payload.place = self.pool.try_take(size).map_or(Place::Open, Place::Block);
                    has_memory = false;
                }
                Some(Landing::Later) | None => return false,
            }
        }
        true
    }

    /// Copies the payload's part of `input` to its place, and returns how long that is.
    fn store(&mut self, input: &[u8]) -> usize {
        let Stage::Payload(payload) = &self.stage else { return 0 };
        let bytes = &input[..input.len().min(payload.left())];
        match self.target() {
            Some(Target::Buffer(region, rest)) => region.write(rest.start, bytes),
            Some(Target::Block(rest)) => rest[..bytes.len()].copy_from_slice(bytes),
            None => {}
        }
        bytes.len()
    }

    /// Notes that `count` more bytes of the payload are in their place, and lets go of a buffer.
    fn advance(&mut self, comm: &mut impl SharedEndpoint<R>, count: usize) {
        let Stage::Payload(payload) = &mut self.stage else { return };
        let (id, was_pinned) = (self.id, matches!(payload.place, Place::Buffer(_)));
        payload.read += count;
        if payload.left() > 0 {
            if was_pinned {
                payload.place = Place::Open;
                comm.with(|endpoint, _| endpoint.unpin_landing(id));
            }
            return;
        }
        let Stage::Payload(payload) = std::mem::replace(&mut self.stage, Stage::Header) else { return };
        let Payload { frame, check, place, .. } = payload;
        let (is_intact, block) = match (place, frame.chunk()) {
            (Place::Buffer(_), _) if !self.records.checks_payload() => (true, None),
            (Place::Buffer(region), Some(chunk)) => {
                (region.modify(chunk.bytes(), |bytes| self.records.open_payload(bytes, check)), None)
            }
            (Place::Block(mut block), _) => (self.records.open_payload(&mut block, check), Some(block)),
            _ => (false, None),
        };
        comm.with(|endpoint, now| {
            if was_pinned {
                endpoint.unpin_landing(id);
            }
            endpoint.handle_frame(id, frame, block, is_intact, now);
        });
    }
}

impl<R> Payload<R> {
    fn left(&self) -> usize {
        self.frame.payload() - self.read
    }
}
