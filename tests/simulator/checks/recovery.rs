//! Each fault by itself: what it costs, or how it fails.

use std::time::Duration;

use nccl_net_braid::protocol::wire::frame::Oversize;
use nccl_net_braid::protocol::wire::record::Protection;
use nccl_net_braid::protocol::{BULK, Failure};

use crate::net::Fault;
use crate::scenario::{HOUR, Incident, RECEIVER, SENDER, Scenario, TIMEOUT, ms};
use crate::workload::{KIB, MIB, Message};
use crate::world::World;

/// The flows that an interface starts with.
const FIRST_BUDGET: usize = 16;

fn stream_with(incident: Incident) -> Scenario {
    Scenario { incidents: vec![(ms(100), incident)], ..Scenario::stream(&[Message::of(MIB); 300]) }
}

fn longest_gap(world: &World) -> Duration {
    world.callers[RECEIVER].done_at.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
}

fn failure(world: &World, side: usize) -> (Failure, Duration) {
    world.callers[side].failure.expect("it should have failed")
}

#[test]
fn any_fault_at_any_byte_of_any_frame_is_survived() {
    // Handshake, empty and small messages, a large message's header, probes and farewell.
    let late = Message { pauses: [Duration::ZERO, ms(5)], ..Message::of(BULK + 2) };
    let script = [Message::of(0), Message::of(40), late, Message::of(8)];
    let tail = BULK + 300..BULK + 700;
    for fault in
        [Fault::Reset, Fault::HalfReset, Fault::Silence, Fault::Stall(ms(200)), Fault::Slow, Fault::Damage]
    {
        for (side, byte) in (0..500)
            .chain(tail.clone())
            .map(|byte| (SENDER, byte))
            .chain((0..400).map(|byte| (RECEIVER, byte)))
        {
            let world = World::survive(Scenario {
                faults: vec![Some((side, byte, fault))],
                protection: Protection::Checksum,
                ..Scenario::stream(&script)
            });
            let finished = *world.callers[RECEIVER].done_at.last().unwrap();
            assert!(finished < ms(250), "{fault:?} at byte {byte} of side {side} took {finished:?}");
        }
    }
}

#[test]
fn damage_is_counted_by_the_end_that_reads_it_and_mended() {
    for protection in [Protection::Checksum, Protection::Encryption] {
        for (side, byte) in [(SENDER, 230), (SENDER, 5000), (RECEIVER, 100)] {
            let faults = vec![Some((side, byte, Fault::Damage))];
            let world = World::survive(Scenario {
                faults,
                protection,
                max_flows: 1,
                ..Scenario::stream(&[Message::of(MIB); 4])
            });
            let counts = [side, 1 - side].map(|end| world.endpoint(end).tally(world.now()).damaged_frames);
            assert_eq!(counts, [0, 1], "byte {byte} of side {side}, {protection:?}");
        }
    }
}

#[test]
fn losing_every_flow_costs_milliseconds() {
    for (fault, limit) in [(Fault::Reset, ms(10)), (Fault::Silence, ms(100))] {
        // With many flows, and with one beside others on standby. In the probe between the two, resends may go
        // to flows that are dead too. That uses up their budget, and the rest wait until they are called silent.
        for at in (20..200).step_by(20).map(ms) {
            let incidents = vec![(at, Incident::All(fault))];
            let scenario = Scenario { incidents, ..Scenario::stream(&[Message::of(MIB); 300]) };
            let gap = longest_gap(&World::survive(scenario));
            let limit = if at == ms(40) && matches!(fault, Fault::Silence) { ms(1200) } else { limit };
            assert!(gap < limit, "{fault:?} at {at:?} cost {gap:?}");
        }
    }
}

#[test]
fn a_fast_flow_that_dies_with_a_chunk_half_written_is_replaced() {
    for byte in (8 * MIB..9 * MIB).step_by(100 * KIB) {
        let mut scenario = Scenario { threads: 4, ..Scenario::stream(&[Message::of(MIB); 300]) };
        (scenario.network.rails, scenario.network.socket_buffer) = (vec![100e9], 128 * KIB);
        scenario.faults = vec![None, Some((SENDER, byte, Fault::Silence))];
        let gap = longest_gap(&World::survive(scenario));
        assert!(gap < ms(100), "a fault at byte {byte} cost {gap:?}");
    }
}

#[test]
fn a_lone_flow_that_turns_slow_is_replaced() {
    for max_flows in [1, 64] {
        let incidents = vec![(ms(8000), Incident::All(Fault::Slow))];
        let world = World::survive(Scenario {
            incidents,
            max_flows,
            ..Scenario::stream(&vec![Message::of(MIB); 12_000])
        });
        let finished = *world.callers[RECEIVER].done_at.last().unwrap();
        assert!(finished < ms(10_500), "{finished:?}, against 10.07 s at full speed");
    }
}

#[test]
fn a_slow_flow_is_replaced_though_each_of_its_small_messages_is_only_a_little_late() {
    for at in (100..300).step_by(37) {
        let mut scenario = Scenario { max_flows: 1, ..Scenario::stream(&vec![Message::of(4 * KIB); 20_000]) };
        (scenario.network.rails, scenario.incidents) =
            (vec![2e9], vec![(ms(at), Incident::All(Fault::Slow))]);
        scenario.workload.comms[0].window = 8;
        let finished = *World::survive(scenario).callers[RECEIVER].done_at.last().unwrap();
        assert!(finished < ms(500), "{finished:?} after a fault at {at} ms, against 0.33 s at full speed");
    }
}

