//! One flow's TCP socket: its options, and what the kernel knows about it.

use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::LazyLock;
use std::time::Duration;

use nix::sys::utsname::uname;
use socket2::{Domain, TcpKeepalive, Type};

use super::descriptor::Descriptor;

/// Keep-alive probes show whether a quiet peer is still there. They come this many times in a
/// timeout, within the bounds below.
const KEEPALIVES_PER_TIMEOUT: u64 = 16;
const KEEPALIVE_SECONDS: (u64, u64) = (1, 5);
/// A flow that misses this many is closed by the kernel, and replaced when it is next needed.
const KEEPALIVE_MISSES: u32 = 6;
/// On an earlier Linux, a window that closes below `SO_RCVLOWAT` may never wake the reader.
const FIRST_SOUND_LOW_WATER: (u32, u32) = (5, 12);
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
    pub fn adopt(inner: Descriptor<socket2::Socket>, options: Options) -> io::Result<Self> {
        inner.set_tcp_nodelay(true)?;
        let seconds = options.timeout.map_or(u64::MAX, |timeout| timeout.as_secs() / KEEPALIVES_PER_TIMEOUT);
        let gap = Duration::from_secs(seconds.clamp(KEEPALIVE_SECONDS.0, KEEPALIVE_SECONDS.1));
        inner.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(gap).with_interval(gap).with_retries(KEEPALIVE_MISSES),
        )?;
        // Each family has only one of these.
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

    /// Returns whether the socket is now rid of a loss-based congestion control, which the host may not allow.
    pub fn prefer_bbr(&self) -> bool {
        !is_loss_based(&self.inner) || self.inner.set_tcp_congestion(b"bbr").is_ok()
    }

    /// Bytes that were written and that TCP has yet to send. A sandbox's kernel may not say.
    pub fn unsent(&self) -> usize {
        let mut bytes: c_int = 0;
        // SAFETY: the request writes one integer.
        unsafe { libc::ioctl(self.raw(), libc::SIOCOUTQNSD as _, &raw mut bytes) };
        bytes.try_into().unwrap_or(0)
    }

    /// Makes the socket count as writable only when nothing is unsent, or again whenever it has room.
    pub fn report_drain(&self, is_wanted: bool) {
        // Where the option is missing, the socket is only reported early.
        let _ = set_option(&*self.inner, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, is_wanted.into());
    }

    /// Makes the socket count as readable only when it holds this many bytes, can take no more, or has ended.
    /// Where the kernel cannot promise that, the socket is only reported early.
    pub fn set_receive_low_water(&self, bytes: usize) {
        static IS_SOUND: LazyLock<bool> = LazyLock::new(|| {
            uname().is_ok_and(|it| version(&it.release().to_string_lossy()) >= Some(FIRST_SOUND_LOW_WATER))
        });
        if *IS_SOUND {
            let _ = set_option(&*self.inner, libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes as c_int);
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

    /// The last ICMP error. If this takes the error that ended the flow, a read finds the stream's end.
    pub fn take_path_error(&self) -> Option<i32> {
        self.inner.take_error().ok()??.raw_os_error().filter(|&errno| is_about_the_path(errno))
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.inner.peer_addr().ok()?.as_socket()
    }

    pub fn round_trip(&self) -> Duration {
        Duration::from_micros(self.info().map_or(0, |info| info.tcpi_rtt.into()))
    }

    /// Names the receive queue: by its NAPI instance, or else by the CPU that serves it.
    pub fn receive_queue(&self) -> u32 {
        // SAFETY: any bytes are a valid integer.
        let napi = unsafe { self.option::<u32>(libc::SOL_SOCKET, SO_INCOMING_NAPI_ID) };
        napi.filter(|&id| id != 0)
            .or_else(|| self.inner.cpu_affinity().ok().map(|cpu| cpu as u32))
            .unwrap_or(0)
    }

    pub fn info(&self) -> Option<libc::tcp_info> {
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

impl std::ops::Deref for Socket {
    type Target = socket2::Socket;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

/// Whether its congestion control takes every loss for congestion.
pub fn is_loss_based(socket: &socket2::Socket) -> bool {
    socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"cubic") || name.starts_with(b"reno"))
}

pub fn set_option(socket: &impl AsRawFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let size = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the kernel reads `size` bytes of `value`.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), size) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The major and minor number of a release such as "5.15.0-1054-gke".
fn version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map(str::parse);
    numbers.next()?.ok().zip(numbers.next()?.ok())
}

/// Whether a transfer's error tells of the path, as those from ICMP messages do.
pub fn is_about_the_path(errno: i32) -> bool {
    use libc::{
        EACCES, ECONNREFUSED, EHOSTDOWN, EHOSTUNREACH, ENETUNREACH, ENONET, ENOPROTOOPT, EPERM, EPROTO,
    };
    [EACCES, ECONNREFUSED, EHOSTDOWN, EHOSTUNREACH, ENETUNREACH, ENONET, ENOPROTOOPT, EPERM, EPROTO]
        .contains(&errno)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_low_water_mark_is_kept_from_the_kernels_that_could_hang_on_it() {
        let is_sound = |release| version(release) >= Some(FIRST_SOUND_LOW_WATER);
        assert!(["5.12.0", "5.15.0-1054-gke", "6.1+", "10.0-rc1"].into_iter().all(is_sound));
        assert!(
            !["3.10.0-1160.el7.x86_64", "4.4.0", "5.4.0-216-generic", "5.11", ""].into_iter().any(is_sound)
        );
    }
}
