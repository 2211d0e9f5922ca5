//! Chooses the route of each dial, after Happy Eyeballs (RFC 8305): the best route gets a head start,
//! then the others take turns with it, and the first that connects is kept.

use std::net::IpAddr;
use std::time::Duration;

use crate::host::interfaces::Interface;
use crate::host::route::{Rail, Reach, Route};
use crate::protocol::Time;

/// The head start over another binding to the same listener, which NCCL's own sockets would use.
const SHORT_HEAD_START: Duration = Duration::from_millis(250);
/// Another listener may be on a slower network, so a lost ARP request or a brief outage must not lead there.
const LONG_HEAD_START: Duration = Duration::from_secs(3);
/// The other routes get most of a short timeout.
const HEAD_START_SHARE: u32 = 4;

pub(crate) struct Candidate {
    pub route: Route,
    /// The kernel's last word on it.
    pub errno: Option<i32>,
    has_connected: bool,
}

/// The routes of one rail, in order of preference.
pub(crate) struct Candidates {
    pub chosen: Interface,
    pub list: Vec<Candidate>,
    /// The route of every dial while the comm has a flow.
    pub best: usize,
    latest: usize,
    cut_off_since: Option<Time>,
    longest_head_start: Duration,
}

impl Candidates {
    pub fn new(Rail { chosen, routes }: Rail, timeout: Option<Duration>) -> Self {
        Self {
            chosen,
            list: routes
                .into_iter()
                .map(|route| Candidate { route, errno: None, has_connected: false })
                .collect(),
            best: 0,
            latest: 0,
            cut_off_since: None,
            longest_head_start: timeout.map_or(Duration::MAX, |timeout| timeout / HEAD_START_SHARE),
        }
    }

    pub fn best(&self) -> &Route {
        &self.list[self.best].route
    }

    /// The route for the next dial of a comm that may be `cut_off`, with no flow that works.
    pub fn choose(&mut self, cut_off: bool, now: Time) -> usize {
        let since = self.cut_off_since.filter(|_| cut_off);
        self.cut_off_since = cut_off.then(|| since.unwrap_or(now));
        let is_due = |&index: &usize| {
            since.zip(self.head_start(index)).is_some_and(|(since, wait)| now >= since + wait)
        };
        let turns = (1..=self.list.len()).map(|step| (self.latest + step) % self.list.len());
        self.latest = turns.into_iter().find(is_due).unwrap_or(self.best);
        self.latest
    }

    /// How long the best route is tried before this one is; `None` if for ever.
    fn head_start(&self, index: usize) -> Option<Duration> {
        let (candidate, best) = (&self.list[index], &self.list[self.best]);
        let wait = match (candidate.route.remote == best.route.remote, best.has_connected) {
            _ if index == self.best || candidate.has_connected => Duration::ZERO,
            (true, false) => SHORT_HEAD_START,
            // One of our own addresses leads to the peer only if it is on this host.
            (false, _) if candidate.route.reach == Reach::ThisHost && best.route.reach != Reach::ThisHost => {
                return None;
            }
            (true, true) | (false, false) => LONG_HEAD_START,
            // A job stays on the network that it started on.
            (false, true) => return None,
        };
        Some(wait.min(self.longest_head_start))
    }

    /// Notes that a route has connected, and returns whether that is news.
    pub fn handle_opened(&mut self, index: usize) -> bool {
        self.cut_off_since = None;
        if !self.list[self.best].has_connected {
            self.best = index;
        }
        !std::mem::replace(&mut self.list[index].has_connected, true)
    }

    /// Notes what the kernel said of a dial on a route, or else of an open flow.
    pub fn handle_error(&mut self, attempt: Option<usize>, errno: i32) {
        self.list[attempt.unwrap_or(self.best)].errno = Some(errno);
    }

    pub fn forget_errors(&mut self) {
        self.list.iter_mut().for_each(|candidate| candidate.errno = None);
    }

    /// A receiver that has yet to dial keeps to the address that the peer came from.
    pub fn handle_accepted(&mut self, from: Option<IpAddr>) {
        self.cut_off_since = None;
        if let Some(index) = self.list.iter().position(|it| Some(it.route.remote.ip()) == from) {
            self.handle_opened(index);
        }
    }

    /// Whether a route leads to another listener than the best one does.
    pub fn is_elsewhere(&self, index: usize) -> bool {
        self.list[index].route.remote != self.best().remote
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::route::{Binding, Netdev};

    /// Two bindings to one listener, and another listener.
    fn candidates() -> Candidates {
        let address = IpAddr::from([192, 0, 2, 1]);
        let chosen = Interface { name: "r0".into(), index: 1, address, netmask: address };
        let route = |(binding, host)| Route {
            local: Netdev { interface: chosen.clone(), numa_node: None },
            remote: ([192, 0, 2, host], 1).into(),
            binding,
            reach: Reach::Link,
        };
        let routes = [(Binding::Device, 2), (Binding::None, 2), (Binding::None, 3)].map(route).into();
        Candidates::new(Rail { chosen, routes }, None)
    }

    fn dials<const N: usize>(candidates: &mut Candidates, millis: [u64; N]) -> [usize; N] {
        millis.map(|at| candidates.choose(true, Time::from_millis(at)))
    }

    #[test]
    fn routes_join_in_as_their_head_starts_end() {
        assert_eq!(dials(&mut candidates(), [0, 249, 250, 2999, 3000, 3001, 3002]), [0, 0, 1, 0, 1, 2, 0]);
    }

    #[test]
    fn a_receiver_stays_with_the_listener_that_the_peer_came_from() {
        let mut candidates = candidates();
        candidates.handle_accepted(Some([192, 0, 2, 3].into()));
        assert_eq!(dials(&mut candidates, [0, 3000, 60_000]), [2, 2, 2]);
    }

    #[test]
    fn the_winner_is_kept_and_an_outage_never_leads_to_another_listener() {
        let mut candidates = candidates();
        assert!(candidates.handle_opened(1) && !candidates.handle_opened(1));
        assert_eq!(candidates.choose(false, Time::ZERO), 1);
        assert_eq!(dials(&mut candidates, [0, 2999, 3000, 3001, 3002]), [1, 1, 0, 1, 0]);
    }
}
