//! What a sender does at its timer: judges its flows, closes those that it can do without, and says what to dial.

use std::time::Duration;

use super::Sender;
use crate::protocol::flow::{Flow, Flows};
use crate::protocol::host::{Host, Region, Time};
use crate::protocol::limits::BULK;
use crate::protocol::send::outbox::Standing;
use crate::protocol::send::paths;
use crate::protocol::send::scheduler::MIN_CHUNK;
use crate::protocol::tally::Tally;
use crate::protocol::wire::frame::Frame;

/// An interface that carries this share of what it can has no room for resends.
const FULL: f64 = 0.8;
/// A standby flow is closed once the comm has worked for this long without it...
const UNUSED_AFTER: Duration = Duration::from_secs(1);
/// ...or, if it was a ping, once the liveness check has had time to put it to use...
const PING_UNUSED_AFTER: Duration = Duration::from_secs(2);
/// ...or the comm has rested for longer than any gap between training steps.
const IDLE_AFTER: Duration = Duration::from_secs(30);

impl<R: Region> Sender<R> {
    /// Whether the next review needs the kernel's word on the flows.
    pub fn needs_tcp_info(&self, flows: &Flows, now: Time) -> bool {
        let is_new = |flow: &Flow| flow.is_open() && flow.outbox.met_queue.is_none();
        self.spare.is_watching(self.utilization())
            || flows.iter().any(|flow| is_new(flow) || self.loss.is_late(flow, now))
    }

    fn utilization(&self) -> Option<f64> {
        self.share.utilization.filter(|_| self.share.working > 0)
    }

    /// Returns when to be called again.
    pub fn review(&mut self, flows: &mut Flows, host: &Host, tally: &mut Tally, now: Time) -> Option<Time> {
        self.read_tcp_info(flows, host, now);
        self.update_wanted(host, now);
        (0..self.rails).for_each(|rail| self.arrange(flows, rail));
        let utilization = self.utilization();
        let has_room = utilization.is_none_or(|share| share < FULL);
        self.loss.paths_differ = self.share.paths_differ || self.spare.has_found_path();
        self.loss.expected_rate = if has_room { self.share.flow_rate / 2.0 } else { 0.0 };
        let mut findings = self.loss.review(flows, &mut self.queue, host, has_room, now);
        self.in_doubt = findings.in_doubt && (has_room || findings.filler.is_some());
        self.is_held_up = findings.is_held_up;
        self.held_up_at = self.is_held_up.then_some(now).or(self.held_up_at);
        let may_try = || self.budget.may_try_spare(self.loss.probe_timeout(), now);
        if let Some(at) = self.spare.review(flows, host, utilization, may_try, self.loss.patience(), now) {
            findings.review_by(at);
        }
        self.close_replaced_flows(flows, host, tally, now);
        self.close_unused_flows(flows, host, now);
        self.count_stuck_flows(flows, now);
        self.make_room(flows);
        for rail in 0..self.rails {
            if paths::is_outdone(flows, rail) {
                self.close_untried_flows(flows, |flow| flow.rail == rail);
            }
            self.select(flows, rail);
        }
        self.review_return_flow(flows, now);
        if self.queue.has_undelivered() {
            // An acknowledgement may be lost with a flow.
            let asked_at = self.asked_at.unwrap_or(self.news_at);
            let due = self.loss.next_probe(self.news_at, asked_at, self.loss.probe_timeout());
            if now >= due {
                self.ask_for_news(flows, now);
            }
            self.is_receiver_late = flows.iter().any(|flow| flow.outbox.unanswered_since().is_some());
            findings.review_by(if now < due { due } else { now + self.loss.patience() });
        }
        if flows.iter().count() > self.rails {
            findings.review_by(now + UNUSED_AFTER);
        }
        let is_moving = self.scheduler.is_lone && now < self.moved_at + self.loss.probe_timeout();
        findings.next_review.filter(|_| !is_moving).or(is_moving.then(|| self.next_review(now)))
    }

    fn read_tcp_info(&mut self, flows: &mut Flows, host: &Host, now: Time) {
        self.path.update(host, self.loss.round_trip, now);
        while let Some((id, met_queue)) =
            paths::judge_new_flow(flows, host, self.path.shortest.filter(|_| self.rails == 1))
        {
            if met_queue {
                self.budget.handle_queue(now);
            }
            if self.spare.is_wanted() {
                self.budget.handle_spare(met_queue, self.loss.patience(), now);
            }
            if self.spare.handle_new_flow(id, met_queue) {
                flows.send(id, Frame::Probe { filler: MIN_CHUNK }, now);
                self.close_untried_flows(flows, |flow| flow.id != id);
            }
        }
        for (flow, tcp) in flows.iter_mut().filter_map(|flow| host.tcp(flow.id).map(|tcp| (flow, tcp))) {
            let before = std::mem::replace(&mut flow.tcp_acked, tcp.acked);
            if flow.outbox.backlog() >= BULK as u64
                && self.path_mtu.handle_acked(flow, tcp.acked.saturating_sub(before))
            {
                flow.silent = false;
            }
            self.is_loss_limited |= tcp.is_loss_limited && self.is_on_long_path();
        }
    }

    fn update_wanted(&mut self, host: &Host, now: Time) {
        self.threads = host.threads.max(1);
        let needs_few = self.is_idle(now) || host.spare_flows < 0;
        self.wanted =
            if needs_few { 1 } else { self.share.flows.clamp(1, self.max_flows.max(1)).div_ceil(self.rails) };
    }

