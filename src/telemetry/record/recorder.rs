//! Keeps the process's record up to date.
//!
//! A thread of its own makes every call on the file system, and holds no lock meanwhile. So a folder
//! that is full, slow or stuck costs the job nothing, but for one short wait at its end.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use super::format::{EXTENSION, Record, Status};
use crate::config::Loaded;
use crate::sync::lock;
use crate::sys;
use crate::telemetry::stats::{Origin, Peer, Reading, Snapshot};
use crate::telemetry::{journal, log};

/// A young process writes as often as its counters change, since it may not live long. The period
/// grows with its age, to one at which thousands of ranks do not burden a shared file server.
const SHORTEST_PERIOD_MS: u64 = 1000;
const LONGEST_PERIOD_MS: u64 = 10_000;
const AGE_PER_PERIOD: u64 = 10;
/// A flood of warnings is written this often.
const LEAST_PAUSE: Duration = Duration::from_millis(20);
/// The earlier counters are one to two times this old: several steps of training.
const WINDOW_MS: u64 = 15_000;
/// With the journal's bounds, this keeps a file under 100 KiB.
const PEERS_KEPT: usize = 64;
/// How long an ending process waits for its last write; many round trips to a file server.
const LAST_WRITE_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
struct State {
    status: Status,
    /// The earlier counters, the next to take their place, and the latest.
    readings: [Arc<Reading>; 3],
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
static SHARED: Mutex<Option<Arc<Shared>>> = Mutex::new(None);
/// The process that [`SHARED`] belongs to. A forked child must not touch its locks.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// The record says that the process is running for as long as one of these exists.
pub(crate) struct Recorder(Arc<Shared>);

impl Recorder {
    /// `None` unless a folder is set.
    pub fn open() -> Option<Self> {
        let folder = Loaded::from_env().settings.record_dir?;
        let mut current = lock(&SHARED);
        if OWNER.swap(std::process::id(), Relaxed) != std::process::id() {
            let started = start(&folder).inspect_err(|error| complain(&folder, error));
            std::mem::forget(std::mem::replace(&mut *current, started.ok()));
        }
        let shared = current.clone()?;
        let mut state = lock(&shared.state);
        (state.users, state.status.ended) = (state.users + 1, false);
        drop(state);
        shared.wake();
        Some(Self(shared))
    }

    pub fn update(&self, reading: Reading) {
        let mut state = lock(&self.0.state);
        state.add(Arc::new(reading), journal::unix_ms());
        if state.updated_ms + SHORTEST_PERIOD_MS / 2 >= state.status.due_ms {
            self.0.wake();
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if OWNER.load(Relaxed) == std::process::id() {
            let mut state = lock(&self.0.state);
            state.users -= 1;
            if state.users == 0 {
                self.0.end(state);
            }
        }
    }
}

extern "C" fn at_exit() {
    if OWNER.load(Relaxed) == std::process::id() {
        lock(&SHARED).clone().inspect(|shared| shared.end(lock(&shared.state)));
    }
}

impl Shared {
    fn wake(&self) {
        self.writer.get().map(Thread::unpark);
    }

