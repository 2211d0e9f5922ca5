//! Two hosts in network namespaces, and the faults of the links between them.

pub use braid_testkit::network::Flow;
use braid_testkit::network::{self, Shaper};

/// New connections take this many rates in turn.
const RATES: u32 = 70;
/// A class after those that connections take, and its rate, which is too fast to pass for silence.
const THROTTLED: (u32, u32) = (2 * RATES + 1, 5);
const MTU: u32 = 8896;

/// Says aloud that the test is skipped if it cannot; in CI that is a failure.
pub fn can_make_namespaces() -> bool {
    braid_testkit::skip::namespaces().is_some()
}

/// The emulator's host, with a firewall to drop and count packets. Any failure ends the test.
pub struct Host {
    pub name: &'static str,
    pub(super) inner: network::Host,
}

impl Host {
    pub fn new(name: &'static str) -> Self {
        let host = Self { name, inner: network::Host::new().unwrap() };
        host.nft(
            "table inet test {
                chain arriving { type filter hook input priority 0; }
                chain leaving { type filter hook output priority 1; }
                chain counted { type filter hook prerouting priority 0; }
            }",
        );
        host
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.inner.run(line).unwrap()
    }

    #[track_caller]
    pub fn ip(&self, lines: &str) {
        self.inner.ip(lines).unwrap();
    }

    #[track_caller]
    fn nft(&self, rules: &str) {
        self.inner.nft(rules).unwrap();
    }

    pub fn sysctl(&self, name: &str, value: &str) {
        self.inner.sysctl(name, value).unwrap();
    }

    /// Cables an interface to one of another host's, and gives each its addresses.
    pub fn join(&self, link: &str, addresses: &[&str], peer: &Self, peers_link: &str, peers: &[&str]) {
        self.inner.cable(link, &peer.inner, peers_link, MTU).unwrap();
        let ends = [(self, link, addresses), (peer, peers_link, peers)];
        for (host, link, addresses) in ends {
            host.inner.bring_up(link, addresses.iter().map(|it| it.to_string())).unwrap();
        }
        ends.iter().for_each(|(host, link, _)| host.inner.wait_for_carrier(link).unwrap());
    }

    /// A bridge with one container on it.
    pub fn add_bridge(&self, name: &str, address: &str) {
        self.ip(&format!("link add {name} type bridge"));
        self.inner.bring_up(name, [address.into()]).unwrap();
        self.join("veth0", &[], self, "veth1", &[]);
        self.ip(&format!("link set veth0 master {name}"));
        self.inner.wait_for_carrier(name).unwrap();
    }

    pub fn hardware_address(&self, link: &str) -> String {
        self.run(&format!("ip -brief link show dev {link}")).split_whitespace().nth(2).unwrap().into()
    }

    pub fn flows(&self) -> Vec<Flow> {
        self.inner.flows().unwrap()
    }

    pub fn reset(&self, flows: &[Flow]) {
        self.inner.reset(flows).unwrap();
    }

    /// Drops the arriving packets that match, of which their sender learns nothing.
    pub fn discard(&self, matches: impl IntoIterator<Item = impl AsRef<str>>) {
        let rule = |it: &str| format!("add rule inet test arriving {it} counter drop\n");
        self.nft(&matches.into_iter().map(|it| rule(it.as_ref())).collect::<String>());
    }

    /// Answers every arriving TCP packet but a reset as `how` says.
    pub fn reject(&self, how: &str) {
        self.nft(&format!("add rule inet test arriving tcp flags & rst == 0 reject {how}"));
    }

    pub fn reject_once(&self, how: &str) {
        self.nft(&format!(
            "add rule inet test arriving tcp flags syn limit rate 1/day burst 1 packets reject {how}"
        ));
    }

    pub fn damage(&self, ppm: u32) {
        self.inner.damage(ppm, None).unwrap();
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
        let shaper = Shaper {
            interface,
            link_mbit,
            burst_kib: 1024,
            classes: 2 * RATES,
            loss_ppm: 0,
            spared_port: None,
        };
        shaper.install(&self.inner, |class| flow_mbit((class - 1) % RATES)).unwrap();
        shaper.set_rates(&self.inner, [THROTTLED]).unwrap();
    }

    /// Makes flows of a shaped interface share 5 Mbit/s.
    pub fn throttle(&self, flows: &[Flow]) {
        let class = Shaper::class_id(THROTTLED.0);
        let rule = |flow: &Flow| {
            format!("add rule inet test leaving {} meta priority set {class}\n", flow.outbound())
        };
        self.nft(&flows.iter().map(rule).collect::<String>());
    }

    /// Ends all discarding and throttling.
    pub fn heal(&self) {
        self.nft("flush chain inet test arriving\nflush chain inet test leaving");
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
            let link = format!("r{index}");
            let [near, far] = ["1", "2"]
                .map(|number| addresses.iter().map(|it| it.replace('#', number)).collect::<Vec<_>>());
            let [near, far] = [&near, &far].map(|it| it.iter().map(String::as_str).collect::<Vec<_>>());
            network.near.join(&link, &near, &network.far, &link, &far);
        }
        network
    }

    /// One link, `r0`, through a third host whose ports are named after the two.
    pub fn through_a_switch(address: &str) -> (Self, Host) {
        let (network, switch) = (Self::with_links(&[]), Host::new("switch"));
        switch.ip("link add bridge type bridge mcast_snooping 0\nlink set bridge up");
        for (host, number) in network.hosts().into_iter().zip(["1", "2"]) {
            host.join("r0", &[&address.replace('#', number)], &switch, host.name, &[]);
            // Offloaded bursts would pass any MTU.
            host.ip("link set r0 gso_max_segs 1");
            switch.ip(&format!("link set {} master bridge", host.name));
        }
        (network, switch)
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
