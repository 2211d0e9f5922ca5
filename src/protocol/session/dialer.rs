//! Opens flows: when to dial, when to dial again, and for how long dials have been refused.

use std::time::Duration;

use crate::protocol::failure::Failure;
use crate::protocol::flow::{Action, Flow, Flows, Loss, Stage};
use crate::protocol::flow_id::FlowId;
use crate::protocol::host::Time;

/// The first wait for a connection: many round trips in a data centre, and far below the
/// kernel's second. A farther peer only sees a few spare attempts.
const FIRST_BACKOFF: Duration = Duration::from_millis(10);
/// Low enough that traffic resumes within a second of a link's return.
const MAX_BACKOFF: Duration = Duration::from_millis(320);
/// An attempt stays alive beside its successors for longer than any real round trip.
const ATTEMPT_LIFETIME: Duration = Duration::from_secs(2);
/// After this many failed rounds a rail is tried with one flow at a time.
const SUSPECT_AFTER: u32 = 2;
/// Refusals further apart than this, which is several dials, are not unbroken.
const REFUSAL_GAP: Duration = Duration::from_secs(2);
/// Long enough for the process's other comms to give up their spare flows.
const EXHAUSTED_FOR: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
struct Rail {
    failures: u32,
    not_before: Time,
    /// The first and the last of a run of refusals.
    refused: Option<(Time, Time)>,
}

#[derive(Debug)]
pub(super) struct Dialer {
    rails: Vec<Rail>,
    /// For the flows that it dials.
    pub packet_limit: Option<u16>,
    random: u64,
    exhausted_since: Option<Time>,
}

impl Dialer {
    pub fn new(rails: usize, seed: u64) -> Self {
        let rails = (0..rails).map(|_| Rail::default()).collect();
        Self { rails, packet_limit: None, random: seed | 1, exhausted_since: None }
    }

    pub fn rails(&self) -> usize {
        self.rails.len()
    }

    /// Dials until `missing` flows are on their way on a rail, as far as `may_dial` grants them.
    /// Returns when to be called again.
    pub fn supply(
        &mut self,
        flows: &mut Flows,
        rail: usize,
        missing: usize,
        may_dial: impl Fn() -> bool,
        now: Time,
    ) -> Option<Time> {
        let mut ran_out = false;
        for flow in flows.iter_mut().filter(|flow| flow.rail == rail) {
            if matches!(flow.stage, Stage::Dialing { patient_until: Some(until) } if until <= now) {
                flow.stage = Stage::Dialing { patient_until: None };
                ran_out = true;
            }
        }
        self.rails[rail].failures = self.rails[rail].failures.saturating_add(ran_out.into());
        let missing = if self.rails[rail].failures >= SUSPECT_AFTER { missing.min(1) } else { missing };
        let coming = flows.iter().filter(|flow| flow.rail == rail && is_promising(flow)).count();
        if coming < missing && now < self.rails[rail].not_before {
            return Some(self.rails[rail].not_before);
        }
        for _ in coming..missing {
            if flows.is_full() || !may_dial() {
                return Some(now + MAX_BACKOFF);
            }
            self.dial(flows, rail, self.packet_limit, now);
        }
        let deadline = |flow: &Flow| match flow.stage {
            Stage::Dialing { patient_until } => patient_until.or(Some(flow.born + ATTEMPT_LIFETIME)),
            Stage::Greeting | Stage::Open => None,
        };
        flows.iter().filter(|flow| flow.rail == rail).filter_map(deadline).min()
    }

    /// Dials a flow to hear the peer's Braid, whatever is on its way: a proxy may have swallowed that.
    pub fn ping(&mut self, flows: &mut Flows, rail: usize, now: Time) {
        if !flows.is_full() {
            let id = self.dial(flows, rail, self.packet_limit, now);
            flows.get_mut(id).into_iter().for_each(|flow| flow.is_ping = true);
        }
    }

