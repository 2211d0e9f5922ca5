//! Running out of ports and descriptors means fewer flows first, and then a clear error.

use std::fs::File;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::errors::decode;
use crate::faults::capped;
use crate::harness::*;

/// Above every descriptor that a rank with one comm holds.
const LIMIT: u64 = 256;

/// Starts the plugin, and lets the rank open only `more` further descriptors.
fn leave_descriptors(rank: &Rank, more: usize) {
    rank.run(more, |job, more| {
        job.nccl();
        // The limit is on a descriptor's number, so the gaps below it are filled.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, LIMIT, most).unwrap();
        let ballast: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        ballast.into_iter().enumerate().filter(|(index, _)| *index >= more).for_each(std::mem::forget);
    });
}

#[test]
fn listeners_keep_to_the_port_range_until_it_is_used_up() {
    require_root!();
    let network = Network::plain();
    // A site's firewall, which lets in new connections to those ports alone.
    network
        .hosts()
        .iter()
        .for_each(|host| host.discard(["tcp flags syn / syn,ack tcp dport != 20000-20001"]));
    let range = &[("NCCL_BRAID_PORT_RANGE", "20000-20001")];
    let pairs = [20000, 20001].map(|port| {
        let pair = Pair::on(&network, range).idle(Traffic::Mixed);
        assert_eq!(decode(&pair.receiver.listen()).addresses[0].port(), port);
        pair
    });
    let third = Rank::on(&network.far, range);
    assert_eq!(third.run((), |job, ()| job.nccl().listen(0).err()), Some(NET_SYSTEM_ERROR));
    assert_mentions(&third.only_warning(), &["r0", "NCCL_BRAID_PORT_RANGE=20000-20001"]);
    for pair in pairs {
        network.near.reset(&network.near.flows());
        pair.transfer(30);
        pair.finish();
    }
    // A job that is restarted gets the same ports at once.
    assert_eq!(decode(&third.listen()).addresses[0].port(), 20000);
}

#[test]
fn a_comm_works_with_few_descriptors_on_either_side() {
    require_root!();
    for side in 0..2 {
        let network = capped();
        let pair = Pair::on(&network, &[]);
        leave_descriptors(pair.ranks()[side], 5);
        let pair = pair.idle(Traffic::Large);
        pair.transfer(8);
        pair.finish();
    }
}

#[test]
fn workers_start_with_no_descriptor_left() {
    let pair = Pair::on_loopback(&[("NCCL_BRAID_WORKERS", "2")]).idle(Traffic::Large);
    pair.ranks().into_iter().for_each(|rank| leave_descriptors(rank, 0));
    let before = pair.ranks().map(Rank::threads);
    pair.transfer(8);
    assert_eq!(pair.ranks().map(Rank::threads), before.map(|threads| threads + 2));
    pair.finish();
}

fn connect_when_spare_flows_hold_the_descriptors(side: usize) {
    let network = capped();
    let pair = Pair::on(&network, &[]).idle(Traffic::Mixed);
    // The comm is then at rest, as it is while NCCL connects others.
    wait_until("spare flows", || {
        pair.transfer(30);
        sleep_ms(200);
        network.near.flows().len() >= 4
    });
    leave_descriptors(pair.ranks()[side], 0);
    pair.connect();
    pair.transfer(10);
    pair.finish();
}

#[test]
fn spare_flows_give_way_to_new_comms_at_a_sender() {
    require_root!();
    connect_when_spare_flows_hold_the_descriptors(0);
}

#[test]
fn spare_flows_give_way_to_new_comms_at_a_receiver() {
    require_root!();
    connect_when_spare_flows_hold_the_descriptors(1);
}

#[test]
fn with_no_descriptor_left_listen_connect_and_accept_are_system_errors() {
    let (to_listen, to_connect, to_accept) =
        (Rank::on_loopback(&[]), Pair::on_loopback(&[]), Pair::on_loopback(&[]));
    leave_descriptors(&to_listen, 0);
    assert_eq!(to_listen.run((), |job, ()| job.nccl().listen(0).err()), Some(NET_SYSTEM_ERROR));
    leave_descriptors(&to_connect.sender, 1);
    let connecting = to_connect.sender.start_connect(to_connect.receiver.listen());
    leave_descriptors(&to_accept.receiver, 1);
    let _never_accepted = to_accept.sender.start_connect(to_accept.receiver.listen());
    assert_eq!(to_accept.receiver.run((), |job, ()| job.listeners[0].accept().err()), Some(NET_SYSTEM_ERROR));
    assert_eq!(connecting.wait(), Err(NET_SYSTEM_ERROR));
    for rank in [&to_listen, &to_connect.sender, &to_accept.receiver] {
        assert_mentions(&rank.only_warning(), &["Too many open files", "ulimit -n"]);
    }
}

#[test]
fn few_source_ports_mean_fewer_flows_and_then_a_system_error() {
    require_root!();
    let network = capped();
    network.near.sysctl("ipv4/ip_local_port_range", "40000 40003");
    let pair = Pair::on(&network, &[("NCCL_BRAID_PORT_RANGE", "20000")]).idle(Traffic::Large);
    pair.transfer(8);
    let refusal = (0..5).find_map(|_| pair.sender.start_connect(pair.receiver.listen()).wait().err());
    assert_eq!(refusal, Some(NET_SYSTEM_ERROR));
    assert_mentions(&pair.sender.only_warning(), &["ip_local_port_range"]);
    assert_eq!(pair.sender.run((), |job, ()| job.comms.len()), 4);
    pair.transfer(5);
}
