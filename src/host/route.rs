//! Pairs this device's interfaces with the peer's listeners.

use std::net::SocketAddr;

use super::interfaces::Interface;

/// An interface that NCCL may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Netdev {
    pub interface: Interface,
    pub numa_node: Option<usize>,
}

/// One rail of a comm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub local: Netdev,
    pub remote: SocketAddr,
    pub binding: Binding,
}

/// How firmly a flow is tied to its interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Binding {
    /// The routes might prefer another NIC, on the same subnet or after this one fails.
    Device,
    /// The source address is enough, and leaves the host's routing policy in charge.
    Address,
    /// This interface cannot reach the peer, which is on another one's link or family.
    None,
}

/// Every interface and every listener is in some route. `all` holds the host's addresses.
pub(crate) fn pair(netdevs: &[Netdev], remotes: &[SocketAddr], all: &[Interface]) -> Vec<Route> {
    let on_link = |local: &Netdev, remote: &SocketAddr| local.interface.shares_subnet_with(remote.ip());
    let route = |rail: usize| {
        let (mut local, mut remote) = (&netdevs[rail % netdevs.len()], &remotes[rail % remotes.len()]);
        // The hosts may list their interfaces in different orders.
        if !on_link(local, remote) && netdevs.len() >= remotes.len() {
            remote = remotes.iter().find(|remote| on_link(local, remote)).unwrap_or(remote);
        } else if !on_link(local, remote) {
            local = netdevs.iter().find(|local| on_link(local, remote)).unwrap_or(local);
        }
        let on_this_host = all.iter().any(|own| own.address == remote.ip());
        let on_another_link =
            all.iter().any(|own| own.index != local.interface.index && own.shares_subnet_with(remote.ip()));
        let binding = if on_link(local, remote) {
            let routes_may_stray = on_another_link || netdevs.len() > 1;
            if routes_may_stray && !on_this_host { Binding::Device } else { Binding::Address }
        } else if on_another_link || local.interface.address.is_ipv4() != remote.is_ipv4() {
            Binding::None
        } else {
            Binding::Address
        };
        Route { local: local.clone(), remote: local.interface.scoped(*remote), binding }
    };
    (0..netdevs.len().max(remotes.len())).map(route).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn routes(netdevs: &[usize], remotes: &[&str]) -> Vec<(u32, String, Binding)> {
        let netmask = "255.255.255.0".parse().unwrap();
        let all: Vec<_> = (0..)
            .zip(["192.0.2.1", "198.51.100.1"])
            .map(|(index, address)| Interface {
                name: String::new(),
                index,
                address: address.parse().unwrap(),
                netmask,
            })
            .collect();
        let netdevs: Vec<_> =
            netdevs.iter().map(|&at| Netdev { interface: all[at].clone(), numa_node: None }).collect();
        let remotes: Vec<_> = remotes.iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 1)).collect();
        let summary =
            |route: Route| (route.local.interface.index, route.remote.ip().to_string(), route.binding);
        pair(&netdevs, &remotes, &all).into_iter().map(summary).collect()
    }

    #[test]
    fn rails_pair_by_subnet_whatever_the_order() {
        let expected =
            [(0, "192.0.2.2".into(), Binding::Device), (1, "198.51.100.2".into(), Binding::Device)];
        assert_eq!(routes(&[0, 1], &["198.51.100.2", "192.0.2.2"]), expected);
    }

    #[test]
    fn a_binding_never_makes_a_peer_unreachable() {
        let binding = |remote| routes(&[0], &[remote])[0].2;
        assert_eq!(binding("192.0.2.1"), Binding::Address);
        assert_eq!(binding("192.0.2.2"), Binding::Address);
        assert_eq!(binding("203.0.113.2"), Binding::Address);
        assert_eq!(binding("198.51.100.2"), Binding::None);
        assert_eq!(binding("2001:db8::2"), Binding::None);
    }
}
