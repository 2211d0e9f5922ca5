//! One table of jobs, on which `top` and the alerts must agree.

use std::collections::BTreeMap;
use std::process::Command;

use braid_testkit::skip::needs;
use nccl_net_braid::telemetry::stats::{Counters, Flow, Gauges, Origin, Peer, PeerKey, Process, Snapshot};
use serde_json::json;

use super::*;
use crate::observe::exposition::{self, Limits};
use crate::observe::history::Window;
use crate::observe::publisher::Scan;
use crate::observe::sharing::Sharing;

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/helm/braid/files/rules.yaml");

/// What one host sends to another. Waits are for the network and for the peer, in percent of each comm's time.
#[derive(Clone, Copy, Default)]
struct Path {
    from: usize,
    to: usize,
    comms: u64,
    receiver: [u64; 2],
    sender: [u64; 2],
    round_trip_ms: u64,
    saved_percent: u64,
}

struct Case {
    name: &'static str,
    paths: Vec<Path>,
    /// Those of a second job on the same hosts.
    beside: Vec<Path>,
    /// The culprit's cause and host, "?" and the ends of a slow link, "?" for another doubt, or nothing.
    expected: &'static str,
}

/// Each host has the waits of its receives, those of its sends, and the round trip to the next.
fn ring(hosts: &[[u64; 5]]) -> Vec<Path> {
    let path = |(from, &[.., network, late, round_trip_ms]): (usize, &[u64; 5])| {
        let to = (from + 1) % hosts.len();
        let receiver = [hosts[to][0], hosts[to][1]];
        Path { from, to, comms: 2, receiver, sender: [network, late], round_trip_ms, ..Path::default() }
    };
    hosts.iter().enumerate().map(path).collect()
}

fn all_to_all(change: impl Fn(&mut Path)) -> Vec<Path> {
    let pairs = (0..4).flat_map(|from| (0..4).map(move |to| (from, to))).filter(|(from, to)| from != to);
    let path =
        |(from, to)| Path { from, to, comms: 1, receiver: [20, 10], sender: [20, 0], ..Path::default() };
    let mut paths: Vec<_> = pairs.map(path).collect();
    paths.iter_mut().for_each(change);
    paths
}

