//! The part of a comm that threads share: its endpoint, under a lock, and its flows.
//!
//! No copy and no system call happens under that lock. A change only notes what follows from it, and
//! [`Locker`] does that afterwards.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use braid_codec::Codec;
use crossbeam_utils::CachePadded;

use super::Engine;
use super::buffer::Buffer;
use super::completions::Completions;
use super::executor::Executor;
use super::flow::Flow;
use super::link::Link;
use super::scratch::Scratch;
use crate::protocol::{Action, CopyJob, Endpoint, FlowId, MAX_REQUESTS, Role, SharedEndpoint, Time};
use crate::sync::lock;
use crate::sys::clock;

/// A message of this size takes several times as long to move as a worker takes to wake.
const SMALLEST_FOR_WORKERS: usize = 32 << 10;
/// A comm returns from the workers after this many small messages in a row, which is more than a
/// training step has between its large ones.
const SMALL_STREAK: u64 = 256;

pub(super) struct State {
    pub endpoint: Endpoint<Buffer>,
    /// Indexed by flow slot.
    flows: Vec<Option<Arc<Flow>>>,
    /// Until the supervisor takes them: the dials that the endpoint has asked for, and the rail, route and
    /// `errno` of those that have failed.
    pub dials: Vec<Action>,
    pub path_errors: Vec<(usize, Option<usize>, i32)>,
    /// Flows that have sent without a copy, and whose pages the kernel has not let go of.
    with_pages: Vec<FlowId>,
    /// The earliest timer that is set.
    pub armed: Option<Time>,
    /// The latest time that the endpoint was told. Threads read the clock before they have the lock.
    now: Time,
    /// How many requests were done when the newest message was last a large one.
    large_at: u64,
    /// What it has added to the process's count of spare flows.
    spare_flows: usize,
}

pub(crate) struct Connection {
    pub(super) engine: Arc<Engine>,
    pub link: Link,
    state: CachePadded<Mutex<State>>,
    pub completions: CachePadded<Completions<MAX_REQUESTS>>,
    pub(super) is_on_workers: CachePadded<AtomicBool>,
    /// Threads that are running one of its flows or copies.
    pub(super) active: AtomicUsize,
    /// A panic has left the endpoint in doubt.
    is_poisoned: AtomicBool,
}

/// One thread's way to the endpoint. It passes on all that each change asks for.
pub(super) struct Locker<'a> {
    connection: &'a Arc<Connection>,
    /// The flow that the thread is running, and whether the endpoint has named it as ready.
    own_flow: Option<FlowId>,
    pub is_own_flow_ready: bool,
    serves_callers: bool,
    copy: Option<CopyJob<Buffer>>,
}

/// What is left to do once the lock is released.
#[derive(Default)]
struct Effects {
    has_scheduled: bool,
    timer: Option<Time>,
    needs_workers: bool,
    closed: Vec<Arc<Flow>>,
}

impl State {
    pub fn flow(&self, id: FlowId) -> Option<&Arc<Flow>> {
        self.flows.get(id.slot())?.as_ref().filter(|flow| flow.id == id)
    }

    pub fn flows(&self) -> impl Iterator<Item = &Arc<Flow>> + Clone {
        self.flows.iter().flatten()
    }

    fn detach(&mut self, slot: usize, flush: bool, effects: &mut Effects) {
        let Some(flow) = self.flows[slot].take() else { return };
        let errno = flow.path_error.swap(0, Relaxed);
        if errno != 0 && flow.route.is_some() {
            self.path_errors.push((flow.rail, flow.route, errno));
        }
        flow.close(flush);
        flow.schedule();
        effects.has_scheduled = true;
        effects.closed.push(flow);
    }
}

impl Connection {
    pub(super) fn new(engine: Arc<Engine>, link: Link, endpoint: Endpoint<Buffer>) -> Arc<Self> {
        let state = State {
            endpoint,
            flows: Vec::new(),
            dials: Vec::new(),
            path_errors: Vec::new(),
            with_pages: Vec::new(),
            armed: None,
            now: Time::ZERO,
            large_at: 0,
            spare_flows: 0,
        };
        let (completions, is_on_workers, active, is_poisoned) = Default::default();
        let state = CachePadded::new(Mutex::new(state));
        let connection =
            Arc::new(Self { engine, link, state, completions, is_on_workers, active, is_poisoned });
        connection.update(|_, _| ());
        connection
    }

    pub fn sends(&self) -> bool {
        self.link.role == Role::Sender
    }

    pub(super) fn executor(&self, rail: usize) -> &Arc<Executor> {
        let workers =
            self.is_on_workers.load(Relaxed).then(|| self.engine.workers(&self.link.routes[rail]).executor());
        workers.flatten().unwrap_or(&self.engine.callers)
    }

