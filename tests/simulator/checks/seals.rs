//! What a receiver makes of a chunk whose sender has aborted, frame by frame.

use nccl_net_braid::protocol::frame::{Chunk, Frame, HEADER_BYTES};
use nccl_net_braid::protocol::{Endpoint, Failure, FlowId, Role, Time};

use crate::driver::setup;
use crate::memory::{Buffer, contents};

const HALF: u32 = 64 << 10;

fn receiver() -> (Endpoint<Buffer>, [FlowId; 2]) {
    let mut endpoint = Endpoint::new(&setup(Role::Receiver, [1; _], 1, 2, None), Time::ZERO);
    let flows = [(); 2].map(|()| endpoint.handle_accepted(0, 0, Time::ZERO).unwrap());
    endpoint.post(Buffer::new(0, 2 * HALF as usize, 2 * HALF as usize), Time::ZERO);
    (endpoint, flows)
}

fn feed(endpoint: &mut Endpoint<Buffer>, flow: FlowId, mut bytes: &[u8]) {
    while !bytes.is_empty()
        && let Some(plan) = endpoint.poll_read(flow)
    {
        let (staged, rest) = bytes.split_at(plan.staging.min(bytes.len()));
        endpoint.handle_read(flow, plan, 0, staged, Time::ZERO);
        bytes = rest;
    }
}

fn half(index: u32, intact: bool) -> Vec<u8> {
    let offset = index * HALF;
    let chunk = Chunk { message: 0, total: 2 * HALF, offset, len: HALF, ring_at: 0, wants_ack: true };
    let payload = contents(0, offset as usize..(offset + HALF) as usize).flatten().copied();
    Frame::Data(chunk).encode().into_iter().chain(payload).chain(Frame::Seal { intact }.encode()).collect()
}

#[test]
fn a_void_seal_undoes_an_earlier_copy_too() {
    let (mut endpoint, [flow, _]) = receiver();
    feed(&mut endpoint, flow, &[half(0, true), half(0, false), half(1, true)].concat());
    assert_eq!(endpoint.done(), 0);
    feed(&mut endpoint, flow, &half(0, true));
    assert_eq!(endpoint.done(), 1);
}

#[test]
fn the_chunks_of_a_flow_that_was_reset_neither_count_nor_undo() {
    let (mut endpoint, [reset, other]) = receiver();
    feed(&mut endpoint, other, &half(0, true));
    endpoint.handle_reset(reset);
    feed(&mut endpoint, reset, &[half(0, true), half(1, true)].concat());
    assert_eq!(endpoint.done(), 0);
    feed(&mut endpoint, other, &half(1, true));
    assert_eq!(endpoint.done(), 1);
}

#[test]
fn a_resend_waits_for_a_stalled_read_of_the_first_copy() {
    let (mut endpoint, [first, second]) = receiver();
    let chunk = half(0, true);
    feed(&mut endpoint, first, &chunk[..100]);
    let stalled = endpoint.poll_read(first).unwrap();
    // A small message that overtakes must not let the next read run past its header.
    let empty = Chunk { message: 1, total: 0, offset: 0, len: 0, ring_at: 0, wants_ack: false };
    feed(&mut endpoint, second, &Frame::Data(empty).encode());
    feed(&mut endpoint, second, &[&chunk[..], &half(1, true)].concat());
    assert!(endpoint.poll_read(second).is_none());
    endpoint.handle_read(first, stalled, 0, &[], Time::ZERO);
    assert_eq!(endpoint.done(), 0, "a seal was read while the buffer could still be overwritten");
    feed(&mut endpoint, second, &[&chunk[HEADER_BYTES..], &half(1, true)].concat());
    assert_eq!(endpoint.done(), 1);
}

#[test]
fn a_message_is_done_though_its_seal_comes_in_one_read_with_a_failure() {
    let (mut endpoint, [flow, _]) = receiver();
    endpoint.post(Buffer::new(1, 4, 4), Time::ZERO);
    let message = [half(0, true), half(1, true)].concat();
    let (payload, seal) = message.split_at(message.len() - HEADER_BYTES);
    let oversize = Chunk { message: 1, total: 8, offset: 0, len: 8, ring_at: 0, wants_ack: false };
    feed(&mut endpoint, flow, payload);
    feed(&mut endpoint, flow, &[seal, &Frame::Data(oversize).encode()].concat());
    assert!(matches!(endpoint.failure(), Some(Failure::Oversize(_))));
    assert_eq!(endpoint.done(), 1);
}

#[test]
fn different_chunks_of_a_message_are_read_in_parallel() {
    let (mut endpoint, flows) = receiver();
    for (index, flow) in (0..).zip(flows) {
        feed(&mut endpoint, flow, &half(index, true)[..100]);
    }
    assert!(flows.iter().all(|&flow| endpoint.poll_read(flow).is_some_and(|plan| plan.direct.is_some())));
}

#[test]
fn a_seal_that_is_missing_or_extra_is_a_violation() {
    let (chunk, seal) = (half(0, true), Frame::Seal { intact: true }.encode());
    for bytes in [[&chunk[..chunk.len() - seal.len()], &chunk[..]], [&chunk[..], &seal[..]]] {
        let (mut endpoint, [flow, _]) = receiver();
        feed(&mut endpoint, flow, &bytes.concat());
        assert_eq!(endpoint.failure(), Some(Failure::Violation("a seal out of place")));
    }
}
