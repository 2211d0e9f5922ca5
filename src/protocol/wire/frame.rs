//! Frames, and the fields of their headers. [`record`](super::record) adds the checks.

use std::ops::Range;

use super::{get, put};
use crate::protocol::limits::{CHUNK_ALIGNMENT, MAX_CHUNK, MAX_MESSAGE};

pub const FIELD_BYTES: usize = 24;

/// It shares a byte with a flag.
pub const MAX_FAN_IN: u8 = u8::MAX >> 1;

const DATA: u8 = 1;
const PROBE: u8 = 2;
const ACK: u8 = 3;
const BYE: u8 = 4;
const BLOCKED: u8 = 5;
const RETURN: u8 = 6;
const ACK_ASIDE: u8 = 7;
/// Counts of messages and frames take this many bytes, which last nine years at a million a second.
const COUNT_BYTES: usize = 6;

/// A piece of a message. It is cut once, so a resend carries the same piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Chunk {
    pub message: u64,
    pub offset: u32,
    pub len: u32,
    /// The size of the message.
    pub total: u32,
}

/// When a chunk is to be acknowledged, and where. A receiver writes no [`Ack`] that was not asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ask {
    pub at_once: bool,
    /// Once its message and all before it are whole.
    pub when_whole: bool,
    /// On the flow of the latest [`Frame::Return`], and never on the chunk's own.
    pub is_aside: bool,
}

/// The receiver's whole state. Every count only grows, so a later one makes up for a lost one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    /// The name of the flow that asked, if that is not the one that carries this.
    pub aside_for: Option<u32>,
    /// Frames that arrived intact on the flow that asked.
    pub frames: u64,
    /// Messages that have arrived whole, with none missing before them.
    pub received: u64,
    /// Receives posted.
    pub posted: u64,
    /// The receiver was waiting for the network, and so has time to decompress.
    pub has_spare_time: bool,
    /// The busy comms that arrive at the receiver's interface, up to [`MAX_FAN_IN`].
    pub fan_in: u8,
}

/// A message that did not fit its receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Oversize {
    pub sent: u32,
    pub room: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// `wire_len` bytes follow. If they are fewer than the chunk's, they are compressed.
    Data {
        chunk: Chunk,
        wire_len: u32,
        ask: Ask,
    },
    /// Asks for an [`Ack`] once `filler` bytes, which test the flow, have been read.
    Probe {
        filler: u32,
    },
    /// Asks for an [`Ack`], and for another when more than this many receives are posted, unless they are already.
    Blocked {
        posted: u64,
    },
    /// Asks for an [`Ack`], and offers its flow for those that are asked aside.
    Return,
    Ack(Ack),
    /// The writer has closed its comm, or has seen that its peer did.
    Bye {
        received: u64,
        oversize: Option<Oversize>,
    },
}

impl Frame {
    pub fn encode(&self) -> [u8; FIELD_BYTES] {
        let (kind, flags, count, words) = match *self {
            Self::Data { chunk, wire_len, ask } => {
                let flags =
                    u8::from(ask.at_once) | u8::from(ask.when_whole) << 1 | u8::from(ask.is_aside) << 2;
                (DATA, flags, chunk.message, [chunk.total, chunk.offset, chunk.len, wire_len])
            }
            Self::Probe { filler } => (PROBE, 0, 0, [0, 0, 0, filler]),
            Self::Blocked { posted } => (BLOCKED, 0, posted, [0; _]),
            Self::Return => (RETURN, 0, 0, [0; _]),
            Self::Ack(Ack { aside_for, frames, received, posted, has_spare_time, fan_in }) => {
                let counts = u128::from(received) | u128::from(posted) << (8 * COUNT_BYTES);
                let [low, middle, high] = [0, 1, 2].map(|word| (counts >> (word * u32::BITS)) as u32);
                let (kind, name) = aside_for.map_or((ACK, 0), |name| (ACK_ASIDE, name));
                (kind, fan_in << 1 | u8::from(has_spare_time), frames, [low, middle, high, name])
            }
            Self::Bye { received, oversize } => {
                let Oversize { sent, room } = oversize.unwrap_or(Oversize { sent: 0, room: 0 });
                (BYE, 0, received, [sent, room, 0, 0])
            }
        };
        let mut fields = [0; FIELD_BYTES];
        put(&mut fields, 0, &[kind, flags]);
        put(&mut fields, 2, &count.to_le_bytes()[..COUNT_BYTES]);
        put(&mut fields, 8, words.map(u32::to_le_bytes).as_flattened());
        fields
    }

