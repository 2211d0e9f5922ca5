//! Finds a comm by its token, from `listen` or the first `connect` until its farewell is over.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::host::interfaces::Interface;
use crate::host::route::{Netdev, Planner};
use crate::host::routing_table::next_hop;
use crate::io::connection::{Connection, Ends};
use crate::io::reactor::Reactor;
use crate::protocol::handle::{Handle, Nonce, Token, Trailer};
use crate::protocol::{Endpoint, Role};
use crate::sync::lock;

/// NCCL retries `connect` and `accept` without pause, so after this many sweeps without a call it
/// has aborted. Sweeps are counted, not seconds, because a paused process makes neither.
const ABANDONED_AFTER_SWEEPS: u32 = 120;
/// Comms that may wait for one listen's `accept`. NCCL itself makes one.
const BACKLOG: usize = 128;

/// This side of a comm, as known before there is a peer.
#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub context: u64,
    pub handle: Handle,
    pub trailer: Trailer,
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
    closed: AtomicBool,
}

impl Pairing {
    fn new(directory: &Directory, terms: Terms, peer: Handle, peers_trailer: &Trailer) -> Arc<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let planner = Planner { all: &directory.addresses, next_hop };
        let verb = if terms.handle.role == Role::Sender { "sending to" } else { "receiving from" };
        let ends = Ends {
            handle: terms.handle.clone(),
            trailer: terms.trailer.clone(),
            rails: planner.rails(&terms.netdevs, &peer.addresses, &peers_trailer.further),
            label: format!("{verb} {} ({}) on {}", peer.host, peer.addresses[0], terms.device),
            traffic_class: terms.traffic_class,
        };
        let (serial, connection) = (SERIAL.fetch_add(1, Relaxed), directory.reactor.connection(ends));
        Arc::new(Self { serial, terms, peer, connection, closed: false.into() })
    }

    pub fn close(&self) {
        self.connection.close();
        self.closed.store(true, Relaxed);
    }
}

struct Listen {
    terms: Terms,
    waiting: VecDeque<Arc<Pairing>>,
    /// A late flow of a comm that has ended must not make another.
    seen: HashSet<Nonce>,
    /// Sweeps since an `accept` last found nobody; `None` if NCCL is not waiting for one.
    neglect: Option<u32>,
}

/// A sender that `connect` has yet to return.
struct Connect {
    pairing: Arc<Pairing>,
    neglect: u32,
}

#[derive(Default)]
struct Tables {
    listens: HashMap<Token, Listen>,
    connects: HashMap<Token, Connect>,
    /// Keyed by role too, since both ends of a comm may be in one process.
    pairings: HashMap<(Token, Nonce, Role), Arc<Pairing>>,
}

impl Tables {
    /// Closes the comms that NCCL does not hold, of the listens and connects that it has given up.
    fn abandon(&mut self, is_given_up: impl Fn(&Terms, u32) -> bool) {
        for (_, listen) in self.listens.extract_if(|_, it| is_given_up(&it.terms, it.neglect.unwrap_or(0))) {
            listen.waiting.iter().for_each(|pairing| pairing.close());
        }
        for (_, connect) in self.connects.extract_if(|_, it| is_given_up(&it.pairing.terms, it.neglect)) {
            connect.pairing.close();
        }
    }
}

pub(crate) struct Directory {
    tables: Mutex<Tables>,
    reactor: Arc<Reactor>,
    /// Every address of this host.
    pub addresses: Vec<Interface>,
}

impl Directory {
    pub fn new(reactor: Arc<Reactor>, addresses: Vec<Interface>) -> Self {
        Self { tables: Mutex::default(), reactor, addresses }
    }

    pub fn listen(&self, terms: Terms) {
        let listen = Listen { terms, waiting: VecDeque::new(), seen: HashSet::new(), neglect: None };
        lock(&self.tables).listens.insert(listen.terms.handle.token, listen);
    }

