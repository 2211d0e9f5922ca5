//! The one thread that every process has. It owns the slow path of every comm, serves the listeners, and
//! runs the flows that NCCL's threads have stopped polling.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use super::Engine;
use crate::connect::acceptor::{Acceptor, Admit};
use crate::protocol::Time;
use crate::sys::{clock, poller, thread};

/// It takes over when NCCL has left the flows for this long. Checking more often would cost the busy
/// cores more than it gains, since nothing that NCCL waits for depends on it.
const TAKE_OVER_AFTER: Duration = Duration::from_millis(5);
/// A thread of NCCL's that has requests pending calls again within this time.
const BETWEEN_CALLS: Duration = Duration::from_micros(100);
/// How often it asks whether the kernel has let go of a closed flow's pages.
pub(crate) const DRAIN_POLL: Duration = Duration::from_millis(1);

/// The thread's other duties.
pub(crate) trait Service: Admit + Send + Sync + 'static {
    fn acceptor(&self) -> &Acceptor;
    /// Does what is due, and returns when to be called again.
    fn tick(&self, now: Time) -> Time;
}

pub(crate) struct Supervisor {
    engine: Arc<Engine>,
    stopping: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Supervisor {
    pub fn start(engine: &Arc<Engine>, service: Arc<impl Service>) -> io::Result<Self> {
        let stopping = Arc::new(AtomicBool::new(false));
        let (own_engine, own_stopping) = (engine.clone(), stopping.clone());
        let thread = thread::spawn("braid".into(), move || {
            let is_running = !own_stopping.load(SeqCst);
            if is_running {
                round(&own_engine, &*service);
            }
            is_running
        })?;
        Ok(Self { engine: engine.clone(), stopping, thread })
    }

    /// Ends this thread and the workers, and closes every flow.
    pub fn stop(self) {
        self.stopping.store(true, SeqCst);
        self.engine.timers.wake();
        // Its loop catches every panic.
        let _ = self.thread.join();
        self.engine.stop();
    }
}

fn round(engine: &Engine, service: &impl Service) {
    let next_tick = service.tick(clock::now());
    let (acceptor, acceptor_deadline) = service.acceptor().turn(service);
    let mut wake_at = acceptor_deadline.map_or(next_tick, |deadline| deadline.min(next_tick));
    let now = clock::now();
    let called_at = if engine.calls.load(Relaxed) > 0 { now } else { engine.called_at.get() };
    let takes_over = called_at.is_zero() || now >= called_at + TAKE_OVER_AFTER;
    // Before the timers, which must not take an answer that is waiting for one that is late.
    if takes_over {
        engine.run_callers_flows(true);
    }
    engine.timers.fire(now);
    let draining = engine.draining.len();
    std::iter::from_fn(|| engine.draining.pop()).take(draining).for_each(|flow| flow.schedule());
    // NCCL may have left for good, and a welcome or a probe should not wait for that to show.
    let is_attended = now < called_at + BETWEEN_CALLS;
    let has_more = !is_attended && engine.run_callers_flows(false);
    if is_attended && !engine.callers.queue.is_empty() {
        wake_at = wake_at.min(now + DRAIN_POLL);
    }
    engine.pools.iter().filter_map(|pool| pool.executor()).for_each(|executor| executor.wake());
    if draining + engine.draining.len() > 0 {
        wake_at = wake_at.min(now + DRAIN_POLL);
    }
    if !takes_over {
        wake_at = wake_at.min(called_at + TAKE_OVER_AFTER);
    }
    let may_sleep = if takes_over { engine.callers.queue.begin_sleep() } else { !has_more };
    let limit = if may_sleep {
        engine.timers.begin_sleep(wake_at).saturating_sub(clock::now())
    } else {
        Duration::ZERO
    };
    let flows = takes_over.then(|| engine.callers.as_fd());
    poller::sleep([engine.timers.as_fd()].into_iter().chain(acceptor).chain(flows), limit);
    if takes_over {
        engine.callers.queue.end_sleep();
    }
    engine.timers.end_sleep();
}
