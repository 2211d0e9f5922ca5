//! A large message that comes before its receive waits in its socket, but never to anyone's harm.

use std::sync::Arc;

use nccl_net_braid::protocol::wire::frame::{Ask, Chunk, Frame};
use nccl_net_braid::protocol::{FlowId, MAX_CHUNK, POOL_BYTES, Pool, Role, Time};

use crate::hollow::{Hollow, HollowEnd};
use crate::scenario::ms;

const SIZE: usize = 4 * MAX_CHUNK;
const LONGEST_PARKING: Time = ms(100);

fn receiver(pool: &Arc<Pool>) -> HollowEnd {
    let mut end = HollowEnd::new(Role::Receiver, 1, 2, pool.clone());
    (0..2).for_each(|_| end.call(0, Time::ZERO));
    end
}

fn send(end: &mut HollowEnd, flow: usize, message: u64, size: usize) -> FlowId {
    let socket = &mut end.sockets.open[flow];
    for offset in (0..size as u32).step_by(MAX_CHUNK) {
        let chunk = Chunk { message, total: size as u32, offset, len: MAX_CHUNK as u32 };
        socket.receive(&Frame::Data { chunk, wire_len: chunk.len, ask: Ask::AT_ONCE }.encode(), MAX_CHUNK);
    }
    socket.flow
}

fn is_parked_at(end: &mut HollowEnd, flow: FlowId, now: Time) -> bool {
    end.run(now);
    end.driver.is_parked(flow)
}

#[test]
fn it_is_read_when_its_receive_is_posted() {
    let mut end = receiver(&Arc::default());
    let flow = send(&mut end, 0, 0, SIZE);
    assert!(is_parked_at(&mut end, flow, ms(0)));
    end.driver.endpoint.post(Hollow(SIZE), ms(1));
    assert!(!is_parked_at(&mut end, flow, ms(1)));
    assert_eq!(end.driver.endpoint.done(), 1);
}

#[test]
fn it_is_read_when_its_flow_is_reset() {
    let mut end = receiver(&Arc::default());
    let flow = send(&mut end, 0, 0, SIZE);
    assert!(is_parked_at(&mut end, flow, ms(0)));
    end.driver.endpoint.handle_reset(flow);
    assert!(!is_parked_at(&mut end, flow, ms(1)));
    assert!(end.sockets.open[0].incoming.is_empty());
}

#[test]
fn it_does_not_hold_up_a_resend_behind_it() {
    let mut end = receiver(&Arc::default());
    end.driver.endpoint.post(Hollow(SIZE), ms(0));
    send(&mut end, 0, 1, SIZE);
    send(&mut end, 0, 0, SIZE);
    end.run(ms(0));
    assert_eq!(end.driver.endpoint.done(), 1);
}

#[test]
fn a_receiver_that_posts_slowly_does_not_prolong_the_wait() {
    let mut end = receiver(&Arc::default());
    let flow = send(&mut end, 0, 0, SIZE);
    send(&mut end, 1, 1, SIZE);
    send(&mut end, 0, 2, SIZE);
    end.run(ms(0));
    end.driver.endpoint.post(Hollow(SIZE), LONGEST_PARKING / 2);
    end.run(LONGEST_PARKING / 2);
    assert!(is_parked_at(&mut end, flow, LONGEST_PARKING - ms(1)));
    assert!(!is_parked_at(&mut end, flow, LONGEST_PARKING));
    assert!(end.sockets.open.iter().all(|socket| socket.incoming.is_empty()));
}

#[test]
fn it_stays_there_when_the_process_has_no_memory_for_it() {
    let pool = Arc::<Pool>::default();
    let (mut end, _all) = (receiver(&pool), pool.try_take(POOL_BYTES));
    let flow = send(&mut end, 0, 0, SIZE);
    assert!([ms(0), 2 * LONGEST_PARKING].into_iter().all(|now| is_parked_at(&mut end, flow, now)));
    end.driver.endpoint.post(Hollow(SIZE), ms(300));
    end.run(ms(300));
    assert_eq!(end.driver.endpoint.done(), 1);
}
