//! The part of a comm that threads share: its protocol endpoint, and which loop owns each flow.
//!
//! It is locked between two system calls, to report one and plan the next, and never during a transfer.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use crossbeam_utils::CachePadded;

use super::agenda::{Agenda, Job};
use super::candidates::Candidates;
use super::diagnosis::{Diagnosis, Notices};
use super::machine::Machine;
use super::mailbox::Mailbox;
use super::slab::Key;
use crate::config::Settings;
use crate::host::route::{Rail, Reach, Route};
use crate::protocol::handle::{Handle, Trailer};
use crate::protocol::{
    Action, EAGER_MAX, Endpoint, Failure, FlowId, FlowReport, LONG_PATH, Loss, Options, Region, Role, Setup,
    Symptom, Time,
};
use crate::sync::lock;
use crate::sys::buffer::Buffer;
use crate::sys::clock;
use crate::sys::poller::{Interest, Waker};
use crate::sys::socket::{self, Socket};
use crate::sys::zerocopy::ZeroCopySends;

/// A comm returns from the workers after this many small messages in a row, which is more than a
/// training step has between its large ones.
const SMALL_STREAK: u32 = 256;

/// What a connection needs of its process.
pub(crate) trait Process: Send + Sync {
    fn settings(&self) -> &Settings;
    fn has_workers(&self) -> bool;
    fn worker_for(&self, route: &Route, socket: &Socket) -> Option<Arc<LoopAddress>>;
    fn workers_are_saturated(&self) -> bool;
    /// See [`Host::spare_flows`](crate::protocol::Host::spare_flows).
    fn spare_flows(&self) -> isize;
    fn count_spare_flows(&self, change: isize);
    fn handle_shortage(&self);
    fn notices(&self) -> &Notices;
}

/// Who a connection is, and how it reaches its peer.
pub(crate) struct Ends {
    pub handle: Handle,
    pub trailer: Trailer,
    pub rails: Vec<Rail>,
    pub label: String,
    pub traffic_class: Option<u8>,
}

/// All that other threads see of an event loop.
pub(crate) struct LoopAddress {
    pub(super) mailbox: CachePadded<Mailbox<Message>>,
    pub(super) waker: Arc<Waker>,
    pub(super) saturated: AtomicBool,
    /// The flows that it has been given.
    pub(super) load: AtomicUsize,
}

pub(super) enum Message {
    Adopt(Box<Flow>),
    /// The flow has something to write, or has been closed, unparked or given to another loop.
    Attend(Key),
    Timer(Time, Weak<Connection>),
}

/// The right to read and write a socket, which one loop at a time has.
pub(super) struct Flow {
    pub connection: Arc<Connection>,
    pub id: FlowId,
    pub socket: Arc<Socket>,
    pub interest: Interest,
    pub zero_copy: ZeroCopySends,
    /// Since when its next message has had no receive.
    pub parked_at: Option<Time>,
    /// Whether a zero-copy send was ever planned on it.
    pub lends: bool,
}

/// A flow as its comm knows it.
pub(super) struct Entry {
    id: FlowId,
    rail: usize,
    /// Which of its rail's routes it was dialled on, until it opens.
    attempt: Option<usize>,
    /// Any thread may ask the kernel about it, or set an option.
    socket: Arc<Socket>,
    /// The loop that should own it.
    pub owner: Arc<LoopAddress>,
    /// The loop that does, and its key there; `None` on its way to one.
    pub holder: Option<(Arc<LoopAddress>, Key)>,
    pub lends: bool,
    has_congestion_control: bool,
}

pub(super) struct State {
    pub endpoint: Endpoint<Buffer>,
    /// Indexed by flow slot.
    entries: Vec<Option<Entry>>,
    rails: Vec<Candidates>,
    told_of_mtu: bool,
    /// Requests done at the last timer. The kernel's errors are kept until another is.
    done_at_timer: u64,
    /// The loop that fires its timers; `None` once it is over.
    home: Option<Arc<LoopAddress>>,
    /// The earliest timer that is set.
    armed: Option<Time>,
    on_workers: bool,
    small_streak: u32,
    /// What it has added to the process's count of spare flows.
    spare_flows: usize,
}

