//! `braid perf`: nccl-tests and a recommender's training step, through a plugin's C table.

mod data;
mod dlrm;
mod dump;
mod element;
mod engine;
mod gpu_flags;
mod kernels;
mod meter;
mod model;
mod model_file;
mod plan;
pub mod rank;
pub mod report;
mod settings;
mod soak;
mod sweep;
mod tensors;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::job::cores;
use crate::job::launcher::{self, Placement};
use crate::job::network::{self, Kind, Network};
use crate::job::supervisor::{Ticket, supervise};
use crate::plugin::Choice;
use rank::Benchmark;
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
    content: data::Flags,
    #[command(flatten)]
    emulation: network::Changes,
    #[command(flatten)]
    pub cores: cores::Flags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args { mut workload, plugin, net, json, setup } = args;
    let (placement, networks) = setup.place(&mut workload, &[net])?;
    let (network, dilation) =
        (networks[0].description.clone(), networks[0].clock.map(|clock| clock.dilation));
    let benchmark =
        Benchmark { workload, plugin, settings: setup.settings, network, dilation, json, in_place: true };
    if let Placement::Seated(seat) = placement {
        return rank::serve(Ticket::of_launcher(seat), &benchmark);
    }
    let passed = supervise(rank::SUBCOMMAND, &benchmark, &placement, &networks[0], |_| {})?;
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Setup {
    /// Finds this process's place and its networks, and gives the workload its data. What cannot run is
    /// refused before anything is started.
    pub fn place(&self, workload: &mut Workload, kinds: &[Kind]) -> Result<(Placement, Vec<Network>)> {
        let placement = self.placement.placement()?;
        workload.set_content(&self.content)?;
        workload.validate(placement.ranks())?;
        report::min_bandwidth()?;
        if let Some(flags) = workload.ignored_flags().filter(|_| placement.leads()) {
            eprintln!("braid: ignoring {flags}, which only concern a GPU");
        }
        if let Placement::Local(ranks) = placement {
            workload.ensure_room(self.settings.shape(0, ranks), ranks)?;
        }
        ensure!(self.cores.busy == 0 || self.cores.cores.is_some(), "--busy needs --cores");
        let networks = self.emulation.networks(kinds, &placement, self.cores.clock(placement.ranks()))?;
        Ok((placement, networks))
    }
}
