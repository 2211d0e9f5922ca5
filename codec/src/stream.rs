//! Sixteen bit streams side by side, one in each lane.
//!
//! A field has the same width in every lane, so all the streams are at the same position and one shift
//! serves them all. Bits fill a lane from its lowest, and then go on in the same lane of the next vector.

use crate::DecodeError;
use crate::lookahead::Lookahead;
use crate::vector::{Bytes, LANE_BIT, LANE_BITS, Vector, low_bits};

const BITS: usize = LANE_BITS as usize;

pub(crate) struct Writer<'a, V> {
    vectors: &'a mut [Bytes],
    written: usize,
    pending: V,
    pending_bits: u32,
    pub(crate) lookahead: Lookahead,
}

impl<'a, V: Vector> Writer<'a, V> {
    #[inline(always)]
    pub(crate) fn new(output: &'a mut [u8]) -> Self {
        Self {
            vectors: output.as_chunks_mut().0,
            written: 0,
            pending: V::zero(),
            pending_bits: 0,
            lookahead: Lookahead::nowhere(),
        }
    }

    /// Checks that there is room for `fields` calls of `put`.
    #[inline(always)]
    pub(crate) fn reserve(&self, fields: usize, width: u32) -> Option<()> {
        let bits = self.pending_bits as usize + fields * width as usize;
        (self.written + bits.div_ceil(BITS) <= self.vectors.len()).then_some(())
    }

    /// Appends a field, which has no bit set beyond `width`.
    #[inline(always)]
    pub(crate) fn put(&mut self, field: V, width: u32) {
        self.lookahead.step::<V>();
        self.pending = self.pending | field.shl(self.pending_bits);
        self.pending_bits += width;
        if self.pending_bits >= LANE_BITS {
            self.pending.write(&mut self.vectors[self.written]);
            self.written += 1;
            self.pending_bits -= LANE_BITS;
            self.pending = field.shr(width - self.pending_bits);
        }
    }

    /// Appends a header, as one bit in each lane.
    #[inline(always)]
    pub(crate) fn put_header(&mut self, header: u16) -> Option<()> {
        self.reserve(1, 1)?;
        self.put((V::splat(header) & V::load(&LANE_BIT)).min(V::splat(1)), 1);
        Some(())
    }

    /// Pads the last vector, and returns the length in bytes.
    #[inline(always)]
    pub(crate) fn finish(mut self) -> usize {
        if self.pending_bits > 0 {
            self.put(V::zero(), LANE_BITS - self.pending_bits);
        }
        self.written * size_of::<Bytes>()
    }
}

pub(crate) struct Reader<'a> {
    input: &'a [u8],
    position: usize,
    pub(crate) lookahead: Lookahead,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(input: &'a [u8]) -> Self {
        Self { input, position: 0, lookahead: Lookahead::nowhere() }
    }

    /// Steps over `count` fields of 1 to 16 bits, which can then be read at any time.
    #[inline(always)]
    pub(crate) fn take(&mut self, count: usize, width: u32) -> Result<Fields<'a>, DecodeError> {
        let fields = Fields { vectors: self.input.as_chunks().0, position: self.position, width };
        self.position += count * width as usize;
        if self.position > fields.vectors.len() * BITS { Err(DecodeError::Truncated) } else { Ok(fields) }
    }

    #[inline(always)]
    pub(crate) fn header<V: Vector>(&mut self) -> Result<u16, DecodeError> {
        Ok(self.take(1, 1)?.next::<V>().equals(V::splat(1)).mask())
    }

    pub(crate) fn finish(self) -> Result<(), DecodeError> {
        let length = self.position.div_ceil(BITS) * size_of::<Bytes>();
        if length == self.input.len() { Ok(()) } else { Err(DecodeError::TrailingBytes) }
    }
}

/// Fields of one width that are known to lie within the input.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fields<'a> {
    vectors: &'a [Bytes],
    position: usize,
    width: u32,
}

impl Fields<'_> {
    #[inline(always)]
    pub(crate) fn next<V: Vector>(&mut self) -> V {
        let offset = (self.position % BITS) as u32;
        let first = V::read(&self.vectors[self.position / BITS]);
        self.position += self.width as usize;
        // For a field within one vector this is that vector again, and the mask removes what it adds.
        let last = V::read(&self.vectors[(self.position - 1) / BITS]);
        (first.shr(offset) | last.shl(LANE_BITS - offset)) & V::splat(low_bits(self.width))
    }
}
