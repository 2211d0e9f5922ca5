//! `braid perf`: nccl-tests and a recommender's training step, through a plugin's C table.

mod dlrm;
mod element;
mod engine;
mod kernels;
mod meter;
mod plan;
pub mod rank;
pub mod report;
mod sweep;
mod workload;

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use serde::{Deserialize, Serialize};

use crate::job::launcher::{self, DEFAULT_PORT, Placement, Seat};
use crate::job::network::{self, Kind, Network, Rates};
use crate::job::processes::Processes;
use crate::plugin::Choice;
use plan::Shape;
use rank::{Assignment, Benchmark, INTERFACE_VARIABLE};
pub use workload::Workload;

/// NCCL's own limit.
const MAX_CHANNELS: i64 = 64;

#[derive(clap::Args)]
#[command(subcommand_value_name = "BENCHMARK", subcommand_help_heading = "Benchmarks")]
pub struct Args {
    #[command(subcommand)]
    workload: Workload,
    /// The transport: braid, socket, socket-THREADSxSOCKETS or a plugin's path, then any
    /// ",VARIABLE=VALUE" and ",abi=N"
    #[arg(long, global = true, default_value = "braid", value_name = "TRANSPORT")]
    plugin: Choice,
    /// The network; an emulated one needs root
    #[arg(long, global = true, value_enum, ignore_case = true, default_value = "host")]
    net: Kind,
    /// Also write the results to this file, as JSON
    #[arg(short = 'J', long, alias = "output_file", global = true, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten)]
    setup: Setup,
}

/// The flags of every command that runs benchmarks.
#[derive(clap::Args)]
pub struct Setup {
    #[command(flatten)]
    pub placement: launcher::Flags,
    #[command(flatten)]
    pub settings: Settings,
    #[command(flatten)]
    pub rates: Rates,
}

#[derive(clap::Args, Clone, Serialize, Deserialize)]
#[command(next_help_heading = "Transport")]
pub struct Settings {
    /// NCCL channels, each with connections of its own
    #[arg(long, global = true, default_value_t = 2, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_CHANNELS))]
    pub channels: u8,
    /// Which of the transport's devices to use
    #[arg(long, global = true, default_value_t = 0, value_name = "INDEX")]
    device: usize,
    /// The libnccl to take NCCL's Socket transport from [default: the loader's libnccl.so.2]
    #[arg(long, global = true, env = "BRAID_LIBNCCL", value_name = "FILE")]
    libnccl: Option<PathBuf>,
    /// Give up on a rank that is absent or silent, or a transfer that stands still, for this long
    #[arg(short = 'T', long, global = true, default_value_t = 60, value_name = "SECONDS", value_parser = value_parser!(u64).range(2..=86_400))]
    timeout: u64,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args { workload, plugin, net, json, setup } = args;
    let placement = setup.place(&workload, &[net])?;
    let network = setup.describe(&placement, net);
    let benchmark = Benchmark { workload, plugin, settings: setup.settings, network, json, in_place: true };
    if let Placement::Seated(seat) = placement {
        return rank::serve(Assignment { seat, benchmark, quiet: false, listens_on_stdin: false });
    }
    let passed = supervise(&benchmark, &placement, net, setup.rates, |_| {})?;
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Setup {
    /// Finds this process's place, and refuses what cannot run before anything is started.
    pub fn place(&self, workload: &Workload, networks: &[Kind]) -> Result<Placement> {
        let placement = self.placement.placement()?;
        workload.validate(placement.ranks())?;
        report::min_bandwidth()?;
        match placement {
            Placement::Local(ranks) => {
                workload
                    .ensure_room(Shape { rank: 0, ranks, channels: self.settings.channels.into() }, ranks)?;
            }
            Placement::Seated(_) => ensure!(
                networks.iter().all(|&kind| kind == Kind::Host),
                "an emulated network starts its own ranks: use it with --ranks, not under a launcher"
            ),
        }
        Ok(placement)
    }

    pub fn describe(&self, placement: &Placement, net: Kind) -> String {
        match (placement, net) {
            (Placement::Local(_), Kind::Host) => "within one host".into(),
            _ => self.rates.describe(net),
        }
    }
}

/// Runs this process's share of the ranks as children, and returns whether the benchmark passed.
/// `adjust` has the last word on each rank's command.
pub fn supervise(
    benchmark: &Benchmark,
    placement: &Placement,
    net: Kind,
    rates: Rates,
    adjust: impl Fn(&mut Command),
) -> Result<bool> {
    let program = std::env::current_exe().context("cannot find this program's file")?;
    let command = |seat: Seat, listener: Option<TcpListener>| -> Result<Command> {
        let (quiet, listens_on_stdin) =
            (seat.rank > 0 && matches!(placement, Placement::Local(_)), listener.is_some());
        let assignment = Assignment { seat, benchmark: benchmark.clone(), quiet, listens_on_stdin };
        let mut command = Command::new(&program);
        command.arg("rank").arg(serde_json::to_string(&assignment)?);
        command.stdin(listener.map_or(Stdio::null(), |listener| OwnedFd::from(listener).into()));
        adjust(&mut command);
        Ok(command)
    };
    let mut processes = Processes::default();
    match *placement {
        Placement::Seated(ref seat) => processes.start(seat.rank, command(seat.clone(), None)?)?,
        Placement::Local(ranks) if net == Kind::Host => {
            // Bound here and handed to rank 0, so that no other program can take the port between.
            let listener =
                TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
            let (port, mut listener) = (listener.local_addr()?.port(), Some(listener));
            for rank in 0..ranks {
                let seat = Seat { rank, ranks, host: Ipv4Addr::LOCALHOST.to_string(), port };
                processes.start(rank, command(seat, listener.take())?)?;
            }
        }
        Placement::Local(ranks) => {
            let network = Network::new(net, rates, ranks)?;
            for rank in 0..ranks {
                let mut command =
                    command(Seat { rank, ranks, host: Network::address(0), port: DEFAULT_PORT }, None)?;
                command.env(INTERFACE_VARIABLE, network::INTERFACE).env("NCCL_SOCKET_FAMILY", "AF_INET");
                network.place(rank, &mut command)?;
                processes.start(rank, command)?;
            }
            return network.operate(|| processes.wait());
        }
    }
    processes.wait()
}
