//! TCP connections as the core sees them: ordered bytes, at a rate, that may stop or be cut.

use std::time::Duration;

use nccl_net_braid::protocol::{FlowId, Loss, Time};

use crate::stream::Stream;

/// The kernel closes a silent connection after this long, and reports it silent after the second.
pub const KEEPALIVE_DEATH: Duration = Duration::from_secs(7);
const KEEPALIVE_DOUBT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Network {
    /// Bits a second of each rail, each way.
    pub rails: Vec<f64>,
    pub flow_rate: f64,
    pub round_trip: Duration,
    pub packet: usize,
    pub socket_buffer: usize,
    /// One connection in this many runs at a tenth of the rate.
    pub slow_one_in: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Reset,
    /// The reset reaches only the writer, as from a middlebox.
    HalfReset,
    Silence,
    /// A lost packet, which TCP repairs after this long.
    Stall(Duration),
    Slow,
}

/// One direction of a connection.
#[derive(Debug, Default)]
pub struct Pipe {
    pub unsent: Stream,
    pub in_flight: usize,
    pub arrived: Stream,
    pub sent: usize,
    pub transmitting: bool,
    pub last_arrival: Time,
    /// Strikes when this many bytes have been sent.
    pub fault: Option<(usize, Fault)>,
    /// The writer has closed, after what it wrote.
    pub finishing: bool,
}

impl Pipe {
    pub fn held(&self) -> usize {
        self.unsent.len + self.in_flight + self.arrived.len
    }
}

/// One end of a connection.
#[derive(Debug, Default)]
pub struct Socket {
    /// `None` until it is accepted, and after it is closed.
    pub flow: Option<FlowId>,
    pub closed: bool,
    pub connected: bool,
    pub wants_room: bool,
    /// What a read returns after the bytes that have arrived.
    pub error: Option<Loss>,
}

/// Sockets and pipes are indexed by side: 0 is the comm's sender, and pipe 0 is what it writes.
#[derive(Debug)]
pub struct Connection {
    pub comm: usize,
    pub rail: usize,
    pub dialer: usize,
    pub rate: f64,
    pub sockets: [Socket; 2],
    pub pipes: [Pipe; 2],
    /// No packet passes between these times.
    pub blocked: Option<(Time, Time)>,
}

impl Connection {
    pub fn blocked_until(&self, now: Time) -> Option<Time> {
        self.blocked.filter(|&(from, until)| from <= now && now < until).map(|(_, until)| until)
    }

    pub fn silence(&self, side: usize, now: Time) -> Option<Duration> {
        self.blocked_until(now)?;
        let silence = now - self.blocked?.0;
        (self.pipes[side].unsent.len > 0 || silence >= KEEPALIVE_DOUBT).then_some(silence)
    }
}
