//! `braid perf`: nccl-tests and a recommender's training step, through a plugin's C table.

mod dlrm;
mod element;
mod engine;
mod gpu_flags;
mod kernels;
mod meter;
mod model;
mod plan;
pub mod rank;
pub mod report;
mod settings;
mod sweep;
mod workload;

use std::io::BufReader;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use braid_testkit::network::{Emulator, control};
use braid_testkit::process::Ranks;

use crate::job::launcher::{self, DEFAULT_PORT, Placement, Seat};
use crate::job::network::{self, Kind, Network};
use crate::plugin::Choice;
use rank::{Assignment, Benchmark, INTERFACE_VARIABLE, Stdin};
pub use settings::Settings;
pub use workload::Workload;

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
    /// Also write the results to this file as JSON, or with - to standard output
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
    emulation: network::Changes,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args { workload, plugin, net, json, setup } = args;
    let (placement, networks) = setup.place(&workload, &[net])?;
    let network = networks[0].description.clone();
    let benchmark = Benchmark { workload, plugin, settings: setup.settings, network, json, in_place: true };
    if let Placement::Seated(seat) = placement {
        return rank::serve(Assignment { seat, benchmark, quiet: false, stdin: None });
    }
    let passed = supervise(&benchmark, &placement, &networks[0], |_| {})?;
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Setup {
    /// Finds this process's place and its networks, and refuses what cannot run before anything is started.
    pub fn place(&self, workload: &Workload, kinds: &[Kind]) -> Result<(Placement, Vec<Network>)> {
        let placement = self.placement.placement()?;
        workload.validate(placement.ranks())?;
        report::min_bandwidth()?;
        if let Some(flags) = workload.ignored_flags().filter(|_| placement.leads()) {
            eprintln!("braid: ignoring {flags}, which only concern a GPU");
        }
        let unemulated = match placement {
            Placement::Local(ranks) => {
                workload.ensure_room(self.settings.shape(0, ranks), ranks)?;
                "within one host"
            }
            Placement::Seated(_) => {
                ensure!(
                    kinds.iter().all(|&kind| kind == Kind::Host),
                    "an emulated network starts its own ranks: use it with --ranks, not under a launcher"
                );
                "host network"
            }
        };
        let networks = self.emulation.networks(kinds, placement.ranks(), unemulated)?;
        Ok((placement, networks))
    }
}

/// Runs this process's share of the ranks as children, and returns whether the benchmark passed.
/// `adjust` has the last word on each rank's command.
pub fn supervise(
    benchmark: &Benchmark,
    placement: &Placement,
    network: &Network,
    adjust: impl Fn(&mut Command),
) -> Result<bool> {
    let program = std::env::current_exe().context("cannot find this program's file")?;
    let command = |seat: Seat, stdin: Option<(Stdin, OwnedFd)>| -> Result<Command> {
        let quiet = seat.rank > 0 && matches!(placement, Placement::Local(_));
        let (stdin, socket) = stdin.unzip();
        let assignment = Assignment { seat, benchmark: benchmark.clone(), quiet, stdin };
        let mut command = Command::new(&program);
        command.arg("rank").arg(serde_json::to_string(&assignment)?);
        command.stdin(socket.map_or(Stdio::null(), Stdio::from));
        adjust(&mut command);
        Ok(command)
    };
    let mut processes = Ranks::default();
    let passes = |processes: Ranks| Ok(processes.wait(None)?.is_none());
    match (placement, &network.profile) {
        (Placement::Seated(seat), _) => processes.start(seat.rank, command(seat.clone(), None)?)?,
        (&Placement::Local(ranks), None) => {
            // Bound here and handed to rank 0, so that no other program can take the port between.
            let listener =
                TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
            let port = listener.local_addr()?.port();
            let mut stdin = Some((Stdin::Listener, listener.into()));
            for rank in 0..ranks {
                let seat = Seat { rank, ranks, host: Ipv4Addr::LOCALHOST.to_string(), port };
                processes.start(rank, command(seat, stdin.take())?)?;
            }
        }
        (&Placement::Local(ranks), Some(profile)) => {
            let emulator = Emulator::new(profile.clone(), ranks, Some(DEFAULT_PORT))?;
            let (socket, far_end) = UnixStream::pair()?;
            let mut stdin = Some((Stdin::Emulator, far_end.into()));
            for (rank, host) in emulator.hosts().iter().enumerate() {
                let seat = Seat { rank, ranks, host: Emulator::address(0).to_string(), port: DEFAULT_PORT };
                let mut command = command(seat, stdin.take())?;
                command.env(INTERFACE_VARIABLE, emulator.interfaces().join(","));
                host.place(command.env("NCCL_SOCKET_FAMILY", "AF_INET"))?;
                processes.start(rank, command)?;
            }
            return std::thread::scope(|scope| {
                // It serves until rank 0 ends. If it fails, the closed socket ends rank 0.
                let emulator = &emulator;
                let server = scope.spawn(move || control::serve(emulator, BufReader::new(&socket), &socket));
                let passed = passes(processes);
                server.join().expect("the emulator does not panic").and(passed)
            });
        }
    }
    passes(processes)
}
