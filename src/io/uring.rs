//! Runs a group of transfers as one io_uring submission.
//!
//! Readiness still comes from epoll. io_uring finishes a waiting operation on the thread that
//! submitted it, and that is often NCCL's, which may be asleep or gone when the bytes arrive.

use std::io;

use io_uring::{IoUring, Probe, cqueue, opcode, squeue, types};

use super::driver::{Transfer, Verb};
use super::zerocopy::{Method, Policy};

/// Zero-copy notifications wait in the completion queue until the next submission.
const COMPLETIONS: u32 = 1024;
/// `IORING_SEND_ZC_REPORT_USAGE`, and the `IORING_NOTIF_USAGE_ZC_COPIED` that answers it.
const REPORT_USAGE: u16 = 1 << 3;
const USAGE_COPIED: i32 = i32::MIN;

pub(super) struct Ring {
    ring: IoUring,
    has_zero_copy: bool,
    /// Counts submissions. An entry's tag is this times the width, plus its place in the group.
    round: u64,
    /// Tags of zero-copy sends that sent nothing. Their notifications falsely report a copy.
    fruitless: Vec<u64>,
}

impl Ring {
    /// Each transfer of a group needs its own staging buffer, so a wider one spills the cache.
    pub const WIDTH: usize = 8;

    /// Needs Linux 5.19, whose cooperative task work keeps the ring from interrupting its thread.
    pub fn new() -> io::Result<Self> {
        let mut builder = IoUring::builder();
        let ring =
            builder.dontfork().setup_coop_taskrun().setup_cqsize(COMPLETIONS).build(Self::WIDTH as u32)?;
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        Ok(Self {
            ring,
            has_zero_copy: probe.is_supported(opcode::SendMsgZc::CODE),
            round: 0,
            fruitless: Vec::new(),
        })
    }

    /// Runs at most [`WIDTH`](Self::WIDTH) transfers. Those left without an outcome were never
    /// started. After an error the ring must be dropped unused.
    ///
    /// # Safety
    /// Every slice must be valid for its verb during the call.
    pub unsafe fn run(&mut self, transfers: &mut [Transfer], zero_copy: &Policy) -> io::Result<()> {
        self.round += 1;
        let mut awaited = 0;
        for (index, transfer) in transfers.iter_mut().enumerate() {
            let Some(entry) = entry(transfer, self.has_zero_copy) else { continue };
            let entry = entry.user_data(self.round * Self::WIDTH as u64 + index as u64);
            // SAFETY: this function returns only when no entry that the kernel took is running.
            awaited += usize::from(unsafe { self.ring.submission().push(&entry) }.is_ok());
        }
        while awaited > 0 {
            let entered = self.ring.submit_and_wait(1);
            for completion in self.ring.completion() {
                let tag = completion.user_data();
                if !cqueue::notif(completion.flags()) {
                    let outcome = usize::try_from(completion.result()).map_err(|_| -completion.result());
                    transfers[tag as usize % Self::WIDTH].outcome = Some(outcome);
                    self.fruitless.extend(
                        (cqueue::more(completion.flags()) && completion.result() <= 0).then_some(tag),
                    );
                    awaited -= 1;
                } else if let Some(at) = self.fruitless.iter().position(|&known| known == tag) {
                    self.fruitless.swap_remove(at);
                } else if completion.result() & USAGE_COPIED != 0 {
                    zero_copy.handle_copied();
                }
            }
            let running = awaited - self.ring.submission().len();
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

/// `None` for what needs a system call: io_uring would hand a `splice` to a thread of its own.
fn entry(transfer: &mut Transfer, has_zero_copy: bool) -> Option<squeue::Entry> {
    let (fd, flags) = (types::Fd(transfer.fd), transfer.flags());
    // No chunk comes near 4 GiB.
    let single = transfer.single().map(|slice| (slice.iov_base.cast::<u8>(), slice.iov_len as u32));
    Some(match (transfer.verb, single) {
        (Verb::Read, Some((start, len))) => opcode::Recv::new(fd, start, len).flags(flags).build(),
        (Verb::Read, None) => opcode::RecvMsg::new(fd, transfer.header()).flags(flags as u32).build(),
        (Verb::WriteZeroCopy(Method::Flag), _) if has_zero_copy => {
            opcode::SendMsgZc::new(fd, transfer.header()).flags(flags as u32).ioprio(REPORT_USAGE).build()
        }
        (Verb::WriteZeroCopy(_), _) => return None,
        (_, Some((start, len))) => opcode::Send::new(fd, start, len).flags(flags).build(),
        (_, None) => opcode::SendMsg::new(fd, transfer.header()).flags(flags as u32).build(),
    })
}