/// The loop that the calling thread is turning.
pub(super) struct Local<'a> {
    pub address: &'a Arc<LoopAddress>,
    pub agenda: &'a mut Agenda<Connection>,
}

pub(crate) struct Connection {
    pub role: Role,
    /// Such as "sending to gpu-7 (192.0.2.7:41234) on eth0".
    pub label: String,
    /// The first choice of each rail.
    pub routes: Vec<Route>,
    pub options: socket::Options,
    pub(super) process: Arc<dyn Process>,
    this: Weak<Self>,
    state: Mutex<State>,
    /// Copies of the endpoint's state, which `test` reads without the lock.
    done: CachePadded<AtomicU64>,
    failed: AtomicBool,
    /// Transfers that are planned, counted here too for when a panic has taken the endpoint's count.
    pub(super) plans: AtomicUsize,
    /// Closed flows whose zero-copy sends the kernel may still hold.
    pub(super) draining: AtomicUsize,
}

impl LoopAddress {
    pub(super) fn new(waker: Arc<Waker>) -> Arc<Self> {
        Arc::new(Self { mailbox: CachePadded::default(), waker, saturated: false.into(), load: 0.into() })
    }

    pub(super) fn send(&self, message: Message) {
        if self.mailbox.send(message) {
            self.waker.wake();
        }
    }
}

impl Entry {
    fn notify(&self, local: &mut Option<Local>, add: impl FnOnce(&mut Agenda<Connection>, Key)) {
        match (&self.holder, local) {
            (Some((holder, key)), Some(local)) if Arc::ptr_eq(holder, local.address) => {
                add(local.agenda, *key)
            }
            (Some((holder, key)), _) => holder.send(Message::Attend(*key)),
            // The loop that adopts it looks at everything.
            (None, _) => {}
        }
    }
}

impl State {
    pub fn entry(&mut self, id: FlowId) -> Option<&mut Entry> {
        self.entries.get_mut(id.slot())?.as_mut().filter(|entry| entry.id == id)
    }

    /// Keeps the kernel's reason why a dial failed.
    pub fn handle_error(&mut self, id: FlowId, errno: i32) {
        if socket::is_about_the_path(errno)
            && let Some(&mut Entry { rail, attempt: attempt @ Some(_), .. }) = self.entry(id)
        {
            self.rails[rail].handle_error(attempt, errno);
        }
    }

    /// The key of the comm's only flow, if that is in this loop.
    pub fn lone_flow(&self, address: &Arc<LoopAddress>) -> Option<Key> {
        let mut entries = self.entries.iter().flatten();
        let (holder, key) = entries.next()?.holder.as_ref()?;
        (entries.next().is_none() && Arc::ptr_eq(holder, address)).then_some(*key)
    }
}

impl Connection {
    pub fn new(process: Arc<dyn Process>, home: Arc<LoopAddress>, ends: Ends, shared: Options) -> Arc<Self> {
        let Ends { handle, trailer, rails, label, traffic_class } = ends;
        let (role, &Settings { max_flows, timeout, .. }) = (handle.role, process.settings());
        let routes: Vec<_> = rails.iter().map(|rail| rail.routes[0].clone()).collect();
        let shared = Options { trailer, is_on_this_host: routes[0].reach == Reach::ThisHost, ..shared };
        let setup = Setup { card: handle, rails: routes.len(), max_flows, timeout };
        let state = State {
            endpoint: Endpoint::with_options(&setup, shared, clock::now()),
            entries: Vec::new(),
            rails: rails.into_iter().map(|rail| Candidates::new(rail, timeout)).collect(),
            told_of_mtu: false,
            done_at_timer: 0,
            home: Some(home),
            armed: None,
            on_workers: false,
            small_streak: 0,
            spare_flows: 0,
        };
        let connection = Arc::new_cyclic(|this| Self {
            role,
            label,
            routes,
            options: socket::Options { timeout, traffic_class },
            process,
            this: this.clone(),
            state: Mutex::new(state),
            done: CachePadded::default(),
            failed: false.into(),
            plans: 0.into(),
            draining: 0.into(),
        });
        connection.update(|_| ());
        connection
    }

