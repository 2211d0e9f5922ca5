//! Estimates one flow's rate from the acknowledgements of its chunks.

use std::time::Duration;

/// Assumed before anything is measured: 1 Gbit/s, in bytes a second.
const FIRST_GUESS: f64 = 125e6;
/// Fewer bytes than this measure latency rather than rate.
const MIN_SAMPLE_BYTES: u64 = 8 << 10;
/// The weight that history keeps at each sample: about ten chunks of memory, which outlasts
/// the burst that a shaper grants a rested flow.
const MEMORY: f64 = 0.9;
/// For planning, a flow within this factor of the typical one is typical: a few samples are noisy,
/// and favouring the lucky flows would wear out their bursts while the others sat idle.
const NOISE_FACTOR: f64 = 1.5;
/// And none is planned this many times slower, since one that is much slower gets benched.
const WIDEST_SPREAD: f64 = 2.0;
/// A sample this many times below the typical rate is slow.
const SLOW_FACTOR: f64 = 4.0;
/// One slow sample may be the receiver's hiccup; this many in a row are the flow's fault.
const SLOW_SAMPLES: u32 = 3;

#[derive(Debug)]
pub(super) struct Gauge {
    /// Decayed sums. Their ratio, unlike a mean of rates, is not fooled by bunched acknowledgements.
    bytes: f64,
    seconds: f64,
    /// The median rate of the flows on the same rail.
    typical: f64,
    planned: f64,
    slow_samples: u32,
}

impl Default for Gauge {
    fn default() -> Self {
        Self { bytes: 0.0, seconds: 0.0, typical: FIRST_GUESS, planned: FIRST_GUESS, slow_samples: 0 }
    }
}

impl Gauge {
    pub fn measured(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }

    /// The rate to plan with, in bytes a second.
    pub fn rate(&self) -> f64 {
        self.planned
    }

    /// How long `bytes` should take at worst, on a flow that is well.
    pub fn expected(&self, bytes: u64) -> Duration {
        Duration::from_secs_f64(bytes as f64 / self.planned.max(1.0))
    }

    pub fn set_typical(&mut self, typical: f64) {
        self.typical = typical;
        self.planned =
            (self.measured().unwrap_or(typical) * NOISE_FACTOR).clamp(typical / WIDEST_SPREAD, typical);
    }

    pub fn sample(&mut self, bytes: u64, took: Duration) {
        if bytes >= MIN_SAMPLE_BYTES {
            if self.seconds == 0.0 {
                // A first sample is weighed against the other flows', lest it be only a burst.
                (self.bytes, self.seconds) = (bytes as f64, bytes as f64 / self.typical);
            }
            self.bytes = self.bytes * MEMORY + bytes as f64;
            self.seconds = self.seconds * MEMORY + took.as_secs_f64();
            self.slow_samples = if self.is_slow_sample(bytes, took) { self.slow_samples + 1 } else { 0 };
            self.set_typical(self.typical);
        }
    }

    pub fn is_slow_sample(&self, bytes: u64, took: Duration) -> bool {
        bytes as f64 * SLOW_FACTOR < self.typical * took.as_secs_f64()
    }

    pub fn is_slow(&self) -> bool {
        self.slow_samples >= SLOW_SAMPLES
    }

    /// Forgets the flow's past, as if it were new.
    pub fn reset(&mut self) {
        *self = Self { typical: self.typical, planned: self.typical, ..Self::default() };
    }
}
