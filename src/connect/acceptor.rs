//! The listeners, and the connections that have not yet said hello.
//!
//! One listener an interface serves every comm for the life of the plugin, so that a flow can be
//! replaced long after NCCL has closed its own listen.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::epoll::EpollEvent;

use super::dial;
use crate::host::interfaces::Interface;
use crate::protocol::wire::MAGIC;
use crate::protocol::wire::handshake::{HELLO_BYTES, Welcome};
use crate::protocol::{Loss, Time};
use crate::sync::{lock, try_lock};
use crate::sys::clock;
use crate::sys::descriptor::Descriptor;
use crate::sys::poller::Poller;
use crate::sys::socket::{self, set_option};
use crate::telemetry::log;

/// A real peer's hello comes whole in its first packet, so few callers are ever in the middle of one. Past
/// this many the oldest is dropped; a real one dials again.
const MAX_CALLERS: usize = 32;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(5);
/// The kernel cuts this to `net.core.somaxconn`.
const BACKLOG: i32 = 16384;
/// Connections taken in one turn, so that a flood cannot keep the thread from its other work.
const ACCEPTS_PER_TURN: usize = 64;
/// How long the listeners rest when the process is out of descriptors.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(50);
/// Failures to accept further apart than this are not one shortage.
const SHORTAGE_GAP: Duration = Duration::from_secs(1);

pub(crate) type Stream = Descriptor<socket2::Socket>;

/// Decides which callers join a comm.
pub(crate) trait Admit {
    /// Takes a connection whose hello names a comm, or says what is wrong with the caller.
    fn admit(&self, hello: &[u8; HELLO_BYTES], stream: Stream) -> Result<(), &'static str>;
    /// The process has run out of descriptors.
    fn handle_shortage(&self);
}

struct Caller {
    stream: Stream,
    hello: [u8; HELLO_BYTES],
    read: usize,
    deadline: Time,
}

#[derive(Clone, Copy)]
struct Shortage {
    errno: i32,
    since: Time,
    latest: Time,
}

#[derive(Default)]
struct State {
    listeners: Vec<Stream>,
    addresses: Vec<(Interface, SocketAddr)>,
    callers: VecDeque<Caller>,
    shortage: Option<Shortage>,
}

pub(crate) struct Acceptor {
    ports: RangeInclusive<u16>,
    poller: Poller,
    state: Mutex<State>,
    refused: AtomicU64,
}

impl Acceptor {
    /// With no range of `ports`, the kernel chooses.
    pub fn new(ports: Option<RangeInclusive<u16>>) -> io::Result<Self> {
        Ok(Self {
            ports: ports.unwrap_or(0..=0),
            poller: Poller::new()?,
            state: Mutex::default(),
            refused: AtomicU64::new(0),
        })
    }

