//! Counts how often `top`, the alerts and `postmortem` name the right host, with one fault planted.
//!
//! It measures, so it is run by hand: `cargo test -p braid --test trials -- --ignored --nocapture`.
//! `TRIALS` is the number for each case, `AT_ONCE` how many run together, and `CASES` a pattern for
//! the cases' names. With `ALERTS`, a Prometheus watches each. Odd views are kept in `VIEWS`.

mod common;

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use common::cluster::{Cluster, HOSTS, LINK_MBIT, all_reduce_ms, host_name};
use common::prometheus::{Prometheus, exporter};
use common::{signal, wait_until};
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use serde_json::Value;

const JOB: &str = "0xa";
const OTHER_JOB: &str = "0xb";
/// Several steps of the job at a quarter of its speed, and never under this.
const SHORTEST_VIEW_MS: usize = 7000;
const ALL_REDUCES_A_VIEW: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    SlowReceiver,
    SlowSender,
    /// A slow receiver with no queue, which leaves no trace in the round trips.
    Policed,
    /// A rank computes for an all-reduce's time longer than the others.
    Late,
    /// A rank computes for ever.
    Stuck,
    Frozen,
    /// A rank is killed while all compute. The launcher kills the others of its host at once, and those of other
    /// hosts this many milliseconds after its word has reached them.
    Killed(u64),
    /// The launcher kills all the ranks.
    Cancelled,
}

