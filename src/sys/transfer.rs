//! One read or write of a socket, which never waits.

use std::os::fd::RawFd;

/// The most slices in one transfer.
pub const MAX_SLICES: usize = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Read,
    Write,
    /// A write that the next one continues, so it need not make a packet of its own.
    WriteMore,
    /// Of memory that the kernel may read long after the call.
    WriteZeroCopy,
}

pub struct Transfer {
    pub fd: RawFd,
    pub verb: Verb,
    slices: [libc::iovec; MAX_SLICES],
    count: usize,
    header: libc::msghdr,
    /// Bytes moved, or an `errno`; `None` unless io_uring has run it.
    pub outcome: Option<Result<usize, i32>>,
}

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
            Verb::Write => libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL,
            Verb::WriteZeroCopy => libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_ZEROCOPY,
            Verb::WriteMore => libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_MORE,
        }
    }

    /// # Safety
    /// Every slice must be valid for the verb during the call.
    pub unsafe fn call(&mut self) -> Result<usize, i32> {
        let flags = self.flags();
        // SAFETY: by this function's contract, and `self` does not move during the call.
        let moved = unsafe {
            match (self.verb, self.single()) {
                (Verb::Read, Some(slice)) => libc::recv(self.fd, slice.iov_base, slice.iov_len, flags),
                (Verb::Read, None) => libc::recvmsg(self.fd, self.header(), flags),
                (_, Some(slice)) => libc::send(self.fd, slice.iov_base, slice.iov_len, flags),
                (_, None) => libc::sendmsg(self.fd, self.header(), flags),
            }
        };
        usize::try_from(moved).map_err(|_| nix::errno::Errno::last_raw())
    }
}

pub fn slice(bytes: &[u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() }
}

pub fn slice_mut(bytes: &mut [u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() }
}
