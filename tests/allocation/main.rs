//! The steady data path does not allocate.

#[path = "../simulator/driver.rs"]
pub mod driver;
pub mod hollow;
mod pair;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn the_core_does_not_allocate_once_warm() {
    for (flows, size) in [(1, 8), (1, 32 << 10), (1, 1 << 20), (8, 8), (8, 1 << 20)] {
        let mut pair = pair::Pair::new(flows);
        (0..1000).for_each(|_| pair.transfer(size));
        let before = ALLOCATIONS.get();
        (0..5000).for_each(|_| pair.transfer(size));
        assert_eq!(ALLOCATIONS.get() - before, 0, "{size} bytes on {flows} flows");
    }
}
