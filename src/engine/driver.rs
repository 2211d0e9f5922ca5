//! The two ways to move bytes: plain system calls, or io_uring.
//!
//! Either way a transfer never waits and is over when [`Driver::run`] returns, so no operation
//! is left in the kernel to cancel when a buffer is given back.

use std::io;

use crate::config::Io;
use crate::sys::transfer::Transfer;
use crate::sys::uring::Uring;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Epoll,
    Uring,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Epoll => "epoll",
            Self::Uring => "uring",
        }
    }

    /// The driver for a setting. The error says why io_uring, if asked for, cannot be had.
    pub fn choose(io: Io) -> io::Result<Self> {
        match io {
            // No transfer waits, so io_uring saves only the entry to the kernel, and costs more than that.
            Io::Auto | Io::Epoll => Ok(Self::Epoll),
            Io::Uring => Uring::new().map(|_| Self::Uring),
        }
    }
}

pub(super) struct Driver {
    uring: Option<Uring>,
}

impl Driver {
    /// Falls back to system calls if io_uring cannot be had, as when descriptors have run out.
    pub fn new(kind: Kind) -> Self {
        Self { uring: (kind != Kind::Epoll).then(Uring::new).and_then(Result::ok) }
    }

    /// Returns the bytes moved, or an `errno`.
    ///
    /// # Safety
    /// Every slice must be valid for its verb during the call.
    pub unsafe fn run(&mut self, transfer: &mut Transfer) -> Result<usize, i32> {
        // SAFETY: by this function's contract.
        if self.uring.as_mut().is_some_and(|uring| unsafe { uring.run(transfer) }.is_err()) {
            self.uring = None;
        }
        // SAFETY: by this function's contract.
        transfer.outcome.unwrap_or_else(|| unsafe { transfer.call() })
    }
}
