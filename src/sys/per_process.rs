//! Statics that start afresh in a forked child, where a thread that did not come along may hold their locks.

use std::marker::PhantomData;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::descriptor::{generation, watch_forks};

/// Holds null or a leaked value, with the generation that made it.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>, PhantomData<T>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    pub fn get(&self) -> &T {
        loop {
            let before = self.0.load(Acquire);
            if let Some(value) = self.existing() {
                return value;
            }
            watch_forks();
            // The loser of a race leaks a value, once.
            let fresh = Box::into_raw(Box::new((generation(), T::default())));
            _ = self.0.compare_exchange(before, fresh, AcqRel, Acquire);
        }
    }

    /// It neither allocates nor waits.
    pub fn existing(&self) -> Option<&T> {
        // SAFETY: a value that was stored is never freed or moved.
        let (made_in, value) = unsafe { self.0.load(Acquire).as_ref() }?;
        (*made_in == generation()).then_some(value)
    }
}
