use super::fixture::{Comm, RATE, ms, us};
use crate::protocol::send::outbox::Standing;
use crate::protocol::send::paths;

#[test]
fn a_handshake_met_a_queue_if_it_took_over_twice_the_shortest() {
    let met = [2200, 2201].map(|micros| {
        let mut comm = Comm::with_flows(2);
        comm.kernel.round_trips.extend([(0, ms(1)), (1, us(micros))]);
        assert_eq!(paths::judge_new_flow(&mut comm.flows, &comm.kernel), Some((comm.ids[0], false)));
        paths::judge_new_flow(&mut comm.flows, &comm.kernel).unwrap().1
    });
    assert_eq!(met, [false, true]);
}

#[test]
fn a_queue_under_half_as_long_as_the_other_flows_wait_is_not_theirs() {
    let met = [8, 9].map(|theirs| {
        let mut comm = Comm::with_flows(2);
        comm.kernel.round_trips.extend([(0, ms(1)), (1, ms(4))]);
        comm.kernel.smoothed_round_trip = Some(ms(theirs));
        paths::judge_new_flow(&mut comm.flows, &comm.kernel);
        paths::judge_new_flow(&mut comm.flows, &comm.kernel).unwrap().1
    });
    assert_eq!(met, [true, false]);
}

#[test]
fn a_flow_that_met_a_queue_is_used_only_if_paths_differ_or_there_is_no_other() {
    let mut comm = Comm::with_flows(3);
    for flow in comm.flows.iter_mut() {
        (flow.outbox.standing, flow.outbox.met_queue) = (Standing::Standby, Some(true));
    }
    let active = [false, true].map(|is_multipath| {
        paths::select(&mut comm.flows, 0, 3, is_multipath);
        comm.active().len()
    });
    assert_eq!(active, [1, 3]);
}

#[test]
fn the_oldest_flow_is_kept_unless_it_is_below_half_the_typical_rate() {
    let kept = [0.51, 0.49].map(|share| {
        let mut comm = Comm::with_flows(2);
        comm.set_rate(0, share * RATE);
        paths::select(&mut comm.flows, 0, 1, true);
        comm.active()
    });
    assert_eq!(kept, [[0], [1]]);
}

#[test]
fn flows_on_different_receive_queues_are_preferred() {
    let mut comm = Comm::with_flows(3);
    [5, 5, 6].into_iter().enumerate().for_each(|(at, queue)| comm.flow(at).queue = Some(queue));
    paths::select(&mut comm.flows, 0, 2, true);
    assert_eq!(comm.active(), [0, 2]);
}

#[test]
fn a_rate_is_forgotten_once_the_flow_has_been_passed_over_for_long() {
    let known = [100, 101].map(|latest| {
        let mut comm = Comm::with_flows(2);
        comm.set_rate(0, RATE);
        comm.flow(1).outbox.used_at = ms(latest);
        paths::forget_stale_rates(&mut comm.flows, ms(100));
        comm.flow(0).outbox.estimate.rate().is_some()
    });
    assert_eq!(known, [true, false]);
}

#[test]
fn a_benched_flow_is_replaced_at_its_deadline() {
    let mut comm = Comm::with_flows(2);
    comm.flow(0).outbox.standing = Standing::Benched { by: ms(5) };
    assert_eq!([4, 5].map(|at| paths::usable(&comm.flows, 0, ms(at))), [2, 1]);
}

#[test]
fn a_quiet_standby_is_suspected_only_once_no_flow_is_active() {
    let suspects =
        [(Standing::Active, 4), (Standing::Benched { by: ms(9) }, 4), (Standing::Benched { by: ms(9) }, 6)]
            .map(|(second, standby_heard)| {
                let mut comm = Comm::with_flows(3);
                comm.send(0, 1 << 20, ms(5));
                comm.flow(0).outbox.standing = Standing::Benched { by: ms(9) };
                comm.flow(1).outbox.standing = second;
                comm.flow(2).outbox.standing = Standing::Standby;
                comm.flow(2).heard = ms(standby_heard);
                paths::suspect_standby(&comm.flows).map(|id| id.slot())
            });
    assert_eq!(suspects, [None, Some(2), None]);
}

#[test]
fn a_rail_whose_rate_is_forgotten_is_tried_at_that_of_the_fastest() {
    for slow in 0..2 {
        let mut comm = Comm::with_flows(2);
        comm.flow(1).rail = 1;
        comm.set_rate(slow, RATE / 100.0);
        paths::share_typical_rate(&mut comm.flows, slow);
        comm.flow(1 - slow).outbox.used_at = ms(101);
        paths::forget_stale_rates(&mut comm.flows, ms(100));
        paths::share_typical_rate(&mut comm.flows, slow);
        assert_eq!(comm.flow(slow).outbox.typical_rate, RATE);
    }
}
