//! Receives that a GPU reads before they are done. The kernel's copy stores out of order, so it must not fill them.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use serde::{Deserialize, Serialize};

use crate::harness::*;

const LL_SLOT: usize = 64 * KIB;

/// The start and end of the buffer that is being received into, and the start of its message.
static WATCHED: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];
static IS_OUT_OF_ORDER: AtomicBool = AtomicBool::new(false);

fn protect(start: *mut c_void, size: usize, protection: c_int) {
    // SAFETY: the first call has no precondition, and the second changes only pages of the watched buffer.
    unsafe {
        let into_page = start.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        assert_eq!(libc::mprotect(start.byte_sub(into_page), into_page + size, protection), 0);
    }
}

fn watch(place: &Buffer, message: &Buffer) {
    WATCHED[0].store(place.pointer().expose_provenance(), SeqCst);
    WATCHED[2].store(message.pointer().expose_provenance(), SeqCst);
    WATCHED[1].store(place.pointer().addr() + place.size, SeqCst);
    protect(place.pointer(), place.size, libc::PROT_READ);
}

extern "C" fn open_page(_: c_int, fault: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes the description of a fault.
    let address = unsafe { (*fault).si_addr() };
    if !(WATCHED[0].load(SeqCst)..WATCHED[1].load(SeqCst)).contains(&address.addr()) {
        std::process::abort();
    }
    let before = |start: &AtomicUsize| {
        let start = std::ptr::with_exposed_provenance::<u8>(start.load(SeqCst));
        // SAFETY: both buffers are at least this long, and the one thread that writes is in this handler.
        unsafe { std::slice::from_raw_parts(start, address.addr() - WATCHED[0].load(SeqCst)) }
    };
    IS_OUT_OF_ORDER.fetch_or(before(&WATCHED[0]) != before(&WATCHED[2]), SeqCst);
    protect(address, 1, libc::PROT_READ | libc::PROT_WRITE);
}

/// How NCCL shows that a receive is polled.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Sign {
    Hint,
    /// The buffer's place among so many registrations.
    Region(usize, usize),
}

/// Each page of the buffer opens at a store by the process, which must find the pages before it final. The
/// kernel gets `EFAULT` from a closed one.
fn is_filled_without_the_kernel(abi: u32, size: usize, sign: Sign, compression: &str) -> bool {
    let rank = Rank::on_loopback(&[("NCCL_BRAID_COMPRESS", compression), ("NCCL_BRAID_MAX_FLOWS", "1")]);
    let is_filled = rank.run((abi, size, sign), |_, (abi, size, sign)| {
        let action = SigAction::new(SigHandler::SigAction(open_page), SaFlags::SA_SIGINFO, SigSet::empty());
        // SAFETY: the handler takes no lock, and this rank does nothing else.
        unsafe { sigaction(Signal::SIGSEGV, &action) }.unwrap();
        let (send, receive) = Nccl::load(abi).init().connect_to_self();
        let (index, count) = if let Sign::Region(index, count) = sign { (index, count) } else { (0, 1) };
        let regions: Vec<_> = (0..count).map(|_| receive.register(&Buffer::new(0))).collect();
        // A large message is read in place only after another.
        (0..2).all(|number| {
            let (message, mut place) = (Buffer::holding(number, size), Buffer::new(size));
            watch(&place, &message);
            let received = match sign {
                Sign::Hint => receive.post_polled(&place),
                Sign::Region(..) => {
                    receive.try_post(place.pointer(), size, regions[index], 0).unwrap().unwrap()
                }
            };
            let sent = send.post(&message);
            let is_filled = received.wait().is_ok();
            WATCHED[1].store(0, SeqCst);
            _ = sent.wait();
            if is_filled {
                place.assert_holds(number, size);
                assert!(!IS_OUT_OF_ORDER.load(SeqCst), "a store came before one to a lower address");
            }
            is_filled
        })
    });
    assert!(is_filled || rank.log().contains("cannot access"), "{}", rank.log());
    is_filled
}

#[test]
fn a_receive_that_nccl_says_is_polled_is_filled_in_ascending_order_and_not_by_the_kernel() {
    for (abi, compression) in (9..=12).zip(["off", "on"].repeat(2)) {
        assert!(
            [LL_SLOT, MIB].into_iter().all(|size| is_filled_without_the_kernel(
                abi,
                size,
                Sign::Hint,
                compression
            )),
            "{abi}"
        );
    }
}

#[test]
fn the_order_of_registration_tells_a_polled_receive_with_no_hint() {
    for abi in [6, 8, 12] {
        let protocols = [(LL_SLOT, 0, 3), (200 * KIB, 1, 3), (MIB, 2, 3), (LL_SLOT, 0, 2), (MIB, 1, 2)];
        let filled = protocols.map(|(size, index, count)| {
            is_filled_without_the_kernel(abi, size, Sign::Region(index, count), "off")
        });
        assert_eq!(filled, [true, true, false, true, false], "{abi}");
    }
}

#[test]
fn the_kernel_fills_any_other_large_receive() {
    assert!(!is_filled_without_the_kernel(12, MIB, Sign::Region(0, 1), "off"));
    assert!(!is_filled_without_the_kernel(8, MIB, Sign::Hint, "off"), "ABI 8 has no hint");
}