#[test]
fn flows_that_all_turn_slow_are_left_behind_whenever_that_happens() {
    for at in (0..800).step_by(13) {
        let mut scenario = Scenario::stream(&vec![Message::of(MIB); 300]);
        (scenario.network.rails, scenario.incidents) =
            (vec![800e6], vec![(ms(at), Incident::All(Fault::Slow))]);
        let finished = *World::survive(scenario).callers[RECEIVER].done_at.last().unwrap();
        assert!(finished < ms(3600), "{finished:?} after a fault at {at} ms, against 3.2 s at full speed");
    }
}

#[test]
fn a_comm_that_may_have_one_flow_keeps_looking_for_a_fast_one() {
    let mut scenario = Scenario { max_flows: 1, ..Scenario::stream(&vec![Message::of(MIB); 300]) };
    (scenario.network.rails, scenario.incidents) = (vec![800e6], vec![(ms(500), Incident::All(Fault::Slow))]);
    scenario.faults = [None].into_iter().chain([Some((SENDER, 0, Fault::Slow)); 10]).collect();
    let finished = *World::survive(scenario).callers[RECEIVER].done_at.last().unwrap();
    assert!(finished < ms(100_000), "{finished:?}, against 270 s on a slow flow");
}

#[test]
fn lost_syns_do_not_wait_for_the_kernel() {
    let world = World::survive(Scenario { lost_syns: vec![0, 1, 2], ..Scenario::stream(&[Message::of(8)]) });
    assert!(world.callers[RECEIVER].done_at[0] < ms(100));
}

#[test]
fn an_outage_shorter_than_the_timeout_is_ridden_out() {
    let lasts = TIMEOUT - ms(2000);
    let world = World::survive(stream_with(Incident::Outage { rail: 0, lasts }));
    assert!(longest_gap(&world) < lasts + ms(500));
    assert!(
        world.kernel.connections.len() < 1000,
        "{} dials do not look like backing off",
        world.kernel.connections.len()
    );
}

#[test]
fn an_outage_longer_than_the_timeout_fails_both_sides() {
    let world = World::new(stream_with(Incident::Outage { rail: 0, lasts: HOUR })).run(HOUR);
    // A receiver learns of it from keep-alive probes, which are this far apart.
    let keep_alive = ms(5000);
    for side in [SENDER, RECEIVER] {
        let (cause, at) = failure(&world, side);
        assert!(
            matches!(cause, Failure::Unreachable(_)) && at > TIMEOUT - ms(500) && at < TIMEOUT + keep_alive,
            "{at:?}"
        );
    }
}

#[test]
fn connecting_times_out_too_unless_the_timeout_is_off() {
    let incidents = vec![(Duration::ZERO, Incident::Outage { rail: 0, lasts: 2 * TIMEOUT })];
    let scenario = Scenario { incidents, ..Scenario::stream(&[Message::of(8)]) };
    assert!(matches!(failure(&World::new(scenario.clone()).run(HOUR), SENDER).0, Failure::Unreachable(_)));
    World::survive(Scenario { timeout: None, ..scenario });
}

#[test]
fn a_peer_that_is_late_or_paused_for_hours_is_no_error() {
    for side in [SENDER, RECEIVER] {
        let mut script = vec![Message::of(MIB); 8];
        script[6].pauses[side] = 3 * HOUR;
        let world = World::survive(Scenario::stream(&script));
        // A receiver pings a late sender four times in a timeout.
        let pings = if side == SENDER { (3 * HOUR).div_duration_f64(TIMEOUT / 4) as usize } else { 0 };
        assert!(world.kernel.connections.len() <= FIRST_BUDGET + 2 + pings);
        assert_eq!(world.endpoint(SENDER).tally(world.now()).replacements, 0);
        let world = World::survive(stream_with(Incident::Pause { rank: side, lasts: 3 * HOUR }));
        // Flows that start again together may look like stragglers, once.
        assert!(world.endpoint(SENDER).tally(world.now()).replacements < FIRST_BUDGET as u64);
    }
}

#[test]
fn an_exit_is_an_error_after_five_seconds_of_refusals() {
    for side in [SENDER, RECEIVER] {
        let (cause, at) =
            failure(&World::new(stream_with(Incident::Exit { rank: side })).run(HOUR), 1 - side);
        assert!(cause == Failure::PeerGone && (ms(5100)..ms(6000)).contains(&at), "{cause:?} at {at:?}");
    }
}

#[test]
fn a_send_larger_than_its_receive_fails_both_sides_with_both_sizes() {
    for (size, room, late) in [(9, 8, 0), (9, 8, 5), (MIB, 8, 0), (MIB + 1, MIB, 0)] {
        let oversized = Message { size, room, pauses: [Duration::ZERO, ms(late)] };
        let world = World::new(Scenario::stream(&[Message::of(8), oversized, Message::of(MIB)])).run(HOUR);
        let expected = Failure::Oversize(Oversize { sent: size as u32, room: room as u32 });
        assert_eq!([SENDER, RECEIVER].map(|side| failure(&world, side).0), [expected; 2]);
        assert_eq!(world.callers[RECEIVER].done_at.len(), 1);
    }
}
