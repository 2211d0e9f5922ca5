//! What the scheduler reaches on modelled links. Time is virtual, so nothing here is timed.
//! `cargo test --test simulator speed -- --nocapture` prints the figures.

use std::time::Duration;

use crate::net::{Cap, Fault, Network};
use crate::rows;
use crate::scenario::{Incident, RECEIVER, SENDER, Scenario, Transport, clean, ms, us};
use crate::workload::{MIB, Message, Workload};
use crate::world::World;

struct Figures {
    gbit: f64,
    resent: f64,
    flows: usize,
}

/// Measures a stream between `from` and `until`.
fn measure(scenario: Scenario, from: Duration, until: Duration) -> Figures {
    let world = World::new(scenario).run(until);
    let receivers = world.callers.iter().skip(RECEIVER).step_by(2);
    let messages = receivers.flat_map(|caller| &caller.done_at).filter(|&&at| at > from).count();
    let tallies = || world.senders().map(|sender| sender.tally(until));
    Figures {
        gbit: (messages * MIB) as f64 * 8e-9 / (until - from).as_secs_f64(),
        resent: tallies().map(|it| it.resent_bytes).sum::<u64>() as f64
            / tallies().map(|it| it.bytes).sum::<u64>() as f64,
        flows: world.senders().map(|sender| sender.flows().count()).max().unwrap(),
    }
}

/// Streams more of NCCL's ring messages than any test waits for. The sender's kernel caps each flow.
fn capped(link_gbit: f64, flow_gbit: f64, comms: usize) -> Scenario {
    let workload = Workload::new(2, 1).stream([SENDER, RECEIVER], comms, &vec![Message::of(MIB); 20_000]);
    let mut scenario = Scenario::new(clean(link_gbit * 1e9), workload);
    scenario.network.cap = (flow_gbit < link_gbit).then_some(Cap::Shaped(flow_gbit * 1e9));
    scenario
}

#[test]
fn a_clean_link_keeps_one_flow() {
    assert!(measure(capped(10.0, 10.0, 1), ms(100), ms(1000)).gbit > 9.8);
    let mut world = World::new(capped(10.0, 10.0, 1)).run(ms(500));
    let written =
        |world: &World| world.kernel.connections.iter().map(|it| it.sockets[SENDER].sender.written).collect();
    let before: Vec<_> = written(&world);
    let mut counts = Vec::new();
    for millis in (2000..6000).step_by(100) {
        world = world.run(ms(millis));
        counts.push(world.endpoint(SENDER).flows().count());
    }
    let after: Vec<_> = written(&world);
    let carried = || after.iter().enumerate().map(|(index, bytes)| bytes - before.get(index).unwrap_or(&0));
    let share = carried().max().unwrap() as f64 / carried().sum::<usize>() as f64;
    // A probe's flows stand by for a second or two after it.
    assert!(
        share > 0.95 && counts.iter().filter(|&&count| count == 1).count() >= counts.len() / 2,
        "{share} {counts:?}"
    );
}

#[test]
fn a_capped_link_is_filled_with_few_resends() {
    for (slow_one_in, most_resent) in [(None, 0.01), (Some(7), 0.1)] {
        for comms in [1, 2, 4] {
            let mut scenario = capped(4.0, 0.25, comms);
            scenario.network.slow_one_in = slow_one_in;
            let Figures { gbit, resent, flows } = measure(scenario, ms(1000), ms(3000));
            println!(
                "{comms} comms, slow {slow_one_in:?}: {gbit:.2} of 4 Gbit/s, {flows} flows, {resent:.4} resent"
            );
            assert!(gbit > 3.7 && resent < most_resent);
        }
    }
}

#[test]
fn fast_links_are_filled_despite_stragglers() {
    // Enough channels for NCCL's 4 MiB on each to cover the round trip and a message's own time.
    for (link, flow, trip_us, comms) in
        [(100.0, 10.0, 50, 2), (100.0, 10.0, 500, 4), (400.0, 25.0, 50, 4), (400.0, 25.0, 500, 12)]
    {
        let mut scenario = capped(link, flow, comms);
        (scenario.network.round_trip, scenario.network.slow_one_in) = (us(trip_us), Some(7));
        let Figures { gbit, flows, .. } = measure(scenario, ms(150), ms(200));
        println!(
            "{link} Gbit/s, {trip_us} us, {comms} channels: {:.1}% on up to {flows} flows each",
            100.0 * gbit / link
        );
        assert!(gbit > 0.9 * link);
    }
}

