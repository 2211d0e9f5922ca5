//! The view of a whole job, with one fault planted among six hosts, from exporters and from records.

mod common;

use braid_testkit::network::{Emulator, Preset};
use common::prometheus::{Prometheus, has};
use common::*;
use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

const DASHBOARD: &str = include_str!("../../deploy/helm/braid/files/dashboard.json");
const HOSTS: usize = 6;
const CULPRIT: usize = 3;

/// A ring that all-reduces until it is dropped. Links are slow, so that the processor does not matter.
struct Job {
    ranks: Vec<Running>,
    _exporters: Vec<Running>,
    addresses: String,
    folder: TempDir,
    _network: Emulator,
}

impl Job {
    fn start(changes: &[&str], fault: &str) -> Self {
        let changes: Vec<_> = ["link_mbit=100"].iter().chain(changes).map(|it| it.to_string()).collect();
        let profile = Preset::named("lan").unwrap().profile.changed(&changes).unwrap();
        let (network, folder) =
            (Emulator::new(profile, HOSTS, Some(29600)).unwrap(), TempDir::new().unwrap());
        let plugins = ["none", fault].map(|fault| faulty_plugin(&folder, fault));
        let rank = |rank: usize| {
            let mut command =
                braid("perf all_reduce -b 1M -e 1M -n 100000 -T 600 --rendezvous 10.77.0.1 --plugin");
            command
                .arg(&plugins[usize::from(rank == CULPRIT)])
                .env("NCCL_BRAID_RECORD_DIR", folder.path().join("records"));
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", HOSTS.to_string());
            network.hosts()[rank].place(&mut command).unwrap();
            start(&mut command)
        };
        let mut ranks: Vec<_> = (0..HOSTS).map(rank).collect();
        let exporter = |pid| start(&mut braid(&format!("metrics --listen 0 --pid {pid}")));
        let exporters: Vec<_> = ranks[0].rank_pids().into_iter().map(exporter).collect();
        let addresses = exporters.iter().map(|it| it.line_after("serving ")).collect::<Vec<_>>().join(" ");
        Self { ranks, _exporters: exporters, addresses, folder, _network: network }
    }

    fn ask(&self, words: &str) -> String {
        run(braid(words).current_dir(&self.folder)).passed().out
    }

    /// Each culprit's rank and cause, once all processes have rates.
    fn verdict(&self, source: &str) -> Option<Vec<(u64, String)>> {
        let view: Value = serde_json::from_str(&self.ask(&format!("top --json -d 3 {source}"))).unwrap();
        let moving = view["peers"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["frozen"] == true || it["network_share"].is_number());
        let culprit = |it: &Value| (it["rank"].as_u64().unwrap(), it["cause"].as_str().unwrap().to_owned());
        (moving.count() == 2 * HOSTS)
            .then(|| view["suspects"].as_array().unwrap().iter().map(culprit).collect())
    }

    #[track_caller]
    fn assert_blames(&self, cause: Option<&str>) {
        let targets = self.addresses.split(' ').map(|url| url.split('/').nth(2).unwrap().to_owned());
        let prometheus = has("prometheus").map(|()| Prometheus::scrape(&targets.collect::<Vec<_>>()));
        let expected = Vec::from_iter(cause.map(|cause| (CULPRIT as u64, cause.to_owned())));
        for source in [&self.addresses, "records"] {
            // The first seconds hold the start, in which ranks wait for each other at random.
            wait_until(&format!("{source} gives {expected:?}"), || {
                self.verdict(source).as_ref() == Some(&expected)
            });
        }
        // A frozen process is an alert only after half a minute, which promtool's test covers.
        if let Some(prometheus) = prometheus.filter(|_| cause != Some("frozen")) {
            let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
            for query in dashboard["panels"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["targets"][0]["expr"].as_str().unwrap())
            {
                wait_until(query, || !prometheus.query(query).is_empty());
            }
            let culprit = |it: &Value| {
                let label = |name| it["metric"][name].as_str().unwrap().to_owned();
                (label("rank").parse().unwrap(), label("cause"))
            };
            wait_until(&format!("the alerts are {expected:?}"), || {
                prometheus.query("ALERTS{alertstate='firing'}").iter().map(culprit).eq(expected.clone())
            });
        }
    }
}

#[test]
fn a_slow_link_is_named() {
    let Some(()) = tun_devices() else { return };
    let job = Job::start(&["slow_host=3", "slow_host_mbit=50"], "none");
    job.assert_blames(Some("slow_link"));
    let view = job.ask("top records");
    assert!(view.contains("Culprit: a slow link: rank 3 on ") && view.contains("(10.77.0.4, pid "), "{view}");
}

#[test]
fn a_rank_that_is_late_to_post_is_named() {
    let Some(()) = tun_devices() else { return };
    Job::start(&[], "late").assert_blames(Some("late"));
}

#[test]
fn a_healthy_job_has_no_culprit_until_a_process_freezes() {
    let Some(()) = tun_devices() else { return };
    let job = Job::start(&[], "none");
    job.assert_blames(None);
    signal(job.ranks[CULPRIT].pid(), Signal::SIGSTOP);
    job.assert_blames(Some("frozen"));
    let view = job.ask(&format!("top -d 1 {} 127.0.0.1:1", job.addresses));
    assert!(view.contains("127.0.0.1:1 is left out") && view.contains("Culprit: rank 3"), "{view}");
}

#[test]
fn records_outlive_a_kill_and_say_who_went_first() {
    let Some(()) = tun_devices() else { return };
    let mut job = Job::start(&[], "none");
    wait_until("bytes move", || job.verdict(&job.addresses).is_some());
    // Rank 0 would end the others at once, where a framework lets them meet the error.
    signal(job.ranks[0].pid(), Signal::SIGSTOP);
    signal(job.ranks[CULPRIT].pid(), Signal::SIGKILL);
    wait_until("a neighbour fails", || {
        job.ask("postmortem records").contains(" failed: the peer's process is gone")
    });
    job.ranks.clear();
    let report = job.ask("postmortem records");
    let first = report.lines().nth(1).unwrap();
    assert!(first.contains(", rank 3 on ") && first.contains("was killed"), "{report}");
    assert!(report.starts_with("A run of 6 process(es)"), "{report}");
}

#[test]
fn a_job_that_ends_well_leaves_records_that_say_so() {
    let folder = TempDir::new().unwrap();
    let ask = |words| run(braid(words).env("NCCL_BRAID_RECORD_DIR", "a/b").current_dir(&folder));
    ask("postmortem .").failed_with("there is no record");
    ask("top a/b").failed_with("cannot read a/b");
    ask("perf all_reduce -e 1M").passed();
    std::fs::write(folder.path().join("a/b/stray.braid"), "?").unwrap();
    let outcome = ask("postmortem").passed();
    assert!(
        outcome.out.contains("every process ended") && outcome.err.contains("stray.braid"),
        "{outcome:#?}"
    );
}

#[test]
fn a_folder_that_cannot_be_written_costs_a_warning_and_not_the_job() {
    let mut perf = braid("perf all_reduce -e 1M");
    let outcome = run(perf.env("NCCL_BRAID_RECORD_DIR", "/dev/null/a").env("NCCL_DEBUG", "WARN")).passed();
    assert!(outcome.err.contains("cannot keep a record"), "{outcome:#?}");
}
