//! What an endpoint does when its timer fires: judges the peer, reviews its flows, and dials.

use std::time::Duration;

use super::dialer::Dialer;
use super::{Endpoint, Life, Side};
use crate::protocol::failure::{Failure, Symptom};
use crate::protocol::flow::Flow;
use crate::protocol::flow_id::FlowId;
use crate::protocol::host::{Host, Region, Time};

/// A firewall's resets look like those of a dead peer's kernel, so refusals must last this long...
const REFUSED_FOR: Duration = Duration::from_secs(5);
/// ...or, before the first connection, as long as NCCL's own sockets retry...
const REFUSED_AT_FIRST_FOR: Duration = Duration::from_secs(60);
/// ...or, when only a Bye is owed, just longer than one stray reset.
const BYE_REFUSED_FOR: Duration = Duration::from_millis(200);
/// With no timeout, a peer that says nothing is still reported after the default one.
const UNANSWERED_LIMIT: Duration = Duration::from_secs(120);

impl<R: Region> Endpoint<R> {
    pub fn poll_timeout(&self) -> Option<Time> {
        self.deadline
    }

    /// The flows on which the next [`handle_timeout`](Self::handle_timeout) needs the kernel's word.
    pub fn flows_to_inspect(&self, now: Time) -> impl Iterator<Item = FlowId> {
        let is_wanted = (self.has_work() && now >= self.liveness.next_check())
            || matches!(&self.side, Side::Sender(sender) if sender.needs_tcp_info(&self.flows, now));
        self.flows.iter().filter(move |_| is_wanted).map(|flow| flow.id)
    }

    pub fn handle_timeout(&mut self, host: &Host, now: Time) {
        self.deadline = None;
        if self.is_over() {
            return;
        }
        while let Some(id) = self.flows.find(|flow| Dialer::is_hopeless(flow, now)) {
            self.flows.close(id, false);
        }
        // Work may have been posted since the driver asked which flows to inspect.
        let can_judge = self.has_work() && !(host.flows.is_empty() && self.flows_to_inspect(now).count() > 0);
        let result = if can_judge { self.judge_peer(host, now) } else { Ok(()) };
        if let Side::Sender(sender) = &mut self.side {
            sender.pump(&mut self.flows, &mut self.tally, now);
            self.deadline = sender.review(&mut self.flows, host, &mut self.tally, now);
        }
        self.dial(host, now);
        self.settle(result, now);
    }

    /// What ails a comm that has work pending, or ailed it when it failed.
    pub fn symptom(&self) -> Option<Symptom> {
        self.symptom.filter(|_| self.has_work() || self.failure.is_some())
    }

    /// Whether it sends on a path so long that a stray loss costs CUBIC seconds.
    pub fn sends_on_long_path(&self) -> bool {
        matches!(&self.side, Side::Sender(sender) if sender.is_on_long_path())
    }

    /// The largest packet that a new flow may send.
    pub fn packet_limit(&self) -> Option<u16> {
        if let Side::Sender(sender) = &self.side { sender.path_mtu.limit } else { None }
    }

    /// That limit, once larger packets have been tried again and lost.
    pub fn confirmed_packet_limit(&self) -> Option<u16> {
        if let Side::Sender(sender) = &self.side { sender.path_mtu.confirmed() } else { None }
    }

    fn judge_peer(&mut self, host: &Host, now: Time) -> Result<(), Failure> {
        let progress = match &mut self.side {
            Side::Sender(sender) => {
                if let Some(at) = sender.data_lost_at.take() {
                    self.liveness.handle_data_lost(at);
                }
                if sender.queue.may_be_parked() {
                    self.liveness.handle_parked_message();
                }
                self.liveness.handle_full_packets(sender.path_mtu.full_packets());
                sender.queue.progress
            }
            Side::Receiver(receiver) => receiver.progress,
        };
        let unreachable = self.liveness.check(&mut self.flows, host, progress, now);
        // The sender cannot tell that a flow loses only the answers, until it is reset.
        while matches!(self.side, Side::Receiver(_))
            && self.flows.reach_peer()
            && let Some(id) = self.flows.find(|flow| flow.silent)
            && let Some(flow) = self.flows.close(id, false)
        {
            self.liveness.handle_given_up(&flow, &self.flows, now);
            if let Side::Receiver(receiver) = &mut self.side {
                receiver.drop_claim(id);
            }
        }
        let refused = self.dialer.refused_for(now).filter(|_| self.flows.find(Flow::is_open).is_none());
        if self.failure.is_none() {
            self.symptom = match self.liveness.troubled_for {
                _ if refused.is_some() => Some(Symptom::Refused),
                time if !time.is_zero() && self.liveness.loses_data(now) => Some(Symptom::DataLost(time)),
                time if !time.is_zero() && self.liveness.is_silent() => Some(Symptom::Unreachable(time)),
                _ => self.liveness.unanswered(&self.flows, self.unanswered_limit()).map(Symptom::Unanswered),
            };
        }
        let timed_out = unreachable.filter(|&time| self.timeout.is_some_and(|limit| time >= limit));
        match (refused, timed_out) {
            (Some(time), _) if time >= self.refusal_limit() => Err(Failure::PeerGone),
            (Some(_), Some(_)) => Err(Failure::PeerGone),
            (None, Some(time)) => Err(Failure::Unreachable(time)),
            (_, None) => Ok(()),
        }
    }

    fn refusal_limit(&self) -> Duration {
        match (&self.side, self.life) {
            (_, Life::Connecting) if !self.is_on_this_host => REFUSED_AT_FIRST_FOR,
            (_, Life::Connecting | Life::Open) => REFUSED_FOR,
            (Side::Sender(sender), _) if sender.queue.has_undelivered() => REFUSED_FOR,
            _ => BYE_REFUSED_FOR,
        }
    }

    fn unanswered_limit(&self) -> Duration {
        self.timeout.unwrap_or(UNANSWERED_LIMIT)
    }

    fn dial(&mut self, host: &Host, now: Time) {
        let is_waiting = self.has_work() && !matches!(self.life, Life::Answering { .. });
        let pings = is_waiting && self.liveness.poll_ping(self.unanswered_limit());
        let needs_a_flow = is_waiting && !self.flows.reach_peer();
        if let Side::Sender(sender) = &mut self.side {
            self.dialer.packet_limit = sender.path_mtu.limit;
            let path_mtu = host.flows.iter().find_map(|(_, tcp)| tcp.path_mtu);
            if let Some(path_mtu) = path_mtu.filter(|_| is_waiting && !self.flows.is_full())
                && let Some(larger) = sender.path_mtu.poll_raise(path_mtu, now)
            {
                self.dialer.dial(&mut self.flows, 0, larger, now);
            }
        }
        for rail in 0..self.dialer.rails() {
            if pings {
                self.dialer.ping(&mut self.flows, rail, now);
            }
            let (missing, rationed_by) = match (&self.side, self.life) {
                (Side::Sender(sender), Life::Open | Life::Closing { .. }) => {
                    let (missing, optional) = sender.missing(&self.flows, rail, self.life == Life::Open, now);
                    (missing.max(needs_a_flow.into()), optional.then_some(sender))
                }
                _ => (needs_a_flow.into(), None),
            };
            let may_dial = || rationed_by.is_none_or(|sender| sender.may_dial(host, now));
            if let Some(at) = self.dialer.supply(&mut self.flows, rail, missing, may_dial, now) {
                self.wake_by(at);
            }
        }
    }
}
