//! Making comms: `listen`, `connect` and `accept`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::comm::{self, Comm, remedy};
use super::context::Context;
use super::devices::devices;
use super::directory::Terms;
use crate::error::{Class, Error, Result};
use crate::host::route::Netdev;
use crate::protocol::Role;
use crate::protocol::handle::{HANDLE_BYTES, Handle, Token};

/// `accept` fails after this long without a descriptor, by when other comms have shed theirs.
const ACCEPT_SHORTAGE_LIMIT: Duration = Duration::from_secs(5);

/// NCCL never closes the listens of an aborted communicator, so one must not keep a finalized
/// context, and with it the listening sockets, alive.
pub(crate) struct Listener {
    context: Weak<Context>,
    /// A legacy context has no `finalize`, and must outlast another `init`.
    _legacy: Option<Arc<Context>>,
    token: Token,
}

pub(crate) fn listen(context: &Arc<Context>, device: i32) -> Result<(Listener, [u8; HANDLE_BYTES])> {
    let mut token = Token::default();
    getrandom::fill(&mut token)
        .map_err(|error| Class::System.error(format!("cannot draw a token: {error}")))?;
    let terms = terms(context, device, Role::Receiver, token, context.traffic_class)?;
    let handle = terms.handle.encode();
    context.runtime.directory.listen(terms);
    let legacy = context.communicator.is_none().then(|| context.clone());
    Ok((Listener { context: Arc::downgrade(context), _legacy: legacy, token }, handle))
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
    let peer = Handle::decode(handle)
        .map_err(|error| Class::Usage.error(format!("cannot use the peer's handle: {error}")))?;
    let pairing = match context.runtime.directory.poll(peer.token, Role::Sender).flatten() {
        Some(pairing) => pairing,
        None => {
            let terms =
                terms(context, device, Role::Sender, peer.token, traffic_class.or(context.traffic_class))?;
            context.runtime.directory.dial(terms, peer)
        }
    };
    if pairing.claimed.load(Relaxed) {
        return Err(
            Class::Usage.error("a handle was used for a second connection; each needs its own listen")
        );
    }
    context.runtime.reactor.common.try_turn();
    match pairing.connection.inspect(|endpoint| (endpoint.is_connected(), endpoint.failure())) {
        Some((true, _)) => Ok(Some(Comm::new(context.clone(), pairing))),
        Some((false, None)) => Ok(None),
        outcome => {
            pairing.close();
            Err(comm::explain(
                &pairing,
                outcome.and_then(|(_, failure)| failure),
                "the connection was being made",
            ))
        }
    }
}

fn terms(
    context: &Context,
    device: i32,
    role: Role,
    token: Token,
    traffic_class: Option<u8>,
) -> Result<Terms> {
    context.check_process()?;
    let device = devices().get(device)?.clone();
    let address = |netdev: &Netdev| {
        context
            .runtime
            .acceptor
            .address(&netdev.interface, &context.runtime.directory.addresses)
            .map_err(|error| cannot_listen(context, netdev, &error))
    };
    let addresses = device.netdevs.iter().map(address).collect::<Result<_>>()?;
    let handle = Handle { role, rail: 0, token, addresses, host: context.runtime.host_name.clone() };
    Ok(Terms {
        context: context.id,
        handle,
        device: device.name.to_string_lossy().into(),
        netdevs: device.netdevs,
        traffic_class,
    })
}

fn cannot_listen(context: &Context, netdev: &Netdev, error: &std::io::Error) -> Error {
    let range = context.runtime.reactor.settings.port_range.as_ref();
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
        match runtime.directory.poll(self.token, Role::Receiver) {
            Some(Some(pairing)) if !pairing.claimed.load(Relaxed) => {
                Ok(Some(Comm::new(context.clone(), pairing)))
            }
            Some(None) => {
                runtime.acceptor.try_turn(&**runtime);
                runtime.reactor.common.try_turn();
                match runtime.acceptor.shortage(ACCEPT_SHORTAGE_LIMIT) {
                    Some(error) => Err(Class::System.error(format!(
                        "cannot accept a connection: {error}{}",
                        remedy(error.raw_os_error())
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
