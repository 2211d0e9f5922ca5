//! What an emulated network is like, and the networks that have names.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The hosts share one /24.
const HOSTS: RangeInclusive<usize> = 2..=254;
/// From the least that IPv6 allows to the most that an IP packet holds.
const MTUS: RangeInclusive<u32> = 1280..=65535;
/// As many as NCCL fuses into one device.
const INTERFACES: RangeInclusive<u8> = 1..=8;
/// The largest MTU that Google Cloud allows, and its default.
const JUMBO_MTU: u32 = 8896;
const CLOUD_MTU: u32 = 1460;
/// Named on the route, so that this machine's default does not matter.
const DEFAULT_CONGESTION: &str = "cubic";
/// A drift runs `tc` on every host, which takes about this long.
const LEAST_DRIFT_S: f64 = 0.01;
/// A period that no run reaches.
const MOST_DRIFT_S: f64 = 86_400.0;
pub(super) const MILLION: u32 = 1_000_000;

/// What goes wrong once the warm-up is over.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fault {
    #[serde(alias = "")]
    None,
    /// One path in `every` drops everything; without a switch, one connection of host 0 does.
    Blackhole,
    /// A connection of host 0 is reset twice a second.
    Reset,
    /// The round trip becomes 100 ms.
    Detour,
}

/// Rates are each way, and 0 is no limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub link_mbit: u32,
    /// The cap on each connection.
    pub flow_mbit: u32,
    /// The rate of one connection in `every`; behind the switch, of one path.
    pub slow_mbit: u32,
    pub every: u32,
    /// How often the slow ones change, once the warm-up is over.
    pub drift_s: f64,
    pub loss_ppm: u32,
    /// Packets in a million that have two bytes changed, which TCP does not notice.
    #[serde(default)]
    pub damage_ppm: u32,
    pub fault: Fault,
    pub mtu: u32,
    pub congestion: String,
    /// Those after the first are unshaped veth pairs.
    pub interfaces: u8,
    /// With a round trip, the switch joins the hosts, and the cap and the loss happen there.
    pub rtt_us: u32,
    /// The size of each queue in the switch.
    pub buffer_kib: u32,
    /// A flow above its cap loses packets, and does not queue.
    pub policed: bool,
    /// Equal-cost paths to each host, chosen by a hash of the addresses and ports.
    pub paths: u8,
    pub path_mbit: u32,
    /// A host's own queue is a FIFO. Otherwise it serves connections in turn, as fq does.
    pub fifo: bool,
    /// The switch's port to this host runs at `slow_host_mbit`.
    pub slow_host: usize,
    pub slow_host_mbit: u32,
}

#[derive(Debug, PartialEq)]
pub struct Preset {
    pub name: &'static str,
    pub about: &'static str,
    pub profile: Profile,
}

