//! Two hosts in network namespaces, and the faults of the links between them.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Shaping classes that new connections take in turn.
const CLASSES: u32 = 70;

/// Says aloud that the test is skipped if it cannot; in CI that is a failure.
pub fn can_make_namespaces() -> bool {
    static ALLOWED: LazyLock<bool> = LazyLock::new(|| {
        let probe = "ip -V && nft list ruleset";
        Command::new("unshare")
            .args(["--net", "sh", "-c", probe])
            .output()
            .is_ok_and(|it| it.status.success())
    });
    if !*ALLOWED {
        let need = "needs root, iproute2 and nftables";
        assert!(std::env::var("CI").as_deref() != Ok("true"), "this test {need}, and CI never skips");
        // Not `eprintln!`, which the test runner hides.
        let line = format!("SKIPPED {}: it {need}\n", std::thread::current().name().unwrap());
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    *ALLOWED
}

#[track_caller]
fn run(line: &str, input: &str) -> String {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    let mut child = command
        .args(words)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // A command that fails early says why below.
    let _ = writeln!(child.stdin.take().unwrap(), "{input}");
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{line} {input}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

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
        format!("tcp sport {} tcp dport {}", self.remote, self.local)
    }
}

pub struct Host {
    pub name: &'static str,
    pub namespace: String,
}

impl Host {
    pub fn new(name: &'static str) -> Self {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let namespace = format!("braid-test-{}-{}", std::process::id(), SERIAL.fetch_add(1, Relaxed));
        run(&format!("ip netns add {namespace}"), "");
        let host = Self { name, namespace };
        host.ip("link set lo up");
        host.nft(
            "table inet test {
                chain arriving { type filter hook input priority 0; }
                chain classes { type filter hook output priority 0; }
                chain leaving { type filter hook output priority 1; }
                chain counted { type filter hook prerouting priority 0; }
            }",
        );
        host
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.feed(line, "")
    }

    #[track_caller]
    pub fn ip(&self, lines: &str) {
        self.feed("ip -batch -", lines);
    }

    #[track_caller]
    fn nft(&self, rules: &str) {
        self.feed("nft -f -", rules);
    }

    fn feed(&self, line: &str, input: &str) -> String {
        self.enter(|| run(line, input))
    }

    /// Runs `work` on a thread that is on this host, which is far quicker than `ip netns exec`.
    fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            let namespace = File::open(format!("/run/netns/{}", self.namespace)).unwrap();
            nix::sched::setns(namespace, nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    pub fn sysctl(&self, name: &str, value: &str) {
        self.enter(|| std::fs::write(format!("/proc/sys/net/{name}"), value).unwrap());
    }

    pub fn flows(&self) -> Vec<Flow> {
        let flow = |row: &str| {
            let port = |column| {
                row.split_whitespace().nth(column).unwrap().rsplit(':').next().unwrap().parse().unwrap()
            };
            Flow { local: port(2), remote: port(3) }
        };
        self.run("ss -Htn state established").lines().map(flow).collect()
    }

    pub fn reset(&self, flows: &[Flow]) {
        let each: Vec<_> =
            flows.iter().map(|it| format!("( sport = :{} and dport = :{} )", it.local, it.remote)).collect();
        if !each.is_empty() {
            self.run(&format!("ss -K -tn state established ( {} )", each.join(" or ")));
        }
    }

    /// Drops the arriving packets that match, of which their sender learns nothing.
    pub fn discard(&self, matches: impl IntoIterator<Item = impl AsRef<str>>) {
        let rule = |it: &str| format!("add rule inet test arriving {it} counter drop\n");
        self.nft(&matches.into_iter().map(|it| rule(it.as_ref())).collect::<String>());
    }

    pub fn discarded(&self) -> u64 {
        self.total("arriving", "packets", "")
    }

    /// Starts to count the arriving bytes that match.
    pub fn count(&self, label: &str, matching: &str) {
        self.nft(&format!("add rule inet test counted {matching} counter comment \"{label}\""));
    }

    pub fn counted(&self, label: &str) -> u64 {
        self.total("counted", "bytes", &format!("\"{label}\""))
    }

    fn total(&self, chain: &str, unit: &str, label: &str) -> u64 {
        let rules = self.run(&format!("nft list chain inet test {chain}"));
        let count = |rule: &str| rule.split(' ').skip_while(|word| *word != unit).nth(1)?.parse::<u64>().ok();
        rules.lines().filter(|rule| rule.contains(label)).filter_map(count).sum()
    }

    /// Caps what an interface sends, and the `n`th connection at `flow_mbit(n)`.
    pub fn shape(&self, interface: &str, link_mbit: u32, flow_mbit: impl Fn(u32) -> u32) {
        let class = |id: u32, mbit: u32| {
            format!(
                "class add dev {interface} parent 1:1 classid 1:{id} htb rate 100kbit ceil {mbit}mbit burst 2k cburst 96k quantum 65536\n"
            )
        };
        let lines = format!(
            "qdisc add dev {interface} root handle 1: htb\n\
             class add dev {interface} parent 1: classid 1:1 htb rate {link_mbit}mbit burst 1m cburst 1m quantum 65536\n{}{}",
            class(2, 5),
            (0..CLASSES).map(|n| class(n + 10, flow_mbit(n))).collect::<String>()
        );
        self.feed("tc -batch -", &lines);
        let map: Vec<_> = (0..CLASSES).map(|n| format!("{}: 1:{}", n + 1, n + 10)).collect();
        let rule = format!("add rule inet test classes oifname {interface}");
        self.nft(&format!(
            "{rule} ct mark 0 ct mark set numgen inc mod {CLASSES} offset 1\n{rule} meta priority set ct mark map {{ {} }}",
            map.join(", ")
        ));
    }

    /// Makes flows of a shaped interface share 5 Mbit/s, which is too fast to pass for silence.
    pub fn throttle(&self, flows: &[Flow]) {
        let rule =
            |flow: &Flow| format!("add rule inet test leaving {} meta priority set 1:2\n", flow.outbound());
        self.nft(&flows.iter().map(rule).collect::<String>());
    }

    /// Ends all discarding and throttling.
    pub fn heal(&self) {
        self.nft("flush chain inet test arriving\nflush chain inet test leaving");
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["netns", "del", &self.namespace]).status();
    }
}

