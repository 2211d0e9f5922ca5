//! Opens a flow's socket on a route.

use std::io;
use std::net::SocketAddr;

use crate::host::route::{Binding, Reach, Route};
use crate::protocol::Loss;
use crate::sys::socket::{self, Options, Socket, set_option};

/// The IP and TCP headers, which a packet has beside its segment.
const HEADERS_V4: u16 = 40;
const HEADERS_V6: u16 = 60;

/// Starts to connect, from a new source port.
pub(crate) fn dial(route: &Route, options: Options, packet_limit: Option<u16>) -> io::Result<Socket> {
    let socket = Socket::adopt(socket::tcp(route.remote)?, options)?;
    if let Some(limit) = packet_limit {
        let headers = if route.remote.is_ipv4() { HEADERS_V4 } else { HEADERS_V6 };
        socket.set_tcp_mss((limit - headers).into())?;
    }
    let interface = &route.local.interface;
    if route.binding == Binding::Device {
        // Before Linux 5.7 this needs a privilege; the source address then has to do.
        let _ = socket.bind_device(Some(interface.device().as_bytes()));
    }
    if route.binding != Binding::None {
        // Leaves the choice of port to `connect`, which can reuse one for each destination.
        let _ = set_option(&*socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
        socket.bind(&interface.scoped(SocketAddr::new(interface.address, 0)).into())?;
    }
    match socket.connect(&route.remote.into()) {
        // With a route and a source address, this means that every port is in use.
        Err(error) if error.raw_os_error() == Some(libc::EADDRNOTAVAIL) && route.reach < Reach::NoRoute => {
            Err(io::Error::from_raw_os_error(libc::EADDRINUSE))
        }
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Whose fault an error is.
pub(crate) fn loss(error: &io::Error) -> Loss {
    use libc::{EADDRINUSE, ECONNREFUSED, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};
    match error.raw_os_error() {
        Some(ECONNREFUSED) => Loss::Refused,
        Some(errno @ (EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC | EADDRINUSE)) => Loss::Exhausted(errno),
        _ => Loss::Broken,
    }
}
