//! Plays NCCL at one end of a comm, and checks every request that is done.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use nccl_net_braid::protocol::{Endpoint, Failure, Time};

use crate::memory::Buffer;

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub size: usize,
    pub room: usize,
    /// How long the sender, and the receiver, wait before they post it.
    pub pauses: [Duration; 2],
}

impl Message {
    pub fn of(size: usize) -> Self {
        Self { size, room: size, pauses: [Duration::ZERO; 2] }
    }
}

#[derive(Debug, Default)]
pub struct Caller {
    pending: VecDeque<Buffer>,
    posted: usize,
    next_post: Option<Time>,
    pub done_at: Vec<Time>,
    pub failure: Option<(Failure, Time)>,
    pub closed: bool,
    /// Set, as the drivers do, before the buffers of pending requests are given back.
    pub seals_void: Rc<Cell<bool>>,
}

impl Caller {
    /// Reaps and posts, and closes at the end. Returns when it next wants to post.
    pub fn run(
        &mut self,
        endpoint: &mut Endpoint<Buffer>,
        side: usize,
        script: &[Message],
        window: usize,
        now: Time,
    ) -> Option<Time> {
        while !self.closed {
            while (self.done_at.len() as u64) < endpoint.done() {
                let buffer = self.pending.pop_front().expect("more requests are done than were posted");
                if let Some(size) = endpoint.received_size(buffer.0.message) {
                    assert_eq!(size, script[self.done_at.len()].size);
                    buffer.assert_whole();
                }
                buffer.0.lent.set(false);
                self.done_at.push(now);
            }
            let connecting = side == 0 && self.posted == 0 && !endpoint.is_connected();
            let failure = endpoint.failure().filter(|_| connecting || !self.pending.is_empty());
            if failure.is_some() || self.done_at.len() == script.len() {
                self.failure = failure.map(|failure| (failure, now));
                self.close(endpoint, now);
                break;
            }
            let message = script.get(self.posted).filter(|_| !connecting && self.pending.len() < window)?;
            let at = *self.next_post.get_or_insert(now + message.pauses[side]);
            if now < at {
                return Some(at);
            }
            let buffer = Buffer::new(self.posted as u64, [message.size, message.room][side], message.size);
            assert_eq!(endpoint.post(buffer.clone(), now), self.posted as u64);
            self.pending.push_back(buffer);
            (self.posted, self.next_post) = (self.posted + 1, None);
        }
        if !endpoint.lends_buffers() {
            self.pending.drain(..).for_each(|buffer| buffer.0.lent.set(false));
        }
        None
    }

    pub fn close(&mut self, endpoint: &mut Endpoint<Buffer>, now: Time) {
        self.closed = true;
        self.seals_void.set(true);
        endpoint.close(now);
    }
}