/// The rings with irregular numbers were measured on emulated hosts, and the rest are made up.
#[rustfmt::skip]
fn cases() -> Vec<Case> {
    let case = |name, expected, paths| Case { name, paths, beside: Vec::new(), expected };
    let shared = |name, expected, paths| Case { name, paths, beside: all_to_all(|_| ()), expected };
    let halved = || ring(&[[30, 60, 30, 0, 1], [30, 60, 30, 0, 1], [70, 20, 30, 0, 1], [30, 60, 30, 0, 1]]);
    let slow = |it: &mut Path| it.receiver = [90, 5];
    let uneven = |round_trips: [u64; 4]| {
        let mut paths = ring(&[[10, 80, 10, 0, 0], [10, 10, 90, 0, 0], [90, 0, 10, 0, 0], [10, 80, 10, 0, 0]]);
        paths.iter_mut().zip(round_trips).for_each(|(path, ms)| path.round_trip_ms = ms);
        paths
    };
    let leaf = [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1), (2, 3), (3, 2)];
    vec![
        case("small messages", "", ring(&[[19, 78, 1, 0, 1], [15, 82, 1, 0, 1], [5, 92, 0, 0, 1], [18, 78, 0, 0, 1], [24, 73, 1, 0, 1], [35, 62, 1, 0, 1]])),
        case("large messages", "", ring(&[[96, 3, 73, 0, 1], [81, 18, 68, 0, 1], [81, 18, 48, 0, 1], [82, 17, 41, 0, 1], [85, 14, 26, 0, 1], [80, 3, 95, 0, 1]])),
        case("beside a late job", "", ring(&[[26, 31, 47, 6, 21], [30, 24, 40, 13, 23], [36, 19, 39, 6, 24], [27, 33, 37, 7, 16]])),
        case("a late host beside another job", "late 1", ring(&[[23, 65, 20, 43, 45], [13, 31, 42, 9, 42], [45, 39, 35, 6, 24], [28, 59, 29, 5, 16]])),
        case("a late host whose link another job keeps busy", "late 2", ring(&[[53, 38, 65, 5, 55], [46, 39, 31, 51, 67], [19, 1, 65, 1, 37], [60, 31, 60, 1, 31]])),
        shared("a host that is backed up before a shared link", "", ring(&[[45, 45, 40, 5, 9], [10, 9, 80, 5, 9], [70, 25, 40, 5, 9], [45, 45, 40, 5, 9]])),
        case("a slow receiver, whose sender waits least", "slow_link 0", ring(&[[92, 1, 62, 0, 96], [50, 44, 16, 0, 3], [11, 80, 6, 51, 17], [1, 2, 85, 4, 91]])),
        case("a slow sender, which never waits to receive", "slow_link 2", ring(&[[3, 94, 5, 0, 13], [4, 93, 1, 51, 111], [0, 0, 97, 0, 164], [100, 0, 5, 0, 16]])),
        case("a slow receiver that slows the next link too", "slow_link 1", ring(&[[10, 73, 40, 3, 96], [92, 0, 53, 3, 90], [81, 13, 17, 1, 4], [10, 82, 17, 3, 9]])),
        case("a slow receiver on many flows", "slow_link 0", ring(&[[67, 25, 68, 5, 118], [15, 75, 27, 3, 22], [15, 72, 0, 75, 17], [1, 0, 86, 7, 136]])),
        case("hosts that are short of processors", "", ring(&[[25, 45, 48, 9, 43], [23, 50, 33, 25, 36], [21, 25, 32, 9, 49], [23, 43, 38, 7, 39]])),
        case("a host whose bytes arrive faster", "", ring(&[[38, 9, 47, 0, 33], [37, 10, 46, 0, 43], [18, 5, 47, 0, 37], [36, 10, 46, 0, 39]])),
        case("a slow link with no queue", "? 1 2", uneven([1, 1, 1, 1])),
        case("a queue at each end", "? 1 2", uneven([40, 100, 100, 1])),
        case("a queue at one end", "slow_link 2", uneven([30, 100, 100, 1])),
        case("a queue too short to be the link's", "? 1 2", uneven([1, 100, 39, 1])),
        case("a queue that the slow link does not pass", "? 1 2", uneven([31, 15, 9, 15])),
        case("a link at half its rate", "? 1 2", halved()),
        shared("a link on which two jobs meet", "", halved()),
        shared("a slow link that two jobs share", "slow_link 2", uneven([30, 100, 100, 1])),
        case("two hosts wait least", "?", ring(&[[9, 80, 9, 0, 1], [9, 9, 9, 0, 1], [9, 80, 9, 0, 1], [9, 9, 9, 0, 1], [9, 80, 9, 0, 1]])),
        case("a tree's leaf", "", leaf.map(|(from, to)| Path { from, to, comms: 2, receiver: [20, 60], ..Path::default() }).into()),
        case("an all-to-all", "", all_to_all(|_| ())),
        case("a slow sender in an all-to-all", "slow_link 1", all_to_all(|it| if it.from == 1 { slow(it) })),
        case("a slow receiver in an all-to-all", "slow_link 1", all_to_all(|it| if it.to == 1 { slow(it) })),
        case("a host whose data does not compress", "", all_to_all(|it| if it.from == 1 { slow(it) } else { it.saved_percent = 75 })),
    ]
}

