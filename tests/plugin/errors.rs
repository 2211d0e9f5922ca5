//! Mistakes and lost peers: the class of each error, and its one warning.

use std::ptr::null_mut;

use nccl_net_braid::protocol::wire::handle::Handle as Decoded;
use nix::sys::signal::Signal;

use crate::contract::exchange;
use crate::harness::*;

pub fn decode(handle: &Handle) -> Decoded {
    Decoded::decode(handle[..].try_into().unwrap()).unwrap()
}

#[test]
fn a_foreign_or_damaged_handle_is_a_usage_error_that_says_so() {
    let listening = Rank::on_loopback(&[]);
    let good = listening.listen();
    let with = |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
    for (handle, cause) in [
        (vec![0; NET_HANDLE_BYTES], "not Braid's"),
        (with(0, &[2, 0, 0x9c, 0x40]), "not Braid's"),
        (with(24, &[200]), "damaged"),
    ] {
        let rank = Rank::on_loopback(&[]);
        assert_eq!(rank.start_connect(handle).wait(), Err(NET_INVALID_USAGE));
        assert_mentions(&rank.only_warning(), &["handle", cause]);
    }
}

#[test]
fn a_peer_on_another_version_is_named_with_this_host_and_both_versions() {
    let rank = Rank::on_loopback(&[]);
    let mut handle = Decoded { host: "old-7".into(), ..decode(&rank.listen()) }.encode();
    handle[4..6].fill(1);
    assert_eq!(rank.start_connect(handle.into()).wait(), Err(NET_INVALID_USAGE));
    let own = format!("{} speaks version 2", nccl_net_braid::host::name());
    assert_mentions(&rank.only_warning(), &["old-7 speaks version 1", &own]);
}

#[test]
fn ranks_that_give_different_latencies_are_refused_with_both() {
    let [sender, receiver] =
        ["40", "auto"].map(|value| Rank::on_loopback(&[("NCCL_BRAID_LATENCY_US", value)]));
    assert_eq!(sender.start_connect(receiver.listen()).wait(), Err(NET_INVALID_USAGE));
    assert_mentions(&sender.only_warning(), &["NCCL_BRAID_LATENCY_US is 40 on", "and 0 on"]);
}

#[test]
fn a_send_larger_than_its_receive_is_a_usage_error_with_both_sizes() {
    for (sent, room) in [(101, 100), (1, 0), (MIB, 100), (MIB + 1, MIB)] {
        let pair = Pair::on_loopback(&[]);
        pair.connect();
        let post_until_it_fails: fn(&mut Job, usize) = |job, size| {
            let buffer = Buffer::new(size);
            // A small send is done before it arrives, so a later one reports the error.
            let failed =
                wait_for("an error", || Some(job.comms[0].post(&buffer)).filter(|it| it.wait().is_err()));
            assert_eq!([failed.test(), failed.test()], [Err(NET_INVALID_USAGE); 2]);
        };
        let sending = pair.sender.start(sent, post_until_it_fails);
        pair.receiver.run(room, post_until_it_fails);
        sending.wait();
        for rank in pair.ranks() {
            assert_mentions(
                &rank.only_warning(),
                &[&format!("send of {sent} bytes"), &format!("receive of {room} bytes")],
            );
            rank.destroy();
        }
    }
}

#[test]
fn a_mistaken_call_is_refused_and_harms_nothing() {
    let rank = Rank::on_loopback(&[]);
    rank.run((), |job, ()| {
        const GPU_MEMORY: i32 = 2;
        let (nccl, buffer) = (job.nccl(), Buffer::new(8));
        let (listener, handle) = nccl.listen(0).unwrap();
        let (send, receive) = (nccl.connect(0, handle).unwrap(), listener.accept().unwrap());
        assert_eq!(nccl.properties(1).err(), Some(NET_INVALID_ARGUMENT));
        assert_eq!(nccl.listen(-1).err(), Some(NET_INVALID_ARGUMENT));
        assert_eq!(send.try_post(null_mut(), 8, null_mut(), 0).err(), Some(NET_INVALID_ARGUMENT));
        assert_eq!(
            nccl.null_comm(Role::Receive).try_post(buffer.pointer(), 8, null_mut(), 0).err(),
            Some(NET_INVALID_ARGUMENT)
        );
        assert_eq!(send.register_as(&buffer, GPU_MEMORY).err(), Some(NET_INVALID_USAGE));
        assert_eq!(send.try_post(buffer.pointer(), 1 << 31, null_mut(), 0).err(), Some(NET_INVALID_USAGE));
        assert_eq!(receive.try_post_group([&buffer; 2]), Err(NET_INVALID_USAGE));
        for members in [&[][..], &[0, 0], &[0, 1]] {
            assert_eq!(nccl.fuse(members), Err(NET_INVALID_USAGE));
        }
        exchange((send, receive), MIB, MIB);
    });
    assert_eq!(rank.lines_with("WARN").len(), 10);
}

#[test]
fn connecting_to_a_listen_that_is_closed_or_whose_process_is_gone_is_a_remote_error() {
    for (gone, cause) in [(false, "no longer knows"), (true, "process is gone")] {
        // In a namespace, where nobody else can take over the port.
        require_root!();
        let network = Network::plain();
        let mut pair = Pair::on(&network, &[("NCCL_BRAID_TIMEOUT", "2")]);
        let handle = pair.receiver.listen();
        pair.receiver.run((), |job, ()| job.listeners[0].close());
        assert!(!gone || pair.receiver.exit().success());
        assert_eq!(pair.sender.start_connect(handle).wait(), Err(NET_REMOTE_ERROR));
        assert_mentions(&pair.sender.only_error(), &["far (192.0.2.2:", cause]);
    }
}

#[test]
fn a_killed_peer_is_a_warning_at_once_and_then_a_remote_error() {
    require_root!();
    let network = Network::plain();
    let warnings =
        [["receiving from near (192.0.2.1:", "receive(s)"], ["sending to far (192.0.2.2:", "send(s)"]];
    let kill = |(traffic, killed): (Traffic, usize)| {
        // With no timeout, the error cannot be one.
        let pair = Pair::on(&network, &[("NCCL_BRAID_TIMEOUT", "0")]).streaming(traffic);
        pair.ranks()[killed].signal(Signal::SIGKILL);
        (pair, killed)
    };
    for (pair, killed) in
        [(Traffic::Large, 0), (Traffic::Large, 1), (Traffic::Small, 0), (Traffic::Small, 1)].map(kill)
    {
        let (survivor, [peer, pending]) = (pair.ranks()[1 - killed], warnings[killed]);
        assert_eq!(survivor.failure().0, NET_REMOTE_ERROR);
        survivor.destroy();
        let [early, error] = survivor.lines_with("WARN ").try_into().unwrap();
        assert_mentions(&early, &[peer, "still trying", "process is gone"]);
        assert_mentions(
            &error,
            &[peer, pending, "on r0", "process is gone", "firewall", "bytes pending for"],
        );
    }
}

#[test]
fn a_peer_that_exits_while_the_comm_is_idle_is_no_error_until_the_comm_is_used() {
    for exiting in 0..2 {
        let pair = Pair::on_loopback(&[]).idle(Traffic::Large);
        pair.transfer(10);
        let mut ranks = [pair.sender, pair.receiver];
        assert!(ranks[exiting].exit().success());
        sleep_ms(400);
        let survivor = &ranks[1 - exiting];
        survivor.assert_no_warning();
        survivor.allow(1);
        assert_eq!(survivor.failure().0, NET_REMOTE_ERROR);
    }
}
