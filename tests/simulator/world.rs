//! Runs a scenario's ranks over the model network, jumping a virtual clock from event to event.

use std::time::Duration;

use nccl_net_braid::protocol::{Endpoint, Role, Time};

use crate::agenda::Agenda;
use crate::braid::{BraidEnd, Machine, Process};
use crate::caller::{Caller, Requests};
use crate::driver::{MOST_PASSES, Scratch};
use crate::memory::Buffer;
use crate::net::{Dial, Kernel, SocketOptions};
use crate::program::Program;
use crate::random::Random;
use crate::scenario::{HOUR, Incident, Scenario, Transport};
use crate::socket::{self, SocketEnd};

enum End {
    Braid(Box<BraidEnd>),
    Socket(Box<SocketEnd>),
}

impl End {
    fn requests(&mut self) -> &mut dyn Requests {
        match self {
            Self::Braid(end) => &mut **end,
            Self::Socket(end) => &mut **end,
        }
    }
}

enum Event {
    Wake { end: usize },
    Computed { rank: usize },
    Incident(Incident),
}

/// A process.
pub struct Rank {
    pub program: Program,
    computes_until: Time,
    paused_until: Time,
    busy_until: Time,
    exited: bool,
}

impl Rank {
    fn new(seed: u64) -> Self {
        let (program, never) = (Program::new(seed), Time::ZERO);
        Self { program, computes_until: never, paused_until: never, busy_until: never, exited: false }
    }
}

/// Ends are numbered two for each comm: its sender, then its receiver.
pub struct World {
    pub scenario: Scenario,
    pub kernel: Kernel,
    pub ranks: Vec<Rank>,
    pub callers: Vec<Caller>,
    ends: Vec<End>,
    /// For each end, the earliest event that will wake it.
    wakes: Vec<Option<Time>>,
    /// The programs start together, once this has passed every end: they are all connected.
    connected: usize,
    events: Agenda<Event>,
    /// Ends that have been given work.
    touched: Vec<usize>,
    scratch: Scratch,
    random: Random,
}

impl World {
    pub fn new(scenario: Scenario) -> Self {
        let (ranks, comms) = (scenario.workload.programs.len(), &scenario.workload.comms);
        let mut kernel =
            Kernel::new(scenario.network.clone(), scenario.hosts.unwrap_or(ranks), !scenario.seed);
        (kernel.faults, kernel.lost_syns) = (scenario.faults.clone(), scenario.lost_syns.clone());
        let mut processes: Vec<_> = (0..ranks).map(|_| Process::default()).collect();
        let mut random = Random(scenario.seed);
        let mut events = Agenda::default();
        scenario.incidents.iter().for_each(|&(at, incident)| events.schedule(at, Event::Incident(incident)));
        (0..2 * comms.len()).for_each(|end| events.schedule(Time::ZERO, Event::Wake { end }));
        Self {
            ends: (0..comms.len())
                .flat_map(|comm| Self::open(comm, &scenario, &mut processes, &mut kernel))
                .collect(),
            callers: comms
                .iter()
                .flat_map(|it| [Role::Sender, Role::Receiver].map(|role| Caller::new(role, it)))
                .collect(),
            wakes: vec![None; 2 * comms.len()],
            ranks: (0..ranks).map(|_| Rank::new(random.next())).collect(),
            connected: 0,
            touched: Vec::new(),
            scratch: Scratch::default(),
            random,
            kernel,
            events,
            scenario,
        }
    }

    fn open(comm: usize, scenario: &Scenario, processes: &mut [Process], kernel: &mut Kernel) -> [End; 2] {
        let ranks = scenario.workload.comms[comm].ranks;
        let Transport::Socket(data_sockets) = scenario.transport else {
            return [0, 1].map(|side| {
                End::Braid(Box::new(BraidEnd::new(comm, side, scenario, &mut processes[ranks[side]])))
            });
        };
        let hosts = ranks.map(|rank| scenario.host_of(rank));
        // As shipped, it has only the control socket.
        let first = kernel.connections.len();
        for _ in 0..if data_sockets > 1 { 1 + data_sockets } else { 1 } {
            kernel.dial(Dial {
                comm,
                hosts,
                options: SocketOptions { rto_min: scenario.rto_min, ..socket::OPTIONS },
                rail: 0,
                dialer: 0,
                packet_limit: None,
            });
        }
        [0, 1].map(|side| End::Socket(Box::new(SocketEnd::new(first..kernel.connections.len(), side))))
    }

    /// Runs a scenario that must deliver everything and end with nothing left open.
    pub fn survive(scenario: Scenario) -> Self {
        let limit = scenario.patience();
        let world = Self::new(scenario).run(limit);
        for (end, caller) in world.callers.iter().enumerate() {
            let outcome = (caller.unfinished(), caller.failure, world.endpoint(end).is_over());
            assert_eq!(
                outcome,
                (0, None, true),
                "end {end} at {:?}\n{}",
                world.now(),
                world.kernel.describe()
            );
        }
        world
    }

    pub fn now(&self) -> Time {
        self.kernel.now
    }

    pub fn endpoint(&self, end: usize) -> &Endpoint<Buffer> {
        let End::Braid(end) = &self.ends[end] else { panic!("Socket has no endpoint") };
        &end.driver.endpoint
    }

    pub fn senders(&self) -> impl Iterator<Item = &Endpoint<Buffer>> {
        (0..self.ends.len()).step_by(2).map(|end| self.endpoint(end))
    }

    /// The payload of the receives that are done.
    pub fn delivered(&self) -> usize {
        self.callers.iter().skip(1).step_by(2).map(|caller| caller.done_bytes).sum()
    }

