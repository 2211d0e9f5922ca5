//! What Braid does when the process exits with comms open.
//!
//! `exit` may be called from a signal handler, on a thread that holds any lock, the allocator's too. So that
//! thread only asks and waits, for a bounded time, and the supervisor does the work.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use super::directory::Directory;
use super::runtime::SETTLE_POLL;
use crate::engine::Engine;
use crate::protocol::Time;
use crate::sys::clock::{self, SharedTime};

/// The last chance for messages: enough to replace a flow several times over.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(5);
/// A step with nothing to wait for takes a time slice or two.
const STEP_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
enum Step {
    /// Delivers the sends that are under way, done or not.
    Deliver = 1,
    /// Waits for the threads that are still at a buffer.
    Quiesce,
    /// Delivers what the kernel or a copy holds, and reads no buffer.
    Flush,
}

#[derive(Default)]
pub(super) struct Exit {
    /// The last step that was asked for, begun and finished, or 0.
    asked: AtomicU8,
    begun: AtomicU8,
    finished: AtomicU8,
    deadline: SharedTime,
}

impl Exit {
    /// Afterwards, none of Braid's threads touches a buffer of NCCL's.
    pub fn release_buffers(&self, engine: &Engine) {
        if self.asked.load(SeqCst) == 0 {
            self.deadline.set(clock::now() + DELIVERY_PATIENCE);
            self.ask(Step::Deliver, engine, self.deadline.get());
            engine.handle_exit();
            self.ask(Step::Quiesce, engine, clock::now() + STEP_PATIENCE);
        }
    }

    /// The application's own exit handlers may have sent more since.
    pub fn flush(&self, engine: &Engine) {
        self.release_buffers(engine);
        self.ask(Step::Flush, engine, self.deadline.get().max(clock::now() + STEP_PATIENCE));
    }

    fn ask(&self, step: Step, engine: &Engine, deadline: Time) {
        self.asked.store(step as u8, SeqCst);
        engine.wake_supervisor();
        while self.finished.load(SeqCst) < step as u8 && clock::now() < deadline {
            std::thread::sleep(SETTLE_POLL);
        }
    }

    /// The supervisor's part. Returns whether a step is unfinished.
    pub fn serve(&self, directory: &Directory) -> bool {
        let step = self.asked.load(SeqCst);
        if step == self.finished.load(SeqCst) {
            return false;
        }
        let is_new = self.begun.swap(step, SeqCst) != step;
        let pairings = directory.pairings();
        let mut connections = pairings.iter().map(|pairing| &pairing.connection);
        if is_new && step == Step::Deliver as u8 {
            connections.clone().for_each(|connection| connection.promise_delivery());
        } else if is_new && step == Step::Flush as u8 {
            let senders = connections.clone().filter(|it| it.sends());
            senders
                .filter(|it| it.inspect(|it| it.done() < it.posted()) == Some(true))
                .for_each(|it| _ = it.close());
        }
        let is_busy =
            connections.any(|it| if step == Step::Quiesce as u8 { it.is_active() } else { it.owes_peer() });
        if !is_busy {
            self.finished.store(step, SeqCst);
        }
        is_busy
    }
}