    pub(super) fn wake_executors(&self, serves_callers: bool) {
        self.engine.pools.iter().filter_map(|pool| pool.executor()).for_each(|executor| executor.wake());
        if !serves_callers {
            self.engine.callers.wake();
        }
    }

    /// Queues the flow that the thread has just run. A worker takes the next from its own queue, so it need
    /// wake nobody for that one.
    pub(super) fn requeue(&self, flow: Arc<Flow>, scratch: &Scratch) {
        let executor = self.executor(flow.rail);
        executor.queue.push(flow);
        if scratch.serves_callers
            || self.engine.pools.len() > 1
            || Arc::ptr_eq(executor, &self.engine.callers)
        {
            self.wake_executors(scratch.serves_callers);
        }
    }

    /// Once the process is exiting, a buffer may be freed at any time. Only NCCL's own call on a comm then
    /// shows that its buffers are still there.
    pub(super) fn may_touch_buffers(self: &Arc<Self>, scratch: &Scratch) -> bool {
        let has_buffers = |it: &Endpoint<Buffer>| it.done() < it.posted() && it.failure().is_none();
        !self.engine.is_exiting.load(SeqCst)
            || scratch.called_on == Arc::as_ptr(self).addr()
            || self.inspect(has_buffers) == Some(false)
    }

    /// Looks at the endpoint; `None` if a panic has left it in doubt.
    pub fn inspect<T>(&self, look: impl FnOnce(&Endpoint<Buffer>) -> T) -> Option<T> {
        self.locked(|state| look(&state.endpoint))
    }

    /// Changes the endpoint from outside any flow, and makes the copies that follow.
    pub(super) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State, Time) -> T) -> Option<T> {
        let mut locker = Locker::new(self, None, false);
        let result = locker.change(change);
        if locker.copy.is_some() {
            self.engine.with_scratch(|scratch| self.guarded(|| locker.run_copies(&mut scratch.codec)));
        }
        result
    }

    /// Adds a flow that the endpoint has made, unless it has closed it since.
    pub(super) fn attach(self: &Arc<Self>, flow: &Arc<Flow>) {
        self.update(|state, _| {
            if state.endpoint.has_flow(flow.id) {
                state.flows.resize(state.flows.len().max(flow.id.slot() + 1), None);
                state.flows[flow.id.slot()] = Some(flow.clone());
                self.recount(state);
                flow.schedule();
            }
        });
        self.wake_executors(false);
    }

    pub(super) fn count_flow_with_pages(&self, id: FlowId) {
        lock(&self.state).with_pages.push(id);
    }

    pub(super) fn handle_pages_released(&self, id: FlowId) {
        lock(&self.state).with_pages.retain(|&it| it != id);
    }

    /// After a close or a failure, whether a thread or the kernel may still use a pending buffer.
    pub fn holds_buffers(&self) -> bool {
        let state = lock(&self.state);
        let is_pinned = match self.is_poisoned.load(SeqCst) {
            true => self.active.load(SeqCst) > 0,
            false => state.endpoint.has_pins(),
        };
        is_pinned || state.with_pages.iter().any(|&id| state.flow(id).is_none())
    }

    /// Lets go of the flows, which hold the comm, when the engine has stopped.
    pub fn forget_flows(&self) {
        let flows = std::mem::take(&mut lock(&self.state).flows);
        drop(flows);
    }

    /// Only flows that carry this process's sends count against what it may dial.
    fn recount(&self, state: &mut State) {
        if self.sends() {
            let spare = state.flows().count().saturating_sub(1);
            let before = std::mem::replace(&mut state.spare_flows, spare);
            self.engine.descriptors.count_spare_flows(spare as isize - before as isize);
        }
    }

    /// Notes all that the endpoint asks for. Returns whether `own_flow` is ready.
    fn dispatch(&self, state: &mut State, own_flow: Option<FlowId>, effects: &mut Effects) -> bool {
        while let Some(action) = state.endpoint.poll_action() {
            match action {
                Action::Dial { .. } => state.dials.push(action),
                Action::Close { flow, flush } if state.flow(flow).is_some() => {
                    state.detach(flow.slot(), flush, effects);
                    self.recount(state);
                }
                Action::Close { .. } => {}
            }
        }
        self.place(state, effects);
        let mut is_own_flow_ready = false;
        while let Some(id) = state.endpoint.poll_ready() {
            if Some(id) == own_flow {
                is_own_flow_ready = true;
            } else if let Some(flow) = state.flow(id) {
                flow.schedule();
                effects.has_scheduled = true;
            }
        }
        let endpoint = &state.endpoint;
        effects.timer = endpoint.poll_timeout().filter(|&at| state.armed.is_none_or(|armed| at < armed));
        state.armed = effects.timer.or(state.armed);
        self.completions
            .publish(endpoint.done(), |number| endpoint.received_size(number).unwrap_or(0) as u32);
        if endpoint.failure().is_some() {
            self.completions.fail();
        }
        is_own_flow_ready
    }

    /// Moves the flows to the workers at a large message, and back after many small ones.
    fn place(&self, state: &mut State, effects: &mut Effects) {
        let (done, was_on_workers) = (state.endpoint.done(), self.is_on_workers.load(Relaxed));
        let is_large = state.endpoint.latest_size() >= Some(SMALLEST_FOR_WORKERS);
        if is_large {
            state.large_at = done;
        }
        let mut pools = self.link.routes.iter().map(|route| self.engine.workers(route));
        let is_on_workers = match was_on_workers {
            _ if self.engine.is_exiting.load(Relaxed) => false,
            true => done < state.large_at + SMALL_STREAK,
            false if !is_large => false,
            false => {
                effects.needs_workers = pools.clone().any(|pool| !pool.has_started());
                pools.all(|pool| pool.executor().is_some())
            }
        };
        if is_on_workers != was_on_workers {
            self.is_on_workers.store(is_on_workers, Relaxed);
            state.flows().for_each(Flow::schedule);
            effects.has_scheduled = true;
        }
    }

    /// Runs what may touch the comm's buffers. A panic stops here, since the thread serves other comms too.
    pub(super) fn guarded<T>(&self, run: impl FnOnce() -> T) -> Option<T> {
        self.active.fetch_add(1, SeqCst);
        let result = catch_unwind(AssertUnwindSafe(run)).ok();
        if result.is_none() {
            self.poison();
        }
        self.active.fetch_sub(1, SeqCst);
        result
    }

    pub(super) fn locked<T>(&self, run: impl FnOnce(&mut State) -> T) -> Option<T> {
        let attempt = || {
            let mut state = self.state.lock().ok().filter(|_| !self.is_poisoned.load(Relaxed))?;
            Some(run(&mut state))
        };
        let result = catch_unwind(AssertUnwindSafe(attempt)).ok().flatten();
        if result.is_none() {
            self.poison();
        }
        result
    }

    /// After a panic the endpoint may be half-changed. It is never used again, and its flows are
    /// reset, so that both ends get an error rather than a wrong byte.
    fn poison(&self) {
        let mut effects = Effects::default();
        let mut state = lock(&self.state);
        self.is_poisoned.store(true, SeqCst);
        (0..state.flows.len()).for_each(|slot| state.detach(slot, false, &mut effects));
        self.recount(&mut state);
        drop(state);
        self.completions.fail();
        self.wake_executors(false);
    }
}

