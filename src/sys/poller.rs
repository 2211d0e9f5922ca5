//! Readiness, by epoll, and the wake-up of a sleeping thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::descriptor::Descriptor;

/// Stands for no limit, and fits the kernel's type.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

#[derive(Debug)]
struct EpollFd(Epoll);

impl AsFd for EpollFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

#[derive(Debug)]
pub struct Poller(Descriptor<EpollFd>);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Descriptor::open(|| Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map(EpollFd)).map(Self)
    }

    pub fn add(&self, fd: impl AsFd, key: u64, flags: EpollFlags) -> io::Result<()> {
        Ok(self.0.0.add(fd, EpollEvent::new(flags, key))?)
    }

    /// Also reports the descriptor again if it is ready now.
    pub fn modify(&self, fd: impl AsFd, key: u64, flags: EpollFlags) {
        // It fails only for a descriptor that was never added.
        let _ = self.0.0.modify(fd, &mut EpollEvent::new(flags, key));
    }

    pub fn add_readable(&self, fd: impl AsFd) -> io::Result<()> {
        self.add(fd, 0, EpollFlags::EPOLLIN)
    }

    pub fn remove(&self, fd: impl AsFd) {
        // It fails only for a descriptor that was never added.
        let _ = self.0.0.delete(fd);
    }

    /// The events that are ready now or, if it `may_sleep`, the first to be.
    pub fn wait<'a>(&self, events: &'a mut [EpollEvent], may_sleep: bool) -> &'a [EpollEvent] {
        let count = self.0.0.wait(events, if may_sleep { EpollTimeout::NONE } else { EpollTimeout::ZERO });
        &events[..count.unwrap_or(0)]
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[derive(Debug)]
pub struct Waker(Descriptor<EventFd>);

impl Waker {
    pub fn new() -> io::Result<Self> {
        Descriptor::open(|| EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)).map(Self)
    }

    pub fn wake(&self) {
        // It fails only when the counter is full, and then the sleeper wakes anyway.
        let _ = self.0.write(1);
    }

    pub fn reset(&self) {
        // It fails only when there was no wake-up.
        let _ = self.0.read();
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until one of `fds` is readable, or for at most `limit`.
pub fn sleep<'a>(fds: impl Iterator<Item = BorrowedFd<'a>>, limit: Duration) {
    let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    // An interruption only makes the caller look around early.
    let _ = ppoll(&mut fds, Some(limit.min(LONGEST_SLEEP).into()), None);
}
