//! A TCP connection: its two sockets, and what can go wrong with it.

use std::time::Duration;

use nccl_net_braid::protocol::{Loss, Time};

use super::network::Cap;
use super::queue::Queue;
use super::receiver::Receiver;
use super::sender::Sender;
use crate::stream::Stream;

/// What a cap lets through at once, as in the referee's switch.
const CAP_BURST: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Reset,
    /// The reset reaches only the writer, as from a middlebox.
    HalfReset,
    Silence,
    /// Every packet is lost for this long.
    Stall(Duration),
    /// It keeps a hundredth of its rate.
    Slow,
    /// A proxy acknowledges every byte in both directions, and passes on nothing, not even a close.
    Swallowed,
    /// One bit flips, and TCP does not notice.
    Damage,
}

#[derive(Debug)]
pub struct Socket {
    pub interface: usize,
    /// Chooses the path of what it sends.
    pub hash: usize,
    pub sender: Sender,
    pub receiver: Receiver,
    /// What it has written and the peer has not read. Packets only say how much of it has arrived.
    pub outgoing: Stream,
    pub connected: bool,
    pub closed: bool,
    /// It was closed, and the end of its stream has yet to follow what it wrote.
    pub finishing: bool,
    pub wants_room: bool,
    pub wants_drain: bool,
    /// What a read returns after the bytes that have arrived.
    pub error: Option<Loss>,
    /// Strikes when this many bytes have been sent.
    pub fault: Option<(usize, Fault)>,
    pub heard: Time,
    pub cap_queue: Queue,
    /// Its place in the host's fair queue.
    pub turn: u64,
    /// The earliest event that will look at its timer.
    pub armed: Option<Time>,
}

impl Socket {
    pub fn new(interface: usize, hash: usize, sender: Sender, receiver: Receiver) -> Self {
        Self {
            interface,
            hash,
            sender,
            receiver,
            outgoing: Stream::default(),
            connected: false,
            closed: false,
            finishing: false,
            wants_room: false,
            wants_drain: false,
            error: None,
            fault: None,
            heard: Time::ZERO,
            cap_queue: Queue::new(0.0, CAP_BURST),
            turn: 0,
            armed: None,
        }
    }

    pub fn sends(&self) -> bool {
        self.connected && self.error.is_none() && (!self.closed || self.finishing)
    }
}

/// Sockets are indexed by side: 0 belongs to the comm's sender.
#[derive(Debug)]
pub struct Connection {
    pub comm: usize,
    pub rail: usize,
    pub dialer: usize,
    pub dialed_at: Time,
    pub cap: Option<Cap>,
    pub sockets: [Socket; 2],
    /// No packet passes between these times.
    pub blocked: Option<(Time, Time)>,
    pub swallowed: bool,
}

impl Connection {
    pub fn set_cap(&mut self, cap: Cap) {
        let (Cap::Shaped(rate) | Cap::Queued(rate) | Cap::Policed(rate)) = cap;
        self.cap = Some(cap);
        self.sockets.iter_mut().for_each(|socket| socket.cap_queue.rate = rate);
    }

    pub fn blocked_at(&self, now: Time) -> Option<(Time, Time)> {
        self.blocked.filter(|&(_, until)| now < until)
    }
}
