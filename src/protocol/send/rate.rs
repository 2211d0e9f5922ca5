//! What acknowledgements tell about a flow: its rate, its round trip, and the most that it can carry.

use std::time::Duration;

use crate::protocol::host::Time;
use crate::protocol::limits::BULK;

/// The weight of a new sample in a moving average, as in TCP's smoothed round trip.
pub(super) const SMOOTHING: f64 = 1.0 / 8.0;
/// A sustained rate is measured over this many bytes: twice the burst that a shaper commonly grants.
pub(super) const EPOCH_BYTES: u64 = 256 << 10;

/// And over this much time: several round trips, and longer than a scheduler's time slice.
pub(super) fn epoch(round_trip: Duration) -> Duration {
    (4 * round_trip).max(Duration::from_millis(5))
}

#[derive(Debug, Default)]
pub(in crate::protocol) struct Estimate {
    /// Decaying sums. Their ratio, unlike a mean of rates, is not fooled by bunched acknowledgements.
    bytes: f64,
    seconds: f64,
    /// How long a frame takes to be answered when none is ahead of it.
    pub(super) round_trip: Option<Duration>,
    epoch_start: Time,
    epoch_bytes: u64,
    last_epoch_rate: f64,
}

impl Estimate {
    /// Bytes a second while the flow has work.
    pub fn rate(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }

    pub(super) fn forget_rate(&mut self) {
        (self.bytes, self.seconds) = (0.0, 0.0);
    }

    pub(super) fn sample_rate(&mut self, bytes: u64, took: Duration) {
        if bytes >= BULK as u64 {
            self.bytes = self.bytes * (1.0 - SMOOTHING) + bytes as f64;
            self.seconds = self.seconds * (1.0 - SMOOTHING) + took.as_secs_f64();
        }
    }

    /// Falls at once, and rises only halfway: a late receiver says nothing about the path.
    pub(super) fn sample_round_trip(&mut self, took: Duration, alone: bool) {
        let rise = |known: Duration| if alone { known.max(took / 2) } else { known };
        self.round_trip = Some(self.round_trip.map_or(took, |known| took.min(rise(known))));
    }

    /// At the end of an epoch, the lower of its rate and the one before's. Neither a burst nor a
    /// bunch of acknowledgements can raise both.
    pub(super) fn sustained_rate(&mut self, bytes: u64, epoch: Duration, now: Time) -> Option<f64> {
        self.epoch_bytes += bytes;
        let elapsed = now.saturating_sub(self.epoch_start);
        (self.epoch_bytes >= EPOCH_BYTES && elapsed >= epoch).then(|| {
            let rate = std::mem::take(&mut self.epoch_bytes) as f64 / elapsed.as_secs_f64();
            self.epoch_start = now;
            rate.min(std::mem::replace(&mut self.last_epoch_rate, rate))
        })
    }
}
