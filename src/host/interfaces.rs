//! Chooses interfaces by the variables and in the order that NCCL does.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use nix::net::if_::{InterfaceFlags, if_nametoindex};
use nix::sys::socket::SockaddrStorage;

/// NCCL looks at no more interfaces than this.
const MAX_INTERFACES: usize = 16;
/// Taken only when there is nothing else, and then in this order.
const LAST_RESORTS: [&str; 3] = ["docker", "lo", "virbr"];

/// One address of a running interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub address: IpAddr,
    pub netmask: IpAddr,
}

/// From how far an address can be reached.
#[derive(PartialEq, PartialOrd)]
enum Scope {
    Host,
    Link,
    Private,
    Global,
}

impl Interface {
    /// The name without an address label, as in `eth0:1`.
    pub fn device(&self) -> &str {
        self.name.split(':').next().unwrap_or_default()
    }

    pub fn shares_subnet_with(&self, other: IpAddr) -> bool {
        match (self.address, self.netmask, other) {
            (IpAddr::V4(own), IpAddr::V4(mask), IpAddr::V4(other)) => own & mask == other & mask,
            (IpAddr::V6(own), IpAddr::V6(mask), IpAddr::V6(other)) => own & mask == other & mask,
            _ => false,
        }
    }

    /// An address as seen from this interface: a link-local one needs the local scope.
    pub fn scoped(&self, mut address: SocketAddr) -> SocketAddr {
        if let SocketAddr::V6(address) = &mut address
            && address.ip().is_unicast_link_local()
        {
            address.set_scope_id(self.index);
        }
        address
    }

    pub fn is_last_resort(&self) -> bool {
        matches(&LAST_RESORTS.join(","), &self.name)
    }

    /// Whether another host could dial it without knowing which link it is on.
    pub(crate) fn can_be_offered(&self) -> bool {
        !self.address.is_loopback() && (self.address.is_ipv4() || !self.is_link_local())
    }

    /// Whether a job on the `chosen` address may move here. Rules that guard that address may not cover one
    /// of wider scope, nor a global one of the other family.
    pub(crate) fn may_stand_in_for(&self, chosen: &Self) -> bool {
        let is_same_family = self.address.is_ipv4() == chosen.address.is_ipv4();
        self.scope() <= chosen.scope() && (is_same_family || self.scope() < Scope::Global)
    }

    fn scope(&self) -> Scope {
        // 100.64.0.0/10, which clouds give to pods.
        let is_shared = |octets: [u8; 4]| octets[0] == 100 && octets[1] >> 6 == 1;
        match self.address {
            address if address.is_loopback() => Scope::Host,
            _ if self.is_link_local() => Scope::Link,
            IpAddr::V4(address)
                if address.is_private() || address.is_documentation() || is_shared(address.octets()) =>
            {
                Scope::Private
            }
            IpAddr::V6(address) if address.is_unique_local() => Scope::Private,
            _ => Scope::Global,
        }
    }

    pub fn is_link_local(&self) -> bool {
        match self.address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }
}

/// Every address of every running interface, in the kernel's order.
pub fn all() -> std::io::Result<Vec<Interface>> {
    let ip = |address: SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|address| IpAddr::V4(address.ip()));
        v4.or_else(|| address.as_sockaddr_in6().map(|address| IpAddr::V6(address.ip())))
    };
    let running =
        nix::ifaddrs::getifaddrs()?.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_RUNNING));
    let interfaces = running.filter_map(|entry| {
        let (address, netmask) = (ip(entry.address?)?, ip(entry.netmask?)?);
        let index = if_nametoindex(entry.interface_name.as_str()).ok()?;
        Some(Interface { name: entry.interface_name, index, address, netmask })
    });
    Ok(interfaces.collect())
}

/// The values of NCCL's variables that choose interfaces.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    pub ifname: Option<String>,
    pub family: Option<String>,
    pub comm_id: Option<String>,
}

impl Choice {
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> Self {
        Self {
            // NCCL ignores a list of one character.
            ifname: lookup("NCCL_SOCKET_IFNAME").filter(|list| list.len() > 1),
            family: lookup("NCCL_SOCKET_FAMILY"),
            comm_id: lookup("NCCL_COMM_ID"),
        }
    }

