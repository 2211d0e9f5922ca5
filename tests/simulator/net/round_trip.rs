//! TCP's estimate of the round trip: RFC 6298.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct RoundTrip {
    pub smoothed: Duration,
    pub variation: Duration,
    pub least: Duration,
}

impl RoundTrip {
    pub fn new(handshake: Duration) -> Self {
        Self { smoothed: handshake, variation: handshake / 2, least: handshake }
    }

    pub fn sample(&mut self, sample: Duration) {
        self.variation = (3 * self.variation + sample.abs_diff(self.smoothed)) / 4;
        self.smoothed = (7 * self.smoothed + sample) / 8;
        self.least = self.least.min(sample);
    }
}