/// The rates are a cloud's ratios, scaled down to what two cores can carry.
#[rustfmt::skip]
pub static PRESETS: LazyLock<Vec<Preset>> = LazyLock::new(|| {
    let clean = || Profile {
        link_mbit: 0, flow_mbit: 0, slow_mbit: 0, drift_s: 0.0, loss_ppm: 0, damage_ppm: 0, fault: Fault::None,
        // A prime, so that it divides no usual number of flows.
        every: 7,
        mtu: JUMBO_MTU, congestion: DEFAULT_CONGESTION.into(), interfaces: 1,
        rtt_us: 0, buffer_kib: 1024, policed: false, paths: 0, path_mbit: 0, fifo: false,
        slow_host: 0, slow_host_mbit: 0,
    };
    let capped = || Profile { link_mbit: 4000, flow_mbit: 250, ..clean() };
    let fabric = |link_mbit, rtt_us, buffer_kib| Profile { link_mbit, rtt_us, buffer_kib, ..clean() };
    let zone = || Profile { flow_mbit: 400, ..fabric(2000, 1000, 1024) };
    let ecmp = || Profile { paths: 8, path_mbit: 400, every: 4, ..fabric(2000, 1000, 512) };
    [
        ("clean", "Namespaces with no shaping", clean()),
        ("capped", "Each link and each connection has a rate limit", capped()),
        ("straggler", "Capped, and one connection in 7 is slow", Profile { slow_mbit: 25, ..capped() }),
        ("drifting", "Straggler, and the slow connections change every 250 ms",
            Profile { slow_mbit: 25, drift_s: 0.25, ..capped() }),
        ("lossy", "Capped, and 0.5% of packets are lost", Profile { loss_ppm: 5000, ..capped() }),
        ("blackhole", "Capped, and after the warm-up one connection in 7 goes silent",
            Profile { fault: Fault::Blackhole, ..capped() }),
        ("reset", "Capped, and a connection is reset twice a second", Profile { fault: Fault::Reset, ..capped() }),
        ("lan", "A switch with a round trip of 0.2 ms and small buffers",
            Profile { mtu: 1500, ..fabric(2500, 200, 512) }),
        ("zone", "A switch with a round trip of 1 ms, which queues each flow to a cap", zone()),
        ("policed", "Zone, but a flow loses what exceeds its cap", Profile { policed: true, ..zone() }),
        ("ecmp", "A switch that hashes flows onto 8 paths", ecmp()),
        ("hotspot", "Ecmp, and 2 paths are slow; which ones changes every second",
            Profile { slow_mbit: 40, drift_s: 1.0, ..ecmp() }),
        ("deadpath", "Ecmp, and after the warm-up 2 paths drop everything",
            Profile { fault: Fault::Blackhole, ..ecmp() }),
        ("region", "A round trip of 20 ms, and 100 packets in a million lost",
            Profile { loss_ppm: 100, mtu: CLOUD_MTU, ..fabric(2000, 20_000, 4096) }),
        ("wan", "A round trip of 60 ms, and 20 packets in a million lost",
            Profile { loss_ppm: 20, mtu: CLOUD_MTU, ..fabric(1000, 60_000, 8192) }),
        ("detour", "After the warm-up, a round trip of 0.2 ms becomes 100 ms",
            Profile { fault: Fault::Detour, ..fabric(1000, 200, 8192) }),
    ]
    .map(|(name, about, profile)| Preset { name, about, profile })
    .into()
});

/// A cloud's own rates. Only ranks on a slowed clock can fill them, so no group of networks has them.
pub static CLOUDS: LazyLock<Vec<Preset>> = LazyLock::new(|| {
    let zone = &PRESETS.iter().find(|preset| preset.name == "zone").expect("it is listed").profile;
    let cloud =
        |link_mbit, flow_mbit| Profile { link_mbit, flow_mbit, rtt_us: 60, buffer_kib: 4096, ..zone.clone() };
    [
        ("cloud", "100 Gbit/s behind a switch; needs --cores", cloud(100_000, 0)),
        ("cloud25", "25 Gbit/s behind a switch; needs --cores", cloud(25_000, 0)),
        ("cloudcap", "Cloud, and each flow is queued to 10 Gbit/s", cloud(100_000, 10_000)),
    ]
    .map(|(name, about, profile)| Preset { name, about, profile })
    .into()
});

impl Preset {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        PRESETS.iter().chain(CLOUDS.iter())
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        Self::all().find(|preset| preset.name == name).with_context(|| {
            let names: Vec<_> = Self::all().map(|preset| preset.name).collect();
            format!("no network {name:?}; there are {}", names.join(", "))
        })
    }
}

impl Profile {
    pub fn has_switch(&self) -> bool {
        self.rtt_us > 0
    }

    pub(super) fn is_shaped(&self) -> bool {
        let limits = [self.link_mbit, self.flow_mbit, self.slow_mbit, self.loss_ppm];
        limits != [0; 4] || self.fault != Fault::None
    }

    /// Applies changes such as `rtt_us=5000`.
    pub fn changed(&self, changes: &[String]) -> Result<Self> {
        changes.iter().try_fold(self.clone(), |profile, change| {
            profile.with(change).with_context(|| format!("cannot set {change}"))
        })
    }

