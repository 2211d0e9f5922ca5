//! Runs a transfer through io_uring.
//!
//! Readiness still comes from epoll. io_uring finishes a waiting operation on the thread that
//! submitted it, and that is often NCCL's, which may be asleep or gone when the bytes arrive.

use std::io;

use io_uring::{IoUring, opcode, squeue, types};

use super::transfer::{Transfer, Verb};

pub struct Uring(IoUring);

impl Uring {
    /// Needs Linux 5.19, whose cooperative task work keeps the ring from interrupting its thread.
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder().dontfork().setup_coop_taskrun().build(1)?;
        // A seccomp filter may allow the set-up and deny the use.
        ring.submit()?;
        Ok(Self(ring))
    }

    /// A transfer that is left without an outcome was never started. After an error the ring must be
    /// dropped unused.
    ///
    /// # Safety
    /// Every slice must be valid for its verb during the call.
    pub unsafe fn run(&mut self, transfer: &mut Transfer) -> io::Result<()> {
        let Some(entry) = entry(transfer) else { return Ok(()) };
        // SAFETY: this function returns only when the kernel has finished the entry, or never took it.
        unsafe { self.0.submission().push(&entry) }.map_err(io::Error::other)?;
        loop {
            let entered = self.0.submit_and_wait(1);
            if let Some(completion) = self.0.completion().next() {
                transfer.outcome =
                    Some(usize::try_from(completion.result()).map_err(|_| -completion.result()));
                return Ok(());
            }
            match entered {
                Err(error)
                    if !self.0.submission().is_empty() && error.kind() != io::ErrorKind::Interrupted =>
                {
                    return Err(error);
                }
                _ => {}
            }
        }
    }
}

/// `None` for a zero-copy send. Its notification must stay with the socket, which changes threads.
fn entry(transfer: &mut Transfer) -> Option<squeue::Entry> {
    let (fd, flags) = (types::Fd(transfer.fd), transfer.flags());
    // No chunk comes near 4 GiB.
    let single = transfer.single().map(|slice| (slice.iov_base.cast::<u8>(), slice.iov_len as u32));
    Some(match (transfer.verb, single) {
        (Verb::Read, Some((start, len))) => opcode::Recv::new(fd, start, len).flags(flags).build(),
        (Verb::Read, None) => opcode::RecvMsg::new(fd, transfer.header()).flags(flags as u32).build(),
        (Verb::WriteZeroCopy, _) => return None,
        (_, Some((start, len))) => opcode::Send::new(fd, start, len).flags(flags).build(),
        (_, None) => opcode::SendMsg::new(fd, transfer.header()).flags(flags as u32).build(),
    })
}
