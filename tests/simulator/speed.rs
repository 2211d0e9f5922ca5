//! What the scheduler reaches on modelled links. Time is virtual, so nothing here is timed.
//! `cargo test --test simulator speed -- --nocapture` prints the figures.

use std::time::Duration;

use nccl_net_braid::protocol::EAGER_MAX;
use nccl_net_braid::protocol::frame::HEADER_BYTES;

use crate::caller::Message;
use crate::network::Fault;
use crate::world::{Incident, Scenario, World};
use crate::{MIB, RECEIVER, SENDER, ms, scenario, survive};

struct Figures {
    gbit: f64,
    resent: f64,
    flows: usize,
}

/// Streams NCCL's ring messages, and measures between `from` and `until`.
fn measure(mut scenario: Scenario, from: Duration, until: Duration) -> Figures {
    let bytes = scenario.network.rails.iter().sum::<f64>() / 8.0 * until.as_secs_f64();
    scenario.script = vec![Message::of(MIB); bytes as usize / MIB + 8];
    let world = World::new(scenario).run(until);
    let side = |side| world.ends.iter().skip(side).step_by(2);
    let messages = side(RECEIVER).flat_map(|end| &end.caller.done_at).filter(|&&at| at > from).count();
    let tallies = || side(SENDER).map(|end| end.endpoint.tally(until));
    Figures {
        gbit: (messages * MIB) as f64 * 8e-9 / (until - from).as_secs_f64(),
        resent: tallies().map(|it| it.resent_bytes).sum::<u64>() as f64
            / tallies().map(|it| it.bytes).sum::<u64>() as f64,
        flows: side(SENDER).map(|end| end.endpoint.flows().count()).max().unwrap(),
    }
}

fn capped(link_gbit: f64, flow_gbit: f64, comms: usize) -> Scenario {
    let mut scenario = Scenario { comms, ..scenario(Vec::new()) };
    (scenario.network.rails, scenario.network.flow_rate) = (vec![link_gbit * 1e9], flow_gbit * 1e9);
    scenario
}

#[test]
fn a_clean_link_keeps_one_flow() {
    let figures = measure(capped(10.0, 10.0, 1), ms(100), ms(1000));
    assert!(figures.gbit > 9.8 && figures.flows == 1, "{} Gbit/s on {} flows", figures.gbit, figures.flows);
}

#[test]
fn small_messages_in_large_slots_draw_no_credit_until_a_large_one_needs_it() {
    let mut script = vec![Message { room: MIB, ..Message::of(8) }; 480];
    script.push(Message::of(EAGER_MAX + 1));
    let world = survive(scenario(script));
    let answers = world.connections[0].pipes[RECEIVER].sent / HEADER_BYTES;
    let finished = *world.ends[RECEIVER].caller.done_at.last().unwrap();
    assert!(answers < 40 && finished < ms(1), "{answers} answers, finished at {finished:?}");
}

#[test]
fn a_capped_link_is_filled_with_few_resends() {
    for (slow_one_in, most_resent) in [(None, 0.01), (Some(7), 0.1)] {
        for comms in [1, 2, 4] {
            let mut scenario = capped(4.0, 0.25, comms);
            (scenario.network.slow_one_in, scenario.network.packet) = (slow_one_in, 16 << 10);
            let Figures { gbit, resent, flows } = measure(scenario, ms(1000), ms(3000));
            println!(
                "{comms} comms, slow {slow_one_in:?}: {gbit:.2} of 4 Gbit/s, {flows} flows, {resent:.4} resent"
            );
            assert!(gbit > 3.7 && resent < most_resent);
        }
    }
}

#[test]
fn replacements_that_are_slow_too_hold_up_no_message() {
    let settled = ms(6000);
    let mut scenario = Scenario { script: vec![Message::of(MIB); 4000], ..capped(4.0, 0.25, 1) };
    let before = World::new(scenario.clone()).run(settled).connections;
    let victim = before.iter().position(|it| it.sockets[SENDER].flow.is_some()).unwrap();
    scenario.faults = vec![None; before.len()];
    scenario.faults[victim] = Some((SENDER, before[victim].pipes[SENDER].sent + MIB, Fault::Slow));
    let [good, bad] = [0, 3].map(|slow_replacements| {
        let mut scenario = scenario.clone();
        scenario.faults.extend(vec![Some((SENDER, 0, Fault::Slow)); slow_replacements]);
        let world = World::new(scenario).run(settled + ms(500));
        world.ends[SENDER].endpoint.tally(world.now)
    });
    assert_eq!((good.replacements, bad.replacements), (1, 4));
    assert_eq!(bad.resent_bytes, good.resent_bytes);
}

#[test]
fn fast_links_are_filled_despite_stragglers() {
    // Enough channels for NCCL's 4 MiB on each to cover the round trip and a message's own time.
    for (link, flow, trip_us, comms) in
        [(100.0, 10.0, 50, 2), (100.0, 10.0, 500, 4), (400.0, 25.0, 50, 4), (400.0, 25.0, 500, 12)]
    {
        let mut scenario = capped(link, flow, comms);
        (scenario.network.round_trip, scenario.network.slow_one_in) =
            (Duration::from_micros(trip_us), Some(7));
        let Figures { gbit, flows, .. } = measure(scenario, ms(300), ms(500));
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
