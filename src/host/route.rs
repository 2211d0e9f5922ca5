//! Lists the routes on which each rail of a comm may reach the peer, best first, by the routing table.

use std::io;
use std::net::{IpAddr, SocketAddr};

use super::interfaces::Interface;
use super::routing_table::{NextHop, Source};

/// An interface that NCCL may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Netdev {
    pub interface: Interface,
    pub numa_node: Option<usize>,
}

/// One way to dial one of the peer's listeners.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    /// The interface that its packets leave by.
    pub local: Netdev,
    pub remote: SocketAddr,
    pub binding: Binding,
    pub reach: Reach,
}

/// How firmly a flow is tied to its interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Binding {
    /// The source address is enough, and leaves the host's routing policy in charge.
    Address,
    /// The peer is on this interface's link, but the routes prefer another NIC.
    Device,
    /// The kernel chooses, as it does for NCCL's own sockets.
    None,
}

/// Where the routing table puts an address, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    ThisHost,
    Link,
    Gateway,
    NoRoute,
    /// This host has no address of that family.
    NoFamily,
}

/// A rail's routes; never empty.
#[derive(Clone, Debug)]
pub(crate) struct Rail {
    /// The interface that NCCL chose.
    pub chosen: Interface,
    pub routes: Vec<Route>,
}

pub(crate) struct Planner<'a, F> {
    /// Every address of this host.
    pub all: &'a [Interface],
    pub next_hop: F,
    pub has_strict_filter: fn(&str) -> bool,
}

impl<F: Fn(IpAddr, Source) -> io::Result<Option<NextHop>>> Planner<'_, F> {
    /// Every interface and every listener of the two devices is the first choice of some rail, unless
    /// it cannot be reached. The peer's `further` listeners follow.
    pub fn rails(&self, netdevs: &[Netdev], remotes: &[SocketAddr], further: &[SocketAddr]) -> Vec<Rail> {
        let rail = |rail: usize| {
            let (local, remote) = (&netdevs[rail % netdevs.len()], remotes[rail % remotes.len()]);
            // The hosts may list their interfaces in different orders. A tie keeps the order.
            let others: Vec<_> = match netdevs.len() >= remotes.len() {
                true => remotes.iter().filter(|&&it| it != remote).map(|&it| (local, it)).collect(),
                false => netdevs.iter().filter(|&it| it != local).map(|it| (it, remote)).collect(),
            };
            let pairs = [(local, remote)].into_iter().chain(others);
            let fit =
                |routes: &[Route]| (routes[0].binding == Binding::None, routes[0].reach, routes[0].binding);
            let best = pairs.map(|it| (it.0, self.routes(it.0, it.1))).min_by_key(|(_, routes)| fit(routes));
            let (local, first) = best.expect("there is the first pair");
            let rest = remotes.iter().chain(further).filter(|it| it.ip() != first[0].remote.ip());
            let mut rest: Vec<_> = rest.map(|&remote| self.routes(local, remote)).collect();
            rest.sort_by_key(|routes| fit(routes));
            Rail { chosen: local.interface.clone(), routes: order(local, first, rest.concat()) }
        };
        (0..netdevs.len().max(remotes.len())).map(rail).collect()
    }

    /// By the chosen interface if that leads there, and then as the kernel likes.
    fn routes(&self, local: &Netdev, remote: SocketAddr) -> Vec<Route> {
        let (own, remote) = (&local.interface, local.interface.scoped(remote));
        let is_scoped = matches!(remote, SocketAddr::V6(it) if it.scope_id() != 0);
        // Where the kernel cannot be asked, both bindings are tried.
        let assumed = Some(NextHop { device: own.index, has_gateway: !is_scoped, is_local: false });
        let ask =
            |from| if is_scoped { assumed } else { (self.next_hop)(remote.ip(), from).unwrap_or(assumed) };
        let reach = |hop: NextHop| match hop {
            NextHop { is_local: true, .. } => Reach::ThisHost,
            NextHop { has_gateway: false, .. } => Reach::Link,
            NextHop { has_gateway: true, .. } => Reach::Gateway,
        };
        let is_own = |hop: &NextHop| hop.is_local || hop.device == own.index;
        let bound = (own.address.is_ipv4() == remote.is_ipv4()).then(|| {
            // Such a flow would get no answer, and its ARP request would turn other flows' answers away too.
            let is_filtered = || remote.is_ipv4() && (self.has_strict_filter)(own.device());
            let by_device = || {
                ask(Source::Device(own.index)).filter(|hop| is_own(hop) && !hop.has_gateway && !is_filtered())
            };
            let by_address =
                ask(Source::Address(own.address)).filter(is_own).map(|hop| (Binding::Address, hop));
            let (binding, hop) = by_address.or_else(|| Some((Binding::Device, by_device()?)))?;
            Some(Route { local: local.clone(), remote, binding, reach: reach(hop) })
        });
        let natural = ask(Source::Any);
        let leaves_by = natural.filter(|hop| !is_own(hop));
        let leaves_by = leaves_by.and_then(|hop| self.all.iter().find(|it| it.index == hop.device));
        let has_family = self.all.iter().any(|it| {
            it.address.is_ipv4() == remote.is_ipv4() && it.address.is_loopback() == remote.ip().is_loopback()
        });
        let unbound = Route {
            local: leaves_by.map_or(local.clone(), |it| Netdev { interface: it.clone(), numa_node: None }),
            remote,
            binding: Binding::None,
            reach: if has_family { natural.map_or(Reach::NoRoute, reach) } else { Reach::NoFamily },
        };
        bound.flatten().into_iter().chain([unbound]).collect()
    }
}

