//! The only way for one thread to reach what another owns. `tests/handoffs.rs` checks it with loom.

use std::sync::atomic::Ordering::Relaxed;

use crate::sync::{AtomicBool, Mutex, lock};

pub struct Mailbox<T> {
    messages: Mutex<Vec<T>>,
    /// Both are written under the lock, and read without it only as hints.
    has_mail: AtomicBool,
    parked: AtomicBool,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self { messages: Mutex::default(), has_mail: AtomicBool::new(false), parked: AtomicBool::new(false) }
    }
}

impl<T> Mailbox<T> {
    /// Returns whether the owner is asleep, in which case the caller must wake it.
    #[must_use]
    pub fn send(&self, message: T) -> bool {
        let mut messages = lock(&self.messages);
        messages.push(message);
        self.has_mail.store(true, Relaxed);
        self.parked.swap(false, Relaxed)
    }

    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Relaxed)
    }

    pub fn receive(&self, into: &mut Vec<T>) {
        let mut messages = lock(&self.messages);
        into.append(&mut messages);
        self.has_mail.store(false, Relaxed);
    }

    /// Announces a sleep, and returns whether it may begin. Either this sees a message, or its
    /// sender sees the sleeper.
    pub fn park(&self) -> bool {
        let messages = lock(&self.messages);
        self.parked.store(messages.is_empty(), Relaxed);
        messages.is_empty()
    }

    /// Ends the announcement. Returns whether there was one.
    pub fn unpark(&self) -> bool {
        self.parked.load(Relaxed) && {
            let _messages = lock(&self.messages);
            self.parked.swap(false, Relaxed)
        }
    }
}
