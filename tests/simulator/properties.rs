//! Random traffic under random faults.

use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Duration;

use nccl_net_braid::protocol::{EAGER_MAX, MAX_REQUESTS};

use crate::caller::Message;
use crate::network::Fault;
use crate::random::Random;
use crate::world::{Incident, Scenario, World};
use crate::{HOUR, MIB, RECEIVER, SENDER, ms, scenario, survive};

const DEFAULT_SEEDS: Range<u64> = 0..2000;

fn for_each_seed(check: fn(u64)) {
    let seeds = std::env::var("BRAID_SEEDS").map_or(DEFAULT_SEEDS, |text| {
        let (first, end) = text.split_once("..").expect("BRAID_SEEDS takes first..end");
        first.parse().unwrap()..end.parse().unwrap()
    });
    for seed in seeds {
        assert!(catch_unwind(|| check(seed)).is_ok(), "replay with BRAID_SEEDS={seed}..{}", seed + 1);
    }
}

fn random_fault(random: &mut Random) -> Fault {
    let stall = Fault::Stall(random.time(ms(400)));
    random.pick(&[Fault::Reset, Fault::HalfReset, Fault::Silence, Fault::Slow, stall])
}

/// Faults that must all be survived. They are finite in number, so progress is owed.
fn random_scenario(seed: u64, random: &mut Random) -> Scenario {
    let largest = random.pick(&[64, 8 << 10, EAGER_MAX + 1, 4 * EAGER_MAX, 2 * MIB]);
    let (count, laziness) =
        (1 + random.scaled(if largest == 64 { 400 } else { 40 }), random.pick(&[0.0, 0.02, 0.3]));
    let message = |_| {
        let size = if random.chance(0.3) { largest - random.below(2) } else { random.scaled(largest) };
        let pauses =
            [(); 2].map(|()| if random.chance(laziness) { random.time(ms(500)) } else { Duration::ZERO });
        Message { size, room: random.pick(&[size, largest, MIB.max(size)]), pauses }
    };
    let mut scenario = Scenario { seed, ..scenario((0..count).map(message).collect()) };
    let rails = random.pick(&[1, 1, 2, 3]);
    scenario.network.rails = (0..rails).map(|_| random.pick(&[1e9, 10e9, 100e9])).collect();
    scenario.network.flow_rate = random.pick(&[100e6, 1e9, 100e9]);
    scenario.network.round_trip = Duration::from_micros(random.pick(&[10, 100, 2000, 60_000]));
    scenario.network.socket_buffer = random.pick(&[16 << 10, 256 << 10, 4 * MIB]);
    scenario.network.slow_one_in = random.pick(&[None, Some(7)]);
    scenario.window = 1 + random.scaled(MAX_REQUESTS - 1);
    scenario.max_flows = random.pick(&[1, 4, 64]);
    (scenario.unruly, scenario.zero_copy) = (random.chance(0.7), random.chance(0.5));
    for dial in 0..random.scaled(24) {
        let side = random.below(2);
        let byte = random.scaled(if side == SENDER { 2 * largest + 1024 } else { 1024 });
        scenario.faults.push(random.chance(0.7).then(|| (side, byte, random_fault(random))));
        scenario.lost_syns.extend(random.chance(0.1).then_some(dial));
    }
    for _ in 0..random.below(4) {
        let incidents = [
            Incident::All(random_fault(random)),
            Incident::Outage { rail: random.below(rails), lasts: random.time(ms(20_000)) },
            Incident::Pause { side: random.below(2), lasts: random.time(ms(200_000)) },
        ];
        scenario.incidents.push((random.time(ms(500)), random.pick(&incidents)));
    }
    scenario
}

#[test]
fn every_byte_arrives_whatever_the_faults() {
    for_each_seed(|seed| drop(survive(random_scenario(seed, &mut Random(seed)))));
}

#[test]
fn an_abort_or_an_exit_ends_the_other_side_and_damages_nothing() {
    for_each_seed(|seed| {
        let mut random = Random(!seed);
        let mut scenario = random_scenario(seed, &mut random);
        let (side, aborts) = (random.below(2), random.chance(0.7));
        let incident = if aborts { Incident::Abort { side } } else { Incident::Exit { side } };
        scenario.incidents.push((random.time(ms(200)), incident));
        let world = World::new(scenario).run(HOUR);
        let [sent, received] = [SENDER, RECEIVER].map(|end| world.ends[end].caller.done_at.len());
        let survivor = &world.ends[1 - side];
        let never_met = side == SENDER && survivor.endpoint.posted() == 0;
        assert!(never_met || (survivor.caller.closed && survivor.endpoint.is_over()), "the survivor hangs");
        assert!(!aborts || world.ends[side].endpoint.is_over(), "the aborted end lingers");
        assert!(!aborts || side == RECEIVER || received >= sent, "a send that was done was lost");
    });
}

#[test]
fn a_seed_replays_exactly() {
    let run = || survive(random_scenario(5, &mut Random(5))).ends[RECEIVER].caller.done_at.clone();
    assert_eq!(run(), run());
}
