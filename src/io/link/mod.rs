//! A protocol endpoint joined to its sockets.

mod wires;

use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use self::wires::Wires;
use super::buffer::Buffer;
use super::clock;
use super::lane::{Job, Lane};
use super::reactor::Reactor;
use super::route::Route;
use super::seal::Seal;
use super::socket::{self, Options, Socket};
use crate::protocol::card::Card;
use crate::protocol::{
    Action, Batch, EAGER_MAX, Endpoint, FlowId, FlowReport, Host, Loss, ReadPlan, Region, Role, Setup, Time,
};
use crate::sync::{lock, try_lock};

/// A comm returns from the workers after this many small messages in a row, which is more than a
/// training step has between its large ones.
const SMALL_STREAK: u32 = 256;
/// Any thread writes this much itself, sooner than it could wake the flow's worker.
const WRITE_IN_PASSING: usize = 16 << 10;

/// Longer than a packet waits in a host's queues, and short beside the rest of an abort.
const ZERO_COPY_DRAIN: Duration = Duration::from_millis(10);

/// The lane being turned, and its lists of flows to write, now and soon.
pub(super) struct Outlet<'a> {
    pub lane: &'a Lane,
    pub writes: &'a mut Vec<Job>,
    pub deferred: &'a mut Vec<Job>,
}

struct State {
    endpoint: Endpoint<Buffer>,
    wires: Wires,
    /// The earliest timer that a lane holds for this link.
    armed: Option<Time>,
    on_workers: bool,
    small_streak: u32,
}

pub(crate) struct Link {
    pub role: Role,
    pub routes: Vec<Route>,
    pub options: Options,
    pub(super) seal: Seal,
    reactor: Arc<Reactor>,
    this: Weak<Self>,
    state: Mutex<State>,
    /// The lane of the thread that first posted.
    home: OnceLock<Arc<Lane>>,
    /// Copies of the endpoint's state, which `test` reads without the lock.
    done: AtomicU64,
    failed: AtomicBool,
    /// Plans that are out, counted here too for when a panic has taken the endpoint's count.
    plans: AtomicUsize,
}

impl Link {
    pub fn new(
        reactor: &Arc<Reactor>,
        card: Card,
        routes: Vec<Route>,
        traffic_class: Option<u8>,
    ) -> Arc<Self> {
        let (role, settings) = (card.role, &reactor.settings);
        let setup =
            Setup { card, rails: routes.len(), max_flows: settings.max_flows, timeout: settings.timeout };
        let endpoint = Endpoint::new(&setup, clock::now());
        let wires = Wires::new(reactor.clone());
        let link = Arc::new_cyclic(|this| Self {
            role,
            routes,
            options: reactor.socket_options(traffic_class),
            seal: Seal::default(),
            reactor: reactor.clone(),
            this: this.clone(),
            state: Mutex::new(State { endpoint, wires, armed: None, on_workers: false, small_streak: 0 }),
            home: OnceLock::new(),
            done: AtomicU64::new(0),
            failed: AtomicBool::new(false),
            plans: AtomicUsize::new(0),
        });
        link.update(None, |_| ());
        link
    }

    /// Posts a request, and writes at once what can be written. Returns the time.
    pub fn post(&self, buffer: Buffer) -> Time {
        if self.home.get().is_none() {
            self.move_home();
        }
        let lane = self.lane();
        let mut engine = lock(&lane.engine);
        let now = engine.act(lane, |outlet, now| {
            self.update(Some(outlet), |state| {
                self.weigh_workers(state, buffer);
                state.endpoint.post(buffer, now);
            });
        });
        // A caller whose sends are all done at once never polls, and would starve the timers.
        lane.attend(if lane.is_due(now) { engine.turn(lane, false) } else { now });
        now
    }

    /// Advances every link on this one's lane, unless another thread is doing so.
    pub fn progress(&self) {
        let lane = self.lane();
        lane.attend(try_lock(&lane.engine).map_or_else(clock::now, |mut engine| engine.turn(lane, false)));
    }

    pub fn done(&self) -> u64 {
        self.done.load(Acquire)
    }

