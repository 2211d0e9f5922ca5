//! The one thread that every process has: it serves the listeners, and turns the lanes that NCCL
//! has stopped polling.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use super::gate::{Doorkeeper, Gate};
use super::lane::Lane;
use super::reactor::Reactor;
use super::{clock, poller, thread};
use crate::protocol::Time;
use crate::sync::{lock, try_lock};

/// A lane that NCCL has left for this long is taken over. Checking more often would cost the busy
/// cores more than it gains, since nothing that NCCL waits for depends on it.
const UNATTENDED_AFTER: Duration = Duration::from_millis(5);

/// The housekeeper's employer.
pub(crate) trait Household: Doorkeeper + Send + Sync + 'static {
    fn gate(&self) -> &Gate;
    /// Does what is due, and returns when to be called again.
    fn chores(&self, now: Time) -> Option<Time>;
}

pub(crate) struct Housekeeper {
    reactor: Arc<Reactor>,
    stopping: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Housekeeper {
    pub fn start(reactor: &Arc<Reactor>, household: Arc<impl Household>) -> io::Result<Self> {
        let stopping = Arc::new(AtomicBool::new(false));
        let (own_reactor, own_stopping, mut lanes) = (reactor.clone(), stopping.clone(), Vec::new());
        let thread = thread::spawn("braid".into(), move || {
            own_reactor.waker.reset();
            !own_stopping.load(SeqCst) && {
                round(&own_reactor, &*household, &mut lanes);
                true
            }
        })?;
        Ok(Self { reactor: reactor.clone(), stopping, thread })
    }

    /// Ends this thread and the workers.
    pub fn stop(self) {
        self.stopping.store(true, SeqCst);
        self.reactor.waker.wake();
        // Its loop catches every panic.
        let _ = self.thread.join();
        self.reactor.pool.stop();
        // A deferred write holds its link, which holds the lane.
        let mut lanes = Vec::new();
        self.reactor.minded_lanes(&mut lanes);
        lanes.iter().for_each(|lane| lock(&lane.engine).finish(lane));
    }
}

fn round(reactor: &Reactor, household: &impl Household, lanes: &mut Vec<Arc<Lane>>) {
    let chores = household.chores(clock::now());
    let (gate, gate_deadline) = household.gate().turn(household);
    let mut wake_at = chores.into_iter().chain(gate_deadline).min().unwrap_or(Time::MAX);
    reactor.minded_lanes(lanes);
    lanes.retain(|lane| {
        let now = clock::now();
        let abandoned_at = lane.attended_at() + UNATTENDED_AFTER;
        let engine =
            (lane.attended_at().is_zero() || now >= abandoned_at).then(|| try_lock(&lane.engine)).flatten();
        let Some(mut engine) = engine else {
            wake_at = wake_at.min(if now < abandoned_at { abandoned_at } else { now + UNATTENDED_AFTER });
            return false;
        };
        engine.turn(lane, false);
        engine.finish(lane);
        wake_at = wake_at.min(lane.park());
        true
    });
    let watched = lanes.iter().map(|lane| lane.poller.as_fd()).chain(gate).chain([reactor.waker.as_fd()]);
    poller::sleep(watched, (wake_at != Time::MAX).then(|| wake_at.saturating_sub(clock::now())));
    lanes.drain(..).for_each(|lane| lane.resume());
}
