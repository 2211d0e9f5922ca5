//! Where NCCL's Socket connects, Braid connects. Each layout of hosts is tried with both.

use nccl_net_braid::protocol::wire::handle::Handle as Decoded;

use crate::harness::*;

const SOCKET_GIVES_UP: (&str, &str) = ("NCCL_SOCKET_RETRY_CNT", "1");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Transport {
    Socket,
    Braid,
}

/// Socket comes first, and only where its library is.
fn transports() -> impl Iterator<Item = Transport> {
    braid_testkit::skip::libnccl().map(|_| Transport::Socket).into_iter().chain([Transport::Braid])
}

/// A sender on the first host and a receiver on the second, each with its device.
fn pair(transport: Transport, hosts: [&Host; 2], devices: [i32; 2], settings: Settings) -> Pair {
    let [sender, receiver] = [0, 1].map(|side| {
        let rank = Rank::on(hosts[side], settings);
        if transport == Transport::Socket {
            rank.run((), |job, ()| job.plugin = Some(Nccl::socket().init()));
        }
        rank.run(devices[side], |job, device| job.device = device);
        rank
    });
    Pair { sender, receiver }
}

/// Moves checked messages each way. Braid must also replace its flows there. Returns the last pair.
fn carries(transport: Transport, hosts: [&Host; 2], devices: [i32; 2], settings: Settings) -> Pair {
    let [_, forth] = [[1, 0], [0, 1]].map(|order| {
        let pair = pair(transport, order.map(|at| hosts[at]), order.map(|at| devices[at]), settings);
        let pair = pair.idle(Traffic::Mixed);
        pair.transfer(30);
        if transport == Transport::Braid {
            hosts[0].reset(&hosts[0].flows());
            pair.transfer(30);
        }
        pair
    });
    forth
}

/// Both hosts have r0 and r1 on one switch and one subnet.
fn one_switch() -> (Network, Host) {
    let (network, switch) = (Network::with_links(&[]), Host::new("switch"));
    switch.ip("link add bridge type bridge\nlink set bridge up");
    for (host, number) in network.hosts().into_iter().zip(1..) {
        for nic in 0..2 {
            let port = format!("p{number}{nic}");
            host.join(
                &format!("r{nic}"),
                &[&format!("192.0.2.{}/24", 10 * nic + number)],
                &switch,
                &port,
                &[],
            );
            switch.ip(&format!("link set {port} master bridge"));
        }
    }
    (network, switch)
}

#[test]
fn two_nics_on_one_subnet_and_switch_with_default_arp() {
    require_root!();
    for (rp_filter, arp_says_first) in [("1", false), ("2", false), ("2", true)] {
        for transport in transports() {
            let (network, _switch) = one_switch();
            network.hosts().iter().for_each(|host| host.sysctl("ipv4/conf/all/rp_filter", rp_filter));
            if arp_says_first {
                // Each host's first NIC has won every race to answer for its second.
                for (host, peer, number) in
                    [(&network.near, &network.far, 2), (&network.far, &network.near, 1)]
                {
                    let mac = peer.hardware_address("r0");
                    for nic in ["r0", "r1"] {
                        host.ip(&format!("neigh replace 192.0.2.1{number} lladdr {mac} dev {nic}"));
                    }
                }
            }
            let pair = carries(transport, network.hosts(), [1, 1], &[]);
            if transport == Transport::Braid && rp_filter == "1" {
                assert_mentions(&pair.sender.only_line_with("goes by"), &["INFO", "on r1 goes by r0"]);
            } else if transport == Transport::Braid && arp_says_first {
                assert_mentions(&pair.sender.only_warning(), &["on r1 goes by r0", "did not answer by r1"]);
            }
        }
    }
}

/// Each rail has a route of its own, and drops what comes from the other's addresses.
fn routed_rails() -> Network {
    let network = Network::with_links(&[&["192.0.2.#/32"], &["198.51.100.#/32"]]);
    for (host, peer) in network.hosts().into_iter().zip([2, 1]) {
        host.ip(&format!("route add 192.0.2.{peer} dev r0\nroute add 198.51.100.{peer} dev r1"));
        host.discard(["iifname r0 ip saddr != 192.0.2.0/24", "iifname r1 ip saddr != 198.51.100.0/24"]);
    }
    network
}