/// The listener that NCCL chose comes first, as for its own sockets, unless it is out of reach or of
/// another family than one that this interface has on its link.
fn order(local: &Netdev, first: Vec<Route>, rest: Vec<Route>) -> Vec<Route> {
    let is_on_link = |route: &Route| route.binding != Binding::None && route.reach == Reach::Link;
    let is_foreign = local.interface.address.is_ipv4() != first[0].remote.is_ipv4();
    let yields = is_foreign && first[0].reach > Reach::Link && rest.first().is_some_and(is_on_link);
    let mut routes = if yields { [rest, first] } else { [first, rest] }.concat();
    // A peer with an address that is not ours is elsewhere, though its container bridge has ours.
    let is_ours: Vec<_> =
        routes.iter().filter(|it| it.reach == Reach::ThisHost).map(|it| it.remote).collect();
    let is_elsewhere = |route: &Route| !is_ours.contains(&route.remote) && route.reach < Reach::NoRoute;
    let is_remote_peer = routes.iter().any(is_elsewhere);
    routes.sort_by_key(|route| {
        (route.reach >= Reach::NoRoute, is_remote_peer && route.reach == Reach::ThisHost)
    });
    routes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Interface `n` has 10.0.n.1 and a link with 10.0.n.0/24. 10.9.0.0/16 lies behind a gateway on 1.
    fn plan(netdevs: &[usize], remotes: &[&str], further: &[&str]) -> Vec<String> {
        let interface = |index: u32| Interface {
            name: format!("r{index}"),
            index,
            address: [10, 0, index as u8, 1].into(),
            netmask: [255; 4].into(),
        };
        let all = [0, 1].map(interface);
        let next_hop = |to: IpAddr, from| {
            let IpAddr::V4(to) = to else { return Ok(None) };
            let hop = match to.octets() {
                [10, 0, net @ 0..2, host] => {
                    NextHop { device: net.into(), has_gateway: false, is_local: host == 1 }
                }
                [10, 9, ..] => NextHop { device: 1, has_gateway: true, is_local: false },
                _ => return Ok(None),
            };
            Ok(Some(hop).filter(|_| !matches!(from, Source::Device(index) if index != hop.device)))
        };
        let netdevs: Vec<_> =
            netdevs.iter().map(|&at| Netdev { interface: all[at].clone(), numa_node: None }).collect();
        let [remotes, further] = [remotes, further]
            .map(|ips| ips.iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 1)).collect::<Vec<_>>());
        let first = |Rail { routes, .. }: Rail| {
            format!("{} {} {:?}", routes[0].local.interface.name, routes[0].remote.ip(), routes[0].binding)
        };
        Planner { all: &all, next_hop, has_strict_filter: |_| false }
            .rails(&netdevs, &remotes, &further)
            .into_iter()
            .map(first)
            .collect()
    }

    #[test]
    fn rails_pair_by_route_whatever_the_order() {
        let expected = ["r0 10.0.0.2 Address", "r1 10.9.0.2 Address"];
        assert_eq!(plan(&[0, 1], &["10.9.0.2", "10.0.0.2"], &[]), expected);
    }

    #[test]
    fn the_chosen_listener_comes_first_by_whichever_interface_leads_there() {
        assert_eq!(plan(&[0], &["10.0.1.2"], &["10.0.0.2"]), ["r1 10.0.1.2 None"]);
        assert_eq!(plan(&[0], &["10.0.0.1"], &["10.0.1.1"]), ["r0 10.0.0.1 Address"]);
    }

    #[test]
    fn a_further_listener_replaces_one_that_is_out_of_reach_or_our_own() {
        for chosen in ["192.0.2.2", "2001:db8::2", "10.0.1.1"] {
            assert_eq!(plan(&[0], &[chosen], &["10.9.0.2", "10.0.0.2"]), ["r0 10.0.0.2 Address"]);
        }
    }
}
