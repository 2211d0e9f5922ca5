//! Long runs leave descriptors, threads and memory flat. The ignored tests are the long forms.

use std::time::Duration;

use nix::sys::signal::Signal;

use crate::contract::exchange;
use crate::faults::{Fault, capped};
use crate::harness::*;

/// Room for tables that keep their largest size. A leak of 50 bytes a cycle exceeds it in the long form.
const HEAP_SLACK_KIB: usize = 480;

/// An event loop keeps a large buffer for each transfer that it has had under way at once, and when it
/// reaches its most is luck. Blocks of that size are kept off the heap, and count only as resident.
const MAP_LARGE_BLOCKS: (&str, &str) = ("MALLOC_MMAP_THRESHOLD_", "65536");

#[derive(Debug)]
struct Usage {
    descriptors: usize,
    threads: usize,
    heap_kib: usize,
    resident_kib: usize,
}

impl Usage {
    fn of(rank: &Rank) -> Self {
        let heap_kib = rank.run((), |_, ()| {
            // SAFETY: it only reads the allocator's counts.
            let heap = unsafe { libc::mallinfo() };
            heap.uordblks as usize / KIB
        });
        Self {
            descriptors: rank.descriptors("").len(),
            threads: rank.threads(),
            heap_kib,
            resident_kib: rank.resident_kib(),
        }
    }

    /// Comms that have ended are freed within a second.
    fn at_rest(rank: &Rank) -> Self {
        sleep_ms(1200);
        Self::of(rank)
    }

    /// Waits until it is no more than `before`, but for `spare` descriptors.
    fn assert_flat(rank: &Rank, before: &Self, spare: impl Fn() -> usize) {
        let after = Self::at_rest(rank);
        assert!(after.threads <= before.threads, "{before:?} -> {after:?}");
        wait_until("descriptors to be closed", || Self::of(rank).descriptors <= before.descriptors + spare());
        wait_until("memory to be freed", || Self::of(rank).heap_kib <= before.heap_kib + HEAP_SLACK_KIB);
        // The allocator keeps some of what was freed.
        wait_until("memory to be given back", || rank.resident_kib() <= before.resident_kib + 8 * KIB);
    }
}

/// A fixed pool, since one that starts its workers when needed would look like a leak.
fn fixed_workers() -> String {
    std::env::var("NCCL_BRAID_WORKERS").ok().filter(|count| count != "auto").unwrap_or("0".into())
}

fn soak(length: Duration) {
    let network = capped();
    let pair = Pair::on(&network, &[("NCCL_BRAID_WORKERS", &fixed_workers()), MAP_LARGE_BLOCKS])
        .streaming(Traffic::Mixed);
    pair.receiver.wait_until_done(200);
    pair.pace(Duration::from_millis(10));
    let (before, start, mut random, mut faults) =
        (pair.ranks().map(Usage::of), now(), fastrand::Rng::with_seed(1), 0);
    while now() < start + length {
        let mut flows = network.near.flows();
        random.shuffle(&mut flows);
        flows.truncate(random.usize(1..=flows.len().max(1)));
        match random.usize(..10) {
            kind @ 0..5 => Fault::BREAKS[kind].strike(&network, &flows),
            5 => Fault::Slowness.strike(&network, &flows),
            6 => network.hosts()[random.usize(..2)].discard(["numgen random mod 100 < 5"]),
            7 => network.cut(),
            side => pair.ranks()[side % 2].signal(Signal::SIGSTOP),
        }
        sleep_ms(random.u64(..600));
        network.heal();
        pair.ranks().iter().for_each(|rank| rank.signal(Signal::SIGCONT));
        pair.advance();
        faults += 1;
    }
    for (rank, before) in pair.ranks().into_iter().zip(&before) {
        // The number of flows is the plugin's to choose.
        Usage::assert_flat(rank, before, || network.near.flows().len());
    }
    println!("{faults} faults, {} messages", pair.receiver.progress().done);
    pair.finish();
    println!("{}", pair.sender.only_line_with(" ended: "));
}

