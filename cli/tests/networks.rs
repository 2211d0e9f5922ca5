//! Benchmarks on emulated networks, and the counts of the switch.

mod common;

use common::*;
use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

fn json_in(folder: &TempDir) -> Value {
    serde_json::from_slice(&std::fs::read(folder.path().join("out.json")).unwrap()).unwrap()
}

#[test]
fn ranks_are_right_on_every_shaped_network() {
    let Some(()) = namespaces() else { return };
    // The slow link makes a run last long enough for a drift or a reset.
    for net in ["clean", "capped", "straggler", "drifting --link-mbit 200", "lossy", "reset --link-mbit 200"]
    {
        let outcome = run(&mut braid(&format!("perf alltoall --ranks 3 -e 4M -n 5 --net {net}"))).right_in(1);
        let (out, name) = (outcome.out, net.split(' ').next().unwrap());
        assert!(out.contains(&format!("emulated {name}")) && out.contains(" r0 "), "{out}");
        assert!(!out.contains("# Switch"), "{out}");
    }
}

#[test]
fn ranks_are_right_on_every_fabric() {
    let Some(()) = tun_devices() else { return };
    for net in ["lan", "zone", "policed", "ecmp", "hotspot", "deadpath", "region", "wan", "detour"] {
        let words = format!("perf alltoall --ranks 3 -e 256K -n 1 --slower 5 --net {net}");
        let out = run(&mut braid(&words)).right_in(1).out;
        assert!(out.contains(&format!("emulated {net}")) && out.contains("\n# Switch "), "{out}");
    }
}

#[test]
fn the_switch_counts_what_socket_sends_and_dials() {
    let (Some(()), Some(libnccl)) = (tun_devices(), libnccl()) else { return };
    let folder = TempDir::new().unwrap();
    let words = "perf alltoall --ranks 4 --channels 1 -e 1M -n 2 -w 0 -c 0 --plugin socket -J out.json \
                 --net lan --slower 5 --set buffer_kib=65536,rtt_us=500 --slow-host 2:125";
    let out = run(braid(words).env("BRAID_LIBNCCL", libnccl).current_dir(&folder)).passed().out;
    assert!(out.contains("links 500 Mbit/s, host 2 at 125, round trip 0.5 ms, buffers 65536 KiB"), "{out}");
    assert!(out.contains(" MB, dropped 0.00%, 4 dials\n"), "{out}");

    // Host 0 dials three peers and the rendezvous. Each rank sends 3/4 MiB, twice for each half of the table.
    let (switch, payload) = (&json_in(&folder)["switch"], f64::from(4 * 4 * (3 << 18)));
    assert_eq!((&switch["dials"], &switch["dropped_share"]), (&4.into(), &0.0.into()));
    assert!((payload..1.5 * payload).contains(&switch["carried_bytes"].as_f64().unwrap()), "{switch}");
}

#[test]
fn a_comparison_gives_the_counts_of_each_transport() {
    let Some(()) = tun_devices() else { return };
    let folder = TempDir::new().unwrap();
    let words = "compare all_reduce -b 512K -e 1M -f 2 -n 1 --runs 1 --net host,lan --set loss_ppm=10000 \
                 --plugin braid --plugin braid,A=1 -J out.json";
    let out = run(braid(words).current_dir(&folder)).passed().out;
    assert_eq!(out.lines().filter(|line| line.starts_with("#     switch: braid")).count(), 2, "{out}");
    let json = json_in(&folder);
    let (on_host, on_lan) = json.as_array().unwrap().split_at(4);
    assert!(on_host.iter().all(|line| line.get("switch").is_none()) && on_lan.len() == 4, "{json}");
    for line in on_lan {
        assert_eq!(line["switch"], line["runs"][0]["switch"]);
        assert!(line["switch"]["dropped_share"].as_f64().unwrap() > 0.0, "{line}");
    }
}

/// With every path dead, the ranks can agree on why they stop only if their rendezvous is spared.
#[test]
fn paths_die_after_the_warm_up() {
    let Some(()) = tun_devices() else { return };
    for benchmark in ["all_reduce -e 64K", "dlrm --scale 512"] {
        let words = format!("perf {benchmark} -n 1000 -T 3 --net deadpath --set every=1");
        run(&mut braid(&words)).failed_with("no message moved for 3 s");
    }
}

#[test]
fn impossible_networks_are_refused_with_the_reason() {
    for (flags, reason) in [
        ("--slower 2", "choose one with --net"),
        ("--net hotspot --slower 50", "40 Mbit/s divided by 50"),
        ("--net lan --set rtt=1", "cannot set rtt=1: the fields are"),
        ("--net lan --slow-host 2", "such as 2:125"),
        ("--net lan --slow-host 2:125", "slow_host must be 0 to 1"),
        ("--net capped --slow-host 1:125", "a slow host needs the switch"),
    ] {
        run(&mut braid(&format!("perf all_reduce {flags}"))).failed_with(reason);
    }
}

/// A busy machine only lowers a rate, so these upper bounds cannot fail by chance.
#[test]
fn links_flows_and_stragglers_are_held_to_their_rates() {
    let (Some(()), Some(libnccl)) = (namespaces(), libnccl()) else { return };
    // Socket as shipped has one connection a channel, and the third is the straggler.
    for (flags, most_mbit) in [
        ("--net capped --flow-mbit 100", 2.0 * 100.0),
        ("--net capped --link-mbit 100", 100.0),
        ("--net straggler --channels 3", 3.0 * 25.0),
    ] {
        let mut command = braid(&format!("perf all_reduce -e 3M -n 2 -c 0 --plugin socket {flags}"));
        let outcome = run(command.env("BRAID_LIBNCCL", &libnccl)).passed();
        let mbit = f64::from(3 << 23) / outcome.rows()[0][9].parse::<f64>().unwrap();
        // Buckets and socket buffers let a short run get somewhat ahead.
        assert!(mbit < 1.5 * most_mbit, "{flags}: {mbit} Mbit/s");
    }
}

#[test]
fn an_emulated_network_is_gone_after_any_signal() {
    let Some(()) = tun_devices() else { return };
    for (sent, net) in [(Signal::SIGINT, "drifting"), (Signal::SIGKILL, "hotspot")] {
        // A script's background jobs, of which this test may be one, start with SIGINT ignored.
        let mut interruptible = command("env", "--default-signal=INT");
        let words = format!("perf all_reduce -e 1M -n 20000 --ranks 3 --net {net}");
        let mut job = start(interruptible.arg(BRAID).args(words.split(' ')));
        let pids = job.rank_pids();
        let namespace = |pid: &i32| std::fs::read_link(format!("/proc/{pid}/ns/net")).unwrap();
        let names: std::collections::HashSet<_> = pids.iter().chain([&job.pid()]).map(namespace).collect();
        assert_eq!(names.len(), 4, "each rank has a host of its own");
        // Without a mount, only processes can hold a namespace.
        let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap();
        assert!(pids.iter().all(|pid| !mounts.contains(namespace(pid).to_str().unwrap())));

        signal(job.pid(), sent);
        assert_eq!(job.finish().code, None);
        wait_until("the ranks are gone", || pids.iter().copied().all(is_gone));
    }
}
