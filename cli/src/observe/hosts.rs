//! Joins a job's ranks into hosts, and their comms into links between hosts.
//!
//! With several GPUs a host, NCCL's ring enters at one rank and leaves at another, and the rest have
//! no comm. So ranks cannot be compared with each other, while hosts can.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::ops::AddAssign;

use nccl_net_braid::telemetry::stats::Peer;

use super::history::{Row, Window};
use super::publisher::Publisher;
use super::sharing::Sharing;

/// Sums over some comms. All but the first two are for each second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub comms: f64,
    pub messages: f64,
    pub bytes: f64,
    /// The bytes that were left after compression.
    pub wire_bytes: f64,
    pub network: f64,
    pub late: f64,
}

#[derive(Default)]
pub struct Host<'a> {
    pub name: &'a str,
    pub address: Option<IpAddr>,
    /// None if the host is known only as a peer.
    pub members: Vec<&'a Publisher>,
    pub inbound: Load,
    pub outbound: Load,
    /// Some of its comms have no rates yet, so the loads are too low.
    pub lacks_rates: bool,
    /// The jobs that use its links, this one included, as far as they are in view.
    pub jobs: usize,
}

/// What one host sends to another.
#[derive(Default)]
pub struct Link {
    /// As the receiver counts it, since a send may be done long before its bytes arrive.
    pub load: Load,
    /// As the sender measures it.
    pub round_trip_us: Option<u64>,
    /// The longest that a comm of the receiver, and of the sender, has stalled.
    pub receiver_stalled_s: u64,
    pub sender_stalled_s: u64,
}

#[derive(Default)]
pub struct Cluster<'a> {
    pub hosts: Vec<Host<'a>>,
    /// By the indices of the sender and the receiver.
    pub links: BTreeMap<(usize, usize), Link>,
}

impl Load {
    fn of(row: &Row) -> Self {
        let (pace, comms) = (row.pace.unwrap_or_default(), row.peer.gauges.comms as f64);
        Self {
            comms,
            messages: pace.messages as f64,
            bytes: pace.bytes_per_second,
            wire_bytes: pace.wire_bytes_per_second,
            network: pace.network * comms,
            late: pace.late * comms,
        }
    }

    pub fn wait(self) -> f64 {
        self.network + self.late
    }

    /// The rate on the wire while bytes are on their way.
    pub fn rate(self) -> f64 {
        self.wire_bytes / self.network.max(f64::EPSILON)
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.comms += other.comms;
        self.messages += other.messages;
        self.bytes += other.bytes;
        self.wire_bytes += other.wire_bytes;
        self.network += other.network;
        self.late += other.late;
    }
}

impl<'a> Host<'a> {
    pub fn load(&self) -> Load {
        let mut load = self.inbound;
        load += self.outbound;
        load
    }

    pub fn peers(&self) -> impl Iterator<Item = &'a Peer> {
        self.members.iter().flat_map(|it| &it.snapshot.peers)
    }

    pub fn stalled_s(&self) -> u64 {
        self.peers().map(|peer| peer.gauges.stalled_s).max().unwrap_or(0)
    }

    pub fn sole_member(&self) -> Option<&'a Publisher> {
        self.members.first().copied().filter(|_| self.members.len() == 1)
    }

    /// Such as "8-15,20".
    pub fn ranks(&self) -> Option<String> {
        let mut ranks: Vec<_> = self.members.iter().filter_map(|it| it.rank).collect();
        ranks.sort_unstable();
        ranks.dedup();
        let span = |ranks: &[u32]| match ranks {
            [first, .., last] => format!("{first}-{last}"),
            _ => ranks[0].to_string(),
        };
        let spans: Vec<_> = ranks.chunk_by(|a, b| a + 1 == *b).map(span).collect();
        (!spans.is_empty()).then(|| spans.join(","))
    }

    /// Such as "gpu-7 (192.0.2.7, ranks 8-15)".
    pub fn title(&self) -> String {
        let details = [self.address.map(|it| it.to_string()), self.ranks().map(|it| format!("ranks {it}"))];
        match (self.sole_member(), Vec::from_iter(details.into_iter().flatten()).join(", ")) {
            (Some(member), _) => member.name(),
            (None, details) if details.is_empty() => self.name.into(),
            (None, details) => format!("{} ({details})", self.name),
        }
    }
}

impl<'a> Cluster<'a> {
    pub fn of(windows: &[&'a Window], sharing: &Sharing) -> Self {
        let mut by_host = BTreeMap::<_, Vec<&Window>>::new();
        windows.iter().for_each(|window| by_host.entry(window.latest.host_key()).or_default().push(window));
        let (mut cluster, mut owners) = (Self::default(), HashMap::new());
        for (&key @ (name, _), windows) in &by_host {
            let members: Vec<_> = windows.iter().map(|window| &window.latest).collect();
            let addresses = || members.iter().flat_map(|it| &it.listeners).map(SocketAddr::ip);
            owners.extend(addresses().map(|address| (address, cluster.hosts.len())));
            let (address, jobs) = (addresses().next(), sharing.jobs_on(key));
            cluster.hosts.push(Host { name, address, members, jobs, ..Host::default() });
        }
        for (own, windows) in by_host.values().enumerate() {
            windows
                .iter()
                .flat_map(|window| window.rows())
                .for_each(|row| cluster.add(own, &row, &mut owners));
        }
        cluster
    }

    fn add(&mut self, own: usize, row: &Row<'a>, owners: &mut HashMap<IpAddr, usize>) {
        let (Peer { key, gauges, .. }, host) = (row.peer, &mut self.hosts[own]);
        let is_inbound = key.direction == "receive";
        *(if is_inbound { &mut host.inbound } else { &mut host.outbound }) += Load::of(row);
        host.lacks_rates |= row.pace.is_none();
        let Some(address) = key.address.parse().ok().map(|it: SocketAddr| it.ip()) else { return };
        if address.is_loopback() {
            return;
        }
        let other = *owners.entry(address).or_insert_with(|| {
            self.hosts.push(Host { name: &key.host, address: Some(address), ..Host::default() });
            self.hosts.len() - 1
        });
        if other != own && is_inbound {
            let link = self.links.entry((other, own)).or_default();
            link.load += Load::of(row);
            link.receiver_stalled_s = link.receiver_stalled_s.max(gauges.stalled_s);
        } else if other != own {
            let link = self.links.entry((own, other)).or_default();
            link.round_trip_us = link.round_trip_us.max(row.round_trip_us());
            link.sender_stalled_s = link.sender_stalled_s.max(gauges.stalled_s);
        }
    }

    /// The hosts whose own counters are at hand.
    pub fn observed(&self) -> impl Iterator<Item = &Host<'a>> {
        self.hosts.iter().filter(|host| !host.members.is_empty())
    }
}
