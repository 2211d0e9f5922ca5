//! The referee's networks behind its switch, and how a run on one is measured.

use std::time::Duration;

use nccl_net_braid::protocol::Time;

use crate::net::{Cap, Change, Network};
use crate::scenario::{Incident, Scenario, clean, ms, us};
use crate::workload::{KIB, MIB, Workload};
use crate::world::World;

/// The referee's warm-up, after which its faults begin, and the time that it measures.
const WARM_UP: Duration = Duration::from_secs(1);
const MEASURED: Duration = Duration::from_secs(3);
/// A job that takes longer is stuck.
pub const LONGEST_RUN: Duration = Duration::from_secs(60);
const PATHS: usize = 8;
/// One path in this many is slow, or dead.
const BAD_PATH_EVERY: usize = 4;

/// A network by the referee's name for it, with every rate divided by `slower`.
pub fn fabric(name: &str, slower: f64, workload: Workload) -> Scenario {
    let mbit = |rate: f64| rate * 1e6 / slower;
    let base =
        |rate, round_trip, buffer| Network { round_trip, buffer, host_burst: 256 * KIB, ..clean(mbit(rate)) };
    let network = match name {
        "lan" => Network { mtu: 1500, ..base(2500.0, us(200), 512 * KIB) },
        "zone" => Network { cap: Some(Cap::Queued(mbit(400.0))), ..base(2000.0, ms(1), MIB) },
        "policed" => Network { cap: Some(Cap::Policed(mbit(400.0))), ..base(2000.0, ms(1), MIB) },
        "ecmp" | "hotspot" | "deadpath" => {
            Network { paths: vec![mbit(400.0); PATHS], ..base(2000.0, ms(1), 512 * KIB) }
        }
        "region" => Network { loss: 100e-6, mtu: 1460, ..base(2000.0, ms(20), 4 * MIB) },
        "wan" => Network { loss: 20e-6, mtu: 1460, ..base(1000.0, ms(60), 8 * MIB) },
        "detour" => base(1000.0, us(200), 8 * MIB),
        _ => panic!("the referee has no fabric called {name}"),
    };
    let bad_paths = |at: Time, bad: usize, rate: f64| {
        (0..PATHS).map(move |path| {
            let rate = mbit(if path % BAD_PATH_EVERY == bad % BAD_PATH_EVERY { rate } else { 400.0 });
            (at, Incident::Switch(Change::Path { path, rate }))
        })
    };
    let moved_at = |moves: usize| if moves == 0 { Time::ZERO } else { WARM_UP + ms(1000) * moves as u32 };
    let incidents = match name {
        "hotspot" => (0..LONGEST_RUN.as_secs() as usize)
            .flat_map(|moves| bad_paths(moved_at(moves), 3 + 3 * moves, 40.0))
            .collect(),
        "deadpath" => bad_paths(WARM_UP, 2, 0.0).collect(),
        "detour" => vec![(WARM_UP, Incident::Switch(Change::RoundTrip(ms(100))))],
        _ => Vec::new(),
    };
    Scenario { incidents, ..Scenario::new(network, workload) }
}

pub fn median<T: PartialOrd>(values: impl Iterator<Item = T>) -> T {
    let mut values: Vec<_> = values.collect();
    values.sort_by(|a, b| a.partial_cmp(b).expect("a figure is not a number"));
    values.swap_remove((values.len() - 1) / 2)
}

/// The median time of `timed` rounds after `warm_up` others, as `braid perf` gives it.
pub fn round_time(scenario: Scenario, warm_up: usize, timed: usize) -> (Duration, World) {
    let world = World::new(scenario).run_rounds(warm_up + timed, LONGEST_RUN);
    (median((warm_up..warm_up + timed).map(|round| world.round_time(round))), world)
}

/// The mean time of the rounds that the referee would time.
pub fn mean_round_time(scenario: Scenario) -> (Duration, World) {
    let rounds = |world: &World| world.ranks[0].program.laps.len();
    let world = World::new(scenario).run(WARM_UP);
    let first = rounds(&world).max(1);
    let world = world.run_rounds(first, LONGEST_RUN);
    let began = world.ranks[0].program.laps[first];
    let world = world.run(began + MEASURED);
    let last = rounds(&world);
    let world = world.run_rounds(last, LONGEST_RUN);
    ((world.ranks[0].program.laps[last] - began) / (last - first) as u32, world)
}
