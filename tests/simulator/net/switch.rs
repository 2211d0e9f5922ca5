//! The queues that connections share, as in the referee's switch: hashed paths, then the receiver's port.

use std::time::Duration;

use nccl_net_braid::protocol::Time;

use super::network::Network;
use super::packet::LARGEST;
use super::queue::Queue;

/// A rate of 0 drops everything.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// One of the equal-cost paths, towards every host.
    Path {
        path: usize,
        rate: f64,
    },
    /// The rate at which a host receives on each rail.
    Port {
        host: usize,
        rate: f64,
    },
    RoundTrip(Duration),
}

/// Its tables are indexed by interface: a host's rails lie side by side.
pub struct Switch {
    pub ports: Vec<Queue>,
    paths: Vec<Vec<Queue>>,
    rails: usize,
    pub delay: Duration,
    /// For each path, since when it has dropped everything.
    dead_since: Vec<Option<Time>>,
}

impl Switch {
    pub fn new(network: &Network, hosts: usize) -> Self {
        let queues = |rates: &[f64]| rates.iter().map(|&rate| Queue::new(rate, LARGEST)).collect::<Vec<_>>();
        let rails = network.rails.len();
        Self {
            ports: queues(&network.rails).repeat(hosts),
            paths: vec![queues(&network.paths); hosts * rails],
            rails,
            delay: network.round_trip / 2,
            dead_since: vec![None; network.paths.len()],
        }
    }

    pub fn path(&mut self, to: usize, hash: usize) -> Option<&mut Queue> {
        let path = hash.checked_rem(self.dead_since.len())?;
        Some(&mut self.paths[to][path])
    }

    pub fn dead_since(&self, hash: usize) -> Option<Time> {
        self.dead_since[hash.checked_rem(self.dead_since.len())?]
    }

    pub fn change(&mut self, change: Change, now: Time) {
        match change {
            Change::Path { path, rate } => {
                self.paths.iter_mut().for_each(|paths| paths[path].rate = rate);
                self.dead_since[path] = (rate == 0.0).then(|| self.dead_since[path].unwrap_or(now));
            }
            Change::Port { host, rate } => {
                self.ports[host * self.rails..][..self.rails].iter_mut().for_each(|port| port.rate = rate)
            }
            Change::RoundTrip(round_trip) => self.delay = round_trip / 2,
        }
    }
}
