//! The parts of unfinished messages that have arrived, as TCP keeps its selective acknowledgements.

use crate::protocol::wire::frame::Chunk;

/// Runs of adjacent chunks. There is about one for each flow.
#[derive(Debug, Default)]
pub(super) struct Arrivals(Vec<Chunk>);

impl Arrivals {
    pub fn has_part_of(&self, chunk: &Chunk) -> bool {
        self.0.iter().any(|run| run.overlaps(chunk))
    }

    /// Adds a chunk of which no part has arrived. Returns whether its message is now whole, and forgets it if so.
    pub fn insert(&mut self, chunk: &Chunk) -> bool {
        let mut joined = *chunk;
        let is_adjacent = |run: &mut Chunk| {
            let (before, after) =
                (run.bytes().end == chunk.bytes().start, chunk.bytes().end == run.bytes().start);
            run.message == chunk.message && (before || after)
        };
        for run in self.0.extract_if(.., is_adjacent) {
            joined.offset = joined.offset.min(run.offset);
            joined.len += run.len;
        }
        let is_whole = joined.len == joined.total;
        if !is_whole {
            self.0.push(joined);
        }
        is_whole
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_whole_at_its_last_chunk_in_any_order() {
        let chunk = |message, index: u32| Chunk { message, offset: 10 * index, len: 10, total: 40 };
        for order in [[0, 1, 2, 3], [3, 2, 1, 0], [0, 2, 3, 1], [3, 0, 1, 2]] {
            let mut arrivals = Arrivals::default();
            assert!(!arrivals.insert(&chunk(8, 1)));
            for (step, index) in order.into_iter().enumerate() {
                assert!(!arrivals.has_part_of(&chunk(7, index)));
                assert_eq!(arrivals.insert(&chunk(7, index)), step == 3);
                assert_eq!(arrivals.has_part_of(&chunk(7, index)), step < 3);
            }
            assert_eq!(arrivals.0, [chunk(8, 1)]);
        }
    }
}
