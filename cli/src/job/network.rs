//! Emulated networks: a namespace for each rank, joined by a bridge in one more.
//!
//! The namespaces have no names. Only this process's descriptors and its ranks hold them, so the
//! kernel removes them and all that is in them however the process ends.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};

use super::launcher::DEFAULT_PORT;

pub const INTERFACE: &str = "r0";
/// The hosts share one /24.
const MAX_HOSTS: usize = 254;
/// The largest that Google Cloud allows.
const MTU: u32 = 8896;
/// Connections take shaping classes in turn: dialled ones the lower half, accepted ones the upper.
const CLASSES: usize = 1024;
/// One connection in this many straggles. A prime, so that it divides no usual number of flows.
const SLOW_EVERY: usize = 7;
/// Which of them it is at first, and how far it moves when it drifts.
const SLOW_PHASE: usize = 3;
const DRIFT_PERIOD: Duration = Duration::from_millis(250);
const LOSS_PER_MILLION: u32 = 5000;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Kind {
    /// No emulation: loopback, or the real network under a launcher (needs no root)
    Host,
    /// Namespaces on a bridge, with no shaping
    Clean,
    /// Each link and each connection has a rate limit
    Capped,
    /// Capped, and one connection in 7 is slow
    #[value(alias = "stragglers")]
    Straggler,
    /// Straggler, and the slow connections change every 250 ms
    Drifting,
    /// Capped, and 0.5% of packets are lost
    Lossy,
}

impl Kind {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// The defaults are a cloud's ratios, scaled down to what a few cores can carry.
#[derive(clap::Args, Clone, Copy)]
#[command(next_help_heading = "Emulated networks")]
pub struct Rates {
    /// Rate of each rank's link, each way
    #[arg(long, global = true, default_value_t = 4000, value_name = "MBIT", value_parser = value_parser!(u32).range(1..=400_000))]
    link_mbit: u32,
    /// Rate of each connection
    #[arg(long, global = true, default_value_t = 250, value_name = "MBIT", value_parser = value_parser!(u32).range(1..=400_000))]
    flow_mbit: u32,
    /// Rate of a straggling connection
    #[arg(long, global = true, default_value_t = 25, value_name = "MBIT", value_parser = value_parser!(u32).range(1..=400_000))]
    slow_mbit: u32,
}

impl Rates {
    pub fn describe(self, kind: Kind) -> String {
        let Self { link_mbit, flow_mbit, slow_mbit } = self;
        let capped = format!("emulated {} network: links {link_mbit} Mbit/s, flows {flow_mbit}", kind.name());
        match kind {
            Kind::Host => "host network".into(),
            Kind::Clean => "emulated clean network".into(),
            Kind::Capped => capped,
            Kind::Straggler | Kind::Drifting => format!("{capped}, 1 in {SLOW_EVERY} at {slow_mbit}"),
            Kind::Lossy => format!("{capped}, {}% loss", f64::from(LOSS_PER_MILLION) / 1e4),
        }
    }

