//! Descriptors that a forked child does not keep.
//!
//! Data loaders fork without `exec`. A child that held our sockets would keep them open after
//! this process died, and the peer would wait for ever.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError, RwLock, RwLockWriteGuard};

use crate::sync::lock;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
/// Shared while a descriptor is opened or closed, and exclusive during a fork.
static FORKS: RwLock<()> = RwLock::new(());
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The lock on [`FORKS`], held by a thread while it forks.
    static FORKING: RefCell<Option<ManuallyDrop<RwLockWriteGuard<'static, ()>>>> = const { RefCell::new(None) };
}

/// Changes in a forked child, where all that was made before has no threads and no descriptors.
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

pub fn watch_forks() {
    // A `Once` that another thread is running at a fork never finishes in the child.
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.swap(true, Relaxed) {
        // SAFETY: the handlers are in a library that is never unloaded.
        unsafe {
            libc::pthread_atfork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child))
        };
    }
}

#[derive(Debug)]
pub struct Descriptor<T: AsFd> {
    inner: ManuallyDrop<T>,
    generation: u32,
}

impl<T: AsFd> Descriptor<T> {
    pub fn open<E: Into<io::Error>>(open: impl FnOnce() -> Result<T, E>) -> io::Result<Self> {
        watch_forks();
        let _no_fork = FORKS.read();
        let inner = open().map_err(Into::into)?;
        lock(&OPEN).insert(inner.as_fd().as_raw_fd());
        Ok(Self { inner: ManuallyDrop::new(inner), generation: generation() })
    }

    pub fn raw(&self) -> RawFd {
        self.inner.as_fd().as_raw_fd()
    }
}

impl<T: AsFd> Deref for Descriptor<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> Drop for Descriptor<T> {
    fn drop(&mut self) {
        if self.generation == generation() {
            let _no_fork = FORKS.read();
            lock(&OPEN).remove(&self.raw());
            // SAFETY: `inner` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(FORKS.write().unwrap_or_else(PoisonError::into_inner))));
}

extern "C" fn after_fork_in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn after_fork_in_child() {
    GENERATION.fetch_add(1, Relaxed);
    if let Some(_forking) = FORKING.take().map(ManuallyDrop::into_inner) {
        // Leaked, because the allocator's own fork handler may not have run yet.
        for &fd in ManuallyDrop::new(std::mem::take(&mut *lock(&OPEN))).iter() {
            // SAFETY: its owner sees the new generation, and neither uses nor closes it.
            unsafe { libc::close(fd) };
        }
    }
}
