//! Orders of events that the simulator does not make: it finishes each copy at once, and has no busy threads.

use std::ops::Range;

use braid_codec::Codec;

use super::*;
use crate::protocol::host::Host;
use crate::protocol::pool::Pool;
use crate::protocol::send::queue::Queue;
use crate::protocol::wire::frame::{Ask, Chunk, Frame};

const MIB: usize = 1 << 20;

/// A buffer of this size.
#[derive(Clone, Debug)]
pub struct Zeros(pub usize);

impl Region for Zeros {
    fn size(&self) -> usize {
        self.0
    }

    fn is_polled(&self) -> bool {
        false
    }

    fn read<T>(&self, bytes: Range<usize>, read: impl FnOnce(&[u8]) -> T) -> T {
        read(&vec![0; bytes.len()])
    }

    fn modify<T>(&self, bytes: Range<usize>, modify: impl FnOnce(&mut [u8]) -> T) -> T {
        modify(&mut vec![0; bytes.len()])
    }

    fn write(&self, _: usize, _: &[u8]) {}
}

fn receiver() -> (Endpoint<Zeros>, FlowId) {
    let setup = Setup {
        role: Role::Receiver,
        rails: 1,
        max_flows: 1,
        timeout: None,
        compression: Compression::Auto,
        is_on_this_host: false,
        seed: 0,
        budget: Arc::default(),
        peer_host: Arc::default(),
    };
    let mut endpoint = Endpoint::new(setup, Time::ZERO);
    let flow = endpoint.handle_accepted(0, 0, Time::ZERO).unwrap();
    (endpoint, flow)
}

#[test]
fn a_receiver_has_time_if_any_read_since_its_last_acknowledgement_left_it_idle() {
    let (mut endpoint, flow) = receiver();
    let has_time = [[true, false], [false, false]].map(|reads| {
        endpoint.handle_frame(flow, Frame::Probe { filler: 0 }, None, true, Time::ZERO);
        reads.into_iter().for_each(|is_idle| endpoint.handle_read(flow, 1, is_idle, Time::ZERO));
        let Some((Frame::Ack(ack), _)) = endpoint.poll_frame(flow) else { panic!() };
        endpoint.handle_written(flow, 0);
        ack.has_spare_time
    });
    assert_eq!(has_time, [true, false]);
}

#[test]
fn an_acknowledgement_aside_counts_the_message_though_its_read_has_yet_to_end() {
    let (now, pool) = (Time::ZERO, Arc::<Pool>::default());
    let (mut endpoint, flow) = receiver();
    let aside = endpoint.handle_accepted(0, 1, now).unwrap();
    endpoint.handle_frame(aside, Frame::Return, None, true, now);
    let chunk = Chunk { message: 0, offset: 0, len: 8, total: 8 };
    endpoint.landing(flow, &chunk, false, true, now);
    let frame = Frame::Data { chunk, wire_len: 8, ask: Ask { is_aside: true, ..Ask::AT_ONCE } };
    endpoint.handle_frame(flow, frame, Some(pool.take(8)), true, now);

    let Some((Frame::Ack(ack), _)) = endpoint.poll_frame(aside) else { panic!() };
    assert_eq!((ack.aside_for, ack.frames, ack.received), (Some(1), 1, 1));
    assert_eq!(endpoint.poll_frame(flow), None);
}

#[test]
fn a_receiver_dials_a_peer_that_has_left_only_for_a_message_that_has_not_arrived() {
    let (now, pool) = (Duration::from_secs(1), Arc::<Pool>::default());
    let (mut endpoint, flow) = receiver();
    let chunk = Chunk { message: 0, offset: 0, len: 8, total: 8 };
    endpoint.landing(flow, &chunk, false, true, now);
    let frame = Frame::Data { chunk, wire_len: 8, ask: Ask::default() };
    endpoint.handle_frame(flow, frame, Some(pool.take(8)), true, now);
    endpoint.handle_loss(flow, Loss::Broken, now);

    let dials_after_a_post = [(); 2].map(|()| {
        endpoint.post(Zeros(8), now);
        endpoint.handle_timeout(&Host::default(), now);
        std::iter::from_fn(|| endpoint.poll_action()).any(|action| matches!(action, Action::Dial { .. }))
    });
    assert_eq!((dials_after_a_post, endpoint.done()), ([false, true], 0));
}

/// Sends of this size that TCP has sent, and that the receiver has not acknowledged.
fn sent(count: usize, size: usize) -> Queue<Zeros> {
    let mut queue = Queue::new();
    (0..count).for_each(|_| queue.post(Zeros(size)));
    queue.admit();
    while let Some(rest) = queue.peek() {
        let chunk = queue.take(rest, MIB as u32);
        queue.handle_written(&chunk);
        queue.handle_sent(&chunk);
    }
    queue
}

fn finish(queue: &mut Queue<Zeros>, job: CopyJob<Zeros>) {
    let Copied::Kept { message, block } = job.run(&Arc::default(), &mut Codec::default()) else { panic!() };
    queue.handle_kept(message, block);
    queue.complete();
}

#[test]
fn an_abort_begins_no_copy_beyond_those_that_it_waits_for() {
    let mut queue = sent(6, MIB);
    queue.keep_pending();
    while let Some(job) = queue.poll_copy(true) {
        assert!(queue.is_keeping());
        finish(&mut queue, job);
    }
    queue.abandon();
    assert!(queue.done == 4 && (0..6).all(|number| !queue.needs_buffer(number)));
}

#[test]
fn an_abort_waits_for_a_copy_that_began_before_it() {
    let mut queue = sent(1, 8 * MIB);
    let job = queue.poll_copy(true).unwrap();
    queue.keep_pending();
    assert!(queue.is_keeping());
    finish(&mut queue, job);
    assert!(!queue.is_keeping());
}
