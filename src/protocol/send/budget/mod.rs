//! What a process's comms on one interface decide together: how many flows each may use, dial and resend on.
//!
//! Too few flows can cost most of a link, and too many only a little, so an interface starts with many. As
//! BBR sizes a window from two measurements, it then divides what it carries on many flows by what one flow
//! carries when there are few. Both are rates while there is work, so each rank measures them alone, however
//! slowly its neighbours feed it. Receivers say how many comms converge on them, which keeps an incast to the
//! same budget.

mod history;

#[cfg(test)]
mod tests;

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use self::history::{EPOCHS, Epoch, History};
use super::rate::SMOOTHING;
use crate::protocol::backoff::{Backoff, TokenBucket};
use crate::protocol::host::Time;
use crate::sync::lock;

/// Dials that a comm could do without are limited to this many a second, and twice as many at once.
const DIALS_PER_SECOND: u32 = 64;
/// Each byte of a resend is paid for by this many that were delivered...
const DELIVERED_PER_RESENT: u64 = 8;
/// ...and this many can be saved up: NCCL's window on a channel.
const RESEND_BURST: u64 = 4 << 20;
/// Longer than a crowded comm goes between one new flow and the next.
const CROWDED_FOR: Duration = Duration::from_secs(2);
/// Many flows are at first this many, which fills a link under the caps of the large clouds...
const FIRST_FLOWS: f64 = 16.0;
/// ...and then at least half as many, and this many for each that is needed. The rest find out whether more
/// would pay, and fill the paths that hashing left empty.
const HEADROOM: f64 = 2.0;
/// Few flows are this many for each thread that is writing, up to one for each that could. A chunk also travels, is
/// read and waits for threads, and each takes about as long. More flows would only wake more threads.
const FLOWS_PER_WRITER: f64 = 4.0;
/// A rate is measured over at least this many bytes, which is several times a shaper's burst...
const EPOCH_BYTES: f64 = (1 << 20) as f64;
/// ...this many round trips, and this long.
const EPOCH_ROUND_TRIPS: u32 = 2;
const EPOCH_TIME: Duration = Duration::from_millis(2);
/// A busy comm reports at every review. After this long without one, it was this process that stood still.
const PAUSED_AFTER: Duration = Duration::from_millis(20);
/// The first probe comes once TCP's slow start has left the mean. So does the one after a change of mind, since
/// it may have been the network that changed.
const FIRST_SPELL: usize = 2 * EPOCHS;
/// After a probe that changed nothing, the next steady spell is this many times as long.
const SPELL_GROWTH: usize = 4;
/// A probe with few flows costs more than one with many, and this many epochs keep that to a few percent.
const SHORTEST_SPELL_WITH_MANY: usize = 256;
const LONGEST_SPELL: usize = 1 << 14;
/// The peak halves in some seventy epochs, so that flows which have all turned slow are still seen to be.
const PEAK_KEPT: f64 = 0.99;
/// Few flows are enough if many carry less than this much more.
const LEAST_GAIN: f64 = 1.1;
/// A gain is clear once it exceeds that by this many standard deviations of an epoch, over the probe's epochs, since
/// a training step's phases differ threefold.
const CLEAR_LEAD: f64 = 3.0;
/// Bytes are queueing when they take this much longer than the path, which is more than two threads add.
const QUEUEING: Duration = Duration::from_micros(200);

/// Shared by the comms that a process has on one interface.
#[derive(Debug, Default)]
pub struct FlowBudget {
    interface: Mutex<Interface>,
    /// The comms on which large messages are due to arrive.
    busy_receivers: AtomicUsize,
}

/// A comm's part of the budget, and what it knows of the interface.
#[derive(Debug, Default)]
pub(super) struct Share {
    /// 0 until the comm has first delivered something large.
    pub flows: usize,
    /// Its part of the process's threads.
    pub threads: usize,
    /// What the interface is carrying, as a share of what it can; `None` until that is known.
    pub utilization: Option<f64>,
    /// The interface's peak rate, if its flows hold more than their paths do, so that bytes are queueing.
    pub queueing_rate: Option<f64>,
    /// The share of their time that the threads have lately spent writing.
    pub writing: f64,
    /// Whether resends or more flows are known to help on the interface.
    pub paths_differ: bool,
    /// What one flow can carry, in bytes a second.
    pub flow_rate: f64,
    /// How many comms are busy when this one is, at whichever of its ends has more.
    busy_comms: f64,
    /// What the interface counts for it; no flows when it is not busy.
    pub working: usize,
    backlog: u64,
}

