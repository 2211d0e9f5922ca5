//! The two ways to move bytes: a system call for each flow, or one io_uring submission for all.
//!
//! Either way a transfer never waits and is over when [`Driver::run`] returns, so no operation
//! is left in the kernel to cancel when a buffer is given back.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::buffer::Buffer;
use super::pipe::Pipe;
use super::uring::Ring;
use super::zerocopy::{Method, Policy};
use crate::config::{Io, Settings};
use crate::protocol::Batch;

/// The start-up race between the drivers takes the best of this many rounds...
const RACE_ROUNDS: usize = 16;
/// ...of this many writes and then reads, which is about what one turn finds ready under load.
const RACE_WIDTH: usize = 2;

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
            Io::Uring => time(Self::Uring).map(|_| Self::Uring),
            Io::Auto => match (time(Self::Uring), time(Self::Epoll)) {
                (Ok(uring), Ok(epoll)) if uring < epoll => Ok(Self::UringForGroups),
                _ => Ok(Self::Epoll),
            },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Read,
    Write,
    /// A write that the next one continues, so it need not make a packet of its own.
    WriteMore,
    /// Of memory that the kernel may read long after the call.
    WriteZeroCopy(Method),
}

/// One read or write that does not wait.
pub(super) struct Transfer {
    pub fd: RawFd,
    pub verb: Verb,
    slices: [libc::iovec; Batch::<Buffer>::MAX_PARTS],
    count: usize,
    header: libc::msghdr,
    /// Bytes moved, or an `errno`; `None` until it has run.
    pub outcome: Option<Result<usize, i32>>,
}

// SAFETY: its pointers are followed only inside `Driver::run`, whose caller vouches for them.
unsafe impl Send for Transfer {}

impl Transfer {
    pub fn new(fd: RawFd, verb: Verb) -> Self {
        let empty = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };
        // SAFETY: a `msghdr` of null pointers and zeros is valid.
        Self { fd, verb, slices: [empty; _], count: 0, header: unsafe { std::mem::zeroed() }, outcome: None }
    }

    pub fn push(&mut self, slice: libc::iovec) {
        self.slices[self.count] = slice;
        self.count += 1;
    }

    pub fn size(&self) -> usize {
        self.slices[..self.count].iter().map(|slice| slice.iov_len).sum()
    }

    /// The only slice, which spares the kernel a message header.
    pub fn single(&self) -> Option<libc::iovec> {
        (self.count == 1).then_some(self.slices[0])
    }

    /// A header that is valid while the transfer stays where it is.
    pub fn header(&mut self) -> *mut libc::msghdr {
        (self.header.msg_iov, self.header.msg_iovlen) = (self.slices.as_mut_ptr(), self.count as _);
        &raw mut self.header
    }

    pub fn flags(&self) -> i32 {
        match self.verb {
            Verb::Read => libc::MSG_DONTWAIT,
            Verb::Write | Verb::WriteZeroCopy(_) => libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL,
            Verb::WriteMore => libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_MORE,
        }
    }

    /// # Safety
    /// As for [`Driver::run`].
    unsafe fn call(&mut self) {
        let flags = self.flags()
            | if self.verb == Verb::WriteZeroCopy(Method::Flag) { libc::MSG_ZEROCOPY } else { 0 };
        // SAFETY: the caller vouches for the slices, and `self` does not move during the call.
        let moved = unsafe {
            match (self.verb, self.single()) {
                (Verb::Read, Some(slice)) => libc::recv(self.fd, slice.iov_base, slice.iov_len, flags),
                (Verb::Read, None) => libc::recvmsg(self.fd, self.header(), flags),
                (_, Some(slice)) => libc::send(self.fd, slice.iov_base, slice.iov_len, flags),
                (_, None) => libc::sendmsg(self.fd, self.header(), flags),
            }
        };
        self.outcome = Some(usize::try_from(moved).map_err(|_| nix::errno::Errno::last_raw()));
    }
}

pub(super) fn slice<Byte>(bytes: &[Byte]) -> libc::iovec {
    libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: size_of_val(bytes) }
}

pub(super) fn slice_mut(bytes: &mut [u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() }
}

pub(super) struct Driver {
    ring: Option<Ring>,
    smallest_group: usize,
    /// Made when it is first needed.
    pipe: Option<Pipe>,
}

