//! The one thread that every process has: it serves the listeners, and turns the event loops that
//! NCCL has stopped polling.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use super::acceptor::{Acceptor, Admit};
use super::event_loop::EventLoop;
use super::reactor::Reactor;
use crate::protocol::Time;
use crate::sys::{clock, poller, thread};

/// A loop that NCCL has left for this long is taken over. Checking more often would cost the busy
/// cores more than it gains, since nothing that NCCL waits for depends on it.
const UNATTENDED_AFTER: Duration = Duration::from_millis(5);

/// The thread's other duties.
pub(crate) trait Service: Admit + Send + Sync + 'static {
    fn acceptor(&self) -> &Acceptor;
    /// Does what is due, and returns when to be called again.
    fn tick(&self, now: Time) -> Time;
}

pub(crate) struct Background {
    reactor: Arc<Reactor>,
    stopping: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Background {
    pub fn start(reactor: &Arc<Reactor>, service: Arc<impl Service>) -> io::Result<Self> {
        let stopping = Arc::new(AtomicBool::new(false));
        let (own_reactor, own_stopping, mut loops) = (reactor.clone(), stopping.clone(), Vec::new());
        let thread = thread::spawn("braid".into(), move || {
            own_reactor.waker.reset();
            !own_stopping.load(SeqCst) && {
                round(&own_reactor, &*service, &mut loops);
                true
            }
        })?;
        Ok(Self { reactor: reactor.clone(), stopping, thread })
    }

    /// Ends this thread and the workers, and closes every flow.
    pub fn stop(self) {
        self.stopping.store(true, SeqCst);
        self.reactor.waker.wake();
        // Its loop catches every panic.
        let _ = self.thread.join();
        self.reactor.workers.stop();
        let mut loops = Vec::new();
        self.reactor.minded_loops(&mut loops);
        loops.extend(self.reactor.workers.loops().cloned());
        // A last turn may hand a flow to another loop, so all take theirs before any is cleared.
        loops.iter().for_each(|event_loop| event_loop.flush());
        loops.iter().for_each(|event_loop| event_loop.clear());
    }
}

fn round(reactor: &Reactor, service: &impl Service, loops: &mut Vec<Arc<EventLoop>>) {
    let next_tick = service.tick(clock::now());
    let (acceptor, acceptor_deadline) = service.acceptor().turn(service);
    let mut wake_at = acceptor_deadline.map_or(next_tick, |deadline| deadline.min(next_tick));
    reactor.minded_loops(loops);
    loops.retain(|event_loop| {
        let (now, attended_at) = (clock::now(), event_loop.attended_at());
        let abandoned_at = if attended_at.is_zero() { now } else { attended_at + UNATTENDED_AFTER };
        let turned = (now >= abandoned_at).then(|| event_loop.try_turn()).flatten();
        wake_at = wake_at.min(match turned {
            // It may have closed its last flow.
            Some(true) => now,
            Some(false) => event_loop.park(),
            None if now < abandoned_at => abandoned_at,
            None => now + UNATTENDED_AFTER,
        });
        turned.is_some()
    });
    let watched =
        loops.iter().map(|event_loop| event_loop.as_fd()).chain(acceptor).chain([reactor.waker.as_fd()]);
    poller::sleep(watched, wake_at.saturating_sub(clock::now()));
    loops.drain(..).for_each(|event_loop| _ = event_loop.address.mailbox.unpark());
}
