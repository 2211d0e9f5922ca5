//! A block: some cells, taken apart into the low and the high halves of their 32-bit words.
//!
//! In a *flagged* block every second word is the same, and is written once. That is NCCL's LL protocol,
//! and also int64 values that fit 32 bits.

use crate::DecodeError;
use crate::column::{Column, MAX_ROWS, SAMPLE_ROWS, Sample, spread};
use crate::half::{self, Spares};
use crate::lookahead::Lookahead;
use crate::model::{self, Model};
use crate::stream::{Reader, Writer};
use crate::vector::{Bytes, Vector};

/// Two vectors, which give one row to each half. It is also a cache line, and the unit of a repeat.
pub(crate) type Cell = [Bytes; 2];

const PLAIN: u16 = 0;
const FLAGGED: u16 = 1;

pub(crate) struct Halves {
    columns: [Column; 2],
    spares: Spares,
}

impl Halves {
    pub(crate) fn new() -> Self {
        Self { columns: [Column::new(), Column::new()], spares: Spares::new() }
    }
}

/// The cells of the next block, from the numbers of all that are left. A flagged row takes two cells.
fn next_cells(left: &[u16], flagged: bool) -> &[u16] {
    let cells_per_row = if flagged { 2 } else { 1 };
    &left[..(left.len() / cells_per_row).min(MAX_ROWS) * cells_per_row]
}

#[inline(always)]
fn read<V: Vector>(cell: &Cell) -> (V, V) {
    (V::read(&cell[0]), V::read(&cell[1]))
}

#[inline(always)]
fn write<V: Vector>((first, second): (V, V), cell: &mut Cell) {
    first.write(&mut cell[0]);
    second.write(&mut cell[1]);
}

/// A cell's even words and its odd words.
#[inline(always)]
fn data_and_flags<V: Vector>(cell: &Cell) -> (V, V) {
    let (first, second) = read::<V>(cell);
    first.transpose_words(second)
}

#[inline(always)]
fn split<V: Vector>(cell: &Cell) -> (V, V) {
    let (first, second) = read::<V>(cell);
    first.transpose_lanes(second)
}

/// The word with these halves, in every position.
#[inline(always)]
fn splat_word<V: Vector>([low, high]: [u16; 2]) -> V {
    V::splat(low).transpose_lanes(V::splat(high)).0
}

/// Whether cells from all along a chunk show nothing that a block could use. There is at least one.
#[inline(always)]
pub(crate) fn looks_random<V: Vector>(cells: &[Cell]) -> bool {
    // Two rounds for each half, since one sample would not show a part of the chunk that differs.
    const PARTS: usize = 2;
    for part in cells.chunks(cells.len().div_ceil(PARTS)) {
        let mut samples = [Sample([V::zero(); SAMPLE_ROWS]), Sample([V::zero(); SAMPLE_ROWS])];
        for index in 0..SAMPLE_ROWS {
            let cell = &part[spread(index, part.len())];
            if flag_of::<V>(cell).is_some() {
                return false;
            }
            (samples[0].0[index], samples[1].0[index]) = split(cell);
        }
        for sample in &samples {
            let zeros = model::count_zeros(sample);
            if zeros >= half::SPARSE_ZEROS || Model::of(sample, zeros) != Model::Random {
                return false;
            }
        }
    }
    true
}

/// The word that fills every second place of a cell, if one does.
#[inline(always)]
fn flag_of<V: Vector>(cell: &Cell) -> Option<[u16; 2]> {
    let flags = data_and_flags::<V>(cell).1;
    let [low, high, ..] = flags.lanes();
    (flags ^ splat_word([low, high])).is_zero().then_some([low, high])
}

/// Fills the columns from a flagged block and returns its flag, if the block is one.
#[inline(always)]
fn split_flagged<V: Vector>(
    cells: &[Cell],
    numbers: &[u16],
    [low, high]: &mut [Column; 2],
) -> Option<[u16; 2]> {
    let flag = flag_of::<V>(&cells[usize::from(*numbers.first()?)])?;
    let (expected, mut differences) = (splat_word::<V>(flag), V::zero());
    let pairs = numbers.as_chunks::<2>().0;
    for ((pair, low), high) in pairs.iter().zip(low.resize(pairs.len())).zip(high.resize(pairs.len())) {
        let (first, first_flags) = data_and_flags::<V>(&cells[usize::from(pair[0])]);
        let (second, second_flags) = data_and_flags::<V>(&cells[usize::from(pair[1])]);
        differences = differences | first_flags ^ expected | second_flags ^ expected;
        let halves = first.transpose_lanes(second);
        halves.0.store(low);
        halves.1.store(high);
    }
    differences.is_zero().then_some(flag)
}

/// Writes a block from the start of `left`, the numbers of the cells to go. Returns how many it took.
#[inline(always)]
pub(crate) fn encode<V: Vector>(
    halves: &mut Halves,
    cells: &[Cell],
    left: &[u16],
    writer: &mut Writer<V>,
) -> Option<usize> {
    let flag = split_flagged::<V>(cells, next_cells(left, true), &mut halves.columns);
    let numbers = next_cells(left, flag.is_some());
    writer.lookahead = Lookahead::from(cells, numbers[numbers.len() - 1]);
    if let Some([low, high]) = flag {
        for header in [FLAGGED, low, high] {
            writer.put_header(header)?;
        }
    } else {
        writer.put_header(PLAIN)?;
        let [low, high] = &mut halves.columns;
        for ((&number, low), high) in
            numbers.iter().zip(low.resize(numbers.len())).zip(high.resize(numbers.len()))
        {
            let halves = split::<V>(&cells[usize::from(number)]);
            halves.0.store(low);
            halves.1.store(high);
        }
    }
    for column in &mut halves.columns {
        half::encode(column, &mut halves.spares, writer)?;
    }
    Some(numbers.len())
}

/// Reads a block into the cells whose numbers start `left`. Returns how many it filled, at least one.
#[inline(always)]
pub(crate) fn decode<V: Vector>(
    halves: &mut Halves,
    cells: &mut [Cell],
    left: &[u16],
    reader: &mut Reader,
) -> Result<usize, DecodeError> {
    let flags = match reader.header::<V>()? {
        PLAIN => None,
        FLAGGED if left.len() >= 2 => Some(splat_word::<V>([reader.header::<V>()?, reader.header::<V>()?])),
        _ => return Err(DecodeError::Malformed),
    };
    let numbers = next_cells(left, flags.is_some());
    reader.lookahead = Lookahead::from(cells, numbers[0]);
    let rows = if flags.is_some() { numbers.len() / 2 } else { numbers.len() };
    for column in &mut halves.columns {
        half::decode::<V>(column, &mut halves.spares, rows, reader)?;
    }

    let rows = halves.columns[0].rows().iter().zip(halves.columns[1].rows());
    if let Some(flags) = flags {
        for (pair, (low, high)) in numbers.as_chunks::<2>().0.iter().zip(rows) {
            let (first, second) = V::load(low).transpose_lanes(V::load(high));
            write(first.transpose_words(flags), &mut cells[usize::from(pair[0])]);
            write(second.transpose_words(flags), &mut cells[usize::from(pair[1])]);
        }
    } else {
        for (&number, (low, high)) in numbers.iter().zip(rows) {
            write(V::load(low).transpose_lanes(V::load(high)), &mut cells[usize::from(number)]);
        }
    }
    Ok(numbers.len())
}
