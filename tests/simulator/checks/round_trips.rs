//! What a message waits for: the path and its receive, never a timer or a round trip of Braid's own.

use std::time::Duration;

use nccl_net_braid::protocol::BULK;
use nccl_net_braid::protocol::wire::record::HEADER_BYTES;

use crate::fabrics::{mean_round_time, round_time};
use crate::net::{Change, Network};
use crate::random::{Random, for_each_seed};
use crate::scenario::{HOUR, Incident, RECEIVER, SENDER, Scenario, Transport, clean, ms, us};
use crate::workload::{KIB, MIB, Message, Workload};
use crate::world::World;

const SEEDS: u64 = 300;

/// No loss, and buffers for the whole of a fast path.
fn long_path(round_trip: Duration) -> Network {
    Network { round_trip, buffer: 64 * MIB, ..clean(10e9) }
}

#[test]
fn small_messages_draw_few_answers() {
    let world = World::survive(Scenario::stream(&vec![Message { room: MIB, ..Message::of(8) }; 480]));
    let answers = world.kernel.connections[0].sockets[RECEIVER].sender.sent / HEADER_BYTES;
    let finished = *world.callers[RECEIVER].done_at.last().unwrap();
    assert!(answers < 40 && finished < ms(1), "{answers} answers, finished at {finished:?}");
}

/// The path is so quick that the shortest timer, a millisecond, stands out from any number of round trips.
#[test]
fn a_send_never_waits_for_a_timer() {
    for_each_seed(SEEDS, |seed| {
        let mut random = Random(seed);
        let (small_ones, laziness) = (random.pick(&[0.5, 0.9, 0.995]), random.pick(&[0.0, 0.02, 0.3]));
        let message = |_| {
            let size = if random.chance(small_ones) {
                random.scaled(BULK)
            } else {
                BULK + 1 + random.scaled(64 * KIB)
            };
            let pauses = [(); 2].map(|()| if random.chance(laziness) { random.time(ms(150)) } else { ms(0) });
            Message { size, room: MIB, pauses }
        };
        let mut scenario = Scenario { seed, ..Scenario::stream(&(0..300).map(message).collect::<Vec<_>>()) };
        scenario.network = Network { round_trip: us(10), ..clean(100e9) };
        scenario.workload.comms[0].window = random.pick(&[1, 2, 4, 8]);
        let world = World::survive(scenario);
        let [sender, receiver] = [SENDER, RECEIVER].map(|end| &world.callers[end]);
        for (number, &done) in receiver.done_at.iter().enumerate() {
            let before = number.checked_sub(1).map_or(ms(0), |before| receiver.done_at[before]);
            let waited = done - before.max(sender.posted_at[number]).max(receiver.posted_at[number]);
            assert!(waited < us(500), "message {number} waited {waited:?}");
        }
    });
}

#[test]
fn a_long_path_costs_no_more_round_trips_than_on_socket() {
    for round_trip in [ms(2), ms(20), ms(60)] {
        for (ranks, bytes) in [(2, 4 * KIB), (2, 256 * KIB), (2, 2 * MIB), (4, 2 * MIB)] {
            let [socket, braid] = [Transport::Socket(1), Transport::Braid].map(|transport| {
                let scenario =
                    Scenario::new(long_path(round_trip), Workload::new(ranks, 2).all_reduce(bytes));
                mean_round_time(Scenario { transport, ..scenario }).0
            });
            let case = format!("{bytes} bytes on {ranks} ranks, {round_trip:?} apart");
            assert!(braid < socket + round_trip / 4, "{case}: {braid:?} against {socket:?}");
        }
    }
}

/// The all-reduce has two laps of two hops, and would take a fourth round trip if its sends waited for answers.
#[test]
fn sends_stop_waiting_for_answers_when_the_path_grows_long() {
    let round_trip = ms(100);
    let incidents = vec![(ms(100), Incident::Switch(Change::RoundTrip(round_trip)))];
    let scenario = Scenario::new(long_path(us(200)), Workload::new(2, 2).all_reduce(16 * MIB));
    let (time, _) = round_time(Scenario { incidents, ..scenario }, 30, 9);
    assert!(time < round_trip * 7 / 2, "{time:?}");
}

/// The next collective waits for the last send, and the link would idle while its acknowledgement returns.
#[test]
fn on_a_full_link_only_the_last_sends_are_done_before_they_arrive() {
    let network = Network { round_trip: us(200), ..clean(1e9) };
    let world = World::survive(Scenario { network, ..Scenario::stream(&[Message::of(256 * KIB); 200]) });
    let is_early =
        |number: usize| world.callers[SENDER].done_at[number] < world.callers[RECEIVER].done_at[number];
    assert_eq!([150, 199].map(is_early), [false, true]);
}

#[test]
fn nccls_window_does_not_limit_a_long_path() {
    let (round_trip, measured) = (ms(60), 20);
    let scenario =
        Scenario { network: long_path(round_trip), ..Scenario::stream(&vec![Message::of(128 * KIB); 8000]) };
    let world = World::new(scenario).run(ms(2000));
    let before = world.delivered();
    let carried = (world.run(ms(2000) + measured * round_trip).delivered() - before) / measured as usize;
    // Each round trip carries what a socket holds, where NCCL's window is half a MiB.
    assert!(carried > 3 * MIB, "{carried} bytes a round trip");
}

#[test]
fn a_send_is_done_before_its_acknowledgement_unless_it_went_without_a_copy() {
    // The first opens the flows.
    let script = [ms(0), ms(5000)].map(|pause| Message { pauses: [pause, ms(0)], ..Message::of(128 * KIB) });
    for zero_copy in [false, true] {
        let world =
            World::new(Scenario { network: long_path(ms(60)), zero_copy, ..Scenario::stream(&script) })
                .run(HOUR);
        let [sent, received] = [SENDER, RECEIVER].map(|end| world.callers[end].done_at[1]);
        assert_eq!(sent > received, zero_copy, "done at {sent:?}, received at {received:?}");
    }
}
