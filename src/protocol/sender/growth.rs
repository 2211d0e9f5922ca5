//! Finds how many flows a comm needs, by trying twice as many and measuring.
//!
//! A comm ends up with twice the number at which throughput stopped rising: the spare half
//! absorbs the chunks of a flow that falls behind. If a second flow does not help, it keeps one.

use std::time::Duration;

use crate::protocol::{Host, Time};

/// A measurement covers at least this much time with chunks in flight...
const EPOCH: Duration = Duration::from_millis(16);
/// ...and enough chunks to average over, unless that takes too long.
const EPOCH_BYTES: u64 = 512 << 10;
const LONGEST_EPOCH: Duration = Duration::from_millis(64);
/// New flows get this long to open before the trial goes on with those that did.
const SETTLE_LIMIT: Duration = Duration::from_millis(250);
/// More flows must raise throughput by more than the noise of one epoch.
const WORTHWHILE_GAIN: f64 = 1.2;
/// Fewer flows are as good if they keep this share of the throughput.
const HARMLESS_LOSS: f64 = 0.95;
/// The pause between trials, which grows while they change nothing.
const FIRST_REST: Duration = Duration::from_millis(250);
const REST_GROWTH: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(30);
/// Once trials are this rare, every other one tries fewer flows, so that noise cannot ratchet.
const SHRINK_FROM_REST: Duration = Duration::from_secs(16);

#[derive(Clone, Copy, Debug)]
enum Trial {
    /// More flows than `from`. `proven` once an earlier step of this climb has gained.
    Grow { from: usize, proven: bool },
    /// A quarter of `from`: if that does as well, half is enough.
    Shrink { from: usize },
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Resting { until: Time },
    Baseline,
    Settling { trial: Trial, baseline: f64, until: Time },
    Measuring { trial: Trial, baseline: f64 },
}

#[derive(Debug)]
pub(super) struct Growth {
    wanted: usize,
    least: usize,
    most: usize,
    phase: Phase,
    rest: Duration,
    shrink_next: bool,
    bytes: u64,
    busy_for: Duration,
    busy_since: Option<Time>,
}

impl Growth {
    pub fn new(least: usize, most: usize) -> Self {
        Self {
            wanted: least,
            least,
            most: most.max(least),
            phase: Phase::Baseline,
            rest: FIRST_REST,
            shrink_next: false,
            bytes: 0,
            busy_for: Duration::ZERO,
            busy_since: None,
        }
    }

    pub fn wanted(&self) -> usize {
        self.wanted
    }

    pub fn set_busy(&mut self, busy: bool, now: Time) {
        if let Some(since) = self.busy_since {
            self.busy_for += now.saturating_sub(since);
        }
        self.busy_since = busy.then_some(now);
    }

    pub fn handle_delivered(&mut self, bytes: u64) {
        self.bytes += bytes;
    }

    /// Moves the search on. Returns when to be called again.
    pub fn review(&mut self, active: usize, host: &impl Host, now: Time) -> Option<Time> {
        self.set_busy(self.busy_since.is_some(), now);
        if host.spare_flows() < 0 && self.wanted > self.least {
            self.rest_with(self.wanted.min(active) / 2, now);
        }
        match self.phase {
            Phase::Resting { until } if now >= until => self.begin(Phase::Baseline),
            Phase::Settling { trial, baseline, until } if active == self.wanted || now >= until => {
                self.begin(Phase::Measuring { trial, baseline });
            }
            Phase::Resting { .. } | Phase::Settling { .. } => {}
            _ if self.busy_for < EPOCH || (self.bytes < EPOCH_BYTES && self.busy_for < LONGEST_EPOCH) => {}
            Phase::Baseline => self.choose_trial(host, now),
            Phase::Measuring { trial, baseline } => self.judge(trial, baseline, host, now),
        }
        (self.busy_since.is_some() && !matches!(self.phase, Phase::Resting { .. })).then_some(now + EPOCH / 4)
    }

    fn throughput(&self) -> f64 {
        self.bytes as f64 / self.busy_for.as_secs_f64()
    }

    fn choose_trial(&mut self, host: &impl Host, now: Time) {
        let from = self.wanted;
        if std::mem::take(&mut self.shrink_next) && from > self.least {
            self.start(Trial::Shrink { from }, from / 4, self.throughput(), now);
        } else if !self.try_more(Trial::Grow { from, proven: false }, self.throughput(), host, now) {
            self.shrink_next = self.rest >= SHRINK_FROM_REST;
            self.rest_with(from, now);
        }
    }

    fn judge(&mut self, trial: Trial, baseline: f64, host: &impl Host, now: Time) {
        let throughput = self.throughput();
        match trial {
            Trial::Shrink { from } => {
                self.rest_with(if throughput >= baseline * HARMLESS_LOSS { from / 2 } else { from }, now);
            }
            Trial::Grow { .. } if throughput > baseline * WORTHWHILE_GAIN => {
                self.rest = FIRST_REST;
                if !self.try_more(Trial::Grow { from: self.wanted, proven: true }, throughput, host, now) {
                    self.rest_with(self.wanted, now);
                }
            }
            // One bad epoch must not end a climb, so it gets a second step against the same baseline.
            Trial::Grow { from, proven: true }
                if self.wanted <= 2 * from && self.try_more(trial, baseline, host, now) => {}
            Trial::Grow { from, proven } => {
                self.shrink_next = self.rest >= SHRINK_FROM_REST;
                self.rest_with(if proven { self.wanted.min(2 * from) } else { from }, now);
            }
        }
    }

    fn try_more(&mut self, trial: Trial, baseline: f64, host: &impl Host, now: Time) -> bool {
        let more = self.wanted.min(self.most - self.wanted).min(host.spare_flows().max(0) as usize);
        let possible = more > 0 && !host.cpu_bound();
        if possible {
            self.start(trial, self.wanted + more, baseline, now);
        }
        possible
    }

    fn start(&mut self, trial: Trial, flows: usize, baseline: f64, now: Time) {
        self.wanted = flows.max(self.least);
        self.phase = Phase::Settling { trial, baseline, until: now + SETTLE_LIMIT };
    }

    fn begin(&mut self, phase: Phase) {
        (self.phase, self.bytes, self.busy_for) = (phase, 0, Duration::ZERO);
    }

    fn rest_with(&mut self, flows: usize, now: Time) {
        self.wanted = flows.max(self.least);
        self.phase = Phase::Resting { until: now + self.rest };
        self.rest = (self.rest * REST_GROWTH).min(LONGEST_REST);
    }
}
