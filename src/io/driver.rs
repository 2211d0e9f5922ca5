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
    /// io_uring for groups, and a system call for a lone transfer, which has nothing to share.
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
            Io::Epoll => Ok(Self::Epoll),
            Io::Uring => Uring::new().map(|_| Self::Uring),
            Io::Auto => Ok(Uring::new().map_or(Self::Epoll, |_| Self::UringForGroups)),
        }
    }
}

pub(super) struct Driver {
    uring: Option<Uring>,
    smallest_group: usize,
}

impl Driver {
    /// Falls back to system calls if a ring cannot be had, as when descriptors have run out.
    pub fn new(kind: Kind) -> Self {
        Self {
            uring: (kind != Kind::Epoll).then(Uring::new).and_then(Result::ok),
            smallest_group: if kind == Kind::UringForGroups { 2 } else { 1 },
        }
    }

    /// Gives every transfer its outcome.
    ///
    /// # Safety
    /// Every slice must be valid for its verb during the call.
    pub unsafe fn run(&mut self, transfers: &mut [Transfer]) {
        let uring = self.uring.as_mut().filter(|_| transfers.len() >= self.smallest_group);
        // SAFETY: by this function's contract.
        if uring.is_some_and(|uring| unsafe { uring.run(transfers) }.is_err()) {
            self.uring = None;
        }
        for transfer in transfers.iter_mut().filter(|transfer| transfer.outcome.is_none()) {
            // SAFETY: by this function's contract.
            unsafe { transfer.call() };
        }
    }
}