    fn with(&self, change: &str) -> Result<Self> {
        let (name, text) = change.split_once('=').context("expected FIELD=VALUE")?;
        let Value::Object(mut fields) = serde_json::to_value(self)? else { unreachable!("it is a struct") };
        let Some(field) = fields.get_mut(name) else {
            bail!("the fields are {}", fields.keys().cloned().collect::<Vec<_>>().join(", "));
        };
        *field = match (&field, text) {
            (Value::String(_), _) => text.into(),
            (Value::Bool(_), "1" | "true") => true.into(),
            (Value::Bool(_), "0" | "false") => false.into(),
            (Value::Bool(_), _) => bail!("expected 0 or 1"),
            _ => Value::Number(text.parse().ok().context("expected a number")?),
        };
        Ok(serde_json::from_value(fields.into())?)
    }

    /// Divides the network's rates, so that a few cores can fill many links.
    pub fn slower(mut self, divisor: u32) -> Result<Self> {
        for mbit in [&mut self.link_mbit, &mut self.flow_mbit, &mut self.slow_mbit, &mut self.path_mbit] {
            ensure!(*mbit == 0 || *mbit >= divisor, "{mbit} Mbit/s divided by {divisor} is less than 1");
            *mbit /= divisor;
        }
        Ok(self)
    }

    /// The real network that looks like this one to a clock that runs `dilation` times slower.
    pub fn dilated(self, dilation: u32) -> Result<Self> {
        let slow_host_mbit = self.slow_host_mbit.div_ceil(dilation);
        let (rtt_us, drift_s) = (self.rtt_us.saturating_mul(dilation), self.drift_s * f64::from(dilation));
        let slowed = Self { rtt_us, drift_s, slow_host_mbit, ..self }.slower(dilation);
        slowed.context("the network is too slow for a slowed clock")
    }

    /// Refuses a network that cannot be built, or that would not do what its fields say.
    pub fn validate(&self, hosts: usize) -> Result<()> {
        fn within<T: PartialOrd + fmt::Display>(
            name: &str,
            value: T,
            range: RangeInclusive<T>,
        ) -> Result<()> {
            ensure!(
                range.contains(&value),
                "{name} must be {} to {}, not {value}",
                range.start(),
                range.end()
            );
            Ok(())
        }
        within("the ranks of an emulated network", hosts, HOSTS)?;
        within("mtu", self.mtu, MTUS)?;
        within("interfaces", self.interfaces, INTERFACES)?;
        within("loss_ppm", self.loss_ppm, 0..=MILLION)?;
        within("damage_ppm", self.damage_ppm, 0..=MILLION)?;
        within("slow_host", self.slow_host, 0..=hosts - 1)?;
        ensure!(self.every > 0, "every must be at least 1");
        ensure!(self.interfaces == 1 || hosts == 2, "several interfaces join only 2 hosts");
        let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        ensure!(is_name(&self.congestion), "{:?} is not the name of a congestion control", self.congestion);
        if self.drift_s != 0.0 {
            within("drift_s", self.drift_s, LEAST_DRIFT_S..=MOST_DRIFT_S)?;
            ensure!(self.slow_mbit > 0, "drift_s needs slow_mbit");
            ensure!(self.fault == Fault::None, "drift_s does not combine with a fault");
        }
        if self.has_switch() {
            ensure!(self.link_mbit > 0, "behind the switch, link_mbit must be at least 1");
            ensure!(
                self.buffer_kib >= self.mtu.div_ceil(1024),
                "buffer_kib must hold a packet of {} bytes",
                self.mtu
            );
            ensure!(self.paths == 0 || self.path_mbit > 0, "paths needs path_mbit");
            let by_path = self.slow_mbit > 0 || self.fault == Fault::Blackhole;
            ensure!(self.paths > 0 || !by_path, "behind the switch, slow_mbit and a blackhole need paths");
        } else {
            let needs_switch = [
                ("a slow host", self.slow_host_mbit > 0),
                ("a detour", self.fault == Fault::Detour),
                ("paths", self.paths > 0),
                ("policed", self.policed),
                ("fifo", self.fifo),
            ];
            if let Some((what, _)) = needs_switch.iter().find(|(_, asked)| *asked) {
                bail!("{what} needs the switch: choose a fabric such as lan, or set rtt_us");
            }
        }
        Ok(())
    }