    pub(super) fn arrange(&mut self, flows: &mut Flows, rail: usize) {
        paths::forget_stale_rates(flows, 2 * self.loss.patience());
        self.select(flows, rail);
        paths::share_typical_rate(flows, rail);
        self.loss.round_trip = paths::round_trip(flows).unwrap_or(self.loss.round_trip);
        self.scheduler.is_lone =
            self.wanted * self.rails == 1 && (self.share.flows > 0 || self.max_flows == 1);
        self.scheduler.round_trip = self.loss.round_trip;
        self.scheduler.threads = self.share.threads;
        self.scheduler.flow_rate = self.share.flow_rate;
    }

    fn select(&self, flows: &mut Flows, rail: usize) {
        paths::select(flows, rail, self.wanted, self.path_mtu.limit, self.return_flow);
    }

    /// Data that sticks on flow after flow is lost, though none of them is closed.
    fn count_stuck_flows(&mut self, flows: &Flows, now: Time) {
        let is_stuck = |flow: &&Flow| flow.silent && flow.outbox.is_benched() && self.holds_data(flow);
        let count = flows.iter().filter(is_stuck).count();
        let has_grown = count > std::mem::replace(&mut self.stuck_flows, count);
        if count > 1 && (has_grown || flows.is_full()) {
            self.data_lost_at = Some(now);
        }
    }

    /// Make before break: a flow that is slow or silent stays open until its chunks have arrived on another.
    fn close_replaced_flows(&mut self, flows: &mut Flows, host: &Host, tally: &mut Tally, now: Time) {
        let has_better = flows.iter().any(|flow| flow.outbox.is_active() && flow.is_answering(now));
        while let Some(id) = flows.find(|flow| {
            paths::needs_replacing(flow, now)
                && !self.holds_data(flow)
                && (has_better || flow.outbox.is_on_probation())
        }) && let Some(flow) = flows.get(id)
        {
            if !flow.outbox.is_on_probation() {
                tally.replacements += 1;
                self.loss.handle_replaced();
                self.spare.handle_replaced();
            } else if host.tcp(id).is_some_and(|tcp| self.path_mtu.handle_stuck(flow, tcp, now)) {
                self.data_lost_at = Some(now);
            }
            self.discard(flows, id);
        }
    }

    /// Where only small packets pass, flow after flow takes the same chunks and sticks. They must not fill the
    /// table, since it takes a new flow to find the size that passes.
    fn make_room(&mut self, flows: &mut Flows) {
        if flows.is_full() {
            self.discard_where(flows, |_, flow| flow.outbox.is_benched() && flow.outbox.acked < BULK as u64);
        }
    }

    fn close_unused_flows(&mut self, flows: &mut Flows, host: &Host, now: Time) {
        let at_once = self.is_idle(now) || host.spare_flows < 0;
        let unused_since = self.posted_at.unwrap_or_default().saturating_sub(UNUSED_AFTER);
        // One ping's keep-alives watch the path while the other flows cannot.
        let is_blocked = flows.iter().any(|flow| flow.outbox.has_unsent() || flow.outbox.unwritten() > 0);
        let watcher =
            flows.iter().filter(|flow| is_blocked && flow.is_ping && flow.is_open()).last().map(|it| it.id);
        let return_flow = self.return_flow;
        let has_active = flows.iter().any(|flow| flow.outbox.is_active());
        self.discard_where(flows, |_, flow @ Flow { outbox, .. }| {
            let is_spare =
                flow.is_open() && outbox.standing == Standing::Standby && outbox.chunks().next().is_none();
            let is_unused = match flow.is_ping {
                _ if Some(flow.id) == return_flow => at_once,
                true => now >= outbox.used_at + PING_UNUSED_AFTER && Some(flow.id) != watcher,
                false => at_once || outbox.used_at < unused_since,
            };
            has_active && is_spare && is_unused && !outbox.is_on_probation()
        });
    }

    /// What holds up every active flow, and not a spare or another rail, may have struck those on standby too. New
    /// flows cost a round trip, and finding out would cost a timeout for each.
    fn close_untried_flows(&mut self, flows: &mut Flows, is_suspect: impl Fn(&Flow) -> bool) {
        self.discard_where(flows, |_, flow @ Flow { outbox, .. }| {
            let is_unused = outbox.standing == Standing::Standby && outbox.backlog() == 0;
            is_suspect(flow) && flow.is_open() && is_unused && outbox.met_queue.is_some()
        });
    }

    fn is_idle(&self, now: Time) -> bool {
        !self.queue.has_undelivered() && self.posted_at.is_none_or(|at| now >= at + IDLE_AFTER)
    }

    /// How many flows should be dialled on a rail, and whether the rail can do without them.
    pub fn missing(&self, flows: &Flows, rail: usize, is_open: bool, now: Time) -> (usize, bool) {
        let usable = paths::usable(flows, rail, self.path_mtu.limit, now);
        let wanted = match (self.is_idle(now), is_open) {
            (false, true) if usable > 0 || !flows.iter().any(|flow| flow.rail == rail && flow.silent) => {
                self.wanted + usize::from(self.wants_return_flow(rail, now))
            }
            (false, _) => self.queue.has_undelivered().into(),
            (true, _) => 0,
        };
        (wanted.saturating_sub(usable).max(self.spare.is_wanted().into()), usable > 0)
    }

    pub fn may_dial(&self, host: &Host, now: Time) -> bool {
        (self.spare.is_wanted() || host.spare_flows > 0) && self.budget.may_dial(now)
    }
}