    /// Runs until nothing more happens, or until `limit`.
    pub fn run(mut self, limit: Time) -> Self {
        while self.step(limit) {}
        self
    }

    pub fn run_until(mut self, is_reached: impl Fn(&Self) -> bool) -> Self {
        while !is_reached(&self) {
            assert!(self.step(HOUR), "stuck at {:?}", self.now());
        }
        self
    }

    /// Runs until every rank has finished this many rounds, which must take less than `limit`.
    pub fn run_rounds(mut self, rounds: usize, limit: Time) -> Self {
        for rank in 0..self.ranks.len() {
            while self.ranks[rank].program.laps.len() <= rounds {
                assert!(self.step(limit), "rank {rank} is stuck at {:?}", self.now());
            }
        }
        self
    }

    /// How long a round took the slowest rank.
    pub fn round_time(&self, round: usize) -> Duration {
        let laps = self.ranks.iter().map(|rank| &rank.program.laps);
        laps.map(|laps| laps[round + 1] - laps[round]).max().unwrap_or_default()
    }

    fn step(&mut self, limit: Time) -> bool {
        let (own, kernels) = (self.events.next_time(), self.kernel.next_event());
        let Some(now) = own.into_iter().chain(kernels).min().filter(|&at| at <= limit) else { return false };
        self.kernel.now = now;
        if own != Some(now) {
            self.kernel.step();
        } else if let Some(event) = self.events.pop() {
            match event {
                Event::Wake { end } => self.touched.push(end),
                Event::Computed { rank } => self.advance(rank),
                Event::Incident(incident) => self.suffer(incident),
            }
        }
        loop {
            if let Some((connection, side)) = self.kernel.ready.pop_front() {
                let end = 2 * self.kernel.connections[connection].comm + side;
                if let End::Braid(end) = &mut self.ends[end] {
                    end.notice(connection, &self.kernel);
                }
                self.drive(end);
            } else if self.touched.is_empty() {
                return true;
            } else {
                std::mem::take(&mut self.touched).into_iter().for_each(|end| self.drive(end));
            }
        }
    }

    fn rank_of(&self, end: usize) -> usize {
        self.scenario.workload.comms[end / 2].ranks[end % 2]
    }

    /// Does all that an end can do now.
    fn drive(&mut self, end: usize) {
        let (now, rank) = (self.now(), self.rank_of(end));
        self.wakes[end].take_if(|at| *at <= now);
        let Rank { paused_until, exited, ref mut busy_until, .. } = self.ranks[rank];
        if exited {
            return;
        }
        if now < paused_until {
            return self.wake(end, paused_until);
        }
        let Self { scenario, kernel, random, scratch, .. } = self;
        let (it, caller) = (&mut self.ends[end], &mut self.callers[end]);
        let done = caller.done_at.len();
        let rested = (0..MOST_PASSES).any(|_| {
            let moved = match it {
                End::Braid(end) => end.progress(Machine { scenario, kernel, random, busy_until }, scratch),
                End::Socket(end) => end.progress(kernel),
            };
            !(caller.run(it.requests(), now) | moved)
        });
        assert!(rested, "end {end} spins without letting time pass");
        let timer = if let End::Braid(end) = it { end.driver.next_wake() } else { None };
        let (next, completed) = (
            timer.into_iter().chain(caller.next_post().filter(|&at| at > now)).min(),
            caller.done_at.len() > done,
        );
        if let Some(at) = next {
            self.wake(end, at);
        }
        if completed {
            self.advance(rank);
        }
        self.start_when_connected();
    }

    fn start_when_connected(&mut self) {
        while self.ends.get_mut(self.connected).is_some_and(|end| end.requests().is_connected()) {
            self.connected += 1;
            if self.connected == self.ends.len() {
                for rank in 0..self.ranks.len() {
                    self.ranks[rank].program.start(&self.scenario.workload.programs[rank], self.kernel.now);
                    self.advance(rank);
                }
            }
        }
    }

    fn advance(&mut self, rank: usize) {
        let (it, phases) = (&mut self.ranks[rank], &self.scenario.workload.programs[rank]);
        if let Some(at) = it.program.advance(phases, &mut self.callers, &mut self.touched, self.kernel.now)
            && std::mem::replace(&mut it.computes_until, at) != at
        {
            self.events.schedule(at, Event::Computed { rank });
        }
    }

    fn wake(&mut self, end: usize, at: Time) {
        if self.wakes[end].is_none_or(|first| at < first) {
            self.wakes[end] = Some(at);
            self.events.schedule(at, Event::Wake { end });
        }
    }

    fn ends_of(&self, rank: usize) -> Vec<usize> {
        (0..self.ends.len()).filter(|&end| self.rank_of(end) == rank).collect()
    }

    pub fn suffer(&mut self, incident: Incident) {
        let (now, connections) = (self.now(), 0..self.kernel.connections.len());
        match incident {
            Incident::All(fault) => {
                connections.for_each(|connection| self.kernel.strike(connection, 0, fault))
            }
            Incident::Outage { rail, lasts } => self.kernel.take_down(rail, lasts),
            Incident::Filter(filter) => self.kernel.filter = Some((filter, self.kernel.now)),
            Incident::Switch(change) => self.kernel.change(change),
            Incident::Pause { rank, lasts } => {
                self.ranks[rank].paused_until = self.ranks[rank].paused_until.max(now + lasts)
            }
            Incident::Exit { rank } => {
                self.ranks[rank].exited = true;
                self.ends_of(rank).into_iter().for_each(|end| self.kernel.exit(end / 2, end % 2));
            }
            Incident::Abort { rank } => {
                for end in self.ends_of(rank) {
                    self.callers[end].close(self.ends[end].requests(), now);
                    self.touched.push(end);
                }
            }
        }
    }
}
