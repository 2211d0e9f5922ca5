//! Finds a comm by its token, from `listen` or the first `connect` until its farewell is over.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::host::interfaces::Interface;
use crate::host::route::{self, Netdev};
use crate::io::connection::Connection;
use crate::io::reactor::Reactor;
use crate::protocol::handle::{Handle, Token};
use crate::protocol::{Endpoint, Role};
use crate::sync::lock;

/// NCCL retries `connect` and `accept` without pause, so after this many sweeps without a call it
/// has aborted. Sweeps are counted, not seconds, because a paused process makes neither.
const ABANDONED_AFTER_SWEEPS: u32 = 120;

/// This side of a comm, as known before there is a peer.
#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub context: u64,
    pub handle: Handle,
    pub device: String,
    pub netdevs: Vec<Netdev>,
    pub traffic_class: Option<u8>,
}

/// A connection, and who is at its ends.
pub(crate) struct Pairing {
    pub serial: u64,
    pub terms: Terms,
    pub peer: Handle,
    pub connection: Arc<Connection>,
    /// NCCL holds it as a comm.
    pub claimed: AtomicBool,
    closed: AtomicBool,
}

impl Pairing {
    fn new(directory: &Directory, terms: Terms, peer: Handle) -> Arc<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let routes = route::pair(&terms.netdevs, &peer.addresses, &directory.addresses);
        let connection =
            directory.reactor.connection(terms.handle.clone(), &terms.device, routes, terms.traffic_class);
        let (claimed, closed) = Default::default();
        Arc::new(Self { serial: SERIAL.fetch_add(1, Relaxed), terms, peer, connection, claimed, closed })
    }

    pub fn close(&self) {
        self.connection.close();
        self.closed.store(true, Relaxed);
    }

    /// Such as "sending to gpu-7 (192.0.2.7:41234) on eth0".
    pub fn describe(&self) -> String {
        let verb = if self.connection.role == Role::Sender { "sending to" } else { "receiving from" };
        format!("{verb} {} ({}) on {}", self.peer.host, self.peer.addresses[0], self.terms.device)
    }
}

enum Stage {
    Listening(Terms),
    Connected(Arc<Pairing>),
}

struct Entry {
    stage: Stage,
    /// Sweeps since NCCL last polled a half-made comm; `None` before its first poll.
    neglect: Option<u32>,
}

impl Entry {
    fn pairing(&self) -> Option<&Arc<Pairing>> {
        match &self.stage {
            Stage::Listening(_) => None,
            Stage::Connected(pairing) => Some(pairing),
        }
    }

    fn context(&self) -> u64 {
        match &self.stage {
            Stage::Listening(terms) => terms.context,
            Stage::Connected(pairing) => pairing.terms.context,
        }
    }

    /// Closes a comm that NCCL does not hold. Returns whether its farewell keeps the entry.
    fn abandon(&self) -> bool {
        self.pairing()
            .inspect(|it| {
                if !it.claimed.load(Relaxed) {
                    it.close();
                }
            })
            .is_some()
    }
}

/// Keyed by role too, since both ends of a comm may be in one process.
pub(crate) struct Directory {
    entries: Mutex<HashMap<(Token, Role), Entry>>,
    reactor: Arc<Reactor>,
    /// Every address of this host.
    pub addresses: Vec<Interface>,
}

impl Directory {
    pub fn new(reactor: Arc<Reactor>, addresses: Vec<Interface>) -> Self {
        Self { entries: Mutex::default(), reactor, addresses }
    }

    pub fn listen(&self, terms: Terms) {
        let key = (terms.handle.token, Role::Receiver);
        lock(&self.entries).insert(key, Entry { stage: Stage::Listening(terms), neglect: None });
    }

    pub fn dial(&self, terms: Terms, peer: Handle) -> Arc<Pairing> {
        let key = (terms.handle.token, Role::Sender);
        // Made under the lock, so that the peer cannot call back before the comm is listed.
        let mut entries = lock(&self.entries);
        let pairing = Pairing::new(self, terms, peer);
        entries.insert(key, Entry { stage: Stage::Connected(pairing.clone()), neglect: Some(0) });
        pairing
    }

    /// Notes that NCCL still wants a half-made comm. `None` if it is not listed, and `Some(None)`
    /// while no peer has come.
    pub fn poll(&self, token: Token, role: Role) -> Option<Option<Arc<Pairing>>> {
        let mut entries = lock(&self.entries);
        let entry = entries.get_mut(&(token, role))?;
        entry.neglect = Some(0);
        Some(entry.pairing().cloned())
    }

    /// The comm that a caller's handle names. The first caller makes it, and only that one's
    /// process may add flows to it.
    pub fn find_or_make(&self, caller: &Handle) -> Option<Arc<Pairing>> {
        let mut entries = lock(&self.entries);
        let entry = entries.get_mut(&(caller.token, caller.role.opposite()))?;
        if let Stage::Listening(terms) = &entry.stage {
            entry.stage = Stage::Connected(Pairing::new(self, terms.clone(), caller.clone()));
        }
        entry.pairing().filter(|pairing| pairing.peer.addresses == caller.addresses).cloned()
    }

    pub fn stop_listening(&self, token: Token) {
        let mut entries = lock(&self.entries);
        let key = (token, Role::Receiver);
        if entries.get(&key).is_some_and(|entry| !entry.abandon()) {
            entries.remove(&key);
        }
    }

    /// Reaps the half-made comms that an abort left in a context.
    pub fn abandon(&self, context: u64) {
        lock(&self.entries).retain(|_, entry| entry.context() != context || entry.abandon());
    }

    pub fn pairings(&self) -> Vec<Arc<Pairing>> {
        lock(&self.entries).values().filter_map(Entry::pairing).cloned().collect()
    }

    /// Reaps neglected comms, and removes and returns those that have ended.
    pub fn sweep(&self) -> Vec<Arc<Pairing>> {
        let mut ended = Vec::new();
        lock(&self.entries).retain(|_, entry| {
            entry.neglect = entry.neglect.map(|sweeps| sweeps.saturating_add(1));
            if entry.neglect == Some(ABANDONED_AFTER_SWEEPS) && !entry.abandon() {
                return false;
            }
            let has_ended = |it: &&Arc<Pairing>| {
                it.closed.load(Relaxed) && it.connection.inspect(Endpoint::is_over) != Some(false)
            };
            entry.pairing().filter(has_ended).map(|pairing| ended.push(pairing.clone())).is_none()
        });
        ended
    }
}
