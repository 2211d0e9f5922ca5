//! What all of a process's links share: lanes, workers and the budget of flows.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::clock::{self, SharedTime};
use super::driver::Kind;
use super::engine::Engine;
use super::lane::Lane;
use super::meter::{LONGEST_POLL_GAP, LONGEST_WORKER_SLEEP};
use super::poller::Waker;
use super::route::Route;
use super::socket::{Options, Socket};
use super::workers::Pool;
use super::zerocopy::Policy;
use crate::config::Settings;
use crate::host::{self, cpus::Seat};
use crate::sync::{lock, try_lock};

/// Spare flows may take this share of the descriptor limit. Peers take as many again for the
/// flows that they send on, and the rest is the application's.
const DESCRIPTOR_SHARE: u64 = 4;
/// Far more than any link needs: 400 Gbit/s in flows of 400 Mbit/s.
const MOST_SPARE_FLOWS: u64 = 1024;
/// Among hundreds of comms on a saturated core each looks capped, though more flows help none.
const FLOWS_OF_A_BUSY_CORE: usize = 256;
/// After descriptors or ports ran out, comms shed flows for this long.
const SHORTAGE_LASTS: Duration = Duration::from_secs(5);

pub(crate) struct Reactor {
    pub settings: Settings,
    pub driver: Kind,
    /// Wakes the housekeeper.
    pub(super) waker: Arc<Waker>,
    /// Holds the links that NCCL has not yet posted to.
    pub(super) common: Arc<Lane>,
    /// The lanes of NCCL's threads.
    lanes: Mutex<Vec<(libc::pthread_t, Weak<Lane>)>>,
    pub(super) pool: Pool,
    pub(super) zero_copy: Arc<Policy>,
    pub(super) links: AtomicUsize,
    /// Flows beyond the first of each link.
    pub(super) spare_in_use: AtomicUsize,
    spare_budget: usize,
    shortage_until: SharedTime,
}

impl Reactor {
    pub fn new(settings: Settings, driver: Kind, seats: Vec<Seat>) -> io::Result<Arc<Self>> {
        let waker = Arc::new(Waker::new()?);
        let zero_copy = Arc::new(Policy::new(&settings));
        // It carries only handshakes, which are not worth a ring.
        let common = Lane::new(Engine::new(Kind::Epoll, zero_copy.clone(), LONGEST_POLL_GAP), waker.clone())?;
        Ok(Arc::new(Self {
            settings,
            driver,
            waker,
            common,
            lanes: Mutex::default(),
            pool: Pool::new(seats),
            zero_copy,
            links: AtomicUsize::new(0),
            spare_in_use: AtomicUsize::new(0),

            spare_budget: (host::descriptor_limit() / DESCRIPTOR_SHARE).min(MOST_SPARE_FLOWS) as usize,
            shortage_until: SharedTime::default(),
        }))
    }

    pub fn socket_options(&self, traffic_class: Option<u8>) -> Options {
        Options { timeout: self.settings.timeout, traffic_class, zero_copy: self.zero_copy.is_enabled() }
    }

    pub fn workers_started(&self) -> usize {
        self.pool.started()
    }

    pub fn workers_allowed(&self) -> usize {
        self.pool.size()
    }

    /// Moves handshakes on, sparing a caller that waits for one the housekeeper's wake-up.
    pub fn turn_common_lane(&self) {
        if let Some(mut engine) = try_lock(&self.common.engine) {
            engine.turn(&self.common, false);
        }
    }

    /// The calling thread's lane, or for want of descriptors the common one.
    pub(super) fn own_lane(&self) -> Arc<Lane> {
        let thread = nix::sys::pthread::pthread_self();
        let mut lanes = lock(&self.lanes);
        if let Some(lane) =
            lanes.iter().filter(|(owner, _)| *owner == thread).find_map(|(_, lane)| lane.upgrade())
        {
            return lane;
        }
        let engine = Engine::new(self.driver, self.zero_copy.clone(), LONGEST_POLL_GAP);
        let Ok(lane) = Lane::new(engine, self.waker.clone()) else { return self.common.clone() };
        lanes.push((thread, Arc::downgrade(&lane)));
        self.waker.wake();
        lane
    }

    /// Every lane that the housekeeper minds.
    pub(super) fn minded_lanes(&self, into: &mut Vec<Arc<Lane>>) {
        into.clear();
        into.push(self.common.clone());
        lock(&self.lanes).retain(|(_, lane)| lane.upgrade().map(|lane| into.push(lane)).is_some());
    }

    pub(super) fn worker_for(&self, route: &Route, socket: &Socket) -> Option<Arc<Lane>> {
        let cpu = socket.incoming_cpu().filter(|_| self.settings.placement);
        let engine = || Engine::new(self.driver, self.zero_copy.clone(), LONGEST_WORKER_SLEEP);
        self.pool.place(route.port.numa_node, cpu, engine)
    }

    pub(super) fn spare_flows(&self, cpu_bound: bool) -> isize {
        let budget = if cpu_bound {
            self.spare_budget.min(FLOWS_OF_A_BUSY_CORE.saturating_sub(self.links.load(Relaxed)))
        } else {
            self.spare_budget
        };
        let in_use = self.spare_in_use.load(Relaxed) as isize;
        // Comms that grow at the same moment may overshoot a little, which is no reason to shed.
        if self.is_short() { -1 } else { (budget as isize - in_use).max(0) }
    }

    pub(super) fn is_short(&self) -> bool {
        clock::now() < self.shortage_until.get()
    }

    pub(super) fn handle_shortage(&self) {
        self.shortage_until.set(clock::now() + SHORTAGE_LASTS);
    }
}
