//! A comparison from fresh runs. Transports take turns, so that a change in the machine's load
//! falls on all of them, and every run gets new processes and a new network.

use std::io::BufReader;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use super::facts::{self, Facts};
use super::results::{Results, Sample};
use crate::job::launcher::Placement;
use crate::job::network::{Kind, Network};
use crate::job::supervisor::supervise;
use crate::perf::rank::{self, Benchmark};
use crate::perf::report::Document;
use crate::perf::{Setup, Workload};
use crate::plugin::{Choice, Cloud, SOCKET_THREADS, SOCKETS_PER_THREAD, socket_tuning};

#[derive(clap::Args)]
pub struct Trials {
    /// Runs of each transport on each network
    #[arg(long, global = true, default_value_t = 3, value_name = "N", value_parser = value_parser!(u16).range(1..=1000))]
    runs: u16,
    /// The networks, separated by commas; an emulated one needs root
    #[arg(
        long,
        global = true,
        value_enum,
        ignore_case = true,
        value_delimiter = ',',
        default_value = "host"
    )]
    net: Vec<Kind>,
    #[command(flatten)]
    pub setup: Setup,
}

impl Trials {
    pub fn leads(&self) -> Result<bool> {
        Ok(self.setup.placement.placement()?.leads())
    }

    /// Adds to `results` as it goes, so that a failure keeps what was measured. Under a launcher,
    /// only the process of rank 0 gets any.
    pub fn run(&self, workload: &Workload, plugins: &[Choice], results: &mut Results) -> Result<()> {
        let workload = &mut workload.clone();
        let (placement, networks) = self.setup.place(workload, &self.net)?;
        plugins.iter().try_for_each(|plugin| self.setup.settings.find(plugin))?;
        let mut schedule = Vec::new();
        for net in &networks {
            for round in 0..usize::from(self.runs) {
                // Each round starts one further on, so that none always follows the same rival.
                schedule.extend((0..plugins.len()).map(|turn| (net, (round + turn) % plugins.len())));
            }
        }
        for (done, &(net, transport)) in schedule.iter().enumerate() {
            let (name, started) =
                (format!("{} on {}", results.transports[transport], net.name), Instant::now());
            let progress = format!("[{}/{}] {name}", done + 1, schedule.len());
            if placement.leads() {
                eprint!("{progress} ... ");
            }
            let cloud = unseen_cloud(&placement, net).filter(|_| plugins.iter().any(Choice::is_stock_socket));
            let document = self.run_once(workload, &plugins[transport], &placement, net, cloud);
            if let Some(document) = document.with_context(|| format!("the run of {name} failed"))? {
                eprintln!("{:.1} s", started.elapsed().as_secs_f64());
                record(&document, transport, results);
            }
        }
        ensure!(
            !placement.leads() || !results.groups.is_empty(),
            "every size rounds down to 0 bytes: raise -e"
        );
        Ok(())
    }

    fn run_once(
        &self,
        workload: &Workload,
        plugin: &Choice,
        placement: &Placement,
        net: &Network,
        cloud: Option<Cloud>,
    ) -> Result<Option<Document>> {
        // A file without a name is gone however this process ends.
        let json = tempfile::tempfile()?;
        let (mut plugin, mut network) = (plugin.clone(), net.description.clone());
        if let Some(cloud) = cloud {
            let (threads, sockets) = cloud.socket_threads();
            network += &format!(", Socket as shipped on {} ({threads}x{sockets})", cloud.name());
            if plugin.is_stock_socket() {
                plugin.environment.extend(socket_tuning(threads, sockets));
            }
        }
        let benchmark = Benchmark {
            workload: workload.clone(),
            plugin,
            settings: self.setup.settings.clone(),
            network,
            dilation: net.clock.map(|clock| clock.dilation),
            json: Some(format!("/proc/{}/fd/{}", std::process::id(), json.as_raw_fd()).into()),
            in_place: false,
        };
        let as_labelled = |command: &mut Command| {
            // Tuning from the shell would make `socket` something other than Socket as shipped.
            command.env_remove(SOCKET_THREADS).env_remove(SOCKETS_PER_THREAD).env_remove("NCCL_TESTS_MIN_BW");
            command.stdout(Stdio::null());
        };
        let passed = supervise(rank::SUBCOMMAND, &benchmark, placement, net, as_labelled)?;
        let document = serde_json::from_reader::<_, Document>(BufReader::new(json));
        let wrong = document.as_ref().map_or(0, |document| document.out_of_bounds.count);
        ensure!(wrong == 0, "it delivered {wrong} wrong values");
        ensure!(passed, "a rank gave up");
        Ok(placement.leads().then_some(document).transpose()?)
    }
}

/// Loopback and emulated interfaces have no vendor, so NCCL would give Socket no threads there, which would
/// flatter Braid. Under a launcher NCCL sees the real NIC.
fn unseen_cloud(placement: &Placement, network: &Network) -> Option<Cloud> {
    match placement {
        Placement::Seated(_) => None,
        // Those networks have Google's MTU.
        Placement::Local(_) if network.is_cloud => Some(Cloud::Google),
        Placement::Local(_) => Cloud::of_host(),
    }
}

fn record(document: &Document, transport: usize, results: &mut Results) {
    let mut facts = Facts::default();
    facts.read_settings(&document.settings);
    facts.set(facts::CHANNELS, document.channels);
    facts.set(facts::DATA, &document.data);
    let setting = format!("{} ranks, {}{}", document.devices.len(), document.network, facts.suffix());
    let switch = document.switch;
    if let Some(training) = &document.training {
        let (time_us, cpu_seconds_per_gb) = (training.step.p50_us, training.cpu_seconds_per_gb);
        let sample = Sample {
            time_us,
            speed: 1e6 / time_us,
            p99_us: Some(training.step.p99_us),
            cpu_seconds_per_gb,
            switch,
        };
        results.add(
            &format!("{} batch {}, {setting}", training.preset, training.batch),
            None,
            transport,
            sample,
        );
    }
    for row in document.results.iter().filter(|row| row.size > 0) {
        let kind =
            super::describe_kind(&document.test, &row.data_type, Some(&row.redop), row.root.try_into().ok());
        let measured = &row.out_of_place;
        let (time_us, speed, cpu_seconds_per_gb) =
            (measured.time, measured.bus_bw, measured.cpu_seconds_per_gb);
        let sample = Sample { time_us, speed, p99_us: None, cpu_seconds_per_gb, switch };
        results.add(&format!("{kind}, {setting}"), Some(row.size), transport, sample);
    }
}
