//! Deregistration, close, finalize, unload, exit and fork, at the worst moments.

use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use crate::contract::{exchange, in_every_abi};
use crate::harness::*;

#[test]
fn null_can_be_closed() {
    in_every_abi(|job, ()| {
        let nccl = job.nccl();
        nccl.null_comm(Role::Send).close();
        nccl.null_comm(Role::Receive).close();
        nccl.null_listener().close();
        exchange(nccl.connect_to_self(), 1, 1);
    });
}

/// Freed buffers are `PROT_NONE`, so the rank that aborts would crash on touching one.
#[test]
fn either_side_can_abort_in_mid_transfer_and_the_other_is_told() {
    for traffic in [Traffic::Large, Traffic::Mixed, Traffic::Small] {
        for aborting in 0..2 {
            let pair = Pair::on_loopback(&[]).streaming(traffic);
            let (aborting, other) = (pair.ranks()[aborting], pair.ranks()[1 - aborting]);
            aborting.run((), |job, ()| job.streams.clear());
            sleep_ms(20);
            aborting.run((), |job, ()| job.comms.remove(0).close());
            assert_eq!(other.failure().0, NET_REMOTE_ERROR);
            assert_mentions(&other.only_warning(), &["closed"]);
            aborting.destroy();
            aborting.assert_no_warning();
        }
    }
}

/// The kernel would not crash on a freed buffer, so here the buffers stay and are watched.
#[test]
fn nothing_is_written_to_a_buffer_once_it_is_deregistered_or_its_comm_closed() {
    Rank::on_loopback(&[]).run((), |job, ()| {
        let message = Buffer::holding(0, 4 * MIB);
        let mut places: Vec<_> = (0..4).map(|_| Buffer::new(4 * MIB)).collect();
        for round in 0..24 {
            let (send, receive) = job.nccl().connect_to_self();
            let region = receive.register(&places[0]);
            let post =
                |place: &Buffer| receive.try_post(place.pointer(), place.size, region, 0).unwrap().unwrap();
            let requests: Vec<_> = places.iter().map(|place| (send.post(&message), post(place))).collect();
            (0..round).for_each(|_| _ = requests[3].1.test());
            if round % 2 == 0 {
                receive.deregister(region)
            } else {
                receive.close()
            }
            places.iter_mut().for_each(Buffer::poison);
            assert!(matches!(requests[3].0.wait(), Err(NET_REMOTE_ERROR) | Ok(_)));
            places.iter_mut().for_each(Buffer::assert_untouched);
            send.close();
            if round % 2 == 0 {
                receive.close();
            }
        }
    });
}

#[test]
fn deregistering_an_unused_buffer_leaves_requests_alone() {
    in_every_abi(|job, ()| {
        let (send, receive) = job.nccl().connect_to_self();
        let (message, mut place, unused) = (Buffer::holding(3, MIB), Buffer::new(MIB), Buffer::new(8));
        let requests = [send.post(&message), receive.post(&place)];
        [send, receive].into_iter().for_each(|comm| comm.deregister(comm.register(&unused)));
        assert_eq!(requests.map(Request::wait), [Ok(MIB); 2]);
        place.assert_holds(3, MIB);
    });
}

#[test]
fn teardown_does_not_wait_for_a_stopped_peer() {
    for stopped in 0..2 {
        let pair = Pair::on_loopback(&[]).streaming(Traffic::Large);
        pair.ranks()[stopped].signal(Signal::SIGSTOP);
        pair.ranks()[1 - stopped].destroy();
        pair.ranks()[stopped].signal(Signal::SIGCONT);
        assert_eq!(pair.ranks()[stopped].failure().0, NET_REMOTE_ERROR);
    }
}

#[test]
fn done_sends_arrive_after_the_sender_has_closed_or_exited() {
    for (closes, exits) in [(true, false), (true, true), (false, true)] {
        let mut pair = Pair::on_loopback(&[]).idle(Traffic::Small);
        pair.sender.wait_until_done(pair.sender.allow(20));
        if closes {
            pair.sender.destroy();
        }
        assert!(!exits || pair.sender.exit().success());
        pair.receiver.wait_until_done(pair.receiver.allow(20));
        pair.receiver.assert_no_warning();
        pair.receiver.allow(1);
        assert_eq!(pair.receiver.failure().0, NET_REMOTE_ERROR);
    }
}

