//! Receives that a GPU reads before they are done. The kernel's copy stores out of order, so it must not fill them.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::harness::*;

const LL_SLOT: usize = 64 * KIB;
const LL128_SLOT: usize = 614_400;

/// The start and end of the buffer that is being received into.
static WATCHED: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

fn protect(start: *mut c_void, size: usize, protection: c_int) {
    // SAFETY: the first call has no precondition, and the second changes only pages of the watched buffer.
    unsafe {
        let into_page = start.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        assert_eq!(libc::mprotect(start.byte_sub(into_page), into_page + size, protection), 0);
    }
}

fn watch(place: &Buffer) {
    WATCHED[0].store(place.pointer().addr(), SeqCst);
    WATCHED[1].store(place.pointer().addr() + place.size, SeqCst);
    protect(place.pointer(), place.size, libc::PROT_READ);
}

extern "C" fn open_page(_: c_int, fault: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes the description of a fault.
    let address = unsafe { (*fault).si_addr() };
    if !(WATCHED[0].load(SeqCst)..WATCHED[1].load(SeqCst)).contains(&address.addr()) {
        std::process::abort();
    }
    protect(address, 1, libc::PROT_READ | libc::PROT_WRITE);
}

/// Each page of the buffer opens at a store by the process. The kernel gets `EFAULT` from a closed one.
fn is_filled_without_the_kernel(abi: u32, size: usize, is_hinted: bool) -> bool {
    let rank = Rank::on_loopback(&[]);
    let is_filled = rank.run((abi, size, is_hinted), |_, (abi, size, is_hinted)| {
        let action = SigAction::new(SigHandler::SigAction(open_page), SaFlags::SA_SIGINFO, SigSet::empty());
        // SAFETY: the handler takes no lock, and this rank does nothing else.
        unsafe { sigaction(Signal::SIGSEGV, &action) }.unwrap();
        let (send, receive) = Nccl::load(abi).init().connect_to_self();
        // A large message is read in place only after another.
        (0..2).all(|number| {
            let (message, mut place) = (Buffer::holding(number, size), Buffer::new(size));
            watch(&place);
            let received = if is_hinted { receive.post_polled(&place) } else { receive.post(&place) };
            let sent = send.post(&message);
            let is_filled = received.wait().is_ok();
            WATCHED[1].store(0, SeqCst);
            _ = sent.wait();
            if is_filled {
                place.assert_holds(number, size);
            }
            is_filled
        })
    });
    assert!(is_filled || rank.log().contains("cannot access"), "{}", rank.log());
    is_filled
}

#[test]
fn the_kernel_does_not_fill_a_receive_that_nccl_says_is_polled() {
    for abi in 9..=12 {
        assert!(
            [LL_SLOT, MIB].into_iter().all(|size| is_filled_without_the_kernel(abi, size, true)),
            "{abi}"
        );
    }
}

#[test]
fn the_kernel_does_not_fill_a_receive_of_the_size_of_ll128() {
    assert!((6..=12).all(|abi| is_filled_without_the_kernel(abi, LL128_SLOT, false)));
}

#[test]
fn the_kernel_fills_any_other_large_receive() {
    assert!(!is_filled_without_the_kernel(12, MIB, false));
    assert!(!is_filled_without_the_kernel(8, MIB, true), "ABI 8 has no hint");
}
