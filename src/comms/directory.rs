//! Finds a comm by its token, from `listen` or the first `connect` until its farewell is over.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::runtime::Runtime;
use crate::io::link::Link;
use crate::io::route::{self, Port};
use crate::protocol::card::{Card, Token};
use crate::protocol::{Endpoint, Role};
use crate::sync::lock;

/// NCCL retries `connect` and `accept` without pause, so after this many sweeps without a call it
/// has aborted. Sweeps are counted, not seconds, because a paused process makes neither.
const ABANDONED_AFTER_SWEEPS: u32 = 120;

/// This side of a comm, as known before there is a peer.
#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub context: u64,
    pub card: Card,
    pub device: String,
    pub ports: Vec<Port>,
    pub traffic_class: Option<u8>,
}

/// A link, and who is at its ends.
pub(crate) struct Connection {
    pub serial: u64,
    pub terms: Terms,
    pub peer: Card,
    pub link: Arc<Link>,
    /// NCCL holds it as a comm.
    pub claimed: AtomicBool,
    closed: AtomicBool,
}

impl Connection {
    fn new(runtime: &Runtime, terms: Terms, peer: Card) -> Arc<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let routes = route::pair(&terms.ports, &peer.addresses, &runtime.addresses);
        let link = Link::new(&runtime.reactor, terms.card.clone(), routes, terms.traffic_class);
        let (claimed, closed) = Default::default();
        Arc::new(Self { serial: SERIAL.fetch_add(1, Relaxed), terms, peer, link, claimed, closed })
    }

    pub fn close(&self) {
        self.link.close();
        self.closed.store(true, Relaxed);
    }

    /// Such as "sending to gpu-7 (192.0.2.7:41234) on eth0".
    pub fn describe(&self) -> String {
        let verb = if self.link.role == Role::Sender { "sending to" } else { "receiving from" };
        format!("{verb} {} ({}) on {}", self.peer.host, self.peer.addresses[0], self.terms.device)
    }
}

enum Stage {
    Listening(Terms),
    Connected(Arc<Connection>),
}

struct Entry {
    stage: Stage,
    /// Sweeps since NCCL last polled a half-made comm; `None` before its first poll.
    neglect: Option<u32>,
}

impl Entry {
    fn connection(&self) -> Option<&Arc<Connection>> {
        match &self.stage {
            Stage::Listening(_) => None,
            Stage::Connected(connection) => Some(connection),
        }
    }

    fn context(&self) -> u64 {
        match &self.stage {
            Stage::Listening(terms) => terms.context,
            Stage::Connected(connection) => connection.terms.context,
        }
    }

    /// Closes a comm that NCCL does not hold. Returns whether its farewell keeps the entry.
    fn abandon(&self) -> bool {
        self.connection()
            .inspect(|it| {
                if !it.claimed.load(Relaxed) {
                    it.close();
                }
            })
            .is_some()
    }
}

/// Keyed by role too, since both ends of a comm may be in one process.
#[derive(Default)]
pub(crate) struct Directory(Mutex<HashMap<(Token, Role), Entry>>);

impl Directory {
    pub fn listen(&self, terms: Terms) {
        let key = (terms.card.token, Role::Receiver);
        lock(&self.0).insert(key, Entry { stage: Stage::Listening(terms), neglect: None });
    }

    pub fn dial(&self, runtime: &Runtime, terms: Terms, peer: Card) -> Arc<Connection> {
        let key = (terms.card.token, Role::Sender);
        // Made under the lock, so that the peer cannot call back before the comm is listed.
        let mut entries = lock(&self.0);
        let connection = Connection::new(runtime, terms, peer);
        entries.insert(key, Entry { stage: Stage::Connected(connection.clone()), neglect: Some(0) });
        connection
    }

    /// Notes that NCCL still wants a half-made comm. `None` if it is not listed, and `Some(None)`
    /// while no peer has come.
    pub fn poll(&self, token: Token, role: Role) -> Option<Option<Arc<Connection>>> {
        let mut entries = lock(&self.0);
        let entry = entries.get_mut(&(token, role))?;
        entry.neglect = Some(0);
        Some(entry.connection().cloned())
    }

    /// The comm that a caller's card names. The first caller makes it, and only that one's
    /// process may add flows to it.
    pub fn find_or_make(&self, caller: &Card, runtime: &Runtime) -> Option<Arc<Connection>> {
        let mut entries = lock(&self.0);
        let entry = entries.get_mut(&(caller.token, caller.role.opposite()))?;
        if let Stage::Listening(terms) = &entry.stage {
            entry.stage = Stage::Connected(Connection::new(runtime, terms.clone(), caller.clone()));
        }
        entry.connection().filter(|connection| connection.peer.addresses == caller.addresses).cloned()
    }

    pub fn stop_listening(&self, token: Token) {
        let mut entries = lock(&self.0);
        let key = (token, Role::Receiver);
        if entries.get(&key).is_some_and(|entry| !entry.abandon()) {
            entries.remove(&key);
        }
    }

    /// Reaps the half-made comms that an abort left in a context.
    pub fn abandon(&self, context: u64) {
        lock(&self.0).retain(|_, entry| entry.context() != context || entry.abandon());
    }

    pub fn connections(&self) -> Vec<Arc<Connection>> {
        lock(&self.0).values().filter_map(Entry::connection).cloned().collect()
    }

    /// Reaps neglected comms, and removes and returns those that have ended.
    pub fn sweep(&self) -> Vec<Arc<Connection>> {
        let mut ended = Vec::new();
        lock(&self.0).retain(|_, entry| {
            entry.neglect = entry.neglect.map(|sweeps| sweeps.saturating_add(1));
            if entry.neglect == Some(ABANDONED_AFTER_SWEEPS) && !entry.abandon() {
                return false;
            }
            let has_ended = |it: &&Arc<Connection>| {
                it.closed.load(Relaxed) && it.link.inspect(Endpoint::is_over) != Some(false)
            };
            entry.connection().filter(has_ended).map(|connection| ended.push(connection.clone())).is_none()
        });
        ended
    }
}
