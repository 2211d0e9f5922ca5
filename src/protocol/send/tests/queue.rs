use std::sync::Arc;

use super::fixture::{Blank, Comm, KIB, MIB};
use crate::protocol::send::sender::Sender;
use crate::protocol::tally::Wait;
use crate::protocol::{Features, Tally, Time};

#[test]
fn up_to_32_mib_go_ahead_of_credit_and_nothing_large_to_a_peer_without_the_feature() {
    let admitted = [Features::ALL, Features::NONE].map(|features| {
        let mut queue = Comm::with_flows(0).queue;
        queue.features = features;
        (0..40).for_each(|_| queue.post(Blank(MIB)));
        [0, 2].map(|credit| {
            queue.handle_counts(0, credit, &mut Tally::default()).unwrap();
            queue.admit();
            queue.bytes_under_way() as usize / MIB
        })
    });
    assert_eq!(admitted, [[32, 34], [0, 2]]);
}

#[test]
fn a_send_of_up_to_64_kib_is_done_as_soon_as_it_is_written() {
    let done = [64 * KIB, 64 * KIB + 1].map(|size| {
        let mut comm = Comm::with_flows(1);
        comm.send(0, size, Time::ZERO);
        comm.queue.complete();
        comm.queue.done
    });
    assert_eq!(done, [1, 0]);
}

#[test]
fn larger_sends_are_copied_for_replay_up_to_32_mib() {
    let mut comm = Comm::with_flows(1);
    comm.queue.handle_counts(0, 40, &mut Tally::default()).unwrap();
    (0..40).for_each(|_| comm.send(0, MIB, Time::ZERO));
    while comm.queue.can_finish_early() && comm.queue.finish_early() {}
    assert_eq!(comm.queue.done, 32);
}

#[test]
fn a_lost_send_that_is_done_is_not_taken_for_a_late_receiver() {
    let waits = [0, 1].map(|credit| {
        let mut comm = Comm::with_flows(1);
        comm.queue.handle_counts(0, credit, &mut Tally::default()).unwrap();
        comm.send(0, KIB, Time::ZERO);
        comm.send(0, MIB, Time::ZERO);
        comm.queue.complete();
        let mut sender = Sender::new(1, 1, Arc::default(), Arc::default());
        sender.queue = comm.queue;
        (sender.queue.done, sender.queue.may_be_parked(), sender.waiting_for())
    });
    assert_eq!(waits, [(1, true, Wait::Peer), (1, false, Wait::Network)]);
}
