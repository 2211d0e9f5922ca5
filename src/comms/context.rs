//! One communicator's use of the plugin: making its comms, and its summary at the end.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::comm::{self, Comm};
use super::directory::{Connection, Terms};
use super::runtime::Runtime;
use super::{lifecycle, monitor};
use crate::error::{Class, Error, Result};
use crate::io::route::Port;
use crate::log;
use crate::protocol::Role;
use crate::protocol::card::{CARD_BYTES, Card, Token};
use crate::stats::Counters;
use crate::sync::lock;

/// `accept` fails after this long without a descriptor, by when other comms have shed theirs.
const ACCEPT_SHORTAGE_LIMIT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Ledger {
    open: usize,
    closed: usize,
    sent: Counters,
    received: Counters,
}

pub(crate) struct Context {
    pub id: u64,
    pub runtime: Arc<Runtime>,
    /// NCCL's name for the communicator; `None` in ABIs that have one context for all.
    communicator: Option<u64>,
    traffic_class: Option<u8>,
    ledger: Mutex<Ledger>,
}

/// NCCL never closes the listens of an aborted communicator, so one must not keep a finalized
/// context, and with it the listening sockets, alive.
pub(crate) struct Listener {
    context: Weak<Context>,
    /// A legacy context has no `finalize`, and must outlast another `init`.
    _legacy: Option<Arc<Context>>,
    token: Token,
}

impl Context {
    pub(super) fn new(runtime: Arc<Runtime>, communicator: Option<u64>, traffic_class: Option<u8>) -> Self {
        static ID: AtomicU64 = AtomicU64::new(0);
        Self { id: ID.fetch_add(1, Relaxed), runtime, communicator, traffic_class, ledger: Mutex::default() }
    }

    pub fn listen(self: &Arc<Self>, device: i32) -> Result<(Listener, [u8; CARD_BYTES])> {
        let mut token = Token::default();
        getrandom::fill(&mut token)
            .map_err(|error| Class::System.error(format!("cannot draw a token: {error}")))?;
        let terms = self.terms(device, Role::Receiver, token, self.traffic_class)?;
        let handle = terms.card.encode();
        self.runtime.directory.listen(terms);
        let legacy = self.communicator.is_none().then(|| self.clone());
        Ok((Listener { context: Arc::downgrade(self), _legacy: legacy, token }, handle))
    }

    /// Starts or continues a connection; `None` until the peer's process has welcomed it, which
    /// does not wait for the peer's `accept`.
    pub fn connect(
        self: &Arc<Self>,
        device: i32,
        handle: &[u8; CARD_BYTES],
        traffic_class: Option<u8>,
    ) -> Result<Option<Arc<Comm>>> {
        self.check_process()?;
        let peer = Card::decode(handle)
            .map_err(|error| Class::Usage.error(format!("cannot use the peer's handle: {error}")))?;
        let connection = match self.runtime.directory.poll(peer.token, Role::Sender).flatten() {
            Some(connection) => connection,
            None => {
                let terms =
                    self.terms(device, Role::Sender, peer.token, traffic_class.or(self.traffic_class))?;
                self.runtime.directory.dial(&self.runtime, terms, peer)
            }
        };
        if connection.claimed.load(Relaxed) {
            return Err(
                Class::Usage.error("a handle was used for a second connection; each needs its own listen")
            );
        }
        self.runtime.reactor.turn_common_lane();
        match connection.link.inspect(|endpoint| (endpoint.is_connected(), endpoint.failure())) {
            Some((true, _)) => Ok(Some(self.claim(connection))),
            Some((false, None)) => Ok(None),
            outcome => {
                connection.close();
                Err(comm::explain(
                    &connection,
                    outcome.and_then(|(_, failure)| failure),
                    "the connection was being made",
                ))
            }
        }
    }

