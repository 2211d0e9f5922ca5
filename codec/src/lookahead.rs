//! Prefetching. A block's cells are read or written in one short burst, which would otherwise wait for
//! memory, while memory stands idle through the long loops over its levels.

use crate::block::Cell;
use crate::vector::{Bytes, Vector};

/// An address that is only ever prefetched, so it may run past the end of the chunk.
pub(crate) struct Lookahead(*const Bytes);

impl Lookahead {
    pub(crate) fn nowhere() -> Self {
        Self(std::ptr::null())
    }

    pub(crate) fn from(cells: &[Cell], number: u16) -> Self {
        Self(cells.as_ptr().wrapping_add(number.into()).cast())
    }

    /// A block has about as many fields as its cells have vectors, so one step a field covers a block.
    #[inline(always)]
    pub(crate) fn step<V: Vector>(&mut self) {
        V::prefetch(self.0);
        self.0 = self.0.wrapping_add(1);
    }
}
