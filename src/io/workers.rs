//! The process's pool of workers, which start when first needed and sleep when idle.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::connection::LoopAddress;
use super::driver::Kind;
use super::event_loop::EventLoop;
use super::meter::{LONGEST_WORKER_SLEEP, Meter};
use crate::host::cpus::Seat;
use crate::sync::lock;
use crate::sys::poller::{self, Waker};
use crate::sys::{clock, thread};
use crate::telemetry::log;

struct Worker {
    seat: Seat,
    /// `None` once it has failed to start.
    running: OnceLock<Option<Arc<EventLoop>>>,
}

impl Worker {
    fn event_loop(&self) -> Option<&Arc<EventLoop>> {
        self.running.get()?.as_ref()
    }

    fn has_failed(&self) -> bool {
        matches!(self.running.get(), Some(None))
    }

    fn load(&self) -> usize {
        if self.has_failed() {
            usize::MAX
        } else {
            self.event_loop().map_or(0, |it| it.address.load.load(Relaxed))
        }
    }
}

pub(crate) struct Workers {
    workers: Vec<Worker>,
    driver: Kind,
    threads: Mutex<Vec<JoinHandle<()>>>,
    stopping: Arc<AtomicBool>,
}

impl Workers {
    pub fn new(seats: Vec<Seat>, driver: Kind) -> Self {
        let workers = seats.into_iter().map(|seat| Worker { seat, running: OnceLock::new() }).collect();
        Self { workers, driver, threads: Mutex::default(), stopping: Arc::default() }
    }

    pub fn size(&self) -> usize {
        self.workers.len()
    }

    pub fn started(&self) -> usize {
        self.loops().count()
    }

    /// Whether no worker could take more work.
    pub fn are_saturated(&self) -> bool {
        let is_saturated = |it: &Arc<EventLoop>| it.address.saturated.load(Relaxed);
        self.workers
            .iter()
            .all(|it| it.has_failed() || (it.load() > 0 && it.event_loop().is_some_and(is_saturated)))
    }

    /// The loop for a flow of a NIC on `node`, whose packets arrive on `cpu`.
    pub fn place(&self, node: Option<usize>, cpu: Option<usize>) -> Option<Arc<LoopAddress>> {
        if self.stopping.load(SeqCst) {
            return None;
        }
        let index = choose(self.workers.iter().map(|worker| (&worker.seat, worker.load())), node, cpu)?;
        let running = self.workers[index].running.get_or_init(|| {
            self.start(index)
                .inspect_err(|error| log::info(&format!("worker {index} could not start: {error}")))
                .ok()
        });
        Some(running.as_ref()?.address.clone())
    }

    fn start(&self, index: usize) -> io::Result<Arc<EventLoop>> {
        let waker = Arc::new(Waker::new()?);
        let event_loop = EventLoop::new(self.driver, waker.clone(), Meter::new(LONGEST_WORKER_SLEEP))?;
        let (own, stopping) = (event_loop.clone(), self.stopping.clone());
        let mut affinity = Some(self.workers[index].seat.affinity.clone());
        let thread = thread::spawn(format!("braid-worker-{index}"), move || {
            if let Some(cpus) = affinity.take() {
                pin(&cpus);
            }
            if own.try_turn() == Some(false) {
                let limit = own.park().saturating_sub(clock::now());
                poller::sleep([own.as_fd(), waker.as_fd()].into_iter(), limit);
                own.address.mailbox.unpark();
                waker.reset();
            }
            !stopping.load(SeqCst)
        })?;
        lock(&self.threads).push(thread);
        Ok(event_loop)
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.loops().for_each(|event_loop| event_loop.address.waker.wake());
        for thread in std::mem::take(&mut *lock(&self.threads)) {
            // Its loop catches every panic.
            let _ = thread.join();
        }
    }

    pub fn loops(&self) -> impl Iterator<Item = &Arc<EventLoop>> {
        self.workers.iter().filter_map(Worker::event_loop)
    }
}

/// Among the seats on the NIC's node, the least loaded, and of those the nearest.
fn choose<'a>(
    seats: impl Iterator<Item = (&'a Seat, usize)>,
    node: Option<usize>,
    cpu: Option<usize>,
) -> Option<usize> {
    let distance = |seat: &Seat| cpu.and_then(|cpu| seat.share.iter().map(|own| own.abs_diff(cpu)).min());
    let remote = |seat: &Seat| node.is_some() && seat.node != node;
    seats
        .enumerate()
        .min_by_key(|(_, (seat, load))| (remote(seat), *load, distance(seat)))
        .map(|(index, _)| index)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_goes_to_the_nearest_free_worker_on_its_node() {
        let seat = |node, cpu| Seat { node: Some(node), share: vec![cpu], affinity: vec![] };
        let seats = [seat(0, 0), seat(0, 4), seat(0, 8), seat(1, 12)];
        let place = |loads: [usize; 4], node, cpu| choose(seats.iter().zip(loads), Some(node), Some(cpu));
        assert_eq!(place([0, 0, 0, 0], 0, 7), Some(2));
        assert_eq!(place([0, 0, 1, 0], 0, 7), Some(1));
        assert_eq!(place([0, 0, 0, 9], 1, 7), Some(3));
    }
}
