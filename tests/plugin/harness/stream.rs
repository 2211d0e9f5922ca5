//! A progress thread that sends or receives numbered messages on one comm, and checks every byte.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Buffer, Comm, KIB, MIB, Request, Role, now};

/// NCCL's steps.
const DEPTH: usize = 8;
/// More than are in flight, so that a late write to a buffer that is done has time to be seen.
const SLOTS: usize = 12;
/// NCCL's thread spins, but here many ranks share few cores.
const IDLE_SLEEP: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Traffic {
    /// Sends that are done before they arrive.
    Small,
    Large,
    /// From nothing to a megabyte.
    Mixed,
}

impl Traffic {
    fn room(self) -> usize {
        if self == Self::Small { 4 * KIB } else { MIB }
    }

    fn size(self, number: u64) -> usize {
        let mut random = fastrand::Rng::with_seed(number);
        match self {
            Self::Small => random.usize(1..=self.room()),
            Self::Large => self.room(),
            Self::Mixed => {
                let largest = [0, 100, 4 * KIB, 64 * KIB, 200 * KIB, MIB][random.usize(..6)];
                random.usize(..=largest)
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    /// It posts until it has posted this many.
    pub limit: u64,
    /// The least time between posts.
    pub pace: Duration,
    pub posted: u64,
    pub done: u64,
    pub bytes: u64,
    pub last_done_at: Duration,
    /// The longest time between two messages, and when it ended.
    pub longest_gap: (Duration, Duration),
    /// The error, and when it came.
    pub failure: Option<(i32, Duration)>,
    stopping: bool,
}

pub struct Stream {
    progress: Arc<Mutex<Progress>>,
    thread: Option<JoinHandle<()>>,
}

impl Stream {
    /// Posts nothing until its limit is raised.
    pub fn start(comm: Comm, traffic: Traffic) -> Self {
        let progress = Arc::new(Mutex::new(Progress { last_done_at: now(), ..Progress::default() }));
        let shared = progress.clone();
        Self { progress, thread: Some(std::thread::spawn(move || run(comm, traffic, &shared))) }
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        assert!(!self.thread.as_ref().unwrap().is_finished(), "the stream has failed a check");
        self.progress.lock().unwrap()
    }
}

/// Aborts as NCCL does: joins the thread, deregisters, and frees the buffers before any close.
impl Drop for Stream {
    fn drop(&mut self) {
        self.progress().stopping = true;
        self.thread.take().unwrap().join().unwrap();
    }
}

fn run(comm: Comm, traffic: Traffic, shared: &Mutex<Progress>) {
    let mut buffers: Vec<_> = (0..SLOTS).map(|_| Buffer::new(traffic.room())).collect();
    let regions: Vec<_> = buffers.iter().map(|buffer| comm.register(buffer)).collect();
    let (mut pending, mut next_post) = (VecDeque::<Request>::new(), now());
    let mut step = |seen: Progress| -> Result<bool, i32> {
        if let Some(size) = pending.front().map(|oldest| oldest.test()).transpose()?.flatten() {
            let buffer = &mut buffers[seen.done as usize % SLOTS];
            assert_eq!(size, traffic.size(seen.done), "the size of message {}", seen.done);
            if comm.role == Role::Receive {
                buffer.assert_holds(seen.done, size);
            }
            buffer.poison();
            pending.pop_front();
            let (mut progress, now) = (shared.lock().unwrap(), now());
            progress.longest_gap = progress.longest_gap.max((now - progress.last_done_at, now));
            (progress.done, progress.bytes, progress.last_done_at) =
                (seen.done + 1, seen.bytes + size as u64, now);
            return Ok(true);
        }
        // Counted first, so that a test that lowers the limit to what is posted sees no more.
        let mut progress = shared.lock().unwrap();
        if pending.len() == DEPTH || progress.posted >= progress.limit || now() < next_post {
            return Ok(false);
        }
        progress.posted += 1;
        drop(progress);
        let slot = seen.posted as usize % SLOTS;
        let size = if comm.role == Role::Send { traffic.size(seen.posted) } else { traffic.room() };
        match comm.role {
            Role::Send => buffers[slot].write(seen.posted, size),
            Role::Receive => buffers[slot].assert_untouched(),
        }
        pending.push_back(
            comm.try_post(buffers[slot].pointer(), size, regions[slot], 0)?.expect("a free request"),
        );
        next_post = now() + seen.pace;
        Ok(true)
    };
    loop {
        let seen = *shared.lock().unwrap();
        if seen.stopping {
            break;
        }
        match if seen.failure.is_none() { step(seen) } else { Ok(false) } {
            Ok(true) => {}
            // The longer nothing happens, the less a little delay matters.
            Ok(false) => std::thread::sleep(
                (now().saturating_sub(seen.last_done_at) / 64).clamp(IDLE_SLEEP, 20 * IDLE_SLEEP),
            ),
            Err(code) => shared.lock().unwrap().failure = Some((code, now())),
        }
    }
    if let (Some((code, _)), Some(failed)) = (shared.lock().unwrap().failure, pending.front()) {
        assert_eq!(failed.test(), Err(code), "a failed request keeps failing");
    }
    regions.into_iter().for_each(|region| comm.deregister(region));
}
