//! Sends without a copy by way of a pipe: `vmsplice` puts pages in, and `splice` hands them on.
//!
//! It takes more system calls than `MSG_ZEROCOPY`, but the kernel copies that as soon as a packet
//! crosses loopback or a veth pair, which is how a pod's packets usually leave it.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::ptr::null_mut;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// Larger pipes save few calls, and count against the 64 MiB that a user's pipes may hold in all.
const CAPACITY: i32 = 512 << 10;

/// It is empty between calls, so a forked child that keeps it holds nothing.
pub(super) struct Pipe {
    outlet: OwnedFd,
    inlet: OwnedFd,
    /// Takes the pages that a socket had no room for.
    sink: File,
}

impl Pipe {
    pub fn new() -> io::Result<Self> {
        let (outlet, inlet) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        fcntl(&inlet, FcntlArg::F_SETPIPE_SZ(CAPACITY))?;
        Ok(Self { outlet, inlet, sink: File::options().write(true).open("/dev/null")? })
    }

    /// Writes to a socket that does not block, as `sendmsg` would, and uses up `slices`. The pipe
    /// comes back unless it may still hold pages.
    ///
    /// # Safety
    /// Every slice must be readable during the call.
    pub unsafe fn send(
        self,
        socket: RawFd,
        mut slices: &mut [libc::iovec],
    ) -> (Option<Self>, Result<usize, i32>) {
        let (mut sent, mut held) = (0, 0);
        let result = without_sigpipe(|| {
            while !slices.is_empty() {
                let flags = libc::SPLICE_F_NONBLOCK;
                // SAFETY: by this function's contract.
                held = count(unsafe {
                    libc::vmsplice(self.inlet.as_raw_fd(), slices.as_ptr(), slices.len(), flags)
                })?;
                advance(&mut slices, held);
                let moved = self.empty_into(socket, held, !slices.is_empty())?;
                (sent, held) = (sent + moved, held - moved);
                if held > 0 || moved == 0 {
                    return Err(libc::EAGAIN);
                }
            }
            Ok(())
        });
        let is_empty = held == 0 || self.empty_into(self.sink.as_raw_fd(), held, false) == Ok(held);
        (is_empty.then_some(self), if sent > 0 { Ok(sent) } else { result.map(|()| 0) })
    }

    fn empty_into(&self, to: RawFd, len: usize, more: bool) -> Result<usize, i32> {
        let flags = libc::SPLICE_F_NONBLOCK | if more { libc::SPLICE_F_MORE } else { 0 };
        // SAFETY: it names no memory.
        count(unsafe { libc::splice(self.outlet.as_raw_fd(), null_mut(), to, null_mut(), len, flags) })
    }
}

fn count(result: isize) -> Result<usize, i32> {
    usize::try_from(result).map_err(|_| Errno::last_raw())
}

fn advance(slices: &mut &mut [libc::iovec], mut bytes: usize) {
    while let Some(first) = slices.first_mut() {
        if bytes < first.iov_len {
            (first.iov_base, first.iov_len) =
                (first.iov_base.wrapping_byte_add(bytes), first.iov_len - bytes);
            return;
        }
        bytes -= first.iov_len;
        slices.split_off_first_mut();
    }
}

/// `splice` has no `MSG_NOSIGNAL`. One that stops short may have raised the signal too.
fn without_sigpipe(write: impl FnOnce() -> Result<(), i32>) -> Result<(), i32> {
    let sigpipe = SigSet::from(Signal::SIGPIPE);
    let before = sigpipe.thread_swap_mask(SigmaskHow::SIG_BLOCK).map_err(|errno| errno as i32)?;
    let is_callers = before.contains(Signal::SIGPIPE) && is_sigpipe_pending();
    let result = write();
    if result.is_err() && !is_callers {
        let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: it only reads the set and the timeout.
        unsafe { libc::sigtimedwait(sigpipe.as_ref(), null_mut(), &raw const at_once) };
    }
    if !before.contains(Signal::SIGPIPE) {
        let _ = sigpipe.thread_unblock();
    }
    result
}

fn is_sigpipe_pending() -> bool {
    let mut pending = *SigSet::empty().as_ref();
    // SAFETY: the set is valid for both calls.
    unsafe {
        libc::sigpending(&raw mut pending) == 0 && libc::sigismember(&raw const pending, libc::SIGPIPE) == 1
    }
}
