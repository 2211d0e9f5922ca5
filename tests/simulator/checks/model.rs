//! The model itself, under Socket: it does what TCP does, and comes near the real switch.

use std::time::Duration;

use crate::net::{Cap, Fault, Network, SocketOptions};
use crate::rows::measure;
use crate::scenario::{HOUR, RECEIVER, SENDER, Scenario, Transport, clean, ms};
use crate::workload::{KIB, MIB, Message, Workload};
use crate::world::World;

const TRIP: Duration = ms(10);
/// Enough that the median does not hang on how the hashes fell.
const RUNS: u64 = 9;
const MSS: usize = 1448;

fn over_socket(network: Network, script: &[Message]) -> Scenario {
    Scenario { network, transport: Transport::Socket(1), ..Scenario::stream(script) }
}

/// So fast that only round trips count.
fn far() -> Network {
    Network { round_trip: TRIP, mtu: 1500, ..clean(100e9) }
}

fn arrivals(scenario: Scenario) -> Vec<Duration> {
    World::new(scenario).run(HOUR).callers.swap_remove(RECEIVER).done_at
}

fn whole_trips(time: Duration) -> u32 {
    time.div_duration_f64(TRIP) as u32
}

#[test]
fn slow_start_doubles_ten_segments_each_round_trip() {
    // The handshake takes one round trip, and the message's size one segment.
    for (segments, trips) in [(9, 1), (11, 2), (24, 2), (31, 3), (56, 3), (71, 4)] {
        let arrival = arrivals(over_socket(far(), &[Message::of(segments * MSS)]))[0];
        assert_eq!(whole_trips(arrival), trips, "{segments} segments");
    }
}

#[test]
fn the_window_outlasts_a_short_rest_but_not_a_long_one() {
    for (rest, trips) in [(ms(150), 0), (ms(2000), 3)] {
        let script = [Message::of(MIB), Message { pauses: [rest, ms(0)], ..Message::of(100 * MSS) }];
        let world = World::new(over_socket(far(), &script)).run(HOUR);
        let posted = TRIP + rest;
        assert_eq!(whole_trips(world.callers[RECEIVER].done_at[1] - posted), trips, "after {rest:?}");
    }
}

#[test]
fn a_lost_tail_costs_a_probe_and_a_lost_probe_costs_the_timeout() {
    let run = |lost_for, rto_min| {
        let mut scenario = over_socket(far(), &[Message::of(8 * MSS)]);
        scenario.faults = vec![Some((SENDER, 4 * MSS, Fault::Stall(lost_for)))];
        scenario.rto_min = rto_min;
        let world = World::new(scenario).run(HOUR);
        (world.callers[RECEIVER].done_at[0], world.kernel.connections[0].sockets[SENDER].sender.timeouts)
    };
    let linux = SocketOptions::LINUX.rto_min;
    let (probed, timed_out, tuned) = (run(ms(1), linux), run(ms(50), linux), run(ms(50), ms(40)));
    assert!(probed.0 < 10 * TRIP && probed.1 == 0, "{probed:?}");
    assert!(timed_out.0 > linux && timed_out.1 == 1, "{timed_out:?}");
    assert!(tuned.0 < linux && tuned.1 == 1, "{tuned:?}");
}

#[test]
fn a_receiver_that_does_not_read_stops_the_sender() {
    let late = Message { pauses: [ms(0), ms(1000)], ..Message::of(8 * MIB) };
    let world = World::new(over_socket(far(), &[late])).run(ms(900));
    assert_eq!(world.kernel.readable(0, RECEIVER), 64 * KIB);
    assert_eq!(world.run(HOUR).callers[RECEIVER].done_at.len(), 1);
}

#[test]
fn a_cap_holds_its_rate_and_only_a_policer_must_drop() {
    for (cap, drops) in
        [(Cap::Shaped(100e6), false), (Cap::Queued(100e6), false), (Cap::Policed(100e6), true)]
    {
        let network = Network { cap: Some(cap), buffer: 8 * MIB, ..clean(10e9) };
        let world = World::new(over_socket(network, &[Message::of(25_000_000)])).run(HOUR);
        let took = world.callers[RECEIVER].done_at[0];
        assert!(took > ms(1980) && (drops || took < ms(2020)), "{cap:?} took {took:?}");
        assert_eq!(world.kernel.dropped > 0, drops, "{cap:?}");
    }
}

#[test]
fn a_small_message_waits_behind_other_ranks_only_in_a_fifo() {
    let [fair, fifo] = [false, true].map(|fifo| {
        let small = Message { pauses: [ms(100), ms(0)], ..Message::of(8) };
        let workload =
            Workload::new(4, 1).stream([0, 1], 1, &[small]).stream([2, 3], 8, &[Message::of(8 * MIB)]);
        let scenario = Scenario::new(Network { fifo, ..clean(1e9) }, workload);
        arrivals(Scenario { hosts: Some(2), transport: Transport::Socket(1), ..scenario })[0] - ms(100)
    });
    assert!(fair < ms(2) && fifo > ms(4), "{fair:?} and {fifo:?}");
}

#[test]
fn socket_is_within_a_fifth_of_its_times_behind_the_real_switch() {
    // Milliseconds a round, by the referee on two cores. docs/simulator.md has the rows that are farther off.
    for (row, sockets, measured) in [
        ("dlrm lan", 1, 193.0),
        ("dlrm zone", 1, 237.0),
        ("dlrm zone", 4, 270.0),
        ("dlrm ecmp", 1, 548.0),
        ("dlrm ecmp", 4, 298.0),
        ("dlrm slow-host", 1, 675.0),
        ("dlrm slow-host", 4, 704.0),
        ("dlrm hotspot", 1, 3149.0),
        ("all-to-all lan", 1, 442.0),
        ("all-reduce region", 1, 26.1),
        ("ring lan", 1, 56.0),
    ] {
        let simulated = measure(row, Transport::Socket(sockets), RUNS).time.as_secs_f64() * 1e3;
        assert!((simulated / measured - 1.0).abs() < 0.2, "{row}, {sockets} sockets: {simulated:.0} ms");
    }
}
