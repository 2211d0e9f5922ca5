//! The flows that wait for a thread, and the threads that wait for a flow. `tests/handoffs.rs` checks it with loom.
//!
//! A thread announces its sleep and then looks at the queue; a pusher adds to the queue and then looks for
//! sleepers. One of the two sees the other. Only one wake-up is under way at a time, and the thread that it
//! wakes passes it on while flows are waiting.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::sync::{AtomicBool, AtomicUsize, Mutex, fence, lock};

pub struct RunQueue<T> {
    tasks: Mutex<VecDeque<T>>,
    /// The length of `tasks`, for a look without the lock.
    len: AtomicUsize,
    sleepers: AtomicUsize,
    is_waking: AtomicBool,
}

impl<T> Default for RunQueue<T> {
    fn default() -> Self {
        let (len, sleepers) = (AtomicUsize::new(0), AtomicUsize::new(0));
        Self { tasks: Mutex::default(), len, sleepers, is_waking: AtomicBool::new(false) }
    }
}

impl<T> RunQueue<T> {
    /// The caller must then empty the queue itself, or ask [`should_wake`](Self::should_wake).
    pub fn push(&self, task: T) {
        let mut tasks = lock(&self.tasks);
        tasks.push_back(task);
        self.len.store(tasks.len(), Relaxed);
    }

    pub fn pop(&self) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        let mut tasks = lock(&self.tasks);
        let task = tasks.pop_front();
        self.len.store(tasks.len(), Relaxed);
        task
    }

    /// Takes a task only if each of the queue's own `threads` is awake and has one waiting.
    pub fn pop_surplus(&self, threads: usize) -> Option<T> {
        if self.len() >= threads && !self.has_sleepers() { self.pop() } else { None }
    }

    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn has_sleepers(&self) -> bool {
        self.sleepers.load(Relaxed) > 0
    }

    /// Whether the caller must wake a sleeper.
    #[must_use]
    pub fn should_wake(&self) -> bool {
        fence(SeqCst);
        !self.is_empty() && self.has_sleepers() && !self.is_waking.swap(true, SeqCst)
    }

    /// Returns whether the thread may sleep. Either way [`end_sleep`](Self::end_sleep) must follow.
    #[must_use]
    pub fn begin_sleep(&self) -> bool {
        self.sleepers.fetch_add(1, SeqCst);
        fence(SeqCst);
        self.is_empty()
    }

    pub fn end_sleep(&self) {
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// The thread that took the wake-up must then look at the queue, and ask [`should_wake`](Self::should_wake).
    pub fn handle_woken(&self) {
        self.is_waking.swap(false, SeqCst);
        fence(SeqCst);
    }
}
