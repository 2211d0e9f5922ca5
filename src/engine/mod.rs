//! Drives the protocol core over real sockets. `docs/architecture.md` says which thread may touch what.
//!
//! Flows are for paths and threads are for bytes, so any thread may run any flow. A comm with small messages
//! is run by NCCL's own threads, the *callers*, and one with large messages by the *workers*.

pub mod driver;

pub(crate) mod buffer;
pub(crate) mod connection;
pub(crate) mod link;
pub(crate) mod supervisor;

mod calls;
mod completions;
mod descriptors;
mod executor;
mod flow;
mod run_queue;
mod scratch;
mod slab;
mod task;
mod timers;
mod workers;

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use self::connection::Connection;
use self::descriptors::Descriptors;
use self::driver::Kind;
use self::executor::Executor;
use self::flow::Flow;
use self::link::{Ends, Link};
use self::run_queue::RunQueue;
use self::scratch::Scratch;
use self::timers::Timers;
use self::workers::Workers;
use crate::config::Settings;
use crate::connect::diagnosis::Notices;
use crate::host::cpus::{self, CpuShare, Placement};
use crate::host::route::{Reach, Route};
use crate::protocol::wire::record::Protection;
use crate::protocol::{Compression, Endpoint, FlowBudget, PeerHost, Pool, Setup, Time};
use crate::sync::lock;
use crate::sys::clock::{self, SharedTime};

/// What all of a process's comms share.
pub(crate) struct Engine {
    pub settings: Settings,
    pub driver: Kind,
    pub pool: Arc<Pool>,
    pub descriptors: Descriptors,
    cpu_share: CpuShare,
    callers: Arc<Executor>,
    /// NCCL's threads that are in a call.
    calls: AtomicUsize,
    /// When one of them last attended to the callers' flows, and last asked epoll about them.
    called_at: SharedTime,
    polled_at: SharedTime,
    /// One for each NUMA node with a NIC.
    pools: Vec<Workers>,
    timers: Timers,
    /// Closed flows whose zero-copy sends the kernel still holds.
    draining: RunQueue<Arc<Flow>>,
    #[expect(clippy::vec_box, reason = "each is taken out and put back in every call")]
    scratches: Mutex<Vec<Box<Scratch>>>,
    /// By the indices of the interfaces that a comm's flows leave by, and by the peer's address.
    budgets: Mutex<HashMap<Vec<u32>, Arc<FlowBudget>>>,
    peer_hosts: Mutex<HashMap<IpAddr, Weak<PeerHost>>>,
    notices: Notices,
    is_exiting: AtomicBool,
}

impl Engine {
    /// `placements` must not be empty.
    pub fn new(settings: Settings, driver: Kind, placements: Vec<Placement>) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            settings,
            driver,
            pool: Arc::default(),
            descriptors: Descriptors::new(),
            cpu_share: CpuShare::announce(),
            callers: Arc::new(Executor::new(false)?),
            calls: AtomicUsize::new(0),
            called_at: SharedTime::default(),
            polled_at: SharedTime::default(),
            pools: placements.into_iter().map(Workers::new).collect::<io::Result<_>>()?,
            timers: Timers::new()?,
            draining: RunQueue::default(),
            scratches: Mutex::default(),
            budgets: Mutex::default(),
            peer_hosts: Mutex::default(),
            notices: Notices::default(),
            is_exiting: AtomicBool::new(false),
        }))
    }

    pub fn connection(self: &Arc<Self>, ends: Ends) -> Arc<Connection> {
        let seed = ends.comm;
        let link = Link::new(ends, self.settings.timeout);
        let interfaces = link.routes.iter().map(|route| route.local.interface.index).collect();
        let compression = match (self.settings.compression, link.handle.protection) {
            // Lengths would tell an eavesdropper how well the data compresses.
            (Compression::Auto, Protection::Encryption) => Compression::Off,
            (compression, _) => compression,
        };
        let setup = Setup {
            role: link.role,
            rails: link.routes.len(),
            max_flows: self.settings.max_flows,
            timeout: self.settings.timeout,
            compression,
            is_on_this_host: link.routes[0].reach == Reach::ThisHost,
            seed,
            budget: lock(&self.budgets).entry(interfaces).or_default().clone(),
            peer_host: self.peer_host(link.routes[0].remote.ip()),
        };
        Connection::new(self.clone(), link, Endpoint::new(setup, clock::now()))
    }

    fn peer_host(&self, address: IpAddr) -> Arc<PeerHost> {
        let mut hosts = lock(&self.peer_hosts);
        hosts.get(&address).and_then(Weak::upgrade).unwrap_or_else(|| {
            let host = Arc::default();
            hosts.retain(|_, host| host.strong_count() > 0);
            hosts.insert(address, Arc::downgrade(&host));
            host
        })
    }

    /// The pool on the NUMA node of a route's NIC.
    fn workers(&self, route: &Route) -> &Workers {
        let node = route.local.numa_node;
        self.pools.iter().find(|pool| pool.placement.node == node).unwrap_or(&self.pools[0])
    }

    fn start_workers(&self, route: &Route) {
        self.workers(route).start(|| self.pool_size(), self.driver);
    }

    /// How many workers a pool would have if it started now.
    pub fn pool_size(&self) -> usize {
        cpus::pool_size(&self.settings, self.cpu_share.cpus())
    }

    pub fn running_workers(&self) -> usize {
        self.pools.iter().map(Workers::size).sum()
    }

    fn with_scratch<T>(&self, run: impl FnOnce(&mut Scratch) -> T) -> T {
        let reused = lock(&self.scratches).pop();
        let mut scratch = reused.unwrap_or_else(|| Box::new(Scratch::new(self.driver, true)));
        scratch.called_on = 0;
        let result = run(&mut scratch);
        lock(&self.scratches).push(scratch);
        result
    }

    /// Runs the callers' flows on one of NCCL's threads.
    fn serve_callers(&self, scratch: &mut Scratch, polls: bool, now: Time) {
        let mut has_run = self.callers.run_queued(scratch);
        if polls {
            self.polled_at.set(now);
            self.callers.poll();
            has_run |= self.callers.run_queued(scratch);
        }
        self.handle_called(if has_run { clock::now() } else { now });
    }

    /// The supervisor then leaves the callers' flows alone for a while, and looks again.
    fn handle_called(&self, now: Time) {
        self.called_at.set(now);
        self.callers.wake();
    }

    /// Runs the callers' flows on another thread. Returns whether some are still waiting.
    pub fn run_callers_flows(&self, polls: bool) -> bool {
        if polls {
            self.callers.poll();
        }
        if !self.callers.queue.is_empty() {
            self.with_scratch(|scratch| self.callers.run_queued(scratch));
        }
        self.callers.wake();
        !self.callers.queue.is_empty()
    }

    /// From now on Braid's own threads leave NCCL's buffers alone.
    pub fn handle_exit(&self) {
        self.is_exiting.store(true, SeqCst);
    }

    pub fn wake_supervisor(&self) {
        self.timers.wake();
    }

    /// Ends the workers, writes what is owed, and closes every flow.
    fn stop(&self) {
        self.pools.iter().for_each(Workers::stop);
        let executors = || self.pools.iter().filter_map(Workers::executor).chain([&self.callers]);
        self.with_scratch(|scratch| executors().for_each(|executor| _ = executor.run_queued(scratch)));
        executors().for_each(|executor| executor.clear());
        while self.draining.pop().is_some() {}
    }
}