    /// The interfaces to use, one address each. The error names the cause and the candidates.
    pub fn select(&self, all: &[Interface]) -> Result<Vec<Interface>, String> {
        let allowed = self.allowed(all);
        let mut chosen = best_addresses(allowed.iter());
        // A pod's veth or a management controller's link is taken only by name, or for want of another.
        let is_named = self.ifname.as_ref().is_some_and(|list| !list.starts_with('^'));
        if !is_named && !chosen.iter().all(|it| it.is_link_local()) {
            chosen.retain(|it| !it.is_link_local() || (self.ifname.is_none() && it.name.starts_with("ib")));
        }
        chosen.truncate(MAX_INTERFACES);
        if chosen.is_empty() { Err(self.explain_none(all)) } else { Ok(chosen) }
    }

    /// Every address that the variables allow, in the kernel's order.
    pub fn allowed(&self, all: &[Interface]) -> Vec<Interface> {
        let named = |list: &str| -> Vec<_> {
            all.iter()
                .filter(|it| self.allows_family(it.address) && matches(list, &it.name))
                .cloned()
                .collect()
        };
        if let Some(list) = &self.ifname {
            return named(list);
        }
        let tiers = [named("ib"), self.near_root(all), named(&format!("^{}", LAST_RESORTS.join(",")))];
        tiers.into_iter().chain(LAST_RESORTS.map(named)).find(|tier| !tier.is_empty()).unwrap_or_default()
    }

    pub fn allows_family(&self, address: IpAddr) -> bool {
        let wants =
            |family: &str| self.family.as_ref().is_some_and(|given| given.eq_ignore_ascii_case(family));
        match address {
            IpAddr::V4(_) => !wants("AF_INET6"),
            IpAddr::V6(address) => !wants("AF_INET") && !address.is_loopback(),
        }
    }

    /// The first interface in the subnet of the job's root.
    fn near_root(&self, all: &[Interface]) -> Vec<Interface> {
        let root = self.comm_id.as_ref().and_then(|id| id.to_socket_addrs().ok()?.next());
        let near = |interface: &&Interface| {
            root.is_some_and(|root| interface.shares_subnet_with(root.ip()) && interface.scoped(root) == root)
        };
        all.iter().find(near).cloned().into_iter().collect()
    }

    fn explain_none(&self, all: &[Interface]) -> String {
        let given = [("NCCL_SOCKET_IFNAME", &self.ifname), ("NCCL_SOCKET_FAMILY", &self.family)];
        let given: Vec<_> =
            given.iter().filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?))).collect();
        let candidates: Vec<_> =
            all.iter().map(|interface| format!("{} ({})", interface.name, interface.address)).collect();
        match (given.is_empty(), candidates.is_empty()) {
            (true, _) | (_, true) => "no network interface is running with a usable address".into(),
            _ => format!(
                "no interface matches {}; the candidates are {}",
                given.join(" and "),
                candidates.join(", ")
            ),
        }
    }
}

