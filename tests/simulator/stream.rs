//! The bytes in a socket's buffer.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use nccl_net_braid::protocol::Region;

use crate::memory::{Buffer, OVERWRITTEN, contents};

#[derive(Clone, Debug)]
pub enum Source {
    Bytes(Rc<[u8]>),
    /// Copied from this message when it was written.
    Copied(u64),
    /// Sent without a copy, so it is whatever the buffer holds when it is finally read.
    Referenced(Buffer),
    Padding,
}

impl Source {
    fn message(&self) -> Option<u64> {
        match self {
            Self::Copied(message) => Some(*message),
            Self::Referenced(buffer) if !buffer.0.reused.get() => Some(buffer.0.message),
            _ => None,
        }
    }

    fn append_to(&self, range: Range<usize>, out: &mut Vec<u8>) {
        match (self, self.message()) {
            (Self::Bytes(bytes), _) => out.extend_from_slice(&bytes[range]),
            (_, Some(message)) => out.extend_from_slice(&contents(message, range)),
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

    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.push(Source::Bytes(bytes.into()), 0..bytes.len());
    }

    /// Moves up to `count` bytes from the front.
    pub fn move_to(&mut self, other: &mut Self, count: usize) {
        let left = self.len.saturating_sub(count);
        while self.len > left
            && let Some((source, range)) = self.pieces.pop_front()
        {
            let cut = range.end.min(range.start + (self.len - left));
            if cut < range.end {
                self.pieces.push_front((source.clone(), cut..range.end));
            }
            self.len -= cut - range.start;
            other.push(source, range.start..cut);
        }
    }

    /// Flips a bit of the byte at this offset, if there is one.
    pub fn damage(&mut self, offset: usize) {
        let mut whole = self.take(offset);
        if let Some([byte]) = self.take(1).to_array() {
            whole.push_bytes(&[byte ^ 1 << (offset % 8)]);
        }
        self.move_to(&mut whole, usize::MAX);
        *self = whole;
    }

    pub fn take(&mut self, count: usize) -> Self {
        let mut taken = Self::default();
        self.move_to(&mut taken, count);
        taken
    }

    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        self.pieces.iter().for_each(|(source, range)| source.append_to(range.clone(), bytes));
    }

    /// The bytes, if there are exactly `N`.
    pub fn to_array<const N: usize>(&self) -> Option<[u8; N]> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes.try_into().ok()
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
