//! A pool of workers, as leaders and followers on one epoll set. They start at the first large message.
//!
//! epoll wakes the thread that slept last, so a link that needs three workers keeps the same three busy
//! and leaves the other cores alone.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::driver::Kind;
use super::executor::Executor;
use super::scratch::Scratch;
use crate::host::cpus::Placement;
use crate::sync::lock;
use crate::sys::thread;
use crate::telemetry::log;

/// While every worker is busy, each asks epoll after this many turns, so that queued flows starve no others.
const TURNS_PER_POLL: u32 = 2;

pub(super) struct Workers {
    pub placement: Placement,
    /// Made at once, since flows may have taken the last descriptor by the first large message.
    executor: Arc<Executor>,
    is_starting: AtomicBool,
    size: AtomicUsize,
    threads: Mutex<Vec<JoinHandle<()>>>,
    stopping: Arc<AtomicBool>,
}

impl Workers {
    pub fn new(placement: Placement) -> io::Result<Self> {
        let (is_starting, size, threads, stopping) = Default::default();
        Ok(Self { placement, executor: Arc::new(Executor::new(true)?), is_starting, size, threads, stopping })
    }

    pub fn has_started(&self) -> bool {
        self.is_starting.load(Relaxed)
    }

    /// `None` while no worker runs.
    pub fn executor(&self) -> Option<&Arc<Executor>> {
        (self.size() > 0).then_some(&self.executor)
    }

    /// The workers that are running.
    pub fn size(&self) -> usize {
        self.size.load(SeqCst)
    }

    /// Only the first call does anything, and no other waits for it.
    pub fn start(&self, count: impl FnOnce() -> usize, driver: Kind) {
        if self.is_starting.swap(true, Relaxed) {
            return;
        }
        let count = count();
        if let Err(error) = (0..count).try_for_each(|index| self.spawn(index, driver)) {
            let running = self.size();
            let remedy = thread::remedy(&error);
            log::warn(&format!("only {running} of {count} workers could start: {error}{remedy}"));
        }
    }

    fn spawn(&self, index: usize, driver: Kind) -> io::Result<()> {
        let (executor, stopping) = (self.executor.clone(), self.stopping.clone());
        let cpus = self.placement.cpus.clone();
        let (mut scratch, mut turns) = (None, 0u32);
        let thread = thread::spawn(format!("braid-worker-{index}"), move || {
            let scratch = scratch.get_or_insert_with(|| {
                pin(&cpus);
                Scratch::new(driver, false)
            });
            if stopping.load(SeqCst) {
                executor.interrupt();
                return false;
            }
            turns = turns.wrapping_add(1);
            if executor.queue.is_empty() {
                executor.sleep();
            } else if turns.is_multiple_of(TURNS_PER_POLL) && !executor.queue.has_sleepers() {
                executor.poll();
            }
            if let Some(flow) = executor.queue.pop() {
                executor.wake();
                flow.run(scratch);
            }
            true
        })?;
        lock(&self.threads).push(thread);
        self.size.fetch_add(1, SeqCst);
        Ok(())
    }

    /// Each worker that ends wakes the next.
    pub fn stop(&self) {
        self.is_starting.store(true, Relaxed);
        self.stopping.store(true, SeqCst);
        self.executor.interrupt();
        let threads = std::mem::take(&mut *lock(&self.threads));
        for thread in threads {
            // Its loop catches every panic.
            let _ = thread.join();
        }
    }
}

/// A new thread inherits the mask of NCCL's proxy thread, which is the GPU's rather than the NIC's.
fn pin(cpus: &[usize]) {
    let mut set = CpuSet::new();
    let pinned = cpus
        .iter()
        .try_for_each(|&cpu| set.set(cpu))
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set));
    if let Err(error) = pinned {
        log::warn(&format!("a worker cannot run on CPUs {cpus:?} ({error}); see NCCL_BRAID_CPUS"));
    }
}
