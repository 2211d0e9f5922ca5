//! Plays NCCL at one end of a comm, and checks every request that is done.

use std::collections::VecDeque;

use nccl_net_braid::protocol::{Failure, Role, Time};

use crate::memory::Buffer;
use crate::workload::{Comm, Message};

/// One end of a comm, as NCCL sees it. The methods mean what `Endpoint`'s do.
pub trait Requests {
    fn is_connected(&self) -> bool;
    fn post(&mut self, buffer: Buffer, now: Time) -> u64;
    fn done(&self) -> u64;
    fn received_size(&self, number: u64) -> Option<usize>;
    fn failure(&self) -> Option<Failure>;
    fn close(&mut self, now: Time);
    /// Gives back the buffers of abandoned requests, if the transport has finished with them.
    fn give_back(&self, buffers: &mut VecDeque<Buffer>);
}

#[derive(Debug)]
pub struct Caller {
    role: Role,
    pub window: usize,
    /// It closes the comm once this many requests are done.
    last: Option<usize>,
    waiting: VecDeque<Message>,
    pending: VecDeque<Buffer>,
    next_post: Option<Time>,
    pub submitted: usize,
    pub submitted_bytes: usize,
    pub done_bytes: usize,
    pub posted_at: Vec<Time>,
    pub done_at: Vec<Time>,
    pub failure: Option<(Failure, Time)>,
    pub closed: bool,
}

impl Caller {
    pub fn new(role: Role, comm: &Comm) -> Self {
        Self {
            role,
            window: comm.window,
            last: Some(comm.script.len()).filter(|&count| count > 0),
            waiting: comm.script.iter().copied().collect(),
            pending: VecDeque::new(),
            next_post: None,
            submitted: comm.script.len(),
            submitted_bytes: comm.script.iter().map(|message| message.size).sum(),
            done_bytes: 0,
            posted_at: Vec::new(),
            done_at: Vec::new(),
            failure: None,
            closed: false,
        }
    }

    pub fn submit(&mut self, message: Message) {
        self.waiting.push_back(message);
        self.submitted += 1;
        self.submitted_bytes += message.size;
    }

    pub fn unfinished(&self) -> usize {
        self.submitted - self.done_at.len()
    }

    /// When it next wants to post.
    pub fn next_post(&self) -> Option<Time> {
        self.next_post.filter(|_| !self.closed)
    }

    /// Reaps and posts, and closes at the end. Returns whether it gave the transport work.
    pub fn run(&mut self, comm: &mut dyn Requests, now: Time) -> bool {
        let mut moved = false;
        while !self.closed {
            self.reap(comm, now);
            let posted = self.posted_at.len();
            let connecting = posted == 0 && !comm.is_connected();
            let failure = comm.failure().filter(|_| connecting || !self.pending.is_empty());
            if failure.is_some() || Some(self.done_at.len()) == self.last {
                self.failure = failure.map(|failure| (failure, now));
                self.close(comm, now);
                moved = true;
                break;
            }
            let next = self.waiting.front().filter(|_| !connecting && self.pending.len() < self.window);
            let Some(&Message { size, room, pauses }) = next else { return moved };
            let (pause, lent) = if self.role == Role::Sender { (pauses[0], size) } else { (pauses[1], room) };
            if now < *self.next_post.get_or_insert(now + pause) {
                return moved;
            }
            let buffer = Buffer::new(posted as u64, lent, size);
            assert_eq!(comm.post(buffer.clone(), now), posted as u64);
            self.pending.push_back(buffer);
            self.waiting.pop_front();
            self.posted_at.push(now);
            (self.next_post, moved) = (None, true);
        }
        comm.give_back(&mut self.pending);
        moved
    }

    fn reap(&mut self, comm: &dyn Requests, now: Time) {
        while (self.done_at.len() as u64) < comm.done() {
            let buffer = self.pending.pop_front().expect("more requests are done than were posted");
            if self.role == Role::Receiver {
                assert_eq!(comm.received_size(buffer.0.message), Some(buffer.0.expected));
                buffer.assert_whole();
            }
            buffer.0.lent.set(false);
            buffer.0.reused.set(true);
            self.done_at.push(now);
            self.done_bytes += buffer.0.expected;
        }
    }

    pub fn close(&mut self, comm: &mut dyn Requests, now: Time) {
        self.closed = true;
        comm.close(now);
    }
}
