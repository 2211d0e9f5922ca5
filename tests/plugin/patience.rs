//! `NCCL_BRAID_TIMEOUT` counts a peer that cannot be reached, never one that is late or paused.

use std::time::Duration;

use nix::sys::signal::Signal;

use crate::harness::*;

const SHORT: Settings = &[("NCCL_BRAID_TIMEOUT", "2")];
const TIMEOUT: Duration = Duration::from_secs(2);
/// A silence is dated from the last answer, which may be a keep-alive's interval before the cut.
const EARLIEST: Duration = Duration::from_secs(1);

fn sleep_past_the_timeout() {
    std::thread::sleep(TIMEOUT * 5 / 2);
}

#[test]
fn late_and_stopped_peers_are_not_errors() {
    let cases =
        || [Traffic::Large, Traffic::Small].into_iter().flat_map(|traffic| [(traffic, 0), (traffic, 1)]);
    let late: Vec<_> =
        cases().map(|(traffic, side)| (Pair::on_loopback(SHORT).idle(traffic), side)).collect();
    let stop = |(traffic, side): (Traffic, usize)| {
        let pair = Pair::on_loopback(SHORT).streaming(traffic);
        pair.ranks()[side].signal(Signal::SIGSTOP);
        pair
    };
    let stopped: Vec<_> = cases().map(stop).collect();
    let both_stopped = stop((Traffic::Mixed, 0));
    both_stopped.receiver.signal(Signal::SIGSTOP);
    late.iter().for_each(|(pair, side)| _ = pair.ranks()[*side].allow(u64::MAX));
    let (unaccepted, stopped_listener) = (Pair::on_loopback(SHORT), Pair::on_loopback(SHORT));
    unaccepted.sender.start_connect(unaccepted.receiver.listen()).wait().unwrap();
    let handle = stopped_listener.receiver.listen();
    stopped_listener.receiver.signal(Signal::SIGSTOP);
    let connecting = stopped_listener.sender.start_connect(handle);

    sleep_past_the_timeout();

    stopped_listener.receiver.signal(Signal::SIGCONT);
    connecting.wait().unwrap();
    for pair in [unaccepted, stopped_listener] {
        pair.receiver.accept();
        pair.streaming(Traffic::Mixed).transfer(0);
    }
    for pair in late.into_iter().map(|it| it.0) {
        pair.resume();
        pair.advance();
        pair.finish();
    }
    for (pair, (_, side)) in stopped.iter().zip(cases()) {
        let waiting = pair.ranks()[1 - side];
        wait_until("a warning", || !waiting.lines_with("WARN ").is_empty());
        assert_mentions(&waiting.only_warning(), &["Braid has not answered for", "stopped"]);
    }
    for pair in stopped.into_iter().chain([both_stopped]) {
        pair.ranks().iter().for_each(|rank| rank.signal(Signal::SIGCONT));
        pair.advance();
        pair.transfer(0);
    }
}

#[test]
fn an_unreachable_peer_is_a_remote_error_on_both_sides_and_in_connect() {
    require_root!();
    let network = Network::plain();
    network.near.shape("r0", 200, |_| 200);
    let streams =
        [Traffic::Large, Traffic::Small].map(|traffic| Pair::on(&network, SHORT).streaming(traffic));
    let (waiting, connecting) = (Pair::on(&network, SHORT).idle(Traffic::Large), Pair::on(&network, SHORT));
    let handle = connecting.receiver.listen();
    let cut_at = now();
    network.cut();
    waiting.resume();
    assert_eq!(connecting.sender.start_connect(handle).wait(), Err(NET_REMOTE_ERROR));
    assert!(now() >= cut_at + EARLIEST);
    assert_mentions(
        &connecting.sender.only_warning(),
        &["far (192.0.2.2:", "on r0", "unreachable for", "being made"],
    );
    for pair in streams.iter().chain([&waiting]) {
        for (rank, peer) in
            pair.ranks().into_iter().zip(["sending to far (192.0.2.2:", "receiving from near (192.0.2.1:"])
        {
            let (code, at) = rank.failure();
            assert_eq!(code, NET_REMOTE_ERROR);
            assert!(at >= cut_at + EARLIEST);
            rank.destroy();
            assert_mentions(
                &rank.only_warning(),
                &[peer, "on r0", "unreachable for", "NCCL_BRAID_TIMEOUT", "bytes pending for"],
            );
        }
    }
}

#[test]
fn a_stopped_peer_whose_host_then_vanishes_is_a_remote_error() {
    require_root!();
    let network = Network::plain();
    let stop = |side: usize| {
        let pair = Pair::on(&network, SHORT).streaming(Traffic::Large);
        pair.ranks()[side].signal(Signal::SIGSTOP);
        pair
    };
    let pairs = [stop(0), stop(1)];
    sleep_ms(500);
    network.cut();
    assert_eq!([pairs[0].receiver.failure().0, pairs[1].sender.failure().0], [NET_REMOTE_ERROR; 2]);
}

#[test]
fn a_long_outage_is_no_error_with_no_work_pending_or_no_timeout() {
    require_root!();
    let network = Network::plain();
    let idle = Pair::on(&network, SHORT).idle(Traffic::Small);
    idle.transfer(10);
    // The last acknowledgement is work too.
    wait_until("the acknowledgement", || {
        idle.sender.counters().peers.iter().any(|peer| peer.counters.messages == 10)
    });
    let endless = Pair::on(&network, &[("NCCL_BRAID_TIMEOUT", "0")]).streaming(Traffic::Mixed);
    network.cut();
    sleep_past_the_timeout();
    network.heal();
    endless.advance();
    endless.finish();
    idle.transfer(10);
    idle.finish();
}

#[test]
fn a_stopped_listener_is_not_sought_on_another_network() {
    require_root!();
    let network = Network::with_links(&[&["192.0.2.#/24"], &["198.51.100.#/24"]]);
    network.far.count("elsewhere", "iifname r1 meta l4proto tcp");
    let pair = Pair::on(&network, &[("NCCL_BRAID_TIMEOUT", "4")]);
    let handle = pair.receiver.listen();
    pair.receiver.signal(Signal::SIGSTOP);
    let connecting = pair.sender.start_connect(handle);
    wait_until("three pings", || network.near.flows().len() > 3);
    pair.receiver.signal(Signal::SIGCONT);
    assert_eq!((connecting.wait(), network.far.counted("elsewhere")), (Ok(()), 0));
}
