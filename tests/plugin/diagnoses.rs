//! Where data cannot pass as it is, Braid says why, soon, and what to change.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nccl_net_braid::protocol::wire::handle::Handle as Decoded;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::harness::*;

const SHORT: Settings = &[("NCCL_BRAID_TIMEOUT", "3")];

/// The early warning and the error of a `connect` that cannot succeed.
fn fails_to_connect(network: &Network, settings: Settings) -> [String; 2] {
    let pair = Pair::on(network, settings);
    assert_eq!(pair.sender.start_connect(pair.receiver.listen()).wait(), Err(NET_REMOTE_ERROR));
    let [early, last] = pair.sender.lines_with("WARN ").try_into().unwrap();
    assert!(early.contains("is still trying") && last.contains("failed:"), "{early}\n{last}");
    [early, last]
}

fn first_warning(rank: &Rank) -> String {
    wait_for("a warning", || rank.lines_with("WARN ").into_iter().next())
}

#[test]
fn a_port_with_a_smaller_mtu_is_passed_with_one_warning() {
    require_root!();
    for (address, from_the_start) in
        [("192.0.2.#/24", true), ("192.0.2.#/24", false), ("2001:db8::#/64", false)]
    {
        let (network, switch) = Network::through_a_switch(address);
        let shrink = || switch.ip("link set far mtu 1500");
        from_the_start.then(shrink);
        let pair = Pair::on(&network, &[]).streaming(Traffic::Mixed);
        shrink();
        pair.advance();
        assert_mentions(&first_warning(&pair.sender), &["at most 1500 bytes", "MTU of r0 (8896)"]);
        pair.transfer(0);
        pair.sender.only_warning();
        pair.receiver.assert_no_warning();
    }
}

#[test]
fn a_path_that_passes_only_handshakes_is_an_error_that_names_the_mtu() {
    require_root!();
    let network = Network::plain();
    network.far.discard(["meta length > 400"]);
    let pair = Pair::on(&network, SHORT).idle(Traffic::Large);
    pair.resume();
    assert_eq!(pair.ranks().map(|rank| rank.failure().0), [NET_REMOTE_ERROR; 2]);
    assert_mentions(&pair.sender.only_error(), &["handshakes pass but data does not", "MTU of r0"]);
}

#[test]
fn an_icmp_reject_or_a_missing_route_is_named_early_and_in_the_error() {
    require_root!();
    for zero_copy in ["off", "on"] {
        let network = Network::plain();
        network.far.reject("with icmp type host-prohibited");
        for warning in fails_to_connect(&network, &[SHORT[0], ("NCCL_BRAID_ZEROCOPY", zero_copy)]) {
            assert_mentions(&warning, &["No route to host", "192.0.2.2:", "firewall"]);
        }
    }
    for warning in fails_to_connect(&Network::with_links(&[&["10.#.0.1/24"]]), SHORT) {
        assert_mentions(&warning, &["Network is unreachable", "10.2.0.1:", "NCCL_SOCKET_IFNAME"]);
    }
}

/// Hosts send few ICMP messages, and one that arrives during `connect` does not end the dial.
#[test]
fn a_lone_icmp_reject_is_named() {
    require_root!();
    let network = Network::plain();
    network.far.reject_once("with icmp type host-prohibited");
    network.far.discard(["meta l4proto tcp"]);
    for warning in fails_to_connect(&network, SHORT) {
        assert_mentions(&warning, &["No route to host"]);
    }
}

#[test]
fn an_icmp_reject_in_mid_job_is_named_while_sends_use_zero_copy() {
    require_root!();
    let network = Network::plain();
    let pair = Pair::on(&network, &[SHORT[0], ("NCCL_BRAID_ZEROCOPY", "on")]).streaming(Traffic::Large);
    // Otherwise it is luck whether the one message a second goes to a socket that is still open.
    network.far.sysctl("ipv4/icmp_ratelimit", "0");
    network.far.reject("with icmp type host-prohibited");
    assert_eq!(pair.sender.failure().0, NET_REMOTE_ERROR);
    assert_mentions(&pair.sender.only_error(), &["unreachable for", "No route to host"]);
}

#[test]
fn hosts_of_different_families_are_told_so() {
    require_root!();
    let network = Network::with_links(&[]);
    network.near.join("r0", &["2001:db8::1/64"], &network.far, "r0", &["192.0.2.2/24"]);
    for warning in fails_to_connect(&network, SHORT) {
        assert_mentions(&warning, &["peer offers IPv4", "r0 has IPv6", "NCCL_SOCKET_FAMILY"]);
    }
}

#[test]
fn a_peer_with_this_hosts_own_address_is_not_said_to_be_gone() {
    require_root!();
    let network = Network::with_links(&[]);
    network.hosts().iter().for_each(|host| host.add_bridge("br-7", "172.18.0.1/16"));
    for warning in fails_to_connect(&network, &[]) {
        assert_mentions(&warning, &["172.18.0.1 is this host's own", "set NCCL_SOCKET_IFNAME"]);
        assert!(!warning.contains("process is gone"));
    }
}

