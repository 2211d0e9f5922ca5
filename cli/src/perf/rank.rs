//! The life of one rank: join, load the transport, connect, measure, leave.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use braid_testkit::network::control::Client;
use serde::{Deserialize, Serialize};

use super::data::Pool;
use super::engine::Engine;
use super::plan::Shape;
use super::report::{Document, RankInfo, Report};
use super::settings::Settings;
use super::sweep;
use super::workload::{Kind, Workload};
use crate::job::cores;
use crate::job::supervisor::{Assignment, Ticket};
use crate::job::team::Team;
use crate::plugin::{Choice, Net};

pub const SUBCOMMAND: &str = "rank";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// One benchmark of one transport. It is the same on all ranks.
#[derive(Clone, Serialize, Deserialize)]
pub struct Benchmark {
    pub workload: Workload,
    pub plugin: Choice,
    pub settings: Settings,
    /// Says in words what carries the traffic.
    pub network: String,
    /// How many times slower the clock runs, if it is slowed.
    pub dilation: Option<u32>,
    pub json: Option<PathBuf>,
    /// Whether to fill nccl-tests' in-place columns too.
    pub in_place: bool,
}

pub fn run(assignment: Assignment) -> Result<ExitCode> {
    let (ticket, benchmark) = assignment.open()?;
    serve(ticket, &benchmark)
}

/// Call this before the process has a second thread.
pub fn serve(ticket: Ticket, benchmark: &Benchmark) -> Result<ExitCode> {
    let Benchmark { workload, plugin, settings, in_place, .. } = benchmark;
    let channels = (settings.channels, settings.shape(0, 0).channels_per_peer);
    let work = serde_json::to_string(&(VERSION, workload, channels, in_place))?;
    // The kernel times out a silent rank by the real clock, and heartbeats follow the slowed one.
    let timeout = Duration::from_secs(settings.timeout) * benchmark.dilation.unwrap_or(1);
    let (team, emulator) = ticket.join(&plugin.environment, work, timeout)?;
    let passed = team.or_abort(take_part(benchmark, &team, emulator))?;
    team.leave()?;
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns whether the run passed.
fn take_part(benchmark: &Benchmark, team: &Team, emulator: Option<Client>) -> Result<bool> {
    let Benchmark { workload, plugin, settings, .. } = benchmark;
    let shape = settings.shape(team.rank, team.ranks());
    let hostname = &team.members[team.rank].hostname;
    workload.ensure_room(shape, team.members.iter().filter(|member| member.hostname == *hostname).count())?;

    let pool = workload.pool(team.ranks())?;
    let checksums = team.gather(pool.checksum())?;
    if let Some(rank) = checksums.iter().position(|&checksum| checksum != checksums[0]) {
        bail!("rank {rank} has other data than rank 0: copy the same file to every host");
    }

    let net = Net::load(&plugin.source, plugin.abi, settings.libnccl.as_deref())?;
    // One transport would read another's handle as its own.
    let leader = team.broadcast(net.name())?;
    let strangers = team.gather(leader != net.name())?;
    if let Some(rank) = strangers.iter().position(|&stranger| stranger) {
        bail!("rank {rank} runs another transport than rank 0's {leader}");
    }
    let timeout = Duration::from_secs(settings.timeout);
    let mut engine =
        Engine::connect(&net, settings.device, team, workload.wiring(shape), pool.bytes(), timeout)?;
    let report = introduction(benchmark, &net, team, &pool)
        .and_then(|document| Report::new(document, team.rank == 0, benchmark.json.as_deref(), emulator));
    team.or_abort(report.and_then(|report| measure(benchmark, shape, team, &mut engine, &pool, report)))
}

fn measure(
    benchmark: &Benchmark,
    shape: Shape,
    team: &Team,
    engine: &mut Engine,
    pool: &Pool,
    mut report: Report,
) -> Result<bool> {
    if benchmark.dilation.is_some() {
        cores::start_charging()?;
    }
    match benchmark.workload.kind() {
        Kind::Sweep(collective, sweep) => {
            sweep::Run { sweep, collective, shape, team, engine, pool, in_place: benchmark.in_place }
                .all(&mut report)?;
        }
        Kind::Training(model) => model.run(shape, team, engine, pool, &mut report)?,
    }
    team.broadcast(report.finish()?)
}

fn introduction(benchmark: &Benchmark, net: &Net, team: &Team, pool: &Pool) -> Result<Document> {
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
        data: workload.content().describe(),
        compressed_size: if team.rank == 0 { Workload::compressed_sizes(pool) } else { Vec::new() },
        config: serde_json::to_value(workload)?[workload.name()].take(),
        devices: team.gather(info)?,
        ..Document::default()
    })
}
