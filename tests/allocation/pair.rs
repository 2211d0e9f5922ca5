//! A sender and a receiver joined in memory.

use std::sync::Arc;
use std::time::Duration;

use nccl_net_braid::protocol::wire::handshake::HELLO_BYTES;
use nccl_net_braid::protocol::{Role, Time};

use super::hollow::{Hollow, HollowEnd};

/// How long bytes take from one end to the other.
const DELAY: Duration = Duration::from_micros(10);

pub struct Pair {
    /// The sender, then the receiver. Their sockets are in the same order.
    ends: [HollowEnd; 2],
    now: Time,
}

impl Pair {
    /// One flow on each of `rails`.
    pub fn new(rails: usize) -> Self {
        let [mut sender, mut receiver] =
            [Role::Sender, Role::Receiver].map(|role| HollowEnd::new(role, rails, rails, Arc::default()));
        sender.run(Time::ZERO);
        for socket in &mut sender.sockets.open {
            let mut hello = Vec::new();
            socket.outgoing.take(HELLO_BYTES, Some(&mut hello));
            receiver.sockets.backlog.push(hello.try_into().expect("the hello is written at once"));
        }
        receiver.run(Time::ZERO);
        Self { ends: [sender, receiver], now: Time::ZERO }
    }

    /// Posts one message at both ends, and runs until it is done at both.
    pub fn transfer(&mut self, size: usize) {
        let number = self.ends.each_mut().map(|end| end.driver.endpoint.post(Hollow(size), self.now))[0];
        while self.ends.iter().any(|end| end.driver.endpoint.done() <= number) {
            for sides in [[0, 1], [1, 0]] {
                let [end, peer] = self.ends.get_disjoint_mut(sides).expect("there are two ends");
                assert_eq!(end.driver.endpoint.failure(), None);
                end.run(self.now);
                assert_eq!(end.sockets.open.len(), peer.sockets.open.len(), "a flow came or went");
                for (from, to) in end.sockets.open.iter_mut().zip(&mut peer.sockets.open) {
                    assert!(to.incoming.is_empty(), "the peer left bytes unread");
                    std::mem::swap(&mut from.outgoing, &mut to.incoming);
                }
                self.now += DELAY;
            }
        }
    }
}
