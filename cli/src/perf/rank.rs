//! The life of one rank: join, load the transport, connect, measure, leave.

use std::net::TcpListener;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use braid_testkit::network::control::Client;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::engine::Engine;
use super::plan::Shape;
use super::report::{Document, RankInfo, Report};
use super::settings::Settings;
use super::sweep;
use super::workload::{Kind, Workload};
use crate::job::launcher::Seat;
use crate::job::team::{Team, Terms};
use crate::plugin::{Choice, Net};

pub const INTERFACE_VARIABLE: &str = "NCCL_SOCKET_IFNAME";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// One benchmark of one transport. It is the same on all ranks.
#[derive(Clone, Serialize, Deserialize)]
pub struct Benchmark {
    pub workload: Workload,
    pub plugin: Choice,
    pub settings: Settings,
    /// Says in words what carries the traffic.
    pub network: String,
    pub json: Option<PathBuf>,
    /// Whether to fill nccl-tests' in-place columns too.
    pub in_place: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub seat: Seat,
    pub benchmark: Benchmark,
    /// Another process on the same terminal says why a run failed.
    pub quiet: bool,
    pub stdin: Option<Stdin>,
}

/// A socket that rank 0 is handed as its standard input.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stdin {
    /// The other ranks connect to it.
    Listener,
    /// It leads to the emulated network.
    Emulator,
}

#[derive(clap::Args)]
pub struct Args {
    /// An `Assignment` in JSON
    assignment: String,
}

pub fn run(args: Args) -> Result<ExitCode> {
    serve(serde_json::from_str(&args.assignment)?)
}

/// Call this before the process has a second thread.
pub fn serve(assignment: Assignment) -> Result<ExitCode> {
    let Assignment { seat, benchmark, quiet, stdin } = assignment;
    // Ranks that meet on loopback are all on this host, and have no business on a real interface.
    let unset = std::env::var_os(INTERFACE_VARIABLE).is_none_or(|name| name.is_empty());
    let loopback = (unset && seat.is_on_loopback()).then(|| (INTERFACE_VARIABLE.into(), "lo".into()));
    for (name, value) in loopback.iter().chain(&benchmark.plugin.environment) {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var(name, value) };
    }
    // NCCL does the same, and an all-to-all over tuned sockets needs it.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    let socket =
        |kind| (stdin == Some(kind)).then(|| std::io::stdin().as_fd().try_clone_to_owned()).transpose();
    let emulator = socket(Stdin::Emulator)?.map(|socket| Client(socket.into()));
    let Benchmark { workload, settings, in_place, .. } = &benchmark;
    let terms = Terms {
        work: serde_json::to_string(&(VERSION, workload, settings.channels, in_place))?,
        timeout: Duration::from_secs(settings.timeout),
        quiet,
        listener: socket(Stdin::Listener)?.map(TcpListener::from),
    };
    let team = Team::join(&seat, terms)?;
    let passed = team.or_abort(take_part(&benchmark, &team, emulator))?;
    team.leave()?;
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns whether the run passed.
fn take_part(benchmark: &Benchmark, team: &Team, emulator: Option<Client>) -> Result<bool> {
    let Benchmark { workload, plugin, settings, .. } = benchmark;
    let shape = settings.shape(team.rank, team.ranks());
    let hostname = &team.members[team.rank].hostname;
    workload.ensure_room(shape, team.members.iter().filter(|member| member.hostname == *hostname).count())?;

    let net = Net::load(&plugin.source, plugin.abi, settings.libnccl.as_deref())?;
    // One transport would read another's handle as its own.
    let leader = team.broadcast(net.name())?;
    let strangers = team.gather(leader != net.name())?;
    if let Some(rank) = strangers.iter().position(|&stranger| stranger) {
        bail!("rank {rank} runs another transport than rank 0's {leader}");
    }
    let timeout = Duration::from_secs(settings.timeout);
    let mut engine = Engine::connect(&net, settings.device, team, workload.wiring(shape), timeout)?;
    let report = introduction(benchmark, &net, team)
        .and_then(|document| Report::new(document, team.rank == 0, benchmark.json.as_deref(), emulator));
    team.or_abort(report.and_then(|report| measure(benchmark, shape, team, &mut engine, report)))
}

fn measure(
    benchmark: &Benchmark,
    shape: Shape,
    team: &Team,
    engine: &mut Engine,
    mut report: Report,
) -> Result<bool> {
    match benchmark.workload.kind() {
        Kind::Sweep(collective, sweep) => {
            sweep::Run { sweep, collective, shape, team, engine, in_place: benchmark.in_place }
                .all(&mut report)?;
        }
        Kind::Training(model) => model.run(shape, team, engine, &mut report)?,
    }
    team.broadcast(report.finish()?)
}

fn introduction(benchmark: &Benchmark, net: &Net, team: &Team) -> Result<Document> {
    let Benchmark { workload, plugin, settings, network, .. } = benchmark;
    let (member, device) = (&team.members[team.rank], &net.devices[settings.device]);
    let info = RankInfo {
        rank: member.rank,
        pid: member.pid,
        hostname: member.hostname.clone(),
        device: settings.device,
        device_info: format!("{} ({} Mbit/s)", device.name, device.speed_mbit),
    };
    Ok(Document {
        test: workload.name().into(),
        braid_version: VERSION.into(),
        transport: format!("{} ({}, ABI {})", net.name().escape_debug(), plugin.label, net.abi),
        network: network.clone(),
        channels: settings.channels.into(),
        settings: workload.describe(team.ranks()),
        config: serde_json::to_value(workload)?[workload.name()].take(),
        devices: team.gather(info)?,
        ..Document::default()
    })
}
