//! Finds how many flows a comm needs, by adding some and measuring.
//!
//! If each flow keeps its rate when more join, something caps each flow, and more are worth
//! having for as long as the comm keeps them busy. If the rate falls, the link is full. The test
//! is not the comm's own throughput, which in a collective is set by the slowest other comm.
//!
//! A capped comm ends with spare flows, which absorb the chunks of one that falls behind.

use std::time::Duration;

use super::survey::Survey;
use crate::protocol::{Host, Time};

/// A measurement covers at least this much time with chunks in flight...
const EPOCH: Duration = Duration::from_millis(12);
/// ...and enough chunks to average over, unless that takes too long.
const EPOCH_BYTES: u64 = 384 << 10;
const LONGEST_EPOCH: Duration = Duration::from_millis(48);
/// New flows get this long to open before the trial goes on with those that did.
const SETTLE_LIMIT: Duration = Duration::from_millis(50);
/// Flows have kept their rate if they have this share of it. On a full link, twice the flows
/// have half.
const RATE_HELD: f64 = 0.7;
/// Busy flows this near their cap show that the link has room, and a trial need not wait.
const NEAR_THE_CAP: f64 = 0.85;
/// Flows are all needed if on average this share of them is at work.
const BUSY_SHARE: f64 = 0.55;
/// More flows must raise throughput by more than the noise of one epoch to count as a gain.
const WORTHWHILE_GAIN: f64 = 1.25;
/// Fewer flows are as good if they keep this share of the throughput.
const HARMLESS_LOSS: f64 = 0.95;
/// Small chunks that arrive this soon are not queueing behind each other.
const QUICK_DELIVERY: Duration = Duration::from_micros(150);
/// The pause between trials, which grows while they change nothing.
const FIRST_REST: Duration = Duration::from_millis(100);
const REST_GROWTH: u32 = 3;
const LONGEST_REST: Duration = Duration::from_secs(30);
/// Once trials are this rare, every other one tries fewer flows, so that noise cannot ratchet.
const SHRINK_FROM_REST: Duration = Duration::from_secs(16);
/// Up to this many flows are cheap, and too few to crowd a link that caps them.
const FEW_FLOWS: usize = 8;
/// With so few flows there is no majority to show up a slow one, so a fall of their rate by the
/// next factor starts a trial at once.
const NO_MAJORITY: usize = 2;
const COLLAPSE_FACTOR: f64 = 4.0;
/// 10 Mbit/s: a lone flow this slow is suspect even if it was never faster.
const CRAWL: f64 = 1.25e6;
/// The share of the best recent rate that is remembered from one epoch to the next.
const PEAK_MEMORY: f64 = 0.9;

/// One epoch's result.
#[derive(Clone, Copy, Debug)]
struct Measure {
    flows: usize,
    /// Bytes a second of one flow while it has work.
    rate: f64,
    /// How many flows had work, on average, while any had.
    working: f64,
    /// Every message was an eager one.
    small: bool,
    /// They arrived too soon to have queued.
    quick: bool,
}

impl Measure {
    fn throughput(&self) -> f64 {
        self.rate * self.working
    }

    fn needs_all_flows(&self) -> bool {
        self.working >= BUSY_SHARE * self.flows as f64
    }
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Resting { until: Time },
    Settling { baseline: Measure, until: Time },
    Measuring { baseline: Measure },
}

