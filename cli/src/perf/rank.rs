//! The life of one rank: join, load the transport, connect, measure, leave.

use std::net::TcpListener;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::engine::Engine;
use super::plan::Shape;
use super::report::{Document, RankInfo, Report};
use super::workload::{Kind, Workload};
use super::{Settings, sweep};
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
    /// Standard input is the socket on which rank 0 listens.
    pub listens_on_stdin: bool,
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
    let Assignment { seat, benchmark, quiet, listens_on_stdin } = assignment;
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

    let listener = listens_on_stdin.then(|| std::io::stdin().as_fd().try_clone_to_owned()).transpose()?;
    let Benchmark { workload, settings, in_place, .. } = &benchmark;
    let terms = Terms {
        work: serde_json::to_string(&(VERSION, workload, settings.channels, in_place))?,
        timeout: Duration::from_secs(settings.timeout),
        quiet,
        listener: listener.map(TcpListener::from),
    };
    let team = Team::join(&seat, terms)?;
    let passed = team.or_abort(take_part(&benchmark, &team))?;
    team.leave()?;
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns whether the run passed.
fn take_part(benchmark: &Benchmark, team: &Team) -> Result<bool> {
    let Benchmark { workload, plugin, settings, .. } = benchmark;
    let shape = Shape { rank: team.rank, ranks: team.ranks(), channels: settings.channels.into() };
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
    team.or_abort(measure(benchmark, shape, &net, team, &mut engine))
}

fn measure(benchmark: &Benchmark, shape: Shape, net: &Net, team: &Team, engine: &mut Engine) -> Result<bool> {
    let mut report =
        Report::new(introduction(benchmark, net, team)?, team.rank == 0, benchmark.json.as_deref())?;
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