/// What a comm has done since its last report, and what it is doing now.
#[derive(Clone, Copy, Debug)]
pub(super) struct Report {
    pub delivered: u64,
    /// The part of that which came from flows that no longer take chunks.
    pub leftover: u64,
    /// The time that its writes took.
    pub writing: Duration,
    /// Its flows that are at work, and the bytes that they hold.
    pub working: usize,
    pub backlog: u64,
    /// Of a frame, and TCP's shortest.
    pub round_trip: Duration,
    pub min_round_trip: Duration,
    /// The threads that may run its flows.
    pub threads: usize,
    /// What the interface needs whatever a probe finds.
    pub least_flows: usize,
    /// The busy comms that arrive at the receiver's interface.
    pub fan_in: usize,
}

#[derive(Debug, Default)]
struct Interface {
    busy_comms: usize,
    working_flows: usize,
    backlog: u64,
    ticked_at: Time,
    epoch: Epoch,
    /// Bytes that flows were given before their number last changed or the process paused, and that say nothing
    /// of the rate since.
    stale_bytes: u64,
    few: History,
    many: History,
    /// Bytes a second: the peaks of the interface and of one flow, which fade.
    link_rate: f64,
    flow_rate: f64,
    /// The most that one of many flows has carried since there were few, which may have met a passing congestion.
    proven_flow_rate: f64,
    /// The bytes that were delivered lately. They decay so that a full link keeps [`EPOCH_BYTES`].
    recent_bytes: f64,
    /// How many threads have been writing, on average over about [`EPOCH_TIME`] or an epoch's bytes.
    writers: f64,
    /// How many there were on many flows before the last probe. It fades slowly, since that may have met a lull.
    past_writers: f64,
    needs_few: bool,
    /// The last resend was useful, and the last probe found many flows clearly better.
    paths_differ: bool,
    many_help: bool,
    is_probing: bool,
    /// Epochs in the present probe or steady spell, and the length of the last steady one.
    age: usize,
    spell: usize,
    next_spare: Backoff,
    dials: TokenBucket<{ 2 * DIALS_PER_SECOND as u64 }>,
    dials_earned: u64,
    crowded_until: Time,
    resends: TokenBucket<RESEND_BURST>,
}

impl FlowBudget {
    /// Takes a comm's report, and brings its share up to date.
    pub(super) fn update(&self, share: &mut Share, report: Report, now: Time) {
        let interface = &mut *lock(&self.interface);
        interface.measure(&report, now);
        interface.resends.fill(report.delivered / DELIVERED_PER_RESENT);
        if report.delivered > 0 {
            interface.allot(share, &report);
        }
        share.utilization = (interface.link_rate > 0.0).then(|| interface.recent_bytes / EPOCH_BYTES);
        interface.busy_comms =
            interface.busy_comms + usize::from(report.working > 0) - usize::from(share.working > 0);
        interface.working_flows = interface.working_flows + report.working - share.working;
        interface.backlog = interface.backlog + report.backlog - share.backlog;
        (share.working, share.backlog) = (report.working, report.backlog);
        let in_flight = interface.link_rate * (report.min_round_trip + QUEUEING).as_secs_f64();
        share.queueing_rate =
            Some(interface.link_rate).filter(|&rate| rate > 0.0 && interface.backlog as f64 > in_flight);
        share.writing = interface.writers / report.threads as f64;
        share.paths_differ = interface.paths_differ || interface.many_help;
    }

    /// Counts a receiver as busy or no longer so.
    pub(in crate::protocol) fn count_receiver(&self, is_busy: bool) {
        if is_busy {
            self.busy_receivers.fetch_add(1, Relaxed)
        } else {
            self.busy_receivers.fetch_sub(1, Relaxed)
        };
    }

    pub(in crate::protocol) fn fan_in(&self) -> usize {
        self.busy_receivers.load(Relaxed)
    }

    /// Spares that meet queues make the whole interface wait, since its comms share their destinations' fate.
    pub(super) fn handle_spare(&self, met_queue: bool, patience: Duration, now: Time) {
        let backoff = &mut lock(&self.interface).next_spare;
        if met_queue { backoff.wait(patience, now) } else { backoff.halve() }
    }

    pub(super) fn may_try_spare(&self, gap: Duration, now: Time) -> bool {
        let not_before = &mut lock(&self.interface).next_spare.not_before;
        let is_due = now >= *not_before;
        if is_due {
            *not_before = now + gap;
        }
        is_due
    }

    pub(super) fn handle_resend(&self, was_useful: bool) {
        lock(&self.interface).paths_differ = was_useful;
    }

    /// Notes that a new flow met a standing queue.
    pub(super) fn handle_queue(&self, now: Time) {
        lock(&self.interface).crowded_until = now + CROWDED_FOR;
    }

