//! Plans for one write or one read, which a driver carries out without holding the endpoint.
//!
//! A plan pins the messages whose buffers it names: they are not done until it is handed back.

use std::ops::Range;

use super::host::Region;
use super::limits::{EAGER_MAX, HEADER_BYTES};

/// A piece of a gathered write.
#[derive(Clone, Debug)]
pub enum Part<R> {
    /// Bytes of [`Batch::inline`].
    Inline(Range<usize>),
    /// Bytes of a caller's buffer.
    Payload { message: u64, region: R, bytes: Range<usize> },
    /// Bytes of an intact [`Seal`](super::frame::Frame::Seal), after a chunk of a message of
    /// `total` bytes.
    Seal { total: usize, bytes: Range<usize> },
    /// This many bytes of any value, at most [`Part::MAX_PADDING`], which the receiver drops.
    Padding(usize),
}

impl<R> Part<R> {
    pub const MAX_PADDING: usize = 64 << 10;

    pub fn size(&self) -> usize {
        match self {
            Self::Inline(bytes) | Self::Payload { bytes, .. } | Self::Seal { bytes, .. } => bytes.len(),
            Self::Padding(len) => *len,
        }
    }
}

/// All that a flow has to write, as one system call. A driver reuses it, so it never allocates.
#[derive(Debug)]
pub struct Batch<R> {
    inline: Vec<u8>,
    parts: Vec<Part<R>>,
    size: usize,
    /// How many of the leading bytes are the flow's control bytes.
    pub(super) control: usize,
    /// The offset, in the sender's stream of frames, of the bytes after those.
    pub(super) start: u64,
    pub(super) short_path: bool,
    pub(super) zero_copied: bool,
}

impl<R> Default for Batch<R> {
    /// Reserves all that it can need: the largest batches are rare, and would allocate days into a job.
    fn default() -> Self {
        let (inline, parts) =
            (Vec::with_capacity(Self::MAX_INLINE_BYTES), Vec::with_capacity(Self::MAX_PARTS));
        Self { inline, parts, size: 0, control: 0, start: 0, short_path: false, zero_copied: false }
    }
}

impl<R> Batch<R> {
    pub const MAX_PARTS: usize = 16;
    /// Bounds how long one flow keeps a thread from the others.
    const FULL_BYTES: usize = 1 << 20;
    /// Keeps the copied bytes within the processor's cache.
    const FULL_INLINE_BYTES: usize = 128 << 10;
    /// A batch that is nearly full still takes a whole frame.
    const MAX_INLINE_BYTES: usize = Self::FULL_INLINE_BYTES + HEADER_BYTES + EAGER_MAX;

    pub fn parts(&self) -> &[Part<R>] {
        &self.parts
    }

    pub fn inline(&self) -> &[u8] {
        &self.inline
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether acknowledgements come so soon that a send loses nothing by waiting for its own.
    pub fn suits_zero_copy(&self) -> bool {
        self.short_path
    }

    /// Says that the kernel keeps the buffers of its messages above [`EAGER_MAX`]. Their sends are then
    /// done only when the receiver has them, and would drop whatever else the kernel sends of them.
    pub fn mark_zero_copied(&mut self) {
        self.zero_copied = true;
    }

    pub(super) fn names_a_buffer(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Payload { .. }))
    }

    pub(super) fn clear(&mut self) {
        self.inline.clear();
        self.parts.clear();
        (self.size, self.control, self.start, self.zero_copied) = (0, 0, 0, false);
    }

    /// Whether another header, its payload and its seal should be added.
    pub(super) fn has_room(&self) -> bool {
        self.parts.len() + 3 <= Self::MAX_PARTS
            && self.size < Self::FULL_BYTES
            && self.inline.len() < Self::FULL_INLINE_BYTES
    }

    pub(super) fn push_inline(&mut self, bytes: &[u8]) {
        let start = self.inline.len();
        debug_assert!(start + bytes.len() <= Self::MAX_INLINE_BYTES);
        self.inline.extend_from_slice(bytes);
        self.size += bytes.len();
        match self.parts.last_mut() {
            Some(Part::Inline(last)) => last.end = self.inline.len(),
            _ if bytes.is_empty() => {}
            _ => self.parts.push(Part::Inline(start..self.inline.len())),
        }
    }

    /// Returns whether all of `bytes` fitted.
    pub(super) fn push_what_fits(&mut self, bytes: &[u8]) -> bool {
        let count = bytes.len().min(Self::MAX_INLINE_BYTES - self.inline.len());
        self.push_inline(&bytes[..count]);
        count == bytes.len()
    }

    pub(super) fn push_copy_of(&mut self, region: &R)
    where
        R: Region,
    {
        static ZEROS: [u8; EAGER_MAX] = [0; _];
        let start = self.inline.len();
        self.push_inline(&ZEROS[..region.size()]);
        region.read(&mut self.inline[start..]);
    }

    /// Returns whether all of the padding fitted. Room for a seal is left.
    pub(super) fn pad(&mut self, mut len: usize) -> bool {
        while len > 0 && self.parts.len() + 1 < Self::MAX_PARTS {
            let part = len.min(Part::<R>::MAX_PADDING);
            self.push(Part::Padding(part));
            len -= part;
        }
        len == 0
    }

    pub(super) fn push(&mut self, part: Part<R>) {
        self.size += part.size();
        self.parts.push(part);
    }
}

/// Where the next bytes of a flow go: first to `direct`, then to the driver's staging buffer.
#[derive(Debug)]
pub struct ReadPlan<R> {
    pub direct: Option<(R, Range<usize>)>,
    /// At most [`STAGING_BYTES`](super::STAGING_BYTES), and never 0.
    pub staging: usize,
    /// The message that cannot be done until this plan is back.
    pub(super) pinned: Option<u64>,
}

impl<R> ReadPlan<R> {
    pub(super) fn staged(staging: usize) -> Self {
        Self { direct: None, staging, pinned: None }
    }

    pub fn direct_size(&self) -> usize {
        self.direct.as_ref().map_or(0, |(_, bytes)| bytes.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_batch_fits_what_was_reserved() {
        let mut batch = Batch::<()>::default();
        let reserved = (batch.inline.capacity(), batch.parts.capacity());
        batch.push_inline(&vec![0; Batch::<()>::FULL_INLINE_BYTES - 1]);
        assert!(batch.has_room());
        batch.push_inline(&[0; HEADER_BYTES]);
        batch.push_inline(&vec![0; EAGER_MAX]);
        assert!(!batch.has_room() && !batch.pad(usize::MAX));
        batch.push(Part::Seal { total: 0, bytes: 0..HEADER_BYTES });
        assert_eq!((batch.inline.capacity(), batch.parts.capacity()), reserved);
    }
}
