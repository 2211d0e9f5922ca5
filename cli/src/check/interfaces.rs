//! The interfaces that Braid and NCCL's bootstrap will take, those they pass over, and likely traps.

use std::fs::read_to_string;
use std::path::Path;

use nccl_net_braid::host::interfaces::{self, Choice, Interface};
use nccl_net_braid::host::nic::{self, Nic};

use super::Finding;
use super::bootstrap::{self, Candidate};
use super::remedy;
use crate::launch::variables::Variables;

pub const IFNAME: &str = "NCCL_SOCKET_IFNAME";
/// Below this MTU, a link of [`FAST_LINK_MBIT`] spends most of its CPU on packets.
const JUMBO_MTU: u32 = 8000;
const FAST_LINK_MBIT: u32 = 25_000;
/// A Kubernetes node has a veth for each pod.
const PASSED_OVER_NAMED: usize = 12;

pub fn examine(variables: &Variables) -> Vec<Finding> {
    let choice = Choice::from_lookup(|name| variables.value(name));
    let all = interfaces::all().map_err(|error| format!("cannot list the interfaces: {error}"));
    let (chosen, all) = match all.and_then(|all| Ok((choice.select(&all)?, all))) {
        Ok(found) => found,
        Err(why) => {
            return vec![Finding::fault(why, format!("set {IFNAME} to a running interface, or unset it"))];
        }
    };
    let has_sysfs = sysfs_is_ours();
    let bare = |it: &Interface| Finding::ok(format!("{} {}", it.name, it.address));
    let mut findings: Vec<_> = chosen.iter().map(if has_sysfs { describe } else { bare }).collect();
    findings.push(bootstrap(variables, &all, &chosen, has_sysfs));
    findings.extend(passed_over(&choice, &all, &chosen));
    findings.extend(chosen.iter().filter_map(|it| shared_subnet(it, &all)));
    if has_sysfs {
        findings.extend(chosen.iter().filter_map(|it| bridge(it, &chosen)));
        findings.extend(unequal_mtus(&chosen));
    } else {
        findings.push(Finding::skipped(
            "the check cannot see speeds, MTUs and bridges, since /sys does not show this network namespace",
            "mount sysfs in it, as `ip netns exec` and container runtimes do",
        ));
    }
    if chosen.iter().all(|interface| interface.address.is_loopback()) {
        findings.push(Finding::note("no other host can reach loopback"));
    }
    if let Some(ignored) = variables.get(IFNAME).filter(|_| choice.ifname.is_none()) {
        let text = format!("{ignored} is ignored, as NCCL ignores a list of one character");
        findings.push(Finding::warning(text, "give more of the name"));
    }
    let rdma = nic::rdma_devices();
    if !rdma.is_empty() && variables.value("NCCL_IB_DISABLE").is_none_or(|value| value == "0") {
        findings.push(Finding::warning(
            format!(
                "NCCL prefers Braid to this host's RDMA devices ({}), which are probably faster",
                rdma.join(", ")
            ),
            "set NCCL_BRAID_ENABLE=0 to use them, or NCCL_IB_DISABLE=1 if they are not for NCCL",
        ));
    }
    findings
}

/// sysfs shows the network namespace in which it was mounted. Two namespaces may well have an
/// interface of one name and index, but not of one hardware address too.
fn sysfs_is_ours() -> bool {
    let is_shown = |entry: nix::ifaddrs::InterfaceAddress| {
        let Some(link) = entry.address.as_ref().and_then(|address| address.as_link_addr()) else {
            return true;
        };
        let read = |file| {
            read_to_string(format!("/sys/class/net/{}/{file}", entry.interface_name)).unwrap_or_default()
        };
        let is_ethernet = link.hatype() == libc::ARPHRD_ETHER;
        read("ifindex").trim().parse() == Ok(link.ifindex())
            && (!is_ethernet || read("address").trim() == link.to_string())
    };
    nix::ifaddrs::getifaddrs().into_iter().flatten().all(is_shown)
}