#[test]
fn rails_with_host_routes_between_ranks_on_different_devices() {
    require_root!();
    for transport in transports() {
        let pair = carries(transport, routed_rails().hosts(), [0, 1], &[]);
        if transport == Transport::Braid {
            assert_mentions(&pair.sender.only_line_with("goes by"), &["INFO", "on r0 goes by r1"]);
            pair.sender.assert_no_warning();
        }
    }
}

#[test]
fn fused_rails_with_host_routes_are_paired_in_any_order() {
    require_root!();
    let network = routed_rails();
    ["r0", "r1"].iter().for_each(|rail| network.far.count(rail, &format!("iifname {rail}")));
    let pair = Pair::on(&network, &[]);
    for (rank, members) in pair.ranks().into_iter().zip([[0, 1], [1, 0]]) {
        rank.run(members, |job, members| job.device = job.nccl().fuse(&members).unwrap());
    }
    let pair = pair.streaming(Traffic::Large);
    wait_until("both rails to carry data", || {
        ["r0", "r1"].iter().all(|it| network.far.counted(it) > MIB as u64)
    });
    pair.finish();
    assert_eq!((network.far.discarded(), pair.sender.lines_with("goes by").len()), (0, 0));
}

#[test]
fn a_shared_address_with_a_label() {
    require_root!();
    for transport in transports() {
        let network = Network::with_links(&[&["10.#.0.1/24"]]);
        for (host, number) in network.hosts().into_iter().zip(1..) {
            host.ip(&format!("address add 192.0.2.{number}/24 dev r0 label r0:1"));
        }
        carries(transport, network.hosts(), [0, 0], &[("NCCL_SOCKET_IFNAME", "^=lo,r0")]);
    }
}

#[test]
fn a_link_local_cable_on_which_one_end_also_has_ipv6() {
    require_root!();
    for transport in transports() {
        let network = Network::with_links(&[&["169.254.7.#/16"]]);
        network.far.ip("address add fd00::2/64 dev r0 nodad");
        carries(transport, network.hosts(), [0, 0], &[("NCCL_SOCKET_IFNAME", "r0")])
            .sender
            .assert_no_warning();
    }
}

#[test]
fn three_hosts_cabled_in_a_triangle_where_socket_fails() {
    require_root!();
    let hosts = ["a", "b", "c"].map(Host::new);
    for (at, host) in hosts.iter().enumerate() {
        let addresses = [1, 2].map(|end| format!("10.0.{at}.{end}/24"));
        host.join("next", &[&addresses[0]], &hosts[(at + 1) % 3], "previous", &[&addresses[1]]);
    }
    if transports().count() == 2 {
        // b's second device is its cable to c.
        let pair = pair(Transport::Socket, [&hosts[0], &hosts[1]], [0, 1], &[SOCKET_GIVES_UP]);
        assert!(pair.sender.start_connect(pair.receiver.listen()).wait().is_err());
    }
    for at in 0..3 {
        for device in 0..2 {
            carries(Transport::Braid, [&hosts[at], &hosts[(at + 1) % 3]], [device; 2], &[])
                .sender
                .assert_no_warning();
        }
    }
    // A default route now seems to lead to every cable, and leads nowhere.
    hosts[0].ip("route add default via 10.0.0.9");
    let pair = carries(Transport::Braid, [&hosts[0], &hosts[1]], [0, 1], &[]);
    assert_mentions(&pair.sender.only_line_with("goes by"), &["WARN", "to 10.0.0.2:", "since 10.0.1.1:"]);
}

#[test]
fn a_bridge_with_the_same_address_on_every_host_is_passed_if_there_is_another_way() {
    require_root!();
    let network = Network::with_links(&[]);
    network.hosts().iter().for_each(|host| host.add_bridge("cni0", "10.88.0.1/16"));
    network.near.join("r0", &["192.0.2.1/24"], &network.far, "r0", &["192.0.2.2/24"]);
    carries(Transport::Braid, network.hosts(), [0, 0], &[]);
}

