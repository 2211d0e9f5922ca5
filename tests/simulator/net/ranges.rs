//! A set of byte offsets: what has arrived, or what must be sent again.

use std::ops::Range;

/// Sorted, and no two of them touch.
#[derive(Debug, Default)]
pub struct Ranges(Vec<Range<usize>>);

impl Ranges {
    pub fn insert(&mut self, mut range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        let from = self.0.partition_point(|it| it.end < range.start);
        let until = self.0.partition_point(|it| it.start <= range.end);
        if from == until {
            return self.0.insert(from, range);
        }
        range = range.start.min(self.0[from].start)..range.end.max(self.0[until - 1].end);
        self.0[from] = range;
        self.0.drain(from + 1..until);
    }

    pub fn first(&self) -> Option<Range<usize>> {
        self.0.first().cloned()
    }

    pub fn remove_below(&mut self, offset: usize) {
        self.0.drain(..self.0.partition_point(|it| it.end <= offset));
        if let Some(first) = self.0.first_mut() {
            first.start = first.start.max(offset);
        }
    }

    /// Visits the parts of `range` that are not in the set.
    pub fn gaps(&self, mut range: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
        for it in &self.0[self.0.partition_point(|it| it.end <= range.start)..] {
            if it.start >= range.end {
                break;
            }
            if it.start > range.start {
                visit(range.start..it.start);
            }
            range.start = it.end;
        }
        if !range.is_empty() {
            visit(range);
        }
    }
}
