//! A host's interface and the queue before it, which all of the host's ranks share.

use nccl_net_braid::protocol::Time;

use super::network::Network;
use super::packet::Packet;
use super::queue::Queue;
use crate::agenda::Agenda;

/// A connection that has rested may send this much ahead of the others, as under `fq`.
const QUANTUM: u64 = 3000;

pub struct Nic {
    link: Queue,
    fifo: bool,
    /// By start-time fair queueing: a packet's key is the bytes that its connection has had before it.
    waiting: Agenda<Packet>,
    round: u64,
    /// It is being emptied, or will be when the link is free.
    pub serving: bool,
}

impl Nic {
    pub fn new(rate: f64, network: &Network) -> Self {
        let link = Queue::new(rate, network.host_burst);
        Self { link, fifo: network.fifo, waiting: Agenda::default(), round: 0, serving: false }
    }

    /// `turn` is the connection's own place in the round.
    pub fn push(&mut self, packet: Packet, turn: &mut u64) {
        let start = if self.fifo { 0 } else { self.round.saturating_sub(QUANTUM).max(*turn) };
        *turn = start + packet.size() as u64;
        self.waiting.push(start, packet);
    }

    pub fn next_departure(&self) -> Option<Time> {
        self.waiting.first().map(|_| self.link.empty_at())
    }

    pub fn pop(&mut self, now: Time) -> Option<Packet> {
        self.next_departure().filter(|&at| at <= now)?;
        let (start, packet) = self.waiting.first().zip(self.waiting.pop())?;
        self.round = self.round.max(start);
        self.link.push(packet.size(), now);
        Some(packet)
    }
}