    /// A silent flow's chunks are resent at any cost, unless it may only have been crowded out.
    pub(super) fn may_resend(&self, bytes: u64, is_silent: bool, now: Time) -> bool {
        let mut interface = lock(&self.interface);
        (is_silent && now >= interface.crowded_until) || interface.resends.take(bytes)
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
    fn has_many(&self) -> bool {
        self.needs_few == self.is_probing
    }

    fn measure(&mut self, report: &Report, now: Time) {
        let elapsed = now.saturating_sub(self.ticked_at);
        self.ticked_at += elapsed;
        let was_paused = self.busy_comms > 0 && elapsed > PAUSED_AFTER + 4 * report.round_trip;
        if was_paused {
            self.stale_bytes = self.backlog;
        }
        let seconds = if self.busy_comms > 0 && !was_paused { elapsed.as_secs_f64() } else { 0.0 };
        self.recent_bytes *= (-seconds * self.link_rate / EPOCH_BYTES).exp();
        self.recent_bytes += report.delivered as f64;
        let memory = (EPOCH_BYTES / self.link_rate.max(EPOCH_BYTES)).max(EPOCH_TIME.as_secs_f64());
        self.writers = self.writers * (-seconds / memory).exp() + report.writing.as_secs_f64() / memory;
        if self.stale_bytes > 0 {
            self.stale_bytes = self.stale_bytes.saturating_sub(report.delivered);
            return;
        }
        self.epoch.bytes += report.delivered as f64;
        self.epoch.leftover += if self.has_many() { 0.0 } else { report.leftover as f64 };
        self.epoch.seconds += seconds;
        self.epoch.writing_seconds += report.writing.as_secs_f64();
        self.epoch.flow_seconds += seconds * self.working_flows as f64;
        let shortest = (EPOCH_ROUND_TRIPS * report.round_trip).max(EPOCH_TIME);
        if self.epoch.bytes >= EPOCH_BYTES
            && self.epoch.seconds >= shortest.as_secs_f64()
            && report.delivered > 0
        {
            self.end_epoch();
        }
    }

    fn end_epoch(&mut self) {
        let (epoch, had_many) = (std::mem::take(&mut self.epoch), self.has_many());
        if had_many { &mut self.many } else { &mut self.few }.push(epoch);
        let (few, many) = (self.few.rate(), self.many.rate());
        self.link_rate = (PEAK_KEPT * self.link_rate).max(if had_many { many } else { few });
        self.flow_rate =
            (PEAK_KEPT * self.flow_rate).max(if had_many { &self.many } else { &self.few }.flow_rate());
        self.proven_flow_rate = if had_many { self.proven_flow_rate } else { 0.0 }.max(self.many.flow_rate());
        self.age += 1;
        if self.is_probing {
            // What the flows' own number cannot explain is a change in the network. Many comms have a flow each anyway.
            let gain = (many / few).min(self.many.flows() / self.few.flows());
            // Noise falls as a probe goes on, and one that is clearly losing ends early.
            let is_clear = gain >= LEAST_GAIN * self.many.scatter().powf(CLEAR_LEAD / self.age as f64);
            if self.age < EPOCHS && (had_many || !is_clear) {
                return;
            }
            let needs_few = gain < LEAST_GAIN;
            self.many_help = is_clear;
            let is_unchanged = std::mem::replace(&mut self.needs_few, needs_few) == needs_few;
            let shortest = if needs_few { 0 } else { SHORTEST_SPELL_WITH_MANY };
            self.spell = if is_unchanged { (SPELL_GROWTH * self.spell).max(shortest) } else { FIRST_SPELL };
        } else if self.age >= self.spell.max(FIRST_SPELL) {
            if !had_many {
                self.past_writers = self.past_writers.max(self.many.writers()) / LEAST_GAIN;
            }
            *if had_many { &mut self.few } else { &mut self.many } = History::default();
        } else {
            return;
        }
        (self.is_probing, self.age, self.spell) = (!self.is_probing, 0, self.spell.min(LONGEST_SPELL));
        if self.has_many() != had_many {
            self.stale_bytes = self.backlog;
        }
    }

    fn allot(&self, share: &mut Share, report: &Report) {
        let busy = self.busy_comms.max(report.fan_in).max(1) as f64;
        share.busy_comms =
            if share.flows == 0 { busy } else { share.busy_comms + SMOOTHING * (busy - share.busy_comms) };
        // A peak may be a shaper's burst, so only a part of it is believed.
        let flow_rate = self.few.flow_rate().max(self.many.flow_rate()).max(self.proven_flow_rate / HEADROOM);
        let many = match self.few.count {
            0 => FIRST_FLOWS,
            _ => (HEADROOM * self.many.rate() / flow_rate).max(FIRST_FLOWS / 2.0),
        };
        // What was written on many flows still counts, or a cap on each of the few would make them ever fewer.
        let writers = self.few.writers().max(self.many.writers()).max(self.past_writers);
        let few = (FLOWS_PER_WRITER * writers).min(report.threads as f64).max(report.least_flows as f64);
        let flows = if self.has_many() { many.max(few) } else { few };
        let part = |whole: f64| (whole / share.busy_comms).round().max(1.0) as usize;
        (share.flows, share.threads) = (part(flows), part(report.threads as f64));
        share.flow_rate = self.flow_rate;
    }
}