    /// `tc` commands that add or change the classes of `connections`.
    fn classes(self, verb: &str, connections: impl Iterator<Item = usize>, slow: Option<usize>) -> String {
        connections.fold(String::new(), |mut script, connection| {
            let mbit = if Some(connection % SLOW_EVERY) == slow { self.slow_mbit } else { self.flow_mbit };
            let _ = writeln!(
                script,
                "class {verb} dev {INTERFACE} parent 1:1 classid {} htb rate 100kbit ceil {mbit}mbit \
                 burst 2k cburst 96k quantum 65536",
                class(connection)
            );
            script
        })
    }
}

fn class(connection: usize) -> String {
    // Class 1:1 is the link.
    format!("1:{:x}", connection + 1)
}

struct Namespace(File);

impl Namespace {
    fn new() -> Result<Self> {
        // A thread of its own moves there, so that this one stays where it is.
        let made = thread::spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            File::open("/proc/thread-self/ns/net")
        });
        let file = made.join().expect("the thread only makes system calls");
        Ok(Self(file.context("an emulated network needs root, to make network namespaces")?))
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    fn enter(&self, command: &mut Command) -> Result<()> {
        let namespace = self.0.try_clone()?;
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || Ok(setns(&namespace, CloneFlags::CLONE_NEWNET)?)) };
        Ok(())
    }

    /// Feeds a script to `ip`, `tc` or `nft` inside the namespace.
    fn configure(&self, tool: &str, script: &str) -> Result<()> {
        let mut input = tempfile::tempfile()?;
        input.write_all(script.as_bytes())?;
        input.rewind()?;
        let mut command = Command::new(tool);
        command.args([if tool == "nft" { "-f" } else { "-batch" }, "-"]).stdin(input);
        self.enter(&mut command)?;
        let output = command
            .output()
            .with_context(|| format!("cannot run {tool}: an emulated network needs iproute2 and nftables"))?;
        ensure!(output.status.success(), "{tool} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }
}

pub struct Network {
    kind: Kind,
    rates: Rates,
    hosts: Vec<Namespace>,
    switch: Namespace,
}

impl Network {
    pub fn new(kind: Kind, rates: Rates, ranks: usize) -> Result<Self> {
        ensure!(ranks <= MAX_HOSTS, "an emulated network holds at most {MAX_HOSTS} ranks");
        let hosts = (0..ranks).map(|_| Namespace::new()).collect::<Result<_>>()?;
        let network = Self { kind, rates, hosts, switch: Namespace::new()? };
        network
            .switch
            .configure("ip", &format!("link add switch mtu {MTU} type bridge\nlink set switch up\n"))?;
        for rank in 0..ranks {
            network.plug_in(rank)?;
            if kind != Kind::Clean {
                network.shape(rank)?;
            }
        }
        Ok(network)
    }

    pub fn address(rank: usize) -> String {
        format!("10.77.0.{}", rank + 1)
    }

    fn plug_in(&self, rank: usize) -> Result<()> {
        let (host, address) = (&self.hosts[rank], Self::address(rank));
        let cable = format!(
            "link add port{rank} mtu {MTU} type veth peer name {INTERFACE} mtu {MTU} netns {}\n\
             link set port{rank} master switch up\n",
            host.path()
        );
        self.switch.configure("ip", &cable)?;
        // The route names its congestion control, so that this machine's default does not matter.
        let addressing = format!(
            "address add {address}/24 dev {INTERFACE} noprefixroute\n\
             link set {INTERFACE} addrgenmode none\n\
             link set {INTERFACE} up\n\
             link set lo up\n\
             route add 10.77.0.0/24 dev {INTERFACE} congctl cubic\n"
        );
        host.configure("ip", &addressing)
    }

    fn shape(&self, rank: usize) -> Result<()> {
        let (host, link) = (&self.hosts[rank], self.rates.link_mbit);
        let slow = matches!(self.kind, Kind::Straggler | Kind::Drifting).then_some(SLOW_PHASE);
        let egress = format!(
            "qdisc add dev {INTERFACE} root handle 1: htb\n\
             class add dev {INTERFACE} parent 1: classid 1:1 htb rate {link}mbit burst 1m cburst 1m quantum 65536\n"
        );
        host.configure("tc", &(egress + &self.rates.classes("add", 1..=CLASSES, slow)))?;
        // Several senders together could otherwise exceed the receiver's link.
        let ingress = format!("qdisc add dev port{rank} root tbf rate {link}mbit burst 1m latency 50ms\n");
        self.switch.configure("tc", &ingress)?;

        let classes: Vec<_> =
            (1..=CLASSES).map(|connection| format!("{connection}: {}", class(connection))).collect();
        let (classes, half, upper) = (classes.join(", "), CLASSES / 2, CLASSES / 2 + 1);
        let loss = if self.kind == Kind::Lossy { LOSS_PER_MILLION } else { 0 };
        // The rendezvous is left alone, so that only the transport's connections take classes.
        let rendezvous = format!(
            "meta l4proto != tcp accept\ntcp dport {DEFAULT_PORT} accept\ntcp sport {DEFAULT_PORT} accept"
        );
        let rules = format!(
            "table ip braid {{
                chain leaving {{
                    type filter hook output priority 0;
                    {rendezvous}
                    ct mark 0 ct mark set numgen inc mod {half} offset 1
                    meta priority set ct mark map {{ {classes} }}
                }}
                chain arriving {{
                    type filter hook input priority 0;
                    {rendezvous}
                    ct mark 0 ct mark set numgen inc mod {half} offset {upper}
                    numgen random mod 1000000 < {loss} drop
                }}
            }}\n"
        );
        host.configure("nft", &rules)
    }

    /// Makes `command` run on the host of `rank`, with that host's interfaces in /sys.
    pub fn place(&self, rank: usize, command: &mut Command) -> Result<()> {
        const NONE: Option<&std::ffi::CStr> = None;
        self.hosts[rank].enter(command)?;
        let remount_sysfs = || {
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(NONE, c"/", NONE, MsFlags::MS_SLAVE | MsFlags::MS_REC, NONE)?;
            umount2(c"/sys", MntFlags::MNT_DETACH)?;
            Ok(mount(Some(c"sysfs"), c"/sys", Some(c"sysfs"), MsFlags::empty(), NONE)?)
        };
        // SAFETY: the closure makes only system calls and allocates nothing.
        unsafe { command.pre_exec(remount_sysfs) };
        Ok(())
    }

    /// Runs `work`, and meanwhile moves the stragglers if this network's drift.
    pub fn operate<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.kind != Kind::Drifting {
            return work();
        }
        let (running, ended) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let drift = scope.spawn(move || self.drift(&ended));
            let outcome = work();
            drop(running);
            // A run on a network that failed to drift must not pass for one that did.
            drift.join().expect("drifting does not panic").and(outcome)
        })
    }

    fn drift(&self, ended: &mpsc::Receiver<()>) -> Result<()> {
        let mut slow = SLOW_PHASE;
        while ended.recv_timeout(DRIFT_PERIOD) == Err(mpsc::RecvTimeoutError::Timeout) {
            let changed = [slow, (slow + SLOW_PHASE) % SLOW_EVERY];
            slow = changed[1];
            let connections = (1..=CLASSES).filter(|connection| changed.contains(&(connection % SLOW_EVERY)));
            let script = self.rates.classes("change", connections, Some(slow));
            self.hosts.iter().try_for_each(|host| host.configure("tc", &script))?;
        }
        Ok(())
    }
}
