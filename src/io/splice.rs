//! Zero-copy send through a pipe, for paths on which `MSG_ZEROCOPY` copies.
//!
//! A veth, such as a pod's, copies pages that await a notification before it passes them on.
//! Spliced pages await none, and Braid needs none: see [`super::zerocopy`].

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::null_mut;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// A larger pipe saves little, and pipes count against a limit for each user, 64 MiB by default.
const PIPE_BYTES: i32 = 256 << 10;

pub(super) struct Splicer {
    reader: PipeReader,
    writer: PipeWriter,
    /// Takes what the socket had no room for, so that the pipe is empty between sends.
    drain: File,
}

impl Splicer {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        fcntl(&writer, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES))?;
        Ok(Self { reader, writer, drain: File::options().write(true).open("/dev/null")? })
    }

    /// Like `send`. After an error the splicer must be dropped; the count is still what was sent.
    ///
    /// # Safety
    /// `slice` must be readable during the call.
    pub unsafe fn send(&mut self, socket: RawFd, slice: libc::iovec) -> (usize, Result<(), Errno>) {
        // `splice` has no `MSG_NOSIGNAL`.
        let sigpipe = SigSet::from(Signal::SIGPIPE);
        let mask = match sigpipe.thread_swap_mask(SigmaskHow::SIG_BLOCK) {
            Ok(mask) => mask,
            Err(errno) => return (0, Err(errno)),
        };
        let mut sent = 0;
        // SAFETY: by this function's contract.
        let result = unsafe { self.pump(socket, slice, &mut sent) };
        if sent < slice.iov_len {
            // SAFETY: takes a pending signal, if there is one, without waiting.
            unsafe {
                libc::sigtimedwait(sigpipe.as_ref(), null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 })
            };
        }
        (sent, result.and(mask.thread_set_mask()))
    }

    /// # Safety
    /// As for [`send`](Self::send).
    unsafe fn pump(&mut self, socket: RawFd, slice: libc::iovec, sent: &mut usize) -> Result<(), Errno> {
        while *sent < slice.iov_len {
            let rest = libc::iovec {
                iov_base: slice.iov_base.wrapping_byte_add(*sent),
                iov_len: slice.iov_len - *sent,
            };
            // SAFETY: the kernel takes its own references to the pages.
            let piped = unsafe {
                libc::vmsplice(self.writer.as_raw_fd(), &raw const rest, 1, libc::SPLICE_F_NONBLOCK)
            };
            let piped = Errno::result(piped)? as usize;
            // The socket's own errors show when it is next read.
            let moved = self.splice(socket, piped, piped < rest.iov_len).unwrap_or(0);
            *sent += moved;
            if moved < piped {
                let drained = self.splice(self.drain.as_raw_fd(), piped - moved, false)?;
                return if moved + drained == piped { Ok(()) } else { Err(Errno::EIO) };
            }
        }
        Ok(())
    }

    fn splice(&self, to: RawFd, count: usize, more: bool) -> Result<usize, Errno> {
        let flags = libc::SPLICE_F_NONBLOCK | if more { libc::SPLICE_F_MORE } else { 0 };
        // SAFETY: it names no memory.
        let moved =
            unsafe { libc::splice(self.reader.as_raw_fd(), null_mut(), to, null_mut(), count, flags) };
        Errno::result(moved).map(|moved| moved as usize)
    }
}
