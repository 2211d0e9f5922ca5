//! The one event loop, which NCCL's threads, the workers and the background thread all run.
//!
//! A loop owns its flows: only the thread that is turning it reads, writes or closes them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::epoll::{EpollEvent, EpollFlags};

use super::agenda::{Agenda, Job};
use super::connection::{Connection, Flow, Local, LoopAddress, Message, State};
use super::driver::{Driver, Kind};
use super::meter::Meter;
use super::operation::Scratch;
use super::slab::{Key, Slab};
use crate::config::ZeroCopy;
use crate::protocol::{EAGER_MAX, FlowId, Loss, ReadPlan, Time};
use crate::sync::{lock, try_lock};
use crate::sys::buffer::Buffer;
use crate::sys::clock::{self, SharedTime};
use crate::sys::poller::{Interest, Poller, Waker};
use crate::sys::transfer::{Transfer, Verb};
use crate::sys::{socket, uring, zerocopy};

/// Flows served in one turn; the others come first in the next.
const EVENTS: usize = 64;
/// Reads of one flow in a turn: a header and its payload, twice. More would starve the caller.
const READ_ROUNDS: u32 = 4;
/// An acknowledgement waits for a lull at most this long, well within what a sender allows.
const LONGEST_DEFERRAL: Duration = Duration::from_micros(200);
/// A caller reads the flow that it is waiting for without asking epoll, which takes a system call
/// out of each message's latency. The other flows are served after this long.
const LONGEST_WITHOUT_EPOLL: Duration = Duration::from_micros(20);
/// How often a sleeping loop asks whether the kernel has let go of a closed flow's pages.
pub(crate) const DRAIN_POLL: Duration = Duration::from_millis(1);

pub(crate) struct EventLoop {
    pub address: Arc<LoopAddress>,
    poller: Arc<Poller>,
    turn: Mutex<Turn>,
    /// When one of NCCL's threads last came by.
    attended: SharedTime,
}

/// What only the thread that turns the loop may touch.
struct Turn {
    address: Arc<LoopAddress>,
    poller: Arc<Poller>,
    kind: Kind,
    /// Made at the first transfer, by a thread that will use it.
    driver: Option<Driver>,
    meter: Meter,
    flows: Slab<Box<Flow>>,
    /// Closed flows that wait for the kernel to let go of their pages.
    draining: Vec<Flow>,
    agenda: Agenda<Connection>,
    deferred_since: Option<Time>,
    polled_at: Time,
    /// The group that runs next, and the one that is being reported.
    planned: Group,
    running: Group,
    #[expect(clippy::vec_box, reason = "a transfer points into its scratch, which must not move")]
    scratch: Vec<Box<Scratch>>,
    events: Vec<EpollEvent>,
    mail: Vec<Message>,
}

#[derive(Default)]
struct Group {
    operations: Vec<Operation>,
    transfers: Vec<Transfer>,
}

struct Operation {
    connection: Arc<Connection>,
    key: Key,
    id: FlowId,
    /// A read's plan, and how many more reads may follow it.
    read: Option<(ReadPlan<Buffer>, u32)>,
    scratch: Box<Scratch>,
}

impl EventLoop {
    pub(super) fn new(kind: Kind, waker: Arc<Waker>, meter: Meter) -> io::Result<Arc<Self>> {
        let (address, poller) = (LoopAddress::new(waker), Arc::new(Poller::new()?));
        let turn = Turn {
            address: address.clone(),
            poller: poller.clone(),
            kind,
            driver: None,
            meter,
            flows: Slab::default(),
            draining: Vec::new(),
            agenda: Agenda::default(),
            deferred_since: None,
            polled_at: Time::ZERO,
            planned: Group::default(),
            running: Group::default(),
            scratch: Vec::new(),
            events: vec![EpollEvent::empty(); EVENTS],
            mail: Vec::new(),
        };
        Ok(Arc::new(Self { address, poller, turn: Mutex::new(turn), attended: SharedTime::default() }))
    }

    /// Posts a request, and writes at once what can be written. Returns the time.
    pub fn post(&self, connection: &Connection, buffer: Buffer) -> Time {
        let (mut turn, now) = (lock(&self.turn), clock::now());
        turn.with(connection, now, |_, state| connection.post(state, buffer, now));
        let moved = turn.run(now);
        turn.account(now, moved);
        // A caller whose sends are all done at once never polls, and would starve the timers.
        if turn.is_due(now) {
            turn.turn();
        }
        self.attend(now);
        now
    }

    /// Advances every comm of the loop for a caller that waits for one, unless another thread is doing so.
    pub fn poll(&self, connection: &Connection) {
        let now = clock::now();
        if let Some(mut turn) = try_lock(&self.turn)
            && !turn.read_lone_flow(connection, now)
        {
            turn.turn();
        }
        self.attend(now);
    }

