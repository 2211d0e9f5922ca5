//! Builds the network that a profile describes, and plays its faults.

use std::fmt;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::host::Host;
use super::profile::{Fault, Profile};
use super::shaper::Shaper;
use super::switch::Switch;

const INTERFACE: &str = "r0";
/// More than the connections that a host has at once, so that each has a class to itself.
const CLASSES: u32 = 1024;
/// HTB wants a rate for every class, so no limit is one that a veth pair cannot reach.
const UNLIMITED_MBIT: u32 = 400_000;
/// The burst of a shaped link covers the time for which a busy core may leave its timer waiting.
const LINK_BURST_KIB: u32 = 1024;
/// Behind the switch, a burst must also fit in a port's buffer.
const NIC_BURST_KIB: u32 = 256;
/// A host's queue holds all that TCP gives it, so that loss happens only where the profile says.
const HOST_QUEUE_PACKETS: u32 = 10_000;
const HOST_FIFO_MIB: u32 = 32;
/// The limits that distributions ship, so that this machine's own do not matter.
const SOCKET_BUFFERS: [(&str, &str); 2] =
    [("ipv4/tcp_rmem", "4096 131072 6291456"), ("ipv4/tcp_wmem", "4096 16384 4194304")];
/// Which connection or path of each `every` is slow at first, and how far that moves in a drift.
const SLOW_PHASE: u32 = 3;
/// Which one goes silent.
const SILENT_PHASE: u32 = 2;
/// Several resets in a short run, with time between them for a flow to be replaced.
const RESET_PERIOD: Duration = Duration::from_millis(500);
/// About a path between continents.
const DETOUR_ROUND_TRIP: Duration = Duration::from_millis(100);

/// What a run has cost the switch so far.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    /// With IP and TCP headers, once for each batch of segments.
    pub carried_bytes: u64,
    /// Of the bytes that were offered.
    pub dropped_share: f64,
    /// The connections that host 0 tried to open.
    pub dials: u64,
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (megabytes, percent) = (self.carried_bytes as f64 / 1e6, self.dropped_share * 100.0);
        write!(f, "carried {megabytes:.1} MB, dropped {percent:.2}%, {} dials", self.dials)
    }
}

pub struct Emulator {
    profile: Profile,
    spared_port: Option<u16>,
    /// A flow is reset only if one of its ports is among these.
    pub reset_ports: RangeInclusive<u16>,
    hosts: Vec<Host>,
    switch: Option<Switch>,
    /// Holds the bridge that joins more than two hosts where there is no switch.
    bridge: Option<Host>,
}

impl Emulator {
    /// No rate limit, loss or fault touches `spared_port`, on which the ranks of a job can meet.
    pub fn new(profile: Profile, count: usize, spared_port: Option<u16>) -> Result<Self> {
        profile.validate(count)?;
        let hosts = (0..count).map(|_| Host::new()).collect::<Result<_>>()?;
        let mut this =
            Self { profile, spared_port, reset_ports: 0..=u16::MAX, hosts, switch: None, bridge: None };
        if this.profile.has_switch() {
            this.switch = Some(Switch::start(&this.profile, &this.hosts, INTERFACE, spared_port)?);
            if this.profile.slow_mbit > 0 {
                this.set_paths(SLOW_PHASE, this.profile.slow_mbit);
            }
        } else if let [near, far] = &this.hosts[..] {
            near.cable(INTERFACE, far, INTERFACE, this.profile.mtu)?;
        } else {
            this.bridge = Some(this.make_bridge()?);
        }
        for (index, host) in this.hosts.iter().enumerate() {
            this.configure(host, Self::address(index))?;
        }
        for link in 1..this.profile.interfaces {
            this.add_link(link)?;
        }
        for (index, host) in this.hosts.iter().enumerate() {
            this.interfaces().iter().try_for_each(|interface| host.wait_for_carrier(interface))?;
            this.bridge.iter().try_for_each(|bridge| bridge.wait_for_carrier(&format!("port{index}")))?;
        }
        Ok(this)
    }