    pub fn done(&self) -> u64 {
        self.done.load(Acquire)
    }

    pub fn may_have_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    /// Looks at the endpoint; `None` if a panic has left it in doubt.
    pub fn inspect<T>(&self, look: impl FnOnce(&Endpoint<Buffer>) -> T) -> Option<T> {
        self.locked(|state| look(&state.endpoint))
    }

    /// Abandons what is pending and starts the farewell. Returns whether anything was pending.
    pub fn close(&self) -> bool {
        self.close_after(|_| ())
    }

    /// The same, for a caller whose buffers are still whole: the first sends are copied, and arrive.
    pub fn salvage_and_close(&self) -> bool {
        self.close_after(Endpoint::salvage)
    }

    fn close_after(&self, prepare: impl FnOnce(&mut Endpoint<Buffer>)) -> bool {
        let mut was_pending = true;
        self.update(|State { endpoint, .. }| {
            was_pending = endpoint.done() < endpoint.posted();
            prepare(endpoint);
            endpoint.close(clock::now());
        });
        was_pending
    }

    /// See [`Endpoint::promise_delivery`].
    pub fn promise_delivery(&self) {
        self.locked(|state| state.endpoint.promise_delivery());
    }

    /// The cause of a failure, in words.
    pub fn explain(&self, failure: Failure) -> String {
        self.locked(|state| self.diagnosis(&state.endpoint, &state.rails).cause(failure)).unwrap_or_default()
    }

