//! Locking that never turns one panic into a second.

pub(crate) use std::sync::Mutex;
pub(crate) use std::sync::atomic::AtomicBool;
use std::sync::{MutexGuard, PoisonError, TryLockError};

/// Locks data that is whole between any two statements, so that poison says nothing about it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poison)) => Some(poison.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