/// ABI 10 and older have no `finalize`. With no receive posted, the message waits in its socket.
#[test]
fn a_large_done_send_arrives_though_its_sender_is_killed_after_the_last_close() {
    const SIZE: usize = 80 * KIB;
    for abi in [10, 12] {
        let pair = Pair::on_loopback(&[("NCCL_BRAID_ZEROCOPY", "off")]);
        pair.sender.run(abi, |job, abi| job.plugin = Some(Nccl::load(abi).init()));
        pair.connect();
        pair.sender
            .run((), |job, ()| assert_eq!(job.comms[0].post(&Buffer::holding(1, SIZE)).wait(), Ok(SIZE)));
        pair.sender.destroy();
        pair.sender.signal(Signal::SIGKILL);
        pair.receiver.run((), |job, ()| {
            let mut place = Buffer::new(SIZE);
            assert_eq!(job.comms[0].post(&place).wait(), Ok(SIZE));
            place.assert_holds(1, SIZE);
        });
    }
}

#[test]
fn done_sends_arrive_though_the_sender_exits_before_accept_is_called() {
    let mut pair = Pair::on_loopback(&[]);
    pair.sender.start_connect(pair.receiver.listen()).wait().unwrap();
    pair.sender.run((), |job, ()| assert_eq!(job.comms[0].post(&Buffer::holding(1, 999)).wait(), Ok(999)));
    pair.sender.destroy();
    assert!(pair.sender.exit().success());
    // Past a sweep of the comms that have ended.
    sleep_ms(1200);
    pair.receiver.accept();
    pair.receiver.run((), |job, ()| {
        let mut place = Buffer::new(KIB);
        assert_eq!(job.comms[0].post(&place).wait(), Ok(999));
        place.assert_holds(1, 999);
    });
}

#[test]
fn done_sends_that_were_lost_are_resent_before_the_process_ends() {
    require_root!();
    for closes in [true, false] {
        let network = Network::plain();
        let mut pair = Pair::on(&network, &[]).idle(Traffic::Small);
        network.silence(&network.near.flows());
        pair.sender.wait_until_done(pair.sender.allow(20));
        if closes {
            pair.sender.destroy();
        }
        assert!(pair.sender.exit().success());
        pair.receiver.wait_until_done(pair.receiver.allow(20));
    }
}

#[test]
fn a_process_can_exit_in_mid_transfer() {
    for exiting in 0..2 {
        let Pair { sender, receiver } = Pair::on_loopback(&[]).streaming(Traffic::Mixed);
        let mut ranks = [sender, receiver];
        assert!(ranks[exiting].exit().success());
        assert_eq!(ranks[1 - exiting].failure().0, NET_REMOTE_ERROR);
    }
}

#[test]
fn the_library_can_be_unloaded_and_reloaded_even_by_its_default_name() {
    in_every_abi(|job, ()| {
        let mut nccl = job.nccl();
        for file in [library().to_str().unwrap(), "libnccl-net.so", "libnccl-net.so"] {
            let (send, receive) = nccl.connect_to_self();
            exchange((send, receive), MIB, MIB);
            [send, receive].into_iter().for_each(Comm::close);
            nccl.finalize();
            nccl.unload();
            nccl = Nccl::load_from(file, nccl.abi).init();
            assert_eq!((nccl.name(), nccl.devices()), (c"Braid", 1));
        }
    });
}

#[test]
fn finalize_reaps_half_made_comms_and_leaves_no_thread_or_descriptor() {
    let pair = Pair::on_loopback(&[]);
    let usage = |rank: &Rank| (rank.run((), |_, ()| ()), rank.descriptors("").len(), rank.threads());
    let before = pair.ranks().map(usage);
    // Each side is left with a comm that it never collects, and with a listen that nobody dials.
    let handles = [pair.receiver.listen(), pair.receiver.listen(), pair.sender.listen()];
    pair.receiver.signal(Signal::SIGSTOP);
    pair.sender.run(handles[0].clone(), |job, mut handle| {
        assert!(job.nccl().try_connect(0, &mut handle).unwrap().is_none())
    });
    pair.receiver.signal(Signal::SIGCONT);
    pair.sender.start_connect(handles[1].clone()).wait().unwrap();
    pair.ranks().into_iter().for_each(Rank::destroy);
    wait_until("all to be given back, the listening sockets too", || pair.ranks().map(usage) == before);
}

