//! An epoll set and a run queue, from which any of a group of threads takes the flows that are ready.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use nix::sys::epoll::{EpollEvent, EpollFlags};

use super::flow::Flow;
use super::run_queue::RunQueue;
use super::scratch::Scratch;
use super::slab::{Key, Slab};
use super::task::{ERROR, HUNG_UP, POLLED, READABLE, WRITABLE};
use crate::sync::lock;
use crate::sys::poller::{Poller, Waker};
use crate::sys::socket::Socket;

/// Flows that one poll reports; the others come first in the next.
const EVENTS: usize = 64;
/// No flow has this key.
const WAKER: u64 = u64::MAX;

/// What a flow waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Interest {
    pub readable: bool,
    pub writable: bool,
}

pub(super) struct Executor {
    poller: Poller,
    flows: Mutex<Slab<Arc<Flow>>>,
    pub queue: RunQueue<Arc<Flow>>,
    waker: Waker,
    /// Its threads sleep in epoll. It then reports a flow once until that is armed again, or each packet
    /// for a flow that one thread is reading would wake another.
    pub is_one_shot: bool,
}

impl Executor {
    pub fn new(is_one_shot: bool) -> io::Result<Self> {
        let (poller, waker) = (Poller::new()?, Waker::new()?);
        // Each write is an edge, so the counter is never read.
        poller.add(&waker, WAKER, EpollFlags::EPOLLIN | EpollFlags::EPOLLET)?;
        Ok(Self { poller, flows: Mutex::default(), queue: RunQueue::default(), waker, is_one_shot })
    }

    fn flags(&self, interest: Interest) -> EpollFlags {
        let mut flags = if self.is_one_shot { EpollFlags::EPOLLONESHOT } else { EpollFlags::EPOLLET };
        flags.set(EpollFlags::EPOLLIN | EpollFlags::EPOLLRDHUP, interest.readable || !self.is_one_shot);
        flags.set(EpollFlags::EPOLLOUT, interest.writable);
        flags
    }

    /// Whether a flow that is `armed` need not be armed again.
    pub fn covers(&self, armed: Interest, wanted: Interest) -> bool {
        self.flags(armed) == self.flags(wanted)
    }

    pub fn register(&self, flow: &Arc<Flow>, interest: Interest) -> io::Result<Key> {
        let key = lock(&self.flows).insert(flow.clone());
        let added = self.poller.add(&flow.socket, key.into(), self.flags(interest));
        if added.is_err() {
            lock(&self.flows).remove(key);
        }
        added.map(|()| key)
    }

    pub fn arm(&self, socket: &Socket, key: Key, interest: Interest) {
        self.poller.modify(socket, key.into(), self.flags(interest));
    }

    /// The caller holds the flow, so no socket is closed under the lock.
    pub fn deregister(&self, flow: &Flow, key: Key) {
        self.poller.remove(&flow.socket);
        lock(&self.flows).remove(key);
    }

    /// Wakes a sleeper if flows are waiting.
    pub fn wake(&self) {
        if self.queue.should_wake() {
            self.waker.wake();
        }
    }

    /// Wakes a sleeper in any case.
    pub fn interrupt(&self) {
        self.waker.wake();
    }

    /// Queues the flows that are ready.
    pub fn poll(&self) {
        self.queue_ready(self.poller.wait(&mut [EpollEvent::empty(); EVENTS], false));
    }

    /// Sleeps until a flow is ready or queued. It takes one, and the kernel wakes another thread for the next.
    pub fn sleep(&self) {
        let mut event = [EpollEvent::empty()];
        let events = if self.queue.begin_sleep() { self.poller.wait(&mut event, true) } else { &[] };
        self.queue.end_sleep();
        self.queue_ready(events);
    }

    fn queue_ready(&self, events: &[EpollEvent]) {
        if events.iter().any(|event| event.data() == WAKER) {
            self.queue.handle_woken();
        }
        for event in events.iter().filter(|event| event.data() != WAKER) {
            let flow = lock(&self.flows).get(event.data().into()).cloned();
            if let Some(flow) = flow.filter(|flow| flow.state.notify(readiness(event.events()))) {
                self.queue.push(flow);
            }
        }
    }

    /// Gives a turn to each flow that is waiting. Returns whether there were any.
    pub fn run_queued(&self, scratch: &mut Scratch) -> bool {
        let waiting = self.queue.len();
        std::iter::from_fn(|| self.queue.pop()).take(waiting).for_each(|flow| flow.run(scratch));
        waiting > 0
    }

    /// Forgets every flow. Flows hold their comms, which hold the executors.
    pub fn clear(&self) {
        let flows = lock(&self.flows).drain();
        for flow in flows {
            flow.forget_registration();
            flow.connection.forget_flows();
        }
        std::iter::from_fn(|| self.queue.pop()).for_each(|flow| flow.connection.forget_flows());
    }
}

impl AsFd for Executor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

fn readiness(flags: EpollFlags) -> u8 {
    let meanings = [
        (EpollFlags::EPOLLIN, READABLE),
        (EpollFlags::EPOLLOUT, WRITABLE),
        (EpollFlags::EPOLLHUP | EpollFlags::EPOLLRDHUP, HUNG_UP),
        (EpollFlags::EPOLLERR, ERROR),
    ];
    meanings
        .iter()
        .filter(|(flag, _)| flags.intersects(*flag))
        .fold(POLLED, |events, (_, event)| events | event)
}