    /// `None` if the listen was given up, and `Some(None)` while no peer has come.
    pub fn accept(&self, token: Token) -> Option<Option<Arc<Pairing>>> {
        let mut tables = lock(&self.tables);
        let listen = tables.listens.get_mut(&token)?;
        listen.neglect = listen.waiting.is_empty().then_some(0);
        Some(listen.waiting.pop_front())
    }

    pub fn stop_listening(&self, token: Token) {
        let listen = lock(&self.tables).listens.remove(&token);
        listen.iter().flat_map(|listen| &listen.waiting).for_each(|pairing| pairing.close());
    }

    /// `None` if the handle is used up, as one of release 0.1.0 is by its first comm.
    pub fn dial(&self, terms: Terms, peer: Handle, peers_trailer: &Trailer) -> Option<Arc<Pairing>> {
        let (token, nonce) = (terms.handle.token, terms.trailer.nonce);
        // Made under the lock, so that the peer cannot call back before the comm is listed.
        let mut tables = lock(&self.tables);
        if let Some(connect) = tables.connects.get(&token) {
            return Some(connect.pairing.clone());
        }
        if tables.pairings.contains_key(&(token, nonce, Role::Sender)) {
            return None;
        }
        let pairing = Pairing::new(self, terms, peer, peers_trailer);
        tables.pairings.insert((token, nonce, Role::Sender), pairing.clone());
        tables.connects.insert(token, Connect { pairing: pairing.clone(), neglect: 0 });
        Some(pairing)
    }

    /// The sender that an earlier `connect` began, which NCCL still wants.
    pub fn connecting(&self, token: Token) -> Option<Arc<Pairing>> {
        let mut tables = lock(&self.tables);
        let connect = tables.connects.get_mut(&token)?;
        connect.neglect = 0;
        Some(connect.pairing.clone())
    }

    /// Returns whether the caller is the one to hand this sender, or its failure, to NCCL.
    pub fn claim(&self, pairing: &Pairing) -> bool {
        let (mut tables, token) = (lock(&self.tables), &pairing.terms.handle.token);
        tables.connects.get(token).is_some_and(|it| it.pairing.serial == pairing.serial)
            && tables.connects.remove(token).is_some()
    }

    /// The comm that a caller's handle names. The first caller makes it, and only that one's
    /// process may add flows to it.
    pub fn find_or_make(&self, caller: &Handle, trailer: &Trailer) -> Option<Arc<Pairing>> {
        let Tables { listens, pairings, .. } = &mut *lock(&self.tables);
        let key = (caller.token, trailer.nonce, caller.role.opposite());
        if let Some(listen) = listens.get_mut(&caller.token)
            && caller.role == Role::Sender
            && listen.waiting.len() < BACKLOG
            && listen.seen.insert(trailer.nonce)
        {
            let mut terms = listen.terms.clone();
            terms.trailer.nonce = trailer.nonce;
            let pairing = Pairing::new(self, terms, caller.clone(), trailer);
            listen.waiting.push_back(pairing.clone());
            pairings.insert(key, pairing);
        }
        pairings.get(&key).filter(|pairing| pairing.peer.addresses == caller.addresses).cloned()
    }

    /// Reaps the half-made comms that an abort left in a context.
    pub fn abandon(&self, context: u64) {
        lock(&self.tables).abandon(|terms, _| terms.context == context);
    }

    pub fn pairings(&self) -> Vec<Arc<Pairing>> {
        lock(&self.tables).pairings.values().cloned().collect()
    }

    /// Reaps neglected comms, and removes and returns those that have ended.
    pub fn sweep(&self) -> Vec<Arc<Pairing>> {
        let mut tables = lock(&self.tables);
        tables.listens.values_mut().flat_map(|listen| &mut listen.neglect).for_each(|sweeps| *sweeps += 1);
        tables.connects.values_mut().for_each(|connect| connect.neglect += 1);
        tables.abandon(|_, sweeps| sweeps >= ABANDONED_AFTER_SWEEPS);
        let has_ended =
            |it: &Pairing| it.closed.load(Relaxed) && it.connection.inspect(Endpoint::is_over) != Some(false);
        tables.pairings.extract_if(|_, pairing| has_ended(pairing)).map(|(_, pairing)| pairing).collect()
    }
}