fn describe(interface: &Interface) -> Finding {
    let speed = read_to_string(format!("/sys/class/net/{}/speed", interface.device())).unwrap_or_default();
    let (nic, mtu) = (Nic::of(interface), nic::mtu(interface));
    let assumed = if speed.trim().parse() == Ok(nic.speed_mbit) { "" } else { " (assumed)" };
    let mut text = format!("{} {}, {} Mbit/s{assumed}", interface.name, interface.address, nic.speed_mbit);
    text.extend(mtu.map(|mtu| format!(", MTU {mtu}")));
    text.extend(nic.numa_node.map(|node| format!(", NUMA node {node}")));
    if nic.speed_mbit >= FAST_LINK_MBIT && mtu.is_some_and(|mtu| mtu < JUMBO_MTU) {
        let remedy =
            "small packets cost CPU at this speed: raise the MTU of the network and of every host on it";
        Finding::warning(text, remedy)
    } else {
        Finding::ok(text)
    }
}

/// Names the chosen interfaces that are likely to lead to other hosts.
fn name_the_network(chosen: &[Interface]) -> String {
    let likely =
        chosen.iter().filter(|it| !it.address.is_loopback() && !nic::is_usb(it) && !is_host_bridge(it));
    match likely.map(|it| it.name.as_str()).collect::<Vec<_>>().join(",") {
        names if names.is_empty() => {
            format!(
                "set {IFNAME} to an interface that joins the hosts; a container may need the host's network"
            )
        }
        names => format!("set {IFNAME}={names}"),
    }
}

fn bootstrap(variables: &Variables, all: &[Interface], chosen: &[Interface], has_sysfs: bool) -> Finding {
    let Candidate { interface: taken, is_running } = match bootstrap::choose(variables) {
        Ok(candidate) => candidate,
        Err((reason, remedy)) => {
            return Finding::fault(format!("NCCL's bootstrap will fail: {reason}"), remedy);
        }
    };
    let text = format!("NCCL's bootstrap will take {} {}", taken.name, taken.address);
    let is_chosen = chosen.iter().any(|it| it.index == taken.index);
    let remedy = name_the_network(chosen);
    // Whoever names loopback, or a root on it, means to stay on one host.
    let exclusion = variables
        .as_set(IFNAME)
        .filter(|it| it.raw.starts_with('^') && variables.as_set("NCCL_COMM_ID").is_none());
    let is_stray_loopback = taken.address.is_loopback() && all.iter().any(|it| !it.address.is_loopback());
    if let Some(list) = exclusion.filter(|_| is_stray_loopback) {
        let text =
            format!("{text}, which {} does not exclude, so a job on several hosts will hang", list.as_read());
        Finding::fault(text, format!("add lo to that list, or {remedy}"))
    } else if !is_running {
        Finding::fault(format!("{text}, which is down or has no cable, so the job will hang"), remedy)
    } else if nic::is_usb(&taken) && (taken.is_link_local() || chosen.len() > 1) {
        Finding::fault(
            format!("{text}, which looks like a management controller's link, so the job will hang"),
            remedy,
        )
    } else if has_sysfs && is_host_bridge(&taken) {
        Finding::warning(format!("{text}, a bridge that other hosts may not reach"), remedy)
    } else if taken.is_link_local() && !is_chosen {
        Finding::warning(
            format!("{text}, a link-local address: the job hangs unless every host is on that link"),
            remedy,
        )
    } else {
        Finding::ok(text)
    }
}

