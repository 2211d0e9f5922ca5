//! A whole chunk: its runs of repeats, the bytes past its last whole cell, and then its blocks.

use crate::DecodeError;
use crate::block::{self, Cell, Halves};
use crate::repeats::Repeats;
use crate::stream::{Reader, Writer};
use crate::vector::Vector;

pub(crate) struct Scratch {
    repeats: Repeats,
    halves: Halves,
}

impl Scratch {
    pub(crate) fn new() -> Self {
        Self { repeats: Repeats::new(), halves: Halves::new() }
    }
}

fn whole_cells(bytes: usize) -> usize {
    bytes - bytes % size_of::<Cell>()
}

#[inline(always)]
pub(crate) fn encode<V: Vector>(scratch: &mut Scratch, input: &[u8], output: &mut [u8]) -> Option<usize> {
    let (cells, remainder) = input.split_at(whole_cells(input.len()));
    let cells: &[Cell] = cells.as_chunks().0.as_chunks().0;
    let repeats = scratch.repeats.probe(cells);
    if output.len() < input.len() && !repeats && (cells.is_empty() || block::looks_random::<V>(cells)) {
        return None;
    }

    let runs = scratch.repeats.encode(cells, repeats, output)?;
    let (stored, stream) = output[runs..].split_at_mut_checked(remainder.len())?;
    stored.copy_from_slice(remainder);

    let mut writer = Writer::<V>::new(stream);
    let mut left = scratch.repeats.literals();
    while !left.is_empty() {
        left = &left[block::encode(&mut scratch.halves, cells, left, &mut writer)?..];
    }
    Some(runs + remainder.len() + writer.finish())
}

#[inline(always)]
pub(crate) fn decode<V: Vector>(
    scratch: &mut Scratch,
    input: &[u8],
    output: &mut [u8],
) -> Result<(), DecodeError> {
    let (cells, remainder) = output.split_at_mut(whole_cells(output.len()));
    let cells: &mut [Cell] = cells.as_chunks_mut().0.as_chunks_mut().0;

    let (runs, rest) = scratch.repeats.decode(input, cells.len())?;
    let (stored, stream) = rest.split_at_checked(remainder.len()).ok_or(DecodeError::Truncated)?;
    remainder.copy_from_slice(stored);

    let mut reader = Reader::new(stream);
    let mut left = scratch.repeats.literals();
    while !left.is_empty() {
        left = &left[block::decode::<V>(&mut scratch.halves, cells, left, &mut reader)?..];
    }
    runs.copy(cells);
    reader.finish()
}
