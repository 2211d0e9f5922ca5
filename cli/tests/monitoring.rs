//! `braid top` and `braid metrics`, on real jobs and on made-up counters, with a real Prometheus.

mod common;

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use braid_testkit::network::Host;
use braid_testkit::process::Process;
use common::prometheus::{Prometheus, exporter, has, request};
use common::{Running, braid, command, plugin_library, run, signal, start, wait_until};
use nccl_net_braid::telemetry::record::{Record, has_writer};
use nccl_net_braid::telemetry::stats::{Counters, FILE_NAME, Flow, Gauges, Origin, Peer, PeerKey, Snapshot};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::Signal;
use nix::sys::termios::{LocalFlags, tcgetattr};
use tempfile::TempDir;

/// Two ranks that all-reduce over loopback until they are dropped, or for minutes at the most.
struct Job {
    _launcher: Running,
    pids: Vec<i32>,
    log: tempfile::NamedTempFile,
}

impl Job {
    fn start(variables: &[(&str, &str)]) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let script = r#"exec "$0" perf all_reduce -b 256K -e 256K -n 1000000 --plugin "$1" 2> "$2""#;
        let mut perf = command("sh", "-c");
        perf.args([script, common::BRAID]).arg(plugin_library()).arg(log.path());
        let mut launcher = start(perf.env("NCCL_SOCKET_IFNAME", "lo").envs(variables.to_vec()));
        Self { pids: launcher.rank_pids(), _launcher: launcher, log }
    }

    fn selection(&self) -> String {
        format!("--pid {},{}", self.pids[0], self.pids[1])
    }

    /// The sum of the first rank's series of this name.
    fn sum(&self, name: &str) -> f64 {
        values(&metrics(&format!("--pid {}", self.pids[0])), &format!("{name}{{")).iter().sum()
    }
}