    /// The figures that set it apart from a clean network, such as `links 4000 Mbit/s, flows 250`.
    pub fn describe(&self) -> String {
        let Self { link_mbit, flow_mbit, slow_mbit, every, mtu, congestion, paths, path_mbit, .. } = self;
        let parts = [
            (*link_mbit > 0, format!("links {link_mbit} Mbit/s")),
            (*flow_mbit > 0, format!("flows {flow_mbit}{}", if self.policed { " policed" } else { "" })),
            (*paths > 0, format!("{paths} paths of {path_mbit}")),
            (*slow_mbit > 0, format!("1 in {every} at {slow_mbit}")),
            (self.slow_host_mbit > 0, format!("host {} at {}", self.slow_host, self.slow_host_mbit)),
            (self.loss_ppm > 0, format!("{}% loss", f64::from(self.loss_ppm) / 1e4)),
            (self.has_switch(), format!("round trip {} ms", f64::from(self.rtt_us) / 1e3)),
            (self.has_switch(), format!("buffers {} KiB", self.buffer_kib)),
            (*mtu != JUMBO_MTU, format!("MTU {mtu}")),
            (congestion != DEFAULT_CONGESTION, congestion.clone()),
            (self.fifo, "FIFO".into()),
        ];
        parts.into_iter().filter_map(|(shown, part)| shown.then_some(part)).collect::<Vec<_>>().join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(name: &str, changes: &str) -> Result<Profile> {
        let changes: Vec<_> = changes.split_whitespace().map(String::from).collect();
        let profile = Preset::named(name)?.profile.changed(&changes)?;
        profile.validate(4).map(|()| profile)
    }

    #[test]
    fn every_named_network_can_be_built() {
        assert!(PRESETS.iter().all(|preset| preset.profile.validate(254).is_ok()));
        assert!(PRESETS[0].profile.validate(255).is_err());
    }

    #[test]
    fn fields_of_every_type_can_be_set_and_rates_divided() {
        let profile = changed("hotspot", "rtt_us=5000 fifo=1 congestion=bbr drift_s=2").unwrap();
        assert_eq!(
            profile.clone().slower(40).unwrap().describe(),
            "links 50 Mbit/s, 8 paths of 10, 1 in 4 at 1, round trip 5 ms, buffers 512 KiB, bbr, FIFO"
        );
        assert_eq!(profile.slower(41).unwrap_err().to_string(), "40 Mbit/s divided by 41 is less than 1");
        assert_eq!(changed("deadpath", "fault=").unwrap(), changed("ecmp", "").unwrap());
    }

    #[test]
    fn impossible_networks_are_refused_with_the_reason() {
        for (name, changes, reason) in [
            ("moon", "", "there are clean, capped"),
            ("lan", "rtt", "expected FIELD=VALUE"),
            ("lan", "rtt=5", "the fields are buffer_kib"),
            ("lan", "rtt_us=soon", "expected a number"),
            ("lan", "rtt_us=-1", "cannot set rtt_us=-1"),
            ("lan", "fifo=2", "expected 0 or 1"),
            ("lan", "fault=fire", "unknown variant `fire`"),
            ("lan", "mtu=1279", "mtu must be 1280 to 65535"),
            ("lan", "congestion=a;b", "not the name of a congestion control"),
            ("lan", "link_mbit=0", "link_mbit must be at least 1"),
            ("lan", "buffer_kib=1", "must hold a packet"),
            ("lan", "slow_mbit=5", "need paths"),
            ("lan", "slow_host=4", "slow_host must be 0 to 3"),
            ("lan", "interfaces=2", "only 2 hosts"),
            ("hotspot", "drift_s=-1", "drift_s must be"),
            ("hotspot", "every=0", "every must be at least 1"),
            ("capped", "fifo=1", "fifo needs the switch"),
        ] {
            let error = format!("{:#}", changed(name, changes).unwrap_err());
            assert!(error.contains(reason), "{changes}: {error}");
        }
    }
}
