//! What a network is made of. Rates are bits a second, and sizes are bytes.

use std::time::Duration;

/// What limits each direction of each connection, and to which rate.
#[derive(Clone, Copy, Debug)]
pub enum Cap {
    /// In the sender's kernel, where TCP feels it and loses nothing.
    Shaped(f64),
    /// By a queue of its own in the switch.
    Queued(f64),
    /// By dropping the excess.
    Policed(f64),
}

impl Cap {
    pub fn slower(self, times: f64) -> Self {
        match self {
            Self::Shaped(rate) => Self::Shaped(rate / times),
            Self::Queued(rate) => Self::Queued(rate / times),
            Self::Policed(rate) => Self::Policed(rate / times),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Network {
    /// The rate of each of a host's interfaces, each way.
    pub rails: Vec<f64>,
    pub round_trip: Duration,
    pub mtu: usize,
    /// Of each queue in the switch.
    pub buffer: usize,
    pub cap: Option<Cap>,
    /// One connection in this many runs at a tenth of the rate.
    pub slow_one_in: Option<usize>,
    /// The rates of the equal-cost paths to each interface, among which a hash chooses.
    pub paths: Vec<f64>,
    /// The share of segments that are lost at random.
    pub loss: f64,
    /// A host's queue is first in, first out. Otherwise it serves connections in turn, as `fq` does.
    pub fifo: bool,
    /// What a rested host sends at once: nothing on a real link, much from a token bucket.
    pub host_burst: usize,
    /// The most that a socket's send buffer, and its receive window, grow to.
    pub socket_buffer: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct SocketOptions {
    /// The least margin of the retransmission timeout over the round trip: `TCP_RTO_MIN_US`.
    pub rto_min: Duration,
    /// `TCP_RTO_MAX_MS`.
    pub rto_max: Duration,
    /// `TCP_NOTSENT_LOWAT`.
    pub unsent_limit: usize,
    /// The writer tries again and again, so it finds room before epoll would report any.
    pub spins: bool,
}

impl SocketOptions {
    pub const LINUX: Self = Self {
        rto_min: Duration::from_millis(200),
        rto_max: Duration::from_secs(120),
        unsent_limit: usize::MAX,
        spins: false,
    };
}
