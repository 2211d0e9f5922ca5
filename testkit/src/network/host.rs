//! A host: a network namespace, and the tools that configure it.
//!
//! The namespace has no name. Only this descriptor and the processes in it hold it, so the kernel
//! removes it and all that is in it however they end.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

/// The kernel notes a carrier up to a second late. This leaves room for a loaded machine.
const CARRIER_TIMEOUT: Duration = Duration::from_secs(30);
const CARRIER_POLL: Duration = Duration::from_millis(10);

/// A TCP connection, by its ports as a host sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub local: u16,
    pub remote: u16,
}

impl Flow {
    /// An nftables match for the packets that its host sends.
    pub fn outbound(self) -> String {
        format!("tcp sport {} tcp dport {}", self.local, self.remote)
    }

    pub fn inbound(self) -> String {
        Self { local: self.remote, remote: self.local }.outbound()
    }
}

pub struct Host(File);

/// A namespace belongs to a thread, so the caller's own stays where it is.
fn on_another_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Host {
    pub fn new() -> Result<Self> {
        let namespace = on_another_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            Ok(File::open("/proc/thread-self/ns/net")?)
        });
        let host = Self(namespace.context("an emulated network needs root, to make network namespaces")?);
        host.ip("link set lo up")?;
        Ok(host)
    }

    /// Where another process can open the namespace, while this one lives.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Runs `work` on this host. The sockets and processes that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_another_thread(|| {
            setns(&self.0, CloneFlags::CLONE_NEWNET)?;
            work()
        })
    }

    /// Makes `command` run on this host, with this host's interfaces in /sys.
    pub fn place(&self, command: &mut Command) -> Result<()> {
        const NONE: Option<&std::ffi::CStr> = None;
        let namespace = self.0.try_clone()?;
        let enter = move || {
            setns(&namespace, CloneFlags::CLONE_NEWNET)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(NONE, c"/", NONE, MsFlags::MS_SLAVE | MsFlags::MS_REC, NONE)?;
            // Over the old one, which a user namespace may not unmount.
            Ok(mount(Some(c"sysfs"), c"/sys", Some(c"sysfs"), MsFlags::MS_RDONLY, NONE)?)
        };
        // SAFETY: the closure makes only system calls and allocates nothing.
        unsafe { command.pre_exec(enter) };
        Ok(())
    }

    /// Runs a command line, which is split at spaces, and returns what it printed.
    pub fn run(&self, line: &str) -> Result<String> {
        self.feed(line, "")
    }

    pub fn ip(&self, script: &str) -> Result<()> {
        self.feed("ip -batch -", script).map(drop)
    }

    pub fn tc(&self, script: &str) -> Result<()> {
        self.feed("tc -batch -", script).map(drop)
    }

    pub fn nft(&self, script: &str) -> Result<()> {
        self.feed("nft -f -", script).map(drop)
    }

    fn feed(&self, line: &str, input: &str) -> Result<String> {
        let (tool, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = Command::new(tool);
        command.args(arguments.split_whitespace());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self
            .enter(|| Ok(command.spawn()?))
            .with_context(|| format!("cannot run {tool}: an emulated network needs iproute2 and nftables"))?;
        // A tool that stops reading says why below.
        let _ = writeln!(child.stdin.take().expect("it is piped"), "{input}");
        let output = child.wait_with_output()?;
        ensure!(output.status.success(), "{line} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Sets a value under /proc/sys/net.
    /// Changes the 17th and 18th byte of some arriving TCP payloads, and mends TCP's checksum, as a faulty
    /// offload does. In a frame that begins its packet, they are in the header.
    pub fn damage(&self, ppm: u32, spared_port: Option<u16>) -> Result<()> {
        let spared =
            spared_port.map(|port| format!("tcp sport != {port} tcp dport != {port}")).unwrap_or_default();
        self.nft(&format!(
            "table inet damage {{
                chain arriving {{
                    type filter hook input priority -1;
                    meta l4proto tcp {spared} numgen random mod 1000000 < {ppm} @ih,128,16 set 0x5aa5
                }}
            }}"
        ))
    }

    pub fn sysctl(&self, name: &str, value: &str) -> Result<()> {
        self.enter(|| Ok(fs::write(format!("/proc/sys/net/{name}"), value)?))
            .with_context(|| format!("cannot set net/{name}"))
    }

    /// Joins two hosts by a veth pair, which is still down.
    pub fn cable(&self, interface: &str, peer: &Self, peer_interface: &str, mtu: u32) -> Result<()> {
        let far_end = format!("name {peer_interface} mtu {mtu} netns {}", peer.path());
        self.ip(&format!("link add {interface} mtu {mtu} type veth peer {far_end}"))
    }

    /// Gives an interface these addresses and no other, and brings it up.
    pub fn bring_up(&self, interface: &str, addresses: impl IntoIterator<Item = String>) -> Result<()> {
        let add = |address: String| {
            let at_once = if address.contains(':') { "nodad" } else { "" };
            format!("address add {address} dev {interface} {at_once}\n")
        };
        let addresses: String = addresses.into_iter().map(add).collect();
        self.ip(&format!("link set {interface} addrgenmode none\n{addresses}link set {interface} up"))
    }

    /// A transport passes over an interface that is not running yet.
    pub fn wait_for_carrier(&self, interface: &str) -> Result<()> {
        let start = Instant::now();
        loop {
            let link = self.run(&format!("ip link show dev {interface}"))?;
            if link.contains("LOWER_UP") && !link.contains("NO-CARRIER") {
                return Ok(());
            }
            ensure!(start.elapsed() < CARRIER_TIMEOUT, "{interface} did not come up: {link}");
            thread::sleep(CARRIER_POLL);
        }
    }

    /// Its established connections.
    pub fn flows(&self) -> Result<Vec<Flow>> {
        let flow = |row: &str| {
            let port = |column| row.split_whitespace().nth(column)?.rsplit(':').next()?.parse().ok();
            Some(Flow { local: port(2)?, remote: port(3)? })
        };
        let rows = self.run("ss -Htn state established")?;
        // A socket that is reset during the listing has lost its port.
        rows.lines()
            .filter(|line| !line.contains(":*"))
            .map(|row| flow(row).with_context(|| format!("ss printed {row:?}")))
            .collect()
    }

    pub fn reset(&self, flows: &[Flow]) -> Result<()> {
        let each: Vec<_> =
            flows.iter().map(|it| format!("( sport = :{} and dport = :{} )", it.local, it.remote)).collect();
        if !each.is_empty() {
            self.run(&format!("ss -K -tn state established ( {} )", each.join(" or ")))?;
        }
        Ok(())
    }

    /// How many TCP connections it has tried to open.
    pub fn dials(&self) -> Result<u64> {
        let snmp = self.enter(|| Ok(fs::read_to_string("/proc/thread-self/net/snmp")?))?;
        let mut rows = snmp.lines().filter(|row| row.starts_with("Tcp:")).map(str::split_whitespace);
        let count = rows.next().zip(rows.next()).and_then(|(names, counts)| {
            names.zip(counts).find(|(name, _)| *name == "ActiveOpens")?.1.parse().ok()
        });
        count.context("the kernel does not count TCP's active opens")
    }
}
