//! Keeps the process's record up to date.
//!
//! A thread of its own makes every call on the file system, and holds no lock meanwhile. So a folder
//! that is full, slow or stuck costs the job nothing, but for one short wait at its end.

use std::ffi::{c_int, c_void};
use std::io;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use super::abridge::abridge;
use super::file::RecordFile;
use super::format::{EXTENSION, Record, Status};
use super::neighbours;
use crate::config::Loaded;
use crate::sync::{lock, lock_or_give_up};
use crate::sys;
use crate::sys::clock;
use crate::sys::per_process::PerProcess;
use crate::telemetry::journal::{self, Level};
use crate::telemetry::log;
use crate::telemetry::stats::{Origin, Snapshot};

/// A young process writes as often as its counters change, since it may not live long. The period
/// grows with its age, to one at which thousands of ranks do not burden a shared file server.
const SHORTEST_PERIOD_MS: u64 = 1000;
const LONGEST_PERIOD_MS: u64 = 10_000;
const AGE_PER_PERIOD: u64 = 10;
/// A flood of warnings is written this often...
const FLOOD_PERIOD: Duration = Duration::from_millis(20);
/// ...after this many writes with no pause. A rank's death is several losses, and the launcher may be quick.
const BURST: u32 = 8;
/// A write this long after a loss shows that this process outlived the lost one, and was not killed with it.
pub const OUTLIVED_AFTER_MS: u64 = 10;
/// The earlier counters are one to two times this old: several steps of training.
const WINDOW_MS: u64 = 15_000;
/// How long an ending process waits for its last write; many round trips to a file server.
const LAST_WRITE_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
struct State {
    status: Status,
    /// The earlier counters, the next to take their place, and the latest.
    snapshots: [Arc<Snapshot>; 3],
    updated_ms: u64,
    /// Open [`Recorder`]s.
    users: usize,
    /// Numbers the last write that someone waits for, and the last that has been tried.
    asked: u64,
    tried: u64,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    tried: Condvar,
    writer: OnceLock<Thread>,
}

/// One for the process, which may start and stop the plugin many times.
static SHARED: PerProcess<OnceLock<Option<Arc<Shared>>>> = PerProcess::new();

/// The record says that the process is running for as long as one of these exists.
pub(crate) struct Recorder(Arc<Shared>);

impl Recorder {
    /// `None` unless a folder is set.
    pub fn open() -> Option<Self> {
        let folder = Loaded::from_env().settings.record_dir?;
        let start = || start(&folder).inspect_err(|error| complain(&folder, error)).ok();
        let shared = SHARED.get().get_or_init(start).clone()?;
        let mut state = lock(&shared.state);
        (state.users, state.status.ended) = (state.users + 1, false);
        drop(state);
        shared.wake();
        Some(Self(shared))
    }

    pub fn update(&self, snapshot: Snapshot) {
        let mut state = lock(&self.0.state);
        state.add(Arc::new(snapshot), journal::unix_ms());
        if state.updated_ms + SHORTEST_PERIOD_MS / 2 >= state.status.due_ms {
            self.0.wake();
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if current().is_some_and(|shared| Arc::ptr_eq(shared, &self.0)) {
            let mut state = lock(&self.0.state);
            state.users -= 1;
            if state.users == 0 {
                self.0.end(state, 0);
            }
        }
    }
}

/// `None` in a forked child that has no record of its own.
fn current() -> Option<&'static Arc<Shared>> {
    SHARED.existing()?.get()?.as_ref()
}

/// It may run in a signal handler, on a thread that holds the lock.
extern "C" fn on_exit(status: c_int, _: *mut c_void) {
    if let Some(shared) = current()
        && let Some(state) = lock_or_give_up(&shared.state)
    {
        shared.end(state, status as u8);
    }
}

