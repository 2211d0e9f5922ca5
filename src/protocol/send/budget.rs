//! How many flows an interface should have, for all of a process's comms together.
//!
//! As BBR sizes a window from two extremes, this sizes the budget from the most that the interface
//! has carried and the most that one flow has. Until flows prove to be the limit there is no budget,
//! and each comm is one TCP connection. Now and then a trial doubles the flows, to find out.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::rate::{EPOCH_BYTES, SMOOTHING};
use crate::protocol::backoff::{Backoff, TokenBucket};
use crate::protocol::host::{Host, Time};
use crate::sync::lock;

/// A rate has grown if by this factor, which is BBR's test for a pipe that is not yet full.
const GAIN: f64 = 1.25;
/// The budget is this many times the flows that just fill the link. Hashed paths collide, and
/// the rest absorb the chunks of a flow that falls behind.
const HEADROOM: f64 = 2.5;
/// A trial lasts this many epochs: for its flows to open, to leave slow start, and two to measure.
const TRIAL_EPOCHS: u32 = 4;
/// Dials that a comm could do without are limited to this many a second, and twice as many at once.
const DIALS_PER_SECOND: u32 = 32;

/// Shared by the comms that a process has on one interface.
#[derive(Debug, Default)]
pub struct FlowBudget {
    delivered: AtomicU64,
    model: Mutex<Model>,
}

/// What a comm has seen since its last report.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Report {
    /// The highest sustained rate of a flow.
    pub fastest: f64,
    /// Whether every new flow met a standing queue; `None` if there was no new flow.
    pub queued: Option<bool>,
}

/// A comm's part of the budget.
#[derive(Debug, Default)]
pub(super) struct Share {
    pub flows: usize,
    pub peak_rate: f64,
    /// How many comms are busy when this one is. It falls slowly, or the last comm of each
    /// all-to-all would dial the whole budget.
    rivals: f64,
    /// The flows that the model counts as at work for it.
    working: usize,
}

