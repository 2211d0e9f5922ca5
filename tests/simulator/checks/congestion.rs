//! Make before break: congestion alone never brings a warning, an error or smaller packets.

use std::time::Duration;

use nccl_net_braid::protocol::Time;

use crate::net::{Change, Filter, Network, Verdict};
use crate::random::{Random, for_each_seed};
use crate::scenario::{HOUR, Incident, RECEIVER, SENDER, Scenario, Transport, clean, ms, us};
use crate::workload::{KIB, MIB, Message, Workload};
use crate::world::World;

const SEEDS: u64 = 12;
const LASTS: Duration = Duration::from_secs(20);
/// Shorter than the run, so that a false diagnosis would fail it.
const TIMEOUT: Duration = Duration::from_secs(15);
const COMMS: usize = 32;
const MESSAGES: usize = 20;
const LOOK_EVERY: Duration = ms(250);

/// Many comms into a queue that holds a few packets, at a port that may turn slow.
fn overload(seed: u64) -> Scenario {
    let mut random = Random(seed);
    let network = Network {
        buffer: random.pick(&[30 * KIB, 64 * KIB]),
        mtu: random.pick(&[1500, 8896]),
        round_trip: us(random.pick(&[50, 1000])),
        host_burst: 256 * KIB,
        ..clean(200e6)
    };
    let senders = random.pick(&[1, 4, 16]);
    let script = vec![Message::of(128 * KIB); MESSAGES];
    let workload = (1..=senders)
        .fold(Workload::new(senders + 1, 1), |it, rank| it.stream([rank, 0], COMMS / senders, &script));
    let slower = Change::Port { host: 0, rate: random.pick(&[20e6, 50e6, 200e6]) };
    Scenario {
        incidents: vec![(ms(1000), Incident::Switch(slower))],
        seed,
        timeout: Some(TIMEOUT),
        threads: random.pick(&[1, 11]),
        ..Scenario::new(network, workload)
    }
}

#[test]
fn congestion_alone_is_no_fault_and_no_collapse() {
    for_each_seed(SEEDS, |seed| {
        let mut world = World::new(overload(seed));
        for look in 1..=LASTS.div_duration_f64(LOOK_EVERY) as u32 {
            world = world.run(look * LOOK_EVERY);
            for endpoint in (0..world.callers.len())
                .filter(|&end| world.callers[end].unfinished() > 0)
                .map(|end| world.endpoint(end))
            {
                let signs = (
                    endpoint.failure(),
                    endpoint.packet_limit(),
                    endpoint.symptom().filter(|it| it.is_worth_a_warning()),
                );
                assert_eq!(signs, (None, None, None), "seed {seed} at {:?}", world.now());
            }
        }
        let socket = World::new(Scenario { transport: Transport::Socket(1), ..overload(seed) });
        let [own, sockets] = [world, socket].map(|world| {
            let world = world.run(5 * LASTS);
            let mut times: Vec<_> =
                world.callers.iter().skip(1).step_by(2).flat_map(|it| it.done_at.clone()).collect();
            times.sort_unstable();
            // The last few wait for TCP's longest timeouts, on an empty link.
            times.get(COMMS * MESSAGES * 95 / 100).copied().unwrap_or(HOUR)
        });
        assert!(own < HOUR && sockets.div_duration_f64(own) > 0.88, "{own:?} against {sockets:?}");
    });
}

#[test]
fn a_flow_outlives_an_outage_where_no_new_one_can_open() {
    // The outage meets the comm with many flows, with one, and between the two.
    for (from, outage) in (60..200).step_by(20).flat_map(|from| [(ms(from), ms(2500)), (ms(from), ms(5000))])
    {
        let refusal = Filter { sizes: (0, usize::MAX), verdict: Verdict::DropDials, ..Filter::black_hole(0) };
        let loss = Incident::Outage { rail: 0, lasts: outage };
        let incidents = vec![(ms(50), Incident::Filter(refusal)), (from, loss)];
        let world =
            World::new(Scenario { incidents, ..Scenario::stream(&[Message::of(MIB); 300]) }).run(HOUR);
        assert_eq!(
            [SENDER, RECEIVER].map(|end| world.callers[end].unfinished()),
            [0, 0],
            "{outage:?} from {from:?}"
        );
    }
}

#[test]
fn a_size_limit_lifts_when_its_cause_has_gone() {
    let filter = Filter { until: ms(10_000), ..Filter::black_hole(600) };
    let mut scenario = Scenario::stream(&vec![Message::of(MIB); 1000]);
    (scenario.network.rails, scenario.incidents) =
        (vec![100e6], vec![(Time::ZERO, Incident::Filter(filter))]);
    let world = World::new(scenario).run(filter.until);
    assert_eq!(world.endpoint(SENDER).packet_limit(), Some(576));
    assert_eq!(world.run(3 * filter.until).endpoint(SENDER).packet_limit(), None);
}
