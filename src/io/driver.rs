//! The two ways to move bytes: a system call for each transfer, or one io_uring submission for all.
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
    /// Never chosen, and the same as `Uring`.
    UringForGroups,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Epoll => "epoll",
            Self::Uring | Self::UringForGroups => "uring",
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

    /// Gives every transfer its outcome.
    ///
    /// # Safety
    /// Every slice must be valid for its verb during the call.
    pub unsafe fn run(&mut self, transfers: &mut [Transfer]) {
        // SAFETY: by this function's contract.
        if self.uring.as_mut().is_some_and(|uring| unsafe { uring.run(transfers) }.is_err()) {
            self.uring = None;
        }
        for transfer in transfers.iter_mut().filter(|transfer| transfer.outcome.is_none()) {
            // SAFETY: by this function's contract.
            unsafe { transfer.call() };
        }
    }
}
