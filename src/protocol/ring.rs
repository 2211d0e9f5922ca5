//! The memory of the sender's replay ring, and of the receiver's stash.

use std::ops::{Deref, DerefMut};

/// Messages start on a cache line. Some processors, AMD's Zen 3 among them, copy several times more
/// slowly to a place that is a few bytes ahead of the source's within a page.
pub(super) const LINE: usize = 64;

/// It grows on demand, so that a comm which only carries tiny or large messages stays small.
#[derive(Debug, Default)]
pub(super) struct Ring {
    memory: Vec<u8>,
    start: usize,
}

impl Ring {
    pub fn grow(&mut self, needed: usize) {
        if self.len() < needed {
            let mut memory = vec![0; needed.next_power_of_two() + LINE];
            let start = memory.as_ptr().addr().wrapping_neg() % LINE;
            memory.truncate(start + needed.next_power_of_two());
            memory[start..][..self.len()].copy_from_slice(self);
            *self = Self { memory, start };
        }
    }
}

impl Deref for Ring {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..]
    }
}

impl DerefMut for Ring {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_keeps_the_bytes_and_the_alignment() {
        let mut ring = Ring::default();
        ring.grow(3);
        ring[..3].copy_from_slice(b"abc");
        for needed in [5, 1000, 1 << 18] {
            ring.grow(needed);
            assert_eq!((&ring[..3], ring.len()), (&b"abc"[..], needed.next_power_of_two()));
            assert_eq!(ring.as_ptr().addr() % LINE, 0);
        }
    }
}
