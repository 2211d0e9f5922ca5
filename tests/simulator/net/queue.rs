//! A first-in, first-out queue behind a token bucket, known by the time at which it has rested.

use std::time::Duration;

use nccl_net_braid::protocol::Time;

use super::packet::{HEADERS, Packet};

#[derive(Clone, Copy, Debug)]
pub struct Queue {
    /// Bits a second. At 0 it drops everything.
    pub rate: f64,
    /// Bytes that pass at once when it has rested.
    burst: usize,
    rested_at: Time,
}

impl Queue {
    pub fn new(rate: f64, burst: usize) -> Self {
        Self { rate, burst, rested_at: Time::ZERO }
    }

    fn time_for(&self, bytes: usize) -> Duration {
        Duration::from_nanos((bytes as f64 * 8e9 / self.rate) as u64)
    }

    /// Drops the segments that do not fit if `depth` bytes may wait. Returns the rest, and when it leaves.
    pub fn admit(&mut self, packet: Packet, depth: usize, mtu: usize, now: Time) -> Option<(Packet, Time)> {
        let backlog = self.rested_at.saturating_sub(now).as_secs_f64() * self.rate / 8.0;
        let room = if self.rate > 0.0 { (depth + self.burst).saturating_sub(backlog as usize) } else { 0 };
        let kept = packet.trim(room, mtu - HEADERS)?;
        Some((kept, self.push(kept.size(), now)))
    }

    /// Returns when the bytes leave. No two packets leave together, so none overtakes another.
    pub fn push(&mut self, bytes: usize, now: Time) -> Time {
        self.rested_at = self.rested_at.max(now) + self.time_for(bytes).max(Duration::from_nanos(1));
        self.empty_at().max(now)
    }

    pub fn empty_at(&self) -> Time {
        self.rested_at.saturating_sub(self.time_for(self.burst))
    }
}
