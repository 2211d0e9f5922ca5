//! Cells that repeat earlier ones, as the rows of an embedding table do within a batch.
//!
//! A chunk starts with a count and that many runs. The cells that no run copies are its *literals*.

use crate::block::Cell;
use crate::{DecodeError, MAX_INPUT};

const MAX_CELLS: usize = MAX_INPUT / size_of::<Cell>();
/// A slot for each cell of 256 KiB. In a longer chunk, some old cells are forgotten.
const HASH_BITS: u32 = 12;
/// The probe looks at the start of every 512 bytes, which is a row of 128 fp32 values or several shorter ones.
const PROBE_STEP: usize = 8;
/// 4 KiB to read, which is what random bytes may cost.
const PROBE_CELLS: usize = 64;
/// The search takes about as long as a quarter of the rest, which a single chance repeat would not repay.
const PROBE_REPEATS: usize = 2;

type Number = [u8; 2];
/// The first cell to fill, the first to copy from, and how many. The two ranges may overlap.
type Run = [Number; 3];

pub(crate) struct Repeats {
    /// The latest cell with each hash. A slot that was never set names cell 0, and is checked like any other.
    latest: Box<[u16; 1 << HASH_BITS]>,
    literals: Vec<u16>,
}

#[inline(always)]
fn hash(cell: &Cell) -> usize {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let word = |bytes: &[u8]| u64::from_le_bytes(bytes.try_into().expect("eight bytes"));
    let mixed = word(&cell[0][..8]).wrapping_add(word(&cell[1][24..]).wrapping_mul(31));
    (mixed.wrapping_mul(GOLDEN_RATIO) >> (u64::BITS - HASH_BITS)) as usize
}

/// As `==`, but without a call of `memcmp`, and quick to tell that two cells differ.
#[inline(always)]
fn same(a: &Cell, b: &Cell) -> bool {
    a[0][..8] == b[0][..8] && a[0] == b[0] && a[1] == b[1]
}

impl Repeats {
    pub(crate) fn new() -> Self {
        Self { latest: Box::new([0; 1 << HASH_BITS]), literals: Vec::with_capacity(MAX_CELLS) }
    }

    /// The numbers of the literal cells, after `encode` or `decode`.
    pub(crate) fn literals(&self) -> &[u16] {
        &self.literals
    }

    /// Notes the cell `number`, and returns an earlier one that equals it.
    #[inline(always)]
    fn find(&mut self, cells: &[Cell], number: usize) -> Option<usize> {
        let earlier = usize::from(std::mem::replace(&mut self.latest[hash(&cells[number])], number as u16));
        (earlier < number && same(&cells[earlier], &cells[number])).then_some(earlier)
    }

    /// Whether the chunk's start has enough repeats for a search of all of it.
    #[inline(always)]
    pub(crate) fn probe(&mut self, cells: &[Cell]) -> bool {
        let numbers = (0..cells.len()).step_by(PROBE_STEP).take(PROBE_CELLS);
        // Clearing just these slots spares a short chunk the whole table.
        for number in numbers.clone() {
            self.latest[hash(&cells[number])] = 0;
        }
        let mut repeats = 0;
        for number in numbers {
            repeats += usize::from(self.find(cells, number).is_some());
        }
        repeats >= PROBE_REPEATS
    }

    /// Writes the runs, or none unless `search`, and returns their length in bytes.
    #[inline(always)]
    pub(crate) fn encode(&mut self, cells: &[Cell], search: bool, output: &mut [u8]) -> Option<usize> {
        let (count, rest) = output.split_first_chunk_mut()?;
        self.literals.clear();
        let runs = if search {
            self.search(cells, rest.as_chunks_mut().0.as_chunks_mut().0)?
        } else {
            self.literals.extend(0..cells.len() as u16);
            0
        };
        *count = (runs as u16).to_le_bytes();
        Some(size_of::<Number>() + runs * size_of::<Run>())
    }

    #[inline(always)]
    fn search(&mut self, cells: &[Cell], runs: &mut [Run]) -> Option<usize> {
        self.latest.fill(0);
        let (mut number, mut count) = (0, 0);
        while number < cells.len() {
            let Some(source) = self.find(cells, number) else {
                self.literals.push(number as u16);
                number += 1;
                continue;
            };
            let mut length = 1;
            while number + length < cells.len() && same(&cells[source + length], &cells[number + length]) {
                length += 1;
            }
            *runs.get_mut(count)? = [number, source, length].map(|field| (field as u16).to_le_bytes());
            count += 1;
            number += length;
        }
        Some(count)
    }

    /// Reads and checks the runs of a chunk of `cells` cells. Returns them and the rest of the input.
    #[inline(always)]
    pub(crate) fn decode<'a>(
        &mut self,
        input: &'a [u8],
        cells: usize,
    ) -> Result<(Runs<'a>, &'a [u8]), DecodeError> {
        let (count, rest) = input.split_first_chunk().ok_or(DecodeError::Truncated)?;
        let length = usize::from(u16::from_le_bytes(*count)) * size_of::<Run>();
        let (runs, rest) = rest.split_at_checked(length).ok_or(DecodeError::Truncated)?;
        let runs = Runs(runs.as_chunks().0.as_chunks().0);

        self.literals.clear();
        let mut filled = 0;
        for [start, source, length] in runs.iter() {
            if start < filled || source >= start || length == 0 || start + length > cells {
                return Err(DecodeError::Malformed);
            }
            self.literals.extend(filled as u16..start as u16);
            filled = start + length;
        }
        self.literals.extend(filled as u16..cells as u16);
        Ok((runs, rest))
    }
}

/// Runs that lie within their chunk, in order, and copy only from earlier cells.
pub(crate) struct Runs<'a>(&'a [Run]);

impl Runs<'_> {
    #[inline(always)]
    fn iter(&self) -> impl Iterator<Item = [usize; 3]> {
        self.0.iter().map(|run| run.map(|field| u16::from_le_bytes(field).into()))
    }

    /// Fills in the repeats, once the literals are in place.
    #[inline(always)]
    pub(crate) fn copy(&self, cells: &mut [Cell]) {
        for [start, source, length] in self.iter() {
            for offset in 0..length {
                cells[start + offset] = cells[source + offset];
            }
        }
    }
}
