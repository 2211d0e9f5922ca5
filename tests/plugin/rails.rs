//! Several NICs, fused or apart, and the traffic class.

use crate::harness::*;

const TWO_SUBNETS: &[&[&str]] = &[&["192.0.2.#/24"], &["198.51.100.#/24"]];
const RAILS: [&str; 2] = ["r0", "r1"];

fn counting(links: &[&[&str]]) -> Network {
    let network = Network::with_links(links);
    for host in network.hosts() {
        // The kernel resets a closed flow's late packet by the routing table, whatever its binding was.
        RAILS.iter().for_each(|rail| host.count(rail, &format!("iifname {rail} tcp flags & rst == 0")));
    }
    network
}

/// Rails of 2 and 1 Gbit/s.
pub fn unequal_rails() -> Network {
    let network = counting(TWO_SUBNETS);
    network.near.shape("r0", 2000, |_| 2000);
    network.near.shape("r1", 1000, |_| 1000);
    network
}

fn wait_until_it_carries(network: &Network, rail: &str) {
    let before = network.far.counted(rail);
    wait_until(&format!("{rail} to carry data"), || network.far.counted(rail) > before + 20 * MIB as u64);
}

#[test]
fn a_fused_device_is_the_sum_of_its_members_in_every_abi_that_fuses() {
    require_root!();
    let network = Network::with_links(TWO_SUBNETS);
    for abi in 9..=12 {
        Rank::on(&network.near, &[]).run(abi, |_, abi| {
            let nccl = Nccl::load(abi).init();
            assert_eq!(
                (nccl.devices(), nccl.fuse(&[0, 1]), nccl.fuse(&[0, 1]), nccl.devices()),
                (2, Ok(2), Ok(2), 3)
            );
            assert_eq!(nccl.fuse(&[0, 2]), Err(NET_INVALID_USAGE));
            let [(_, first), (_, second), (name, fused)] =
                [0, 1, 2].map(|device| Nccl::load(12).properties(device).unwrap());
            assert_ne!(first.guid, second.guid);
            assert_eq!((&*name, fused.speed_mbit), ("r0", first.speed_mbit + second.speed_mbit));
            assert_eq!(fused.members.devices[..fused.members.count as usize], [0, 1]);
        });
    }
}

#[test]
fn a_fused_comm_uses_both_rails_survives_the_loss_of_either_and_takes_it_back() {
    require_root!();
    let network = unequal_rails();
    let pair = Pair::on(&network, &[]).fused().streaming(Traffic::Large);
    RAILS.iter().for_each(|rail| wait_until_it_carries(&network, rail));
    for (host, lost, other) in [(&network.near, "r0", "r1"), (&network.far, "r1", "r0")] {
        host.ip(&format!("link set {lost} down"));
        pair.advance();
        wait_until_it_carries(&network, other);
        host.ip(&format!("link set {lost} up"));
        wait_until_it_carries(&network, lost);
    }
    pair.finish();
}

#[test]
fn a_rail_that_was_slow_for_a_while_is_used_again() {
    require_root!();
    let network = unequal_rails();
    let pair = Pair::on(&network, &[]).fused().streaming(Traffic::Large);
    wait_until_it_carries(&network, "r1");
    network.near.run("tc qdisc replace dev r1 root handle 2: tbf rate 50mbit burst 64k limit 4m");
    sleep_ms(1000);
    network.near.run("tc qdisc del dev r1 root");
    wait_until_it_carries(&network, "r1");
    pair.finish();
}

#[test]
fn a_fused_comm_connects_while_its_first_rail_is_dead() {
    require_root!();
    let network = unequal_rails();
    network.far.discard(["iifname r0"]);
    let pair = Pair::on(&network, &[]).fused().streaming(Traffic::Large);
    network.heal();
    wait_until_it_carries(&network, "r0");
    pair.finish();
}