    /// Returns whether there was anything to do; `None` if another thread is turning the loop.
    pub fn try_turn(&self) -> Option<bool> {
        try_lock(&self.turn).map(|mut turn| turn.turn())
    }

    /// Prepares for a sleep on this loop's descriptor and waker, and returns when it must end.
    pub(super) fn park(&self) -> Time {
        let mut turn = lock(&self.turn);
        turn.flush_deferred();
        turn.run(clock::now());
        match (self.address.mailbox.park(), turn.draining.is_empty()) {
            (false, _) => Time::ZERO,
            (true, true) => turn.agenda.next_timer(),
            (true, false) => turn.agenda.next_timer().min(clock::now() + DRAIN_POLL),
        }
    }

    /// Tells the background thread that one of NCCL's is looking after the loop.
    fn attend(&self, now: Time) {
        self.attended.set(now);
        if self.address.mailbox.unpark() {
            self.address.waker.wake();
        }
    }

    pub(super) fn attended_at(&self) -> Time {
        self.attended.get()
    }

    /// Writes what is owed.
    pub(super) fn flush(&self) {
        let mut turn = lock(&self.turn);
        turn.flush_deferred();
        turn.turn();
    }

    /// Closes every flow. Flows hold their comms, which hold the process's loops.
    pub(super) fn clear(&self) {
        let mut turn = lock(&self.turn);
        turn.open_mail(clock::now());
        (turn.flows, turn.draining) = Default::default();
    }

    /// Whether no comm refers to the loop any more, and it has nothing left to close.
    pub(super) fn is_finished(&self) -> bool {
        // One reference is this struct's, and one the turn's.
        Arc::strong_count(&self.address) == 2
            && try_lock(&self.turn).is_some_and(|turn| turn.flows.len() + turn.draining.len() == 0)
            && self.address.mailbox.park()
    }
}

impl AsFd for EventLoop {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Turn {
    fn is_due(&self, now: Time) -> bool {
        self.address.mailbox.has_mail() || now >= self.agenda.next_timer()
    }

    /// Serves what is ready, and then what is due. Returns whether there was any.
    fn turn(&mut self) -> bool {
        let count = self.poller.wait(&mut self.events).len();
        let now = clock::now();
        self.polled_at = now;
        if !self.agenda.deferred.is_empty()
            && (count == 0 || now >= *self.deferred_since.get_or_insert(now) + LONGEST_DEFERRAL)
        {
            self.flush_deferred();
        }
        for at in 0..count {
            self.handle_event(self.events[at].data().into(), self.events[at].events(), now);
        }
        let mut busy = self.run(now) | (count > 0);
        // Judged by the time of the poll: a timer must not take an answer that came since for one that is late.
        if self.is_due(now) {
            while let Some((connection, asked)) = self.agenda.pop_expired(now) {
                if let Some(connection) = connection.upgrade() {
                    self.with(&connection, now, |_, state| connection.handle_timer(state, asked, now));
                }
            }
            self.run(now);
            self.open_mail(now);
            self.run(now);
            busy = true;
        }
        self.draining.retain_mut(|flow| !release(flow, now));
        self.account(now, busy);
        busy
    }

    fn read_lone_flow(&mut self, connection: &Connection, now: Time) -> bool {
        if now >= self.polled_at + LONGEST_WITHOUT_EPOLL
            || !self.agenda.deferred.is_empty()
            || self.is_due(now)
        {
            return false;
        }
        let plan = |state: &mut State| {
            self.plan(state, state.lone_flow(&self.address)?, Job::Read(READ_ROUNDS), now)
        };
        let is_planned = connection.locked(plan).flatten().is_some();
        let moved = self.run(now);
        self.account(now, moved);
        is_planned
    }

    fn account(&mut self, start: Time, busy: bool) {
        if let Some(saturated) = self.meter.record(start, if busy { clock::now() } else { start }) {
            self.address.saturated.store(saturated, Relaxed);
        }
    }

    fn flush_deferred(&mut self) {
        self.deferred_since = None;
        self.agenda.jobs.extend(self.agenda.deferred.drain(..).map(|key| (key, Job::Write)));
    }

    fn handle_event(&mut self, key: Key, events: EpollFlags, now: Time) {
        let Some(flow) = self.flows.get(key) else { return };
        if events.contains(EpollFlags::EPOLLERR) {
            flow.zero_copy.reap(&flow.socket, now);
        }
        if events != EpollFlags::EPOLLOUT {
            self.agenda.jobs.push_back((key, Job::Read(READ_ROUNDS)));
        }
        if events.intersects(EpollFlags::EPOLLHUP | EpollFlags::EPOLLOUT) {
            let (connection, id) = (flow.connection.clone(), flow.id);
            self.with(&connection, now, |turn, state| {
                if events.contains(EpollFlags::EPOLLHUP) {
                    state.endpoint.handle_reset(id);
                }
                if events.contains(EpollFlags::EPOLLOUT) {
                    turn.watch(state, key, |interest| interest.writable = false);
                    state.endpoint.handle_writable(id);
                }
            });
        }
    }

