//! Turns a flow's frames into bytes: compresses each, and then checks or encrypts it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use braid_codec::Codec;

use super::SharedEndpoint;
use crate::protocol::flow_id::FlowId;
use crate::protocol::host::{Region, Time};
use crate::protocol::limits::MAX_CHUNK;
use crate::protocol::pool::{Block, Pool};
use crate::protocol::send::queue::Source;
use crate::protocol::wire::frame::{Chunk, Frame};
use crate::protocol::wire::record::{Check, HEADER_BYTES, MAX_HEADER_BYTES, Records};

/// Small frames share a write, up to this many.
const MAX_FRAMES: usize = 8;
/// The handshake, and a header and a payload for each frame.
pub const MAX_PARTS: usize = 1 + 2 * MAX_FRAMES;
/// A chunk is sent compressed if that saves this part of it, which is worth the receiver's copy.
const LEAST_SAVING: usize = 16;

/// A piece of a gathered write.
pub enum Part<'a, R> {
    Bytes(&'a [u8]),
    Buffer(&'a R, Range<usize>),
    /// This many bytes of any value, at most [`MAX_CHUNK`], which the receiver drops.
    Padding(usize),
}

/// How a write went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Written {
    pub count: usize,
    /// The socket takes no more for now. A write that fails counts as full, and the reader finds the error.
    pub is_full: bool,
    /// What the kernel then held and had not sent.
    pub unsent: usize,
    /// The kernel may go on reading the buffers.
    pub zero_copied: bool,
}

struct Outgoing<R> {
    frame: Frame,
    /// `None` until the frame is sealed.
    header: Option<[u8; MAX_HEADER_BYTES]>,
    /// The payload, if that is not the chunk's own bytes.
    encoded: Option<Block>,
    /// Those bytes, during a write. `None` then means that the receiver has them.
    source: Option<Source<R>>,
    compresses: bool,
    /// How long compressing took, until the endpoint has been told.
    compression_time: Option<Duration>,
}

pub struct Writer<R> {
    id: FlowId,
    /// What goes before the first frame.
    handshake: Vec<u8>,
    /// `None` until the welcome has come.
    records: Option<Records>,
    frames: VecDeque<Outgoing<R>>,
    /// The bytes of the first frame that are written.
    written: usize,
    planned_at: Time,
    /// A send is waiting for the kernel to send all that it holds, so the driver should say when it has.
    pub awaits_drain: bool,
    pool: Arc<Pool>,
}

impl<R: Region> Writer<R> {
    pub(super) fn new(id: FlowId, handshake: &[u8], records: Option<Records>, pool: &Arc<Pool>) -> Self {
        let (handshake, frames) = (handshake.into(), VecDeque::new());
        Self {
            id,
            handshake,
            records,
            frames,
            written: 0,
            planned_at: Time::ZERO,
            awaits_drain: false,
            pool: pool.clone(),
        }
    }

    pub(super) fn open(&mut self, records: Records) {
        self.records = Some(records);
    }

    /// Whether it holds bytes that a write has left over.
    pub fn has_unwritten(&self) -> bool {
        !self.handshake.is_empty() || !self.frames.is_empty()
    }

    /// Prepares a write of [`parts`](Self::parts), which may be none. If this returns `true`,
    /// [`finish`](Self::finish) must follow.
    pub fn plan(&mut self, comm: &mut impl SharedEndpoint<R>, codec: &mut Codec) -> bool {
        let is_open = comm.with(|endpoint, now| {
            self.planned_at = now;
            if !endpoint.has_flow(self.id) {
                return false;
            }
            if endpoint.poll_nudge(self.id) && self.records.is_none() {
                self.handshake.extend([0; HEADER_BYTES]);
            }
            while self.records.is_some()
                && self.frames.len() < MAX_FRAMES
                && self.frames.iter().map(|it| it.frame.payload()).sum::<usize>() < MAX_CHUNK
                && let Some((frame, compresses)) = endpoint.poll_frame(self.id)
            {
                let (header, encoded, source, compression_time) = (None, None, None, None);
                self.frames.push_back(Outgoing {
                    frame,
                    header,
                    encoded,
                    source,
                    compresses,
                    compression_time,
                });
            }
            for outgoing in self.frames.iter_mut().filter(|it| it.encoded.is_none()) {
                outgoing.source = outgoing.frame.chunk().and_then(|chunk| endpoint.source(&chunk));
            }
            self.awaits_drain = endpoint.awaits_drain(self.id);
            true
        });
        if let (Some(true), Some(records)) = (is_open, &mut self.records) {
            for outgoing in self.frames.iter_mut().filter(|it| it.header.is_none()) {
                outgoing.compress(comm, codec, &self.pool);
                outgoing.seal(records, &self.pool);
            }
        }
        is_open == Some(true) && (self.has_unwritten() || self.awaits_drain)
    }