    fn diagnosis<'a>(
        &'a self,
        endpoint: &'a Endpoint<Buffer>,
        rails: &'a [Candidates],
    ) -> Diagnosis<'a, Buffer> {
        Diagnosis { label: &self.label, endpoint, rails }
    }

    /// After a close or a failure, whether a thread or the kernel may still use a pending buffer.
    pub fn holds_buffers(&self) -> bool {
        self.inspect(Endpoint::lends_buffers).unwrap_or_else(|| self.plans.load(Acquire) > 0)
            || self.draining.load(Acquire) > 0
    }

    /// Takes a flow that the peer dialled, or returns it if the comm wants no more.
    pub fn admit(&self, socket: Socket, rail: usize) -> Option<Socket> {
        let (queue, from) = (socket.receive_queue(), socket.peer().map(|address| address.ip()));
        let mut socket = Some(socket);
        self.update(|state| {
            if self.process.spare_flows() < 0 && !state.endpoint.make_room(clock::now()) {
                // Closed without an answer, so that the peer backs off and keeps what it has.
                return socket = None;
            }
            let Some(flow) = state.endpoint.handle_accepted(rail, queue, clock::now()) else { return };
            // A flow that was evicted to make room must give up its slot first.
            self.apply_actions(state, &mut None);
            let rail = rail % self.routes.len();
            state.rails[rail].handle_accepted(from);
            if let Some(socket) = socket.take() {
                self.attach(state, flow, rail, None, socket);
            }
        });
        socket
    }

    /// Gives up spare flows if the process is short of descriptors.
    pub fn economize(&self) {
        if self.process.spare_flows() < 0 {
            self.update(|state| state.endpoint.shed(clock::now()));
        }
    }

    /// The name of the interface that a rail's flows leave by.
    pub fn interface(&self, rail: usize) -> String {
        self.locked(|state| state.rails[rail].best().local.interface.name.clone()).unwrap_or_default()
    }

    /// The open flows, each with its socket.
    pub fn flows(&self) -> Vec<(FlowReport, Arc<Socket>)> {
        let with_socket = |State { endpoint, entries, .. }: &mut State| {
            endpoint.flows().filter_map(|flow| Some((flow, socket_of(entries, flow.id)?.clone()))).collect()
        };
        self.locked(with_socket).unwrap_or_default()
    }

    /// Gives the timers, and the flows that are not on workers, to another loop.
    pub fn move_home(&self, home: &Arc<LoopAddress>) {
        self.update(|state| {
            (state.home, state.armed) = (Some(home.clone()), None);
            self.place_flows(state);
        });
    }

    pub(super) fn post(&self, state: &mut State, buffer: Buffer, now: Time) {
        if self.process.has_workers() {
            self.weigh_workers(state, buffer);
        }
        state.endpoint.post(buffer, now);
    }

    pub(super) fn handle_timer(&self, state: &mut State, asked: Time, now: Time) {
        let is_newest = state.armed.take_if(|armed| *armed == asked).is_some();
        if is_newest && state.endpoint.poll_timeout().is_some_and(|deadline| deadline <= now) {
            self.note_opened_routes(state, now);
            self.choose_congestion_control(state);
            let cpu_bound = match &state.home {
                Some(home) if !state.on_workers => home.saturated.load(Relaxed),
                _ => self.process.workers_are_saturated(),
            };
            let State { endpoint, entries, rails, told_of_mtu, done_at_timer, .. } = state;
            let (socket_of, spare_flows) = (|id| socket_of(entries, id), self.process.spare_flows());
            endpoint
                .handle_timeout(&Machine { socket_of, routes: &self.routes, cpu_bound, spare_flows }, now);
            let has_advanced = std::mem::replace(done_at_timer, endpoint.done()) != endpoint.done();
            match endpoint.symptom() {
                Some(Symptom::Unreachable(_)) => take_path_errors(entries, rails),
                None if has_advanced => rails.iter_mut().for_each(Candidates::forget_errors),
                _ => {}
            }
            self.diagnosis(endpoint, rails).warn(self.process.notices(), told_of_mtu, now);
        }
    }

    /// A flow that opens sets the timer, so this follows at once.
    fn note_opened_routes(&self, State { endpoint, entries, rails, .. }: &mut State, now: Time) {
        for entry in entries.iter_mut().flatten() {
            if let Some(route) = entry.attempt.take_if(|_| endpoint.flows().any(|flow| flow.id == entry.id))
                && rails[entry.rail].handle_opened(route)
            {
                self.diagnosis(endpoint, rails).report_detour(entry.rail, route, self.process.notices(), now);
            }
        }
    }

    /// A flow on a long path turns to BBR at its first loss. On shorter paths BBR overflows shared
    /// queues, and with no loss its pacing only delays a message.
    fn choose_congestion_control(&self, state: &mut State) {
        let undecided = state.entries.iter_mut().flatten().filter(|entry| !entry.has_congestion_control);
        for entry in undecided.filter(|_| self.role == Role::Sender) {
            entry.has_congestion_control = match entry.socket.min_round_trip() {
                Some(trip) if trip < LONG_PATH => true,
                Some(_) if entry.socket.has_retransmitted() => {
                    entry.socket.prefer_bbr();
                    true
                }
                _ => false,
            };
        }
    }

    /// Moves the flows to the workers when NCCL's thread cannot keep up, and back for small messages.
    fn weigh_workers(&self, state: &mut State, buffer: Buffer) {
        // A receive's size says little, since NCCL offers its whole slot; the last message does.
        let last =
            state.endpoint.done().checked_sub(1).and_then(|number| state.endpoint.received_size(number));
        let large = last.unwrap_or(buffer.size()) > EAGER_MAX;
        state.small_streak = if large { 0 } else { state.small_streak.saturating_add(1) };
        let is_saturated = state.home.as_ref().is_some_and(|home| home.saturated.load(Relaxed));
        let on_workers = match state.on_workers {
            true => state.small_streak < SMALL_STREAK,
            false => large && (self.process.settings().workers.is_some() || is_saturated),
        };
        if on_workers != std::mem::replace(&mut state.on_workers, on_workers) {
            self.place_flows(state);
        }
    }

    fn place_flows(&self, state: &mut State) {
        for entry in state.entries.iter_mut().flatten() {
            if let Some(owner) = self.assign(state.on_workers, &state.home, entry.rail, &entry.socket) {
                std::mem::replace(&mut entry.owner, owner).load.fetch_sub(1, Relaxed);
                entry.notify(&mut None, |_, _| ());
            }
        }
    }

    fn assign(
        &self,
        on_workers: bool,
        home: &Option<Arc<LoopAddress>>,
        rail: usize,
        socket: &Socket,
    ) -> Option<Arc<LoopAddress>> {
        let worker = on_workers.then(|| self.process.worker_for(&self.routes[rail], socket)).flatten();
        worker.or_else(|| home.clone()).inspect(|owner| _ = owner.load.fetch_add(1, Relaxed))
    }

    fn dial(&self, state: &mut State, id: FlowId, rail: usize) {
        // A peer that is only stopped must not be sought on another network.
        let route = match state.endpoint.is_ping(id) {
            true => state.rails[rail].best,
            false => state.rails[rail].choose(state.endpoint.is_stranded(), clock::now()),
        };
        let (candidate, limit) = (&mut state.rails[rail].list[route], state.endpoint.packet_limit());
        match Socket::dial(&candidate.route, self.options, limit.map(|(bytes, _)| bytes)) {
            Ok(socket) => self.attach(state, id, rail, Some(route), socket),
            Err(error) => {
                let loss = socket::loss(&error);
                candidate.errno = error.raw_os_error().filter(|_| !matches!(loss, Loss::Exhausted(_)));
                self.handle_loss(state, id, loss);
            }
        }
    }

    fn attach(&self, state: &mut State, id: FlowId, rail: usize, attempt: Option<usize>, socket: Socket) {
        let socket = Arc::new(socket);
        let owner = self.assign(state.on_workers, &state.home, rail, &socket);
        let Some((owner, connection)) = owner.zip(self.this.upgrade()) else { return };
        let (interest, zero_copy) = Default::default();
        let flow = Flow {
            connection,
            id,
            socket: socket.clone(),
            interest,
            zero_copy,
            parked_at: None,
            lends: false,
        };
        owner.send(Message::Adopt(Box::new(flow)));
        state.entries.resize_with(state.entries.len().max(id.slot() + 1), || None);
        state.entries[id.slot()] = Some(Entry {
            id,
            rail,
            attempt,
            socket,
            owner,
            holder: None,
            lends: false,
            has_congestion_control: false,
        });
        self.recount(state);
    }

    fn detach(&self, state: &mut State, slot: usize, flush: bool, local: &mut Option<Local>) {
        let Some(entry) = state.entries[slot].take() else { return };
        if !flush {
            entry.socket.discard_on_close();
        }
        self.draining.fetch_add(entry.lends.into(), Relaxed);
        entry.owner.load.fetch_sub(1, Relaxed);
        entry.notify(local, |agenda, key| agenda.changed.push(key));
        self.recount(state);
    }

    /// Only flows that carry this process's sends count against what it may dial.
    fn recount(&self, state: &mut State) {
        if self.role == Role::Sender {
            let spare = state.entries.iter().flatten().count().saturating_sub(1);
            self.process.count_spare_flows(
                spare as isize - std::mem::replace(&mut state.spare_flows, spare) as isize,
            );
        }
    }

    pub(super) fn handle_loss(&self, state: &mut State, id: FlowId, loss: Loss) {
        if matches!(loss, Loss::Exhausted(_)) {
            self.process.handle_shortage();
        }
        // Another network's firewall says nothing of a peer that was reached on this one.
        let route = state.entry(id).and_then(|entry| Some((entry.rail, entry.attempt?)));
        let is_elsewhere = route.is_some_and(|(rail, index)| state.rails[rail].is_elsewhere(index));
        let is_stray = loss == Loss::Refused && is_elsewhere && state.endpoint.has_connected();
        let was_reachable = state.endpoint.is_connected() && !state.endpoint.is_stranded();
        state.endpoint.handle_loss(id, if is_stray { Loss::Broken } else { loss }, clock::now());
        if was_reachable && state.endpoint.is_stranded() {
            crate::telemetry::log::lost(&self.label);
        }
    }

    fn apply_actions(&self, state: &mut State, local: &mut Option<Local>) {
        while let Some(action) = state.endpoint.poll_action() {
            match action {
                Action::Dial { flow, rail } => self.dial(state, flow, rail),
                Action::Close { flow, flush } if state.entry(flow).is_some() => {
                    self.detach(state, flow.slot(), flush, local)
                }
                Action::Close { .. } => {}
            }
        }
    }

    /// Passes all that the endpoint asks for to the loops that own its flows and timers.
    pub(super) fn dispatch(&self, state: &mut State, mut local: Option<Local>, now: Time) {
        self.apply_actions(state, &mut local);
        while let Some(id) = state.endpoint.poll_resumed() {
            state.entry(id).inspect(|entry| entry.notify(&mut local, |agenda, key| agenda.changed.push(key)));
        }
        while let Some(id) = state.endpoint.poll_writable() {
            let can_wait = state.endpoint.can_wait(id);
            let Some(entry) = state.entry(id) else { continue };
            entry.notify(&mut local, |agenda, key| match can_wait {
                true if agenda.deferred.last() == Some(&key) => {}
                true => agenda.deferred.push(key),
                false => agenda.jobs.push_front((key, Job::Write)),
            });
        }
        if let Some(at) =
            state.endpoint.poll_timeout().filter(|&at| state.armed.is_none_or(|armed| at < armed))
            && let Some(home) = &state.home
        {
            state.armed = Some(at);
            match local.filter(|local| Arc::ptr_eq(local.address, home)) {
                Some(local) => local.agenda.set_timer(at, self.this.clone(), now),
                None => home.send(Message::Timer(at, self.this.clone())),
            }
        }
        self.done.store(state.endpoint.done(), Release);
        if state.endpoint.is_over() {
            state.home = None;
        }
        if state.endpoint.failure().is_some() {
            self.failed.store(true, Release);
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        self.locked(|state| {
            change(state);
            self.dispatch(state, None, Time::ZERO);
        });
    }

    /// After a panic the endpoint may be half-changed. It is never used again, and its flows are
    /// reset, so that both ends get an error rather than a wrong byte. The panic stops here, since
    /// the thread may be holding the plans of other comms.
    pub(super) fn locked<T>(&self, run: impl FnOnce(&mut State) -> T) -> Option<T> {
        let result =
            catch_unwind(AssertUnwindSafe(|| self.state.lock().ok().map(|mut state| run(&mut state))));
        result.ok().flatten().or_else(|| {
            let state = &mut *lock(&self.state);
            (0..state.entries.len()).for_each(|slot| self.detach(state, slot, false, &mut None));
            state.home = None;
            self.failed.store(true, Release);
            None
        })
    }

    /// The size of a request that is done, as the receiver saw it; or why it is not done yet.
    pub fn outcome(&self, number: u64) -> Option<Result<Option<usize>, Option<Failure>>> {
        if self.role == Role::Sender && number < self.done() {
            return Some(Ok(None));
        }
        self.inspect(|it| if number < it.done() { Ok(it.received_size(number)) } else { Err(it.failure()) })
    }
}

fn socket_of(entries: &[Option<Entry>], id: FlowId) -> Option<&Arc<Socket>> {
    entries.get(id.slot())?.as_ref().filter(|entry| entry.id == id).map(|entry| &entry.socket)
}

/// An ICMP message does not end an open flow, nor a dial if it arrives during a system call. Hosts send
/// few, so every socket is asked.
fn take_path_errors(entries: &[Option<Entry>], rails: &mut [Candidates]) {
    for entry in entries.iter().flatten() {
        if let Some(errno) = entry.socket.take_path_error() {
            rails[entry.rail].handle_error(entry.attempt, errno);
        }
    }
}