/// A pair's sender is on the near host.
pub struct Network {
    pub near: Host,
    pub far: Host,
}

impl Network {
    /// One link, `r0`, from 192.0.2.1 to 192.0.2.2.
    pub fn plain() -> Self {
        Self::with_links(&[&["192.0.2.#/24"]])
    }

    /// Links `r0`, `r1` and so on, each with its addresses, in which `#` is 1 near and 2 far.
    pub fn with_links(links: &[&[&str]]) -> Self {
        let network = Self { near: Host::new("near"), far: Host::new("far") };
        for (index, addresses) in links.iter().enumerate() {
            let (link, far) = (format!("r{index}"), &network.far.namespace);
            network
                .near
                .ip(&format!("link add {link} mtu 8896 type veth peer name {link} mtu 8896 netns {far}"));
            for (host, number) in network.hosts().into_iter().zip(["1", "2"]) {
                let add = |address: &&str| {
                    let at_once = if address.contains(':') { "nodad" } else { "" };
                    format!("addr add {} dev {link} {at_once}\n", address.replace('#', number))
                };
                let addresses: String = addresses.iter().map(add).collect();
                host.ip(&format!("link set {link} addrgenmode none\n{addresses}link set {link} up"));
            }
        }
        // The kernel notes a carrier up to a second late, and only then is an interface running.
        for host in network.hosts() {
            let is_up = |index| host.run(&format!("ip link show r{index}")).contains("state UP");
            super::wait_until("the links", || (0..links.len()).all(is_up));
        }
        network
    }

    pub fn hosts(&self) -> [&Host; 2] {
        [&self.near, &self.far]
    }

    /// Drops everything, both ways.
    pub fn cut(&self) {
        self.hosts().iter().for_each(|host| host.discard([""]));
    }

    /// Drops both ways on flows of the near host.
    pub fn silence(&self, flows: &[Flow]) {
        self.far.discard(flows.iter().map(|flow| flow.outbound()));
        self.near.discard(flows.iter().map(|flow| flow.inbound()));
    }

    pub fn heal(&self) {
        self.hosts().into_iter().for_each(Host::heal);
    }
}
