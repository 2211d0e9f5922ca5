//! A group of flows, with their timers, that one thread at a time turns.
//!
//! Each of NCCL's threads has a lane and turns it inside `test`; the housekeeper stands in when
//! it stops. Each worker has a lane too.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use super::clock::{self, SharedTime};
use super::engine::Engine;
use super::link::Link;
use super::poller::{Poller, Waker};
use super::socket::Socket;
use crate::protocol::{FlowId, Time};
use crate::sync::lock;

/// The key of an event that belongs to no flow.
pub(super) const WAKER_KEY: usize = usize::MAX;

/// A timer may be late by this part of its length.
const TIMER_SLACK_SHARE: u32 = 8;

/// A flow that needs attention.
pub(super) type Job = (Arc<Link>, FlowId);

struct Timer {
    at: Time,
    /// The time asked for, by which the link knows its newest timer.
    asked: Time,
    link: Weak<Link>,
}

impl Ord for Timer {
    /// The earliest is the greatest, and so the top of the heap.
    fn cmp(&self, other: &Self) -> Ordering {
        other.at.cmp(&self.at)
    }
}

impl PartialOrd for Timer {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Timer {
    fn eq(&self, other: &Self) -> bool {
        self.at == other.at
    }
}

impl Eq for Timer {}

#[derive(Default)]
struct Members {
    /// Indexed by epoll key.
    flows: Vec<Option<(Weak<Link>, FlowId)>>,
    vacant: Vec<usize>,
}

#[derive(Default)]
struct Agenda {
    timers: BinaryHeap<Timer>,
    /// Flows that another thread has left for this lane to write.
    handed_over: Vec<(Weak<Link>, FlowId)>,
}

pub(super) struct Lane {
    pub engine: Mutex<Engine>,
    pub poller: Poller,
    members: Mutex<Members>,
    agenda: Mutex<Agenda>,
    /// When the agenda next needs a look; written under its lock.
    due: SharedTime,
    /// Whoever looks after the lane is asleep, and `waker` wakes it.
    parked: AtomicBool,
    waker: Arc<Waker>,
    /// When one of NCCL's threads last came by.
    attended: SharedTime,
    saturated: AtomicBool,
    load: AtomicUsize,
}

impl Lane {
    pub fn new(engine: Engine, waker: Arc<Waker>) -> io::Result<Arc<Self>> {
        let lane = Self {
            engine: Mutex::new(engine),
            poller: Poller::new()?,
            members: Mutex::default(),
            agenda: Mutex::default(),
            due: SharedTime::default(),
            parked: AtomicBool::new(false),
            waker,
            attended: SharedTime::default(),
            saturated: AtomicBool::new(false),
            load: AtomicUsize::new(0),
        };
        Ok(Arc::new(lane))
    }

    /// Returns the flow's key.
    pub fn join(&self, socket: &Socket, link: Weak<Link>, flow: FlowId, writable: bool) -> io::Result<usize> {
        let mut members = lock(&self.members);
        let key = members.vacant.last().copied().unwrap_or(members.flows.len());
        self.poller.add(socket, key, writable)?;
        if members.vacant.pop().is_none() {
            members.flows.push(None);
        }
        members.flows[key] = Some((link, flow));
        self.load.fetch_add(1, Relaxed);
        Ok(key)
    }

    pub fn leave(&self, socket: &Socket, key: usize) {
        self.poller.remove(socket);
        let mut members = lock(&self.members);
        members.flows[key] = None;
        members.vacant.push(key);
        self.load.fetch_sub(1, Relaxed);
    }

    /// An event may outlive its flow and name the key's next owner, which then finds nothing to do.
    pub fn member(&self, key: usize) -> Option<Job> {
        let (link, flow) =
            lock(&self.members).flows.get(key)?.as_ref().map(|(link, flow)| (link.upgrade(), *flow))?;
        Some((link?, flow))
    }

    pub fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    /// Timers are put off onto a grid, so that those of many links share one wake-up.
    pub fn set_timer(&self, asked: Time, link: Weak<Link>) {
        let slack = (asked.saturating_sub(clock::now()) / TIMER_SLACK_SHARE).as_nanos() as u64;
        let at = Time::from_nanos((asked.as_nanos() as u64).next_multiple_of(1 << slack.max(1).ilog2()));
        self.add_to_agenda(at, |agenda| agenda.timers.push(Timer { at, asked, link }));
    }

    pub fn hand_over(&self, link: Weak<Link>, flow: FlowId) {
        self.add_to_agenda(Time::ZERO, |agenda| agenda.handed_over.push((link, flow)));
    }

    fn add_to_agenda(&self, at: Time, add: impl FnOnce(&mut Agenda)) {
        let mut agenda = lock(&self.agenda);
        add(&mut agenda);
        if at < self.due.get() {
            self.due.set(at);
            drop(agenda);
            self.unpark();
        }
    }

    pub fn is_due(&self, now: Time) -> bool {
        now >= self.due.get()
    }

    /// Moves the flows that were handed over to `writes`, and the expired timers to `expired`.
    pub fn take_due(&self, now: Time, writes: &mut Vec<Job>, expired: &mut Vec<(Arc<Link>, Time)>) {
        let mut agenda = lock(&self.agenda);
        writes.extend(agenda.handed_over.drain(..).filter_map(|(link, flow)| Some((link.upgrade()?, flow))));
        while agenda.timers.peek().is_some_and(|timer| timer.at <= now) {
            expired.extend(agenda.timers.pop().and_then(|timer| Some((timer.link.upgrade()?, timer.asked))));
        }
        self.due.set(agenda.timers.peek().map_or(Time::MAX, |timer| timer.at));
    }

    /// Announces a sleep, and returns when it must end. The agenda's lock orders this against
    /// an addition: either the sleeper sees the new time, or the adder sees the sleeper.
    pub fn park(&self) -> Time {
        let _agenda = lock(&self.agenda);
        self.parked.store(true, SeqCst);
        self.due.get()
    }

    /// Called by the sleeper when it is up again.
    pub fn resume(&self) {
        self.parked.store(false, SeqCst);
    }

    fn unpark(&self) {
        if self.parked.load(SeqCst) && self.parked.swap(false, SeqCst) {
            self.waker.wake();
        }
    }

    /// Tells the housekeeper that one of NCCL's threads is looking after the lane.
    pub fn attend(&self, now: Time) {
        self.attended.set(now);
        self.unpark();
    }

    pub fn attended_at(&self) -> Time {
        self.attended.get()
    }

    pub fn is_saturated(&self) -> bool {
        self.saturated.load(Relaxed)
    }

    pub fn set_saturated(&self, saturated: bool) {
        self.saturated.store(saturated, Relaxed);
    }
}
