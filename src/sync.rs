//! Locking that never turns one panic into a second, and the atomics that `tests/handoffs.rs` replaces with loom's.

pub(crate) use std::sync::Mutex;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence};
use std::sync::{MutexGuard, PoisonError, TryLockError};

/// Locks data that is whole between any two statements, so that poison says nothing about it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a thread that may have been interrupted by a signal while it held this very lock. The attempts outlast a
/// time slice that another holder may have lost.
pub(crate) fn lock_or_give_up<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    const ATTEMPTS: usize = 200;
    const PAUSE: std::time::Duration = std::time::Duration::from_millis(1);
    (0..ATTEMPTS).find_map(|_| try_lock(mutex).ok_or_else(|| std::thread::sleep(PAUSE)).ok())
}

pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poison)) => Some(poison.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
