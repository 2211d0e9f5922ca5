//! The two stand-ins for a GPU. On a real machine the GPU copies and reduces while the CPU only
//! drives the network. So timed runs send ready-made bytes and look at a few of them, and a run of its own computes and
//! checks the whole result, as in nccl-tests.

use std::ops::Range;

use anyhow::{Context, Result};

use super::data::Pool;
use super::element::Arithmetic;
use super::engine::{Engine, Kernel, Message};
use super::plan::{Plan, Step};
use crate::size;

/// One word a page shows a lost, stale or misplaced piece, for about a hundredth of a copy's cost.
const SPOT_STRIDE: usize = 4096;
const SPOT_BYTES: usize = 8;
/// Inputs repeat after this many elements, which makes them cheap to write and to compare. It is
/// prime, so a piece that is misplaced by whole messages does not line up.
const PERIOD: usize = 8191;

/// The kernel of timed runs.
pub struct SpotCheck<'a> {
    pool: &'a Pool,
    /// The part of the pool that messages now come from.
    pub part: usize,
    pub wrong: u64,
}

impl<'a> SpotCheck<'a> {
    pub fn new(pool: &'a Pool) -> Self {
        Self { pool, part: 0, wrong: 0 }
    }
}

impl Kernel for SpotCheck<'_> {
    fn step(&mut self, _: &Step, received: Option<Message<&[u8]>>, _: Option<Message<&mut [u8]>>) {
        let Some(Message { id, bytes }) = received else { return };
        let due = &self.pool.bytes()[self.pool.message(self.part, id, bytes.len())];
        for (found, due) in bytes.chunks(SPOT_STRIDE).zip(due.chunks(SPOT_STRIDE)) {
            let spot = ..found.len().min(SPOT_BYTES);
            self.wrong += u64::from(found[spot] != due[spot]);
        }
    }

    fn ready_made(&self, id: u64, bytes: usize) -> Option<Range<usize>> {
        Some(self.pool.message(self.part, id, bytes))
    }
}

/// The kernel of checked runs.
struct Computation {
    arithmetic: Arithmetic,
    memory: Vec<u8>,
    input_start: usize,
    output_start: usize,
    scratch: Vec<u8>,
}

impl Kernel for Computation {
    fn step(&mut self, step: &Step, received: Option<Message<&[u8]>>, sent: Option<Message<&mut [u8]>>) {
        let input = step.input.map(|at| self.input_start + at).map(|at| at..at + step.bytes);
        let output = step.output.map(|at| self.output_start + at);
        if let (None, None, Some(input), Some(output)) = (&received, &sent, &input, output) {
            return self.memory.copy_within(input.clone(), output);
        }
        let (received, input) =
            (received.map(|message| message.bytes), input.map(|input| &self.memory[input]));
        self.scratch.clear();
        self.scratch.extend_from_slice(received.or(input).unwrap_or_default());
        if let (Some(_), Some(input)) = (received, input) {
            self.arithmetic.combine(&mut self.scratch, input);
            // A reduction reaches the output only at the last rank to add to it.
            if output.is_some() {
                self.arithmetic.finish(&mut self.scratch);
            }
        }
        if let Some(at) = output {
            self.memory[at..at + step.bytes].copy_from_slice(&self.scratch);
        }
        if let Some(message) = sent {
            message.bytes.copy_from_slice(&self.scratch);
        }
    }
}

/// Covers `stretch` with pieces of an endlessly repeated `pattern`, beginning at its byte `phase`.
fn tiles(
    stretch: Range<usize>,
    pattern: &[u8],
    mut phase: usize,
) -> impl Iterator<Item = (Range<usize>, &[u8])> {
    let mut at = stretch.start;
    std::iter::from_fn(move || {
        let rest = (at < stretch.end).then(|| &pattern[phase % pattern.len()..])?;
        let bytes = rest.len().min(stretch.end - at);
        (at, phase) = (at + bytes, 0);
        Some((at - bytes..at, &rest[..bytes]))
    })
}

pub struct Check {
    pub arithmetic: Arithmetic,
    pub rank: usize,
    /// Differs from run to run, so that stale data is wrong data.
    pub seed: u64,
}

impl Check {
    /// One period of an input, or of the reduced inputs; less if only `bytes` are needed.
    fn pattern(&self, source: Option<usize>, bytes: usize) -> Vec<u8> {
        let count = PERIOD.min(bytes / self.arithmetic.data_type.bytes());
        let mut pattern = self.arithmetic.input(self.seed, source.unwrap_or(0), count);
        if source.is_none() {
            for rank in 1..self.arithmetic.ranks {
                self.arithmetic.combine(&mut pattern, &self.arithmetic.input(self.seed, rank, count));
            }
            self.arithmetic.finish(&mut pattern);
        }
        pattern
    }

    /// Runs `plan` on real data and counts the wrong elements of this rank's output. `in_place` says
    /// where input and output begin if they share a buffer.
    pub fn run(&self, engine: &mut Engine, plan: &Plan, in_place: Option<(usize, usize)>) -> Result<u64> {
        let (input_start, output_start) = in_place.unwrap_or((0, plan.input_bytes));
        let input = input_start..input_start + plan.input_bytes;
        let (mut memory, bytes) = (Vec::new(), input.end.max(output_start + plan.output_bytes));
        memory.try_reserve_exact(bytes).with_context(|| {
            format!("out of memory: checking takes {}; use a smaller size, or -c 0", size::rounded(bytes))
        })?;
        memory.resize(bytes, 0xee);
        for (place, piece) in tiles(input, &self.pattern(Some(self.rank), plan.input_bytes), 0) {
            memory[place].copy_from_slice(piece);
        }
        let mut computation = Computation {
            arithmetic: self.arithmetic,
            memory,
            input_start,
            output_start,
            scratch: Vec::new(),
        };
        engine.run(plan, 1, &mut computation)?;

        let (output, element) = (&computation.memory[output_start..], self.arithmetic.data_type.bytes());
        let mut wrong = 0;
        for expected in &plan.expected {
            let pattern = self.pattern(expected.source, expected.input + expected.output.len());
            for (place, due) in tiles(expected.output.clone(), &pattern, expected.input) {
                let found = &output[place];
                if found != due {
                    wrong += found.chunks(element).zip(due.chunks(element)).filter(|(a, b)| a != b).count();
                }
            }
        }
        Ok(wrong as u64)
    }
}