    /// The table must not be full.
    pub fn dial(&mut self, flows: &mut Flows, rail: usize, packet_limit: Option<u16>, now: Time) -> FlowId {
        let patient_until = Some(now + self.backoff(rail));
        let flow = flows.add(rail, Stage::Dialing { patient_until }, now);
        flows.get_mut(flow).into_iter().for_each(|flow| flow.packet_limit = packet_limit);
        flows.actions.push_back(Action::Dial { flow, rail, packet_limit });
        flow
    }

    pub fn is_hopeless(flow: &Flow, now: Time) -> bool {
        !flow.is_open() && !is_promising(flow) && now >= flow.born + ATTEMPT_LIFETIME
    }

    pub fn handle_opened(&mut self, rail: usize) {
        self.rails[rail].failures = 0;
        self.rails[rail].not_before = Time::ZERO;
        self.rails.iter_mut().for_each(|rail| rail.refused = None);
        self.exhausted_since = None;
    }

    /// For how long every rail has been refused without a break.
    pub fn refused_for(&self, now: Time) -> Option<Duration> {
        let run = |rail: &Rail| rail.refused.filter(|run| now < run.1 + REFUSAL_GAP).map(|run| run.1 - run.0);
        self.rails.iter().map(run).min().flatten()
    }

    /// Notes a lost flow. Only a comm that has no other draws a conclusion.
    pub fn handle_loss(&mut self, flow: &Flow, loss: Loss, was_last: bool, now: Time) -> Option<Failure> {
        // A flow that worked is replaced at once, unless flows die as fast as they open.
        let worked = flow.is_open() && now >= flow.born + FIRST_BACKOFF;
        if !worked && now >= self.rails[flow.rail].not_before {
            self.rails[flow.rail].not_before = now + self.backoff(flow.rail);
            self.rails[flow.rail].failures = self.rails[flow.rail].failures.saturating_add(1);
        }
        match loss {
            // A handshake may be waiting for a stopped peer, and the comm can do without a ping.
            _ if flow.is_ping => None,
            Loss::Refused if was_last => {
                let run = &mut self.rails[flow.rail].refused;
                let ongoing = run.filter(|run| now < run.1 + REFUSAL_GAP);
                *run = Some(ongoing.map_or((now, now), |run| (run.0, run.1.max(now))));
                None
            }
            Loss::Exhausted(errno) if was_last => (now
                >= *self.exhausted_since.get_or_insert(now) + EXHAUSTED_FOR)
                .then_some(Failure::Exhausted(errno)),
            _ => None,
        }
    }

    /// Doubles with each failure. The jitter keeps a job's comms from redialling in step.
    fn backoff(&mut self, rail: usize) -> Duration {
        self.random ^= self.random << 13;
        self.random ^= self.random >> 7;
        self.random ^= self.random << 17;
        let full =
            FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(self.rails[rail].failures)).min(MAX_BACKOFF);
        full.mul_f64(0.75 + (self.random % 512) as f64 / 1024.0)
    }
}

/// A connected flow is waited for without limit: its peer may be paused for hours.
fn is_promising(flow: &Flow) -> bool {
    match flow.stage {
        Stage::Dialing { patient_until } => patient_until.is_some(),
        Stage::Greeting => !flow.silent,
        Stage::Open => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_fails_a_comm_that_needs_a_flow_and_not_one_that_only_pings() {
        let failures = [false, true].map(|is_ping| {
            let (mut dialer, mut flows) = (Dialer::new(1, 0), Flows::default());
            let id = dialer.dial(&mut flows, 0, None, Time::ZERO);
            let mut flow = flows.close(id, false).unwrap();
            flow.is_ping = is_ping;
            [Time::ZERO, EXHAUSTED_FOR].map(|now| dialer.handle_loss(&flow, Loss::Exhausted(24), true, now))
        });
        assert_eq!(failures, [[None, Some(Failure::Exhausted(24))], [None, None]]);
    }
}
