//! One rank's line to the others: the roster, exchanges of small values, and a shared end.

use std::io::{self, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};

use super::hub;
use super::launcher::Seat;
pub use super::wire::Member;
use super::wire::{self, HEARTBEAT, Hello, ToHub, ToRank};

/// Ranks that sleep at a barrier often wake on the same core, which spoils the short measurement
/// that follows. An answer that takes longer than this is waiting for a slow rank.
const SPIN_LIMIT: Duration = Duration::from_millis(5);
const REDIAL_DELAY: Duration = Duration::from_millis(20);
/// One dead address of a name must not use up the time of the others.
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// Any path passes segments of this size, so ranks can meet on a network whose MTU is wrong.
const SEGMENT_BYTES: u32 = 536;

pub struct Team {
    pub rank: usize,
    pub members: Vec<Member>,
    to_hub: Arc<Mutex<TcpStream>>,
    inbox: mpsc::Receiver<ToRank>,
}

pub struct Terms {
    /// Describes the work, on which all ranks must agree.
    pub work: String,
    pub timeout: Duration,
    /// Leaves it to another process on the same terminal to say why the run ended.
    pub quiet: bool,
    /// Rank 0's socket, if it is already bound.
    pub listener: Option<TcpListener>,
}

impl Team {
    /// Returns when every rank has come. From then on, the loss of any rank ends this process.
    pub fn join(seat: &Seat, terms: Terms) -> Result<Self> {
        let Terms { work, timeout, quiet, listener } = terms;
        if seat.rank == 0 {
            let listener = listener.map_or_else(|| listen(seat), Ok)?;
            hub::spawn(listener, seat.ranks, work.clone(), timeout)?;
        }
        let stream = dial(seat, timeout)?;
        wire::configure(&stream, timeout)?;
        let hostname = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        let member = Member { rank: seat.rank, hostname, pid: std::process::id() };
        wire::send(&stream, &Hello { member, ranks: seat.ranks, work })?;

        let to_hub = Arc::new(Mutex::new(stream.try_clone()?));
        let (sender, inbox) = mpsc::channel();
        let hub_name = format!("rank 0 (at {}, port {})", seat.host, seat.port);
        thread::spawn(move || {
            // The main thread may be stuck in a plugin, so the process ends from here.
            if let Err(reason) = watch(&stream, &sender, &hub_name, timeout) {
                if !quiet {
                    eprintln!("braid: {reason}");
                }
                // SAFETY: this skips exit handlers, which would race with the plugin's threads.
                unsafe { libc::_exit(1) }
            }
        });
        let heart = to_hub.clone();
        thread::spawn(move || {
            while say(&heart, &ToHub::Alive).is_ok() {
                thread::sleep(HEARTBEAT);
            }
        });

        let ToRank::Welcome(members) = inbox.recv()? else { bail!("rank 0 sent no roster") };
        Ok(Self { rank: seat.rank, members, to_hub, inbox })
    }

    pub fn ranks(&self) -> usize {
        self.members.len()
    }

    /// Every rank posts letters to any ranks, and gets its own in the order of their senders.
    pub fn exchange<T>(&self, letters: impl IntoIterator<Item = (usize, T)>) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        let encoded =
            letters.into_iter().map(|(addressee, letter)| Ok((addressee, serde_json::to_value(letter)?)));
        let ToRank::Mail(mail) = self.ask(&ToHub::Post(encoded.collect::<Result<_>>()?))? else {
            bail!("the ranks are out of step");
        };
        Ok(mail.into_iter().map(serde_json::from_value).collect::<Result<_, _>>()?)
    }

    /// Rank 0 gets every rank's value; the others get none.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        self.exchange([(0, value)])
    }

    /// Every rank gets rank 0's value.
    pub fn broadcast<T: Serialize + DeserializeOwned + Clone>(&self, value: T) -> Result<T> {
        let addressees = if self.rank == 0 { 0..self.ranks() } else { 0..0 };
        self.exchange(addressees.map(|rank| (rank, value.clone())))?.pop().context("rank 0 sent nothing")
    }

    pub fn barrier(&self) -> Result<()> {
        self.exchange::<()>([]).map(drop)
    }

    /// Given an error, ends every rank with it, this one included. Nothing is dropped first: the
    /// peers would fail on the closed connections, and might take the blame.
    pub fn or_abort<T>(&self, outcome: Result<T>) -> Result<T> {
        if let Err(error) = &outcome {
            self.ask(&ToHub::Failed(format!("{error:#}")))?;
        }
        outcome
    }

    /// Returns when all ranks are leaving.
    pub fn leave(self) -> Result<()> {
        self.ask(&ToHub::Leaving).map(drop)
    }

    fn ask(&self, message: &ToHub) -> Result<ToRank> {
        // If the hub is gone, the watching thread knows why.
        let _ = say(&self.to_hub, message);
        let asked = Instant::now();
        while asked.elapsed() < SPIN_LIMIT {
            if let Ok(answer) = self.inbox.try_recv() {
                return Ok(answer);
            }
            thread::yield_now();
        }
        Ok(self.inbox.recv()?)
    }
}

fn say(to_hub: &Mutex<TcpStream>, message: &ToHub) -> io::Result<()> {
    wire::send(&to_hub.lock().expect("no writer panics"), message)
}

/// Forwards the hub's answers until the job is over, or returns why it was cut short.
fn watch(
    stream: &TcpStream,
    inbox: &mpsc::Sender<ToRank>,
    hub: &str,
    timeout: Duration,
) -> Result<(), String> {
    let mut reader = BufReader::new(stream);
    loop {
        match wire::receive(&mut reader).map_err(|error| format!("{hub} {}", wire::fate(&error, timeout)))? {
            ToRank::Alive => {}
            ToRank::Abort(reason) => return Err(reason.replace(char::is_control, " ")),
            answer => {
                let over = matches!(answer, ToRank::Dismissed);
                if inbox.send(answer).is_err() || over {
                    return Ok(());
                }
            }
        }
    }
}

fn listen(seat: &Seat) -> Result<TcpListener> {
    let Seat { host, port, .. } = seat;
    // A host often resolves its own name to loopback, which the others could not reach.
    let listener = if host.parse::<IpAddr>().is_ok() || host == "localhost" {
        TcpListener::bind((host.as_str(), *port))
    } else {
        let any = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
        TcpListener::bind(&any.map(|address| SocketAddr::new(address, *port))[..])
    };
    listener.with_context(|| {
        format!("rank 0 cannot listen at {host}, port {port}; give --rendezvous its host and a free port")
    })
}

fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_tcp_mss(SEGMENT_BYTES)?;
    socket.connect_timeout(&address.into(), DIAL_TIMEOUT).map(|()| socket.into())
}

fn dial(seat: &Seat, timeout: Duration) -> Result<TcpStream> {
    let Seat { host, port, .. } = seat;
    let deadline = Instant::now() + timeout;
    loop {
        // The name is resolved each time, since that of a starting pod appears late.
        let attempt = (host.as_str(), *port).to_socket_addrs().and_then(|addresses| {
            let none = Err(io::ErrorKind::AddrNotAvailable.into());
            addresses.fold(none, |so_far, address| so_far.or_else(|_| connect(address)))
        });
        if attempt.is_ok() || Instant::now() >= deadline {
            let seconds = timeout.as_secs();
            return attempt
                .with_context(|| format!("rank 0 did not come within {seconds} s at {host}, port {port}"));
        }
        thread::sleep(REDIAL_DELAY);
    }
}