#[test]
fn a_firewall_that_resets_everything_for_a_while_is_outlasted() {
    require_root!();
    for transport in transports() {
        for millis in [300, 2000] {
            let network = Network::plain();
            let pair = pair(transport, network.hosts(), [0, 0], &[]);
            let handle = pair.receiver.listen();
            network.far.reject("with tcp reset");
            let connecting = pair.sender.start_connect(handle);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    sleep_ms(millis);
                    network.heal();
                });
                connecting.wait().unwrap();
            });
            pair.receiver.accept();
            let pair = pair.idle(Traffic::Mixed);
            pair.transfer(10);
            if transport == Transport::Braid {
                pair.resume();
                network.hosts().iter().for_each(|host| host.reject("with tcp reset"));
                sleep_ms(millis);
                wait_until("the warning", || pair.sender.log().contains("WARN "));
                network.heal();
                pair.advance();
                let warning = pair.sender.only_warning();
                assert_mentions(&warning, &["still trying", "process is gone", "or a firewall"]);
            }
        }
    }
}

#[test]
fn a_firewall_that_forgets_idle_flows_is_no_error_under_a_short_timeout() {
    require_root!();
    let network = Network::plain();
    let pairs = [0, 1].map(|waiting| {
        let pair = Pair::on(&network, &[("NCCL_BRAID_TIMEOUT", "2")]).idle(Traffic::Large);
        pair.transfer(3);
        pair.ranks()[waiting].allow(8);
        pair
    });
    for _ in 0..2 {
        network.silence(&network.near.flows());
        sleep_ms(4000);
    }
    for pair in pairs {
        pair.resume();
        pair.advance();
        pair.finish();
    }
}

#[test]
fn further_addresses_are_not_rails_and_keep_to_the_interfaces_that_are_allowed() {
    require_root!();
    let network = Network::with_links(&[&["192.0.2.#/24"], &["198.51.100.#/24"], &["203.0.113.#/24"]]);
    let handle = Rank::on(&network.near, &[("NCCL_SOCKET_IFNAME", "r0,r2")]).listen();
    let handle = Decoded::decode(handle[..].try_into().unwrap()).unwrap();
    let hosts = [handle.addresses, handle.further]
        .map(|it| it.iter().map(|it| it.ip().to_string()).collect::<String>());
    assert_eq!(hosts, ["192.0.2.1", "203.0.113.1"]);
}

#[test]
fn no_listener_has_a_wider_scope_than_the_chosen_address_and_each_is_logged() {
    require_root!();
    let network =
        Network::with_links(&[&["10.1.0.#/24", "2001:db8::#/64"], &["11.0.0.#/24"], &["10.2.0.#/24"]]);
    let rank = Rank::on(&network.near, &[]);
    rank.listen();
    let listeners = network.near.run("ss --no-header --listening --tcp --numeric");
    let mut addresses: Vec<_> = listeners.lines().filter_map(|line| line.split_whitespace().nth(3)).collect();
    addresses.sort_unstable();
    assert!(
        addresses.len() == 2 && addresses[0].starts_with("10.1.") && addresses[1].starts_with("10.2."),
        "{listeners}"
    );
    addresses.iter().for_each(|address| assert_mentions(&rank.only_line_with(address), &["listening on"]));
}

/// A flow that is bound to the second NIC would teach the peer an address that the filter then drops.
#[test]
fn a_strict_reverse_path_filter_with_the_second_nic_named_leaves_both_ways_open() {
    require_root!();
    for transport in transports() {
        let (network, _switch) = one_switch();
        network.hosts().iter().for_each(|host| host.sysctl("ipv4/conf/all/rp_filter", "1"));
        let settings = [("NCCL_SOCKET_IFNAME", "r1"), ("NCCL_BRAID_TIMEOUT", "5"), SOCKET_GIVES_UP];
        let pairs = [[&network.near, &network.far], [&network.far, &network.near]]
            .map(|hosts| pair(transport, hosts, [0, 0], &settings));
        let handles = pairs.each_ref().map(|pair| pair.receiver.listen());
        let connects: Vec<_> =
            pairs.iter().zip(handles).map(|(pair, handle)| pair.sender.start_connect(handle)).collect();
        connects.into_iter().for_each(|connect| connect.wait().unwrap());
        for pair in pairs {
            pair.receiver.accept();
            pair.idle(Traffic::Mixed).transfer(30);
        }
    }
}
