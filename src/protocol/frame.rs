//! Frame headers: 32 bytes each, little-endian.

use std::ops::Range;

use super::cells;
use super::handle::{MAGIC, OLDEST_VERSION, VERSION};
pub use super::limits::HEADER_BYTES;
use super::limits::{EAGER_MAX, EAGER_RING, MAX_MESSAGE};

/// The most filler that a probe may carry.
pub const MAX_FILLER: u32 = 1 << 20;

const DATA: u8 = 1;
const PROBE: u8 = 2;
const ACK: u8 = 3;
const BYE: u8 = 4;
const SEAL: u8 = 5;

/// A piece of a message, which the `len` bytes after the header hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub message: u64,
    pub total: u32,
    pub offset: u32,
    pub len: u32,
    /// Where release 0.1.0 keeps an eager message that arrives before its receive.
    pub ring_at: u32,
    pub wants_ack: bool,
}

/// The receiver's whole state. Every field only grows, so a later one makes up for a lost one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    /// Bytes read from the flow that carries this frame, not counting the handshake.
    pub consumed: u64,
    /// Messages that have arrived whole, with none missing before them.
    pub received: u64,
    /// Receives posted: the credit.
    pub posted: u64,
}

/// A message that did not fit its receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Oversize {
    pub sent: u32,
    pub room: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    Data(Chunk),
    /// Follows each chunk that is not eager, unless the ends have agreed to do without. The chunk counts
    /// only if this is `intact`: release 0.1.0 voids the seals on their way when it aborts.
    Seal {
        intact: bool,
    },
    /// Asks for an [`Ack`] once `filler` bytes, which measure the flow, have been read.
    Probe {
        filler: u32,
    },
    Ack(Ack),
    /// The writer has closed its comm, or has seen that its peer did.
    Bye {
        received: u64,
        oversize: Option<Oversize>,
    },
}

/// The listener's answer to a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Welcome {
    /// `queue` names the receive queue that the flow arrives on.
    Admitted {
        queue: u32,
    },
    UnknownToken,
    Incompatible {
        oldest: u8,
        newest: u8,
    },
}

struct Header([u8; HEADER_BYTES]);

impl Header {
    fn new(kind: u8) -> Self {
        Self([0; HEADER_BYTES]).put(0, [kind])
    }

    fn put<const N: usize>(mut self, at: usize, bytes: [u8; N]) -> Self {
        self.0[at..at + N].copy_from_slice(&bytes);
        self
    }

    fn u32(&self, at: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|i| self.0[at + i]))
    }

    fn u64(&self, at: usize) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|i| self.0[at + i]))
    }
}

impl Frame {
    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let header = match *self {
            Self::Data(chunk) => Header::new(DATA)
                .put(1, [chunk.wants_ack.into()])
                .put(4, chunk.len.to_le_bytes())
                .put(8, chunk.message.to_le_bytes())
                .put(16, chunk.total.to_le_bytes())
                .put(20, chunk.offset.to_le_bytes())
                .put(24, chunk.ring_at.to_le_bytes()),
            Self::Seal { intact } => Header::new(SEAL).put(1, [intact.into()]),
            Self::Probe { filler } => Header::new(PROBE).put(4, filler.to_le_bytes()),
            Self::Ack(ack) => Header::new(ACK)
                .put(8, ack.consumed.to_le_bytes())
                .put(16, ack.received.to_le_bytes())
                .put(24, ack.posted.to_le_bytes()),
            Self::Bye { received, oversize } => {
                let Oversize { sent, room } = oversize.unwrap_or(Oversize { sent: 0, room: 0 });
                Header::new(BYE)
                    .put(8, received.to_le_bytes())
                    .put(16, sent.to_le_bytes())
                    .put(20, room.to_le_bytes())
            }
        };
        header.0
    }

    /// Checks all that can be checked without the comm's state; the error says what is wrong.
    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Result<Self, &'static str> {
        let header = Header(*bytes);
        match bytes[0] {
            DATA => Chunk {
                wants_ack: bytes[1] & 1 != 0,
                len: header.u32(4),
                message: header.u64(8),
                total: header.u32(16),
                offset: header.u32(20),
                ring_at: header.u32(24),
            }
            .checked()
            .map(Self::Data),
            SEAL => Ok(Self::Seal { intact: bytes[1] & 1 != 0 }),
            PROBE if header.u32(4) > MAX_FILLER => Err("an oversized probe"),
            PROBE => Ok(Self::Probe { filler: header.u32(4) }),
            ACK => Ok(Self::Ack(Ack {
                consumed: header.u64(8),
                received: header.u64(16),
                posted: header.u64(24),
            })),
            BYE => {
                let (sent, room) = (header.u32(16), header.u32(20));
                Ok(Self::Bye {
                    received: header.u64(8),
                    oversize: (sent > room).then_some(Oversize { sent, room }),
                })
            }
            _ => Err("a frame of unknown kind"),
        }
    }

    /// Bytes that follow the header.
    pub fn payload(&self) -> usize {
        match *self {
            Self::Data(Chunk { len, .. }) | Self::Probe { filler: len } => len as usize,
            Self::Seal { .. } | Self::Ack(_) | Self::Bye { .. } => 0,
        }
    }

    pub fn is_sealed(&self) -> bool {
        matches!(self, Self::Data(chunk) if !chunk.is_eager())
    }

    /// Bytes of the header, the payload and the seal.
    pub fn size(&self) -> usize {
        HEADER_BYTES + self.payload() + if self.is_sealed() { HEADER_BYTES } else { 0 }
    }
}

