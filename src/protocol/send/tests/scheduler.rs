use super::fixture::{Blank, Comm, KIB, MIB, RATE, ms};
use crate::protocol::send::scheduler::Scheduler;
use crate::protocol::{Tally, Time};

/// The KiB of each chunk that each flow is given of one message.
fn chunks(mut comm: Comm, mut scheduler: Scheduler, size: usize) -> Vec<Vec<usize>> {
    comm.queue.post(Blank(size));
    scheduler.schedule(&mut comm.queue, &mut comm.flows, &mut Tally::default(), Time::ZERO);
    comm.flows.iter().map(|flow| flow.outbox.chunks().map(|it| it.len as usize / KIB).collect()).collect()
}

fn at_rate(rate: f64) -> Comm {
    let mut comm = Comm::with_flows(1);
    comm.flow(0).outbox.typical_rate = rate;
    comm
}

#[test]
fn a_chunk_takes_2_ms_and_is_at_least_64_kib() {
    let first =
        [0.1, 0.5, 1.0, 4.0].map(|share| chunks(at_rate(share * RATE), Scheduler::default(), MIB)[0][0]);
    assert_eq!(first, [64, 64, 128, 512]);
}

#[test]
fn a_flow_holds_a_round_trip_and_4_ms_unless_it_is_left_to_tcp() {
    let held = |round_trip, is_plain| {
        let mut scheduler = Scheduler::default();
        (scheduler.round_trip, scheduler.is_plain) = (ms(round_trip), is_plain);
        chunks(at_rate(RATE), scheduler, 4 * MIB)[0].iter().sum::<usize>()
    };
    assert_eq!([held(0, false), held(20, false), held(0, true)], [256, 1536, 4096]);
}

#[test]
fn a_message_is_striped_down_to_32_kib() {
    let used = [32, 64, 256].map(|kib| chunks(Comm::with_flows(4), Scheduler::default(), kib * KIB).concat());
    assert_eq!(used, [vec![32], vec![32, 32], vec![64; 4]]);
}

#[test]
fn fast_flows_take_larger_stripes_up_to_128_kib() {
    let first = [1.0, 2.0, 20.0].map(|speed| {
        let mut comm = Comm::with_flows(32);
        comm.flows.iter_mut().for_each(|flow| flow.outbox.typical_rate = speed * RATE);
        let mut scheduler = Scheduler::default();
        scheduler.peak_rate = speed * RATE;
        chunks(comm, scheduler, MIB).concat()[0]
    });
    assert_eq!(first, [64, 128, 128]);
}

#[test]
fn a_chunk_waits_for_a_fast_flow_if_a_slow_one_would_finish_it_later() {
    // The fast flow is full at two chunks, and would finish a third in three times the time of one.
    let on_the_slow = [0.3, 0.4].map(|share| {
        let mut comm = Comm::with_flows(2);
        comm.set_rate(1, share * RATE);
        chunks(comm, Scheduler::default(), MIB)[1].len()
    });
    assert_eq!(on_the_slow, [0, 1]);
}
