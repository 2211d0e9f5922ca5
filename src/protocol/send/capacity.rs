//! How many flows it takes to fill an interface.
//!
//! As BBR sizes a window from two extremes, this divides the most that the interface has carried by
//! the most that one flow has. Until flows prove to be the limit the answer is "one for each comm".
//! Now and then a trial doubles the flows, to find out.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::rate::EPOCH_BYTES;
use crate::protocol::backoff::Backoff;

/// A rate has grown if by this factor, which is BBR's test for a pipe that is not yet full.
pub(super) const GAIN: f64 = 1.25;
/// The budget lies between these multiples of the flows that just fill the link. The rest absorb the
/// chunks of a flow that falls behind.
const HEADROOM: RangeInclusive<f64> = 2.0..=4.0;
/// Where flows share paths it is this many within that, which leave few of eight or so paths unused.
pub(super) const DIVERSITY: f64 = 20.0;
/// A trial lasts this many epochs: for its flows to open, to leave slow start, and two to measure.
pub(super) const TRIAL_EPOCHS: u32 = 4;
/// The first pause between trials is this many times as long as one, which bounds their cost.
const TRIAL_PAUSE: u32 = 8;

/// Bytes, or bytes a second.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traffic {
    /// What this process's peers have acknowledged.
    pub own: f64,
    /// What the interface has sent, for all processes.
    pub all: f64,
}

/// Running totals. The clock runs only while a comm is busy, so what was learnt outlasts a compute gap.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reading {
    pub clock: Duration,
    pub bytes: Traffic,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Direction {
    #[default]
    More,
    /// Back to one flow a comm, since a peer that stalled can feign a gain.
    Fewer,
}

#[derive(Clone, Copy, Debug, Default)]
struct Trial {
    direction: Direction,
    epochs: u32,
    /// The most flows that were at work in it.
    flows: usize,
    /// New flows that met a standing queue, and those that did not.
    queued: u32,
    unqueued: u32,
}

#[derive(Debug, Default)]
pub(super) struct Capacity {
    /// The starts of the epoch before this one, and of this one.
    starts: [Reading; 2],
    last_epoch: Traffic,
    /// The highest rates that lasted two epochs: up to the start of the last trial, and since.
    baseline: Traffic,
    recent: Traffic,
    pub peak_flow: f64,
    pub flows_are_the_limit: bool,
    /// Some of a trial's new flows met a queue and some did not, as on hashed paths.
    flows_collide: bool,
    trial: Option<Trial>,
    next_direction: Direction,
    next_trial: Backoff,
}

impl Traffic {
    fn max(self, other: Self) -> Self {
        Self { own: self.own.max(other.own), all: self.all.max(other.all) }
    }

    /// More flows always win a larger share of a shared NIC, so most of a gain must be the NIC's too.
    fn beats(self, baseline: Self) -> bool {
        self.own >= baseline.own * GAIN && 2.0 * (self.all - baseline.all) >= self.own - baseline.own
    }
}

impl Reading {
    pub fn rates_since(self, start: Self) -> Traffic {
        let seconds = (self.clock - start.clock).as_secs_f64();
        let all = (self.bytes.all - start.bytes.all) / seconds;
        // Acknowledgements come in bunches, but no more can have arrived than left.
        Traffic { own: all.min((self.bytes.own - start.bytes.own) / seconds), all }
    }
}

impl Trial {
    /// New flows that nearly all meet a queue take their rate from other hosts.
    fn met_a_shared_queue(&self) -> bool {
        self.queued > 3 * self.unqueued
    }
}

impl Capacity {
    pub fn peak(&self) -> Traffic {
        if self.trial.is_some() { self.baseline } else { self.baseline.max(self.recent) }
    }

