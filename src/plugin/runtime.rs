//! What lives from the first `init` to the last `finalize`, and the background thread's duties to it.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::directory::{Directory, Pairing};
use super::monitor::Monitor;
use crate::VERSION;
use crate::host::interfaces::Interface;
use crate::io::acceptor::{self, Acceptor, Admit, Stream};
use crate::io::background::Service;
use crate::io::reactor::Reactor;
use crate::protocol::frame::Welcome;
use crate::protocol::handle::{Handle, Trailer};
use crate::protocol::{Endpoint, Time};
use crate::sync::lock;
use crate::sys::clock::{self, SharedTime};
use crate::sys::descriptor;
use crate::sys::socket::Socket;
use crate::telemetry::stats::Process;

/// How often comms are swept and their counters published.
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// How often a wait for the last messages looks again; about a round trip.
const SETTLE_POLL: Duration = Duration::from_micros(200);

pub(crate) struct Runtime {
    pub reactor: Arc<Reactor>,
    pub acceptor: Acceptor,
    pub directory: Directory,
    pub host_name: String,
    monitor: Mutex<Monitor>,
    sweep_at: SharedTime,
    generation: u32,
}

impl Runtime {
    pub fn new(reactor: Arc<Reactor>, addresses: Vec<Interface>) -> io::Result<Self> {
        Ok(Self {
            acceptor: Acceptor::new(reactor.clone())?,
            directory: Directory::new(reactor.clone(), addresses),
            host_name: crate::host::name(),
            monitor: Mutex::new(Monitor::new(reactor.settings.stats)),
            sweep_at: SharedTime::default(),
            generation: descriptor::generation(),
            reactor,
        })
    }

    /// Whether this is a forked child's copy, which has neither threads nor sockets.
    pub fn is_inherited(&self) -> bool {
        self.generation != descriptor::generation()
    }

    /// Whether no peer of the `concerned` comms could lose anything if the process ended now.
    pub fn is_settled(&self, concerned: impl Fn(&Pairing) -> bool) -> bool {
        let owes = |pairing: &Arc<Pairing>| pairing.connection.inspect(Endpoint::owes_peer) == Some(true);
        !self.directory.pairings().iter().filter(|pairing| concerned(pairing)).any(owes)
    }

    pub fn wait_until_settled(&self, concerned: impl Fn(&Pairing) -> bool, patience: Duration) {
        let deadline = clock::now() + patience;
        while !self.is_settled(&concerned) && clock::now() < deadline {
            std::thread::sleep(SETTLE_POLL);
        }
    }
}

impl Admit for Runtime {
    fn admit(&self, handle: Handle, trailer: Trailer, stream: Stream) -> bool {
        let Some(pairing) = self.directory.find_or_make(&handle, &trailer) else {
            acceptor::turn_away(&*stream, Welcome::UnknownToken);
            return false;
        };
        // A socket that takes no options is already dead, and the peer will dial again.
        let Ok(socket) = Socket::adopt(stream, pairing.connection.options) else { return true };
        let unwanted = pairing.connection.admit(socket, handle.rail.into());
        unwanted.inspect(|socket| acceptor::turn_away(socket, Welcome::UnknownToken)).is_none()
    }
}

impl Service for Runtime {
    fn acceptor(&self) -> &Acceptor {
        &self.acceptor
    }

    fn tick(&self, now: Time) -> Time {
        if now >= self.sweep_at.get() {
            self.sweep_at.set(now + SWEEP_EVERY);
            self.directory.pairings().iter().for_each(|pairing| pairing.connection.economize());
            self.reactor.pool.trim();
            let ended = self.directory.sweep();
            let process = Process {
                version: VERSION.into(),
                io: self.reactor.driver.name().into(),
                workers: self.reactor.workers.started() as u64,
                refused: self.acceptor.refused(),
                uptime_ms: now.as_millis() as u64,
            };
            lock(&self.monitor).update(process, self.directory.pairings(), &ended, now);
        }
        self.sweep_at.get()
    }
}
