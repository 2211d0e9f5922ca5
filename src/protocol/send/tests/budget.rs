use super::fixture::{Kernel, MIB, ms};
use crate::protocol::Time;
use crate::protocol::send::budget::{FlowBudget, Report, Share};

/// Comms that each report every 10 ms, on an interface that carries five times what a flow does.
struct Run {
    budget: FlowBudget,
    shares: Vec<Share>,
    now: Time,
}

impl Run {
    fn with_comms(count: usize) -> Self {
        let (budget, mut shares) = (FlowBudget::default(), Vec::new());
        shares.resize_with(count, Share::default);
        shares.iter_mut().for_each(|share| budget.set_working(share, 1, Time::ZERO));
        let mut run = Self { budget, shares, now: Time::ZERO };
        (0..8).for_each(|_| _ = run.vote(0));
        run
    }

    fn vote(&mut self, votes: i32) -> usize {
        self.now += ms(10);
        self.budget.handle_delivered(5 * MIB as u64);
        let report = Report { fastest: 100.0 * MIB as f64, votes, ..Report::default() };
        self.budget.update(&mut self.shares[0], report, 1, ms(10), &Kernel::default(), self.now);
        self.shares[0].flows
    }
}

#[test]
fn a_majority_of_three_spares_says_whether_paths_differ() {
    let mut run = Run::with_comms(2);
    assert_eq!([1, 1, 1].map(|vote| run.vote(vote)), [1, 1, 10]);
    assert_eq!([-5, -1].map(|vote| run.vote(vote)), [10, 1]);
}

#[test]
fn busy_comms_share_the_interfaces_budget() {
    assert_eq!([1, 2, 10, 256].map(|comms| Run::with_comms(comms).vote(3)), [20, 10, 2, 1]);
}

#[test]
fn comms_that_are_not_busy_take_no_part_of_it() {
    let mut run = Run::with_comms(2);
    let mut idle: Vec<_> = (0..300).map(|_| Share::default()).collect();
    for share in &mut idle {
        [1, 0].into_iter().for_each(|working| run.budget.set_working(share, working, run.now));
    }
    assert_eq!(run.vote(3), 10);
}

#[test]
fn what_was_learnt_outlasts_a_gap_and_serves_a_new_comm() {
    let mut run = Run::with_comms(1);
    run.vote(3);
    run.budget.set_working(&mut run.shares[0], 0, run.now);
    (run.now, run.shares[0]) = (run.now + ms(60_000), Share::default());
    run.budget.set_working(&mut run.shares[0], 1, run.now);
    assert_eq!(run.vote(0), 20);
    assert!(run.shares[0].utilization > Some(0.99));
}

#[test]
fn dials_are_limited_to_128_at_once_and_64_a_second() {
    let budget = FlowBudget::default();
    let granted =
        [10_000, 10_000, 10_500, 99_000].map(|at| (0..999).filter(|_| budget.may_dial(ms(at))).count());
    assert_eq!(granted, [128, 0, 32, 128]);
}

#[test]
fn a_spare_that_meets_a_queue_makes_the_next_wait_twice_as_long() {
    let mut run = Run::with_comms(1);
    for pause in [40, 80, 160] {
        run.vote(-1);
        let may_try =
            [pause - 1, pause, pause].map(|after| run.budget.may_try_spare(ms(10), run.now + ms(after)));
        assert_eq!(may_try, [false, true, false]);
    }
}
