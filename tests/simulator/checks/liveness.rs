//! While both processes run, with no proxy between them, a comm with work pending at both ends makes
//! progress or fails within the timeout, whatever the network does to packets of any size.

use std::time::Duration;

use nccl_net_braid::protocol::{Failure, Symptom, Time};

use super::properties::random_scenario;
use crate::net::{Cap, Fault, Filter, HEADERS, Verdict};
use crate::random::{Random, for_each_seed};
use crate::scenario::{HOUR, Incident, RECEIVER, SENDER, Scenario, TIMEOUT, ms};
use crate::workload::{KIB, MIB, Message};
use crate::world::World;

const SEEDS: u64 = 500;
/// A silence is noticed by keep-alives, and then new flows get their chance.
const DETECTION: Duration = ms(6000);

fn stream_through(filter: Filter, from: Time) -> Scenario {
    Scenario {
        incidents: vec![(from, Incident::Filter(filter))],
        ..Scenario::stream(&[Message::of(MIB); 300])
    }
}

fn check_behind_a_random_filter(seed: u64) {
    let mut random = Random(seed.rotate_left(17));
    let mut scenario = random_scenario(seed, &mut random);
    let timeout = ms(random.pick(&[5000, 20_000]));
    // Around bare acknowledgements, frame headers, handshakes and each step of packet size.
    let edges = [0, 53, 85, 120, 181, 400, 577, 1281, 1501, 4000];
    let smallest = random.pick(&edges);
    let filter = Filter {
        sizes: (smallest, if random.chance(0.7) { usize::MAX } else { smallest + random.pick(&edges) }),
        sides: random.pick(&[[true, true], [true, false], [false, true]]),
        rail: None,
        verdict: random.pick(&[Verdict::Drop, Verdict::Drop, Verdict::Reset]),
        until: Time::MAX,
    };
    scenario.timeout = Some(timeout);
    scenario.incidents.retain(|(_, incident)| !matches!(incident, Incident::Pause { .. }));
    scenario.incidents.push((random.time(ms(300)), Incident::Filter(filter)));
    // A message with a short last chunk could make progress that its caller does not see.
    let whole = |size: usize| if size < 4 * KIB { size } else { (size - size % (4 * KIB)).min(68 * KIB) };
    let script = &mut scenario.workload.comms[0].script;
    *script = script.iter().map(|it| Message { size: whole(it.size), ..*it }).collect();
    let (mut world, mut now) = (World::new(scenario), Time::ZERO);
    let (mut acknowledged, mut acknowledged_at) = (0, Time::ZERO);
    while [SENDER, RECEIVER].iter().all(|&end| !world.endpoint(end).is_over())
        && world.callers[RECEIVER].unfinished() > 0
    {
        // An acknowledgement is progress too, though its send may have been done long before.
        let messages = world.endpoint(SENDER).tally(now).messages;
        if messages > acknowledged {
            (acknowledged, acknowledged_at) = (messages, now);
        }
        let events = world.callers.iter().flat_map(|it| [it.posted_at.last(), it.done_at.last()]);
        let stalled = now - events.flatten().copied().fold(acknowledged_at, Time::max);
        assert!(
            stalled < timeout + DETECTION,
            "seed {seed} hangs behind {filter:?}\n{}",
            world.kernel.describe()
        );
        now += ms(250);
        world = world.run(now);
    }
}

#[test]
fn a_comm_makes_progress_or_fails_within_the_timeout() {
    for_each_seed(SEEDS, check_behind_a_random_filter);
}

#[test]
fn new_flows_that_stick_on_one_rail_do_not_make_a_late_sender_an_error() {
    for seconds in [5, 20, 120] {
        for sides in [[false, true], [true, true]] {
            let filter = Filter { sides, rail: Some(1), ..Filter::black_hole(HEADERS) };
            let mut script = [Message::of(MIB); 20];
            script[10].pauses[SENDER] = ms(200_000);
            let mut scenario = Scenario::stream(&script);
            (scenario.network.rails, scenario.timeout) = (vec![1e9; 2], Some(Duration::from_secs(seconds)));
            scenario.incidents.push((Time::ZERO, Incident::Filter(filter)));
            let mut world = World::new(scenario);
            for second in 1..200 {
                world = world.run(Duration::from_secs(second));
                assert_eq!(world.endpoint(RECEIVER).symptom(), None, "at {second} s of {seconds}, {sides:?}");
            }
            assert_eq!(world.run(HOUR).callers[RECEIVER].unfinished(), 0);
        }
    }
}

#[test]
fn flows_that_a_proxy_swallows_are_replaced() {
    for_each_seed(SEEDS, |seed| {
        let mut random = Random(seed.rotate_left(29));
        let mut scenario = random_scenario(seed, &mut random);
        scenario.timeout = Some(ms(20_000));
        scenario.incidents.clear();
        scenario.faults.iter_mut().flatten().for_each(|(.., fault)| *fault = Fault::Swallowed);
        // Each ping that is swallowed doubles the wait for the next.
        scenario.faults.truncate(8);
        if random.chance(0.7) {
            scenario.incidents.push((ms(300) + random.time(ms(300)), Incident::All(Fault::Swallowed)));
        }
        let world = World::new(scenario).run(HOUR);
        let outcome = [SENDER, RECEIVER].map(|end| world.callers[end].unfinished());
        assert_eq!(outcome, [0, 0], "seed {seed}\n{}", world.kernel.describe());
    });
}

