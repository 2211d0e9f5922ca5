//! The monotonic clock, and a time that threads can share.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration as Time, Instant};

/// The time since the first call.
pub fn now() -> Time {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed()
}

/// A hint: it orders no other memory. Times too large for it read as some centuries.
#[derive(Debug, Default)]
pub struct SharedTime(AtomicU64);

impl SharedTime {
    pub fn get(&self) -> Time {
        Time::from_nanos(self.0.load(Relaxed))
    }

    pub fn set(&self, time: Time) {
        self.0.store(time.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }
}