/// The processes after so many seconds, placed as NCCL does: a host's first receives, and its last sends.
fn publishers(paths: &[Path], local: usize, seconds: u64) -> Vec<Publisher> {
    let address = |host: usize, place: usize| format!("192.0.2.{host}:{}", place + 1);
    let peer = |path: &Path, (host, place), direction: &str, [network, late]: [u64; 2]| Peer {
        key: PeerKey {
            host: format!("{host}"),
            address: address(host, place),
            direction: direction.into(),
            ..PeerKey::default()
        },
        counters: Counters {
            messages: seconds * 100,
            bytes: seconds * 1_000_000,
            saved_bytes: seconds * 10_000 * path.saved_percent,
            network_wait_us: seconds * 10_000 * network * path.comms,
            peer_wait_us: seconds * 10_000 * late * path.comms,
            ..Counters::default()
        },
        gauges: Gauges { comms: path.comms, ..Gauges::default() },
        flows: vec![Flow { round_trip_us: 1000 * path.round_trip_ms, ..Flow::default() }],
    };
    let publisher = |rank: usize| {
        let (host, place, last) = (rank / local, rank % local, local - 1);
        let inbound = paths.iter().filter(|it| it.to == host && place == 0);
        let outbound = paths.iter().filter(|it| it.from == host && place == last);
        let mut peers: Vec<_> = inbound.map(|it| peer(it, (it.from, last), "receive", it.receiver)).collect();
        peers.extend(outbound.map(|it| peer(it, (it.to, 0), "send", it.sender)));
        let (job, listeners) = ("7".into(), address(host, place));
        let origin = Origin { host: host.to_string(), pid: rank as u32, job, listeners, ..Origin::default() };
        let process = Process { uptime_ms: seconds * 1000, ..Process::default() };
        Publisher::of(Snapshot { process, origin, peers }, None)
    };
    (0..local * paths.iter().map(|it| it.to + 1).max().unwrap_or(0)).map(publisher).collect()
}

fn judge(publishers: Vec<Publisher>) -> String {
    judge_beside(publishers, Vec::new())
}

fn judge_beside(publishers: Vec<Publisher>, other_job: Vec<Publisher>) -> String {
    let window = |latest| Window { latest, earlier: Some(Snapshot::default()) };
    let jobs = [publishers, other_job].map(|job| Vec::from_iter(job.into_iter().map(window)));
    let jobs = jobs.each_ref().map(Vec::from_iter);
    let Verdict { culprits, doubts } = Verdict::on(&Cluster::of(&jobs[0], &Sharing::of_running(&jobs)));
    let culprits = culprits.iter().map(|it| format!("{} {}", json!(it.cause).as_str().unwrap(), it.host));
    let doubt = |it: &Doubt| {
        if it.cause == Cause::SlowLink { format!("? {}", it.hosts.join(" ")) } else { "?".into() }
    };
    Vec::from_iter(culprits.chain(doubts.iter().map(doubt))).join(", ")
}

/// A ring of four hosts that has stood still for so long. Every host has receives pending but the `idle` one.
fn stalled(local: usize, idle: Option<&str>, seconds: u64) -> Vec<Publisher> {
    let mut all = publishers(&ring(&[[0; 5]; 4]), local, 0);
    for it in all.iter_mut().filter(|it| Some(it.host()) != idle) {
        for peer in it.snapshot.peers.iter_mut().filter(|peer| peer.key.direction == "receive") {
            (peer.gauges.pending, peer.gauges.stalled_s) = (8, seconds);
        }
    }
    all
}

#[test]
fn a_verdict_does_not_depend_on_the_ranks_a_host() {
    for local in [1, 2, 8] {
        for Case { name, paths, beside, expected } in cases() {
            let verdict = judge_beside(publishers(&paths, local, 1), publishers(&beside, local, 1));
            assert_eq!(verdict, expected, "{name}, {local} a host");
        }
        let stalls = [(Some("2"), 1), (Some("2"), 2), (None, 2)];
        assert_eq!(stalls.map(|(idle, seconds)| judge(stalled(local, idle, seconds))), ["", "late 2", "?"]);
    }
}

#[test]
fn a_few_messages_make_no_host_late() {
    let case = cases().into_iter().find(|case| case.expected == "late 1").unwrap();
    let mut all = publishers(&case.paths, 1, 1);
    all.iter_mut().flat_map(|it| &mut it.snapshot.peers).for_each(|peer| peer.counters.messages -= 1);
    assert_eq!(judge(all), "");
}

