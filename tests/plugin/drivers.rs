//! io_uring, workers and zero-copy, and the cost of resending.

use nix::sys::signal::{Signal, raise};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::faults::{Fault, capped, flows_once_there_are};
use crate::harness::*;
use crate::teardown::fork_child;

/// Fails a system call with `EPERM` in every thread, as a container's default filter does.
fn deny(_: &mut Job, call: i64) {
    let (rules, denied) = ([(call, vec![])].into(), SeccompAction::Errno(libc::EPERM as u32));
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, denied, std::env::consts::ARCH.try_into().unwrap());
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

#[test]
fn epoll_takes_over_where_a_seccomp_filter_denies_io_uring() {
    for call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter] {
        let [sender, receiver] = ["auto", "uring"].map(|io| Rank::on_loopback(&[("NCCL_BRAID_IO", io)]));
        let pair = Pair { sender, receiver };
        pair.ranks().iter().for_each(|rank| rank.run(call, deny));
        let pair = pair.idle(Traffic::Mixed);
        pair.transfer(50);
        pair.ranks().iter().for_each(|rank| assert_mentions(&rank.only_line_with("version"), &["io epoll"]));
        pair.sender.assert_no_warning();
        assert_mentions(&pair.receiver.only_warning(), &["NCCL_BRAID_IO", "not available"]);
    }
}

#[test]
fn a_filter_that_arrives_in_mid_transfer_costs_no_byte() {
    let pair = Pair::on_loopback(&[("NCCL_BRAID_IO", "uring")]).streaming(Traffic::Mixed);
    pair.ranks().iter().for_each(|rank| rank.run(libc::SYS_io_uring_enter, deny));
    pair.advance();
    pair.finish();
}

/// The message is more than the sockets hold, so the kernel still has some of its pages at the abort.
#[test]
fn what_an_aborted_sender_writes_to_its_buffer_is_never_received() {
    const SIZE: usize = 16 * MIB;
    for (zero_copy, forks) in [("auto", false), ("on", false), ("on", true)] {
        let pair = Pair::on_loopback(&[("NCCL_BRAID_ZEROCOPY", zero_copy)]);
        pair.connect();
        for _ in 0..2 {
            let sent = pair.sender.start((), |job, ()| job.comms[0].post(&Buffer::holding(1, SIZE)).wait());
            assert_eq!(
                pair.receiver.run((), |job, ()| job.comms[0].post(&Buffer::new(SIZE)).wait()),
                Ok(SIZE)
            );
            assert_eq!(sent.wait(), Ok(SIZE));
        }
        let received = pair.receiver.start((), |job, ()| {
            let mut place = Buffer::new(SIZE);
            let request = job.comms[0].post(&place);
            raise(Signal::SIGSTOP).unwrap();
            request.wait().inspect(|_| place.assert_holds(2, SIZE))
        });
        pair.receiver.wait_until_stopped();
        pair.sender.run(forks, |job, forks| {
            let (comm, mut message) = (job.comms.remove(0), Buffer::holding(2, SIZE));
            // As CUDA does with the memory that it pins.
            // SAFETY: the advice changes only what a child inherits.
            unsafe { libc::madvise(message.pointer().map_addr(|at| at & !4095), SIZE, libc::MADV_DONTFORK) };
            assert_eq!(comm.post(&message).test(), Ok(None));
            if forks {
                fork_child(|| sleep_ms(500));
            }
            comm.close();
            message.write(3, SIZE);
        });
        pair.receiver.signal(Signal::SIGCONT);
        assert!(matches!(received.wait(), Ok(SIZE) | Err(NET_REMOTE_ERROR)));
    }
}

#[test]
fn the_counters_sum_each_peers_round_trip() {
    let pair = Pair::on_loopback(&[]).streaming(Traffic::Large);
    for rank in pair.ranks() {
        let sum = || rank.counters().peers.iter().map(|peer| peer.counters.round_trip_sum_us).sum::<u64>();
        let first = wait_for("a round trip", || Some(sum()).filter(|&sum| sum > 0));
        wait_for("another", || (sum() > first).then_some(()));
    }
    pair.finish();
}

/// Shows that a run of the suite in some mode is really in that mode.
#[test]
fn the_driver_and_workers_that_the_environment_asks_for_are_used() {
    let pair = Pair::on_loopback(&[]).streaming(Traffic::Large);
    let asked = |name| std::env::var(name).ok().filter(|value| value != "auto");
    for rank in pair.ranks() {
        let process = wait_for("the first counts", || {
            Some(rank.counters()).filter(|it| it.peers.iter().any(|peer| peer.counters.bytes > 0))
        })
        .process;
        assert_eq!(process.io == "uring", !rank.descriptors("io_uring").is_empty());
        assert!(asked("NCCL_BRAID_IO").is_none_or(|io| io == process.io));
        assert!(asked("NCCL_BRAID_WORKERS").is_none_or(|count| (count == "0") == (process.workers == 0)));
    }
    pair.finish();
}

/// A sender overwrites each buffer when it is done, while the loser of a resend may still hold it.
#[test]
fn zero_copy_is_right_together_with_resends() {
    require_root!();
    let network = capped();
    let pair = Pair::on(&network, &[("NCCL_BRAID_ZEROCOPY", "on"), ("NCCL_BRAID_ZEROCOPY_MIN", "1K")])
        .streaming(Traffic::Mixed);
    for fault in
        [Fault::Slowness, Fault::SilenceOutward, Fault::SilenceBack, Fault::ResetAtReceiver].repeat(3)
    {
        fault.strike(&network, &flows_once_there_are(&network, 2)[..1]);
        sleep_ms(20);
        // What was held up is now delivered late.
        network.heal();
        pair.advance();
    }
    pair.finish();
    assert!(pair.sender.summary("resent") > 0);
}

/// The percentage resent of `megabytes`, where every seventh flow is capped at `slow_mbit`.
pub fn resent_percent(link_mbit: u32, flow_mbit: u32, slow_mbit: u32, megabytes: u64) -> f64 {
    let network = Network::plain();
    network.near.shape("r0", link_mbit, |flow| if flow % 7 == 3 { slow_mbit } else { flow_mbit });
    let pair = Pair::on(&network, &[]).idle(Traffic::Large);
    pair.transfer(megabytes);
    pair.finish();
    100.0 * pair.sender.summary("resent") as f64 / pair.sender.summary("sent") as f64
}

/// A busy machine makes flows late, and resending is then right, so only the budget is certain here.
/// The simulator checks how little of it is used.
#[test]
fn resends_stay_within_their_budget_where_flows_straggle() {
    require_root!();
    const MEGABYTES: u64 = 200;
    let allowed = 100.0 * (1.0 / 8.0 + 8.0 / MEGABYTES as f64);
    let percent = resent_percent(2000, 250, 25, MEGABYTES);
    assert!(percent < allowed, "{percent}% resent");
}
