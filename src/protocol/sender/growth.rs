//! Finds how many flows a comm needs, by trying twice as many and measuring.
//!
//! A comm ends up with more than the number at which throughput stopped rising: the spare ones
//! absorb the chunks of a flow that falls behind. If a second flow does not help, it keeps one.

use std::time::Duration;

use crate::protocol::{Host, Time};

/// A measurement covers at least this much time with chunks in flight...
const EPOCH: Duration = Duration::from_millis(16);
/// ...and enough chunks to average over, unless that takes too long.
const EPOCH_BYTES: u64 = 512 << 10;
const LONGEST_EPOCH: Duration = Duration::from_millis(64);
/// Shorter pauses count as part of the transfer, so that a gain must show in the caller's speed.
const BRIDGED_GAP: Duration = Duration::from_millis(1);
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
/// Up to this many flows are cheap: a comm may double them as spares, or to win a fairer share.
const FEW_FLOWS: usize = 8;
/// With so few flows there is no majority to show up a slow one, so a fall of throughput by the
/// next factor starts a trial at once.
const NO_MAJORITY: usize = 2;
const COLLAPSE_FACTOR: f64 = 4.0;
/// The share of the best recent throughput that is remembered from one epoch to the next.
const PEAK_MEMORY: f64 = 0.9;

/// Bytes a second while the comm was busy: its own, and the whole process's.
#[derive(Clone, Copy, Debug)]
struct Throughput {
    own: f64,
    process: f64,
}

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
    Settling { trial: Trial, baseline: Throughput, until: Time },
    Measuring { trial: Trial, baseline: Throughput },
}

#[derive(Debug, Default)]
struct Epoch {
    bytes: u64,
    process_bytes: u64,
    busy_for: Duration,
}

#[derive(Debug)]
pub(super) struct Growth {
    wanted: usize,
    least: usize,
    most: usize,
    phase: Phase,
    rest: Duration,
    shrink_next: bool,
    peak: f64,
    pub carried: u64,
    epoch: Epoch,
    busy: bool,
    busy_until: Time,
    /// The time, the epoch's busy time and the process's bytes at the last review.
    reviewed: (Time, Duration, u64),
}

impl Growth {
    pub fn new(least: usize, most: usize) -> Self {
        Self {
            wanted: least,
            least,
            most: most.max(least),
            phase: Phase::Resting { until: Time::ZERO },
            rest: FIRST_REST,
            shrink_next: false,
            peak: 0.0,
            carried: 0,
            epoch: Epoch::default(),
            busy: false,
            busy_until: Time::ZERO,
            reviewed: Default::default(),
        }
    }

    pub fn wanted(&self) -> usize {
        self.wanted
    }

    pub fn set_busy(&mut self, busy: bool, now: Time) {
        let gap = now.saturating_sub(self.busy_until);
        if self.busy || (busy && gap <= BRIDGED_GAP) {
            self.epoch.busy_for += gap;
        }
        if self.busy || busy {
            self.busy_until = self.busy_until.max(now);
        }
        self.busy = busy;
    }

    pub fn handle_delivered(&mut self, bytes: u64) {
        self.epoch.bytes += bytes;
        self.carried += bytes;
    }

    /// Moves the search on. Returns when to be called again.
    pub fn review(&mut self, active: usize, host: &impl Host, now: Time) -> Option<Time> {
        self.set_busy(self.busy, now);
        self.count_process_bytes(host.process_bytes(), now);
        if host.spare_flows() < 0 && self.wanted > self.least {
            self.rest_with(self.wanted.min(active) / 2, now);
        }
        match self.phase {
            Phase::Settling { trial, baseline, until } if active == self.wanted || now >= until => {
                (self.phase, self.epoch) = (Phase::Measuring { trial, baseline }, Epoch::default());
            }
            Phase::Settling { .. } => {}
            Phase::Resting { until } => {
                if let Some(throughput) = self.end_epoch() {
                    let collapsed =
                        self.wanted <= NO_MAJORITY && throughput.own * COLLAPSE_FACTOR < self.peak;
                    self.peak =
                        if collapsed { throughput.own } else { throughput.own.max(self.peak * PEAK_MEMORY) };
                    if collapsed || now >= until {
                        self.choose_trial(throughput, host, now);
                    }
                }
            }
            Phase::Measuring { trial, baseline } => {
                if let Some(throughput) = self.end_epoch() {
                    self.judge(trial, baseline, throughput, host, now);
                }
            }
        }
        self.reviewed.1 = self.epoch.busy_for;
        self.busy.then_some(now + EPOCH / 4)
    }

