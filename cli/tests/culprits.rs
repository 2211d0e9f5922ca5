//! Whole jobs on four hosts with one fault planted, seen from exporters, from records and by Prometheus.
//!
//! Each test waits for a state that then lasts. `trials.rs` counts how often one view is right.

mod common;

use std::time::Duration;

use common::cluster::{Cluster, HOSTS, LINK_MBIT};
use common::prometheus::{Prometheus, exporter, has};
use common::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

const DASHBOARD: &str = include_str!("../../deploy/helm/braid/files/dashboard.json");
/// `postmortem` puts no deaths in order that are within 10 ms of each other.
const TOO_NEAR_TO_ORDER: Duration = Duration::from_millis(20);

/// Each culprit's job, host, rank and cause.
fn suspects(view: &Value) -> Value {
    let brief = |it: &Value| json!([it["job"], it["host"], it["rank"], it["cause"]]);
    view["suspects"].as_array().into_iter().flatten().map(brief).collect()
}

#[test]
fn a_host_with_slow_links_is_named_by_top_and_by_the_alerts() {
    let Some(()) = namespaces() else { return };
    let cluster = Cluster::new();
    cluster.limit_receiving(2, LINK_MBIT / 4);
    let job = cluster.start("0xa", 2, |_| vec![]);
    let (_exporter, target) = exporter(&job.selection());
    let prometheus = has("prometheus").map(|()| Prometheus::scrape(std::slice::from_ref(&target), 5));
    job.wait_until("running");
    // Whether it can tell the link's ends apart depends on the queues of the moment.
    let is_found = |view: &Value| {
        suspects(view) == json!([["0xa", "gpu-2", null, "slow_link"]])
            || view["undecided"][0]["hosts"] == json!(["gpu-1", "gpu-2"])
    };
    for source in ["records", &target] {
        wait_until(&format!("{source} shows the link"), || {
            is_found(&cluster.ask(&format!("top -d 3 {source}")))
        });
    }
    let Some(prometheus) = prometheus else { return };
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    for query in
        dashboard["panels"].as_array().unwrap().iter().map(|it| it["targets"][0]["expr"].as_str().unwrap())
    {
        wait_until(query, || !prometheus.query(query).is_empty());
    }
    let alert = "ALERTS{alertname=~'BraidSlow.*', job_id='0xa', host='gpu-2'}";
    wait_until(alert, || !prometheus.query(alert).is_empty());
}

#[test]
fn a_stall_and_a_freeze_are_laid_on_the_right_host_of_the_right_job() {
    let Some(()) = namespaces() else { return };
    let cluster = Cluster::new();
    let idle = cluster.start("0xb", 1, |_| vec![("RING_STEPS", 1)]);
    let job = cluster.start("0xa", 3, |rank| Vec::from_iter((rank == 3).then_some(("RING_STEPS", 1))));
    [&idle, &job].iter().for_each(|job| job.wait_until("running"));
    let (_exporter, target) = exporter(&format!("--dir {}", cluster.records().display()));
    let shows = |expected: Value| {
        for source in [&target, "--dir records", "records"] {
            wait_until(&format!("{source} gives {expected}"), || {
                suspects(&cluster.ask(&format!("top -d 1 {source}"))) == expected
            });
        }
    };
    shows(json!([["0xa", "gpu-1", null, "late"]]));
    let mut view = String::new();
    wait_until("it has a table", || {
        view = cluster.say(&format!("top -d 1 --job 0xa {target} 127.0.0.1:1"));
        view.contains("Culprit")
    });
    let heading = "\nJob 0xa: 12 process(es) on 4 host(s)\nCulprit: gpu-1 (10.77.0.2, ranks 3-5) is late";
    assert!(
        view.contains(heading) && view.contains("127.0.0.1:1 is left out") && !view.contains("0xb"),
        "{view}"
    );
    let hosts = view.lines().skip_while(|line| !line.starts_with("HOST")).skip(1).take(HOSTS);
    assert!(hosts.map(|line| &line[..5]).eq(["gpu-1", "gpu-0", "gpu-2", "gpu-3"]), "{view}");

    // This rank has no comm.
    signal(job.ranks[7].pid(), Signal::SIGSTOP);
    shows(json!([["0xa", "gpu-2", 7, "frozen"]]));
}

/// Kills a rank while all compute, and the others soon after one has noted it.
fn killed_in_compute(local: usize, victim: usize) {
    let cluster = Cluster::new();
    let _other = cluster.start("0xb", 1, |_| vec![("RING_STEPS", 1)]);
    let mut job = cluster.start("0xa", local, |_| vec![("RING_STEPS", 1)]);
    job.wait_until("computing");
    let watches = |rank: usize| {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fdinfo", job.ranks[rank].pid())).unwrap();
        let wanted = format!("Pid:\t{}\n", job.ranks[victim].pid());
        descriptors.flatten().flat_map(|it| std::fs::read_to_string(it.path())).any(|it| it.contains(&wanted))
    };
    wait_until("a neighbour watches it", || local == 1 || watches(victim - 1));
    wait_until("the records have peers", || {
        cluster.ask("top records --job 0xa")["peers"][2 * HOSTS - 1].is_object()
    });
    signal(job.ranks[victim].pid(), Signal::SIGKILL);
    let first = || cluster.ask("postmortem records --job 0xa")["runs"][0]["first"].clone();
    wait_until("its loss is noted", || first()["kind"] == "killed");
    std::thread::sleep(TOO_NEAR_TO_ORDER);
    job.ranks.clear();
    assert_eq!((&first()["kind"], &first()["rank"]), (&json!("killed"), &json!(victim)));
    let report = cluster.say("postmortem records");
    let heading = format!("A run of {} process(es) on 4 host(s), job 0xa", HOSTS * local);
    assert!(
        report.contains(&heading) && report.contains("job 0xb") && report.matches("First: ").count() == 1,
        "{report}"
    );
}

#[test]
fn the_peers_of_a_rank_that_is_killed_in_compute_see_its_sockets_close() {
    let Some(()) = namespaces() else { return };
    killed_in_compute(1, 2);
}

#[test]
fn the_neighbours_of_a_rank_with_no_comm_see_it_die() {
    let Some(()) = namespaces() else { return };
    killed_in_compute(3, 7);
}

#[test]
fn a_rank_that_exits_with_an_error_is_not_called_killed() {
    let Some(()) = namespaces() else { return };
    let cluster = Cluster::new();
    let failure = [("RING_STEPS", 1), ("RING_LAST_COMPUTE_S", 1), ("RING_STATUS", 3)];
    let mut job = cluster.start("0xa", 1, |rank| failure[..if rank == 2 { 3 } else { 1 }].to_vec());
    job.wait_until("computing");
    assert_eq!(job.ranks.remove(2).finish().code, Some(3));
    let report = cluster.say("postmortem records");
    let first = report.lines().nth(1).unwrap();
    assert!(first.contains(", rank 2 on gpu-2 ") && first.ends_with("exited with status 3."), "{report}");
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
