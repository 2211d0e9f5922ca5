use super::fixture::ms;
use crate::protocol::send::capacity::{Capacity, Direction, Reading};

/// Bytes a second: 1 MB in each epoch of 10 ms.
const BASE: f64 = 100e6;

#[derive(Default)]
struct Run {
    capacity: Capacity,
    reading: Reading,
}

impl Run {
    /// Rates are multiples of [`BASE`].
    fn epochs(&mut self, count: usize, own: f64, all: f64) -> Option<Direction> {
        for _ in 0..count {
            self.reading.clock += ms(10);
            self.reading.bytes.own += own * BASE / 100.0;
            self.reading.bytes.all += all * BASE / 100.0;
            self.capacity.handle_reading(self.reading, ms(10), 2, true);
        }
        self.capacity.trial()
    }

    fn on_trial(all: f64) -> Self {
        let mut run = Self::default();
        assert_eq!(run.epochs(2, 1.0, all), Some(Direction::More));
        run
    }

    fn epochs_until_a_trial(&mut self, rate: f64) -> usize {
        (1..).find(|_| self.epochs(1, rate, rate).is_some()).unwrap()
    }

    fn gains(mut self, own: f64, all: f64) -> bool {
        self.epochs(2, own, all);
        self.capacity.flows_are_the_limit
    }
}

#[test]
fn a_trial_waits_until_the_rate_has_stopped_growing() {
    let starts = [1.26, 1.24].map(|growth| {
        let mut run = Run::default();
        run.epochs(1, 1.0, 1.0);
        run.epochs(1, growth, growth).is_some()
    });
    assert_eq!(starts, [false, true]);
}

#[test]
fn more_flows_must_gain_a_quarter() {
    assert_eq!([1.24, 1.26].map(|rate| Run::on_trial(1.0).gains(rate, rate)), [false, true]);
}

#[test]
fn a_gain_at_the_cost_of_the_hosts_other_ranks_does_not_count() {
    assert_eq!([8.4, 8.6].map(|all| Run::on_trial(8.0).gains(2.0, all)), [false, true]);
}

#[test]
fn a_gain_does_not_count_if_over_three_new_flows_in_four_met_a_queue() {
    let gains = [7, 6].map(|queued| {
        let mut run = Run::on_trial(1.0);
        run.capacity.handle_new_flows(queued, 2);
        run.gains(2.0, 2.0)
    });
    assert_eq!(gains, [false, true]);
}

#[test]
fn trials_that_gain_nothing_last_four_epochs_and_come_half_as_often_each_time() {
    let mut run = Run::on_trial(1.0);
    for pause in [32, 64, 128] {
        assert_eq!([run.epochs(3, 1.0, 1.0), run.epochs(1, 1.0, 1.0)], [Some(Direction::More), None]);
        assert_eq!(run.epochs_until_a_trial(1.0), pause);
    }
}

#[test]
fn a_first_gain_stands_only_if_going_back_loses_it() {
    let stands = [1.7, 1.5].map(|with_fewer| {
        let mut run = Run::on_trial(1.0);
        run.epochs(2, 2.0, 2.0);
        run.epochs_until_a_trial(2.0);
        assert_eq!(run.capacity.trial(), Some(Direction::Fewer));
        assert_eq!(run.epochs(3, with_fewer, with_fewer), None);
        run.capacity.flows_are_the_limit
    });
    assert_eq!(stands, [false, true]);
}

#[test]
fn the_budget_is_twice_the_need_and_up_to_four_times_or_20_where_flows_collide() {
    let budgets = [0, 1].map(|queued| {
        let mut run = Run::on_trial(1.0);
        run.capacity.handle_new_flows(queued, 7);
        run.epochs(1, 1.0, 1.0);
        [2.0, 4.0, 5.0, 10.0, 16.0].map(|needed| {
            run.capacity.peak_flow = BASE / needed;
            run.capacity.flows(false).round()
        })
    });
    assert_eq!(budgets, [[4.0, 8.0, 10.0, 20.0, 32.0], [8.0, 16.0, 20.0, 20.0, 32.0]]);
}
