//! Runs a group of transfers as one io_uring submission.
//!
//! Readiness still comes from epoll. io_uring finishes a waiting operation on the thread that
//! submitted it, and that is often NCCL's, which may be asleep or gone when the bytes arrive.

use std::io;

use io_uring::{IoUring, opcode, squeue, types};

use super::transfer::{Transfer, Verb};

/// Each transfer of a group needs its own staging buffer, so a wider one spills the cache.
pub const WIDTH: usize = 8;

pub struct Uring(IoUring);

impl Uring {
    /// Needs Linux 5.19, whose cooperative task work keeps the ring from interrupting its thread.
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder().dontfork().setup_coop_taskrun().build(WIDTH as u32)?;
        // A seccomp filter may allow the set-up and deny the use.
        ring.submit()?;
        Ok(Self(ring))
    }

    /// Runs at most [`WIDTH`] transfers. Those left without an outcome were never started. After
    /// an error the ring must be dropped unused.
    ///
    /// # Safety
    /// Every slice must be valid for its verb during the call.
    pub unsafe fn run(&mut self, transfers: &mut [Transfer]) -> io::Result<()> {
        let mut awaited = 0;
        for (index, transfer) in transfers.iter_mut().enumerate() {
            let Some(entry) = entry(transfer) else { continue };
            // SAFETY: this function returns only when no entry that the kernel took is running.
            awaited +=
                usize::from(unsafe { self.0.submission().push(&entry.user_data(index as u64)) }.is_ok());
        }
        while awaited > 0 {
            let entered = self.0.submit_and_wait(1);
            for completion in self.0.completion() {
                let outcome = usize::try_from(completion.result()).map_err(|_| -completion.result());
                transfers[completion.user_data() as usize].outcome = Some(outcome);
                awaited -= 1;
            }
            let running = awaited - self.0.submission().len();
            match entered {
                Err(error) if running == 0 && error.kind() != io::ErrorKind::Interrupted => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// `None` for a zero-copy send. Its notification must stay with the socket, which may change threads.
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