    pub fn may_have_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    /// Looks at the endpoint; `None` if a panic has left it in doubt.
    pub fn inspect<T>(&self, look: impl FnOnce(&Endpoint<Buffer>) -> T) -> Option<T> {
        self.with_state(|state| look(&state.endpoint))
    }

    /// Starts the farewell, and returns once nothing can touch the buffer of a pending request.
    pub fn close(&self) {
        self.seal.void();
        let mut abandons_sends = false;
        self.update(None, |State { endpoint, .. }| {
            abandons_sends = self.role == Role::Sender && endpoint.done() < endpoint.posted();
            endpoint.close(clock::now());
        });
        // A reset drops what the socket holds, but not packets that have left it and still point
        // into the buffer. One that its seal overtook is soon gone, and harmless once the peer has closed.
        if abandons_sends && self.reactor.zero_copy.may_be_in_use(clock::now()) {
            let deadline = clock::now() + ZERO_COPY_DRAIN;
            while self.inspect(Endpoint::is_over) == Some(false) && clock::now() < deadline {
                self.progress();
                std::thread::yield_now();
            }
        }
        // At most one system call away, on another thread, and that call does not wait.
        while self.inspect(Endpoint::lends_buffers).unwrap_or_else(|| self.plans.load(Acquire) > 0) {
            std::thread::yield_now();
        }
    }

    /// Takes a flow that the peer dialled, or returns it if the link wants no more.
    pub fn admit(&self, socket: Socket, rail: usize) -> Option<Socket> {
        let queue = socket.receive_queue();
        let mut socket = Some(socket);
        self.update(None, |state| {
            if self.reactor.is_short() && !state.endpoint.make_room(clock::now()) {
                // Closed without an answer, so that the peer backs off and keeps what it has.
                return socket = None;
            }
            let Some(flow) = state.endpoint.handle_accepted(rail, queue, clock::now()) else { return };
            // A flow that was evicted to make room must give up its slot first.
            self.apply_actions(state);
            self.attach(state, flow, rail % self.routes.len(), socket.take().ok_or(Loss::Broken));
        });
        socket
    }

    /// Gives up spare flows if the process is short of descriptors.
    pub fn economize(&self) {
        if self.reactor.is_short() {
            self.update(None, |state| state.endpoint.shed(clock::now()));
        }
    }

    /// The open flows, each with TCP's round trip.
    pub fn flows(&self) -> Vec<(FlowReport, Duration)> {
        let with_socket = |state: &mut State| {
            state
                .endpoint
                .flows()
                .filter_map(|flow| Some((flow, state.wires.socket(flow.id)?.clone())))
                .collect()
        };
        let flows: Vec<(FlowReport, Arc<Socket>)> = self.with_state(with_socket).unwrap_or_default();
        flows.into_iter().map(|(flow, socket)| (flow, socket.round_trip())).collect()
    }

    /// One of the link's descriptors, for a profiler to tell links apart.
    pub fn some_descriptor(&self) -> Option<RawFd> {
        self.with_state(|state| state.wires.iter().next().map(|wire| wire.socket.raw()))?
    }

    pub(super) fn socket(&self, flow: FlowId) -> Option<Arc<Socket>> {
        self.with_state(|state| state.wires.socket(flow).cloned())?
    }

    pub(super) fn plan_read(&self, flow: FlowId) -> Option<(Arc<Socket>, ReadPlan<Buffer>)> {
        self.with_state(|state| {
            let planned = (state.wires.socket(flow)?.clone(), state.endpoint.poll_read(flow)?);
            self.plans.fetch_add(1, Relaxed);
            Some(planned)
        })?
    }