fn passed_over(choice: &Choice, all: &[Interface], chosen: &[Interface]) -> Vec<Finding> {
    let allowed = choice.allowed(all);
    let cables = interfaces::passed_over_as_link_local(chosen, &allowed);
    let mut named: Vec<_> = chosen.iter().map(|it| it.index).collect();
    let mut findings = Vec::new();
    for interface in all {
        if named.contains(&interface.index) {
            continue;
        }
        named.push(interface.index);
        let Interface { name, address, index, .. } = interface;
        let why = if allowed.iter().any(|it| it.index == *index) {
            "its address is link-local, and another interface's is not"
        } else if !all.iter().any(|it| it.index == *index && choice.allows_family(it.address)) {
            "NCCL_SOCKET_FAMILY excludes its addresses"
        } else if choice.ifname.is_some() {
            "NCCL_SOCKET_IFNAME excludes it"
        } else if chosen[0].name.starts_with("ib") {
            "NCCL prefers interfaces whose names begin with ib"
        } else if interface.is_last_resort() {
            "NCCL takes it only when there is no other"
        } else {
            "it is not the first in the subnet of NCCL_COMM_ID"
        };
        let text = format!("{name} {address} is passed over: {why}");
        findings.push(match cables.contains(&interface) && nic::rivals(interface, chosen) {
            true => Finding::warning(text, format!("if it joins the hosts, set {IFNAME}={name}")),
            false => Finding::note(text),
        });
    }
    findings.sort_by_key(|finding| finding.remedy.is_none());
    let unnamed = findings.split_off(findings.len().min(PASSED_OVER_NAMED)).len();
    findings
        .extend((unnamed > 0).then(|| Finding::note(format!("{unnamed} more interfaces are passed over"))));
    findings
}

/// A bridge with no NIC, bond or VLAN among its ports joins only this host's containers.
fn is_host_bridge(interface: &Interface) -> bool {
    let Ok(ports) = Path::new("/sys/class/net").join(interface.device()).join("brif").read_dir() else {
        return false;
    };
    !ports.flatten().any(|port| {
        let entries =
            Path::new("/sys/class/net").join(port.file_name()).read_dir().into_iter().flatten().flatten();
        entries
            .map(|it| it.file_name())
            .any(|name| name == "device" || name.to_string_lossy().starts_with("lower_"))
    })
}

fn bridge(interface: &Interface, chosen: &[Interface]) -> Option<Finding> {
    let text = format!(
        "{} is a bridge with no NIC, and other hosts may have its address {} too",
        interface.name, interface.address
    );
    is_host_bridge(interface).then(|| Finding::warning(text, name_the_network(chosen)))
}

/// By default Linux answers ARP for any of its addresses on every NIC.
fn shared_subnet(interface: &Interface, all: &[Interface]) -> Option<Finding> {
    let is_twin = |it: &&Interface| it.index != interface.index && it.shares_subnet_with(interface.address);
    let twin = all.iter().filter(|it| it.address.is_ipv4()).find(is_twin)?;
    let is_set = |name: &str| {
        let read = |scope| read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/{name}"));
        ["all", interface.device()].into_iter().flat_map(read).any(|value| value.trim() != "0")
    };
    let settings = [("arp_ignore", "1"), ("arp_announce", "2"), ("rp_filter", "2")];
    let settings = settings.map(|(name, value)| (format!("net.ipv4.conf.all.{name}"), value));
    (Path::new("/proc/sys").exists() && !is_set("arp_ignore") && !is_set("arp_filter")).then(|| {
        Finding::warning(
            format!(
                "{} shares a subnet with {}, and with default ARP settings one NIC may carry the traffic of both",
                interface.name, twin.name
            ),
            format!("give each NIC its own subnet, or {}", remedy::sysctls(&settings)),
        )
    })
}

fn unequal_mtus(chosen: &[Interface]) -> Option<Finding> {
    let mtus: Vec<_> = chosen
        .iter()
        .filter(|it| !it.address.is_loopback())
        .filter_map(|it| Some((&it.name, nic::mtu(it)?)))
        .collect();
    let list = mtus.iter().map(|(name, mtu)| format!("{name} has {mtu}")).collect::<Vec<_>>().join(", ");
    mtus.iter().any(|(_, mtu)| *mtu != mtus[0].1).then(|| {
        Finding::warning(
            format!("the MTU differs between rails: {list}"),
            format!("give them one MTU that the switches take, or name only the job's network in {IFNAME}"),
        )
    })
}
