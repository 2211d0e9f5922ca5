//! The receiving half of TCP: reassembly and the receive window.

use std::time::Duration;

use nccl_net_braid::protocol::Time;

use super::packet::{Ack, Data};
use super::ranges::Ranges;

/// What Linux offers before the process has read anything.
pub const FIRST_WINDOW: usize = 64 << 10;
/// The window is this many times a round trip's reads, to stay ahead of slow start.
const HEADROOM: usize = 4;

#[derive(Debug)]
pub struct Receiver {
    pub received: Ranges,
    /// Bytes that have arrived in order, and those of them that the process has read.
    pub arrived: usize,
    read: usize,
    window: usize,
    largest_window: usize,
    advertised: usize,
    position: usize,
    /// When the present round trip began, and what had been read by then.
    round: (Time, usize),
}

impl Receiver {
    pub fn new(largest_window: usize) -> Self {
        let window = FIRST_WINDOW.min(largest_window);
        Self {
            received: Ranges::default(),
            arrived: 0,
            read: 0,
            window,
            largest_window,
            advertised: window,
            position: 0,
            round: (Time::ZERO, 0),
        }
    }

    pub fn readable(&self) -> usize {
        self.arrived - self.read
    }

    pub fn handle_data(&mut self, data: Data) -> Ack {
        self.received.insert(data.offset..data.offset + data.len);
        self.arrived = self.received.first().filter(|first| first.start == 0).map_or(0, |first| first.end);
        self.position = data.position + data.len;
        self.ack(Some(data.sent_at))
    }

    /// Returns a window update, if the sender may be waiting for one.
    pub fn handle_read(&mut self, count: usize, mss: usize, round_trip: Duration, now: Time) -> Option<Ack> {
        if now > self.round.0 + round_trip {
            self.round = (now, self.read);
        }
        self.read += count;
        self.window = self.window.max(HEADROOM * (self.read - self.round.1)).min(self.largest_window);
        let (known, free) = (self.advertised - self.arrived, self.window - self.readable());
        (free >= 2 * known && free >= mss.min(self.window / 2)).then(|| self.ack(None))
    }

    fn ack(&mut self, echo: Option<Time>) -> Ack {
        self.advertised = self.read + self.window;
        Ack { arrived: self.arrived, window_end: self.advertised, position: self.position, echo }
    }
}
