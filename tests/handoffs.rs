//! Checks the engine's hand-offs between threads, in every interleaving with few preemptions: the claim on a
//! flow, the run queue with its sleepers, and the completions that `test` reads.

#[path = "../src/engine/completions.rs"]
pub mod completions;
#[path = "../src/engine/run_queue.rs"]
pub mod run_queue;
#[path = "../src/engine/task.rs"]
pub mod task;

/// Takes the place of the plugin's module of this name.
mod sync {
    pub use loom::sync::Mutex;
    pub use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence};

    pub fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

use loom::cell::UnsafeCell;
use loom::sync::{Arc, Condvar};
use loom::thread;

use crate::completions::Completions;
use crate::run_queue::RunQueue;
use crate::sync::{Mutex, lock};
use crate::task::{READABLE, TaskState, WOKEN};

/// Memory that only a hand-off protects. loom reports any access that is not ordered after the last.
#[derive(Default)]
struct Unguarded(UnsafeCell<u8>);

impl Unguarded {
    fn add(&self, bits: u8) -> u8 {
        // SAFETY: loom checks that no other access overlaps.
        self.0.with_mut(|value| unsafe {
            *value |= bits;
            *value
        })
    }
}

#[derive(Default)]
struct Flow {
    state: TaskState,
    handled: Unguarded,
}

/// An executor with a flag for its eventfd, each edge of which wakes one thread. loom reports a sleep that
/// never ends as a deadlock.
#[derive(Default)]
struct Executor {
    flows: [Flow; 2],
    queue: RunQueue<usize>,
    has_edge: Mutex<bool>,
    edge: Condvar,
}

impl Executor {
    fn schedule(&self, flow: usize, events: u8) {
        if self.flows[flow].state.notify(events) {
            self.queue.push(flow);
        }
        self.wake();
    }

    fn wake(&self) {
        if self.queue.should_wake() {
            *lock(&self.has_edge) = true;
            self.edge.notify_one();
        }
    }

    /// A worker's loop, up to the next flow that it takes.
    fn take(&self) -> usize {
        loop {
            if let Some(flow) = self.queue.pop() {
                self.wake();
                return flow;
            }
            let sleeps = self.queue.begin_sleep();
            if sleeps {
                let mut has_edge = lock(&self.has_edge);
                while !std::mem::take(&mut *has_edge) {
                    has_edge = self.edge.wait(has_edge).unwrap();
                }
            }
            self.queue.end_sleep();
            if sleeps {
                self.queue.handle_woken();
            }
        }
    }

    /// Returns all the events that the flow has handled.
    fn run(&self, index: usize) -> u8 {
        let flow = &self.flows[index];
        let handled = flow.handled.add(flow.state.take());
        if !flow.state.release() {
            self.queue.push(index);
        }
        handled
    }
}

fn check(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(model);
}

fn spawn<S: 'static, T: 'static>(
    shared: &Arc<S>,
    run: impl FnOnce(&S) -> T + 'static,
) -> thread::JoinHandle<T> {
    let shared = shared.clone();
    thread::spawn(move || run(&shared))
}

#[test]
fn a_flow_is_run_by_one_thread_at_a_time_and_loses_no_event() {
    check(|| {
        let executor = Arc::new(Executor::default());
        let claim_and_run = |events| {
            move |it: &Executor| {
                if it.flows[0].state.notify(events) {
                    it.run(0);
                }
            }
        };
        let threads = [WOKEN, READABLE].map(|events| spawn(&executor, claim_and_run(events)));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        executor.queue.pop().map(|flow| executor.run(flow));
        assert_eq!((executor.flows[0].handled.add(0), executor.queue.len()), (WOKEN | READABLE, 0));
    });
}

#[test]
fn a_worker_never_sleeps_on_an_event() {
    check(|| {
        let executor = Arc::new(Executor::default());
        let worker = spawn(&executor, |it| while it.run(it.take()) != WOKEN | READABLE {});
        let other = spawn(&executor, |it| it.schedule(0, READABLE));
        executor.schedule(0, WOKEN);
        [worker, other].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_worker_that_is_held_up_with_one_flow_leaves_the_next_to_another() {
    check(|| {
        let executor = Arc::new(Executor::default());
        let workers = [(); 2].map(|()| spawn(&executor, Executor::take));
        (0..2).for_each(|flow| executor.schedule(flow, WOKEN));
        let [first, second] = workers.map(|worker| worker.join().unwrap());
        assert_ne!(first, second);
    });
}

#[test]
fn a_request_is_seen_done_only_with_its_bytes_and_size_and_never_as_failed() {
    check(|| {
        let comm = Arc::new((Completions::<2>::default(), Unguarded::default()));
        let worker = spawn(&comm, |(completions, buffer)| {
            buffer.add(7);
            completions.publish(1, |_| 9);
            completions.fail();
        });
        let has_failed = comm.0.has_failed();
        match comm.0.size(0) {
            Some(size) => assert_eq!((size, comm.1.add(0)), (9, 7)),
            None => assert!(!has_failed),
        }
        worker.join().unwrap();
    });
}
