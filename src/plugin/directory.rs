//! Finds a comm by its listen, from `listen` or the first `connect` until its farewell is over.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::engine::Engine;
use crate::engine::connection::Connection;
use crate::engine::link::Ends;
use crate::host::interfaces::Interface;
use crate::host::route::{Netdev, Planner};
use crate::host::routing_table::{has_strict_filter, next_hop};
use crate::protocol::wire::handle::{Handle, Token};
use crate::protocol::wire::handshake::{CommId, HELLO_BYTES, Hello, ListenId, Secret, Welcome};
use crate::protocol::{Endpoint, Role};
use crate::sync::lock;

/// NCCL retries `connect` and `accept` without pause, so after this many sweeps without a call it
/// has aborted. Sweeps are counted, not seconds, because a paused process makes neither.
const ABANDONED_AFTER_SWEEPS: u32 = 120;
/// Comms that may wait for one listen's `accept`. NCCL itself makes one.
const BACKLOG: usize = 128;

/// This side of a comm, as known before there is a peer.
#[derive(Clone)]
pub(crate) struct Terms {
    pub context: u64,
    pub handle: Handle,
    pub secret: Secret,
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
    /// Of the two ends' protections, the comm has the stronger.
    fn new(directory: &Directory, terms: Terms, role: Role, comm: CommId, peer: Handle) -> Arc<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let planner = Planner { all: &directory.addresses, next_hop, has_strict_filter };
        let verb = if role == Role::Sender { "sending to" } else { "receiving from" };
        let ends = Ends {
            role,
            comm,
            handle: Handle {
                protection: terms.handle.protection.max(peer.protection),
                ..terms.handle.clone()
            },
            secret: terms.secret.clone(),
            rails: planner.rails(&terms.netdevs, &peer.addresses, &peer.further),
            label: format!("{verb} {} ({}) on {}", peer.host, peer.addresses[0], terms.device),
            traffic_class: terms.traffic_class,
        };
        let (serial, connection) = (SERIAL.fetch_add(1, Relaxed), directory.engine.connection(ends));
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
    seen: HashSet<CommId>,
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
    listens: HashMap<ListenId, Listen>,
    connects: HashMap<Token, Connect>,
    /// Keyed by role too, since both ends of a comm may be in one process.
    pairings: HashMap<(ListenId, CommId, Role), Arc<Pairing>>,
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
    engine: Arc<Engine>,
    /// Every address of this host.
    pub addresses: Vec<Interface>,
}

impl Directory {
    pub fn new(engine: Arc<Engine>, addresses: Vec<Interface>) -> Self {
        Self { tables: Mutex::default(), engine, addresses }
    }

    pub fn listen(&self, terms: Terms) {
        let listen = Listen { terms, waiting: VecDeque::new(), seen: HashSet::new(), neglect: None };
        lock(&self.tables).listens.insert(listen.terms.secret.id, listen);
    }

    /// `None` if the listen was given up, and `Some(None)` while no peer has come.
    pub fn accept(&self, id: ListenId) -> Option<Option<Arc<Pairing>>> {
        let mut tables = lock(&self.tables);
        let listen = tables.listens.get_mut(&id)?;
        listen.neglect = listen.waiting.is_empty().then_some(0);
        Some(listen.waiting.pop_front())
    }

    pub fn stop_listening(&self, id: ListenId) {
        let listen = lock(&self.tables).listens.remove(&id);
        listen.iter().flat_map(|listen| &listen.waiting).for_each(|pairing| pairing.close());
    }

    pub fn dial(&self, terms: Terms, comm: CommId, peer: Handle) -> Arc<Pairing> {
        let (token, id) = (terms.handle.token, terms.secret.id);
        // Made under the lock, so that the peer cannot call back before the comm is listed.
        let mut tables = lock(&self.tables);
        if let Some(connect) = tables.connects.get(&token) {
            return connect.pairing.clone();
        }
        let pairing = Pairing::new(self, terms, Role::Sender, comm, peer);
        tables.pairings.insert((id, comm, Role::Sender), pairing.clone());
        tables.connects.insert(token, Connect { pairing: pairing.clone(), neglect: 0 });
        pairing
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

    /// The comm that a hello names, if the hello proves its secret. The first caller makes the comm.
    pub fn find_or_make(&self, hello: &Hello, bytes: &[u8; HELLO_BYTES]) -> Result<Arc<Pairing>, Welcome> {
        let Tables { listens, pairings, .. } = &mut *lock(&self.tables);
        let (caller, key) = (&hello.handle, (hello.handle.token, hello.comm, hello.role.opposite()));
        let authenticate = |terms: &Terms| terms.secret.admits(bytes).then_some(()).ok_or(Welcome::WrongKey);
        if let Some(pairing) = pairings.get(&key) {
            return authenticate(&pairing.terms).map(|()| pairing.clone());
        }
        let listen = listens.get_mut(&caller.token).ok_or(Welcome::UnknownComm)?;
        authenticate(&listen.terms)?;
        let is_acceptable = hello.role == Role::Sender && caller.protection >= listen.terms.handle.protection;
        if !(is_acceptable && listen.waiting.len() < BACKLOG && listen.seen.insert(hello.comm)) {
            return Err(Welcome::UnknownComm);
        }
        let pairing = Pairing::new(self, listen.terms.clone(), Role::Receiver, hello.comm, caller.clone());
        listen.waiting.push_back(pairing.clone());
        pairings.insert(key, pairing.clone());
        Ok(pairing)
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
