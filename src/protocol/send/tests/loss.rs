use std::time::Duration;

use super::fixture::{Comm, KIB, MIB, ms, us};
use crate::protocol::Time;
use crate::protocol::liveness::Liveness;
use crate::protocol::send::loss::LossDetector;
use crate::protocol::send::outbox::Standing;

/// Flow 0 has sent 64 KiB at time 0, and TCP has had no answer. With no round trip it is late after
/// 1 ms + 1.5 × 1 ms.
struct Case {
    comm: Comm,
    loss: LossDetector,
    has_room: bool,
}

impl Case {
    fn new() -> Self {
        let (mut comm, mut loss) = (Comm::with_flows(2), LossDetector::default());
        comm.send(0, 64 * KIB, Time::ZERO);
        comm.kernel.silences.insert(0, Duration::ZERO);
        loss.is_multipath = true;
        Self { comm, loss, has_room: true }
    }

    fn sibling_delivers(mut self, sent_at: Time, took: Duration) -> Self {
        self.comm.send(1, KIB, sent_at);
        self.deliver(1, sent_at + took);
        self
    }

    fn overtaken() -> Self {
        Self::new().sibling_delivers(ms(2), us(100))
    }

    fn deliver(&mut self, flow: usize, now: Time) {
        let delivery = self.comm.deliver(flow, now);
        self.loss.handle_delivery(self.comm.flow(flow), delivery, now);
    }

    fn is_benched_at(&mut self, now: Time) -> bool {
        let Comm { flows, queue, kernel, .. } = &mut self.comm;
        self.loss.review(flows, queue, kernel, self.has_room, now);
        self.comm.flow(0).outbox.is_benched()
    }
}

#[test]
fn an_overtaken_flow_is_benched_once_it_is_late_and_its_chunks_are_handed_back() {
    let mut case = Case::overtaken();
    assert!(!case.is_benched_at(us(2400)) && case.comm.queue.next_unsent().is_none());
    assert!(case.is_benched_at(us(2600)) && case.comm.queue.next_unsent().is_some());
}

#[test]
fn the_allowance_grows_with_the_round_trip() {
    let mut case = Case::new().sibling_delivers(ms(17), us(100));
    case.loss.round_trip = ms(20);
    assert_eq!([32, 33].map(|at| case.is_benched_at(ms(at))), [false, true]);
}

#[test]
fn only_a_sibling_that_sent_later_and_arrived_on_time_is_evidence() {
    let benched = |sent_at, took| Case::new().sibling_delivers(sent_at, took).is_benched_at(ms(10));
    assert_eq!([benched(us(1200), us(100)), benched(us(1300), us(100))], [false, true]);
    assert_eq!([benched(ms(2), us(1100)), benched(ms(2), us(900))], [false, true]);
}

#[test]
fn a_flow_with_nothing_in_flight_is_waiting_for_the_receiver() {
    let mut case = Case::overtaken();
    case.comm.kernel.silences.clear();
    assert!(!case.is_benched_at(ms(10)) && !case.is_benched_at(ms(10_000)));
}

#[test]
fn nothing_is_resent_into_a_full_interface() {
    assert!(!Case { has_room: false, ..Case::overtaken() }.is_benched_at(ms(500)));
}

#[test]
fn where_one_flow_is_enough_a_late_one_gets_50_ms() {
    let mut case = Case::overtaken();
    case.loss.is_multipath = false;
    assert_eq!([49, 50].map(|at| case.is_benched_at(ms(at))), [false, true]);
}

#[test]
fn a_flow_is_dead_after_a_second_of_silence_with_no_sibling_to_compare() {
    // The kernel's ticks are coarse, so the silence is counted from a probe, here at 20 ms.
    let benched_and_silent = [1069, 1070].map(|at| {
        let mut case = Case::new();
        case.is_benched_at(ms(20));
        case.comm.kernel.silences.insert(0, ms(at));
        (case.is_benched_at(ms(at)), case.comm.flow(0).silent)
    });
    assert_eq!(benched_and_silent, [(false, false), (true, true)]);
}

#[test]
fn a_needless_resend_doubles_the_margin_and_a_useful_one_halves_it() {
    for (was_useful, late_after) in [(false, us(4000)), (true, us(2500))] {
        let mut case = Case::overtaken();
        assert!(case.is_benched_at(ms(3)));
        case.deliver(0, ms(4));
        assert_eq!(case.comm.flow(0).outbox.standing, Standing::Standby);
        if was_useful {
            case.loss.handle_replaced();
        }
        case.comm.send(0, 64 * KIB, ms(10));
        case = case.sibling_delivers(us(12_200), us(100));
        let benched = [late_after - us(100), late_after + us(100)].map(|at| case.is_benched_at(ms(10) + at));
        assert_eq!(benched, [false, true]);
    }
}

#[test]
fn a_benched_flow_that_misses_its_second_chance_stays_benched() {
    let mut case = Case::overtaken();
    assert!(case.is_benched_at(ms(3)));
    case.deliver(0, ms(5));
    assert!(case.comm.flow(0).outbox.is_benched());
}

#[test]
fn resends_stop_when_their_budget_is_spent_and_resume_as_bytes_are_delivered() {
    let mut case = Case::new();
    case.comm.send(0, 4 * MIB, Time::ZERO);
    case = case.sibling_delivers(ms(2), us(100));
    assert!(case.is_benched_at(ms(3)));
    // The bucket is overdrawn by just over 64 KiB, which eight times as many repay.
    let benched = [(500 * KIB, 10), (32 * KIB, 20)].map(|(size, at)| {
        case.comm.flow(0).outbox.standing = Standing::Active;
        case.comm.send(1, size, ms(at));
        case.deliver(1, ms(at));
        case.is_benched_at(ms(at))
    });
    assert_eq!(benched, [false, true]);
}

#[test]
fn probes_back_off_to_half_a_second() {
    let loss = LossDetector::default();
    let next = [0, 30, 400, 600].map(|last| loss.next_probe(Time::ZERO, ms(last), ms(2)));
    assert_eq!(next, [2, 60, 800, 1100].map(ms));
}

#[test]
fn a_flow_that_tcp_has_emptied_is_dead_if_the_peer_answers_only_on_another() {
    let dead = [(1, true), (0, true), (1, false)].map(|(answering, is_emptied)| {
        let (mut comm, mut liveness) = (Comm::with_flows(2), Liveness::default());
        comm.send(0, MIB, ms(1));
        comm.flow(0).outbox.excused_at = ms(if is_emptied { 900 } else { 0 });
        comm.flow(answering).heard = ms(1100);
        [1500, 2000, 2500].map(|now| {
            liveness.check(&mut comm.flows, &comm.kernel, 0, ms(now));
            comm.flow(0).silent
        })
    });
    assert_eq!(dead, [[false, false, true], [false; 3], [false; 3]]);
}

#[test]
fn a_peer_that_is_heard_is_not_called_silent_for_what_is_in_flight() {
    let silent = [0, 400].map(|heard| {
        let (mut comm, mut liveness) = (Comm::with_flows(1), Liveness::default());
        comm.kernel.silences.insert(0, ms(5));
        comm.flow(0).heard = ms(heard);
        liveness.check(&mut comm.flows, &comm.kernel, 0, ms(500));
        liveness.is_silent()
    });
    assert_eq!(silent, [true, false]);
}
