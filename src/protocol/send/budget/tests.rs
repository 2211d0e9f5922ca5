use super::*;

/// What a thread writes in a second.
const WRITE_RATE: f64 = 2e9;

/// A comm alone on its interface, which reports once an epoch.
#[derive(Default)]
struct Comm {
    budget: FlowBudget,
    share: Share,
    now: Time,
    workers: usize,
    /// What each report also brings while it has one flow.
    leftover: u64,
}

impl Comm {
    /// Its flows after each epoch, where it carries `rate(flows)` bytes a second.
    fn run(&mut self, epochs: usize, mut rate: impl FnMut(f64) -> f64) -> Vec<usize> {
        let epoch = |_| {
            let working = self.share.flows.max(1);
            let (rate, leftover) = (rate(working as f64), if working == 1 { self.leftover } else { 0 });
            let report = Report {
                delivered: (rate * EPOCH_TIME.as_secs_f64()) as u64 + leftover,
                leftover,
                writing: EPOCH_TIME.mul_f64(rate / WRITE_RATE),
                working,
                backlog: 1,
                round_trip: Duration::ZERO,
                min_round_trip: Duration::ZERO,
                threads: self.workers.max(1),
                least_flows: 1,
                fan_in: 1,
            };
            self.budget.update(&mut self.share, report, self.now);
            self.now += EPOCH_TIME;
            self.share.flows
        };
        (0..epochs).map(epoch).collect()
    }

    fn settle(&mut self, rate: impl FnMut(f64) -> f64) -> usize {
        self.run(200, rate);
        self.share.flows
    }
}

#[test]
fn capped_flows_grow_to_twice_as_many_as_fill_the_link() {
    assert_eq!(Comm::default().settle(|flows| 1e9 * flows.min(24.0)), 48);
}

#[test]
fn what_idled_flows_deliver_during_a_probe_does_not_make_flows_dwindle() {
    assert_eq!(Comm { leftover: 3 << 20, ..Comm::default() }.settle(|flows| 1e9 * flows.min(24.0)), 48);
}

#[test]
fn congestion_during_a_probe_does_not_make_flows_multiply() {
    let flows = Comm::default().settle(|flows| if flows > 1.0 { 10e9 } else { 0.1e9 });
    assert_eq!(flows, (HEADROOM * HEADROOM * FIRST_FLOWS) as usize);
}

#[test]
fn a_probe_that_begins_in_a_slow_phase_of_the_job_still_finds_that_one_flow_is_enough() {
    for start in 0..4 {
        let mut phases = [1e9, 8e9, 5e9, 8e9].into_iter().cycle().skip(start);
        let flows = Comm::default().run(FIRST_SPELL + 2 * EPOCHS, |_| phases.next().unwrap());
        assert_eq!(flows.last(), Some(&1), "from phase {start}: {flows:?}");
    }
}

#[test]
fn a_probe_of_a_steady_job_ends_at_its_first_slow_epoch() {
    let flows = Comm::default().run(200, |flows| 1e9 * flows.min(2.5));
    assert_eq!(
        flows.iter().filter(|&&flows| flows == 1).count(),
        2,
        "a stale epoch, and one more: {flows:?}"
    );
}

#[test]
fn a_link_that_speeds_up_during_a_probe_does_not_keep_many_flows_for_long() {
    let mut comm = Comm::default();
    let first = comm.run(2 * FIRST_SPELL + EPOCHS + 2, |_| 1e9);
    assert!(first.ends_with(&[1, 8]), "the probe with many has just begun: {first:?}");
    assert_eq!(comm.run(2 * FIRST_SPELL + EPOCHS, |_| 4e9).last(), Some(&1));
}

#[test]
fn a_link_that_slows_down_is_no_case_for_more_flows_where_the_probe_had_as_many() {
    let mut comm = Comm { workers: 16, ..Comm::default() };
    comm.run(FIRST_SPELL + 1, |_| 4.0 * WRITE_RATE);
    assert_eq!(comm.run(2 * EPOCHS, |_| WRITE_RATE).into_iter().max(), Some(16));
}

#[test]
fn a_slow_link_gets_flows_for_few_workers_and_a_job_that_speeds_up_soon_has_them_all() {
    let mut comm = Comm { workers: 11, ..Comm::default() };
    assert_eq!((comm.settle(|_| 1e9), comm.share.threads), (2, 11));
    assert_eq!(comm.run(2 * EPOCHS, |flows| WRITE_RATE / 2.0 * flows).last(), Some(&11));
}

#[test]
fn few_flows_that_fill_the_link_under_a_cap_do_not_dwindle_in_a_lull() {
    let mut comm = Comm { workers: 11, ..Comm::default() };
    assert_eq!(comm.settle(|flows| 0.5e9 * flows.min(7.0)), 7);
    assert_eq!(comm.run(3 * EPOCHS, |_| 1e9).last(), Some(&7));
    let lull = comm.run(400, |_| 1e9);
    assert!(lull.contains(&8) && lull.last() >= Some(&6), "a probe is in it: {lull:?}");
}
