//! The interface on which NCCL's ranks find each other, before any plugin carries a byte.
//!
//! Braid forgives quotes and blanks in the variables that choose it. NCCL does not, so this reads them raw.

use std::net::{IpAddr, SocketAddr, SocketAddrV6, ToSocketAddrs};

use nccl_net_braid::host::interfaces::Interface;
use nix::net::if_::{InterfaceFlags, if_nametoindex};
use nix::sys::socket::SockaddrStorage;

use super::interfaces::IFNAME;
use crate::launch::variables::Variables;

/// NCCL reads no more names of a list.
const MOST_NAMES: usize = 16;

pub struct Candidate {
    pub interface: Interface,
    pub is_running: bool,
}

/// Every address, in the kernel's order. Older releases take one that is not running.
fn candidates() -> Vec<Candidate> {
    let ip = |address: SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|address| IpAddr::V4(address.ip()));
        v4.or_else(|| address.as_sockaddr_in6().map(|address| IpAddr::V6(address.ip())))
    };
    let candidate = |entry: nix::ifaddrs::InterfaceAddress| {
        let (address, netmask) = (ip(entry.address?)?, ip(entry.netmask?)?);
        let index = if_nametoindex(entry.interface_name.as_str()).ok()?;
        let interface = Interface { name: entry.interface_name, index, address, netmask };
        Some(Candidate { interface, is_running: entry.flags.contains(InterfaceFlags::IFF_RUNNING) })
    };
    nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(candidate).collect()
}

/// The error is why NCCL will fail, and the remedy.
pub fn choose(variables: &Variables) -> Result<Candidate, (String, String)> {
    let mut all = candidates();
    if let Some(id) = variables.as_set("NCCL_COMM_ID") {
        let remedy = "give it the HOST:PORT of rank 0, in a subnet that this host is in, or unset it";
        let root = root(&id.raw).ok_or_else(|| (format!("{} is no address", id.as_read()), remedy.into()))?;
        let is_near =
            |it: &Candidate| it.interface.shares_subnet_with(root.ip()) && it.interface.scoped(root) == root;
        let none = || (format!("no interface is in the subnet of {}", id.as_read()), remedy.into());
        return all.into_iter().find(is_near).ok_or_else(none);
    }
    let family = variables.as_set("NCCL_SOCKET_FAMILY").map(|it| &*it.raw);
    let is_new = variables.rules.wants_running_interfaces();
    all.retain(|it| it.is_running || !is_new);
    all.retain(|it| match it.interface.address {
        IpAddr::V4(_) => family != Some("AF_INET6"),
        IpAddr::V6(address) => family != Some("AF_INET") && !address.is_loopback(),
    });
    let named = variables.as_set(IFNAME).filter(|it| it.raw.len() > 1);
    let lists = match named {
        Some(list) => vec![&*list.raw],
        None if is_new => vec!["ib", "^docker,lo,virbr", "docker", "lo", "virbr"],
        None => vec!["ib", "^docker,lo", "docker", "lo"],
    };
    match lists.iter().find_map(|list| all.iter().position(|it| matches(list, &it.interface.name))) {
        Some(index) => Ok(all.swap_remove(index)),
        None => Err((
            format!("no interface matches {}", named.map_or("NCCL_SOCKET_FAMILY".into(), |it| it.as_read())),
            format!("set {IFNAME} to a running interface, with no quotes, blanks or comment"),
        )),
    }
}

fn root(text: &str) -> Option<SocketAddr> {
    let Some(bracketed) = text.strip_prefix('[') else {
        return (text.split([':', ',']).next().filter(|host| !host.is_empty())?, 0)
            .to_socket_addrs()
            .ok()?
            .next();
    };
    let inside = bracketed.split_once(']')?.0;
    let (ip, scope) = inside.split_once('%').unwrap_or((inside, ""));
    Some(SocketAddrV6::new(ip.parse().ok()?, 0, 0, if_nametoindex(scope).unwrap_or(0)).into())
}

/// A list of prefixes, which `=` makes exact and `^` inverts. An empty one matches every name.
fn matches(list: &str, name: &str) -> bool {
    let (is_inverted, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let entries =
        list.split(',').filter_map(|entry| entry.split(':').next()).filter(|entry| !entry.is_empty());
    let entries: Vec<_> = entries.take(MOST_NAMES).collect();
    let is_listed =
        entries.iter().any(|&entry| if is_exact { name == entry } else { name.starts_with(entry) });
    (is_listed || entries.is_empty()) != is_inverted
}