    fn open_mail(&mut self, now: Time) {
        let mut mail = std::mem::take(&mut self.mail);
        self.address.mailbox.receive(&mut mail);
        for message in mail.drain(..) {
            match message {
                Message::Adopt(flow) => self.agenda.changed.push(self.flows.insert(flow)),
                Message::Attend(key) => self.agenda.changed.push(key),
                Message::Timer(at, connection) => self.agenda.set_timer(at, connection, now),
            }
        }
        self.mail = mail;
    }

    /// Keeps, hands on or closes a flow, as its comm now says. No transfer may be planned on it.
    fn reconcile(&mut self, key: Key, now: Time) {
        let Some(flow) = self.flows.get(key) else { return };
        let (connection, id) = (flow.connection.clone(), flow.id);
        let is_open = connection.locked(|state| {
            let entry = state.entry(id)?;
            if Arc::ptr_eq(&entry.owner, &self.address) {
                entry.holder.get_or_insert_with(|| (self.address.clone(), key));
                self.watch(state, key, |interest| interest.readable = true);
                state.endpoint.handle_writable(id);
                connection.dispatch(
                    state,
                    Some(Local { address: &self.address, agenda: &mut self.agenda }),
                    now,
                );
            } else {
                entry.holder = None;
                entry.owner.send(Message::Adopt(self.remove(key)?));
            }
            Some(())
        });
        if is_open.flatten().is_none()
            && let Some(mut flow) = self.remove(key)
            && !release(&mut flow, now)
        {
            flow.socket.disconnect();
            self.draining.push(*flow);
        }
    }

    fn remove(&mut self, key: Key) -> Option<Box<Flow>> {
        let mut flow = self.flows.remove(key)?;
        self.poller.remove(&*flow.socket);
        flow.interest = Interest::default();
        Some(flow)
    }

    fn watch(&mut self, state: &mut State, key: Key, change: impl FnOnce(&mut Interest)) {
        let Some(flow) = self.flows.get(key) else { return };
        let before = flow.interest;
        change(&mut flow.interest);
        if let Err(error) = self.poller.change(&*flow.socket, key.into(), before, flow.interest) {
            flow.connection.handle_loss(state, flow.id, socket::loss(&error));
        }
    }

    /// Changes a comm and, under the same lock, plans the transfers that follow from that.
    fn with(&mut self, connection: &Connection, now: Time, change: impl FnOnce(&mut Self, &mut State)) {
        connection.locked(|state| {
            change(self, state);
            loop {
                connection.dispatch(
                    state,
                    Some(Local { address: &self.address, agenda: &mut self.agenda }),
                    now,
                );
                let is_own = |flow: &mut Box<Flow>| std::ptr::eq(&*flow.connection, connection);
                let is_next = |job: &mut (Key, Job)| {
                    self.planned.operations.len() < uring::WIDTH && self.flows.get(job.0).is_some_and(is_own)
                };
                let Some((key, job)) = self.agenda.jobs.pop_front_if(is_next) else { return };
                self.plan(state, key, job, now);
            }
        });
    }

    fn plan(&mut self, state: &mut State, key: Key, job: Job, now: Time) -> Option<()> {
        let flow = self.flows.get(key)?;
        let (id, fd) = (flow.id, flow.socket.raw());
        let mut scratch = self.scratch.pop().unwrap_or_default();
        let planned = match job {
            Job::Read(rounds) => {
                state.endpoint.poll_read(id).map(|plan| (scratch.read(fd, &plan), Some((plan, rounds - 1))))
            }
            Job::Write => state.endpoint.poll_write(id, &mut scratch.batch).then(|| {
                let zero_copy_from = zero_copy_from(flow, state, &scratch, now);
                (scratch.write(fd, zero_copy_from), None)
            }),
        };
        let Some((transfer, read)) = planned else {
            self.scratch.push(scratch);
            // Most receives are posted in less time than it takes to leave the epoll set and return.
            if state.endpoint.is_parked(id) && now >= *flow.parked_at.get_or_insert(now) + LONGEST_DEFERRAL {
                self.watch(state, key, |interest| interest.readable = false);
            }
            return None;
        };
        flow.parked_at.take_if(|_| read.is_some());
        flow.connection.plans.fetch_add(1, Relaxed);
        self.planned.operations.push(Operation {
            connection: flow.connection.clone(),
            key,
            id,
            read,
            scratch,
        });
        self.planned.transfers.push(transfer);
        Some(())
    }