    pub fn address(host: usize) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, 0, host as u8 + 1)
    }

    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    /// The names of each host's interfaces.
    pub fn interfaces(&self) -> Vec<String> {
        (0..self.profile.interfaces).map(|link| format!("r{link}")).collect()
    }

    /// None without a switch.
    pub fn counts(&self) -> Result<Option<Counts>> {
        let Some(switch) = &self.switch else { return Ok(None) };
        let (carried_bytes, dropped) = switch.carried_and_dropped()?;
        let dropped_share = dropped as f64 / (carried_bytes + dropped).max(1) as f64;
        Ok(Some(Counts { carried_bytes, dropped_share, dials: self.hosts[0].dials()? }))
    }

    fn make_bridge(&self) -> Result<Host> {
        let (bridge, Profile { mtu, link_mbit, .. }) = (Host::new()?, &self.profile);
        bridge.ip(&format!("link add joint mtu {mtu} type bridge\nlink set joint up"))?;
        for (index, host) in self.hosts.iter().enumerate() {
            let port = format!("port{index}");
            bridge.cable(&port, host, INTERFACE, *mtu)?;
            bridge.ip(&format!("link set {port} master joint up"))?;
            if *link_mbit > 0 {
                // Several senders together could otherwise exceed the receiver's link.
                let limit = format!("rate {link_mbit}mbit burst {LINK_BURST_KIB}k latency 50ms");
                bridge.tc(&format!("qdisc add dev {port} root tbf {limit}"))?;
            }
        }
        Ok(bridge)
    }

    fn configure(&self, host: &Host, address: Ipv4Addr) -> Result<()> {
        let Profile { mtu, congestion, link_mbit, .. } = &self.profile;
        host.ip(&format!("link set {INTERFACE} mtu {mtu} txqueuelen {HOST_QUEUE_PACKETS}"))?;
        host.bring_up(INTERFACE, [format!("{address}/24 noprefixroute")])?;
        host.ip(&format!("route add 10.77.0.0/24 dev {INTERFACE} congctl {congestion}"))
            .with_context(|| format!("cannot use the congestion control {congestion}"))?;
        if self.profile.damage_ppm > 0 {
            host.damage(self.profile.damage_ppm, self.spared_port)?;
        }
        if self.switch.is_none() {
            let rate = |class| self.class_mbit(class, SLOW_PHASE);
            return if self.profile.is_shaped() { self.shaper().install(host, rate) } else { Ok(()) };
        }
        SOCKET_BUFFERS.iter().try_for_each(|(name, sizes)| host.sysctl(name, sizes))?;
        // Of the network behind the switch, a host feels only its own link.
        if self.profile.fifo {
            let limit = format!("rate {link_mbit}mbit burst {NIC_BURST_KIB}k limit {HOST_FIFO_MIB}m");
            return host.tc(&format!("qdisc add dev {INTERFACE} root tbf {limit}"));
        }
        Shaper { burst_kib: NIC_BURST_KIB, loss_ppm: 0, ..self.shaper() }.install(host, |_| *link_mbit)
    }

    fn add_link(&self, link: u8) -> Result<()> {
        let interface = format!("r{link}");
        self.hosts[0].cable(&interface, &self.hosts[1], &interface, self.profile.mtu)?;
        let mut numbered = self.hosts.iter().zip(1..);
        numbered
            .try_for_each(|(host, number)| host.bring_up(&interface, [format!("10.77.{link}.{number}/24")]))
    }

    fn shaper(&self) -> Shaper<'static> {
        Shaper {
            interface: INTERFACE,
            link_mbit: if self.profile.link_mbit > 0 { self.profile.link_mbit } else { UNLIMITED_MBIT },
            burst_kib: LINK_BURST_KIB,
            classes: CLASSES,
            loss_ppm: self.profile.loss_ppm,
            spared_port: self.spared_port,
        }
    }

    /// Whether a class or a path is the one in `every` that `phase` picks.
    fn is_picked(&self, number: u32, phase: u32) -> bool {
        number % self.profile.every == phase % self.profile.every
    }

    fn class_mbit(&self, class: u32, slow_phase: u32) -> u32 {
        let slow_mbit = if self.is_picked(class, slow_phase) { self.profile.slow_mbit } else { 0 };
        [slow_mbit, self.profile.flow_mbit]
            .into_iter()
            .find(|&mbit| mbit > 0)
            .unwrap_or(self.shaper().link_mbit)
    }

    fn set_paths(&self, phase: u32, picked_mbit: u32) {
        let mbit = |path| if self.is_picked(path, phase) { picked_mbit } else { self.profile.path_mbit };
        if let Some(switch) = &self.switch {
            switch.set_paths((0..self.profile.paths.into()).map(mbit).collect());
        }
    }

    /// Plays the profile's faults. Those that repeat go on until the sender of `over` is dropped.
    pub(super) fn disturb(&self, over: &Receiver<()>) -> Result<()> {
        let wait = |period| over.recv_timeout(period) == Err(RecvTimeoutError::Timeout);
        match (self.profile.fault, &self.switch) {
            (Fault::Detour, Some(switch)) => switch.set_round_trip(DETOUR_ROUND_TRIP),
            (Fault::Blackhole, Some(_)) => self.set_paths(SILENT_PHASE, 0),
            (Fault::Blackhole, None) => {
                let silent = self.shaper().all_classes().filter(|&class| self.is_picked(class, SILENT_PHASE));
                self.shaper().silence(&self.hosts[0], silent)?;
            }
            (Fault::Reset, _) => {
                while wait(RESET_PERIOD) {
                    self.reset_a_flow()?;
                }
            }
            _ => {
                let mut phase = SLOW_PHASE;
                while self.profile.drift_s > 0.0 && wait(Duration::from_secs_f64(self.profile.drift_s)) {
                    self.move_slowness(phase, phase + SLOW_PHASE)?;
                    phase += SLOW_PHASE;
                }
            }
        }
        Ok(())
    }

    fn reset_a_flow(&self) -> Result<()> {
        let mut flows = self.hosts[0].flows()?;
        flows.retain(|flow| self.spared_port.is_none_or(|port| flow.local != port && flow.remote != port));
        flows
            .retain(|flow| self.reset_ports.contains(&flow.local) || self.reset_ports.contains(&flow.remote));
        self.hosts[0].reset(fastrand::choice(flows).as_slice())
    }

    fn move_slowness(&self, from: u32, to: u32) -> Result<()> {
        if self.switch.is_some() {
            self.set_paths(to, self.profile.slow_mbit);
            return Ok(());
        }
        let changes = |&class: &u32| self.is_picked(class, from) || self.is_picked(class, to);
        let rates =
            self.shaper().all_classes().filter(changes).map(|class| (class, self.class_mbit(class, to)));
        self.hosts.iter().try_for_each(|host| self.shaper().set_rates(host, rates.clone()))
    }
}
