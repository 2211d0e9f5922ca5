//! Receives that a GPU reads before they are done, as under NCCL's LL128 protocol.

use std::sync::atomic::{AtomicU64, Ordering::Acquire, Ordering::Relaxed};
use std::time::Instant;

use crate::harness::*;

const LL128_SLOT: usize = 614_400;
const LINE_WORDS: usize = 16;
/// Two million lines. A Xeon's kernel copy shows the flag first in one of 10,000.
const MESSAGES: u64 = 400;

fn words(buffer: &Buffer) -> &[AtomicU64] {
    // SAFETY: the buffer ends on a page and holds whole words, which this test touches only as atomics.
    unsafe { std::slice::from_raw_parts(buffer.pointer().cast(), buffer.size / size_of::<u64>()) }
}

/// Takes each line as soon as its last word shows, and counts those that are not yet whole.
fn torn_lines(words: &[AtomicU64], step: u64) -> usize {
    let start = Instant::now();
    let is_torn = |line: &&[AtomicU64]| {
        while line[LINE_WORDS - 1].load(Acquire) != step {
            assert!(start.elapsed() < DEADLINE, "waited in vain for a flag");
        }
        line.iter().any(|word| word.load(Relaxed) != step)
    };
    words.chunks(LINE_WORDS).filter(is_torn).count()
}

#[test]
fn no_flag_shows_before_its_line() {
    // ABI 8 gives no hint, so there only the size tells.
    for case in [(8, LL128_SLOT), (12, LL128_SLOT + 4 * KIB)] {
        Rank::on_loopback(&[]).run(case, |job, (abi, size)| {
            job.plugin = Some(Nccl::load(abi).init());
            let (send, receive) = job.nccl().connect_to_self();
            let (message, place) = (Buffer::new(size), Buffer::new(size));
            for step in 1..=MESSAGES {
                words(&message).iter().for_each(|word| word.store(step, Relaxed));
                let polled = words(&place);
                std::thread::scope(|scope| {
                    let gpu = scope.spawn(|| torn_lines(polled, step));
                    let received = if abi < 9 { receive.post(&place) } else { receive.post_polled(&place) };
                    assert_eq!([send.post(&message), received].map(Request::wait), [Ok(size); 2]);
                    assert_eq!(gpu.join().unwrap(), 0, "lines were torn in ABI {abi}");
                });
            }
        });
    }
}
