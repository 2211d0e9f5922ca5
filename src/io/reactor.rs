//! What all of a process's connections share: event loops, workers, and budgets of flows and memory.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::connection::{Connection, Ends, LoopAddress, Process};
use super::diagnosis::Notices;
use super::driver::Kind;
use super::event_loop::EventLoop;
use super::meter::{LONGEST_POLL_GAP, Meter};
use super::workers::Workers;
use crate::config::Settings;
use crate::host::route::Route;
use crate::host::{self, cpus::Seat};
use crate::protocol::{Features, FlowBudget, Options, Pool};
use crate::sync::lock;
use crate::sys::clock::{self, SharedTime};
use crate::sys::poller::Waker;
use crate::sys::socket::Socket;

/// Spare flows may take this share of the descriptor limit. Peers take as many again for the
/// flows that they send on, and the rest is the application's.
const DESCRIPTOR_SHARE: u64 = 4;
/// Far more than any link needs: 400 Gbit/s in flows of 400 Mbit/s.
const MOST_SPARE_FLOWS: u64 = 1024;
/// After descriptors or ports ran out, comms shed flows for this long.
const SHORTAGE_LASTS: Duration = Duration::from_secs(5);

pub(crate) struct Reactor {
    pub settings: Settings,
    pub driver: Kind,
    /// Wakes the background thread.
    pub(super) waker: Arc<Waker>,
    /// Holds the connections that NCCL has not yet posted to.
    pub common: Arc<EventLoop>,
    /// The loops of NCCL's threads.
    loops: Mutex<Vec<(libc::pthread_t, Arc<EventLoop>)>>,
    pub workers: Workers,
    /// By the indices of the interfaces that a comm's flows leave by.
    budgets: Mutex<HashMap<Vec<u32>, Arc<FlowBudget>>>,
    pub pool: Arc<Pool>,
    /// How many more flows senders may have, beyond the first of each.
    spare_flows: AtomicIsize,
    shortage_until: SharedTime,
    notices: Notices,
}

impl Reactor {
    pub fn new(settings: Settings, driver: Kind, seats: Vec<Seat>) -> io::Result<Arc<Self>> {
        let waker = Arc::new(Waker::new()?);
        Ok(Arc::new(Self {
            settings,
            driver,
            // It carries only handshakes, which are not worth an io_uring.
            common: EventLoop::new(Kind::Epoll, waker.clone(), Meter::new(Duration::MAX))?,
            waker,
            loops: Mutex::default(),
            workers: Workers::new(seats, driver),
            budgets: Mutex::default(),
            pool: Arc::default(),
            spare_flows: ((host::descriptor_limit() / DESCRIPTOR_SHARE).min(MOST_SPARE_FLOWS) as isize)
                .into(),
            shortage_until: SharedTime::default(),
            notices: Notices::default(),
        }))
    }

    pub fn connection(self: &Arc<Self>, ends: Ends) -> Arc<Connection> {
        let interfaces = ends.rails.iter().map(|rail| rail.routes[0].local.interface.index).collect();
        let budget = lock(&self.budgets).entry(interfaces).or_default().clone();
        let shared =
            Options { features: Features::ALL, budget, pool: self.pool.clone(), ..Options::default() };
        Connection::new(self.clone(), self.common.address.clone(), ends, shared)
    }

    /// Moves a connection to the calling thread's loop. For want of descriptors it stays in the common one.
    pub fn bring_home(&self, connection: &Connection) -> Arc<EventLoop> {
        let thread = nix::sys::pthread::pthread_self();
        let mut loops = lock(&self.loops);
        let known = loops.iter().find(|(owner, _)| *owner == thread).map(|(_, home)| home.clone());
        let home = known.or_else(|| {
            let home = EventLoop::new(self.driver, self.waker.clone(), Meter::new(LONGEST_POLL_GAP)).ok()?;
            loops.push((thread, home.clone()));
            self.waker.wake();
            Some(home)
        });
        let home = home.unwrap_or_else(|| self.common.clone());
        // While this is held, the loop does not count as finished.
        let address = home.address.clone();
        drop(loops);
        connection.move_home(&address);
        self.common.try_turn();
        home
    }

    /// Every loop that the background thread minds. Those that are finished give back their descriptors.
    pub(super) fn minded_loops(&self, into: &mut Vec<Arc<EventLoop>>) {
        let mut loops = lock(&self.loops);
        loops.retain(|(_, event_loop)| !event_loop.is_finished());
        into.clear();
        into.extend(loops.iter().map(|(_, event_loop)| event_loop).chain([&self.common]).cloned());
    }
}

impl Process for Reactor {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn has_workers(&self) -> bool {
        self.workers.size() > 0
    }

    fn worker_for(&self, route: &Route, socket: &Socket) -> Option<Arc<LoopAddress>> {
        self.workers.place(route.local.numa_node, socket.incoming_cpu().filter(|_| self.settings.placement))
    }

    fn workers_are_saturated(&self) -> bool {
        self.workers.are_saturated()
    }

    fn spare_flows(&self) -> isize {
        // Comms that grow at the same moment may overshoot a little, which is no reason to shed.
        if clock::now() < self.shortage_until.get() { -1 } else { self.spare_flows.load(Relaxed).max(0) }
    }

    fn count_spare_flows(&self, change: isize) {
        self.spare_flows.fetch_sub(change, Relaxed);
    }

    fn handle_shortage(&self) {
        self.shortage_until.set(clock::now() + SHORTAGE_LASTS);
    }

    fn notices(&self) -> &Notices {
        &self.notices
    }
}