    /// Does every job, and those that follow from them. Returns whether any bytes moved.
    fn run(&mut self, now: Time) -> bool {
        let mut moved = false;
        loop {
            while self.planned.operations.len() < uring::WIDTH
                && let Some((key, job)) = self.agenda.jobs.pop_front()
            {
                if let Some(connection) = self.flows.get(key).map(|flow| flow.connection.clone()) {
                    self.with(&connection, now, |turn, state| _ = turn.plan(state, key, job, now));
                }
            }
            if !self.planned.operations.is_empty() {
                moved |= self.run_group();
            } else if let Some(key) = self.agenda.changed.pop() {
                self.reconcile(key, now);
            } else {
                return moved;
            }
        }
    }

    fn run_group(&mut self) -> bool {
        let mut group = std::mem::replace(&mut self.planned, std::mem::take(&mut self.running));
        let driver = self.driver.get_or_insert_with(|| Driver::new(self.kind));
        // SAFETY: each slice is in its operation's scratch, untouched since the transfer was built,
        // or static, or in a caller's buffer, which its plan pins until it is reported below.
        unsafe { driver.run(&mut group.transfers) };
        let (now, mut moved) = (clock::now(), false);
        for (operation, transfer) in group.operations.drain(..).zip(&group.transfers) {
            moved |= transfer.outcome.is_some_and(|outcome| outcome.is_ok());
            self.report(operation, transfer, now);
        }
        group.transfers.clear();
        self.running = group;
        moved
    }

    fn report(&mut self, operation: Operation, transfer: &Transfer, now: Time) {
        let Operation { connection, key, id, read, scratch } = operation;
        let outcome = transfer.outcome.unwrap_or(Err(libc::EAGAIN));
        let (count, is_whole) = (outcome.unwrap_or(0), outcome == Ok(transfer.size()));
        let mut was_refused = false;
        if let Some(flow) = self.flows.get(key).filter(|_| transfer.verb == Verb::WriteZeroCopy) {
            was_refused = outcome.is_err_and(zerocopy::is_refusal);
            match outcome {
                Ok(_) => flow.zero_copy.handle_sent(),
                Err(errno) if was_refused => flow.zero_copy.handle_refused(errno, now),
                Err(_) => {}
            }
        }
        connection.plans.fetch_sub(1, Release);
        self.with(&connection, now, |turn, state| {
            let is_read = read.is_some();
            if let Some((plan, rounds)) = read {
                let direct = count.min(plan.direct_size());
                state.endpoint.handle_read(id, plan, direct, &scratch.staging[..count - direct], now);
                if is_whole && rounds > 0 {
                    turn.agenda.jobs.push_front((key, Job::Read(rounds)));
                }
            } else {
                state.endpoint.handle_written(id, &scratch.batch, count, !is_whole && !was_refused, now);
                turn.watch(state, key, |interest| interest.writable |= !is_whole && !was_refused);
            }
            turn.scratch.push(scratch);
            if let Err(errno) = outcome {
                state.handle_error(id, errno);
            }
            match outcome {
                Ok(1..) | Err(libc::EAGAIN | libc::EINTR) => {}
                Err(libc::EFAULT) if !was_refused => state.endpoint.handle_bad_buffer(now),
                // The kernel tells why a dial failed only once, and a write may take the answer.
                Err(libc::ECONNREFUSED) => connection.handle_loss(state, id, Loss::Refused),
                // After any other failed write, what the peer wrote is still read.
                _ if is_read => connection.handle_loss(state, id, Loss::Broken),
                _ => {}
            }
        });
    }
}

/// The size from which the messages of this write are sent without a copy.
fn zero_copy_from(flow: &mut Flow, state: &mut State, scratch: &Scratch, now: Time) -> usize {
    let settings = flow.connection.process.settings();
    // An eager send is done, and its buffer reused, before the receiver has it.
    let (smallest, forced) = (settings.zero_copy_min.max(EAGER_MAX + 1), settings.zero_copy == ZeroCopy::On);
    if (forced || (settings.zero_copy == ZeroCopy::Auto && scratch.batch.suits_zero_copy()))
        && scratch.has_payload_from(smallest)
        && flow.zero_copy.is_worthwhile(&flow.socket, forced, now)
        && let Some(entry) = state.entry(flow.id)
    {
        (entry.lends, flow.lends) = (true, true);
        return smallest;
    }
    usize::MAX
}

/// Returns whether the kernel has let go of a closed flow's pages, and tells its comm if so.
fn release(flow: &mut Flow, now: Time) -> bool {
    let is_free = flow.zero_copy.reap(&flow.socket, now);
    flow.connection.draining.fetch_sub((is_free && flow.lends).into(), Release);
    is_free
}