/// Starts a process that holds `text` as its counters, and returns the flag that selects it. Its
/// environment has another rank, as when a script sets that itself.
fn publish(text: &str) -> (Process, String) {
    let mut file = File::from(memfd_create(FILE_NAME, MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(text.as_bytes()).unwrap();
    let child = Process::spawn(command("sleep", "120").env("RANK", "99").stdin(file)).unwrap();
    let selection = format!("--pid {}", child.id());
    (child, selection)
}

fn peer(host: &str, port: usize) -> Peer {
    Peer {
        key: PeerKey {
            host: host.into(),
            address: format!("[::1]:{port}"),
            interface: "lo".into(),
            direction: "send".into(),
        },
        counters: Counters { bytes: 1000, network_wait_us: 1_500_000, ..Counters::default() },
        gauges: Gauges { comms: 1, flows: 1, ..Gauges::default() },
        flows: vec![Flow { comm: port as u64, rate: port as u64, round_trip_us: 250, ..Flow::default() }],
    }
}

fn snapshot(peers: impl IntoIterator<Item = Peer>) -> String {
    let [host, rank, job, pod] = ["gpu-1", "12", "7.0", "trainer-0"].map(String::from);
    let origin = Origin { host, rank, job, pod, ..Origin::default() };
    Snapshot { origin, peers: peers.into_iter().collect(), ..Snapshot::default() }.to_string()
}

const AWKWARD_HOST: &str = "a\"},x=\"\\n\u{1b}[2J";

fn metrics(flags: &str) -> String {
    run(&mut braid(&format!("metrics {flags}"))).passed().out
}

fn values(text: &str, start: &str) -> Vec<f64> {
    let lines = text.lines().filter(|line| line.starts_with(start));
    lines.map(|line| line.rsplit_once(' ').unwrap().1.parse().unwrap()).collect()
}

/// Checks what `braid top --flows` shows of a job.
#[track_caller]
fn assert_all_peers_move(view: &str) {
    assert!(view.starts_with("2 process(es)") && view.contains("  flow "), "{view}");
    let rows = view.lines().filter(|line| line.contains("127.0.0.1:"));
    let rates: Vec<f64> = rows.map(|row| row.split_whitespace().nth(8).unwrap().parse().unwrap()).collect();
    assert!(rates.len() == 4 && rates.iter().all(|&rate| rate > 0.0), "{view}");
}

#[test]
fn a_running_job_is_seen_and_a_stopped_rank_is_blamed() {
    let job = Job::start(&[]);
    wait_until("bytes are counted", || job.sum("braid_peer_bytes_total") > 0.0);
    // Two channels, each way.
    assert_eq!(job.sum("braid_peer_comms"), 4.0);
    let top = |flags: &str| run(&mut braid(&format!("top {} {flags}", job.selection()))).passed().out;
    assert_all_peers_move(&top("--flows"));

    signal(job.pids[1], Signal::SIGSTOP);
    wait_until("the stall shows", || job.sum("braid_peer_stalled_seconds") >= 2.0);
    let view = top("");
    let rows: Vec<_> = view.lines().skip(2).map(str::trim).collect();
    assert!(rows[0].starts_with(&job.pids[1].to_string()) && rows[0].contains("frozen"), "{view}");
    assert!(rows[2].starts_with(&job.pids[0].to_string()) && rows[2].contains("stalled"), "{view}");
    signal(job.pids[1], Signal::SIGCONT);
    wait_until("the stall clears", || job.sum("braid_peer_stalled_seconds") == 0.0);
}

#[test]
fn a_job_can_keep_its_counters_to_itself() {
    let job = Job::start(&[("NCCL_BRAID_STATS", "off")]);
    let view = run(&mut braid(&format!("top -d 1s {}", job.selection()))).passed().out;
    assert!(view.starts_with("No process") && view.contains("NCCL_BRAID_STATS"), "{view}");
    assert_eq!(values(&metrics(&job.selection()), "braid_processes "), [0.0]);
    assert!(!job.pids.iter().copied().any(common::is_gone), "a job that has ended shows nothing either");
}

#[test]
#[ignore = "a stall is logged only after 30 s"]
fn the_log_says_whom_a_stalled_comm_waits_for() {
    let job = Job::start(&[("NCCL_DEBUG", "INFO")]);
    wait_until("bytes are counted", || job.sum("braid_peer_bytes_total") > 0.0);
    signal(job.pids[1], Signal::SIGSTOP);
    let stall = || {
        fs::read_to_string(&job.log)
            .unwrap()
            .lines()
            .find(|line| line.contains("has stalled"))
            .map(String::from)
    };
    wait_until("the stall is logged", || stall().is_some());
    signal(job.pids[1], Signal::SIGCONT);
    let line = stall().unwrap();
    println!("{line}");
    let whom = format!(" {} (127.0.0.1:", nccl_net_braid::host::name());
    assert!(
        line.contains(&format!("[{}]", job.pids[0])) && line.contains(&whom) && line.contains("waited 3"),
        "{line}"
    );
}

#[test]
fn series_are_bounded_and_their_sum_is_kept() {
    let hosts = (1..=3000).map(|port| peer(&format!("host{}", port / 3), port));
    let (_holder, selection) = publish(&snapshot(hosts));
    let text = metrics(&selection);
    let bytes = values(&text, "braid_peer_bytes_total{");
    assert_eq!((bytes.len(), bytes.iter().sum()), (257, 3e6));
    assert!(text.contains(r#"rank="12",peer="host1",address="::1",interface="lo",direction="send"} 4.5"#));
    assert!(text.contains(r#"peer="(others)""#) && !text.contains("braid_flow_"));

    let text = metrics(&format!("{selection} --max-peers 0 --max-flows 2"));
    assert_eq!(values(&text, "braid_peer_bytes_total{"), [3e6]);
    assert_eq!(values(&text, "braid_flow_bytes_per_second{"), [1.0, 2.0]);
}

#[test]
fn damaged_counters_spoil_nothing_else() {
    let mut huge = peer(&format!("{AWKWARD_HOST}{}", "x".repeat(5000)), 1);
    huge.counters.bytes = u64::MAX;
    let sound = snapshot([huge.clone(), huge]);
    let holders = [&sound, &sound[..sound.len() / 2], "braid-stats 2\nend\n", ""].map(publish);
    let selection = holders.each_ref().map(|(_, selection)| selection.as_str()).join(" ");
    let text = metrics(&selection);
    assert_eq!(values(&text, "braid_processes"), [1.0, 0.0, 2.0]);
    assert_eq!(values(&text, "braid_peer_bytes_total{"), [u64::MAX as f64]);
    let view = run(&mut braid(&format!("top -d 1 {selection}"))).passed().out;
    assert!(view.contains("2 process(es) publish counters that") && !view.contains('\x1b'), "{view}");
    assert!(text.lines().chain(view.lines()).all(|line| line.len() < 330));
}

#[test]
fn series_carry_host_job_pod_and_node() {
    let (_holder, selection) = publish(&snapshot([peer("a", 1)]));
    let text = run(braid(&format!("metrics {selection}")).env("NODE_NAME", "n-1")).passed().out;
    assert!(
        text.contains(r#"braid_peer_bytes_total{node="n-1",host="gpu-1",job_id="7.0",pod="trainer-0",pid="#),
        "{text}"
    );
    assert_eq!(values(&text, r#"braid_exporter_blind{node="n-1"}"#), [0.0]);
}

#[test]
fn an_exporter_without_the_hosts_processes_says_that_it_is_blind() {
    let Some(()) = common::namespaces() else { return };
    let outcome =
        run(command("unshare", "--pid --fork --mount-proc").args([common::BRAID, "metrics"])).passed();
    assert!(values(&outcome.out, "braid_exporter_blind") == [1.0] && outcome.err.contains("--dir"));
}

#[test]
fn damage_and_compression_are_shown() {
    let mut damaged = peer("gpu-2", 1);
    (damaged.counters.damaged_frames, damaged.counters.saved_bytes) = (3, 250);
    let (_holder, selection) = publish(&snapshot([damaged]));
    let text = metrics(&selection);
    let value = |name| values(&text, &format!("braid_peer_{name}_total{{"));
    assert_eq!(["damaged_frames", "saved_bytes"].map(value), [[3.0], [250.0]]);
    let view = run(&mut braid(&format!("top -d 1 {selection}"))).passed();
    assert!(view.out.split_whitespace().rev().take(2).eq(["3", "25"]), "{view:#?}");
    assert!(view.err.contains("3 frame(s) from gpu-2 ([::1]:1) reached rank 12 on gpu-1"), "{view:#?}");
}

#[test]
fn a_member_of_the_folder_s_group_exports_its_records_with_no_other_privilege() {
    const GROUP: u32 = 4321;
    let Some(()) = common::namespaces() else { return };
    let folder = TempDir::new().unwrap();
    std::os::unix::fs::chown(&folder, None, Some(GROUP)).unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o2775)).unwrap();
    let records = folder.path().join("pod");
    let job = Job::start(&[("NCCL_BRAID_RECORD_DIR", records.to_str().unwrap()), ("SLURM_JOB_ID", "7")]);
    // The program's own folder may be closed to that user.
    let export = |group: u32| {
        let flags = format!("--pid --fork --mount-proc setpriv --reuid 4321 --regid {group} --clear-groups");
        let script = r#"exec unshare $0 /proc/self/fd/3 metrics --dir "$1" 3< "$2""#;
        run(command("sh", "-c").args([script, &flags]).arg(folder.path()).arg(common::BRAID)).passed().out
    };
    wait_until("both ranks move bytes each way", || {
        values(&export(GROUP), "braid_peer_bytes_total{").iter().filter(|&&bytes| bytes > 0.0).count() == 4
    });
    assert!(export(GROUP).contains(&format!(r#"job_id="7",pid="{}""#, job.pids[0])));
    assert_eq!(values(&export(GROUP + 1), "braid_exporter_blind"), [1.0]);
    drop(job);
    wait_until("killed processes are not exported", || values(&export(GROUP), "braid_processes ") == [0.0]);
}

#[test]
fn only_the_old_records_of_processes_that_are_gone_are_pruned() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    let job = Job::start(&[("NCCL_BRAID_RECORD_DIR", path("live").to_str().unwrap())]);
    let live =
        || Vec::from_iter(fs::read_dir(path("live")).into_iter().flatten().map(|it| it.unwrap().path()));
    let is_kept = |path: &std::path::PathBuf| File::open(path).is_ok_and(|file| has_writer(&file));
    let is_stopped = |pid: &i32| {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        threads.flat_map(|it| fs::read_to_string(it.path().join("status"))).all(|it| it.contains("State:\tT"))
    };
    wait_until("both are stopped, between two writes", || {
        job.pids.iter().for_each(|&pid| signal(pid, Signal::SIGSTOP));
        wait_until("they stop", || job.pids.iter().all(is_stopped));
        let is_settled = live().len() == 2 && live().iter().all(is_kept);
        job.pids.iter().filter(|_| !is_settled).for_each(|&pid| signal(pid, Signal::SIGCONT));
        is_settled
    });
    let killed = Record::default().to_string();
    let files = [
        ("old.braid", &*killed),
        ("old.braid-draft", ""),
        ("new.braid", &killed),
        ("notes.braid", "?"),
        ("notes", ""),
    ];
    files.iter().for_each(|(name, text)| fs::write(path(name), text).unwrap());
    let make_old = |path: &Path| File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    files
        .iter()
        .filter(|it| it.0 != "new.braid")
        .map(|it| path(it.0))
        .chain(live())
        .for_each(|it| make_old(&it));

    let text = metrics(&format!("--dir {} --prune 7d", folder.path().display()));
    assert_eq!(files.map(|it| path(it.0).exists()), [false, false, true, true, true]);
    assert_eq!((live().len(), values(&text, "braid_processes ")), (2, vec![2.0]));
    run(&mut braid("metrics --dir absent")).failed_with("cannot list absent");
    run(&mut braid("metrics --dir . --prune soon")).failed_with("such as 90m");
}

#[test]
fn a_bare_port_after_a_colon_is_served_on_both_families() {
    let Some(()) = common::namespaces() else { return };
    let (host, mut server) = (Host::new().unwrap(), braid("metrics --pid 1 --listen :9477"));
    host.sysctl("ipv6/bindv6only", "1").unwrap();
    host.place(&mut server).unwrap();
    let server = start(&mut server);
    server.line_after("serving");
    for address in ["127.0.0.1:9477", "[::1]:9477"] {
        assert!(host.enter(|| Ok(request(address, "GET /metrics"))).unwrap().contains("braid_processes"));
    }
}

#[test]
fn q_ends_top_and_gives_the_terminal_back() {
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut top = command("setsid", "--ctty --wait");
    top.args([common::BRAID, "top", "--pid", "1", "-d", "1h"]);
    let side = || terminal.slave.try_clone().unwrap();
    let mut top = Process::spawn(top.stdin(side()).stdout(side())).unwrap();
    let echoes = || tcgetattr(&terminal.slave).unwrap().local_flags.contains(LocalFlags::ECHO);
    wait_until("it reads keys", || !echoes());
    nix::unistd::write(&terminal.master, b"xq").unwrap();
    wait_until("it ends", || top.try_wait().unwrap().is_some());
    assert!(top.wait().unwrap().success() && echoes());
}

#[test]
fn a_textfile_is_replaced_whole() {
    let (folder, (_holder, selection)) = (TempDir::new().unwrap(), publish(&snapshot([peer("a", 1)])));
    let path = folder.path().join("braid.prom");
    fs::write(&path, "old").unwrap();
    let reader = File::open(&path).unwrap();
    let write = |flags: &str| start(braid(&format!("metrics {selection} {flags}")).current_dir(&folder));
    write("--textfile braid.prom").finish().passed();
    assert_eq!(std::io::read_to_string(reader).unwrap(), "old");
    assert_eq!(values(&fs::read_to_string(&path).unwrap(), "braid_peer_bytes_total{"), [1000.0]);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o644);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

    write("--textfile absent/braid.prom").finish().failed_with("cannot write absent/braid.prom");
    write("--textfile .").finish().failed_with("not a regular file");
    write("--textfile braid.prom --interval 0").finish().failed_with("1 to 3600 seconds");

    let _repeating = write("--textfile braid.prom --interval 1");
    for _ in 0..2 {
        let last = File::open(&path).unwrap();
        wait_until("the file is replaced", || last.metadata().unwrap().nlink() == 0);
    }
}

#[test]
fn the_server_outlasts_silent_and_confused_clients() {
    let (_holder, selection) = publish(&snapshot([peer("a", 1)]));
    let (_server, address) = exporter(&selection);
    let _silent: Vec<_> = (0..10).map(|_| TcpStream::connect(&address).unwrap()).collect();
    for (line, status) in [("GET /", "404"), ("POST /metrics", "405"), ("\x16\x03\x01", "400")] {
        assert!(request(&address, line).starts_with(&format!("HTTP/1.1 {status}")), "{line}");
    }
    assert!(request(&address, "HEAD /metrics").ends_with("\r\n\r\n"));
    assert_eq!(values(&request(&address, "GET /metrics?a=b"), "braid_peer_bytes_total{"), [1000.0]);
    run(&mut braid(&format!("metrics --listen {address}"))).failed_with("cannot listen on");
}

#[test]
fn promtool_accepts_the_text_and_the_alerts_fire_when_they_should() {
    let Some(()) = has("promtool") else { return };
    let (folder, (_holder, selection)) =
        (TempDir::new().unwrap(), publish(&snapshot([peer(AWKWARD_HOST, 1)])));
    fs::write(folder.path().join("text"), metrics(&format!("{selection} --max-flows 9"))).unwrap();
    let script = r#"promtool check metrics < text && promtool test rules "$0""#;
    run(command("sh", "-c").arg(script).arg(common::fixture("alerts.yaml")).current_dir(&folder)).passed();
}

#[test]
fn prometheus_scrapes_a_job_and_reads_labels_back_unchanged() {
    let Some(()) = has("prometheus") else { return };
    let (job, (_holder, made_up)) = (Job::start(&[]), publish(&snapshot([peer(AWKWARD_HOST, 1)])));
    let (_exporter, target) = exporter(&format!("{} {made_up} --max-flows 4", job.selection()));
    let prometheus = Prometheus::scrape(&[target], 5);
    let series = |query| prometheus.query(query);
    wait_until("both ranks have a rate each way", || {
        series("rate(braid_peer_bytes_total[1m]) > 0").len() == 4
    });
    // The job's four series, and the made-up one.
    assert_eq!(series("resets(braid_peer_late_wait_seconds_total[1m]) == 0").len(), 5);
    assert_eq!(
        series("braid_peer_bytes_total{rank='12'}")[0]["metric"]["peer"],
        AWKWARD_HOST.replace('\x1b', "?")
    );
}
