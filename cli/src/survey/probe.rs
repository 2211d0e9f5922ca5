//! Measures one direction between two hosts, from the sender.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use nccl_net_braid::host::is_loss_based;
use nix::sys::socket::{getsockopt, sockopt};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockRef, Socket, Type};

use super::responder::{BLOCK_BYTES, BUFFER_BYTES, Request, thread_cpu_time};
use super::site::Site;

/// Longer than a round trip on Earth. Each dial has a new port, and so perhaps another path.
const PATIENCE: Duration = Duration::from_millis(700);
const DIALS: usize = 6;
/// A count may be lost, and sent again, in the queue that the measurement has built.
const COUNT_PATIENCE: Duration = Duration::from_secs(2);
const PINGS: usize = 5;
/// The MTUs in common use, and the least of IPv6 and of IPv4.
const MTUS: [u32; 9] = [9000, 8896, 8192, 4096, 1500, 1460, 1400, 1280, 576];
/// Slow start is over by then. A rate is timed for twice as long.
const WARM_UP_ROUND_TRIPS: u32 = 12;
const LEAST_WARM_UP: Duration = Duration::from_millis(120);
/// How long a write may block before the clock is read again.
const TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Path {
    pub from: usize,
    pub to: usize,
    /// Why nothing could be measured.
    pub error: Option<String>,
    pub round_trip_us: u64,
    pub mtu: u32,
    /// Larger packets than `mtu`, which both hosts allow, are lost without a word.
    pub is_black_hole: bool,
    pub one_flow_mbit: f64,
    /// The share of a core that the one flow took, at its busier end.
    pub one_flow_busy: f64,
    /// Its losses for each packet, if its congestion control takes every loss for congestion.
    pub one_flow_loss: f64,
    pub many_flows_mbit: f64,
    /// What each of the many carried.
    pub flows_mbit: Vec<f64>,
    /// Dials that went unanswered while others got through, and flows that were reset.
    pub dead_flows: usize,
}

impl Path {
    pub fn mbit(&self) -> f64 {
        self.one_flow_mbit.max(self.many_flows_mbit)
    }
}

/// What one flow did while it was timed.
struct Stream {
    mbit: f64,
    busy: f64,
    loss: f64,
}

fn to_a_tenth(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

struct Probe {
    token: u64,
    address: SocketAddr,
    /// Below what the hosts would agree on.
    mtu: Option<u32>,
}

pub fn measure(own: &Site, peer: &Site, flows: usize) -> Path {
    let mut address = peer.listener;
    if let SocketAddr::V6(address) = &mut address
        && address.ip().is_unicast_link_local()
    {
        address.set_scope_id(own.interface_index);
    }
    let mut path = Path { from: own.rank, to: peer.rank, ..Path::default() };
    if let Err(error) = (Probe { token: peer.token, address, mtu: None }).fill(&mut path, flows) {
        path.error = Some(match error.kind() {
            ErrorKind::TimedOut | ErrorKind::WouldBlock => {
                "no answer; a firewall drops it, or the route is wrong".into()
            }
            _ if own.listener.is_ipv4() != address.is_ipv4() => {
                format!("{error}; the hosts' address families differ")
            }
            _ if own.listener.ip() == address.ip() => {
                format!("{error}; both have this address, so set NCCL_SOCKET_IFNAME")
            }
            _ => error.to_string(),
        });
    }
    path
}

fn side_by_side<T: Send, U: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> U + Sync,
) -> Vec<U> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().flat_map(|thread| thread.join()).collect()
    })
}

impl Probe {
    fn fill(mut self, path: &mut Path, flows: usize) -> io::Result<()> {
        let first = self.dial_patiently(&mut path.dead_flows)?;
        let pings = (0..PINGS).map(|_| self.ask(&first, Request::Ping));
        let round_trip = pings.collect::<io::Result<Vec<_>>>()?.into_iter().min().unwrap_or_default();
        path.round_trip_us = round_trip.as_micros() as u64;
        let passed = self.ask(&first, Request::Block).is_ok();
        // Asked after the block, since an ICMP message may have lowered it.
        path.mtu = SockRef::from(&first).tcp_mss()? + self.header_bytes() + option_bytes(&first);
        drop(first);
        if !passed {
            self.mtu = Some(self.largest_mtu(path.mtu)?).filter(|&mtu| mtu < path.mtu);
            (path.mtu, path.is_black_hole) = (self.mtu.unwrap_or(path.mtu), self.mtu.is_some());
        }
        let warm_up = LEAST_WARM_UP.max(WARM_UP_ROUND_TRIPS * round_trip);
        let one = vec![self.dial_patiently(&mut path.dead_flows)?];
        if let Some(Stream { mbit, busy, loss }) = self.time(one, warm_up, &mut path.dead_flows).pop() {
            (path.one_flow_mbit, path.one_flow_busy, path.one_flow_loss) = (to_a_tenth(mbit), busy, loss);
        }
        let many: Vec<_> = side_by_side(0..flows, |_| self.dial()).into_iter().flatten().collect();
        path.dead_flows += flows - many.len();
        let many = self.time(many, warm_up, &mut path.dead_flows);
        path.flows_mbit = many.iter().map(|stream| to_a_tenth(stream.mbit)).collect();
        path.many_flows_mbit = to_a_tenth(many.iter().fold(0.0, |sum, stream| sum + stream.mbit));
        if path.mbit() > 0.0 {
            Ok(())
        } else {
            Err(io::Error::other("a few bytes pass, and a stream does not"))
        }
    }

    /// IP's and TCP's.
    fn header_bytes(&self) -> u32 {
        if self.address.is_ipv4() { 40 } else { 60 }
    }