#[test]
fn a_short_soak_under_mixed_faults() {
    require_root!();
    soak(Duration::from_secs(5));
}

#[test]
#[ignore = "takes ten minutes"]
fn a_long_soak_under_mixed_faults() {
    require_root!();
    soak(Duration::from_secs(600));
}

fn cycle(hundreds: usize) {
    let rank = Rank::on_loopback(&[("NCCL_BRAID_WORKERS", &fixed_workers()), MAP_LARGE_BLOCKS]);
    let hundred_cycles = || {
        rank.run((), |job, ()| {
            let (message, place) = (Buffer::holding(0, 100 * KIB), Buffer::new(100 * KIB));
            for round in 0..100 {
                let (send, receive) = job.nccl().connect_to_self();
                let requests = [send.post(&message), receive.post(&place)];
                // One in four is aborted.
                assert!(round % 4 == 0 || requests.map(Request::wait) == [Ok(message.size); 2]);
                (if round % 3 == 0 { [send, receive] } else { [receive, send] })
                    .into_iter()
                    .for_each(Comm::close);
            }
        });
        // Bounds how many comms wait to be freed.
        sleep_ms(250);
    };
    (0..hundreds.min(10)).for_each(|_| hundred_cycles());
    let before = Usage::at_rest(&rank);
    for hundred in 1..=hundreds {
        hundred_cycles();
        if hundred % 20 == 0 {
            println!("after {hundred}00 cycles: {:?}", Usage::at_rest(&rank));
        }
    }
    Usage::assert_flat(&rank, &before, || 0);
    rank.assert_no_warning();
}

#[test]
fn hundreds_of_connect_and_close_cycles() {
    cycle(2);
}

#[test]
#[ignore = "takes a minute"]
fn ten_thousand_connect_and_close_cycles() {
    cycle(100);
}

#[test]
#[ignore = "takes two minutes"]
fn a_half_made_comm_that_nccl_has_stopped_polling_is_reaped() {
    let pair = Pair::on_loopback(&[]).idle(Traffic::Small);
    let sockets = || pair.ranks().map(|rank| rank.descriptors("socket").len());
    let before = sockets();
    let handle = pair.receiver.listen();
    pair.receiver.signal(Signal::SIGSTOP);
    pair.sender
        .run(handle, |job, mut handle| assert!(job.nccl().try_connect(0, &mut handle).unwrap().is_none()));
    pair.receiver.signal(Signal::SIGCONT);
    sleep_ms(100_000);
    assert!(sockets()[0] > before[0], "it was reaped early");
    sleep_ms(20_000);
    wait_until("the flows to close", || sockets() == before);
    pair.transfer(10);
}

/// valgrind cannot see what io_uring writes, so this is of the epoll driver.
#[test]
#[ignore = "needs valgrind"]
fn valgrind_finds_no_error_and_no_leak() {
    let valgrind = [
        "valgrind",
        "--error-exitcode=9",
        "--leak-check=full",
        "--fair-sched=yes",
        "--errors-for-leak-kinds=definite,indirect",
    ];
    let [sender, receiver] = ["0", "2"].map(|workers| {
        Rank::under(&valgrind, &[("NCCL_BRAID_IO", "epoll"), ("NCCL_BRAID_WORKERS", workers)])
    });
    let pair = Pair { sender, receiver }.idle(Traffic::Mixed);
    pair.transfer(200);
    pair.receiver.run((), |job, ()| {
        let (send, receive) = job.nccl().connect_to_self();
        exchange((send, receive), MIB, MIB);
        job.comms.extend([send, receive]);
    });
    // It ends in an abort.
    pair.resume();
    pair.advance();
    pair.receiver.destroy();
    assert_eq!(pair.sender.failure().0, NET_REMOTE_ERROR);
    pair.sender.destroy();
    for mut rank in [pair.sender, pair.receiver] {
        assert!(rank.exit().success());
        println!("{}", rank.only_line_with("ERROR SUMMARY"));
    }
}