    pub fn parts(&self) -> impl Iterator<Item = Part<'_, R>> {
        let header_bytes = self.header_bytes();
        let frames = self.frames.iter().enumerate().flat_map(move |(index, outgoing)| {
            let skip = if index == 0 { self.written } else { 0 };
            let header =
                outgoing.header.as_ref().map_or(&[][..], |it| &it[skip.min(header_bytes)..header_bytes]);
            [Part::Bytes(header), outgoing.payload(skip.saturating_sub(header_bytes))]
        });
        [Part::Bytes(&self.handshake)].into_iter().chain(frames).filter(|part| part.size() > 0)
    }

    pub fn finish(&mut self, comm: &mut impl SharedEndpoint<R>, written: Written) {
        let of_handshake = written.count.min(self.handshake.len());
        self.handshake.drain(..of_handshake);
        self.written += written.count - of_handshake;
        let (header_bytes, mut finished) = (self.header_bytes(), 0);
        comm.with(|endpoint, now| {
            for outgoing in &mut self.frames {
                let Some(chunk) = outgoing.frame.chunk() else { continue };
                if let Some(Source::Buffer(_)) = outgoing.source {
                    endpoint.unpin_source(&chunk, written.zero_copied);
                }
                if let Some(took) = outgoing.compression_time.take() {
                    endpoint.handle_compressed(&chunk, outgoing.frame.payload() as u32, took);
                }
            }
            for size in self.frames.iter().map(|outgoing| header_bytes + outgoing.frame.payload()) {
                let Some(left) = self.written.checked_sub(size) else { break };
                self.written = left;
                finished += 1;
                endpoint.handle_written(self.id, size);
            }
            let unsent = written.unsent.saturating_sub(self.written);
            endpoint.handle_write(self.id, written.count, unsent, written.is_full, self.planned_at, now);
            self.awaits_drain = endpoint.awaits_drain(self.id);
        });
        self.frames.drain(..finished);
        self.frames.iter_mut().for_each(|outgoing| outgoing.source = None);
    }

    fn header_bytes(&self) -> usize {
        self.records.as_ref().map_or(HEADER_BYTES, Records::header_bytes)
    }
}

impl<R: Region> Outgoing<R> {
    fn compress(&mut self, comm: &impl SharedEndpoint<R>, codec: &mut Codec, pool: &Arc<Pool>) {
        if let (Frame::Data { chunk, wire_len, .. }, Some(source), true) =
            (&mut self.frame, &self.source, self.compresses)
            && let Some(mut block) = pool.try_take(chunk.len as usize - chunk.len as usize / LEAST_SAVING)
        {
            let began = comm.now();
            if let Some(len) = read(source, chunk, |bytes| codec.encode(bytes, &mut block)) {
                block.truncate(len);
                *wire_len = len as u32;
                self.encoded = Some(block);
            }
            self.compression_time = Some(comm.now().saturating_sub(began));
        }
    }

    fn seal(&mut self, records: &mut Records, pool: &Arc<Pool>) {
        records.next_frame();
        let check = match (self.frame.chunk(), &self.source, &mut self.encoded) {
            (_, _, Some(block)) => records.seal_payload(block),
            (Some(chunk), Some(source), None) if records.is_encrypted() => {
                let block = self.encoded.insert(pool.take(chunk.len as usize));
                read(source, &chunk, |bytes| block.copy_from_slice(bytes));
                records.seal_payload(block)
            }
            (Some(chunk), Some(source), None) if records.checks_payload() => {
                read(source, &chunk, Records::checksum)
            }
            // It arrived on another flow while it waited. The frame stays, since acknowledgements count it.
            (Some(chunk), None, None) => {
                self.frame = Frame::Data { chunk, wire_len: 0, ask: self.frame.ask() };
                Check::default()
            }
            _ => Check::default(),
        };
        self.header = Some(records.seal_header(&self.frame.encode(), check));
    }

    fn payload(&self, skip: usize) -> Part<'_, R> {
        let rest = self.frame.chunk().map(|chunk| chunk.bytes().start + skip..chunk.bytes().end);
        match (&self.encoded, &self.source, rest) {
            (Some(block), ..) => Part::Bytes(&block[skip..]),
            (None, Some(Source::Buffer(region)), Some(rest)) => Part::Buffer(region, rest),
            (None, Some(Source::Copy(block)), Some(rest)) => Part::Bytes(&block[rest]),
            _ => Part::Padding(self.frame.payload() - skip),
        }
    }
}

impl<R> Part<'_, R> {
    pub fn size(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Buffer(_, bytes) => bytes.len(),
            Self::Padding(len) => *len,
        }
    }
}

fn read<R: Region, T>(source: &Source<R>, chunk: &Chunk, read: impl FnOnce(&[u8]) -> T) -> T {
    match source {
        Source::Buffer(region) => region.read(chunk.bytes(), read),
        Source::Copy(block) => read(&block[chunk.bytes()]),
    }
}