#[test]
fn a_link_local_cable_that_is_passed_over_is_named() {
    require_root!();
    let network = Network::with_links(&[&["169.254.7.#/16"], &["192.0.2.#/24"]]);
    let rank = Rank::on(&network.near, &[]);
    assert_eq!(rank.run((), |job, ()| job.nccl().devices()), 1);
    assert_mentions(
        &rank.only_warning(),
        &["r0 (169.254.7.1) is passed over", "link-local", "NCCL_SOCKET_IFNAME=r0"],
    );
}

/// Ends each connection, as a service mesh's sidecar does, and swallows the bytes of the first `deaf`.
struct Proxy {
    deaf: Arc<AtomicUsize>,
    accepted: Arc<AtomicUsize>,
}

impl Proxy {
    /// More than a test dials.
    const CONNECTIONS: usize = 64;

    /// Connects a pair on loopback through a new proxy.
    fn between(pair: &Pair) -> Self {
        let mut handle = Decoded::decode(pair.receiver.listen()[..].try_into().unwrap()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let upstream = std::mem::replace(&mut handle.addresses[0], listener.local_addr().unwrap());
        let proxy = Self { deaf: Arc::default(), accepted: Arc::default() };
        let (deaf, accepted) = (proxy.deaf.clone(), proxy.accepted.clone());
        std::thread::spawn(move || {
            for client in listener.incoming().take(Self::CONNECTIONS) {
                Self::relay(client.unwrap(), upstream, accepted.fetch_add(1, Relaxed), &deaf);
            }
        });
        pair.sender.start_connect(handle.encode().into()).wait().unwrap();
        pair.receiver.accept();
        proxy
    }

    fn relay(client: TcpStream, upstream: SocketAddr, number: usize, deaf: &Arc<AtomicUsize>) {
        let Ok(server) = TcpStream::connect(upstream) else { return };
        for ends in [[&client, &server], [&server, &client]] {
            let ([mut from, mut to], deaf) = (ends.map(|it| it.try_clone().unwrap()), deaf.clone());
            std::thread::spawn(move || {
                let mut bytes = vec![0; 64 * KIB];
                while let Ok(count @ 1..) = from.read(&mut bytes)
                    && (number < deaf.load(Relaxed) || to.write_all(&bytes[..count]).is_ok())
                {
                }
            });
        }
    }
}

#[test]
fn a_proxy_that_answers_for_a_silent_peer_draws_a_warning_and_no_error() {
    let pair = Pair::on_loopback(SHORT);
    let proxy = Proxy::between(&pair);
    let pair = pair.idle(Traffic::Large);
    pair.transfer(3);
    proxy.deaf.store(usize::MAX, Relaxed);
    pair.sender.allow(8);
    assert_mentions(&first_warning(&pair.sender), &["Braid has not answered for", "proxy"]);
    assert_eq!(pair.sender.progress().failure, None);
}

const EARLY_PINGS: Settings = &[("NCCL_BRAID_TIMEOUT", "8")];

#[test]
fn flows_that_a_proxy_swallows_are_replaced() {
    let pair = Pair::on_loopback(EARLY_PINGS);
    let proxy = Proxy::between(&pair);
    let pair = pair.streaming(Traffic::Mixed);
    proxy.deaf.store(proxy.accepted.load(Relaxed), Relaxed);
    pair.advance();
    pair.transfer(0);
}

/// The sender sees a late receiver, which is no fault, until it asks on a new flow.
#[test]
fn flows_that_a_proxy_swallows_with_the_credit_are_replaced() {
    let pair = Pair::on_loopback(EARLY_PINGS);
    let proxy = Proxy::between(&pair);
    let pair = pair.idle(Traffic::Large);
    pair.transfer(3);
    proxy.deaf.store(proxy.accepted.load(Relaxed), Relaxed);
    pair.transfer(8);
}

/// `TCP_INFO` succeeds and fills in nothing, as under gVisor.
fn blank_tcp_info(_: &mut Job, (): ()) {
    let argument =
        |at, value: i32| SeccompCondition::new(at, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64);
    let rule = SeccompRule::new(
        [argument(1, libc::IPPROTO_TCP), argument(2, libc::TCP_INFO)].map(Result::unwrap).into(),
    );
    let (rules, arch) =
        ([(libc::SYS_getsockopt, vec![rule.unwrap()])].into(), std::env::consts::ARCH.try_into());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(0), arch.unwrap());
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

#[test]
fn a_peer_that_is_cut_off_draws_a_warning_where_tcp_info_is_blank() {
    require_root!();
    let network = Network::plain();
    let pair = Pair::on(&network, SHORT);
    pair.ranks().iter().for_each(|rank| rank.run((), blank_tcp_info));
    let pair = pair.streaming(Traffic::Large);
    network.cut();
    for rank in pair.ranks() {
        assert_mentions(&first_warning(rank), &["Braid has not answered for", "sandbox"]);
    }
}
