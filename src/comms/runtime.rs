//! What lives from the first `init` to the last `finalize`, and the housekeeper's duties to it.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::context::Context;
use super::directory::{Connection, Directory};
use super::monitor::Monitor;
use crate::host::interfaces::Interface;
use crate::io::clock::{self, SharedTime};
use crate::io::descriptor;
use crate::io::gate::{self, Doorkeeper, Gate};
use crate::io::housekeeper::Household;
use crate::io::reactor::Reactor;
use crate::io::socket::Socket;
use crate::protocol::card::Card;
use crate::protocol::frame::Welcome;
use crate::protocol::{Endpoint, Time};
use crate::sync::lock;

/// How often comms are swept and their counters published.
const CHORES_EVERY: Duration = Duration::from_secs(1);
/// How often a wait for the last messages looks again; about a round trip.
const SETTLE_POLL: Duration = Duration::from_micros(200);

pub(crate) struct Runtime {
    pub reactor: Arc<Reactor>,
    pub gate: Gate,
    pub directory: Directory,
    /// Every address of this host.
    pub addresses: Vec<Interface>,
    pub host_name: String,
    monitor: Mutex<Monitor>,
    chores_at: SharedTime,
    generation: u32,
}

impl Runtime {
    pub fn new(reactor: Arc<Reactor>, addresses: Vec<Interface>) -> io::Result<Self> {
        Ok(Self {
            gate: Gate::new(reactor.clone())?,
            directory: Directory::default(),
            addresses,
            host_name: crate::host::name(),
            monitor: Mutex::new(Monitor::new(reactor.settings.stats)),
            chores_at: SharedTime::default(),
            generation: descriptor::generation(),
            reactor,
        })
    }

    /// Whether this is a forked child's copy, which has neither threads nor sockets.
    pub fn is_inherited(&self) -> bool {
        self.generation != descriptor::generation()
    }

    /// Whether no peer of a context, or of any, could lose anything if the process ended now.
    pub fn is_settled(&self, context: Option<&Context>) -> bool {
        let concerned =
            |connection: &&Arc<Connection>| context.is_none_or(|it| it.id == connection.terms.context);
        let owes = |connection: &Arc<Connection>| connection.link.inspect(Endpoint::owes_peer) == Some(true);
        !self.directory.connections().iter().filter(concerned).any(owes)
    }

    pub fn wait_until_settled(&self, context: Option<&Context>, patience: Duration) {
        let deadline = clock::now() + patience;
        while !self.is_settled(context) && clock::now() < deadline {
            std::thread::sleep(SETTLE_POLL);
        }
    }
}

impl Doorkeeper for Runtime {
    fn admit(&self, card: Card, stream: gate::Connection) -> bool {
        let Some(connection) = self.directory.find_or_make(&card, self) else {
            gate::turn_away(&*stream, Welcome::UnknownToken);
            return false;
        };
        // A socket that takes no options is already dead, and the peer will dial again.
        let Ok(socket) = Socket::adopt(stream, connection.link.options) else { return true };
        let unwanted = connection.link.admit(socket, card.rail.into());
        unwanted.inspect(|socket| gate::turn_away(socket, Welcome::UnknownToken)).is_none()
    }
}

impl Household for Runtime {
    fn gate(&self) -> &Gate {
        &self.gate
    }

    fn chores(&self, now: Time) -> Option<Time> {
        if now >= self.chores_at.get() {
            self.chores_at.set(now + CHORES_EVERY);
            self.directory.connections().iter().for_each(|connection| connection.link.economize());
            let ended = self.directory.sweep();
            lock(&self.monitor).update(self, &ended, now);
        }
        Some(self.chores_at.get())
    }
}
