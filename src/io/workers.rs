//! The process's pool of workers, which start when first needed and sleep when idle.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::engine::Engine;
use super::lane::{Lane, WAKER_KEY};
use super::poller::Waker;
use super::{clock, thread};
use crate::host::cpus::Seat;
use crate::log;
use crate::sync::lock;

struct Worker {
    seat: Seat,
    /// `None` once it has failed to start.
    running: OnceLock<Option<(Arc<Lane>, Arc<Waker>)>>,
}

impl Worker {
    fn lane(&self) -> Option<&Arc<Lane>> {
        Some(&self.running.get()?.as_ref()?.0)
    }

    fn has_failed(&self) -> bool {
        matches!(self.running.get(), Some(None))
    }

    fn load(&self) -> usize {
        if self.has_failed() { usize::MAX } else { self.lane().map_or(0, |lane| lane.load()) }
    }
}

pub(super) struct Pool {
    workers: Vec<Worker>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    stopping: Arc<AtomicBool>,
}

impl Pool {
    pub fn new(seats: Vec<Seat>) -> Self {
        let workers = seats.into_iter().map(|seat| Worker { seat, running: OnceLock::new() }).collect();
        Self { workers, threads: Mutex::default(), stopping: Arc::default() }
    }

    pub fn size(&self) -> usize {
        self.workers.len()
    }

    pub fn started(&self) -> usize {
        self.workers.iter().filter_map(Worker::lane).count()
    }

    /// Whether no worker could take more work.
    pub fn is_saturated(&self) -> bool {
        self.workers.iter().all(|worker| {
            worker.has_failed()
                || (worker.load() > 0 && worker.lane().is_some_and(|lane| lane.is_saturated()))
        })
    }

    /// The lane for a flow of a NIC on `node`, whose packets arrive on `cpu`.
    pub fn place(
        &self,
        node: Option<usize>,
        cpu: Option<usize>,
        engine: impl FnOnce() -> Engine,
    ) -> Option<Arc<Lane>> {
        let seats = self.workers.iter().map(|worker| (&worker.seat, worker.load()));
        let index = choose(seats, node, cpu)?;
        let worker = &self.workers[index];
        worker.running.get_or_init(|| {
            let started = self.start(index, engine());
            started.inspect_err(|error| log::info(&format!("worker {index} could not start: {error}"))).ok()
        });
        worker.lane().cloned()
    }

    fn start(&self, index: usize, engine: Engine) -> io::Result<(Arc<Lane>, Arc<Waker>)> {
        let waker = Arc::new(Waker::new()?);
        let lane = Lane::new(engine, waker.clone())?;
        lane.poller.add(&*waker, WAKER_KEY, false)?;
        let running = (lane.clone(), waker.clone());
        let stopping = self.stopping.clone();
        let mut affinity = Some(self.workers[index].seat.affinity.clone());
        let thread = thread::spawn(format!("braid-worker-{index}"), move || {
            if let Some(cpus) = affinity.take() {
                pin(&cpus);
            }
            waker.reset();
            let idle = lane.park() > clock::now();
            !stopping.load(SeqCst) && {
                lock(&lane.engine).turn(&lane, idle);
                true
            }
        })?;
        lock(&self.threads).push(thread);
        Ok(running)
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.workers
            .iter()
            .filter_map(|worker| worker.running.get()?.as_ref())
            .for_each(|(_, waker)| waker.wake());
        for thread in std::mem::take(&mut *lock(&self.threads)) {
            // Its loop catches every panic.
            let _ = thread.join();
        }
        self.workers.iter().filter_map(Worker::lane).for_each(|lane| lock(&lane.engine).finish(lane));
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
