//! When no other path would do better, Braid adds nothing: no resend, no replacement, no lasting flow.

use std::time::Duration;

use crate::net::{Connection, Network};
use crate::random::{Random, for_each_seed};
use crate::scenario::{Incident, RECEIVER, SENDER, Scenario, clean, ms, us};
use crate::workload::{KIB, MIB, Message, Workload};
use crate::world::World;

const SEEDS: u64 = 12;
/// Trials may come and go at first. After this long, flows at work are counted in so many spells.
const SETTLING: Duration = ms(2000);
/// A stall can feign a trial's gain, and until the check of it a chunk or two may be resent.
const RESENT_WHILE_SETTLING: u64 = 128 * KIB as u64;
const SPELLS: u32 = 9;
const SPELL: Duration = ms(250);
/// More than it takes to probe a spare flow.
const AT_WORK: usize = 96 * KIB;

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
    while at < SETTLING + SPELLS * SPELL {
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
    let mut world = World::new(Scenario { seed, ..make(&mut random, network.clone()) }).run(SETTLING);
    let (comms, delivered) = (world.senders().count(), world.delivered());
    let resent = |world: &World| world.senders().map(|it| it.tally(world.now()).resent_bytes).sum::<u64>();
    let resent_early = resent(&world);
    assert!(resent_early <= RESENT_WHILE_SETTLING, "{resent_early} bytes resent at first, on {network:?}");
    let mut crowded_spells = vec![0; comms];
    for spell in 1..=SPELLS {
        let written = |it: &Connection| it.sockets[SENDER].sender.written;
        let before: Vec<_> = world.kernel.connections.iter().map(written).collect();
        world = world.run(SETTLING + spell * SPELL);
        let mut at_work = vec![0; comms];
        for (index, it) in world.kernel.connections.iter().enumerate() {
            at_work[it.comm] += u32::from(written(it) > before.get(index).unwrap_or(&0) + AT_WORK);
        }
        crowded_spells.iter_mut().zip(at_work).for_each(|(spells, flows)| *spells += u32::from(flows > 1));
    }
    let crowded_spells = crowded_spells.into_iter().max().unwrap_or(0);
    let resent = resent(&world) - resent_early;
    let replaced: u64 = world.senders().map(|it| it.tally(world.now()).replacements).sum();
    assert!(world.delivered() > delivered, "nothing moves on {network:?}");
    assert!(
        resent == 0 && replaced == 0 && crowded_spells <= SPELLS / 2,
        "{resent} bytes resent, {replaced} flows replaced, {} dials for {comms} comms, a comm used extra flows in \
         {crowded_spells} of {SPELLS} spells, on {network:?}",
        world.kernel.connections.len()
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
