//! One flow's TCP socket: its options, and what the kernel knows about it.

use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use socket2::{Domain, TcpKeepalive, Type};

use super::descriptor::Descriptor;
use crate::host::route::{Binding, Reach, Route};
use crate::protocol::Loss;

/// Keep-alive probes show whether a quiet peer is still there. They come this many times in a
/// timeout, within the bounds below.
const KEEPALIVES_PER_TIMEOUT: u64 = 16;
const KEEPALIVE_SECONDS: (u64, u64) = (1, 5);
/// A flow that misses this many is closed by the kernel, and replaced when it is next needed.
const KEEPALIVE_MISSES: u32 = 6;
/// One unanswered probe may merely be on its way.
const MISSED_PROBES: u8 = 2;
/// TCP has retried for over a second by this many timeouts in a row.
const STUCK_RETRANSMITS: u8 = 3;
/// The IP and TCP headers, which a packet has beside its segment.
const HEADERS_V4: u16 = 40;
const HEADERS_V6: u16 = 60;
/// Linux 6.15's `TCP_RTO_MAX_MS`, and the least that it takes. It keeps retransmissions and window
/// probes from backing off for minutes, which would hide both an outage and its end.
const TCP_RTO_MAX_MS: c_int = 44;
const LONGEST_BACKOFF_MS: c_int = 1000;
const SO_INCOMING_NAPI_ID: c_int = 56;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub timeout: Option<Duration>,
    /// The IP header's traffic class byte, whose upper six bits are the DSCP.
    pub traffic_class: Option<u8>,
}

#[derive(Debug)]
pub struct Socket {
    inner: Descriptor<socket2::Socket>,
}

pub fn tcp(address: SocketAddr) -> io::Result<Descriptor<socket2::Socket>> {
    Descriptor::open(|| socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None))
}

