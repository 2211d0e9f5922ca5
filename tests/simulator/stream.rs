//! The bytes in a socket buffer or a packet.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use nccl_net_braid::protocol::Region;
use nccl_net_braid::protocol::frame::Frame;

use crate::memory::{Buffer, OVERWRITTEN, byte};

#[derive(Clone, Debug)]
pub enum Source {
    Bytes(Rc<[u8]>),
    /// Copied from this message when it was written.
    Copied(u64),
    /// Sent without a copy, so it is whatever the buffer holds when it is finally read.
    Referenced(Buffer),
    /// A seal, and whether it has been voided by the time that it is read.
    Seal(Rc<Cell<bool>>),
    Padding,
}

impl Source {
    fn message(&self) -> Option<u64> {
        match self {
            Self::Copied(message) => Some(*message),
            Self::Referenced(buffer) if buffer.0.lent.get() => Some(buffer.0.message),
            _ => None,
        }
    }

    fn append_to(&self, range: Range<usize>, out: &mut Vec<u8>) {
        match (self, self.message()) {
            (Self::Bytes(bytes), _) => out.extend_from_slice(&bytes[range]),
            (Self::Seal(void), _) => {
                out.extend_from_slice(&Frame::Seal { intact: !void.get() }.encode()[range])
            }
            (_, Some(message)) => out.extend(range.map(|at| byte(message, at))),
            _ => out.resize(out.len() + range.len(), OVERWRITTEN),
        }
    }
}

#[derive(Debug, Default)]
pub struct Stream {
    pieces: VecDeque<(Source, Range<usize>)>,
    pub len: usize,
}

impl Stream {
    pub fn push(&mut self, source: Source, range: Range<usize>) {
        self.len += range.len();
        self.pieces.extend((!range.is_empty()).then_some((source, range)));
    }

    pub fn append(&mut self, mut other: Self) {
        self.len += other.len;
        self.pieces.append(&mut other.pieces);
    }

    /// Removes up to `count` bytes from the front.
    pub fn take(&mut self, count: usize) -> Self {
        let mut taken = Self::default();
        while taken.len < count
            && let Some((source, range)) = self.pieces.pop_front()
        {
            let cut = range.end.min(range.start + (count - taken.len));
            if cut < range.end {
                self.pieces.push_front((source.clone(), cut..range.end));
            }
            taken.push(source, range.start..cut);
        }
        self.len -= taken.len;
        taken
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len);
        self.pieces.iter().for_each(|(source, range)| source.append_to(range.clone(), &mut bytes));
        bytes
    }

    pub fn store(self, buffer: &Buffer, mut offset: usize) {
        buffer.touch();
        for (source, range) in self.pieces {
            if let Some(message) = source.message() {
                buffer.place(offset, message, range.clone());
            } else {
                let mut bytes = Vec::new();
                source.append_to(range.clone(), &mut bytes);
                buffer.write(offset, &bytes);
            }
            offset += range.len();
        }
    }
}