/// Unlike `atexit`, this tells the handler the exit status.
fn register_exit_handler() {
    unsafe extern "C" {
        #[link_name = "on_exit"]
        fn register(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: this is glibc's signature. The library is never unloaded, so the handler stays mapped.
    unsafe { register(on_exit, std::ptr::null_mut()) };
}

impl Shared {
    fn wake(&self) {
        self.writer.get().map(Thread::unpark);
    }

    fn end(&self, mut state: MutexGuard<State>, exit_status: u8) {
        // A folder that was too slow for the last wait gets no other.
        let is_stuck = state.tried < state.asked;
        if !state.status.ended || state.status.exit_status != exit_status {
            state.status.ended = true;
            state.status.exit_status = exit_status;
            state.asked += 1;
            self.wake();
            let patience = if is_stuck { Duration::ZERO } else { LAST_WRITE_PATIENCE };
            drop(self.tried.wait_timeout_while(state, patience, |state| state.tried < state.asked));
        }
    }
}

fn start(folder: &Path) -> io::Result<Arc<Shared>> {
    let (origin, started_ms) = (Origin::of_this_process(), journal::unix_ms());
    let host = origin.host.replace(|it: char| !it.is_ascii_alphanumeric() && it != '-', "_");
    // A restarted container has the same host name and process id. The job may change its directory.
    let path = std::path::absolute(folder)?.join(format!("{host}-{}-{started_ms}.{EXTENSION}", origin.pid));
    let blank = Arc::new(Snapshot { origin, ..Snapshot::default() });
    let state = State {
        status: Status { started_ms, ..Status::default() },
        snapshots: std::array::from_fn(|_| blank.clone()),
        ..State::default()
    };
    let shared = Arc::new(Shared { state: Mutex::new(state), ..Shared::default() });
    let mut writer =
        Writer { shared: shared.clone(), file: RecordFile::new(path), written_ms: 0, has_complained: false };
    let (mut has_fresh_loss, mut pace) = (false, Pace::default());
    let thread = sys::thread::spawn("braid-record".into(), move || {
        match has_fresh_loss {
            true => std::thread::park_timeout(Duration::from_millis(OUTLIVED_AFTER_MS)),
            false => std::thread::park(),
        }
        has_fresh_loss = writer.write();
        std::thread::sleep(pace.pause(clock::now()));
        true
    })?;
    journal::follow(shared.writer.get_or_init(|| thread.thread().clone()).clone());
    register_exit_handler();
    neighbours::watch();
    Ok(shared)
}

fn complain(folder: &Path, error: &io::Error) {
    log::warn(&format!("cannot keep a record in {} ({error}); see NCCL_BRAID_RECORD_DIR", folder.display()));
}

/// A leaky bucket, kept as the time at which it is empty.
#[derive(Default)]
struct Pace(Duration);

impl Pace {
    /// Counts a write, and returns how long the next must wait.
    fn pause(&mut self, now: Duration) -> Duration {
        self.0 = self.0.max(now) + FLOOD_PERIOD;
        self.0.saturating_sub(now + BURST * FLOOD_PERIOD)
    }
}

struct Writer {
    shared: Arc<Shared>,
    file: RecordFile,
    written_ms: u64,
    has_complained: bool,
}

impl Writer {
    /// Returns whether the record has a loss that this process has yet to be seen to outlive.
    fn write(&mut self) -> bool {
        // The launcher may end this process within a millisecond of another's death.
        let mut news = journal::events();
        news.retain(|event| event.level == Level::Loss && event.at_ms >= self.written_ms);
        self.file.append(&news);
        let State { status, snapshots: [earlier, _, latest], asked, .. } = {
            let (mut state, now) = (lock(&self.shared.state), journal::unix_ms());
            let period = now.saturating_sub(state.status.started_ms) / AGE_PER_PERIOD;
            state.status.written_ms = now;
            state.status.due_ms = now + period.clamp(SHORTEST_PERIOD_MS, LONGEST_PERIOD_MS);
            state.clone()
        };
        self.written_ms = status.written_ms;
        let [earlier, latest] = abridge(&earlier, &latest);
        let events = journal::events();
        let mut losses = events.iter().filter(|event| event.level == Level::Loss);
        let has_fresh_loss = losses.any(|loss| loss.at_ms.abs_diff(status.written_ms) < OUTLIVED_AFTER_MS);
        let outcome = self.file.replace(&Record { status, events, earlier, latest });
        lock(&self.shared.state).tried = asked;
        self.shared.tried.notify_all();
        if let Err(error) = outcome
            && !std::mem::replace(&mut self.has_complained, true)
        {
            complain(self.file.folder(), &error);
        }
        has_fresh_loss
    }
}

impl State {
    fn add(&mut self, snapshot: Arc<Snapshot>, now_ms: u64) {
        let messages = |it: &Snapshot| it.peers.iter().map(|peer| peer.counters.messages).sum::<u64>();
        let uptime = |it: &Snapshot| it.process.uptime_ms;
        let [earlier, next, latest] = &mut self.snapshots;
        if messages(&snapshot) > messages(latest) {
            self.status.moved_ms = self.updated_ms;
        }
        // Ranks start at different times, so the window opens with the first message. The count
        // falls when the plugin starts again.
        if messages(latest) == 0 || messages(&snapshot) < messages(latest) {
            (*earlier, *next) = (snapshot.clone(), snapshot.clone());
        } else if uptime(&snapshot) >= uptime(next) + WINDOW_MS {
            *earlier = std::mem::replace(next, snapshot.clone());
        }
        (*latest, self.updated_ms) = (snapshot, now_ms);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::stats::{Counters, Peer, Process};

    fn snapshot(seconds: u64, messages: u64) -> Arc<Snapshot> {
        let peer = Peer { counters: Counters { messages, ..Counters::default() }, ..Peer::default() };
        let process = Process { uptime_ms: seconds * 1000, ..Process::default() };
        Arc::new(Snapshot { process, peers: vec![peer], ..Snapshot::default() })
    }

    #[test]
    fn a_burst_of_writes_does_not_wait_and_a_flood_does() {
        let (mut pace, start) = (Pace::default(), Duration::from_secs(1));
        assert!((0..BURST).all(|_| pace.pause(start).is_zero()));
        assert!((0..100).all(|write| pace.pause(start + write * FLOOD_PERIOD) == FLOOD_PERIOD));
        assert!(pace.pause(10 * start).is_zero());
    }

    #[test]
    fn the_window_opens_with_the_first_message_and_slides() {
        let mut state = State::default();
        let mut run = |seconds: std::ops::Range<u64>, messages: fn(u64) -> u64| {
            seconds.for_each(|second| state.add(snapshot(second, messages(second)), second * 1000));
            (state.snapshots[0].process.uptime_ms / 1000, state.status.moved_ms / 1000)
        };
        assert_eq!(run(0..10, |second| second.saturating_sub(4)), (5, 8));
        assert_eq!(run(10..35, |second| second), (5, 33));
        assert_eq!(run(35..60, |_| 34), (35, 33));
        assert_eq!(run(60..62, |_| 1), (60, 33));
    }
}
