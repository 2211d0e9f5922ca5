//! What lives from the first `init` to the last `finalize`, and the supervisor's duties to it.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::directory::{Directory, Pairing};
use super::exit::Exit;
use super::monitor::Monitor;
use crate::VERSION;
use crate::config::read_key;
use crate::connect::acceptor::{self, Acceptor, Admit, Stream};
use crate::engine::Engine;
use crate::engine::supervisor::{Service, Supervisor};
use crate::host::interfaces::Interface;
use crate::protocol::Time;
use crate::protocol::wire::handshake::{HELLO_BYTES, Hello, Unreadable, Welcome};
use crate::sync::lock;
use crate::sys::clock::{self, SharedTime};
use crate::sys::descriptor;
use crate::sys::socket::Socket;
use crate::telemetry::stats::Process;

/// How often comms are swept and their counters published.
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// How often a wait for the last messages looks again; about a round trip.
pub(super) const SETTLE_POLL: Duration = Duration::from_micros(200);

pub(crate) struct Runtime {
    pub engine: Arc<Engine>,
    pub acceptor: Acceptor,
    pub directory: Directory,
    pub host_name: String,
    /// Empty with no key file. One that cannot be read fails every comm: were Braid to step aside, NCCL's
    /// own sockets would carry the job in clear.
    pub key: Result<Vec<u8>, String>,
    pub(super) exit: Exit,
    monitor: Mutex<Option<Monitor>>,
    sweep_at: SharedTime,
    generation: u32,
}

impl Runtime {
    pub fn start(engine: Arc<Engine>, addresses: Vec<Interface>) -> io::Result<(Arc<Self>, Supervisor)> {
        let runtime = Arc::new(Self {
            acceptor: Acceptor::new(engine.settings.port_range.clone())?,
            directory: Directory::new(engine.clone(), addresses),
            host_name: crate::host::name(),
            key: engine.settings.key_file.as_deref().map_or(Ok(Vec::new()), read_key),
            exit: Exit::default(),
            monitor: Mutex::default(),
            sweep_at: SharedTime::default(),
            generation: descriptor::generation(),
            engine,
        });
        // If only one more thread may start, it must not be the recorder's.
        let mut monitor = lock(&runtime.monitor);
        let supervisor = Supervisor::start(&runtime.engine, runtime.clone())?;
        *monitor = Some(Monitor::new(runtime.engine.settings.stats));
        drop(monitor);
        Ok((runtime, supervisor))
    }

    /// Whether this is a forked child's copy, which has neither threads nor sockets.
    pub fn is_inherited(&self) -> bool {
        self.generation != descriptor::generation()
    }

    /// Whether no peer of the `concerned` comms could lose anything if the process ended now.
    pub fn is_settled(&self, concerned: impl Fn(&Pairing) -> bool) -> bool {
        !self.directory.pairings().iter().any(|pairing| concerned(pairing) && pairing.connection.owes_peer())
    }

    pub fn wait_until_settled(&self, concerned: impl Fn(&Pairing) -> bool, patience: Duration) {
        let deadline = clock::now() + patience;
        while !self.is_settled(&concerned) && clock::now() < deadline {
            std::thread::sleep(SETTLE_POLL);
        }
    }

    fn sweep(&self, now: Time) {
        self.directory.pairings().iter().for_each(|pairing| pairing.connection.economize());
        self.engine.pool.trim();
        let ended = self.directory.sweep();
        let process = Process {
            version: VERSION.into(),
            io: self.engine.driver.name().into(),
            workers: self.engine.running_workers() as u64,
            refused: self.acceptor.refused(),
            uptime_ms: now.as_millis() as u64,
        };
        if let Some(monitor) = &mut *lock(&self.monitor) {
            monitor.update(process, self.directory.pairings(), &ended, now);
        }
    }
}

impl Admit for Runtime {
    fn admit(&self, bytes: &[u8; HELLO_BYTES], stream: Stream) -> Result<(), &'static str> {
        let hello = Hello::decode(bytes).map_err(|why| match why {
            Unreadable::Foreign => "does not speak this version of Braid's protocol",
            Unreadable::Damaged => "sent a damaged handshake",
        })?;
        let pairing = self.directory.find_or_make(&hello, bytes).map_err(|why| turn_away(&*stream, why))?;
        // A socket that takes no options is already dead, and the peer will dial again.
        let Ok(socket) = Socket::adopt(stream, pairing.connection.link.options) else { return Ok(()) };
        pairing.connection.admit(socket, bytes, &hello).map_err(|(socket, why)| turn_away(&socket, why))
    }

    fn handle_shortage(&self) {
        self.engine.descriptors.handle_shortage();
    }
}

fn turn_away(stream: &impl std::os::fd::AsFd, why: Welcome) -> &'static str {
    acceptor::turn_away(stream, why);
    if why == Welcome::WrongKey { "has another key" } else { "names no comm of this process" }
}

impl Service for Runtime {
    fn acceptor(&self) -> &Acceptor {
        &self.acceptor
    }

    fn tick(&self, now: Time) -> Time {
        if self.exit.serve(&self.directory) {
            return now + SETTLE_POLL;
        }
        if now >= self.sweep_at.get() {
            self.sweep_at.set(now + SWEEP_EVERY);
            self.sweep(now);
        }
        self.sweep_at.get()
    }
}