impl<'a> Locker<'a> {
    pub fn new(connection: &'a Arc<Connection>, own_flow: Option<FlowId>, serves_callers: bool) -> Self {
        Self { connection, own_flow, is_own_flow_ready: false, serves_callers, copy: None }
    }

    pub fn change<T>(&mut self, change: impl FnOnce(&mut State, Time) -> T) -> Option<T> {
        let (connection, now, mut effects) = (self.connection, clock::now(), Effects::default());
        let may_copy =
            self.own_flow.is_some() || self.serves_callers || !connection.engine.is_exiting.load(SeqCst);
        let result = connection.locked(|state| {
            state.now = state.now.max(now);
            let result = change(state, state.now);
            if self.copy.is_none() && may_copy {
                self.copy = state.endpoint.poll_copy();
            }
            self.is_own_flow_ready |= connection.dispatch(state, self.own_flow, &mut effects);
            result
        });
        if effects.has_scheduled {
            connection.wake_executors(self.serves_callers);
        }
        if let Some(at) = effects.timer {
            connection.engine.timers.set(at, connection, now);
        }
        if effects.needs_workers {
            self.move_to_new_workers();
        }
        result
    }

    fn move_to_new_workers(&mut self) {
        self.connection.link.routes.iter().for_each(|route| self.connection.engine.start_workers(route));
        self.change(|_, _| ());
    }

    pub fn run_copies(&mut self, codec: &mut Codec) {
        while let Some(job) = self.copy.take() {
            let copied = job.run(&self.connection.engine.pool, codec);
            self.with(|endpoint, now| endpoint.handle_copied(copied, now));
        }
    }
}

impl SharedEndpoint<Buffer> for Locker<'_> {
    fn with<T>(&mut self, change: impl FnOnce(&mut Endpoint<Buffer>, Time) -> T) -> Option<T> {
        self.change(|state, now| change(&mut state.endpoint, now))
    }

    fn now(&self) -> Time {
        clock::now()
    }

    fn is_idle(&self) -> bool {
        self.connection.executor(0).queue.is_empty()
    }
}