#[test]
fn unequal_rails_add_up_and_a_lost_one_comes_back() {
    let mut scenario = capped(2.0, 100.0, 1);
    scenario.network.rails.push(1e9);
    assert!(measure(scenario.clone(), ms(200), ms(1200)).gbit > 2.7);
    scenario.incidents.push((ms(200), Incident::Outage { rail: 0, lasts: ms(3000) }));
    assert!(measure(scenario.clone(), ms(400), ms(3200)).gbit > 0.9);
    assert!(measure(scenario, ms(4000), ms(5000)).gbit > 2.7);
}

#[test]
fn a_rail_of_capped_flows_comes_back_beside_one_with_many() {
    let mut scenario = capped(1.0, 0.1, 1);
    scenario.network.rails.push(1e9);
    scenario.incidents.push((ms(14_000), Incident::Outage { rail: 1, lasts: ms(1000) }));
    let gbit = measure(scenario, ms(16_000), ms(17_000)).gbit;
    assert!(gbit > 1.8, "{gbit} Gbit/s");
}

#[test]
fn a_process_with_256_idle_comms_grows_the_busy_ones() {
    let [alone, crowded] = [0, 256].map(|idle| {
        let mut scenario = capped(4.0, 0.25, 2);
        // It has accepted as many as it has dialled.
        scenario.workload =
            scenario.workload.stream([SENDER, RECEIVER], idle, &[]).stream([RECEIVER, SENDER], idle, &[]);
        let world = World::new(scenario.clone()).run(ms(2000));
        assert!(world.senders().skip(2).all(|sender| sender.flows().count() == 1), "an idle comm grew");
        measure(scenario, ms(1000), ms(2000)).gbit
    });
    assert!(alone > 3.7 && crowded > 3.7, "{crowded} Gbit/s, and {alone} without the idle comms");
}

#[test]
fn flows_that_turn_slow_among_many_cost_little() {
    let mut scenario = capped(4.0, 0.25, 1);
    // Every third of the first flows, and of their replacements, after a few messages.
    scenario.faults =
        (0..100).map(|dial| (dial % 3 == 2).then_some((SENDER, 4 * MIB, Fault::Slow))).collect();
    let Figures { gbit, resent, .. } = measure(scenario, ms(1000), ms(3000));
    assert!(gbit > 3.5 && resent < 0.03, "{gbit} Gbit/s, {resent} resent");
}

/// A rank can send only as fast as it receives, so each must grow while its neighbours hold it back.
#[test]
fn every_rank_of_a_long_ring_grows_on_capped_flows() {
    let (hosts, settled) = (16, ms(3000));
    let network = Network { cap: Some(Cap::Queued(200e6)), ..clean(1e9) };
    let world = World::new(Scenario::new(network, Workload::new(hosts, 2).ring(MIB))).run(settled);
    let before = world.delivered();
    let gbit = (world.run(settled + ms(500)).delivered() - before) as f64 * 8e-9 / 0.5 / hosts as f64;
    assert!(gbit > 0.85, "{gbit} Gbit/s a host");
}

#[test]
fn a_training_step_is_about_as_quick_as_on_socket_and_far_quicker_on_bad_paths() {
    // Each beside the tuning of Socket that is best on it, but for `ecmp`, where four sockets beat Braid.
    // Which paths are hot makes runs differ fourfold, so that row takes more.
    for (row, sockets, least_speed, runs) in [
        ("dlrm lan", 1, 0.9, 3),
        ("dlrm zone", 1, 0.9, 3),
        ("dlrm ecmp", 1, 1.3, 3),
        ("dlrm slow-host", 1, 0.9, 3),
        ("dlrm hotspot", 4, 2.0, 15),
    ] {
        let [socket, braid] =
            [Transport::Socket(sockets), Transport::Braid].map(|it| rows::measure(row, it, runs));
        let speed = socket.time.div_duration_f64(braid.time);
        assert!(speed > least_speed, "{row}: {braid:?} against {socket:?}");
    }
}

#[test]
fn an_all_to_all_on_small_buffers_carries_few_extra_bytes_and_dials_little() {
    let [socket, braid] =
        [Transport::Socket(1), Transport::Braid].map(|it| rows::measure("all-to-all lan", it, 3));
    assert!(
        braid.carried < 1.03 * socket.carried && braid.dials_per_host <= 150,
        "{braid:?} against {socket:?}"
    );
}
