//! What a process's comms on one interface decide together: how many flows each may use, and dial.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::capacity::{Capacity, DIVERSITY, Direction, Reading, TRIAL_EPOCHS, Traffic};
use super::rate::{EPOCH_BYTES, SMOOTHING};
use crate::protocol::backoff::{Backoff, TokenBucket};
use crate::protocol::host::{Host, Time};
use crate::sync::lock;

/// Paths are taken to differ, or no longer to, when spare flows have said so by this majority.
const MAJORITY: i32 = 3;
/// Dials that a comm could do without are limited to this many a second, and twice as many at once.
const DIALS_PER_SECOND: u32 = 64;

/// Shared by the comms that a process has on one interface.
#[derive(Debug, Default)]
pub struct FlowBudget {
    delivered: AtomicU64,
    interface: Mutex<Interface>,
}

/// What a comm has seen since its last report.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Report {
    /// The highest sustained rate of a flow.
    pub fastest: f64,
    /// New flows that met a standing queue, and those that did not.
    pub queued: u32,
    pub unqueued: u32,
    /// Chunks wait for TCP for longer than they travel, so more flows might help.
    pub backlogged: bool,
    /// Spare flows that found a free path, less those that met a queue.
    pub votes: i32,
}

/// A comm's part of the budget, and what it knows of the interface.
#[derive(Debug, Default)]
pub(super) struct Share {
    /// 0 until the comm has first been busy.
    pub flows: usize,
    /// What the interface is carrying, as a share of its peak; `None` until it has one.
    pub utilization: Option<f64>,
    /// Whether more flows than one are known to help.
    pub is_multipath: bool,
    pub is_trial_due: bool,
    pub peak_rate: f64,
    /// How many comms are busy when this one is. It falls slowly, or the last comm of each
    /// all-to-all would dial the whole budget.
    rivals: f64,
    /// The flows that the interface counts as at work for it.
    working: usize,
}

#[derive(Debug, Default)]
struct Interface {
    capacity: Capacity,
    busy_comms: usize,
    working_flows: usize,
    /// Runs only while a comm is busy.
    clock: Duration,
    ticked_at: Time,
    readings: [Reading; 2],
    /// The kernel's count of bytes sent, at the last reading.
    counter: Option<u64>,
    utilization: Option<f64>,
    paths_differ: bool,
    votes: i32,
    next_spare: Backoff,
    dials: TokenBucket<{ 2 * DIALS_PER_SECOND as u64 }>,
    dials_earned: u64,
}

impl FlowBudget {
    pub(super) fn handle_delivered(&self, bytes: u64) {
        self.delivered.fetch_add(bytes, Relaxed);
    }

    /// Notes how many flows a comm has at work; 0 when it is not busy.
    pub(super) fn set_working(&self, share: &mut Share, working: usize, now: Time) {
        if working != share.working {
            let mut interface = lock(&self.interface);
            interface.tick(now);
            interface.busy_comms =
                interface.busy_comms + usize::from(working > 0) - usize::from(share.is_busy());
            interface.working_flows = interface.working_flows + working - share.working;
            share.working = working;
        }
    }

    /// Takes a busy comm's report, and brings its share up to date.
    pub(super) fn update(
        &self,
        share: &mut Share,
        report: Report,
        rails: usize,
        epoch: Duration,
        host: &impl Host,
        now: Time,
    ) {
        let interface = &mut *lock(&self.interface);
        interface.tick(now);
        interface.capacity.peak_flow = interface.capacity.peak_flow.max(report.fastest);
        interface.capacity.handle_new_flows(report.queued, report.unqueued);
        interface.count_votes(report.votes, epoch, now);
        if let Some(reading) = interface.read(self.delivered.load(Relaxed), epoch, host) {
            let wants_more = report.backlogged && !host.cpu_bound();
            if interface.capacity.handle_reading(reading, epoch, interface.working_flows, wants_more) {
                // A trial's own flows have crowded the paths.
                interface.votes /= 2;
            }
        }
        interface.allot(share, rails);
    }

    /// Spares that meet queues make the whole interface wait, since its comms share their destinations' fate.
    pub(super) fn may_try_spare(&self, epoch: Duration, now: Time) -> bool {
        let not_before = &mut lock(&self.interface).next_spare.not_before;
        now >= *not_before && {
            *not_before = now + epoch;
            true
        }
    }

    pub(super) fn may_dial(&self, now: Time) -> bool {
        let mut interface = lock(&self.interface);
        let tokens = (now * DIALS_PER_SECOND).as_secs().saturating_sub(interface.dials_earned);
        interface.dials_earned += tokens;
        interface.dials.fill(tokens);
        interface.dials.take(1)
    }
}

impl Interface {
    fn tick(&mut self, now: Time) {
        let elapsed = now.saturating_sub(self.ticked_at);
        self.ticked_at += elapsed;
        if self.busy_comms > 0 {
            self.clock += elapsed;
        }
    }

    fn count_votes(&mut self, votes: i32, epoch: Duration, now: Time) {
        match votes.signum() {
            -1 => self.next_spare.wait(epoch * TRIAL_EPOCHS, now),
            1 => self.next_spare.relent(),
            _ => {}
        }
        self.votes = (self.votes + votes).clamp(-MAJORITY, MAJORITY);
        if self.votes.abs() == MAJORITY {
            self.paths_differ = self.votes > 0;
        }
    }

    /// Two readings span an epoch, and enough bytes that one segment more or less hardly counts.
    fn read(&mut self, delivered: u64, epoch: Duration, host: &impl Host) -> Option<Reading> {
        let ([before, last], peak) = (self.readings, self.capacity.peak().all);
        let span = 2 * (self.clock - last.clock);
        if span < epoch || (self.utilization.is_some() && span.as_secs_f64() * peak < EPOCH_BYTES as f64) {
            return None;
        }
        let (own, counter) = (delivered as f64, host.interface_bytes());
        let sent = counter.zip(std::mem::replace(&mut self.counter, counter));
        let sent = sent.map_or(own - last.bytes.own, |(now, before)| now.saturating_sub(before) as f64);
        let reading = Reading { clock: self.clock, bytes: Traffic { own, all: last.bytes.all + sent } };
        self.readings = [last, reading];
        self.utilization = (peak > 0.0).then(|| reading.rates_since(before).all / peak);
        Some(reading)
    }

    fn allot(&self, share: &mut Share, rails: usize) {
        let capacity = &self.capacity;
        let budget = match (capacity.flows_are_the_limit, self.paths_differ) {
            (true, _) => capacity.flows(self.paths_differ),
            (false, true) => capacity.flows(self.paths_differ).min(DIVERSITY),
            (false, false) => 0.0,
        };
        share.rivals = (share.rivals * (1.0 - SMOOTHING.powi(3))).max(self.busy_comms as f64).max(1.0);
        let flows = ((budget / share.rivals).round() as usize).max(rails);
        share.flows = match capacity.trial() {
            None => flows,
            Some(Direction::More) => (2 * flows).max((DIVERSITY / 2.0 / share.rivals) as usize),
            Some(Direction::Fewer) => rails,
        };
        share.is_multipath = capacity.flows_are_the_limit || self.paths_differ;
        share.is_trial_due = capacity.is_trial_due(self.clock);
        (share.utilization, share.peak_rate) = (self.utilization, capacity.peak_flow);
    }
}

impl Share {
    pub fn is_busy(&self) -> bool {
        self.working > 0
    }
}