    fn dial(&self) -> io::Result<TcpStream> {
        let socket = Socket::new(Domain::for_address(self.address), Type::STREAM, None)?;
        self.mtu.map_or(Ok(()), |mtu| socket.set_tcp_mss(mtu - self.header_bytes()))?;
        // What a flow still holds must not run into the next measurement.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.set_tcp_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.connect_timeout(&self.address.into(), PATIENCE)?;
        Ok(socket.into())
    }

    /// Of several errors, one that names a cause is better than a timeout.
    fn dial_patiently(&self, dead_flows: &mut usize) -> io::Result<TcpStream> {
        let mut cause = io::Error::from(ErrorKind::TimedOut);
        for _ in 0..DIALS {
            match self.dial() {
                Ok(stream) => return Ok(stream),
                Err(error) if error.kind() == ErrorKind::TimedOut => *dead_flows += 1,
                Err(error) => cause = error,
            }
        }
        Err(cause)
    }

    /// Returns how long the answer took.
    fn ask(&self, mut stream: &TcpStream, request: Request) -> io::Result<Duration> {
        let (started, mut bytes) = (Instant::now(), request.encode(self.token));
        bytes.resize(bytes.len() + if matches!(request, Request::Block) { BLOCK_BYTES } else { 0 }, 0);
        stream.write_all(&bytes)?;
        stream.read_exact(&mut [0])?;
        Ok(started.elapsed())
    }

    /// Tries `agreed` again too, since a block can be lost to chance.
    fn largest_mtu(&self, agreed: u32) -> io::Result<u32> {
        let passes = |mtu| {
            let probe = Self { mtu: Some(mtu).filter(|&mtu| mtu < agreed), ..*self };
            probe.ask(&probe.dial_patiently(&mut 0).ok()?, Request::Block).ok().map(|_| mtu)
        };
        let sizes = MTUS.into_iter().filter(|&mtu| mtu < agreed).chain([agreed]);
        let largest = side_by_side(sizes, passes).into_iter().flatten().max();
        largest.ok_or_else(|| io::Error::other("small packets pass, and those of any usual MTU are lost"))
    }

    /// What each flow carries beside the others, as the receiver counts it.
    fn time(&self, streams: Vec<TcpStream>, warm_up: Duration, dead_flows: &mut usize) -> Vec<Stream> {
        // No flow sends until all have asked, or a request could be lost behind the others' bytes.
        let ready = side_by_side(streams, |it| self.ask(&it, Request::Sink { warm_up }).map(|_| it));
        let ready: Vec<_> = ready.into_iter().flatten().collect();
        // The receiver's clock starts at the first byte, so each flow sends one before any can fill a queue.
        ready.iter().for_each(|mut stream| _ = stream.write_all(&[0]));
        let (started, buffer) = (Instant::now(), vec![0; BUFFER_BYTES]);
        let is_alone = ready.len() == 1;
        let outcomes = side_by_side(ready, |mut stream| -> io::Result<Stream> {
            let counts_losses = is_alone && is_loss_based(&SockRef::from(&stream));
            stream.set_write_timeout(Some(TICK))?;
            let cpu = thread_cpu_time()?;
            let goes_on =
                |written: io::Result<_>| written.err().is_none_or(|it| it.kind() == ErrorKind::WouldBlock);
            let (mut losses, mut retransmitted, mut recovered_at) = (0_u32, 0, warm_up);
            while started.elapsed() < 3 * warm_up && goes_on(stream.write(&buffer)) {
                // TCP takes the losses of one round trip for one, and those of slow start say nothing of the path.
                let latest = if counts_losses { retransmissions(&stream) } else { 0 };
                let before = std::mem::replace(&mut retransmitted, latest);
                if retransmitted > before && started.elapsed() >= recovered_at {
                    (losses, recovered_at) = (losses + 1, started.elapsed() + warm_up / WARM_UP_ROUND_TRIPS);
                }
            }
            let (sending, mut answer) = (thread_cpu_time()? - cpu, [[0; 8]; 2]);
            stream.set_read_timeout(Some(COUNT_PATIENCE))?;
            stream.read_exact(answer.as_flattened_mut())?;
            let [bytes, receiving_ns] = answer.map(u64::from_le_bytes);
            let packets = bytes / u64::from(SockRef::from(&stream).tcp_mss()?.max(1));
            Ok(Stream {
                loss: f64::from(losses) / packets.max(1) as f64,
                mbit: bytes as f64 * 8e-6 / (2 * warm_up).as_secs_f64(),
                busy: sending.max(Duration::from_nanos(receiving_ns)).div_duration_f64(3 * warm_up),
            })
        });
        // An answer that is merely late says nothing of the path.
        let errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        *dead_flows += errors.filter(|error| error.kind() != ErrorKind::WouldBlock).count();
        outcomes.into_iter().flatten().collect()
    }
}

/// The part of `TCP_INFO` that every kernel has.
#[derive(Clone, Copy)]
struct Info;
nix::getsockopt_impl!(Info, libc::IPPROTO_TCP, libc::TCP_INFO, [u8; 104], sockopt::GetStruct<[u8; 104]>);

fn retransmissions(stream: &TcpStream) -> u32 {
    const AT: usize = std::mem::offset_of!(libc::tcp_info, tcpi_total_retrans);
    getsockopt(stream, Info).map_or(0, |info| bytemuck::pod_read_unaligned(&info[AT..][..size_of::<u32>()]))
}

/// The room that timestamps take in each segment, if both hosts use them.
fn option_bytes(stream: &TcpStream) -> u32 {
    const OPTIONS_AT: usize = 5;
    const HAS_TIMESTAMPS: u8 = 1;
    if getsockopt(stream, Info).is_ok_and(|info| info[OPTIONS_AT] & HAS_TIMESTAMPS == 0) { 0 } else { 12 }
}