    /// Takes the process's bytes since the last review, in the proportion that this comm was busy.
    fn count_process_bytes(&mut self, total: u64, now: Time) {
        let (at, busy_for, before) = std::mem::replace(&mut self.reviewed, (now, self.epoch.busy_for, total));
        let share = self.epoch.busy_for.saturating_sub(busy_for).div_duration_f64(now.saturating_sub(at));
        self.epoch.process_bytes += (total.saturating_sub(before) as f64 * share.clamp(0.0, 1.0)) as u64;
    }

    fn end_epoch(&mut self) -> Option<Throughput> {
        let Epoch { bytes, process_bytes, busy_for } = self.epoch;
        (busy_for >= if bytes >= EPOCH_BYTES { EPOCH } else { LONGEST_EPOCH }).then(|| {
            self.epoch = Epoch::default();
            let rate = |bytes: u64| bytes as f64 / busy_for.as_secs_f64();
            Throughput { own: rate(bytes), process: rate(process_bytes) }
        })
    }

    fn choose_trial(&mut self, baseline: Throughput, host: &impl Host, now: Time) {
        let from = self.wanted;
        if std::mem::take(&mut self.shrink_next) && from > self.least {
            self.start(Trial::Shrink { from }, from / 4, baseline, now);
        } else if !self.try_more(Trial::Grow { from, proven: false }, baseline, host, now) {
            self.shrink_next = self.rest >= SHRINK_FROM_REST;
            self.rest_with(from, now);
        }
    }

    fn judge(&mut self, trial: Trial, baseline: Throughput, result: Throughput, host: &impl Host, now: Time) {
        let gained = result.own > baseline.own * WORTHWHILE_GAIN;
        // On a full link more flows only take from the process's other comms, which would answer in kind.
        let taken_from_others = result.process - baseline.process < (result.own - baseline.own) / 2.0;
        match trial {
            Trial::Shrink { from } => {
                self.rest_with(if result.own >= baseline.own * HARMLESS_LOSS { from / 2 } else { from }, now);
            }
            Trial::Grow { from, .. } if gained && (from < FEW_FLOWS || !taken_from_others) => {
                self.rest = FIRST_REST;
                if !self.try_more(Trial::Grow { from: self.wanted, proven: true }, result, host, now) {
                    self.rest_with(self.wanted, now);
                }
            }
            // One bad epoch must not end a climb early, so it gets a second step against the same baseline.
            Trial::Grow { from, proven: true }
                if self.wanted <= (2 * from).min(FEW_FLOWS) && self.try_more(trial, baseline, host, now) => {}
            Trial::Grow { from, proven } => {
                let spares = if proven { from.min(FEW_FLOWS).max(from / 2) } else { 0 };
                self.shrink_next = self.rest >= SHRINK_FROM_REST;
                self.rest_with(self.wanted.min(from + spares), now);
            }
        }
    }

    fn try_more(&mut self, trial: Trial, baseline: Throughput, host: &impl Host, now: Time) -> bool {
        let more = self.wanted.min(self.most - self.wanted).min(host.spare_flows().max(0) as usize);
        let possible = more > 0 && !host.cpu_bound();
        if possible {
            self.start(trial, self.wanted + more, baseline, now);
        }
        possible
    }

    fn start(&mut self, trial: Trial, flows: usize, baseline: Throughput, now: Time) {
        self.wanted = flows.max(self.least);
        self.phase = Phase::Settling { trial, baseline, until: now + SETTLE_LIMIT };
    }

    fn rest_with(&mut self, flows: usize, now: Time) {
        self.wanted = flows.max(self.least);
        self.phase = Phase::Resting { until: now + self.rest };
        self.rest = (self.rest * REST_GROWTH).min(LONGEST_REST);
    }
}