    fn end(&self, mut state: MutexGuard<State>) {
        // A folder that was too slow for the last wait gets no other.
        let is_stuck = state.tried < state.asked;
        if !std::mem::replace(&mut state.status.ended, true) {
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
    let blank = Arc::new(Reading { origin: Some(origin), ..Reading::default() });
    let state = State {
        status: Status { started_ms, ..Status::default() },
        readings: std::array::from_fn(|_| blank.clone()),
        ..State::default()
    };
    let shared = Arc::new(Shared { state: Mutex::new(state), ..Shared::default() });
    let mut writer = Writer { shared: shared.clone(), path, has_complained: false };
    let thread = sys::thread::spawn("braid-record".into(), move || {
        std::thread::park();
        writer.write();
        std::thread::sleep(LEAST_PAUSE);
        true
    })?;
    journal::follow(shared.writer.get_or_init(|| thread.thread().clone()).clone());
    sys::thread::at_exit(at_exit);
    Ok(shared)
}

fn complain(folder: &Path, error: &io::Error) {
    log::warn(&format!("cannot keep a record in {} ({error}); see NCCL_BRAID_RECORD_DIR", folder.display()));
}

struct Writer {
    shared: Arc<Shared>,
    path: PathBuf,
    has_complained: bool,
}

impl Writer {
    fn write(&mut self) {
        let State { status, readings: [earlier, _, latest], asked, .. } = {
            let (mut state, now) = (lock(&self.shared.state), journal::unix_ms());
            let period = now.saturating_sub(state.status.started_ms) / AGE_PER_PERIOD;
            state.status.written_ms = now;
            state.status.due_ms = now + period.clamp(SHORTEST_PERIOD_MS, LONGEST_PERIOD_MS);
            state.clone()
        };
        let [earlier, latest] = abridge(&earlier, &latest);
        let outcome = replace(&self.path, &Record { status, events: journal::events(), earlier, latest });
        lock(&self.shared.state).tried = asked;
        self.shared.tried.notify_all();
        if let Err(error) = outcome
            && !std::mem::replace(&mut self.has_complained, true)
        {
            complain(self.path.parent().unwrap_or(&self.path), &error);
        }
    }
}

/// A reader, and a kill at any moment, find either the old record or the new one.
fn replace(path: &Path, record: &Record) -> io::Result<()> {
    let (draft, text) = (path.with_extension("draft"), record.to_string());
    // Others may write to the folder, so a link that is found there is not followed.
    let create = || File::create_new(&draft);
    let file = create().or_else(|_| path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| create()));
    let written = file.and_then(|mut file| file.write_all(text.as_bytes()));
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))
}

impl State {
    fn add(&mut self, reading: Arc<Reading>, now_ms: u64) {
        let messages =
            |it: &Reading| it.snapshot.peers.iter().map(|peer| peer.counters.messages).sum::<u64>();
        let uptime = |it: &Reading| it.snapshot.process.uptime_ms;
        let [earlier, next, latest] = &mut self.readings;
        if messages(&reading) > messages(latest) {
            self.status.moved_ms = self.updated_ms;
        }
        // Ranks start at different times, so the window opens with the first message. The count
        // falls when the plugin starts again.
        if messages(latest) == 0 || messages(&reading) < messages(latest) {
            (*earlier, *next) = (reading.clone(), reading.clone());
        } else if uptime(&reading) >= uptime(next) + WINDOW_MS {
            *earlier = std::mem::replace(next, reading.clone());
        }
        (*latest, self.updated_ms) = (reading, now_ms);
    }
}

/// Keeps the peers that were waited for longest, and of their flows the one with the longest round trip.
fn abridge(earlier: &Reading, latest: &Reading) -> [Reading; 2] {
    let mut kept: Vec<&Peer> = latest.snapshot.peers.iter().collect();
    kept.sort_by_key(|Peer { gauges, counters, .. }| {
        Reverse((gauges.stalled_s, gauges.comms > 0, counters.network_wait_us + counters.peer_wait_us))
    });
    kept.truncate(PEERS_KEPT);
    [earlier, latest].map(|Reading { snapshot, origin }| {
        let peers = snapshot.peers.iter().filter(|peer| kept.iter().any(|it| it.key == peer.key));
        let peers: Vec<_> = peers
            .map(|peer| Peer {
                flows: peer.flows.iter().max_by_key(|flow| flow.round_trip_us).cloned().into_iter().collect(),
                ..peer.clone()
            })
            .collect();
        Reading { snapshot: Snapshot { process: snapshot.process.clone(), peers }, origin: origin.clone() }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::stats::{Counters, Flow, Gauges, PeerKey, Process};

    fn reading(seconds: u64, messages: u64) -> Arc<Reading> {
        let peer = Peer { counters: Counters { messages, ..Counters::default() }, ..Peer::default() };
        let process = Process { uptime_ms: seconds * 1000, ..Process::default() };
        Arc::new(Reading { snapshot: Snapshot { process, peers: vec![peer] }, ..Reading::default() })
    }

    #[test]
    fn the_window_opens_with_the_first_message_and_slides() {
        let mut state = State::default();
        let mut run = |seconds: std::ops::Range<u64>, messages: fn(u64) -> u64| {
            seconds.for_each(|second| state.add(reading(second, messages(second)), second * 1000));
            (state.readings[0].snapshot.process.uptime_ms / 1000, state.status.moved_ms / 1000)
        };
        assert_eq!(run(0..10, |second| second.saturating_sub(4)), (5, 8));
        assert_eq!(run(10..35, |second| second), (5, 33));
        assert_eq!(run(35..60, |_| 34), (35, 33));
        assert_eq!(run(60..62, |_| 1), (60, 33));
    }

    #[test]
    fn a_record_is_bounded_and_keeps_the_stalled_peer() {
        // A year's counts, and the longest names.
        const LARGE: u64 = 1 << 56;
        let peer = |port: u64| Peer {
            key: PeerKey {
                host: "h".repeat(64),
                address: format!("[{}1]:{port}", "abcd:".repeat(7)),
                interface: "i".repeat(15),
                direction: "receive".into(),
            },
            counters: Counters {
                bytes: LARGE,
                network_wait_us: LARGE,
                peer_wait_us: LARGE,
                ..Counters::default()
            },
            gauges: Gauges { stalled_s: (port == 4000).into(), ..Gauges::default() },
            flows: vec![Flow { bytes: LARGE, ..Flow::default() }; 8],
        };
        let mut full = Reading::default();
        full.snapshot.peers = (0..5000).map(peer).collect();
        let [earlier, latest] = abridge(&full, &full);
        let events = vec![journal::Event::new(LARGE, journal::Level::Warning, &"x".repeat(9999)); 32];
        let text = Record { status: Status::default(), events, earlier, latest }.to_string();
        assert!(text.len() < 100 << 10 && text.matches("]:4000 ").count() == 2, "{}", text.len());
    }
}