impl Fault {
    const ALL: [Self; 11] = [
        Self::None,
        Self::SlowReceiver,
        Self::SlowSender,
        Self::Policed,
        Self::Late,
        Self::Stuck,
        Self::Frozen,
        Self::Killed(0),
        Self::Killed(5),
        Self::Killed(50),
        Self::Cancelled,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Score {
    Right,
    CannotTell,
    Missed,
    Wrong,
}

/// Each view that was asked for, with its name.
fn trial(
    fault: Fault,
    local: usize,
    has_other_job: bool,
    culprit: usize,
) -> Vec<(&'static str, Score, Value)> {
    let (cluster, host, step_ms) = (Cluster::new(), culprit / local, all_reduce_ms(local));
    match fault {
        Fault::SlowReceiver => cluster.limit_receiving(host, LINK_MBIT / 4),
        Fault::SlowSender => cluster.limit_sending(host, LINK_MBIT / 4),
        Fault::Policed => cluster.police_receiving(host, LINK_MBIT / 4),
        _ => {}
    }
    let other =
        has_other_job.then(|| cluster.start(OTHER_JOB, local, |_| vec![("RING_COMPUTE_MS", step_ms)]));
    let job = cluster.start(JOB, local, |rank| match fault {
        Fault::Late if rank == culprit => vec![("RING_COMPUTE_MS", step_ms * 6 / 5)],
        Fault::Stuck if rank == culprit => vec![("RING_STEPS", 1)],
        Fault::Killed(_) | Fault::Cancelled => vec![("RING_STEPS", 1)],
        _ => vec![],
    });
    other.iter().chain([&job]).for_each(|job| job.wait_until("running"));
    let is_shared = matches!(fault, Fault::SlowReceiver | Fault::SlowSender | Fault::Policed);
    let expected = (!matches!(fault, Fault::None | Fault::Cancelled)).then(|| host_name(host));
    let score = |named: &[Value], has_doubt: bool| {
        let is_right =
            |it: &Value| it["host"].as_str() == expected.as_deref() && (it["job"] == JOB || is_shared);
        match named.iter().any(|it| it["job"] == JOB) {
            _ if !named.iter().all(is_right) => Score::Wrong,
            is_named if is_named == expected.is_some() => Score::Right,
            _ if has_doubt => Score::CannotTell,
            _ => Score::Missed,
        }
    };

    if let Fault::Killed(_) | Fault::Cancelled = fault {
        sleep(Duration::from_millis(2500));
        if let Fault::Killed(delay_ms) = fault {
            let mut launcher = cluster.connect_from(host);
            signal(job.ranks[culprit].pid(), Signal::SIGKILL);
            // A launcher hears of it only when its last thread has ended.
            let victim = Id::Pid(Pid::from_raw(job.ranks[culprit].pid()));
            waitid(victim, WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
            job.ranks[host * local..][..local].iter().for_each(|rank| signal(rank.pid(), Signal::SIGKILL));
            launcher.iter_mut().for_each(|(near, _)| near.write_all(&[0]).unwrap());
            launcher.iter_mut().for_each(|(_, far)| far.read_exact(&mut [0]).unwrap());
            sleep(Duration::from_millis(delay_ms));
        }
        job.ranks.iter().for_each(|rank| signal(rank.pid(), Signal::SIGKILL));
        sleep(Duration::from_secs(4));
        let report = cluster.ask("postmortem records");
        let finding = |run: &Value| serde_json::json!({ "job": run["job"], "host": run["first"]["host"] });
        let named = report["runs"].as_array().unwrap().iter().map(finding).filter(|it| !it["host"].is_null());
        return vec![("postmortem", score(&Vec::from_iter(named), true), report)];
    }

    if fault == Fault::Frozen {
        signal(job.ranks[culprit].pid(), Signal::SIGSTOP);
    }
    let selection = other.iter().chain([&job]).map(|job| job.selection()).collect::<Vec<_>>().join(" ");
    let seconds = SHORTEST_VIEW_MS.max(ALL_REDUCES_A_VIEW * step_ms) / 1000;
    let watch = std::env::var_os("ALERTS").map(|_| exporter(&selection));
    let prometheus =
        watch.as_ref().map(|(_, target)| Prometheus::scrape(std::slice::from_ref(target), seconds));
    sleep(Duration::from_secs(1));
    let mut views = Vec::new();
    for (name, flags) in
        [("top", format!("-d {seconds} {selection}")), ("top --dir", "-d 1 --dir records".into())]
    {
        let view = cluster.ask(&format!("top --flows {flags}"));
        views.push((
            name,
            score(view["suspects"].as_array().unwrap(), !view["undecided"][0].is_null()),
            view,
        ));
    }
    if let Some(prometheus) = prometheus {
        wait_until("it has a whole window", || {
            !prometheus.query(&format!("up offset {}s", seconds + 4)).is_empty()
        });
        // The latest round of rules may be half done.
        let alerts = prometheus.query("ALERTS{alertname=~'BraidSlowHost|BraidProcessFrozen'} offset 2s");
        let named = alerts
            .iter()
            .map(|it| serde_json::json!({ "job": it["metric"]["job_id"], "host": it["metric"]["host"] }));
        let has_doubt =
            !prometheus.query("ALERTS{alertname=~'BraidSlowLink|BraidStalled'} offset 2s").is_empty();
        views.push((
            "alerts",
            score(&Vec::from_iter(named), has_doubt),
            prometheus.query("{__name__=~'.*:.*'}").into(),
        ));
    }
    views
}

#[test]
#[ignore = "a measurement, which takes hours"]
fn no_trial_names_a_wrong_host() {
    let Some(()) = common::namespaces() else { return };
    let number = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let pattern = regex::Regex::new(&std::env::var("CASES").unwrap_or_default()).unwrap();
    let layouts = [1, 2, 8].into_iter().flat_map(|local| [(local, false), (local, true)]);
    let case = |fault, (local, other)| {
        (format!("{fault:?} x{local} {}", if other { "beside" } else { "alone" }), fault, local, other)
    };
    let cases = layouts.flat_map(|layout| Fault::ALL.map(|fault| case(fault, layout)));
    let cases: Vec<_> = cases.filter(|case| pattern.is_match(&case.0)).collect();
    let queue = Mutex::new((0..number("TRIALS", 20)).flat_map(|_| &cases).enumerate());
    let scores = Mutex::new(BTreeMap::<_, BTreeMap<_, usize>>::new());
    let work = || {
        let next = || queue.lock().unwrap().next();
        while let Some((serial, &(ref case, fault, local, other))) = next() {
            let culprit = fastrand::usize(..HOSTS * local);
            for (name, score, view) in trial(fault, local, other, culprit) {
                println!("{serial}: {case}, rank {culprit}, {name}: {score:?}");
                *scores.lock().unwrap().entry((name, case)).or_default().entry(score).or_default() += 1;
                if let Some(folder) = std::env::var_os("VIEWS").filter(|_| score != Score::Right) {
                    std::fs::write(
                        std::path::Path::new(&folder).join(format!("{serial} {name}.json")),
                        view.to_string(),
                    )
                    .unwrap();
                }
            }
        }
    };
    std::thread::scope(|scope| (0..number("AT_ONCE", 1)).for_each(|_| _ = scope.spawn(work)));
    let scores = scores.into_inner().unwrap();
    scores.iter().for_each(|((name, case), counts)| println!("{name:10} {case:24} {counts:?}"));
    assert!(scores.values().all(|counts| !counts.contains_key(&Score::Wrong)));
}