    pub(super) fn finish_read(
        &self,
        flow: FlowId,
        plan: ReadPlan<Buffer>,
        outcome: Result<usize, i32>,
        staging: &[u8],
        now: Time,
        outlet: Outlet,
    ) {
        self.plans.fetch_sub(1, Release);
        let count = outcome.unwrap_or(0);
        let direct = count.min(plan.direct_size());
        self.update(Some(outlet), |State { endpoint, .. }| {
            endpoint.handle_read(flow, plan, direct, &staging[..count - direct], now);
            match outcome {
                Ok(1..) | Err(libc::EAGAIN | libc::EINTR) => {}
                Ok(0) => endpoint.handle_loss(flow, Loss::Broken, now),
                Err(libc::EFAULT) => endpoint.handle_bad_buffer(now),
                Err(errno) => {
                    endpoint.handle_loss(flow, socket::loss(&std::io::Error::from_raw_os_error(errno)), now)
                }
            }
        });
    }

    pub(super) fn plan_write(&self, flow: FlowId, batch: &mut Batch<Buffer>) -> Option<Arc<Socket>> {
        self.with_state(|state| {
            let socket = state.wires.socket(flow).filter(|_| state.endpoint.poll_write(flow, batch))?;
            self.plans.fetch_add(1, Relaxed);
            Some(socket.clone())
        })?
    }

    pub(super) fn finish_write(
        &self,
        flow: FlowId,
        batch: &Batch<Buffer>,
        outcome: Result<usize, i32>,
        full: bool,
        now: Time,
        outlet: Outlet,
    ) {
        self.plans.fetch_sub(1, Release);
        self.update(Some(outlet), |State { endpoint, wires, .. }| {
            endpoint.handle_written(flow, batch, outcome.unwrap_or(0), full, now);
            match outcome {
                // The kernel tells why a dial failed only once, and this write has taken the answer.
                Err(libc::ECONNREFUSED) => endpoint.handle_loss(flow, Loss::Refused, now),
                Err(libc::EFAULT) => endpoint.handle_bad_buffer(now),
                _ if full && wires.watch_writable(flow, true).is_err() => {
                    endpoint.handle_loss(flow, Loss::Broken, now)
                }
                _ => {}
            }
        });
    }

    pub(super) fn handle_reset(&self, flow: FlowId) {
        self.with_state(|state| state.endpoint.handle_reset(flow));
    }

    pub(super) fn handle_writable(&self, flow: FlowId, outlet: Outlet) {
        self.update(Some(outlet), |state| match state.wires.watch_writable(flow, false) {
            Ok(()) => state.endpoint.handle_writable(flow),
            Err(_) => state.endpoint.handle_loss(flow, Loss::Broken, clock::now()),
        });
    }

    pub(super) fn handle_timer(&self, at: Time, outlet: Outlet) {
        self.update(Some(outlet), |state| {
            let now = clock::now();
            let current = state.armed.take_if(|armed| *armed == at).is_some();
            if current && state.endpoint.poll_timeout().is_some_and(|deadline| deadline <= now) {
                let host = Surroundings { link: self, wires: &state.wires, on_workers: state.on_workers };
                state.endpoint.handle_timeout(&host, now);
            }
        });
    }

    fn lane(&self) -> &Arc<Lane> {
        self.home.get().unwrap_or(&self.reactor.common)
    }

    fn move_home(&self) {
        let lane = self.reactor.own_lane();
        self.update(None, |state| {
            self.home.get_or_init(|| lane);
            state.armed = None;
            self.place_flows(state);
        });
    }

    /// Moves the flows to the workers when NCCL's thread cannot keep up, and back for small messages.
    fn weigh_workers(&self, state: &mut State, buffer: Buffer) {
        if self.reactor.pool.size() == 0 {
            return;
        }
        // A receive's size says little, since NCCL offers its whole slot; the last message does.
        let last =
            state.endpoint.done().checked_sub(1).and_then(|number| state.endpoint.received_size(number));
        let large = last.unwrap_or(buffer.size()) > EAGER_MAX;
        state.small_streak = if large { 0 } else { state.small_streak.saturating_add(1) };
        let on_workers = match state.on_workers {
            true => state.small_streak < SMALL_STREAK,
            false => large && (self.reactor.settings.workers.is_some() || self.lane().is_saturated()),
        };
        if on_workers != std::mem::replace(&mut state.on_workers, on_workers) {
            self.place_flows(state);
        }
    }

    fn place_flows(&self, state: &mut State) {
        let on_workers = state.on_workers;
        state.wires.relocate(&self.this, |rail, socket| self.lane_for(on_workers, rail, socket));
    }

