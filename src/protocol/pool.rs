//! Memory for copies of messages: a sender's for replay, and a receiver's until the receive is posted.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

/// What a process may spend on copies that it could do without: 32 Gbit/s over 60 ms.
const POOL_BYTES: usize = 256 << 20;
/// Copies start on a cache line. Some processors, AMD's Zen 3 among them, copy several times more
/// slowly to a place that is a few bytes ahead of the source's within a page.
const LINE: usize = 64;

/// Shared by a process's comms, so that an idle one holds nothing and a busy one reuses warm memory.
#[derive(Debug, Default)]
pub struct Pool(Mutex<Stock>);

#[derive(Debug, Default)]
struct Stock {
    /// Indexed by the logarithm of the size.
    free: [Vec<Vec<u8>>; u32::BITS as usize],
    /// Free or in use.
    bytes: usize,
}

/// Holds whatever its last user left in it.
#[derive(Debug)]
pub(super) struct Block {
    memory: Vec<u8>,
    len: usize,
    pool: Arc<Pool>,
}

fn capacity(len: usize) -> usize {
    len.next_power_of_two().max(LINE)
}

impl Pool {
    /// For a copy that the protocol cannot do without. The comm's windows bound those.
    pub(super) fn take(self: &Arc<Self>, len: usize) -> Block {
        self.take_within(usize::MAX, len).expect("there is no limit")
    }

    pub(super) fn try_take(self: &Arc<Self>, len: usize) -> Option<Block> {
        self.take_within(POOL_BYTES, len)
    }

    /// Frees half of the blocks that are not in use, so that a burst's memory does not stay for good.
    pub(crate) fn trim(&self) {
        let Stock { free, bytes } = &mut *lock(&self.0);
        for blocks in free {
            *bytes -= blocks.drain(blocks.len() / 2..).map(|block| block.len() - LINE).sum::<usize>();
        }
    }

    fn take_within(self: &Arc<Self>, limit: usize, len: usize) -> Option<Block> {
        let (size, mut stock) = (capacity(len), lock(&self.0));
        let reused = stock.free[size.ilog2() as usize].pop();
        if reused.is_none() {
            while stock.bytes + size > POOL_BYTES
                && let Some(other) = stock.free.iter_mut().rev().find_map(Vec::pop)
            {
                stock.bytes -= other.len() - LINE;
            }
            stock.bytes = Some(stock.bytes + size).filter(|&bytes| bytes <= limit)?;
        }
        drop(stock);
        Some(Block { memory: reused.unwrap_or_else(|| vec![0; size + LINE]), len, pool: self.clone() })
    }
}

impl Block {
    fn start(&self) -> usize {
        self.memory.as_ptr().addr().wrapping_neg() % LINE
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (size, mut stock) = (capacity(self.len), lock(&self.pool.0));
        if stock.bytes > POOL_BYTES {
            stock.bytes -= size;
        } else {
            stock.free[size.ilog2() as usize].push(std::mem::take(&mut self.memory));
        }
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start()..][..self.len]
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = self.start();
        &mut self.memory[start..][..self.len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_and_reused() {
        let pool = Arc::<Pool>::default();
        let first = pool.take(1000).as_ptr();
        let again = pool.take(600);
        assert_eq!((again.as_ptr(), again.len(), first.addr() % LINE), (first, 600, 0));
    }

    #[test]
    fn blocks_that_are_not_in_use_are_given_back() {
        let pool = Arc::<Pool>::default();
        let [_held, ..] = [(); 4].map(|()| pool.take(LINE));
        let left = [(); 3].map(|()| {
            pool.trim();
            lock(&pool.0).bytes / LINE
        });
        assert_eq!(left, [2, 1, 1]);
    }

    #[test]
    fn optional_copies_stop_at_the_limit_and_free_memory_changes_its_size() {
        let pool = Arc::<Pool>::default();
        let all = pool.try_take(POOL_BYTES).unwrap();
        assert!(pool.try_take(1).is_none());
        drop(pool.take(1));
        assert_eq!(lock(&pool.0).bytes, POOL_BYTES);
        drop(all);
        assert!(pool.try_take(1).is_some());
        assert_eq!(lock(&pool.0).bytes, LINE);
    }
}
