//! A network between the hosts that their kernels cannot feel: delay, finite shared buffers and
//! hashed paths. One thread moves IPv4 TCP packets from each host's tun device through the queues.

mod packet;
mod queues;
mod tun;

use std::os::fd::AsFd;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::resource::{UsageWho, getrusage};

use super::host::Host;
use super::profile::Profile;
use packet::Packet;
use queues::Queues;
use tun::Tun;

/// Packets that are due this close together are moved in one wake-up.
const SHORTEST_WAIT_S: f64 = 20e-6;
/// An idle switch takes orders this often.
const LONGEST_WAIT_S: f64 = 0.02;
/// At real-time priority, a switch that never waited would starve the kernel's own threads on its
/// core. So it rests after this long without a wait.
const LONGEST_RUN: Duration = Duration::from_millis(20);
const REST: Duration = Duration::from_millis(1);

type Order = Box<dyn FnOnce(&mut Queues) + Send>;

/// Its thread ends when this is dropped.
pub struct Switch(mpsc::Sender<Order>);

impl Switch {
    /// Gives each host an interface of this name, which is still down.
    pub fn start(
        profile: &Profile,
        hosts: &[Host],
        interface: &str,
        spared_port: Option<u16>,
    ) -> Result<Self> {
        let plug_in = |host: &Host| host.enter(|| Ok(Tun::create(interface)?));
        let tuns =
            hosts.iter().map(plug_in).collect::<Result<_>>().context("the switch needs /dev/net/tun")?;
        let queues = Queues::new(profile, hosts.len(), spared_port, fastrand::u64(..));
        let (sender, orders) = mpsc::channel();
        thread::Builder::new().name("switch".into()).spawn(move || forward(queues, tuns, &orders))?;
        Ok(Self(sender))
    }

    pub fn set_paths(&self, mbits: Vec<u32>) {
        self.order(move |queues| queues.set_paths(&mbits));
    }

    pub fn set_round_trip(&self, round_trip: Duration) {
        self.order(move |queues| queues.one_way_delay = round_trip.as_secs_f64() / 2.0);
    }

    pub fn carried_and_dropped(&self) -> Result<(u64, u64)> {
        let (sender, answer) = mpsc::channel();
        self.order(move |queues| _ = sender.send((queues.carried_bytes, queues.dropped_bytes)));
        answer.recv().context("the switch has stopped")
    }

    /// It is obeyed before the next packet is read. A switch that has stopped gives no counts.
    fn order(&self, order: impl FnOnce(&mut Queues) + Send + 'static) {
        let _ = self.0.send(Box::new(order));
    }
}

fn forward(mut queues: Queues, mut tuns: Vec<Tun>, orders: &mpsc::Receiver<Order>) {
    take_real_time_priority();
    let start = Instant::now();
    let now = || start.elapsed().as_secs_f64();
    let mut last_check = (start, 0);
    loop {
        while let Some((host, packet)) = queues.poll_delivery(now()) {
            if tuns[host].send(packet.frame()).is_err() {
                queues.dropped_bytes += packet.bytes() as u64;
            }
        }
        let wait = queues.poll_timeout().map_or(LONGEST_WAIT_S, |time| time - now());
        let ready = readable(&tuns, Duration::from_secs_f64(wait.clamp(SHORTEST_WAIT_S, LONGEST_WAIT_S)));
        loop {
            match orders.try_recv() {
                Ok(order) => order(&mut queues),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return,
            }
        }
        for host in ready {
            for packet in std::iter::from_fn(|| tuns[host].receive()).filter_map(Packet::parse) {
                queues.handle_packet(packet, now());
            }
        }
        rest_if_saturated(&mut last_check);
    }
}

fn readable(tuns: &[Tun], timeout: Duration) -> Vec<usize> {
    let mut polled: Vec<_> = tuns.iter().map(|tun| PollFd::new(tun.as_fd(), PollFlags::POLLIN)).collect();
    // After a signal, nothing is ready.
    let _ = ppoll(&mut polled, Some(timeout.into()), None);
    (0..tuns.len()).filter(|&host| polled[host].any() == Some(true)).collect()
}

/// The ranks spin, and would otherwise keep the network waiting for a core.
fn take_real_time_priority() {
    // SAFETY: it reads one structure, and changes only the calling thread.
    let status =
        unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 }) };
    if let Err(error) = Errno::result(status) {
        eprintln!("warning: the switch got no real-time priority ({error}), so busy cores will add delay");
    }
}

fn rest_if_saturated((checked_at, waits_then): &mut (Instant, libc::c_long)) {
    let waits = || getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.voluntary_context_switches());
    if checked_at.elapsed() >= LONGEST_RUN {
        if waits() == *waits_then {
            thread::sleep(REST);
        }
        (*checked_at, *waits_then) = (Instant::now(), waits());
    }
}
