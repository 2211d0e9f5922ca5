//! Takes one rank through its phases, round after round, as NCCL's kernel does.

use std::time::Duration;

use nccl_net_braid::protocol::Time;

use crate::caller::Caller;
use crate::random::Random;
use crate::workload::{Channel, Message, Phase};

/// A phase starts up to this late. Ranks in perfect step would meet the same drops in every round.
const LAUNCH_JITTER: Duration = Duration::from_micros(20);

/// Where a channel stands.
#[derive(Clone, Default)]
struct Cursor {
    step: usize,
    /// The step up to which receives are submitted, and how many of them no step has taken yet.
    expected_until: usize,
    expected: usize,
}

pub struct Program {
    random: Random,
    phase: usize,
    /// When the phase's compute ends; `None` before the first round.
    begins: Option<Time>,
    cursors: Vec<Cursor>,
    /// When it began its first round, and when it ended each.
    pub laps: Vec<Time>,
}

impl Program {
    pub fn new(seed: u64) -> Self {
        Self { random: Random(seed), phase: 0, begins: None, cursors: Vec::new(), laps: Vec::new() }
    }

    pub fn start(&mut self, phases: &[Phase], now: Time) {
        self.laps.push(now);
        self.enter(phases, now);
    }

    fn enter(&mut self, phases: &[Phase], now: Time) {
        if let Some(phase) = phases.get(self.phase) {
            self.begins = Some(now + phase.compute + self.random.time(LAUNCH_JITTER));
            self.cursors = vec![Cursor::default(); phase.channels.len()];
        }
    }

    /// Submits what it can, and adds the ends that have new work to `touched`.
    /// `callers` has two for each comm, the sender first. Returns when its compute ends.
    pub fn advance(
        &mut self,
        phases: &[Phase],
        callers: &mut [Caller],
        touched: &mut Vec<usize>,
        now: Time,
    ) -> Option<Time> {
        while self.begins? <= now {
            let mut finished = true;
            for (channel, cursor) in phases[self.phase].channels.iter().zip(&mut self.cursors) {
                finished &= cursor.advance(channel, callers, touched);
            }
            if !finished {
                return None;
            }
            self.phase = (self.phase + 1) % phases.len();
            self.laps.extend((self.phase == 0).then_some(now));
            self.enter(phases, now);
        }
        self.begins
    }
}

impl Cursor {
    /// Returns whether the channel has finished.
    fn advance(&mut self, channel: &Channel, callers: &mut [Caller], touched: &mut Vec<usize>) -> bool {
        let (receiver, sender) = (2 * channel.from + 1, 2 * channel.to);
        let mut submit = |end: usize, caller: &mut Caller, bytes| {
            caller.submit(Message::of(bytes));
            touched.extend((touched.last() != Some(&end)).then_some(end));
        };
        while let Some(step) = channel.steps.get(self.step) {
            while let Some(later) = channel.steps.get(self.expected_until)
                && self.expected < callers[receiver].window
            {
                if later.receives {
                    submit(receiver, &mut callers[receiver], later.bytes);
                    self.expected += 1;
                }
                self.expected_until += 1;
            }
            let arrived = callers[receiver].unfinished() < self.expected;
            if (step.receives && !arrived)
                || (step.sends && callers[sender].unfinished() == callers[sender].window)
            {
                return false;
            }
            if step.sends {
                submit(sender, &mut callers[sender], step.bytes);
            }
            (self.step, self.expected) = (self.step + 1, self.expected - usize::from(step.receives));
        }
        !channel.steps.first().is_some_and(|step| step.sends) || callers[sender].unfinished() == 0
    }
}