    /// The flows that the interface should have, if more than one for each comm help.
    pub fn flows(&self, paths_differ: bool) -> f64 {
        let needed = if self.peak_flow > 0.0 { self.peak().own / self.peak_flow } else { 0.0 };
        let wanted = if paths_differ || self.flows_collide { DIVERSITY } else { 0.0 };
        wanted.clamp(needed * HEADROOM.start(), needed * HEADROOM.end())
    }

    pub fn trial(&self) -> Option<Direction> {
        self.trial.map(|trial| trial.direction)
    }

    pub fn is_trial_due(&self, clock: Duration) -> bool {
        clock >= self.next_trial.not_before
    }

    pub fn handle_new_flows(&mut self, queued: u32, unqueued: u32) {
        if let Some(trial) = &mut self.trial {
            trial.queued += queued;
            trial.unqueued += unqueued;
        }
    }

    /// Ends the epoch, if it is long enough and each of the `working` flows has had its turn in it.
    /// Returns whether a trial has ended.
    pub fn handle_reading(
        &mut self,
        end: Reading,
        epoch: Duration,
        working: usize,
        wants_more: bool,
    ) -> bool {
        let [before, start] = self.starts;
        let least_bytes = (2 * EPOCH_BYTES).max(working as u64 * EPOCH_BYTES / 2);
        if end.clock - start.clock < epoch || end.bytes.own - start.bytes.own < least_bytes as f64 {
            return false;
        }
        self.starts = [start, end];
        let previous = std::mem::replace(&mut self.last_epoch, end.rates_since(start));
        match self.trial {
            // The first epoch of fewer flows still carries what the many were given.
            Some(Trial { direction: Direction::Fewer, epochs: 0, .. }) => {}
            Some(Trial { direction: Direction::Fewer, epochs: 1, .. }) => self.recent = self.last_epoch,
            _ => self.recent = self.recent.max(end.rates_since(before)),
        }
        if let Some(trial) = self.trial.take() {
            let trial = Trial { epochs: trial.epochs + 1, flows: trial.flows.max(working), ..trial };
            self.judge(trial, end.clock - start.clock, end.clock);
            return self.trial.is_none();
        }
        let is_check = self.next_direction == Direction::Fewer;
        let in_slow_start = self.last_epoch.all >= previous.all * GAIN;
        if self.is_trial_due(end.clock) && (wants_more || is_check) && !in_slow_start {
            self.trial =
                Some(Trial { direction: std::mem::take(&mut self.next_direction), ..Trial::default() });
            self.baseline =
                std::mem::take(&mut self.recent).max(if is_check { self.baseline } else { self.last_epoch });
        }
        false
    }

    fn judge(&mut self, trial: Trial, epoch: Duration, clock: Duration) {
        let (is_check, is_shared) = (trial.direction == Direction::Fewer, trial.met_a_shared_queue());
        let gained = !is_check && !is_shared && trial.epochs > 1 && self.recent.beats(self.baseline);
        self.flows_collide |= trial.queued > 0 && !is_shared;
        if gained {
            // The budget must cover the flows that have just paid off, whatever one once carried.
            let most = self.recent.own * HEADROOM.start() / trial.flows as f64;
            self.peak_flow = if self.peak_flow > 0.0 { self.peak_flow.min(most) } else { most };
            if !std::mem::replace(&mut self.flows_are_the_limit, true) {
                self.next_direction = Direction::Fewer;
            }
            (self.baseline, self.next_trial) = (self.recent, Backoff::default());
        } else if !is_shared && trial.epochs < TRIAL_EPOCHS - u32::from(is_check) {
            return self.trial = Some(trial);
        } else if is_check {
            self.flows_are_the_limit = self.baseline.own >= self.recent.own * GAIN;
        }
        self.recent = Traffic::default();
        let is_settled = self.flows_are_the_limit && !gained && !is_check;
        self.next_trial
            .wait(if is_settled { Backoff::LONGEST } else { epoch * TRIAL_EPOCHS * TRIAL_PAUSE }, clock);
    }
}
