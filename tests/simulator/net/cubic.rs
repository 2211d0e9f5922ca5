//! The congestion window, in segments: slow start with HyStart, then CUBIC (RFC 9438).

use std::time::Duration;

use nccl_net_braid::protocol::Time;

/// RFC 6928.
const INITIAL_WINDOW: f64 = 10.0;
/// RFC 9438's constants: the window's share after a loss, the curve's scale, and Reno's pace.
const BETA: f64 = 0.7;
const C: f64 = 0.4;
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);
/// Linux's HyStart: the least window that it acts on, the widest gap within a train of
/// acknowledgements, the samples that it takes of a round, and the bounds of the rise that ends it.
const HYSTART_WINDOW: f64 = 16.0;
const TRAIN_GAP: Duration = Duration::from_millis(2);
const DELAY_SAMPLES: u32 = 8;
const DELAY_RISE: (Duration, Duration) = (Duration::from_millis(4), Duration::from_millis(16));
/// What Linux allows for an acknowledgement that offload has delayed.
const TRAIN_CUSHION: Duration = Duration::from_millis(1);

/// One round trip of slow start.
#[derive(Debug, Default)]
struct Round {
    began: Time,
    train_end: Time,
    samples: u32,
    least: Duration,
}

#[derive(Debug)]
pub struct Cubic {
    pub window: f64,
    pub threshold: f64,
    before_loss: f64,
    /// When growth began, and the seconds from then until the curve is back at `before_loss`.
    epoch: Option<(Time, f64)>,
    reno: f64,
    round: Round,
}

impl Default for Cubic {
    fn default() -> Self {
        let (window, threshold) = (INITIAL_WINDOW, f64::INFINITY);
        Self { window, threshold, before_loss: 0.0, epoch: None, reno: 0.0, round: Round::default() }
    }
}

impl Cubic {
    pub fn in_slow_start(&self) -> bool {
        self.window < self.threshold
    }

    pub fn begin_round(&mut self, now: Time) {
        self.round = Round { began: now, train_end: now, samples: 0, least: Duration::MAX };
    }

    /// Ends the first slow start once the path is full, or has begun to queue.
    pub fn sample(&mut self, sample: Duration, least: Duration, now: Time) {
        if self.threshold.is_finite() || self.window < HYSTART_WINDOW {
            return;
        }
        let round = &mut self.round;
        if now - round.train_end <= TRAIN_GAP {
            round.train_end = now;
        }
        (round.samples, round.least) = (round.samples + 1, round.least.min(sample));
        let full = round.train_end - round.began > (least + TRAIN_CUSHION) / 2;
        let rise = (least / 8).clamp(DELAY_RISE.0, DELAY_RISE.1);
        if full || (round.samples > DELAY_SAMPLES && round.least > least + rise) {
            self.threshold = self.window;
        }
    }

    pub fn grow(&mut self, acked: f64, least: Duration, now: Time) {
        if self.in_slow_start() {
            return self.window = self.threshold.min(self.window + acked);
        }
        let (began, plateau) = *self.epoch.get_or_insert_with(|| {
            (self.reno, self.before_loss) = (self.window, self.before_loss.max(self.window));
            (now, ((self.before_loss - self.window) / C).cbrt())
        });
        let past = (now + least).saturating_sub(began).as_secs_f64() - plateau;
        self.reno += ALPHA * acked / self.window;
        let target = (self.before_loss + C * past * past * past).max(self.reno);
        self.window += (target / self.window - 1.0).clamp(0.0, 0.5) * acked;
    }

    /// Sets the threshold, down to which recovery takes the window.
    pub fn handle_loss(&mut self) {
        let yielding = self.window < self.before_loss;
        self.before_loss = if yielding { self.window * (1.0 + BETA) / 2.0 } else { self.window };
        (self.threshold, self.epoch) = ((self.window * BETA).floor().max(2.0), None);
    }

    pub fn handle_timeout(&mut self) {
        (self.window, self.before_loss, self.epoch) = (1.0, 0.0, None);
    }

    /// The curve stands still while nothing is sent, and each `timeout` of that halves the window.
    pub fn handle_idle(&mut self, idle: Duration, timeout: Duration, now: Time) {
        self.epoch = self.epoch.map(|(began, plateau)| (now.min(began + idle), plateau));
        if idle > timeout {
            let halved = self.window * 0.5_f64.powi(idle.div_duration_f64(timeout) as i32);
            self.threshold = self.threshold.max(0.75 * self.window);
            self.window = halved.max(INITIAL_WINDOW.min(self.window));
        }
    }
}
