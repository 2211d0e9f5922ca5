//! Making comms: `listen`, `connect` and `accept`.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::comm::{self, Comm, remedy};
use super::context::Context;
use super::devices::with_devices;
use super::directory::Terms;
use crate::error::{Class, Error, Result};
use crate::host::interfaces::Interface;
use crate::host::route::Netdev;
use crate::protocol::wire::VERSION as WIRE_VERSION;
use crate::protocol::wire::handle::{HANDLE_BYTES, Handle, HandleError, Token};
use crate::protocol::wire::handshake::{CommId, ListenId, Secret};

/// `accept` fails after this long without a descriptor, by when other comms have shed theirs.
const ACCEPT_SHORTAGE_LIMIT: Duration = Duration::from_secs(5);

/// NCCL never closes the listens of an aborted communicator, so one must not keep a finalized
/// context, and with it the listening sockets, alive.
pub(crate) struct Listener {
    context: Weak<Context>,
    /// A legacy context has no `finalize`, and must outlast another `init`.
    _legacy: Option<Arc<Context>>,
    id: ListenId,
}

pub(crate) fn listen(context: &Arc<Context>, device: i32) -> Result<(Listener, [u8; HANDLE_BYTES])> {
    let terms = terms(context, device, random()?, context.traffic_class)?;
    let (id, handle) = (terms.secret.id, terms.handle.encode());
    context.runtime.directory.listen(terms);
    let legacy = context.communicator.is_none().then(|| context.clone());
    Ok((Listener { context: Arc::downgrade(context), _legacy: legacy, id }, handle))
}

/// Starts or continues a connection; `None` until the peer's process has welcomed it, which
/// does not wait for the peer's `accept`.
pub(crate) fn connect(
    context: &Arc<Context>,
    device: i32,
    handle: &[u8; HANDLE_BYTES],
    traffic_class: Option<u8>,
) -> Result<Option<Arc<Comm>>> {
    context.check_process()?;
    let peer = Handle::decode(handle).map_err(|error| unusable(&context.runtime.host_name, error))?;
    let directory = &context.runtime.directory;
    let pairing = match directory.connecting(peer.token) {
        Some(pairing) => pairing,
        None => {
            let terms = terms(context, device, peer.token, traffic_class.or(context.traffic_class))?;
            check_latencies(&terms.handle, &peer)?;
            directory.dial(terms, CommId::from_le_bytes(random()?), peer)
        }
    };
    context.runtime.engine.run_callers_flows(true);
    // The peer may have closed its end already. That fails a later send, as it does on NCCL's sockets.
    match pairing.connection.inspect(|endpoint| (endpoint.has_connected(), endpoint.failure())) {
        Some((false, None)) => {
            give_way();
            Ok(None)
        }
        _ if !directory.claim(&pairing) => Ok(None),
        Some((true, _)) => Ok(Some(Comm::new(context.clone(), pairing))),
        outcome => {
            pairing.close();
            let failure = outcome.and_then(|(_, failure)| failure);
            Err(comm::explain(&pairing, failure, "the connection was being made"))
        }
    }
}

/// NCCL calls again without pause, perhaps on the one CPU that the supervisor needs for the handshake.
fn give_way() {
    std::thread::yield_now();
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Class::System.error(format!("cannot draw a token: {error}")))?;
    Ok(bytes)
}

fn unusable(own_host: &str, error: HandleError) -> Error {
    Class::Usage.error(match error {
        HandleError::OtherVersion { version, host } => format!(
            "{host} speaks version {version} of Braid's protocol and {own_host} speaks version {WIRE_VERSION} \
             (Braid {}); run the same release on every host",
            crate::VERSION
        ),
        HandleError::Foreign => "the peer's handle is not Braid's; every rank must load Braid".into(),
        HandleError::Malformed => "the peer's handle is damaged".into(),
    })
}

/// Ranks that choose different algorithms hang, and NCCL does not compare what it is told.
fn check_latencies(own: &Handle, peer: &Handle) -> Result<()> {
    if own.latency_us == peer.latency_us {
        return Ok(());
    }
    Err(Class::Usage.error(format!(
        "NCCL_BRAID_LATENCY_US is {} on {} and {} on {}; give every rank the same",
        own.latency_us, own.host, peer.latency_us, peer.host
    )))
}

fn terms(context: &Context, device: i32, token: Token, traffic_class: Option<u8>) -> Result<Terms> {
    context.check_process()?;
    let (device, further) =
        with_devices(|devices| Ok((devices.get(device)?.clone(), devices.further(device))))?;
    let listen = |on: &Interface| context.runtime.acceptor.address(on, &context.runtime.directory.addresses);
    let address = |it: &Netdev| listen(&it.interface).map_err(|error| cannot_listen(context, it, &error));
    let addresses = device.netdevs.iter().map(address).collect::<Result<_>>()?;
    let key = context.runtime.key.as_ref().map_err(|cause| Class::Usage.error(cause))?;
    let handle = Handle {
        token,
        protection: context.protection,
        addresses,
        host: context.runtime.host_name.clone(),
        latency_us: context.runtime.engine.settings.latency_us.unwrap_or(0),
        further: further.iter().filter_map(|it| listen(it).ok()).collect(),
    };
    Ok(Terms {
        context: context.id,
        handle,
        secret: Secret::new(&token, key),
        device: device.name.to_string_lossy().into(),
        netdevs: device.netdevs,
        traffic_class,
    })
}

fn cannot_listen(context: &Context, netdev: &Netdev, error: &std::io::Error) -> Error {
    let range = context.runtime.engine.settings.port_range.as_ref();
    let within =
        range.map(|ports| format!(" within NCCL_BRAID_PORT_RANGE={}-{}", ports.start(), ports.end()));
    let interface = &netdev.interface;
    let place = format!("{} ({}){}", interface.name, interface.address, within.unwrap_or_default());
    Class::System.error(format!("cannot listen on {place}: {error}{}", remedy(error.raw_os_error())))
}

impl Listener {
    /// `None` until the peer has connected, however long that takes.
    pub fn accept(&self) -> Result<Option<Arc<Comm>>> {
        let context = self.context.upgrade().ok_or_else(|| Class::Usage.error("accept after finalize"))?;
        context.check_process()?;
        let runtime = &context.runtime;
        match runtime.directory.accept(self.id) {
            Some(Some(pairing)) => Ok(Some(Comm::new(context.clone(), pairing))),
            Some(None) => {
                give_way();
                match runtime.acceptor.shortage(ACCEPT_SHORTAGE_LIMIT) {
                    Some(error) => Err(Class::System.error(format!(
                        "cannot accept a connection: {error}{}",
                        remedy(error.raw_os_error())
                    ))),
                    None => Ok(None),
                }
            }
            None => Err(Class::Usage.error("accept on a listen that was given up")),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(context) = self.context.upgrade().filter(|context| context.check_process().is_ok()) {
            context.runtime.directory.stop_listening(self.id);
        }
    }
}