/// Bytes a second over an epoch.
#[derive(Clone, Copy, Debug, Default)]
struct Rates {
    own: f64,
    /// Of other processes on the interface, if it was asked and told.
    others: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Mark {
    clock: Duration,
    delivered: u64,
    flow_seconds: f64,
    interface_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
struct Trial {
    baseline: Rates,
    flows: f64,
    epochs: u32,
    queued: Option<bool>,
}

#[derive(Debug, Default)]
struct Model {
    busy: usize,
    working: usize,
    /// Runs only while a comm is busy, so that what was learnt outlasts a compute gap.
    clock: Duration,
    flow_seconds: f64,
    ticked_at: Time,
    /// The starts of the epoch before this one, and of this one.
    marks: [Mark; 2],
    last: Rates,
    /// The highest sustained total before the last trial, and since.
    peak_total: [f64; 2],
    peak_flow: f64,
    flows_are_the_limit: bool,
    trial: Option<Trial>,
    next_trial: Backoff,
    dials: TokenBucket<{ 2 * DIALS_PER_SECOND as u64 }>,
    dials_filled: u64,
}

impl FlowBudget {
    pub(super) fn handle_delivered(&self, bytes: u64) {
        self.delivered.fetch_add(bytes, Relaxed);
    }

    /// Notes how many flows a comm has at work; 0 when it is not busy.
    pub(super) fn set_working(&self, share: &mut Share, working: usize, now: Time) {
        if working != share.working {
            let mut model = lock(&self.model);
            model.tick(now);
            model.busy = model.busy + usize::from(working > 0) - usize::from(share.working > 0);
            model.working = model.working + working - share.working;
            share.working = working;
        }
    }

    /// Takes a busy comm's report, and brings its share up to date.
    pub(super) fn update(
        &self,
        share: &mut Share,
        report: Report,
        epoch: Duration,
        host: &impl Host,
        now: Time,
    ) {
        let mut model = lock(&self.model);
        model.tick(now);
        model.peak_flow = model.peak_flow.max(report.fastest);
        if let (Some(trial), Some(queued)) = (&mut model.trial, report.queued) {
            trial.queued = Some(queued && trial.queued.unwrap_or(true));
        }
        model.end_epoch(self.delivered.load(Relaxed), epoch, host);
        share.rivals = (share.rivals * (1.0 - SMOOTHING * SMOOTHING)).max(model.busy as f64).max(1.0);
        let budget = if model.flows_are_the_limit { HEADROOM * model.flows_to_fill() } else { 0.0 };
        let flows = ((budget / share.rivals).round() as usize).max(1);
        (share.flows, share.peak_rate) = (flows << u32::from(model.trial.is_some()), model.peak_flow);
    }

    /// Whether the interface carries half of what it can. A slow comm is then only waiting its turn.
    pub(super) fn is_well_used(&self, now: Time) -> bool {
        let mut model = lock(&self.model);
        model.tick(now);
        let bytes = (self.delivered.load(Relaxed) - model.marks[0].delivered) as f64;
        model.peak() > 0.0 && 2.0 * bytes >= model.peak() * (model.clock - model.marks[0].clock).as_secs_f64()
    }

    pub(super) fn may_dial(&self, now: Time) -> bool {
        let (mut model, earned) = (lock(&self.model), (now * DIALS_PER_SECOND).as_secs());
        let tokens = earned.saturating_sub(model.dials_filled);
        model.dials_filled += tokens;
        model.dials.fill(tokens);
        model.dials.take(1)
    }
}

impl Model {
    fn tick(&mut self, now: Time) {
        let elapsed = now.saturating_sub(self.ticked_at);
        self.ticked_at += elapsed;
        if self.busy > 0 {
            self.clock += elapsed;
            self.flow_seconds += self.working as f64 * elapsed.as_secs_f64();
        }
    }

    fn peak(&self) -> f64 {
        self.peak_total[0].max(self.peak_total[1])
    }

    fn flows_to_fill(&self) -> f64 {
        if self.peak_flow > 0.0 { self.peak() / self.peak_flow } else { 0.0 }
    }

    fn end_epoch(&mut self, delivered: u64, epoch: Duration, host: &impl Host) {
        let start = self.marks[1];
        let (elapsed, bytes) = (self.clock - start.clock, delivered - start.delivered);
        if elapsed < epoch || bytes < EPOCH_BYTES * self.working.max(4) as u64 / 2 {
            return;
        }
        let seconds = elapsed.as_secs_f64();
        let wants_trial =
            self.trial.is_some() || (self.clock >= self.next_trial.not_before && !host.cpu_bound());
        let interface_bytes = wants_trial.then(|| host.interface_bytes()).flatten();
        self.marks =
            [start, Mark { clock: self.clock, delivered, flow_seconds: self.flow_seconds, interface_bytes }];
        // A counter that shows less than this process has sent is one that the NIC seldom updates.
        let all =
            interface_bytes.zip(start.interface_bytes).map(|(end, start)| end.saturating_sub(start) as f64);
        let others =
            all.filter(|all| all * 2.0 >= bytes as f64).map(|all| (all - bytes as f64).max(0.0) / seconds);
        let rates = Rates { own: bytes as f64 / seconds, others };
        let last = std::mem::replace(&mut self.last, rates);
        let sustained = Rates { own: rates.own.min(last.own), others };
        let flows = (self.flow_seconds - start.flow_seconds) / seconds;
        if std::env::var_os("XLOG").is_some() {
            eprintln!(
                "[{}] clock {:?} own {:.0} others {:?} flows {flows:.1} busy {} peak {:.0} pf {:.0} lim {} cpu {} trial {:?}",
                std::process::id(),
                self.clock,
                rates.own / 125e3,
                others.map(|o| (o / 125e3) as u64),
                self.busy,
                self.peak() / 125e3,
                self.peak_flow / 125e3,
                self.flows_are_the_limit,
                host.cpu_bound(),
                self.trial.map(|t| (t.epochs, t.queued))
            );
        }
        match self.trial.take() {
            Some(trial) => self.judge(trial, sustained, epoch),
            None => {
                self.peak_total[1] = self.peak_total[1].max(sustained.own);
                // Few flows were at work, and they did not take up the room that the others left.
                self.flows_are_the_limit |=
                    2.0 * flows <= self.flows_to_fill() && rates.own * GAIN < self.peak();
                // A trial waits for TCP to leave slow start, and for the interface's counter.
                let is_level = rates.own < last.own * GAIN;
                if wants_trial && is_level && interface_bytes.is_some() == start.interface_bytes.is_some() {
                    let baseline = Rates { own: self.peak_total[1].max(rates.own), others };
                    self.trial = Some(Trial { baseline, flows, epochs: 0, queued: None });
                }
            }
        }
    }

    /// More flows always win a larger share of a shared queue, so a gain counts only if it was not
    /// taken from this host's other ranks, nor from other hosts at a queue that new flows meet too.
    fn judge(&mut self, trial: Trial, result: Rates, epoch: Duration) {
        let Trial { baseline, flows, epochs, queued } = trial;
        let taken = baseline.others.zip(result.others).map_or(0.0, |(before, after)| before - after);
        if result.own >= baseline.own * GAIN
            && 2.0 * taken < result.own - baseline.own
            && queued != Some(true)
        {
            (self.flows_are_the_limit, self.peak_flow) = (true, baseline.own / flows);
            (self.peak_total, self.next_trial) = ([result.own; 2], Backoff::default());
        } else if epochs + 1 < TRIAL_EPOCHS && queued != Some(true) {
            return self.trial = Some(Trial { epochs: epochs + 1, ..trial });
        } else {
            self.peak_total = [self.peak_total[1], 0.0];
            self.next_trial.wait(epoch * TRIAL_EPOCHS * 8, self.clock);
        }
        self.next_trial.wait(epoch * TRIAL_EPOCHS * 8, self.clock);
    }
}

impl Share {
    pub fn is_busy(&self) -> bool {
        self.working > 0
    }
}