    fn terms(&self, device: i32, role: Role, token: Token, traffic_class: Option<u8>) -> Result<Terms> {
        self.check_process()?;
        let device = lifecycle::with_devices(|devices| devices.get(device).cloned())?;
        let address = |port: &Port| {
            self.runtime
                .gate
                .address(&port.interface, &self.runtime.addresses)
                .map_err(|error| self.cannot_listen(port, &error))
        };
        let addresses = device.ports.iter().map(address).collect::<Result<_>>()?;
        let card = Card { role, rail: 0, token, addresses, host: self.runtime.host_name.clone() };
        Ok(Terms {
            context: self.id,
            card,
            device: device.name.to_string_lossy().into(),
            ports: device.ports,
            traffic_class,
        })
    }

    fn cannot_listen(&self, port: &Port, error: &std::io::Error) -> Error {
        let range = self.runtime.reactor.settings.port_range.as_ref();
        let within =
            range.map(|ports| format!(" within NCCL_BRAID_PORT_RANGE={}-{}", ports.start(), ports.end()));
        let interface = &port.interface;
        let place = format!("{} ({}){}", interface.name, interface.address, within.unwrap_or_default());
        Class::System
            .error(format!("cannot listen on {place}: {error}{}", comm::remedy(error.raw_os_error())))
    }

    pub(super) fn check_process(&self) -> Result<()> {
        // Silent, since the logger's lock may have been held across the fork.
        if self.runtime.is_inherited() { Err(Class::Usage.silent()) } else { Ok(()) }
    }

    fn claim(self: &Arc<Self>, connection: Arc<Connection>) -> Arc<Comm> {
        connection.claimed.store(true, Relaxed);
        lock(&self.ledger).open += 1;
        Comm::new(self.clone(), connection)
    }

    pub(super) fn handle_closed(&self, connection: &Connection) {
        let mut ledger = lock(&self.ledger);
        let side = if connection.link.role == Role::Sender { &mut ledger.sent } else { &mut ledger.received };
        *side += &monitor::counters(&connection.link);
        (ledger.open, ledger.closed) = (ledger.open - 1, ledger.closed + 1);
        // Without `finalize`, the last close is the nearest thing to a communicator's end.
        if ledger.open == 0 && self.communicator.is_none() {
            self.summarize(&std::mem::take(&mut *ledger));
        }
    }

    pub(super) fn end(&self) {
        self.runtime.directory.abandon(self.id);
        self.summarize(&lock(&self.ledger));
    }

    fn summarize(&self, Ledger { closed, sent, received, .. }: &Ledger) {
        let name = self.communicator.map_or("all communicators".into(), |id| format!("communicator {id:#x}"));
        log::info(&format!(
            "{name} ended: {closed} comms, sent {} bytes, received {} bytes, resent {} bytes, replaced {} flows, \
             waited {:.3} s on the network and {:.3} s on peers",
            sent.bytes,
            received.bytes,
            sent.resent_bytes,
            sent.replacements,
            (sent.network_wait_us + received.network_wait_us) as f64 / 1e6,
            (sent.peer_wait_us + received.peer_wait_us) as f64 / 1e6,
        ));
    }
}

impl Listener {
    /// `None` until the peer has connected, however long that takes.
    pub fn accept(&self) -> Result<Option<Arc<Comm>>> {
        let context = self.context.upgrade().ok_or_else(|| Class::Usage.error("accept after finalize"))?;
        context.check_process()?;
        let runtime = &context.runtime;
        match runtime.directory.poll(self.token, Role::Receiver) {
            Some(Some(connection)) if !connection.claimed.load(Relaxed) => {
                Ok(Some(context.claim(connection)))
            }
            Some(None) => {
                runtime.gate.try_turn(&**runtime);
                runtime.reactor.turn_common_lane();
                match runtime.gate.shortage(ACCEPT_SHORTAGE_LIMIT) {
                    Some(error) => Err(Class::System.error(format!(
                        "cannot accept a connection: {error}{}",
                        comm::remedy(error.raw_os_error())
                    ))),
                    None => Ok(None),
                }
            }
            _ => Err(Class::Usage.error("accept on a listen that has had its connection, or was given up")),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(context) = self.context.upgrade().filter(|context| context.check_process().is_ok()) {
            context.runtime.directory.stop_listening(self.token);
        }
    }
}