impl Driver {
    /// Falls back to system calls if a ring cannot be had, as when descriptors have run out.
    pub fn new(kind: Kind) -> Self {
        Self {
            ring: (kind != Kind::Epoll).then(Ring::new).and_then(Result::ok),
            smallest_group: if kind == Kind::UringForGroups { 2 } else { 1 },
            pipe: None,
        }
    }

    /// How many transfers are best run together.
    pub fn width(&self) -> usize {
        if self.ring.is_some() { Ring::WIDTH } else { 1 }
    }

    /// Gives every transfer its outcome.
    ///
    /// # Safety
    /// Every slice must be valid for its verb during the call.
    pub unsafe fn run(&mut self, transfers: &mut [Transfer], zero_copy: &Policy) {
        let ring = self.ring.as_mut().filter(|_| transfers.len() >= self.smallest_group);
        // SAFETY: by this function's contract.
        if ring.is_some_and(|ring| unsafe { ring.run(transfers, zero_copy) }.is_err()) {
            self.ring = None;
        }
        for transfer in transfers {
            match (transfer.outcome, transfer.verb) {
                (Some(_), _) => {}
                (None, Verb::WriteZeroCopy(Method::Pipe)) => {
                    // SAFETY: by this function's contract.
                    transfer.outcome = Some(unsafe { self.splice(transfer) });
                }
                // SAFETY: as above.
                (None, _) => unsafe { transfer.call() },
            }
            if let (Verb::WriteZeroCopy(method), Some(Err(errno))) = (transfer.verb, transfer.outcome)
                && is_refusal(errno)
            {
                zero_copy.handle_refused(method, errno);
                transfer.verb = Verb::Write;
                // SAFETY: by this function's contract.
                unsafe { transfer.call() };
            }
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn splice(&mut self, transfer: &Transfer) -> Result<usize, i32> {
        let pipe = self.pipe.take().map_or_else(Pipe::new, Ok);
        let pipe = pipe.map_err(|error| error.raw_os_error().unwrap_or(libc::EINVAL))?;
        let mut slices = transfer.slices;
        // SAFETY: by this function's contract.
        let (pipe, outcome) = unsafe { pipe.send(transfer.fd, &mut slices[..transfer.count]) };
        self.pipe = pipe;
        outcome
    }
}

/// Whether a zero-copy send failed for a reason other than its socket being full or broken. Such
/// reasons are many: limits on pinning and on pipes, seccomp filters, memory without pages.
fn is_refusal(errno: i32) -> bool {
    let full = [libc::EAGAIN, libc::EINTR];
    let broken = [libc::EPIPE, libc::ECONNRESET, libc::ECONNABORTED, libc::ECONNREFUSED, libc::ETIMEDOUT];
    let cut_off = [libc::EHOSTUNREACH, libc::EHOSTDOWN, libc::ENETUNREACH, libc::ENETDOWN];
    !(full.contains(&errno) || broken.contains(&errno) || cut_off.contains(&errno))
}

/// How long a driver takes over a few small transfers on a private socket pair. It also proves
/// that io_uring works, which a seccomp filter or an old kernel may prevent at any step.
fn time(kind: Kind) -> io::Result<Duration> {
    let mut driver =
        Driver { ring: (kind == Kind::Uring).then(Ring::new).transpose()?, ..Driver::new(Kind::Epoll) };
    let policy = Policy::new(&Settings::default());
    let (writer, reader) = UnixStream::pair()?;
    let mut bytes = [0; 64];
    let mut best = Duration::MAX;
    for _ in 0..RACE_ROUNDS {
        let start = Instant::now();
        for (socket, verb) in [(&writer, Verb::Write), (&reader, Verb::Read)] {
            let memory = slice_mut(&mut bytes);
            let mut transfers: [_; RACE_WIDTH] =
                std::array::from_fn(|_| Transfer::new(socket.as_raw_fd(), verb));
            transfers.iter_mut().for_each(|transfer| transfer.push(memory));
            match &mut driver.ring {
                // SAFETY: `bytes` outlives the call.
                Some(ring) => unsafe { ring.run(&mut transfers, &policy) }?,
                // SAFETY: as above.
                None => unsafe { driver.run(&mut transfers, &policy) },
            }
            if let Some(errno) = transfers.iter().find_map(|transfer| transfer.outcome?.err()) {
                return Err(io::Error::from_raw_os_error(errno));
            }
        }
        best = best.min(start.elapsed());
    }
    Ok(best)
}
