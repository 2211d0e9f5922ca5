//! What acknowledgements tell about a flow: its rate and its round trip.

use std::time::Duration;

use crate::protocol::limits::BULK;

/// The weight of a new sample in a moving average, as in TCP's smoothed round trip.
pub(super) const SMOOTHING: f64 = 1.0 / 8.0;

/// A moving average of a ratio. Unlike a mean of ratios, it is not fooled by bunched samples.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ratio {
    above: f64,
    below: f64,
}

impl Ratio {
    pub fn get(&self) -> Option<f64> {
        (self.below > 0.0).then(|| self.above / self.below)
    }

    pub fn sample(&mut self, above: f64, below: f64) {
        self.above = self.above * (1.0 - SMOOTHING) + above;
        self.below = self.below * (1.0 - SMOOTHING) + below;
    }
}

#[derive(Debug, Default)]
pub(in crate::protocol) struct Estimate {
    rate: Ratio,
    /// How long a frame takes to be answered when none is ahead of it.
    pub(super) round_trip: Option<Duration>,
}

impl Estimate {
    /// Bytes a second while the flow has work.
    pub fn rate(&self) -> Option<f64> {
        self.rate.get()
    }

    pub(super) fn forget_rate(&mut self) {
        self.rate = Ratio::default();
    }

    pub(super) fn sample_rate(&mut self, bytes: u64, took: Duration) {
        if bytes >= BULK as u64 {
            self.rate.sample(bytes as f64, took.as_secs_f64());
        }
    }

    /// Falls at once, and takes two samples to rise far: a late receiver says nothing about the path.
    pub(super) fn sample_round_trip(&mut self, took: Duration, alone: bool) {
        let rise = |known: Duration| if alone { (2 * known).max(took / 2) } else { known };
        self.round_trip = Some(self.round_trip.map_or(took, |known| took.min(rise(known))));
    }
}