    fn lane_for(&self, on_workers: bool, rail: usize, socket: &Socket) -> Arc<Lane> {
        let worker = on_workers.then(|| self.reactor.worker_for(&self.routes[rail], socket)).flatten();
        worker.unwrap_or_else(|| self.lane().clone())
    }

    fn attach(&self, state: &mut State, flow: FlowId, rail: usize, socket: Result<Socket, Loss>) {
        let attached = socket.and_then(|socket| {
            let lane = self.lane_for(state.on_workers, rail, &socket);
            state.wires.insert(flow, rail, socket, lane, &self.this).map_err(|error| socket::loss(&error))
        });
        if let Err(loss) = attached {
            if matches!(loss, Loss::Exhausted(_)) {
                self.reactor.handle_shortage();
            }
            state.endpoint.handle_loss(flow, loss, clock::now());
        }
    }

    fn apply_actions(&self, state: &mut State) {
        while let Some(action) = state.endpoint.poll_action() {
            match action {
                Action::Dial { flow, rail } => {
                    self.attach(state, flow, rail, Socket::dial(&self.routes[rail], self.options))
                }
                Action::Close { flow, flush } => state.wires.remove(flow, flush),
            }
        }
    }

    /// Changes the state, and then does all that the endpoint asks for.
    fn update(&self, mut outlet: Option<Outlet>, change: impl FnOnce(&mut State)) {
        self.with_state(|state| {
            change(state);
            self.apply_actions(state);
            while let Some(flow) = state.endpoint.poll_writable() {
                let Some(owner) = state.wires.lane(flow) else { continue };
                match (&mut outlet, self.this.upgrade()) {
                    (Some(Outlet { deferred, .. }), Some(this)) if state.endpoint.can_wait(flow) => {
                        deferred.push((this, flow))
                    }
                    (Some(Outlet { lane, writes, .. }), Some(this))
                        if std::ptr::eq(*lane, &**owner)
                            || state.endpoint.unwritten(flow) <= WRITE_IN_PASSING =>
                    {
                        writes.push((this, flow));
                    }
                    _ => owner.hand_over(self.this.clone(), flow),
                }
            }
            if let Some(deadline) =
                state.endpoint.poll_timeout().filter(|&at| state.armed.is_none_or(|armed| at < armed))
            {
                state.armed = Some(deadline);
                self.lane().set_timer(deadline, self.this.clone());
            }
            self.done.store(state.endpoint.done(), Release);
            if state.endpoint.failure().is_some() {
                self.mark_failed();
            }
        });
    }

    /// After a panic the endpoint may be half-changed. It is never used again, and its flows are
    /// reset, so that both ends get an error rather than a wrong byte. The panic stops here, since
    /// the thread may be holding the plans of other links.
    fn with_state<T>(&self, run: impl FnOnce(&mut State) -> T) -> Option<T> {
        let result =
            catch_unwind(AssertUnwindSafe(|| self.state.lock().ok().map(|mut state| run(&mut state))));
        result.ok().flatten().or_else(|| {
            self.mark_failed();
            lock(&self.state).wires.reset_all();
            None
        })
    }

    /// The caller may reuse a buffer once its request has failed.
    fn mark_failed(&self) {
        self.seal.void();
        self.failed.store(true, Release);
    }
}

struct Surroundings<'a> {
    link: &'a Link,
    wires: &'a Wires,
    on_workers: bool,
}

impl Host for Surroundings<'_> {
    fn silence(&self, flow: FlowId) -> Option<Duration> {
        self.wires.socket(flow)?.silence()
    }

    fn time_on_network(&self, flow: FlowId) -> Option<Duration> {
        self.wires.socket(flow)?.time_on_network()
    }

    fn cpu_bound(&self) -> bool {
        if self.on_workers { self.link.reactor.pool.is_saturated() } else { self.link.lane().is_saturated() }
    }

    fn spare_flows(&self) -> isize {
        self.link.reactor.spare_flows(self.cpu_bound())
    }
}

#[cfg(test)]
mod tests;