/// ABI 10 and older have no `finalize`. Each sweep publishes a new uptime, so a comm that comes and goes
/// under one uptime needed none.
#[test]
fn the_last_close_gives_descriptors_back_without_a_sweep() {
    let pair = Pair::on_loopback(&[]);
    for rank in pair.ranks() {
        rank.run((), |job, ()| job.plugin = Some(Nccl::load(10).init()));
        // This opens the process's listening socket, which stays.
        rank.listen();
    }
    let sweeps = || pair.ranks().map(|rank| rank.counters().process.uptime_ms);
    let descriptors = || pair.ranks().map(|rank| rank.descriptors("socket").len());
    let (_, before) = (sweeps(), descriptors());
    wait_until("a comm's whole life between two sweeps", || {
        let last = sweeps();
        pair.connect();
        let sent = pair.sender.start((), |job, ()| job.comms[0].post(&Buffer::holding(1, KIB)).wait());
        let received = pair.receiver.run((), |job, ()| job.comms[0].post(&Buffer::new(KIB)).wait());
        assert_eq!([sent.wait(), received], [Ok(KIB); 2]);
        for rank in pair.ranks() {
            rank.run((), |job, ()| job.comms.remove(0).close());
        }
        wait_until("the descriptors to be given back", || descriptors() == before);
        sweeps() == last
    });
}

#[test]
fn a_half_made_comm_is_reaped_while_another_communicator_lives() {
    let pair = Pair::on_loopback(&[]).idle(Traffic::Small);
    let sockets = || pair.ranks().map(|rank| rank.descriptors("socket").len());
    let before = sockets();
    pair.sender.run(pair.receiver.listen(), |_, mut handle| {
        let aborted = Nccl::load(12).init();
        aborted.try_connect(0, &mut handle).unwrap().into_iter().for_each(Comm::close);
        sleep_ms(100);
        aborted.finalize();
    });
    wait_until("the flows to close", || sockets().into_iter().zip(before).all(|(now, then)| now <= then));
    pair.transfer(10);
    pair.finish();
}

pub fn fork_child(life: impl FnOnce()) -> Pid {
    // SAFETY: the child does as a data loader does, which is what is being tested.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            life();
            std::process::exit(0)
        }
    }
}

#[test]
fn children_forked_in_mid_transfer_disturb_nothing() {
    let pair = Pair::on_loopback(&[]).streaming(Traffic::Mixed);
    for rank in pair.ranks() {
        rank.run((), |job, ()| {
            for round in 0..20 {
                let child = fork_child(|| {
                    if round % 2 == 0 {
                        job.comms[0].close();
                        job.nccl().finalize();
                    }
                });
                assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
            }
        });
        pair.advance();
    }
    pair.finish();
}

#[test]
fn a_forked_child_can_start_the_plugin_for_itself() {
    in_every_abi(|job, ()| {
        let (nccl, comms) = (job.nccl(), job.nccl().connect_to_self());
        exchange(comms, MIB, MIB);
        let child = fork_child(|| exchange(nccl.init().connect_to_self(), MIB, MIB));
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        exchange(comms, MIB, MIB);
    });
}

#[test]
fn a_child_that_outlives_its_rank_does_not_hide_the_death() {
    for killed in 0..2 {
        let pair = Pair::on_loopback(&[]).streaming(Traffic::Mixed);
        // It lives until the test closes the rank's channel.
        pair.ranks()[killed].run((), |_, ()| _ = fork_child(|| _ = std::io::stdin().lines().count()));
        pair.ranks()[killed].signal(Signal::SIGKILL);
        assert_eq!(pair.ranks()[1 - killed].failure().0, NET_REMOTE_ERROR);
    }
}
