//! Scratch memory for the values of one half of a block, and samples of them.

use crate::DecodeError;
use crate::vector::{LANES, Row, Vector};

/// A block is 8 KiB. Half of that adapts better by under half a point, and spends twice as long choosing.
pub(crate) const MAX_ROWS: usize = 128;

/// With a spare row, since `compress` and `expand` reach a whole row from any value.
#[repr(align(64))]
struct Rows([Row; MAX_ROWS + 1]);

pub(crate) struct Column {
    memory: Box<Rows>,
    rows: usize,
}

impl Column {
    pub(crate) fn new() -> Self {
        Self { memory: Box::new(Rows([[0; LANES]; MAX_ROWS + 1])), rows: 0 }
    }

    #[inline(always)]
    pub(crate) fn rows(&self) -> &[Row] {
        &self.memory.0[..self.rows]
    }

    #[inline(always)]
    pub(crate) fn rows_mut(&mut self) -> &mut [Row] {
        &mut self.memory.0[..self.rows]
    }

    /// Sets the length, and returns the rows for the caller to fill.
    #[inline(always)]
    pub(crate) fn resize(&mut self, rows: usize) -> &mut [Row] {
        self.rows = rows;
        self.rows_mut()
    }

    #[inline(always)]
    pub(crate) fn map<V: Vector>(&mut self, function: impl Fn(V) -> V) {
        for row in self.rows_mut() {
            function(V::load(row)).store(row);
        }
    }

    /// Replaces each row by those lanes of the vector from `pick` that are in its mask, packed side by
    /// side. `padding` fills up the last row.
    #[inline(always)]
    pub(crate) fn compress<V: Vector>(&mut self, padding: u16, mut pick: impl FnMut(V) -> (V, u16)) {
        let rows = &mut self.memory.0;
        let mut kept = 0;
        for index in 0..self.rows.min(MAX_ROWS) {
            let (values, mask) = pick(V::load(&rows[index]));
            values.compress(mask, window_mut(rows, kept));
            kept += mask.count_ones() as usize;
        }
        V::splat(padding).store(window_mut(rows, kept));
        self.rows = kept.div_ceil(LANES);
    }

    /// The inverse of `compress`: fills `rows` rows from the values of `packed`. For each row, `next`
    /// gives a vector and the mask of the lanes that get a value, and `merge` joins the two.
    #[inline(always)]
    pub(crate) fn expand<V: Vector>(
        &mut self,
        rows: usize,
        packed: &Self,
        mut next: impl FnMut() -> (V, u16),
        merge: impl Fn(V, V) -> V,
    ) -> Result<(), DecodeError> {
        let values = packed.memory.0.as_flattened();
        // Two loops, since one chain from field to mask to shuffle is too long for a core to overlap.
        let mut masks = [0; MAX_ROWS];
        for (row, mask) in self.resize(rows).iter_mut().zip(&mut masks) {
            let base;
            (base, *mask) = next();
            base.store(row);
        }
        let mut used = 0;
        for (row, &mask) in self.rows_mut().iter_mut().zip(&masks) {
            let window = values[used..used + LANES].try_into().expect("a row long");
            merge(V::load(row), V::expand(mask, window)).store(row);
            used += mask.count_ones() as usize;
        }
        // Otherwise values of an earlier chunk could reach the output.
        if used.div_ceil(LANES) == packed.rows { Ok(()) } else { Err(DecodeError::Malformed) }
    }

    /// The number of bits in the largest value.
    #[inline(always)]
    pub(crate) fn width<V: Vector>(&self) -> u32 {
        let mut all = V::zero();
        for row in self.rows() {
            all = all | V::load(row);
        }
        u16::BITS - all.lanes().into_iter().fold(0, |all, lane| all | lane).leading_zeros()
    }

    /// The value that all lanes hold, if there is one. The column is not empty.
    #[inline(always)]
    pub(crate) fn constant<V: Vector>(&self) -> Option<u16> {
        let first = self.rows()[0][0];
        for row in self.rows() {
            if !(V::load(row) ^ V::splat(first)).is_zero() {
                return None;
            }
        }
        Some(first)
    }

    /// Rows from all along the column, which is not empty.
    #[inline(always)]
    pub(crate) fn sample<V: Vector>(&self) -> Sample<V> {
        let mut sample = Sample([V::zero(); SAMPLE_ROWS]);
        for (index, row) in sample.0.iter_mut().enumerate() {
            *row = V::load(&self.memory.0[spread(index, self.rows)]);
        }
        sample
    }
}

#[inline(always)]
fn window_mut(rows: &mut [Row], start: usize) -> &mut Row {
    (&mut rows.as_flattened_mut()[start..start + LANES]).try_into().expect("a row long")
}

/// 128 values give a share to within about 4 in 100, and every choice made from one is flat near its best.
pub(crate) const SAMPLE_ROWS: usize = 8;
pub(crate) const SAMPLE_VALUES: u32 = (SAMPLE_ROWS * LANES) as u32;

/// Where a sample's row `index` lies among `rows`. The step is uneven for a power of two, so that the
/// sample does not see the same part of every row of a matrix.
#[inline(always)]
pub(crate) fn spread(index: usize, rows: usize) -> usize {
    index * (rows - 1) / (SAMPLE_ROWS - 1)
}

pub(crate) struct Sample<V>(pub(crate) [V; SAMPLE_ROWS]);

impl<V: Vector> Sample<V> {
    #[inline(always)]
    pub(crate) fn sum(&self, function: impl Fn(V) -> V) -> u16 {
        let mut sums = V::zero();
        for row in &self.0 {
            sums = sums.add(function(*row));
        }
        sums.sum()
    }

    /// How many values pass a comparison, for each of which it gives -1.
    #[inline(always)]
    pub(crate) fn count(&self, comparison: impl Fn(V) -> V) -> u32 {
        self.sum(comparison).wrapping_neg().into()
    }
}