impl Chunk {
    pub fn is_eager(&self) -> bool {
        self.total as usize <= EAGER_MAX
    }

    /// The part of its message that it carries.
    pub(super) fn bytes(&self) -> Range<u32> {
        self.offset..self.offset + self.len
    }

    fn checked(self) -> Result<Self, &'static str> {
        let (total, end) = (u64::from(self.total), u64::from(self.offset) + u64::from(self.len));
        if total > MAX_MESSAGE as u64 || end > total || (self.len == 0 && total > 0) {
            return Err("a chunk outside its message");
        }
        let grain = cells::grain(self.total);
        if !self.offset.is_multiple_of(grain) || (end < total && !self.len.is_multiple_of(grain)) {
            return Err("a misaligned chunk");
        }
        if self.is_eager() && u64::from(self.ring_at) + total > EAGER_RING as u64 {
            return Err("a message outside the stash");
        }
        Ok(self)
    }
}

impl Welcome {
    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let (verdict, queue) = match *self {
            Self::Admitted { queue } => (0, queue),
            Self::UnknownToken => (1, 0),
            Self::Incompatible { .. } => (2, 0),
        };
        let versions = match *self {
            Self::Incompatible { oldest, newest } => [newest, oldest],
            _ => [VERSION, OLDEST_VERSION],
        };
        Header::new(0).put(0, MAGIC).put(4, versions).put(6, [verdict]).put(8, queue.to_le_bytes()).0
    }

    /// `None` when something other than Braid answered.
    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Option<Self> {
        match (bytes.starts_with(&MAGIC), bytes[6]) {
            (true, 0) => Some(Self::Admitted { queue: Header(*bytes).u32(8) }),
            (true, 1) => Some(Self::UnknownToken),
            (true, 2) => Some(Self::Incompatible { newest: bytes[4], oldest: bytes[5] }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: Chunk =
        Chunk { message: 0x0102, total: 0x3000, offset: 0x1000, len: 0x2000, ring_at: 0x80, wants_ack: true };

    #[test]
    fn version_1_layout_is_fixed() {
        let data = b"\x01\x01\0\0\0\x20\0\0\x02\x01\0\0\0\0\0\0\0\x30\0\0\0\x10\0\0\x80\0\0\0\0\0\0\0";
        assert_eq!(&Frame::Data(CHUNK).encode(), data);
        let ack = b"\x03\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0";
        assert_eq!(&Frame::Ack(Ack { consumed: 1, received: 2, posted: 3 }).encode(), ack);
        assert_eq!(&Frame::Seal { intact: true }.encode()[..4], b"\x05\x01\0\0");
        assert_eq!(&Welcome::Admitted { queue: 5 }.encode()[..12], b"BRAD\x01\x01\0\0\x05\0\0\0");
    }

    #[test]
    fn every_frame_survives_the_round_trip() {
        let oversize = Some(Oversize { sent: 9, room: 8 });
        for frame in [
            Frame::Data(CHUNK),
            Frame::Data(Chunk { total: 0, offset: 0, len: 0, ..CHUNK }),
            Frame::Seal { intact: false },
            Frame::Probe { filler: MAX_FILLER },
            Frame::Ack(Ack { consumed: u64::MAX, received: 2, posted: 3 }),
            Frame::Bye { received: 4, oversize: None },
            Frame::Bye { received: 4, oversize },
        ] {
            assert_eq!(Frame::decode(&frame.encode()), Ok(frame));
        }
        for welcome in [Welcome::UnknownToken, Welcome::Incompatible { oldest: 3, newest: 4 }] {
            assert_eq!(Welcome::decode(&welcome.encode()), Some(welcome));
        }
    }

    #[test]
    fn impossible_chunks_are_refused() {
        for chunk in [
            Chunk { len: 0x2001, ..CHUNK },
            Chunk { len: 0, ..CHUNK },
            Chunk { len: 0x1001, ..CHUNK },
            Chunk { offset: 128, len: 0x1000, ..CHUNK },
            Chunk { offset: u32::MAX, ..CHUNK },
            Chunk { total: u32::MAX, offset: 0, len: u32::MAX, ..CHUNK },
            Chunk { ring_at: EAGER_RING as u32 - 0x2fff, ..CHUNK },
        ] {
            assert!(Frame::decode(&Frame::Data(chunk).encode()).is_err(), "{chunk:?}");
        }
        assert!(Frame::decode(&Frame::Probe { filler: MAX_FILLER + 1 }.encode()).is_err());
    }
}