#[test]
fn a_fused_device_works_with_a_single_one() {
    require_root!();
    let network = Network::with_links(TWO_SUBNETS);
    for fused in 0..2 {
        let pair = Pair::on(&network, &[]);
        pair.ranks()[fused].run((), |job, ()| job.device = job.nccl().fuse(&[0, 1]).unwrap());
        pair.ranks()[1 - fused].run((), |job, ()| job.device = 1);
        pair.streaming(Traffic::Mixed).finish();
    }
}

#[test]
fn traffic_keeps_to_its_nic_when_two_share_a_subnet() {
    require_root!();
    for links in [[&["192.0.2.#/24"][..], &["192.0.2.1#/24"]], [&["2001:db8::#/64"], &["2001:db8::1#/64"]]] {
        for device in 0..2 {
            let network = counting(&links);
            for host in network.hosts() {
                host.sysctl("ipv4/conf/all/rp_filter", "2");
            }
            let pair = Pair::on(&network, &[]);
            pair.ranks().iter().for_each(|rank| rank.run(device, |job, device| job.device = device as i32));
            pair.streaming(Traffic::Mixed).finish();
            for host in network.hosts() {
                let [own, other] = [device, 1usize - device].map(|rail| host.counted(RAILS[rail]));
                assert!(
                    own > 0 && other == 0,
                    "{links:?}: {} got {own} bytes on r{device}, {other} on the other",
                    host.name
                );
            }
        }
    }
}

#[test]
fn a_fused_comm_on_one_subnet_survives_the_loss_of_either_nic() {
    require_root!();
    let network = counting(&[&["192.0.2.#/24"], &["192.0.2.1#/24"]]);
    for host in network.hosts() {
        host.sysctl("ipv4/conf/all/rp_filter", "2");
    }
    RAILS.iter().for_each(|rail| network.near.shape(rail, 500, |_| 500));
    let pair = Pair::on(&network, &[]).fused().streaming(Traffic::Large);
    for lost in RAILS {
        wait_until_it_carries(&network, lost);
        network.hosts().iter().for_each(|host| host.discard([format!("iifname {lost}")]));
        pair.advance();
        network.heal();
    }
    pair.finish();
}

#[test]
fn the_traffic_class_sets_the_dscp_of_every_flow() {
    require_root!();
    const DSCP: i32 = 26;
    for (abi, address, family) in
        [(10, "192.0.2.#/24", "ip"), (11, "192.0.2.#/24", "ip"), (12, "2001:db8::#/64", "ip6")]
    {
        let network = Network::with_links(&[&[address]]);
        network.far.count("marked", &format!("{family} dscp {DSCP}"));
        network.far.count("unmarked", &format!("{family} dscp != {DSCP} tcp flags psh / psh,syn"));
        network.near.count("marked", &format!("{family} dscp {DSCP}"));
        let pair = Pair::on(&network, &[]);
        for rank in pair.ranks() {
            rank.run(abi, |job, abi| job.plugin = Some(Nccl::load(abi).with_traffic_class(4 * DSCP).init()));
        }
        let pair = pair.streaming(Traffic::Large);
        network.near.reset(&network.near.flows());
        pair.advance();
        pair.finish();
        assert!(network.far.counted("marked") > 16 * MIB as u64);
        // In ABI 10 only `connect` is told the class.
        assert!(abi == 10 || (network.near.counted("marked") > 0 && network.far.counted("unmarked") == 0));
    }
}

#[test]
fn a_traffic_class_out_of_range_is_ignored_with_one_warning() {
    for abi in 10..=12 {
        let rank = Rank::on_loopback(&[]);
        rank.run(abi, |_, abi| {
            let nccl = Nccl::load(abi).with_traffic_class(256).init();
            (0..2).for_each(|_| crate::contract::exchange(nccl.connect_to_self(), 1, 1));
        });
        assert_mentions(&rank.only_warning(), &["traffic class 256", "0 to 255"]);
    }
}