/// Whether `name` is in a list of prefixes, which `=` makes exact and `^` inverts.
fn matches(list: &str, name: &str) -> bool {
    let (excluded, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let (exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let mut entries =
        list.split(',').filter_map(|entry| entry.trim().split(':').next()).filter(|entry| !entry.is_empty());
    entries.any(|entry| if exact { name == entry } else { name.starts_with(entry) }) != excluded
}

/// Each interface's first address, except that a global one wins over a link-local one.
fn best_addresses<'a>(candidates: impl Iterator<Item = &'a Interface>) -> Vec<Interface> {
    let mut chosen: Vec<Interface> = Vec::new();
    for candidate in candidates {
        match chosen.iter_mut().find(|known| known.device() == candidate.device()) {
            Some(known) if known.is_link_local() && !candidate.is_link_local() => *known = candidate.clone(),
            Some(_) => {}
            None => chosen.push(candidate.clone()),
        }
    }
    chosen
}

/// The IPv4 link-local addresses that NCCL's sockets would use and Braid does not. Every idle
/// interface has an IPv6 one, which says nothing of a cable.
pub fn passed_over_as_link_local<'a>(chosen: &[Interface], allowed: &'a [Interface]) -> Vec<&'a Interface> {
    let is_unused = |it: &Interface| chosen.iter().all(|other| other.index != it.index);
    allowed.iter().filter(|it| it.address.is_ipv4() && it.is_link_local() && is_unused(it)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host() -> Vec<Interface> {
        let rows = [
            ("lo", "127.0.0.1"),
            ("docker0", "192.0.2.1"),
            ("eth0", "198.51.100.1"),
            ("eth10", "203.0.113.1"),
            ("lo", "::1"),
            ("eth0", "fe80::1"),
            ("eth0", "2001:db8::1"),
            ("cali7", "fe80::2"),
        ];
        let interface = |(name, address): (&str, &str)| {
            let netmask =
                if address.contains(':') { "ffff:ffff::" } else { "255.255.255.0" }.parse().unwrap();
            Interface { name: name.into(), index: 1, address: address.parse().unwrap(), netmask }
        };
        rows.map(interface).into()
    }

    fn select(all: &[Interface], pairs: &[(&str, &str)]) -> String {
        let lookup =
            |name: &str| pairs.iter().find(|pair| name.ends_with(pair.0)).map(|pair| pair.1.to_owned());
        match Choice::from_lookup(lookup).select(all) {
            Ok(chosen) => chosen.iter().map(|it| format!("{}={} ", it.name, it.address)).collect(),
            Err(message) => message,
        }
    }

    #[test]
    fn lists_match_as_in_nccl() {
        let ordinary = "eth0=198.51.100.1 eth10=203.0.113.1 ";
        assert_eq!(select(&host(), &[]), ordinary);
        assert_eq!(select(&host(), &[("IFNAME", "e")]), ordinary);
        assert_eq!(select(&host(), &[("IFNAME", "^lo, docker")]), ordinary);
        assert_eq!(select(&host(), &[("IFNAME", "eth1:5000")]), "eth10=203.0.113.1 ");
        assert_eq!(select(&host(), &[("IFNAME", "=eth1,lo")]), "lo=127.0.0.1 ");
        assert_eq!(select(&host(), &[("IFNAME", "cali")]), "cali7=fe80::2 ");
        assert_eq!(select(&host(), &[("COMM_ID", "203.0.113.9:29500")]), "eth10=203.0.113.1 ");
        assert_eq!(select(&host()[..2], &[]), "docker0=192.0.2.1 ");
    }

    #[test]
    fn a_label_is_matched_as_a_name_of_its_own() {
        let mut all = host();
        all.push(Interface { name: "eth0:1".into(), address: [192, 0, 2, 9].into(), ..all[2].clone() });
        assert_eq!(select(&all, &[("IFNAME", "^=lo,eth0,eth10,docker0")]), "eth0:1=192.0.2.9 ");
        assert_eq!(select(&all, &[("IFNAME", "eth0")]), "eth0=198.51.100.1 ");
    }

    #[test]
    fn a_global_address_wins_over_a_link_local_one() {
        assert_eq!(select(&host(), &[("FAMILY", "AF_INET6")]), "eth0=2001:db8::1 ");
    }

    #[test]
    fn no_address_of_wider_scope_stands_in() {
        let at = |address: &str| Interface { address: address.parse().unwrap(), ..host().remove(0) };
        let others = ["169.254.0.9", "10.0.0.9", "100.64.0.9", "fd00::9", "11.0.0.9", "2001:db8::9"];
        let allowed = |chosen| others.map(|other| u8::from(at(other).may_stand_in_for(&at(chosen))));
        assert_eq!(allowed("127.0.0.1"), [0, 0, 0, 0, 0, 0]);
        assert_eq!(allowed("169.254.0.1"), [1, 0, 0, 0, 0, 0]);
        assert_eq!(allowed("172.16.0.1"), [1, 1, 1, 1, 0, 0]);
        assert_eq!(allowed("11.0.0.1"), [1, 1, 1, 1, 1, 0]);
        assert_eq!(allowed("2001:db8::1"), [1, 1, 1, 1, 0, 1]);
    }

    #[test]
    fn no_match_names_the_candidates() {
        let message = select(&host(), &[("IFNAME", "ens5")]);
        assert!(message.contains("NCCL_SOCKET_IFNAME=ens5") && message.contains("eth0 (198.51.100.1)"));
    }
}
