//! Four named hosts on a bridge, and jobs of `ring.c` on them, with any number of ranks a host.

use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use braid_testkit::network::{Emulator, Host};
use nix::sched::{CloneFlags, unshare};
use serde_json::Value;
use tempfile::TempDir;

use super::{Running, braid, command, fixture, plugin_library, run, start};

pub const HOSTS: usize = 4;
/// Slow enough that the processor does not matter.
pub const LINK_MBIT: u32 = 100;
/// What one rank's step sends over a link: four slices of 80 KiB on each of two channels.
const BITS_A_RANK: usize = 4 * 2 * (80 << 10) * 8;
/// What a switch has for a port, and a few packets.
const QUEUE_KIB: u32 = 512;
const POLICER_KIB: u32 = 40;
/// A job that its test forgot ends after this.
const LONGEST_S: usize = 300;

pub struct Cluster {
    hosts: Vec<Host>,
    switch: Host,
    folder: TempDir,
}

pub struct Job {
    pub ranks: Vec<Running>,
}

pub fn host_name(host: usize) -> String {
    format!("gpu-{host}")
}

/// About how long an all-reduce takes on a sound network.
pub fn all_reduce_ms(local: usize) -> usize {
    (HOSTS * local - 1) * BITS_A_RANK / (LINK_MBIT as usize * 1000)
}

fn limit(host: &Host, device: &str, mbit: u32, queue_kib: u32) {
    host.tc(&format!("qdisc replace dev {device} root tbf rate {mbit}mbit burst 32k limit {queue_kib}k"))
        .unwrap();
}

impl Cluster {
    pub fn new() -> Self {
        let hosts = (0..HOSTS).map(|_| Host::new().unwrap()).collect();
        let this = Self { hosts, switch: Host::new().unwrap(), folder: TempDir::new().unwrap() };
        this.switch.ip("link add joint mtu 9000 type bridge\nlink set joint up").unwrap();
        for (index, host) in this.hosts.iter().enumerate() {
            this.switch.cable(&format!("port{index}"), host, "eth0", 9000).unwrap();
            this.switch.ip(&format!("link set port{index} master joint up")).unwrap();
            host.bring_up("eth0", [format!("{}/24", Emulator::address(index))]).unwrap();
            this.limit_sending(index, LINK_MBIT);
            this.limit_receiving(index, LINK_MBIT);
        }
        for (index, host) in this.hosts.iter().enumerate() {
            host.wait_for_carrier("eth0").unwrap();
            this.switch.wait_for_carrier(&format!("port{index}")).unwrap();
        }
        let include = Path::new(env!("CARGO_MANIFEST_DIR")).join("../include");
        let mut compiler = command("cc", "-o ring -I");
        run(compiler.arg(include).arg(fixture("ring.c")).arg("-ldl").current_dir(&this.folder)).passed();
        this
    }

    pub fn limit_sending(&self, host: usize, mbit: u32) {
        limit(&self.hosts[host], "eth0", mbit, QUEUE_KIB);
    }

    pub fn limit_receiving(&self, host: usize, mbit: u32) {
        limit(&self.switch, &format!("port{host}"), mbit, QUEUE_KIB);
    }

    /// The same with next to no queue, as a policer has.
    pub fn police_receiving(&self, host: usize, mbit: u32) {
        limit(&self.switch, &format!("port{host}"), mbit, POLICER_KIB);
    }

    /// A launcher's connections from one host to each other: the near end, and the far one.
    pub fn connect_from(&self, host: usize) -> Vec<(TcpStream, TcpStream)> {
        let address = (Emulator::address(host), 0);
        let listener = self.hosts[host].enter(|| Ok(TcpListener::bind(address)?)).unwrap();
        let connect = |other: usize| {
            let far = self.hosts[other].enter(|| Ok(TcpStream::connect(listener.local_addr()?)?)).unwrap();
            (listener.accept().unwrap().0, far)
        };
        (0..HOSTS).filter(|&other| other != host).map(connect).collect()
    }

    /// The folder that all jobs share.
    pub fn records(&self) -> PathBuf {
        self.folder.path().join("records")
    }

    /// Starts a job that is known by its `communicator`. `variables` gives those of one rank that
    /// differ from the usual, in which it computes for a fifth of an all-reduce's time.
    pub fn start(
        &self,
        communicator: &str,
        local: usize,
        variables: impl Fn(usize) -> Vec<(&'static str, usize)>,
    ) -> Job {
        let rank = |rank: usize| {
            let mut command = command(self.folder.path().join("ring").to_str().unwrap(), "");
            let usual = [
                ("RANK", rank),
                ("WORLD_SIZE", HOSTS * local),
                ("LOCAL_WORLD_SIZE", local),
                ("RING_STEPS", LONGEST_S * 1000 / all_reduce_ms(local)),
                ("RING_COMPUTE_MS", all_reduce_ms(local) / 5),
                ("RING_LAST_COMPUTE_S", LONGEST_S),
            ];
            command.envs(
                usual.into_iter().chain(variables(rank)).map(|(name, value)| (name, value.to_string())),
            );
            command.envs([("RING_COMMUNICATOR", communicator), ("NCCL_SOCKET_IFNAME", "eth0")]);
            command.env("RING_PLUGIN", plugin_library()).env("NCCL_BRAID_RECORD_DIR", self.records());
            command.env("RING_MEMORY", self.folder.path().join(communicator));
            self.hosts[rank / local].place(&mut command).unwrap();
            let name = host_name(rank / local);
            let take_name = move || {
                unshare(CloneFlags::CLONE_NEWUTS)?;
                Ok(nix::unistd::sethostname(&name)?)
            };
            // SAFETY: the closure makes only system calls and allocates nothing.
            start(unsafe { command.pre_exec(take_name) })
        };
        Job { ranks: (0..HOSTS * local).map(rank).collect() }
    }

    /// Runs a subcommand that prints JSON, beside the folder `records`. Null if it fails, as it does
    /// when a busy machine keeps an exporter from answering in time.
    pub fn ask(&self, words: &str) -> Value {
        serde_json::from_str(&self.say(&format!("{words} -J"))).unwrap_or_default()
    }

    pub fn say(&self, words: &str) -> String {
        run(braid(words).current_dir(&self.folder)).out
    }
}

impl Job {
    /// Waits until every rank is "running", or "computing" after its last step.
    pub fn wait_until(&self, state: &str) {
        self.ranks.iter().for_each(|rank| _ = rank.line_after(&format!("ring: {state}")));
    }

    pub fn selection(&self) -> String {
        format!("--pid {}", Vec::from_iter(self.ranks.iter().map(|it| it.pid().to_string())).join(","))
    }
}