    /// Checks all that can be checked without the comm's state; the error says what is wrong.
    pub fn decode(fields: &[u8; FIELD_BYTES]) -> Result<Self, &'static str> {
        let count_at = |at| u64::from_le_bytes(get(fields, at)) & ((1 << (8 * COUNT_BYTES)) - 1);
        let (count, flag) = (count_at(2), |bit: u8| fields[1] >> bit & 1 != 0);
        let words = [8, 12, 16, 20].map(|at| u32::from_le_bytes(get(fields, at)));
        match (fields[0], words) {
            (DATA, [.., len, wire_len]) if wire_len > len => Err("a payload longer than its chunk"),
            (DATA, [total, offset, len, wire_len]) => {
                let chunk = Chunk { message: count, offset, len, total }.checked()?;
                let ask = Ask { at_once: flag(0), when_whole: flag(1), is_aside: flag(2) };
                Ok(Self::Data { chunk, wire_len, ask })
            }
            (PROBE, [.., filler]) if filler as usize > MAX_CHUNK => Err("an oversized probe"),
            (PROBE, [.., filler]) => Ok(Self::Probe { filler }),
            (BLOCKED, _) => Ok(Self::Blocked { posted: count }),
            (RETURN, _) => Ok(Self::Return),
            (kind @ (ACK | ACK_ASIDE), [.., name]) => Ok(Self::Ack(Ack {
                aside_for: (kind == ACK_ASIDE).then_some(name),
                frames: count,
                received: count_at(8),
                posted: count_at(8 + COUNT_BYTES),
                has_spare_time: flag(0),
                fan_in: fields[1] >> 1,
            })),
            (BYE, [sent, room, ..]) => {
                Ok(Self::Bye { received: count, oversize: (sent > room).then_some(Oversize { sent, room }) })
            }
            _ => Err("a frame of unknown kind"),
        }
    }

    /// Bytes that follow the header.
    pub fn payload(&self) -> usize {
        match *self {
            Self::Data { wire_len: len, .. } | Self::Probe { filler: len } => len as usize,
            _ => 0,
        }
    }

    pub fn chunk(&self) -> Option<Chunk> {
        if let Self::Data { chunk, .. } = *self { Some(chunk) } else { None }
    }

    pub fn ask(&self) -> Ask {
        match *self {
            Self::Data { ask, .. } => ask,
            Self::Probe { .. } | Self::Blocked { .. } | Self::Return => Ask::AT_ONCE,
            Self::Ack(_) | Self::Bye { .. } => Ask::default(),
        }
    }

    pub fn wants_ack(&self) -> bool {
        self.ask().at_once
    }
}

impl Ask {
    pub const AT_ONCE: Self = Self { at_once: true, when_whole: false, is_aside: false };
}

impl Chunk {
    /// The part of its message that it carries.
    pub fn bytes(&self) -> Range<usize> {
        self.offset as usize..self.offset as usize + self.len as usize
    }

    pub fn is_last(&self) -> bool {
        self.offset + self.len == self.total
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let (own, others) = (self.bytes(), other.bytes());
        self == other || (self.message == other.message && own.start < others.end && others.start < own.end)
    }

    fn checked(self) -> Result<Self, &'static str> {
        let (total, end) = (self.total as usize, self.bytes().end);
        if total > MAX_MESSAGE || end > total || (self.len == 0 && total > 0) {
            Err("a chunk outside its message")
        } else if self.len as usize > MAX_CHUNK {
            Err("an oversized chunk")
        } else if !self.offset.is_multiple_of(CHUNK_ALIGNMENT)
            || (end < total && !self.len.is_multiple_of(CHUNK_ALIGNMENT))
        {
            Err("a misaligned chunk")
        } else {
            Ok(self)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: Chunk = Chunk { message: 0x0102, total: 0x3000, offset: 0x1000, len: 0x2000 };

    fn data(chunk: Chunk) -> Frame {
        Frame::Data { chunk, wire_len: chunk.len, ask: Ask::AT_ONCE }
    }

    #[test]
    fn the_layout_is_fixed() {
        let compressed =
            Frame::Data { chunk: CHUNK, wire_len: 9, ask: Ask { is_aside: true, ..Ask::AT_ONCE } };
        assert_eq!(&compressed.encode(), b"\x01\x05\x02\x01\0\0\0\0\0\x30\0\0\0\x10\0\0\0\x20\0\0\x09\0\0\0");
        let ack = Frame::Ack(Ack {
            aside_for: Some(9),
            frames: 1,
            received: 2,
            posted: 3,
            has_spare_time: false,
            fan_in: 2,
        });
        assert_eq!(&ack.encode(), b"\x07\x04\x01\0\0\0\0\0\x02\0\0\0\0\0\x03\0\0\0\0\0\x09\0\0\0");
    }

    #[test]
    fn every_frame_survives_the_round_trip() {
        let large = (1 << 48) - 1;
        for frame in [
            data(CHUNK),
            data(Chunk { message: large, total: 0, offset: 0, len: 0 }),
            Frame::Probe { filler: MAX_CHUNK as u32 },
            Frame::Data { chunk: CHUNK, wire_len: 0, ask: Ask { when_whole: true, ..Ask::default() } },
            Frame::Blocked { posted: large },
            Frame::Return,
            Frame::Ack(Ack {
                aside_for: None,
                frames: large,
                received: large - 1,
                posted: large - 2,
                has_spare_time: true,
                fan_in: MAX_FAN_IN,
            }),
            Frame::Bye { received: 4, oversize: None },
            Frame::Bye { received: 4, oversize: Some(Oversize { sent: 9, room: 8 }) },
        ] {
            assert_eq!(Frame::decode(&frame.encode()), Ok(frame));
        }
    }

    #[test]
    fn impossible_frames_are_refused() {
        for frame in [
            data(Chunk { len: 0x2001, ..CHUNK }),
            data(Chunk { len: 0, ..CHUNK }),
            data(Chunk { len: 0x1001, ..CHUNK }),
            data(Chunk { offset: 128, len: 0x1000, ..CHUNK }),
            data(Chunk { offset: u32::MAX, ..CHUNK }),
            data(Chunk { total: u32::MAX, offset: 0, len: 0x1000, ..CHUNK }),
            data(Chunk { total: 1 << 30, offset: 0, len: MAX_CHUNK as u32 + 0x1000, ..CHUNK }),
            Frame::Data { chunk: CHUNK, wire_len: CHUNK.len + 1, ask: Ask::default() },
            Frame::Probe { filler: MAX_CHUNK as u32 + 1 },
        ] {
            assert!(Frame::decode(&frame.encode()).is_err(), "{frame:?}");
        }
    }
}
