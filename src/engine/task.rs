//! Gives a flow to one thread at a time, and loses no event. `tests/handoffs.rs` checks it with loom.
//!
//! A flow is *idle* or *claimed*. Whoever notifies an idle flow claims it, and must run it or queue it.
//! An event for a claimed flow waits in its state, and keeps the claim from being released.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::sync::AtomicU8;

/// The endpoint has named the flow as ready, or closed it, or its comm has moved.
pub const WOKEN: u8 = 1;
pub const READABLE: u8 = 1 << 1;
pub const WRITABLE: u8 = 1 << 2;
/// The peer has closed or reset it.
pub const HUNG_UP: u8 = 1 << 3;
/// The socket's error queue may hold something.
pub const ERROR: u8 = 1 << 4;
/// epoll has reported it.
pub const POLLED: u8 = 1 << 5;
const CLAIMED: u8 = 1 << 7;

pub struct TaskState(AtomicU8);

impl Default for TaskState {
    fn default() -> Self {
        Self(AtomicU8::new(0))
    }
}

impl TaskState {
    /// Returns whether the caller has claimed the flow.
    #[must_use]
    pub fn notify(&self, events: u8) -> bool {
        self.0.fetch_or(events | CLAIMED, AcqRel) & CLAIMED == 0
    }

    /// The events since the last call. Only the thread with the claim may take them.
    pub fn take(&self) -> u8 {
        self.0.swap(CLAIMED, AcqRel) & !CLAIMED
    }

    /// Gives up the claim, unless there are new events. Returns whether it did.
    #[must_use]
    pub fn release(&self) -> bool {
        self.0.compare_exchange(CLAIMED, 0, Release, Acquire).is_ok()
    }
}