    /// Where an interface listens, opening its listener on first use. `all` holds the host's addresses.
    pub fn address(&self, interface: &Interface, all: &[Interface]) -> io::Result<SocketAddr> {
        let mut state = lock(&self.state);
        if let Some((_, address)) = state.addresses.iter().find(|(known, _)| known == interface) {
            return Ok(*address);
        }
        let ports = self.ports.clone();
        let at = |port| interface.scoped(SocketAddr::new(interface.address, port));
        let mut attempts = ports.map(|port| listen(at(port), |_| Ok(())));
        let listener = attempts
            .find(|attempt| !attempt.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse));
        let listener = listener.unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))?;
        let address = at(listener.local_addr()?.as_socket().map_or(0, |address| address.port()));
        // Where NICs share a subnet the routes would send every answer through the first. A twin
        // bound to the device takes the flows that arrive on it, and answers by it.
        let shared = all
            .iter()
            .any(|other| other.index != interface.index && other.shares_subnet_with(interface.address));
        let bind_twin = |twin: &socket2::Socket| {
            listener.set_reuse_port(true)?;
            twin.set_reuse_port(true)?;
            twin.bind_device(Some(interface.device().as_bytes()))
        };
        let twin = shared.then(|| listen(address, bind_twin).ok()).flatten();
        for listener in [Some(listener), twin].into_iter().flatten() {
            self.poller.add_readable(&*listener)?;
            state.listeners.push(listener);
        }
        state.addresses.push((interface.clone(), address));
        drop(state);
        log::info(&format!("listening on {address} ({})", interface.name));
        Ok(address)
    }

    pub fn refused(&self) -> u64 {
        self.refused.load(Relaxed)
    }

    /// The error with which accepting has been failing for at least `limit`.
    pub fn shortage(&self, limit: Duration) -> Option<io::Error> {
        let shortage = try_lock(&self.state)?.shortage?;
        let lasting =
            shortage.latest >= shortage.since + limit && clock::now() < shortage.latest + SHORTAGE_GAP;
        lasting.then(|| io::Error::from_raw_os_error(shortage.errno))
    }

    /// Returns what to watch until the next turn, and when that must be at the latest.
    pub fn turn(&self, comms: &impl Admit) -> (Option<BorrowedFd<'_>>, Option<Time>) {
        let mut state = lock(&self.state);
        match self.serve(&mut state, comms) {
            Some(paused_until) => (None, Some(paused_until)),
            None => (Some(self.poller.as_fd()), state.callers.front().map(|caller| caller.deadline)),
        }
    }

    /// Returns the end of the pause, if the listeners are resting.
    fn serve(&self, state: &mut State, comms: &impl Admit) -> Option<Time> {
        let now = clock::now();
        let paused =
            |state: &State| state.shortage.map(|it| it.latest + SHORTAGE_PAUSE).filter(|&until| now < until);
        let overdue = state.callers.front().is_some_and(|caller| now >= caller.deadline);
        if paused(state).is_some()
            || (!overdue && self.poller.wait(&mut [EpollEvent::empty()], false).is_empty())
        {
            return paused(state);
        }
        for _ in 0..state.callers.len() {
            let Some(caller) = state.callers.pop_front() else { break };
            self.poller.remove(&*caller.stream);
            self.hear(state, caller, comms, now);
        }
        for index in 0..state.listeners.len() {
            for _ in 0..ACCEPTS_PER_TURN {
                let accept = || {
                    state.listeners[index].accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK).map(|it| it.0)
                };
                match Descriptor::open(accept) {
                    Ok(stream) => {
                        state.shortage = None;
                        let caller =
                            Caller { stream, hello: [0; _], read: 0, deadline: now + HANDSHAKE_DEADLINE };
                        self.hear(state, caller, comms, now);
                    }
                    Err(error) => {
                        if let Loss::Exhausted(errno) = dial::loss(&error) {
                            let ongoing =
                                state.shortage.filter(|shortage| now < shortage.latest + SHORTAGE_GAP);
                            state.shortage = Some(Shortage {
                                errno,
                                since: ongoing.map_or(now, |it| it.since),
                                latest: now,
                            });
                            comms.handle_shortage();
                        }
                        break;
                    }
                }
            }
        }
        paused(state)
    }

    /// Reads no further than the hello: what follows belongs to the comm.
    fn hear(&self, state: &mut State, mut caller: Caller, comms: &impl Admit, now: Time) {
        match (&*caller.stream).read(&mut caller.hello[caller.read..]) {
            Ok(count @ 1..) => caller.read += count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return self.count_refusal("hung up before the end of its handshake"),
        }
        if !MAGIC.starts_with(&caller.hello[..caller.read.min(MAGIC.len())]) {
            self.count_refusal("does not speak Braid's protocol");
        } else if caller.read == HELLO_BYTES {
            if let Err(why) = comms.admit(&caller.hello, caller.stream) {
                self.count_refusal(why);
            }
        } else if now >= caller.deadline || self.poller.add_readable(&*caller.stream).is_err() {
            self.count_refusal("did not finish its handshake");
        } else {
            state.callers.push_back(caller);
            if state.callers.len() > MAX_CALLERS {
                state.callers.drain(..1).for_each(|oldest| self.poller.remove(&*oldest.stream));
                self.count_refusal("did not finish its handshake");
            }
        }
    }

    /// Logs the 1st, the 10th, the 100th and so on, so that a scanner cannot flood the log.
    fn count_refusal(&self, why: &str) {
        let count = self.refused.fetch_add(1, Relaxed) + 1;
        if 10u64.pow(count.ilog10()) == count {
            log::info(&format!("turned away a caller that {why} ({count} so far)"));
        }
    }
}

/// Tells a caller why it is not let in. If that cannot be written, the close will do.
pub(crate) fn turn_away(stream: &impl AsFd, why: Welcome) {
    let _ = socket2::SockRef::from(stream).send_with_flags(&why.refusal(), libc::MSG_NOSIGNAL);
}

fn listen(
    address: SocketAddr,
    prepare: impl FnOnce(&socket2::Socket) -> io::Result<()>,
) -> io::Result<Stream> {
    let listener = socket::tcp(address)?;
    listener.set_reuse_address(true)?;
    prepare(&listener)?;
    // Callers that say nothing stay in the kernel, where they cost no descriptor. A sandbox's
    // kernel may lack the option.
    let _ = set_option(
        &*listener,
        libc::IPPROTO_TCP,
        libc::TCP_DEFER_ACCEPT,
        HANDSHAKE_DEADLINE.as_secs() as i32,
    );
    listener.bind(&address.into())?;
    listener.listen(BACKLOG)?;
    Ok(listener)
}