#[test]
fn a_queue_is_found_by_the_mean_round_trip_and_not_by_the_last() {
    let case = cases().into_iter().find(|case| case.name == "a queue at one end").unwrap();
    let [earlier, mut all] = [1, 4].map(|seconds| {
        let mut all = publishers(&case.paths, 1, seconds);
        for peer in all.iter_mut().flat_map(|it| &mut it.snapshot.peers) {
            peer.counters.round_trip_sum_us =
                seconds * std::mem::replace(&mut peer.flows[0].round_trip_us, 1000);
        }
        all
    });
    all.iter_mut().zip(earlier).for_each(|(it, earlier)| it.earlier = Some(earlier.snapshot));
    assert_eq!(judge(all), case.expected);
}

#[test]
fn frozen_hosts_are_named_unless_they_are_the_most() {
    let with_frozen = |count| {
        let mut all = stalled(1, None, 9);
        all.iter_mut().take(count).for_each(|it| it.is_frozen = true);
        judge(all)
    };
    assert_eq!([2, 3].map(with_frozen), ["frozen 0, frozen 1", "?"]);
}

/// Each series of a job, with its value. The hosts' names begin with that of their `rack`.
fn series(job: &str, rack: usize, mut publishers: Vec<Publisher>) -> BTreeMap<String, f64> {
    for Snapshot { origin, peers, .. } in publishers.iter_mut().map(|it| &mut it.snapshot) {
        origin.job = job.into();
        let hosts = peers.iter_mut().map(|peer| &mut peer.key.host).chain([&mut origin.host]);
        hosts.for_each(|host| *host = format!("{rack}-{host}"));
    }
    let limits = Limits { max_processes: 64, max_peers: 64, max_flows: 0 };
    let text = exposition::render(&Scan { publishers, ..Scan::default() }, limits, Some("node"));
    let samples =
        text.lines().filter(|line| line.contains("job_id")).filter_map(|line| line.rsplit_once(' '));
    samples.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
}

/// All the jobs share one Prometheus.
#[test]
fn the_alerts_agree_with_top() {
    let Some(_) = needs("promtool", Command::new("promtool").arg("--version").output().ok()) else { return };
    let moving = |Case { paths, beside, expected, .. }| {
        ([paths, beside].map(|paths| [0, 60].map(|seconds| publishers(&paths, 2, seconds))), expected)
    };
    let stall =
        |(idle, expected)| ([[0, 60].map(|seconds| stalled(2, idle, seconds)), Default::default()], expected);
    let jobs = cases().into_iter().map(moving).chain([(Some("2"), "late 2"), (None, "")].map(stall));
    let (mut inputs, mut alerts) = (Vec::new(), Vec::new());
    for (job, ([own, beside], expected)) in jobs.enumerate() {
        for (name, minutes) in [(job.to_string(), own), (format!("beside-{job}"), beside)] {
            let [first, second] = minutes.map(|publishers| series(&name, job, publishers));
            let input = |(name, value): (&String, &f64)| json!({ "series": name, "values": format!("{value}+{}x12", second[name] - value) });
            inputs.extend(first.iter().map(input));
        }
        let labels = match expected.split(' ').collect::<Vec<_>>()[..] {
            ["?", from, to] => {
                format!(r#"alertname="BraidSlowLink", peer="{job}-{from}", host="{job}-{to}""#)
            }
            [cause, host] => {
                format!(r#"alertname="BraidSlowHost", cause="{cause}", host="{job}-{host}", node="node""#)
            }
            _ => continue,
        };
        alerts.push(json!({ "labels": format!(r#"{{job_id="{job}", {labels}}}"#), "value": 1 }));
    }
    let firing =
        r#"count without (alertstate, severity) (ALERTS{alertname=~"BraidSlow.*", alertstate="firing"})"#;
    let check = json!({ "expr": firing, "eval_time": "12m", "exp_samples": alerts });
    let test = json!({ "interval": "1m", "input_series": inputs, "promql_expr_test": [check] });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({ "rule_files": [RULES], "tests": [test] }).to_string()).unwrap();
    let outcome = Command::new("promtool").args(["test", "rules"]).arg(file.path()).output().unwrap();
    assert!(
        outcome.status.success(),
        "{}",
        String::from_utf8_lossy(&[outcome.stdout, outcome.stderr].concat())
    );
}
