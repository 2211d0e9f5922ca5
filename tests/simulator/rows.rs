//! The cases that are measured behind the referee's switch, run in the same way.

use std::time::Duration;

use crate::fabrics::{LONGEST_RUN, fabric, mean_round_time, median, round_time};
use crate::net::Change;
use crate::scenario::{Incident, Scenario, Transport, ms};
use crate::workload::{KIB, MIB, Workload};
use crate::world::World;

pub const SOCKETS: [Transport; 3] = [Transport::Socket(1), Transport::Socket(4), Transport::Socket(16)];
const GAP: Duration = ms(300);

pub const ROWS: [&str; 20] = [
    "dlrm lan",
    "dlrm zone",
    "dlrm policed",
    "dlrm ecmp",
    "dlrm slow-host",
    "dlrm hotspot",
    "all-to-all lan",
    "all-reduce region",
    "ring lan",
    "ring zone",
    "ring policed",
    "ring ecmp",
    "ring hotspot",
    "ring deadpath",
    "ring region",
    "ring wan",
    "ring detour",
    "cold zone",
    "gaps lan",
    "gaps zone",
];

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Outcome {
    /// Of one round.
    pub time: Duration,
    /// Bytes that the switch carried, for each byte of payload that arrived.
    pub carried: f64,
    pub dials_per_host: usize,
}

impl Outcome {
    pub fn of(time: Duration, world: &World) -> Self {
        let carried = world.kernel.carried as f64 / world.delivered() as f64;
        Self { time, carried, dials_per_host: world.kernel.connections.len() / world.ranks.len() }
    }
}

fn run(row: &str, transport: Transport, seed: u64) -> Outcome {
    let (work, network) = row.split_once(' ').expect("a row names its work and its network");
    let on = |network, slower, workload| Scenario { transport, seed, ..fabric(network, slower, workload) };
    let (pair, dlrm) = (Workload::new(2, 2), || Workload::new(4, 2).dlrm(32));
    let (time, world) = match (work, network) {
        ("dlrm", "slow-host") => {
            let incidents = vec![(ms(0), Incident::Switch(Change::Port { host: 2, rate: 125e6 }))];
            round_time(Scenario { incidents, ..on("lan", 5.0, dlrm()) }, 4, 8)
        }
        ("dlrm", _) => round_time(on(network, 5.0, dlrm()), 4, 8),
        ("all-to-all", _) => {
            let mut scenario = on(network, 25.0, Workload::new(8, 2).all_to_all(|_, _| 512 * KIB));
            scenario.network.buffer = 256 * KIB;
            round_time(scenario, 2, 4)
        }
        ("all-reduce", _) => {
            let mut scenario = on(network, 1.0, pair.all_reduce(2 * MIB));
            scenario.network.loss = 0.0;
            round_time(scenario, 5, 20)
        }
        ("ring", _) => mean_round_time(on(network, 1.0, pair.ring(MIB))),
        ("cold", _) => {
            let world = World::new(on(network, 1.0, pair.ring(MIB))).run_rounds(3, LONGEST_RUN);
            ((0..3).map(|round| world.round_time(round)).sum::<Duration>() / 3, world)
        }
        ("gaps", _) => {
            let (time, world) = round_time(on(network, 1.0, pair.compute(GAP).ring(256 * KIB)), 4, 10);
            (time - GAP, world)
        }
        _ => panic!("no work is called {work}"),
    };
    Outcome::of(time, &world)
}

/// Hashes and losses differ from seed to seed, so a figure is the median of some runs.
pub fn measure(row: &str, transport: Transport, runs: u64) -> Outcome {
    median((0..runs).map(|seed| run(row, transport, seed)))
}
