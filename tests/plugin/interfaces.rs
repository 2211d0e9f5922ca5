//! The choice of interfaces and addresses, and what is said of them.

use crate::harness::*;

fn device_names(host: &Host, settings: Settings) -> String {
    Rank::on(host, settings).run((), |job, ()| {
        let nccl = job.nccl();
        (0..nccl.devices()).map(|device| nccl.properties(device).unwrap().0).collect::<Vec<_>>().join(" ")
    })
}

#[test]
fn interfaces_are_chosen_as_nccl_chooses_them() {
    require_root!();
    let network = Network::with_links(&[&["192.0.2.#/24"], &["198.51.100.#/24"], &["2001:db8::#/64"]]);
    let cases: [(Settings, &str); 7] = [
        (&[], "r0 r1 r2"),
        (&[("NCCL_SOCKET_IFNAME", "r1,lo")], "lo r1"),
        (&[("NCCL_SOCKET_IFNAME", "^lo,r0")], "r1 r2"),
        (&[("NCCL_SOCKET_IFNAME", "=r,r2")], "r2"),
        (&[("NCCL_SOCKET_FAMILY", "AF_INET")], "r0 r1"),
        (&[("NCCL_SOCKET_FAMILY", "AF_INET6")], "r2"),
        (&[("NCCL_COMM_ID", "198.51.100.2:29500")], "r1"),
    ];
    for (settings, expected) in cases {
        assert_eq!(device_names(&network.near, settings), expected, "with {settings:?}");
    }
    assert_eq!(device_names(&Host::new("alone"), &[]), "lo");
}

#[test]
fn a_list_that_matches_nothing_gives_no_device_and_names_the_candidates() {
    let rank = Rank::on_loopback(&[("NCCL_SOCKET_IFNAME", "missing0")]);
    assert_eq!(rank.run((), |job, ()| job.nccl().devices()), 0);
    assert_mentions(&rank.only_warning(), &["NCCL_SOCKET_IFNAME=missing0", "lo (127.0.0.1)"]);
    rank.destroy();
}

#[test]
fn each_kind_of_address_carries_a_stream_and_replaces_a_flow() {
    require_root!();
    let cases: [(&[&str], Settings, &str); 4] = [
        (&["192.0.2.#/24", "2001:db8::#/64"], &[], "r0:192.0.2.1"),
        (
            &["192.0.2.#/24", "fe80::#/64", "2001:db8::#/64"],
            &[("NCCL_SOCKET_FAMILY", "AF_INET6")],
            "r0:2001:db8::1",
        ),
        (&["169.254.7.#/24", "2001:db8::#/64"], &[], "r0:2001:db8::1"),
        (&["fe80::#/64"], &[], "r0:fe80::1"),
    ];
    for (addresses, settings, chosen) in cases {
        let network = Network::with_links(&[addresses]);
        let pair = Pair::on(&network, settings).streaming(Traffic::Mixed);
        assert_mentions(&pair.sender.only_line_with("version"), &[chosen]);
        network.near.reset(&network.near.flows());
        pair.advance();
        pair.finish();
    }
}

#[test]
fn link_local_addresses_work_on_a_host_with_several_links() {
    require_root!();
    for links in [[&["fe80::1:#/64"][..], &["fe80::2:#/64"]], [&["fe80::#/64"], &["fe80::#/64"]]] {
        let network = Network::with_links(&links);
        let pair = Pair::on(&network, &[("NCCL_SOCKET_IFNAME", "r1")]).streaming(Traffic::Mixed);
        pair.finish();
    }
}

#[test]
fn a_peer_behind_a_router_is_reached() {
    require_root!();
    let network = Network::with_links(&[&["192.0.2.#/32"]]);
    network.near.ip("route add default via 192.0.2.2 dev r0 onlink");
    network.far.ip("route add default via 192.0.2.1 dev r0 onlink");
    Pair::on(&network, &[]).streaming(Traffic::Mixed).finish();
}

#[test]
fn speed_and_guid_are_those_of_the_hardware() {
    require_root!();
    let network = Network::plain();
    network.near.ip("link set r0 address 02:00:00:12:34:56");
    let reported = Rank::on(&network.near, &[]).run((), |job, ()| {
        let (_, it) = job.nccl().properties(0).unwrap();
        assert_eq!(
            format!("{}\n", it.speed_mbit),
            std::fs::read_to_string("/sys/class/net/r0/speed").unwrap()
        );
        it.guid
    });
    assert_eq!(reported, 0x0200_0012_3456);
}

#[test]
fn settings_replace_the_speed_and_the_latency_where_that_cannot_lead_nccl_to_ll() {
    let protocols = [
        ("", 0.0),
        ("LL,Simple", 0.0),
        ("^LL128", 0.0),
        ("allreduce:Simple", 0.0),
        ("Simple", 40.0),
        ("^LL", 40.0),
    ];
    for (protocol, told) in protocols {
        let given =
            [("NCCL_BRAID_SPEED_MBIT", "25000"), ("NCCL_BRAID_LATENCY_US", "40"), ("NCCL_PROTO", protocol)];
        let rank = Rank::on_loopback(&given);
        let reported = rank.run((), |job, ()| {
            let (_, it) = job.nccl().properties(0).unwrap();
            (it.speed_mbit, it.latency_us)
        });
        assert_eq!(
            (reported, rank.lines_with("is not told").len()),
            ((25_000, told), usize::from(told == 0.0)),
            "{protocol}"
        );
    }
}

#[test]
fn a_device_that_is_fused_alone_gets_a_new_number_and_keeps_its_name() {
    Rank::on_loopback(&[]).run((), |job, ()| {
        let nccl = job.nccl();
        assert_eq!((nccl.fuse(&[0]), nccl.fuse(&[0]), nccl.devices()), (Ok(1), Ok(1), 2));
        assert_eq!(nccl.properties(1).unwrap().0, "lo");
    });
}
