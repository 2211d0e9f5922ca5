//! Finds the packet size that a path passes, after RFC 8899, where large packets vanish with no ICMP message.
//!
//! The limit falls only on evidence about size: new flows pass their handshakes and then not one full packet,
//! with no sign of a queue, while no flow of the process gets full packets to that host. It is then probed upward again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::protocol::backoff::Backoff;
use crate::protocol::flow::Flow;
use crate::protocol::host::{TcpInfo, Time};

/// Ethernet's MTU, the least of IPv6, which fits any tunnel, and the least of IPv4.
const PACKET_SIZES: [u16; 3] = [1500, 1280, 576];
/// More than a handshake and a few probes, and less than two of the smallest packets.
pub(super) const HANDSHAKE_BYTES: u64 = 500;
/// This many flows in a row must stick before the limit falls, and this many probes before it is reported.
const MAX_PROBES: u32 = 3;
/// The first pause before a larger size is tried.
const RAISE_AFTER: Duration = Duration::from_millis(500);

/// What a process's comms know together about one host.
#[derive(Debug, Default)]
pub struct PeerHost {
    /// Grows whenever packets with no limit are seen to arrive.
    full_packets: AtomicU64,
}

#[derive(Debug)]
pub(in crate::protocol) struct PathMtu {
    host: Arc<PeerHost>,
    /// The largest packet that new flows may send.
    pub limit: Option<u16>,
    /// New flows that stuck one after another, and the host's count when the first did.
    stuck: u32,
    full_packets: u64,
    /// When that count was last found to have grown, which speaks for every flow that was stuck then.
    others_passed_at: Option<Time>,
    /// Whether packets of the limit have arrived, and how many probes of a larger size have not since.
    limit_passes: bool,
    failed_raises: u32,
    next_raise: Backoff,
}

/// Orders limits, of which none is the largest.
pub(super) fn size_of(limit: Option<u16>) -> u16 {
    limit.unwrap_or(u16::MAX)
}

impl PathMtu {
    pub fn new(host: Arc<PeerHost>) -> Self {
        let next_raise = Backoff::default();
        Self {
            host,
            limit: None,
            stuck: 0,
            full_packets: 0,
            others_passed_at: None,
            limit_passes: false,
            failed_raises: 0,
            next_raise,
        }
    }

    /// The limit, once it is sure to be the path's.
    pub fn confirmed(&self) -> Option<u16> {
        self.limit.filter(|_| self.failed_raises >= MAX_PROBES)
    }

    /// Notes that full packets of a flow have arrived.
    pub fn handle_passed(&mut self, flow: &Flow) {
        if flow.packet_limit.is_none() {
            self.host.full_packets.fetch_add(1, Relaxed);
        }
        if size_of(flow.packet_limit) > size_of(self.limit) {
            self.set(flow.packet_limit);
        }
        if flow.packet_limit == self.limit {
            self.stuck = 0;
            self.limit_passes = true;
        }
    }

    /// Notes that TCP has delivered `bytes` more of a flow's large frames. Returns whether that is a full packet.
    pub fn handle_acked(&mut self, flow: &Flow, bytes: u64) -> bool {
        if bytes > HANDSHAKE_BYTES && flow.packet_limit.is_none() {
            self.host.full_packets.fetch_add(1, Relaxed);
        }
        bytes > HANDSHAKE_BYTES
    }

    /// Grows whenever the host gets full packets from any comm.
    pub fn full_packets(&self) -> u64 {
        self.host.full_packets.load(Relaxed)
    }

    /// Notes a flow that was given up with its filler undelivered. Returns whether congestion cannot explain that.
    pub fn handle_stuck(&mut self, flow: &Flow, tcp: &TcpInfo, now: Time) -> bool {
        let full_packets = self.full_packets();
        let others_pass = std::mem::replace(&mut self.full_packets, full_packets) != full_packets;
        self.others_passed_at = others_pass.then_some(now).or(self.others_passed_at);
        if Some(flow.born) < self.others_passed_at || flow.outbox.met_queue == Some(true) {
            self.stuck = 0;
            return false;
        }
        // Only a flow that this end dialled, and so was told its queue, keeps to the limit.
        if tcp.acked > HANDSHAKE_BYTES || flow.queue.is_none() {
            return true;
        }
        if flow.packet_limit != self.limit {
            self.failed_raises +=
                u32::from(self.limit_passes && size_of(flow.packet_limit) > size_of(self.limit));
            return false;
        }
        self.stuck += 1;
        let current = self.limit.map(u32::from).or(tcp.path_mtu).unwrap_or(u32::MAX);
        let smaller = PACKET_SIZES.into_iter().find(|&size| u32::from(size) < current);
        if smaller.is_some() && (self.stuck >= MAX_PROBES || !self.limit_passes && self.limit.is_some()) {
            self.set(smaller);
            self.next_raise.wait(RAISE_AFTER, now);
        }
        true
    }

    /// Notes that a flow is given filler, so that what passes from now on speaks against a limit.
    pub fn handle_probing(&mut self) {
        let full_packets = self.full_packets();
        if std::mem::replace(&mut self.full_packets, full_packets) != full_packets {
            self.stuck = 0;
        }
    }

    /// The limit for a flow that is to try the next larger size, if it is time for one.
    pub fn poll_raise(&mut self, path_mtu: u32, now: Time) -> Option<Option<u16>> {
        let limit = self.limit.filter(|_| self.limit_passes && now >= self.next_raise.not_before)?;
        self.next_raise.wait(RAISE_AFTER, now);
        Some(PACKET_SIZES.into_iter().rfind(|&size| size > limit && u32::from(size) < path_mtu))
    }

    fn set(&mut self, limit: Option<u16>) {
        *self = Self { limit, full_packets: self.full_packets(), ..Self::new(self.host.clone()) };
    }
}
