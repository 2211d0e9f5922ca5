//! Random traffic under random faults.

use std::time::Duration;

use nccl_net_braid::protocol::wire::record::Protection;
use nccl_net_braid::protocol::{BULK, Compression, MAX_CHUNK, MAX_REQUESTS};

use crate::net::{Cap, Fault};
use crate::random::{Random, for_each_seed};
use crate::scenario::{HOUR, Incident, RECEIVER, SENDER, Scenario, ms, us};
use crate::workload::{KIB, MIB, Message};
use crate::world::World;

const SEEDS: u64 = 1000;

fn random_fault(random: &mut Random, protection: Protection) -> Fault {
    let stall = Fault::Stall(random.time(ms(400)));
    let faults = [Fault::Reset, Fault::HalfReset, Fault::Silence, Fault::Slow, stall, Fault::Damage];
    random.pick(&faults[..faults.len() - usize::from(protection == Protection::Headers)])
}

/// Faults that must all be survived. They are finite in number, so progress is owed.
pub fn random_scenario(seed: u64, random: &mut Random) -> Scenario {
    let largest = random.pick(&[64, 8 << 10, BULK + 1, MIB / 4 + 1, MAX_CHUNK + 1, 2 * MIB]);
    let (count, laziness) =
        (1 + random.scaled(if largest == 64 { 400 } else { 40 }), random.pick(&[0.0, 0.02, 0.3]));
    let message = |_| {
        let size = if random.chance(0.3) { largest - random.below(2) } else { random.scaled(largest) };
        let pauses =
            [(); 2].map(|()| if random.chance(laziness) { random.time(ms(500)) } else { Duration::ZERO });
        Message { size, room: random.pick(&[size, largest, MIB.max(size)]), pauses }
    };
    let mut scenario = Scenario { seed, ..Scenario::stream(&(0..count).map(message).collect::<Vec<_>>()) };
    let rails = random.pick(&[1, 1, 2, 3]);
    scenario.network.rails = (0..rails).map(|_| random.pick(&[1e9, 10e9, 100e9])).collect();
    let rate = random.pick(&[100e6, 1e9]);
    let caps = [Some(Cap::Shaped(rate)), Some(Cap::Queued(rate)), Some(Cap::Policed(rate)), None];
    scenario.network.cap = random.pick(&caps);
    scenario.network.buffer = random.pick(&[64 * KIB, MIB]);
    scenario.network.loss = random.pick(&[0.0, 0.0, 0.005]);
    scenario.network.round_trip = us(random.pick(&[10, 100, 2000, 60_000]));
    scenario.network.socket_buffer = random.pick(&[16 * KIB, 256 * KIB, 4 * MIB]);
    scenario.network.slow_one_in = random.pick(&[None, Some(7)]);
    scenario.workload.comms[0].window = 1 + random.scaled(MAX_REQUESTS - 1);
    scenario.max_flows = random.pick(&[1, 4, 64]);
    (scenario.unruly, scenario.zero_copy) = (random.chance(0.7), random.chance(0.5));
    let protection = random.pick(&[
        Protection::Headers,
        Protection::Checksum,
        Protection::Checksum,
        Protection::Encryption,
    ]);
    scenario.protection = protection;
    scenario.compression = random.pick(&[Compression::Off, Compression::Auto, Compression::On]);
    scenario.threads = random.pick(&[1, 1, 4, 11]);
    for dial in 0..random.scaled(24) {
        let side = random.below(2);
        let byte = random.scaled(if side == SENDER { 2 * largest + 1024 } else { 1024 });
        scenario.faults.push(random.chance(0.7).then(|| (side, byte, random_fault(random, protection))));
        scenario.lost_syns.extend(random.chance(0.1).then_some(dial));
    }
    for _ in 0..random.below(4) {
        let incidents = [
            Incident::All(random_fault(random, protection)),
            Incident::Outage { rail: random.below(rails), lasts: random.time(ms(20_000)) },
            Incident::Pause { rank: random.below(2), lasts: random.time(ms(200_000)) },
        ];
        scenario.incidents.push((random.time(ms(500)), random.pick(&incidents)));
    }
    scenario
}

#[test]
fn every_byte_arrives_whatever_the_faults() {
    for_each_seed(SEEDS, |seed| drop(World::survive(random_scenario(seed, &mut Random(seed)))));
}

#[test]
fn an_abort_or_an_exit_ends_the_other_side_and_damages_nothing() {
    for_each_seed(SEEDS, |seed| {
        let mut random = Random(!seed);
        let mut scenario = random_scenario(seed, &mut random);
        let (side, aborts) = (random.below(2), random.chance(0.7));
        let incident = if aborts { Incident::Abort { rank: side } } else { Incident::Exit { rank: side } };
        scenario.incidents.push((random.time(ms(200)), incident));
        let world = World::new(scenario).run(HOUR);
        let [sent, received] = [SENDER, RECEIVER].map(|end| world.callers[end].done_at.len());
        let survivor = world.endpoint(1 - side);
        let never_met = side == SENDER && survivor.posted() == 0;
        assert!(never_met || (world.callers[1 - side].closed && survivor.is_over()), "the survivor hangs");
        assert!(!aborts || world.endpoint(side).is_over(), "the aborted end lingers");
        assert!(!aborts || side == RECEIVER || received >= sent, "a send that was done was lost");
    });
}

/// With no close and no exit handler, as after `_exit`. An acknowledgement then resets a flow, and what the network
/// has lost of it is gone.
#[test]
fn a_sender_that_ends_the_moment_that_its_sends_are_done_loses_none() {
    for_each_seed(SEEDS, |seed| {
        let mut random = Random(!seed);
        let mut scenario = random_scenario(seed, &mut random);
        (scenario.faults, scenario.incidents) = Default::default();
        scenario.network.loss = random.pick(&[0.0, 0.005, 0.05]);
        let mut world = World::new(scenario).run_until(|world| world.callers[SENDER].unfinished() == 0);
        world.suffer(Incident::Exit { rank: SENDER });
        let world = world.run(HOUR);
        assert_eq!(world.callers[RECEIVER].unfinished(), 0, "{}", world.kernel.describe());
    });
}

#[test]
fn a_seed_replays_exactly() {
    let run = || World::survive(random_scenario(5, &mut Random(5))).callers[RECEIVER].done_at.clone();
    assert_eq!(run(), run());
}
