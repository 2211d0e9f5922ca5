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
use crate::protocol::Role;
use crate::protocol::handle::{HANDLE_BYTES, Handle, Nonce, Token, Trailer};

/// `accept` fails after this long without a descriptor, by when other comms have shed theirs.
const ACCEPT_SHORTAGE_LIMIT: Duration = Duration::from_secs(5);
/// In a listen's handle.
const READS_NONCES: Nonce = 1;

/// NCCL never closes the listens of an aborted communicator, so one must not keep a finalized
/// context, and with it the listening sockets, alive.
pub(crate) struct Listener {
    context: Weak<Context>,
    /// A legacy context has no `finalize`, and must outlast another `init`.
    _legacy: Option<Arc<Context>>,
    token: Token,
}

pub(crate) fn listen(context: &Arc<Context>, device: i32) -> Result<(Listener, [u8; HANDLE_BYTES])> {
    let terms = terms(context, device, Role::Receiver, random()?, READS_NONCES, context.traffic_class)?;
    let (token, handle) = (terms.handle.token, terms.handle.encode_with(&terms.trailer));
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
    let (peer, trailer) = Handle::decode_with_trailer(handle)
        .map_err(|error| Class::Usage.error(format!("cannot use the peer's handle: {error}")))?;
    let directory = &context.runtime.directory;
    let pairing = match directory.connecting(peer.token) {
        Some(pairing) => pairing,
        None => {
            let nonce = if trailer.nonce == 0 { 0 } else { Nonce::from_le_bytes(random()?).max(1) };
            let traffic_class = traffic_class.or(context.traffic_class);
            let terms = terms(context, device, Role::Sender, peer.token, nonce, traffic_class)?;
            directory.dial(terms, peer, &trailer).ok_or_else(|| {
                Class::Usage
                    .error("a handle was used for a second connection, which the peer's release cannot take")
            })?
        }
    };
    context.runtime.reactor.common.try_turn();
    // The peer may have closed its end already. That fails a later send, as it does on NCCL's sockets.
    match pairing.connection.inspect(|endpoint| (endpoint.has_connected(), endpoint.failure())) {
        Some((false, None)) => Ok(None),
        _ if !directory.claim(&pairing) => Ok(None),
        Some((true, _)) => Ok(Some(Comm::new(context.clone(), pairing))),
        outcome => {
            pairing.close();
            let failure = outcome.and_then(|(_, failure)| failure);
            Err(comm::explain(&pairing, failure, "the connection was being made"))
        }
    }
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Class::System.error(format!("cannot draw a token: {error}")))?;
    Ok(bytes)
}

fn terms(
    context: &Context,
    device: i32,
    role: Role,
    token: Token,
    nonce: Nonce,
    traffic_class: Option<u8>,
) -> Result<Terms> {
    context.check_process()?;
    let (device, further) =
        with_devices(|devices| Ok((devices.get(device)?.clone(), devices.further(device))))?;
    let listen = |on: &Interface| context.runtime.acceptor.address(on, &context.runtime.directory.addresses);
    let address = |it: &Netdev| listen(&it.interface).map_err(|error| cannot_listen(context, it, &error));
    let addresses = device.netdevs.iter().map(address).collect::<Result<_>>()?;
    let trailer = Trailer { nonce, further: further.iter().filter_map(|it| listen(it).ok()).collect() };
    let handle = Handle { role, rail: 0, token, addresses, host: context.runtime.host_name.clone() };
    Ok(Terms {
        context: context.id,
        handle,
        trailer,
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
        match runtime.directory.accept(self.token) {
            Some(Some(pairing)) => Ok(Some(Comm::new(context.clone(), pairing))),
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
            None => Err(Class::Usage.error("accept on a listen that was given up")),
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