impl Socket {
    /// Starts to connect, from a new source port.
    pub fn dial(route: &Route, options: Options, packet_limit: Option<u16>) -> io::Result<Self> {
        let socket = Self::adopt(tcp(route.remote)?, options)?;
        if let Some(limit) = packet_limit {
            let headers = if route.remote.is_ipv4() { HEADERS_V4 } else { HEADERS_V6 };
            socket.inner.set_tcp_mss((limit - headers).into())?;
        }
        let interface = &route.local.interface;
        if route.binding == Binding::Device {
            // Before Linux 5.7 this needs a privilege; the source address then has to do.
            let _ = socket.inner.bind_device(Some(interface.device().as_bytes()));
        }
        if route.binding != Binding::None {
            // Leaves the choice of port to `connect`, which can reuse one for each destination.
            let _ = set_option(&*socket.inner, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            let source = interface.scoped(SocketAddr::new(interface.address, 0));
            socket.inner.bind(&source.into())?;
        }
        match socket.inner.connect(&route.remote.into()) {
            // With a route and a source address, this means that every port is in use.
            Err(error)
                if error.raw_os_error() == Some(libc::EADDRNOTAVAIL) && route.reach < Reach::NoRoute =>
            {
                Err(io::Error::from_raw_os_error(libc::EADDRINUSE))
            }
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    }

    pub fn adopt(inner: Descriptor<socket2::Socket>, options: Options) -> io::Result<Self> {
        inner.set_tcp_nodelay(true)?;
        let seconds = options.timeout.map_or(u64::MAX, |timeout| timeout.as_secs() / KEEPALIVES_PER_TIMEOUT);
        let gap = Duration::from_secs(seconds.clamp(KEEPALIVE_SECONDS.0, KEEPALIVE_SECONDS.1));
        inner.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(gap).with_interval(gap).with_retries(KEEPALIVE_MISSES),
        )?;
        // Older kernels lack the option, and each family only one of the next two.
        let _ = set_option(&*inner, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, LONGEST_BACKOFF_MS);
        if let Some(class) = options.traffic_class {
            let _ = inner.set_tos_v4(class.into());
            let _ = inner.set_tclass_v6(class.into());
        }
        Ok(Self { inner })
    }

    pub fn raw(&self) -> RawFd {
        self.inner.raw()
    }

    /// Reads the option back, since a sandbox's kernel may accept one that it does not know.
    pub fn enable_zero_copy(&self) -> bool {
        set_option(&*self.inner, libc::SOL_SOCKET, libc::SO_ZEROCOPY, 1).is_ok()
            // SAFETY: any bytes are a valid integer.
            && unsafe { self.option::<c_int>(libc::SOL_SOCKET, libc::SO_ZEROCOPY) } == Some(1)
    }

    /// Replaces a congestion control that takes every loss for congestion. The host may not allow it.
    pub fn prefer_bbr(&self) {
        let is_loss_based = |name: Vec<u8>| name.starts_with(b"cubic") || name.starts_with(b"reno");
        if self.inner.tcp_congestion().is_ok_and(is_loss_based) {
            let _ = self.inner.set_tcp_congestion(b"bbr");
        }
    }

    /// Resets the connection and drops what is unsent, but keeps the socket and its notifications.
    pub fn disconnect(&self) {
        let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; _] };
        // SAFETY: the kernel reads that many bytes of `nowhere`.
        unsafe { libc::connect(self.raw(), &raw const nowhere, size_of_val(&nowhere) as libc::socklen_t) };
    }

    /// Makes the close a reset, which drops unsent bytes and leaves no port in `TIME_WAIT`.
    pub fn discard_on_close(&self) {
        // It cannot fail on a TCP socket.
        let _ = self.inner.set_linger(Some(Duration::ZERO));
    }

    /// See [`Host::silence`](crate::protocol::Host::silence).
    pub fn silence(&self) -> Option<Duration> {
        let info = self.info()?;
        let last_answer = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        // The peer's packets may arrive while ours do not.
        let retried = if info.tcpi_retransmits >= STUCK_RETRANSMITS { info.tcpi_retransmits } else { 0 };
        let stuck = Duration::from_micros(info.tcpi_rto.into()) * retried.into() / 2;
        (info.tcpi_unacked > 0 || info.tcpi_probes >= MISSED_PROBES)
            .then(|| Duration::from_millis(last_answer.into()).max(stuck))
    }

    /// The last ICMP error. If this takes the error that ended the flow, a read finds the stream's end.
    pub fn take_path_error(&self) -> Option<i32> {
        self.inner.take_error().ok()??.raw_os_error().filter(|&errno| is_about_the_path(errno))
    }

    pub fn path_mtu(&self) -> Option<u32> {
        self.info().map(|info| info.tcpi_pmtu).filter(|&mtu| mtu > 0)
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.inner.peer_addr().ok()?.as_socket()
    }

    /// `None` until TCP has connected, and before Linux 4.6.
    pub fn min_round_trip(&self) -> Option<Duration> {
        let micros =
            self.info().map(|info| info.tcpi_min_rtt).filter(|micros| (1..u32::MAX).contains(micros));
        micros.map(|micros| Duration::from_micros(micros.into()))
    }

    pub fn has_retransmitted(&self) -> bool {
        self.info().is_some_and(|info| info.tcpi_total_retrans > 0)
    }

    pub fn round_trip(&self) -> Duration {
        Duration::from_micros(self.info().map_or(0, |info| info.tcpi_rtt.into()))
    }

    /// The CPU that handles this flow's incoming packets.
    pub fn incoming_cpu(&self) -> Option<usize> {
        self.inner.cpu_affinity().ok()
    }

    /// Names the receive queue: by its NAPI instance, or else by the CPU that serves it.
    pub fn receive_queue(&self) -> u32 {
        // SAFETY: any bytes are a valid integer.
        let napi = unsafe { self.option::<u32>(libc::SOL_SOCKET, SO_INCOMING_NAPI_ID) };
        napi.filter(|&id| id != 0).or_else(|| self.incoming_cpu().map(|cpu| cpu as u32)).unwrap_or(0)
    }

    fn info(&self) -> Option<libc::tcp_info> {
        // SAFETY: the structure holds only integers.
        unsafe { self.option(libc::IPPROTO_TCP, libc::TCP_INFO) }
    }

    /// # Safety
    /// Any bytes, zeros included, must be a valid `T`.
    unsafe fn option<T>(&self, level: c_int, name: c_int) -> Option<T> {
        let mut value = std::mem::MaybeUninit::<T>::zeroed();
        let mut size = size_of::<T>() as libc::socklen_t;
        // SAFETY: the kernel writes at most `size` bytes.
        let status =
            unsafe { libc::getsockopt(self.raw(), level, name, value.as_mut_ptr().cast(), &raw mut size) };
        // SAFETY: by this function's contract.
        (status == 0).then(|| unsafe { value.assume_init() })
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

pub fn set_option(socket: &impl AsRawFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let size = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the kernel reads `size` bytes of `value`.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), size) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Whether a transfer's error tells of the path, as those from ICMP messages do.
pub fn is_about_the_path(errno: i32) -> bool {
    use libc::{
        EACCES, ECONNREFUSED, EHOSTDOWN, EHOSTUNREACH, ENETUNREACH, ENONET, ENOPROTOOPT, EPERM, EPROTO,
    };
    [EACCES, ECONNREFUSED, EHOSTDOWN, EHOSTUNREACH, ENETUNREACH, ENONET, ENOPROTOOPT, EPERM, EPROTO]
        .contains(&errno)
}

/// Whose fault an error is.
pub fn loss(error: &io::Error) -> Loss {
    match error.raw_os_error() {
        Some(libc::ECONNREFUSED) => Loss::Refused,
        Some(
            errno @ (libc::EMFILE
            | libc::ENFILE
            | libc::ENOBUFS
            | libc::ENOMEM
            | libc::ENOSPC
            | libc::EADDRINUSE),
        ) => Loss::Exhausted(errno),
        _ => Loss::Broken,
    }
}
