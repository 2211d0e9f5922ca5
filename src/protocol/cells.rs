//! A set of pieces of one message, in constant space.
//!
//! A message is cut into at most 256 equal cells, and every chunk is a run of whole cells, so a
//! resend may be cut differently from the chunk that it replaces.

use std::ops::Range;

const WORDS: usize = 4;
const MAX_CELLS: u32 = WORDS as u32 * u64::BITS;
/// A page, and a multiple of the 128-byte lines that NCCL's LL128 protocol must get whole.
const MIN_GRAIN: u32 = 4096;

/// The size of a cell in a message of `total` bytes.
pub(super) fn grain(total: u32) -> u32 {
    total.div_ceil(MAX_CELLS).next_power_of_two().max(MIN_GRAIN)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Cells {
    total: u32,
    bits: [u64; WORDS],
}

impl Cells {
    /// Every cell of a message. An empty message has one, so that it is sent too.
    pub(super) fn all(total: u32) -> Self {
        let mut cells = Self { total, bits: [0; WORDS] };
        cells.insert(0..total);
        cells
    }

    pub(super) fn total(&self) -> u32 {
        self.total
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bits == [0; WORDS]
    }

    pub(super) fn contains(&self, bytes: Range<u32>) -> bool {
        self.mask(bytes).iter().zip(self.bits).all(|(mask, bits)| mask & bits == *mask)
    }

    pub(super) fn insert(&mut self, bytes: Range<u32>) {
        let mask = self.mask(bytes);
        self.bits = std::array::from_fn(|word| self.bits[word] | mask[word]);
    }

    pub(super) fn remove(&mut self, bytes: Range<u32>) {
        let mask = self.mask(bytes);
        self.bits = std::array::from_fn(|word| self.bits[word] & !mask[word]);
    }

    /// The first run of cells, cut to `limit` bytes rounded up to a whole cell.
    pub(super) fn first_run(&self, limit: u32) -> Option<Range<u32>> {
        let grain = grain(self.total);
        let first = self.next(0, true)?;
        let gap = self.next(first, false).unwrap_or(MAX_CELLS);
        let end = gap.min(first + limit.div_ceil(grain).max(1));
        Some(first * grain..end.saturating_mul(grain).min(self.total))
    }

    /// The runs of cells that are not in the set.
    pub(super) fn gaps(&self) -> impl Iterator<Item = Range<u32>> {
        let mut rest = Self::all(self.total);
        rest.bits = std::array::from_fn(|word| rest.bits[word] & !self.bits[word]);
        std::iter::from_fn(move || rest.first_run(rest.total).inspect(|run| rest.remove(run.clone())))
    }

    /// The first cell from `from` on that is in the set, or that is not.
    fn next(&self, from: u32, present: bool) -> Option<u32> {
        (from / u64::BITS..WORDS as u32).find_map(|word| {
            let bits = if present { self.bits[word as usize] } else { !self.bits[word as usize] };
            let bits = bits & !low_bits(from.saturating_sub(word * u64::BITS));
            (bits != 0).then(|| word * u64::BITS + bits.trailing_zeros())
        })
    }

    fn mask(&self, bytes: Range<u32>) -> [u64; WORDS] {
        let grain = grain(self.total);
        let (first, end) = (bytes.start / grain, bytes.end.div_ceil(grain).max(1));
        std::array::from_fn(|word| {
            let base = word as u32 * u64::BITS;
            low_bits(end.saturating_sub(base)) & !low_bits(first.saturating_sub(base))
        })
    }
}

fn low_bits(count: u32) -> u64 {
    1u64.checked_shl(count).map_or(u64::MAX, |bit| bit - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cover_a_message_exactly_once() {
        for total in [0, 1, 4096, 4097, 1 << 20, (1 << 20) + 1, 614_400, i32::MAX as u32] {
            let (mut cells, mut at, mut runs) = (Cells::all(total), 0, 0);
            while let Some(run) = cells.first_run(10_000) {
                assert_eq!((run.start, run.start % 128), (at, 0));
                (at, runs) = (run.end, runs + 1);
                cells.remove(run);
            }
            assert!(at == total && runs > 0 && cells.is_empty(), "{total}");
        }
    }

    #[test]
    fn a_run_ends_at_a_gap() {
        let mut cells = Cells::all(1 << 20);
        cells.remove(0..1 << 20);
        cells.insert(60 * 4096..70 * 4096);
        cells.insert(71 * 4096..72 * 4096);
        assert_eq!(cells.first_run(1 << 20), Some(60 * 4096..70 * 4096));
        assert!(cells.gaps().eq([0..60 * 4096, 70 * 4096..71 * 4096, 72 * 4096..1 << 20]));
    }
}
