//! The flags that choose an emulated network and change it.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use braid_testkit::network::{CLOUDS, Preset, Profile};
use clap::builder::PossibleValue;
use clap::{ValueEnum, value_parser};

use super::cores::SlowedClock;
use super::launcher::Placement;

/// A value of `--net`.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Host,
    Emulated(&'static Preset),
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Emulated(preset) => preset.name,
        }
    }
}

impl ValueEnum for Kind {
    fn value_variants<'a>() -> &'a [Self] {
        static KINDS: LazyLock<Vec<Kind>> =
            LazyLock::new(|| [Kind::Host].into_iter().chain(Preset::all().map(Kind::Emulated)).collect());
        &KINDS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let about = match self {
            Self::Host => "No emulation: loopback, or the real network under a launcher (needs no root)",
            Self::Emulated(preset) => preset.about,
        };
        let plural = (self.name() == "straggler").then_some("stragglers");
        Some(PossibleValue::new(self.name()).help(about).aliases(plural))
    }
}

/// The network of one run.
pub struct Network {
    pub name: &'static str,
    /// Says in words what carries the traffic.
    pub description: String,
    /// None if nothing is emulated.
    pub profile: Option<Profile>,
    pub is_cloud: bool,
    /// The ranks' clock. The description is as they see the network, and the profile as it really is.
    pub clock: Option<SlowedClock>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Emulated networks")]
pub struct Changes {
    /// Rate of each rank's link, each way, where the network limits it
    #[arg(long, global = true, value_name = "MBIT", value_parser = value_parser!(u32).range(1..=400_000))]
    link_mbit: Option<u32>,
    /// Rate of each connection, where the network limits it
    #[arg(long, global = true, value_name = "MBIT", value_parser = value_parser!(u32).range(1..=400_000))]
    flow_mbit: Option<u32>,
    /// Rate of a straggling connection or a hot path
    #[arg(long, global = true, value_name = "MBIT", value_parser = value_parser!(u32).range(1..=400_000))]
    slow_mbit: Option<u32>,
    /// Change the network, as in rtt_us=5000, buffer_kib=256, congestion=bbr or fifo=1; may repeat
    #[arg(long, global = true, value_name = "FIELD=VALUE", value_delimiter = ',')]
    set: Vec<String>,
    /// Divide every rate, so that a few cores can fill many links
    #[arg(long, global = true, default_value_t = 1, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    slower: u32,
    /// The rate at which one rank receives from the switch; --slower does not divide it
    #[arg(long, global = true, value_name = "RANK:MBIT", value_parser = rank_and_rate)]
    slow_host: Option<(usize, u32)>,
}

fn rank_and_rate(text: &str) -> Result<(usize, u32), &'static str> {
    match text.split_once(':').map(|(rank, mbit)| (rank.parse(), mbit.parse())) {
        Some((Ok(rank), Ok(mbit @ 1..))) => Ok((rank, mbit)),
        _ => Err("expected a rank and a rate above 0, such as 2:125"),
    }
}

impl Changes {
    pub fn networks(
        &self,
        kinds: &[Kind],
        placement: &Placement,
        clock: Option<SlowedClock>,
    ) -> Result<Vec<Network>> {
        let (ranks, is_local) = (placement.ranks(), matches!(placement, Placement::Local(_)));
        let unemulated = if is_local { "within one host" } else { "host network" };
        ensure!(
            is_local || kinds.iter().all(|&kind| kind == Kind::Host),
            "an emulated network starts its own ranks: use it with --ranks, not under a launcher"
        );
        ensure!(
            is_local || clock.is_none(),
            "--cores starts its own ranks: use it with --ranks, not under a launcher"
        );
        let cores = clock.map(|clock| format!(", {}", clock.describe())).unwrap_or_default();
        let changes = !self.set.is_empty() || self.slower > 1 || self.slow_host.is_some();
        ensure!(
            !changes || kinds.iter().any(|&kind| kind != Kind::Host),
            "--set, --slower and --slow-host change an emulated network: choose one with --net"
        );
        let network = |&kind: &Kind| {
            let name = kind.name();
            let Kind::Emulated(preset) = kind else {
                let description = format!("{unemulated}{cores}");
                return Ok(Network { name, description, profile: None, is_cloud: false, clock });
            };
            let is_cloud = CLOUDS.contains(preset);
            ensure!(
                !is_cloud || clock.is_some(),
                "--net {name} is faster than the emulator: it needs --cores, such as 12, which perf and compare take"
            );
            let profile = self.apply(&preset.profile, ranks).with_context(|| format!("--net {name}"))?;
            let figures = profile.describe();
            let colon = if figures.is_empty() { "" } else { ": " };
            let description = format!("emulated {name} network{colon}{figures}{cores}");
            let dilation = clock.map_or(1, |clock| clock.dilation);
            let profile = profile.dilated(dilation).with_context(|| format!("--net {name}"))?;
            Ok(Network { name, description, profile: Some(profile), is_cloud, clock })
        };
        kinds.iter().map(network).collect()
    }

    fn apply(&self, preset: &Profile, ranks: usize) -> Result<Profile> {
        let rate = |usual: u32, flag: Option<u32>| flag.filter(|_| usual > 0).unwrap_or(usual);
        let profile = Profile {
            link_mbit: rate(preset.link_mbit, self.link_mbit),
            flow_mbit: rate(preset.flow_mbit, self.flow_mbit),
            slow_mbit: rate(preset.slow_mbit, self.slow_mbit),
            ..preset.clone()
        };
        let mut profile = profile.changed(&self.set)?.slower(self.slower).context("--slower is too large")?;
        if let Some(slow_host) = self.slow_host {
            (profile.slow_host, profile.slow_host_mbit) = slow_host;
        }
        profile.validate(ranks).map(|()| profile)
    }
}
