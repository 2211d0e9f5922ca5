//! Memory for copies: a sender's for replay, a receiver's until the receive is posted, and chunks that are
//! being encrypted or compressed.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use memmap2::MmapMut;

use super::limits::BULK;
use crate::sync::lock;

/// What a process may spend on copies that it could do without: 32 Gbit/s over 60 ms.
pub const POOL_BYTES: usize = 256 << 20;
/// A smaller block would save nothing beside its bookkeeping.
const SMALLEST_BLOCK: usize = 256;
/// Blocks from this size on are mapped, so that freeing one gives it back to the system.
const SMALLEST_MAPPING: usize = BULK;
/// The allocator may keep the smaller ones for good, so they count as this many times their size.
const HEAP_WEIGHT: usize = 8;

/// Shared by a process's comms, so that an idle one holds nothing and a busy one reuses warm memory.
#[derive(Debug, Default)]
pub struct Pool {
    /// Indexed by the logarithm of the size.
    free: Mutex<[Shelf; u32::BITS as usize]>,
    /// The cost of every block, free or in use.
    cost: Arc<AtomicUsize>,
}

#[derive(Debug, Default)]
struct Shelf {
    blocks: Vec<Arc<Memory>>,
    /// How many have not been needed since the last trim.
    unused: usize,
}

#[derive(Debug)]
struct Memory {
    bytes: Bytes,
    total_cost: Arc<AtomicUsize>,
}

#[derive(Debug)]
enum Bytes {
    Heap(Box<[u8]>),
    Mapped(MmapMut),
}

/// Holds whatever its last user left in it. It can be written only until it is cloned.
#[derive(Clone, Debug)]
pub struct Block {
    /// `None` only as it is dropped.
    memory: Option<Arc<Memory>>,
    len: usize,
    pool: Arc<Pool>,
}

fn capacity(len: usize) -> usize {
    len.next_power_of_two().max(SMALLEST_BLOCK)
}

fn cost(capacity: usize) -> usize {
    if capacity < SMALLEST_MAPPING { HEAP_WEIGHT * capacity } else { capacity }
}

impl Pool {
    /// For a chunk that cannot move without a copy. A flow has few of those at a time.
    pub fn take(self: &Arc<Self>, len: usize) -> Block {
        self.reuse(len).unwrap_or_else(|| self.allocate(len))
    }

    pub fn try_take(self: &Arc<Self>, len: usize) -> Option<Block> {
        if let Some(block) = self.reuse(len) {
            return Some(block);
        }
        while self.cost.load(Relaxed) + cost(capacity(len)) > POOL_BYTES {
            let other = lock(&self.free).iter_mut().rev().find_map(|shelf| shelf.blocks.pop());
            drop(other?);
        }
        Some(self.allocate(len))
    }

    /// Frees the blocks that were not needed since the last call, so that a burst's memory does not stay.
    pub fn trim(&self) {
        let mut unused = Vec::new();
        for shelf in lock(&self.free).iter_mut() {
            unused.extend(shelf.blocks.drain(..shelf.unused.min(shelf.blocks.len())));
            shelf.unused = shelf.blocks.len();
        }
    }

    fn reuse(self: &Arc<Self>, len: usize) -> Option<Block> {
        let shelf = &mut lock(&self.free)[capacity(len).ilog2() as usize];
        let memory = shelf.blocks.pop()?;
        shelf.unused = shelf.unused.min(shelf.blocks.len());
        Some(Block { memory: Some(memory), len, pool: self.clone() })
    }

    fn allocate(self: &Arc<Self>, len: usize) -> Block {
        let size = capacity(len);
        self.cost.fetch_add(cost(size), Relaxed);
        let mapped = (size >= SMALLEST_MAPPING).then(|| MmapMut::map_anon(size).ok()).flatten();
        let bytes = mapped.map_or_else(|| Bytes::Heap(vec![0; size].into()), Bytes::Mapped);
        let memory = Some(Arc::new(Memory { bytes, total_cost: self.cost.clone() }));
        Block { memory, len, pool: self.clone() }
    }
}

impl Memory {
    fn bytes(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Heap(bytes) => bytes,
            Bytes::Mapped(bytes) => bytes,
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.total_cost.fetch_sub(cost(self.bytes().len()), Relaxed);
    }
}

impl Block {
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take().filter(|memory| Arc::strong_count(memory) == 1) {
            lock(&self.pool.free)[memory.bytes().len().ilog2() as usize].blocks.push(memory);
        }
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |memory| &memory.bytes()[..self.len])
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.memory.as_mut().and_then(Arc::get_mut).expect("a shared block is only read").bytes {
            Bytes::Heap(bytes) => &mut bytes[..self.len],
            Bytes::Mapped(bytes) => &mut bytes[..self.len],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_reused_once_its_last_clone_is_gone() {
        let pool = Arc::<Pool>::default();
        let first = pool.take(1000);
        let (address, clone) = (first.as_ptr(), first.clone());
        drop(first);
        let other = pool.take(600);
        drop(clone);
        let again = pool.take(600);
        assert_eq!((other.as_ptr() == address, again.as_ptr(), again.len()), (false, address, 600));
    }

    #[test]
    fn blocks_that_are_not_needed_for_a_while_are_given_back() {
        let pool = Arc::<Pool>::default();
        let [_held, ..] = [(); 4].map(|()| pool.take(BULK));
        let left = [true, true, false].map(|is_busy| {
            drop(is_busy.then(|| pool.take(BULK)));
            pool.trim();
            pool.cost.load(Relaxed) / BULK
        });
        assert_eq!(left, [4, 2, 1]);
    }

    #[test]
    fn optional_copies_stop_at_the_limit_and_free_memory_changes_its_size() {
        let pool = Arc::<Pool>::default();
        let all = pool.try_take(POOL_BYTES).unwrap();
        assert!(pool.try_take(1).is_none());
        drop(all);
        assert!(pool.try_take(1).is_some());
        assert_eq!(pool.cost.load(Relaxed), HEAP_WEIGHT * SMALLEST_BLOCK);
    }
}
