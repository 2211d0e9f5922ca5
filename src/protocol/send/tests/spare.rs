use std::time::Duration;

use super::fixture::{Comm, KIB, ms};
use crate::protocol::Time;
use crate::protocol::send::spare::Spare;

const PATIENCE: Duration = ms(50);

/// Both flows have had bytes in flight since time 0.
fn held_up() -> Comm {
    let mut comm = Comm::with_flows(2);
    for flow in 0..2 {
        comm.send(flow, 64 * KIB, Time::ZERO);
        comm.kernel.silences.insert(flow, Duration::ZERO);
    }
    comm
}

fn wants_a_spare(comm: &Comm, utilization: Option<f64>, may_try: bool, after: u64) -> bool {
    let mut spare = Spare::default();
    for at in [0, after] {
        spare.review(&comm.flows, &comm.kernel, utilization, || may_try, PATIENCE, ms(at));
    }
    spare.is_wanted()
}

#[test]
fn a_spare_is_tried_after_25_ms_on_an_interface_that_is_under_half_used() {
    assert_eq!([24, 25].map(|after| wants_a_spare(&held_up(), Some(0.1), true, after)), [false, true]);
    assert_eq!([0.51, 0.49].map(|used| wants_a_spare(&held_up(), Some(used), true, 25)), [false, true]);
}

#[test]
fn none_is_tried_while_a_flow_waits_for_the_receiver_or_has_no_work() {
    let (mut for_the_receiver, mut without_work) = (held_up(), held_up());
    for_the_receiver.kernel.silences.remove(&1);
    without_work.deliver(1, ms(1));
    assert!(![for_the_receiver, without_work].iter().any(|comm| wants_a_spare(comm, Some(0.0), true, 999)));
}

#[test]
fn only_a_long_silence_counts_with_no_known_peak_or_out_of_turn() {
    let after = |silence, utilization, may_try| {
        let mut comm = held_up();
        comm.kernel.silences.values_mut().for_each(|it| *it = ms(silence));
        wants_a_spare(&comm, utilization, may_try, 25)
    };
    assert_eq!([24, 25].map(|silence| after(silence, None, true)), [false, true]);
    assert_eq!([199, 200].map(|silence| after(silence, Some(0.0), false)), [false, true]);
}

#[test]
fn spares_that_meet_a_queue_vote_against_and_come_half_as_often_each_time() {
    let (comm, mut spare) = (held_up(), Spare::default());
    let tried: Vec<_> = (0..500)
        .filter(|&at| {
            spare.review(&comm.flows, &comm.kernel, Some(0.0), || true, PATIENCE, ms(at));
            spare.is_wanted() && !spare.handle_new_flow(comm.ids[0], true)
        })
        .collect();
    assert_eq!((tried, spare.votes), (vec![25, 75, 175, 375], -4));
}

#[test]
fn a_spare_votes_for_more_flows_once_it_has_delivered_its_probe() {
    let (mut comm, mut spare) = (held_up(), Spare::default());
    let review = |spare: &mut Spare, comm: &Comm, at| {
        spare.review(&comm.flows, &comm.kernel, Some(0.0), || true, PATIENCE, ms(at));
        spare.votes
    };
    [0, 25].into_iter().for_each(|at| _ = review(&mut spare, &comm, at));
    assert!(spare.handle_new_flow(comm.ids[1], false));
    assert_eq!(review(&mut spare, &comm, 26), 0);
    comm.deliver(1, ms(27));
    assert_eq!(review(&mut spare, &comm, 27), 1);
}