#[test]
fn a_black_hole_is_passed_with_the_largest_packets_that_fit() {
    for (mtu, limit, seconds) in [(1500, 1500, 4), (1450, 1280, 6), (600, 576, 8)] {
        for from in [Time::ZERO, ms(100)] {
            let world = World::survive(stream_through(Filter::black_hole(mtu), from));
            assert_eq!(world.endpoint(SENDER).packet_limit(), Some(limit));
            let finished = *world.callers[RECEIVER].done_at.last().unwrap();
            assert!(finished < Duration::from_secs(seconds), "{finished:?} behind an MTU of {mtu}");
        }
    }
}

#[test]
fn a_black_hole_is_passed_by_a_comm_that_is_quick_to_resend() {
    for (size, from) in [20 * KIB, 60 * KIB].into_iter().flat_map(|it| [(it, ms(700)), (it, ms(900))]) {
        let mut scenario = Scenario::stream(&vec![Message::of(size); 60 * MIB / size]);
        // Under a cap many flows are known to help.
        (scenario.network.rails, scenario.network.cap) = (vec![400e6], Some(Cap::Shaped(50e6)));
        scenario.incidents.push((from, Incident::Filter(Filter::black_hole(1500))));
        assert_eq!(World::survive(scenario).endpoint(SENDER).packet_limit(), Some(1500));
    }
}

#[test]
fn a_path_that_passes_only_handshakes_is_an_error_that_says_so() {
    let world = World::new(stream_through(Filter::black_hole(300), ms(100))).run(HOUR);
    let (cause, at) = world.callers[SENDER].failure.unwrap();
    assert!(
        matches!(cause, Failure::Unreachable(_)) && (TIMEOUT..TIMEOUT + DETECTION).contains(&at),
        "{at:?}"
    );
    assert!(matches!(world.endpoint(SENDER).symptom(), Some(Symptom::DataLost(_))));
}

#[test]
fn refusals_are_ridden_out_for_five_seconds_and_for_a_minute_at_first() {
    for (from, lasts, survives) in
        [(100, 4900, true), (100, 5900, false), (0, 59_000, true), (0, 61_000, false)]
    {
        let until = ms(from + lasts);
        let filter =
            Filter { sizes: (0, usize::MAX), sides: [true; 2], rail: None, verdict: Verdict::Reset, until };
        let world = World::new(stream_through(filter, ms(from))).run(HOUR);
        let causes = [SENDER, RECEIVER].map(|end| world.callers[end].failure.map(|it| it.0));
        assert_eq!(causes.contains(&Some(Failure::PeerGone)), !survives, "{causes:?} after {lasts} ms");
        assert_eq!(world.callers[RECEIVER].unfinished() == 0, survives);
    }
}

#[test]
fn a_forgotten_flow_is_replaced_though_the_timeout_is_shorter_than_its_silence() {
    for late in [SENDER, RECEIVER] {
        let mut script = [Message::of(MIB); 2];
        script[1].pauses[late] = ms(20_000);
        let incidents = (1..4).map(|nth| (nth * ms(5000), Incident::All(Fault::Silence))).collect();
        World::survive(Scenario { incidents, timeout: Some(ms(2000)), ..Scenario::stream(&script) });
    }
}

#[test]
fn only_a_stopped_peer_is_said_not_to_answer() {
    for side in [SENDER, RECEIVER] {
        let mut script = [Message::of(MIB); 300];
        let stopped = Scenario {
            incidents: vec![(ms(100), Incident::Pause { rank: side, lasts: HOUR })],
            ..Scenario::stream(&script)
        };
        let world = World::new(stopped).run(TIMEOUT - ms(1000));
        assert_eq!(world.endpoint(1 - side).symptom(), None);
        let world = world.run(TIMEOUT + ms(2000));
        assert!(matches!(world.endpoint(1 - side).symptom(), Some(Symptom::Unanswered(_))));
        script[100].pauses[side] = HOUR;
        assert_eq!(World::new(Scenario::stream(&script)).run(3 * TIMEOUT).endpoint(1 - side).symptom(), None);
    }
}

#[test]
fn a_peer_that_is_cut_off_is_never_said_to_be_stopped() {
    // Keep-alives show the cut later than the shortest timeout, by how it falls between them.
    for (timeout, cut_at) in [2000, 5000].into_iter().flat_map(|it| (1..20).map(move |nth| (it, 110 * nth))) {
        let mut script = [Message::of(MIB); 2];
        script[1].pauses = [ms(cut_at), ms(cut_at / 2)];
        let incidents = vec![(ms(cut_at), Incident::Outage { rail: 0, lasts: HOUR })];
        let mut world =
            World::new(Scenario { incidents, timeout: Some(ms(timeout)), ..Scenario::stream(&script) });
        for step in 0..100 {
            world = world.run(ms(cut_at + 100 * step));
            for side in [SENDER, RECEIVER] {
                let symptom = world.endpoint(side).symptom();
                assert!(!matches!(symptom, Some(Symptom::Unanswered(_))), "{side}, cut at {cut_at} ms");
            }
        }
    }
}

#[test]
fn an_abort_delivers_what_a_socket_would_have_held() {
    // An even seed closes without deregistering, and so copies nothing.
    for (seed, size, count) in [(1, MIB, 4), (2, 100 * KIB, 1)] {
        let mut scenario = Scenario::stream(&vec![Message::of(size); count]);
        (scenario.seed, scenario.network.rails, scenario.workload.comms[0].window) = (seed, vec![1e9], count);
        let posted = World::new(scenario.clone()).run(HOUR).callers[SENDER].posted_at[count - 1];
        scenario.incidents.push((posted + Duration::from_micros(1), Incident::Abort { rank: SENDER }));
        let world = World::new(scenario).run(HOUR);
        assert_eq!([SENDER, RECEIVER].map(|end| world.callers[end].done_at.len()), [0, count]);
    }
}
