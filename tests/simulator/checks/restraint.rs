//! When no other path would do better, Braid adds next to nothing: few resends, and few dials.

use std::time::Duration;

use crate::net::Network;
use crate::random::{Random, for_each_seed};
use crate::scenario::{Incident, RECEIVER, SENDER, Scenario, clean, ms, us};
use crate::workload::{KIB, MIB, Message, Workload};
use crate::world::World;

const SEEDS: u64 = 6;
const LASTS: Duration = ms(4000);
/// Outside a crowd, resends cost at most this part of what is delivered.
const DELIVERED_PER_RESENT: u64 = 100;
/// What an interface starts with, as many again for a probe, and a few pings.
const DIALS_PER_RANK: usize = 2 * 16 + 8;

fn random_network(random: &mut Random) -> Network {
    Network {
        round_trip: us(random.pick(&[50, 200, 1000])),
        buffer: random.pick(&[256 * KIB, MIB, 4 * MIB]),
        mtu: random.pick(&[1500, 8896]),
        fifo: random.chance(0.3),
        ..clean(random.pick(&[500e6, 1e9, 2e9]))
    }
}

/// More than a run can carry, in the sizes of a ring or of an all-to-all.
fn endless(random: &mut Random) -> Vec<Message> {
    let size = random.pick(&[128 * KIB, MIB]);
    vec![Message::of(size); 1200 * MIB / size]
}

fn two_comms(random: &mut Random) -> Workload {
    Workload::new(2, 1).stream([SENDER, RECEIVER], 2, &endless(random))
}

/// Stops a rank again and again, for up to `longest`.
fn pauses(random: &mut Random, rank: usize, longest: Duration) -> Vec<(Duration, Incident)> {
    let (mut incidents, mut at) = (Vec::new(), Duration::ZERO);
    while at < LASTS {
        let lasts = random.time(longest);
        at += longest.mul_f64(0.1) + random.time(longest);
        incidents.push((at, Incident::Pause { rank, lasts }));
        at += lasts;
    }
    incidents
}

fn assert_restraint(seed: u64, make: fn(&mut Random, Network) -> Scenario) {
    let mut random = Random(seed);
    let network = random_network(&mut random);
    let world = World::new(Scenario { seed, ..make(&mut random, network.clone()) }).run(LASTS);
    let tallies = || world.senders().map(|it| it.tally(world.now()));
    let (resent, replaced) =
        tallies().fold((0, 0), |sum, it| (sum.0 + it.resent_bytes, sum.1 + it.replacements));
    let (delivered, dials) = (world.delivered() as u64, world.kernel.connections.len());
    // In a crowd, flows time out or fall far below their peak, and are replaced. The link must stay full.
    let is_crowded = world.kernel.dropped > 0 || world.scenario.hosts.is_some();
    let fills_link = delivered as f64 * 8.0 > 0.85 * network.rails[0] * LASTS.as_secs_f64();
    let is_quiet = resent < delivered / DELIVERED_PER_RESENT && dials <= DIALS_PER_RANK * world.ranks.len();
    assert!(
        is_quiet || (is_crowded && fills_link),
        "{resent} of {delivered} bytes resent, {replaced} flows replaced, {dials} dials, on {network:?}",
    );
}

#[test]
fn under_incast() {
    for_each_seed(SEEDS, |seed| {
        assert_restraint(seed, |random, network| {
            let (senders, script) = (random.pick(&[3, 7, 15]), endless(random));
            let to_the_first = |workload: Workload, rank| workload.stream([rank, 0], 1, &script);
            Scenario::new(network, (1..=senders).fold(Workload::new(senders + 1, 1), to_the_first))
        })
    });
}

#[test]
fn with_eight_ranks_on_one_nic() {
    for_each_seed(SEEDS, |seed| {
        assert_restraint(seed, |random, network| {
            let script = endless(random);
            let across =
                |workload: Workload, pair: usize| workload.stream([2 * pair, 2 * pair + 1], 1, &script);
            Scenario { hosts: Some(2), ..Scenario::new(network, (0..8).fold(Workload::new(16, 1), across)) }
        })
    });
}

#[test]
fn with_a_busy_receiver() {
    for_each_seed(SEEDS, |seed| {
        assert_restraint(seed, |random, network| {
            let busy_rank = Some((RECEIVER, network.rails[0] * random.pick(&[0.1, 0.3, 0.7])));
            Scenario { busy_rank, ..Scenario::new(network, two_comms(random)) }
        })
    });
}

#[test]
fn with_a_rank_that_stalls_now_and_then() {
    for_each_seed(SEEDS, |seed| {
        assert_restraint(seed, |random, network| {
            let incidents = pauses(random, RECEIVER, ms(500));
            Scenario { incidents, ..Scenario::new(network, Workload::new(2, 2).ring(MIB)) }
        })
    });
}

#[test]
fn with_a_receiver_that_is_late_to_post() {
    for_each_seed(SEEDS, |seed| {
        assert_restraint(seed, |random, network| {
            let mut script = endless(random);
            for message in &mut script {
                if random.chance(0.02) {
                    message.pauses[RECEIVER] = random.time(ms(300));
                }
            }
            Scenario::new(network, Workload::new(2, 1).stream([SENDER, RECEIVER], 2, &script))
        })
    });
}

#[test]
fn with_threads_that_lose_their_cores() {
    for_each_seed(SEEDS, |seed| {
        assert_restraint(seed, |random, network| {
            let incidents = [SENDER, RECEIVER].map(|rank| pauses(random, rank, ms(30))).concat();
            Scenario { incidents, ..Scenario::new(network, two_comms(random)) }
        })
    });
}