#[derive(Debug, Default)]
struct Epoch {
    bytes: u64,
    deliveries: u32,
    large: bool,
    /// Summed over the flows.
    worked: Duration,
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
    /// A flow's rate on an uncrowded link, once a trial has shown that flows are capped.
    cap: Option<f64>,
    peak: f64,
    was_quick: bool,
    epoch: Epoch,
    busy_since: Option<Time>,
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
            cap: None,
            peak: 0.0,
            was_quick: true,
            epoch: Epoch::default(),
            busy_since: None,
        }
    }

    pub fn wanted(&self) -> usize {
        self.wanted
    }

    pub fn set_busy(&mut self, busy: bool, now: Time) {
        if let Some(since) = self.busy_since {
            self.epoch.busy_for += now.saturating_sub(since);
        }
        self.busy_since = busy.then_some(now);
    }

    pub fn handle_delivered(&mut self, bytes: u64, took: Duration, large: bool) {
        self.epoch.large |= large;
        self.epoch.bytes += bytes;
        self.epoch.deliveries = self.epoch.deliveries.saturating_add(1);
        self.epoch.worked += took;
    }

    /// Moves the search on. Returns when to be called again.
    pub fn review(&mut self, open: usize, survey: &mut Survey<impl Host>, now: Time) -> Option<Time> {
        self.set_busy(self.busy_since.is_some(), now);
        if survey.spare_flows() < 0 && self.wanted > self.least {
            self.rest_with(self.wanted.min(open) / 2, now);
        }
        match self.phase {
            Phase::Settling { baseline, until } if open == self.wanted || now >= until => {
                (self.phase, self.epoch) = (Phase::Measuring { baseline }, Epoch::default());
            }
            Phase::Settling { .. } => {}
            Phase::Resting { until } => {
                if let Some(measure) = self.end_epoch() {
                    self.watch(measure, now >= until, survey, now);
                }
            }
            Phase::Measuring { baseline } => {
                if let Some(result) = self.end_epoch() {
                    self.judge(baseline, result, survey, now);
                }
            }
        }
        self.busy_since.map(|_| now + EPOCH / 4)
    }

    fn end_epoch(&mut self) -> Option<Measure> {
        let Epoch { bytes, deliveries, large, worked, busy_for } = self.epoch;
        (busy_for >= if bytes >= EPOCH_BYTES { EPOCH } else { LONGEST_EPOCH }).then(|| {
            self.epoch = Epoch::default();
            let worked = worked.max(busy_for);
            // One slow epoch may be a thread that lost its core.
            let quick = worked < deliveries * QUICK_DELIVERY;
            let was_quick = std::mem::replace(&mut self.was_quick, quick);
            Measure {
                flows: self.wanted,
                rate: bytes as f64 / worked.as_secs_f64(),
                working: worked.div_duration_f64(busy_for),
                small: !large,
                quick: quick || was_quick,
            }
        })
    }

    /// Starts a trial when one is `due`, or when there is a reason not to wait for it.
    fn watch(&mut self, measure: Measure, due: bool, survey: &mut Survey<impl Host>, now: Time) {
        let collapsed = measure.flows <= NO_MAJORITY && measure.rate * COLLAPSE_FACTOR < self.peak;
        self.peak = measure.rate.max(self.peak * PEAK_MEMORY);
        let at_the_cap = !measure.small && self.cap.is_some_and(|cap| measure.rate >= cap * NEAR_THE_CAP);
        if due && std::mem::take(&mut self.shrink_next) && measure.flows > self.least {
            // If a quarter does as well, half is enough.
            self.start(measure.flows / 4, measure, now);
        } else if self.most == 1 && (collapsed || (due && measure.rate < CRAWL)) {
            // Only a rival can show that a lone flow is slow. The better of the two stays.
            self.start(2, measure, now);
        } else if due || collapsed || at_the_cap {
            let started = self.try_more(measure, survey, now);
            if due && !started {
                self.conclude(measure.flows, now);
            }
        }
    }

    fn judge(&mut self, baseline: Measure, result: Measure, survey: &mut Survey<impl Host>, now: Time) {
        if result.flows < baseline.flows {
            let harmless = result.throughput() >= baseline.throughput() * HARMLESS_LOSS;
            self.cap = self.cap.filter(|_| result.flows > self.least || !harmless).map(|_| result.rate);
            return self.rest_with(if harmless { baseline.flows / 2 } else { baseline.flows }, now);
        }
        // Held to the cap too, or comms would take turns to outbid each other for a full link.
        let full_rate = self
            .cap
            .filter(|_| baseline.flows >= FEW_FLOWS)
            .map_or(baseline.rate, |cap| cap.max(baseline.rate));
        let gained = result.throughput() > baseline.throughput() * WORTHWHILE_GAIN;
        let capped = result.rate >= full_rate * RATE_HELD && result.needs_all_flows();
        if capped || (result.small && gained) {
            if capped && (result.flows <= FEW_FLOWS || self.cap.is_none()) {
                // The lower figure, since new flows start with a burst.
                self.cap = Some(self.cap.map_or(result.rate, |cap| cap.min(result.rate)));
            }
            self.rest = FIRST_REST;
            if !self.try_more(result, survey, now) {
                self.rest_with(result.flows, now);
            }
        } else if gained || self.cap.is_some() {
            let needed = (result.throughput() / full_rate.max(1.0)).ceil() as usize;
            let spares = needed.min(FEW_FLOWS).max(needed / 2);
            self.conclude(needed.saturating_add(spares).clamp(baseline.flows, result.flows), now);
        } else {
            self.conclude(baseline.flows, now);
        }
    }

    fn try_more(&mut self, baseline: Measure, survey: &mut Survey<impl Host>, now: Time) -> bool {
        let goal = (2 * self.wanted).max(if self.cap.is_some() { FEW_FLOWS } else { 0 }).min(self.most);
        let more = goal.saturating_sub(self.wanted).min(survey.spare_flows().max(0) as usize);

        // A few small messages take turns on many flows, and can use up the cap of each.
        let limited = if baseline.small { !baseline.quick } else { baseline.needs_all_flows() };
        let worthwhile = more > 0 && limited && !survey.is_cpu_bound(baseline.rate);
        if worthwhile {
            self.start(self.wanted + more, baseline, now);
        }
        worthwhile
    }

    fn start(&mut self, flows: usize, baseline: Measure, now: Time) {
        self.wanted = flows.max(self.least);
        // A collapse is tried once. One that is put off for a busy core is looked at again.
        self.peak = baseline.rate;
        self.phase = Phase::Settling { baseline, until: now + SETTLE_LIMIT };
    }

    /// Ends a search for more flows.
    fn conclude(&mut self, flows: usize, now: Time) {
        self.shrink_next = self.rest >= SHRINK_FROM_REST;
        self.rest_with(flows, now);
    }

    fn rest_with(&mut self, flows: usize, now: Time) {
        self.wanted = flows.clamp(self.least, self.most);
        self.phase = Phase::Resting { until: now + self.rest };
        self.rest = (self.rest * REST_GROWTH).min(LONGEST_REST);
    }
}
