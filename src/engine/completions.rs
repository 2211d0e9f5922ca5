//! What `test` reads of a comm, with no lock. `tests/handoffs.rs` checks it with loom.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicBool, AtomicU32, AtomicU64};

/// For a caller with at most `N` requests outstanding. Only the holder of the comm's lock writes it.
pub struct Completions<const N: usize> {
    done: AtomicU64,
    sizes: [AtomicU32; N],
    has_failed: AtomicBool,
}

impl<const N: usize> Default for Completions<N> {
    fn default() -> Self {
        let sizes = std::array::from_fn(|_| AtomicU32::new(0));
        Self { done: AtomicU64::new(0), sizes, has_failed: AtomicBool::new(false) }
    }
}

impl<const N: usize> Completions<N> {
    /// Makes the requests before `done` visible as done, with all that was written to their buffers.
    pub fn publish(&self, done: u64, size_of: impl Fn(u64) -> u32) {
        let before = self.done.load(Relaxed);
        if done > before {
            (before..done).for_each(|number| self.sizes[number as usize % N].store(size_of(number), Relaxed));
            self.done.store(done, Release);
        }
    }

    pub fn done(&self) -> u64 {
        self.done.load(Acquire)
    }

    /// The size that was published for a request, once it is done.
    pub fn size(&self, number: u64) -> Option<usize> {
        (number < self.done()).then(|| self.sizes[number as usize % N].load(Relaxed) as usize)
    }

    pub fn fail(&self) {
        self.has_failed.store(true, Release);
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Acquire)
    }
}
