//! A large message that comes before its receive waits in its socket, but never to anyone's harm.

use std::sync::Arc;

use nccl_net_braid::protocol::frame::{Chunk, Frame};
use nccl_net_braid::protocol::{Endpoint, Features, FlowId, Options, Pool, Role, Time};

use crate::driver::setup;
use crate::hollow::{Hollow, HollowEnd};
use crate::scenario::ms;
use crate::workload::MIB;

const SIZE: usize = MIB;
const LONGEST_PARKING: Time = ms(100);
/// A comm may be this far ahead of its receives, and a process holds copies for this many such comms.
const WINDOW: usize = 32 * MIB;
const WINDOWS_IN_POOL: usize = 8;

fn receiver(pool: &Arc<Pool>) -> HollowEnd {
    let options = Options { features: Features::ALL, pool: pool.clone(), ..Options::default() };
    let mut end = HollowEnd::new(Role::Receiver, Features::ALL, 1, 2);
    end.driver.endpoint =
        Endpoint::with_options(&setup(Role::Receiver, [1; _], 1, 2, None), options, Time::ZERO);
    end.sockets.backlog.extend([0, 0]);
    end.run(Time::ZERO);
    end
}

fn send(end: &mut HollowEnd, flow: usize, message: u64, size: usize) -> FlowId {
    let total = size as u32;
    let mut header =
        Frame::Data(Chunk { message, total, offset: 0, len: total, ring_at: 0, wants_ack: true }).encode();
    // Both optional features.
    header[2] = 3;
    end.sockets.open[flow].incoming.push(&header, size);
    end.sockets.open[flow].flow
}

fn is_parked_at(end: &mut HollowEnd, flow: FlowId, now: Time) -> bool {
    end.run(now);
    end.driver.endpoint.is_parked(flow)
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

/// A driver may have a read queued when it stops watching a flow, and it watches again only when told.
#[test]
fn its_flow_stays_parked_until_the_driver_is_told() {
    let mut end = receiver(&Arc::default());
    let flow = send(&mut end, 0, 1, SIZE);
    assert!(is_parked_at(&mut end, flow, ms(0)));
    end.driver.endpoint.handle_reset(end.sockets.open[1].flow);
    send(&mut end, 1, 1, SIZE);
    assert!(is_parked_at(&mut end, flow, ms(1)));
    let endpoint = &mut end.driver.endpoint;
    assert!(endpoint.poll_read(flow).is_none());
    endpoint.post(Hollow(SIZE), ms(2));
    assert_eq!(endpoint.poll_resumed(), Some(flow));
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
    let pool = Arc::default();
    let mut ends: Vec<_> = (0..=WINDOWS_IN_POOL).map(|_| receiver(&pool)).collect();
    for (index, end) in ends.iter_mut().enumerate() {
        // After a large message, a read stops at the next header.
        end.driver.endpoint.post(Hollow(SIZE), ms(0));
        send(end, 0, 0, SIZE);
        let flow = send(end, 0, 1, WINDOW);
        end.run(ms(0));
        assert_eq!(is_parked_at(end, flow, LONGEST_PARKING), index == WINDOWS_IN_POOL);
    }
    for end in &mut ends {
        end.driver.endpoint.post(Hollow(WINDOW), ms(200));
        end.run(ms(200));
        assert_eq!(end.driver.endpoint.done(), 2);
    }
}
