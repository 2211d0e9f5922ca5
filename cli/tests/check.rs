//! `braid check`, on sound and on broken set-ups.

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;

use braid_testkit::network::Host;
use common::{BRAID, Outcome, command, plugin_library, run};
use tempfile::TempDir;

fn prepare(command: &mut Command, home: &TempDir, library: &Path, variables: &[(&str, &str)]) -> Outcome {
    command.args(["check", "--plugin"]).arg(library).current_dir(home).env("HOME", home.path());
    run(command.env("NCCL_SOCKET_IFNAME", "lo").env("LD_LIBRARY_PATH", home.path()).envs(variables.to_vec()))
}

fn check_in(home: &TempDir, variables: &[(&str, &str)]) -> Outcome {
    prepare(&mut command(BRAID, ""), home, &plugin_library(), variables)
}

fn check(variables: &[(&str, &str)]) -> Outcome {
    check_in(&TempDir::new().unwrap(), variables)
}

/// Asserts a finding of this level that, with its remedy, holds all the words.
#[track_caller]
fn assert_finds(outcome: &Outcome, level: &str, words: &[&str]) {
    let report = outcome.out.replace("\n           remedy:", " remedy:");
    let fits =
        |line: &str| line.trim_start().starts_with(level) && words.iter().all(|word| line.contains(word));
    assert!(report.lines().any(fits), "no {level} with {words:?} in\n{}{}", outcome.out, outcome.err);
    assert_eq!(outcome.code, Some(report.contains("  FAULT").into()));
}

fn compile(home: &TempDir, name: &str, source: &str) {
    fs::write(home.path().join("source.c"), source).unwrap();
    run(command("cc", "-shared -fPIC source.c -o").arg(name).current_dir(home)).passed();
}

#[test]
fn a_sound_set_up_passes() {
    let outcome = check(&[]).passed();
    assert_finds(&outcome, "ok", &["loads, with ABI 6 to 12"]);
    assert_finds(&outcome, "note", &["only under `braid run`", "NCCL_NET_PLUGIN is not set"]);
    assert_finds(&outcome, "ok", &["lo 127.0.0.1"]);
    assert_finds(&outcome, "ok", &["160 messages", "every byte right"]);
    assert!(outcome.out.contains("io_uring") && outcome.out.contains("\n0 fault(s)"));
}

#[test]
fn an_interface_that_matches_nothing_is_named_beside_the_candidates() {
    let outcome = check(&[("NCCL_SOCKET_IFNAME", "absent7")]);
    assert_finds(&outcome, "FAULT", &["NCCL_SOCKET_IFNAME=absent7", "lo (127.0.0.1)"]);
    assert_finds(&outcome, "ok", &["every byte right"]);
}

#[test]
fn each_setting_shows_its_source() {
    let home = TempDir::new().unwrap();
    fs::write(home.path().join(".nccl.conf"), "NCCL_BRAID_TIMEOUT=5\r\nNCCL_BRAID_MAX_FLOWS=\"9\"\r\n")
        .unwrap();
    let given = [("NCCL_BRAID_TIMEOUT", "7"), ("NCCL_SOCKET_NTHREADS", "4"), ("NCCL_QUEUE_SKIP", "1")];
    let outcome = check_in(&home, &given).passed();
    assert_finds(&outcome, "ok", &["NCCL_BRAID_TIMEOUT=7 (environment)"]);
    assert_finds(&outcome, "ok", &["NCCL_BRAID_MAX_FLOWS=9", ".nccl.conf:2)"]);
    assert_finds(&outcome, "ok", &["NCCL_BRAID_IO=auto (default)"]);
    assert_finds(&outcome, "ok", &["NCCL_QUEUE_SKIP=1", "honoured"]);
    assert_finds(&outcome, "note", &["NCCL_SOCKET_NTHREADS=4", "not needed"]);
}

#[test]
fn variables_that_miss_their_mark_are_named() {
    let home = TempDir::new().unwrap();
    let lines =
        "\u{feff}NCCL_BRAID_IO=epoll\nexport NCCL_BRAID_STATS=0\nNCCL_BRAID_CPUS = 1\nNCCL_NET=\"Socket\"\n";
    fs::write(home.path().join(".nccl.conf"), lines).unwrap();
    let given = [
        ("NCCL_BRAID_TIMOEUT", "5"),
        ("BRAID_WORKERS", "2"),
        ("NCCL_BRAID_ZERO_COPY", "on"),
        ("NCCL_BRAID_COLOUR", "red"),
        ("NCCL_BRAID_MAX_FLOWS", "65\n\x1b[2J"),
        ("NCCL_DEBUG", "WARN"),
    ];
    let outcome = check_in(&home, &given);
    for meant in ["TIMEOUT", "WORKERS", "ZEROCOPY"] {
        assert_finds(&outcome, "FAULT", &[&format!("did you mean NCCL_BRAID_{meant}?")]);
    }
    for (line, meant) in [(":1)", "IO"), (":2)", "STATS"), (":3)", "CPUS")] {
        assert_finds(&outcome, "FAULT", &[line, &format!("does not set NCCL_BRAID_{meant}")]);
    }
    assert_finds(&outcome, "warning", &["NCCL reads NCCL_NET", "remove the quotes"]);
    assert_finds(&outcome, "FAULT", &["NCCL will fail", "the name of no transport"]);
    assert_finds(&outcome, "FAULT", &["NCCL_BRAID_MAX_FLOWS=65??[2J", "accepts 1 to 64"]);
    assert_finds(&outcome, "warning", &["NCCL_BRAID_COLOUR"]);
    assert!(outcome.out.contains("\n8 fault(s)"), "{}", outcome.out);
    assert_finds(&check(&[("NCCL_CONF_FILE", "absent.conf")]), "FAULT", &["absent.conf", "cannot be read"]);
}

#[test]
fn it_tells_what_nccl_would_load_here() {
    let home = TempDir::new().unwrap();
    let by_suffix = [("NCCL_NET_PLUGIN", "braid"), ("NCCL_NET", "braid")];
    assert_finds(&check_in(&home, &by_suffix), "FAULT", &["libnccl-net-braid.so: cannot open", "braid run"]);
    assert_finds(&check_in(&home, &by_suffix[1..]), "FAULT", &["NCCL_NET_PLUGIN is not set"]);

    std::os::unix::fs::symlink(plugin_library(), home.path().join("libnccl-net-braid.so")).unwrap();
    assert_finds(&check_in(&home, &by_suffix).passed(), "ok", &["NCCL will use", "libnccl-net-braid.so"]);
    let by_path = [("NCCL_NET_PLUGIN", "./libnccl-net-braid.so")];
    assert_finds(&check_in(&home, &by_path).passed(), "ok", &["NCCL 2.21 or later, except 2.27.3, will use"]);
    let outranked = [by_suffix[0], ("NCCL_NET", "Socket")];
    assert_finds(&check_in(&home, &outranked), "FAULT", &["NCCL_NET=Socket", "another transport"]);

    compile(&home, "libnccl-net.so", r#"const char *ncclNetPlugin_v6[32] = {"Other"};"#);
    assert_finds(&check_in(&home, &[]).passed(), "note", &["it will use \"Other\""]);
}

#[test]
fn the_off_switch_is_a_fault_only_where_braid_is_demanded() {
    let off = ("NCCL_FAST_SOCKET_ENABLE", "0");
    assert_finds(&check(&[off]).passed(), "warning", &["switched off by NCCL_FAST_SOCKET_ENABLE=0"]);
    assert_finds(&check(&[off, ("NCCL_NET", "Braid")]), "FAULT", &["NCCL will fail"]);
}

#[test]
fn a_bad_library_is_a_fault_and_not_a_crash() {
    let home = TempDir::new().unwrap();
    fs::write(home.path().join("text.so"), "not a library\n".repeat(20)).unwrap();
    fs::write(home.path().join("cut.so"), &fs::read(plugin_library()).unwrap()[..8192]).unwrap();
    compile(&home, "plain.so", "int nothing;");
    compile(&home, "other.so", r#"const char *ncclNetPlugin_v6[32] = {"Other"};"#);
    for (library, cause) in [
        ("absent.so", "No such file"),
        ("text.so", "invalid ELF header"),
        ("cut.so", "does not load"),
        ("plain.so", "not an NCCL net plugin"),
        ("other.so", "\"Other\", not Braid"),
    ] {
        let outcome = prepare(&mut command(BRAID, ""), &home, library.as_ref(), &[]);
        assert_finds(&outcome, "FAULT", &[library, cause]);
        assert_finds(&outcome, "note", &["not tried"]);
    }
}

#[test]
fn the_transfer_uses_the_settings_in_nccl_s_files() {
    let (home, taken) = (TempDir::new().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let setting = format!("NCCL_BRAID_PORT_RANGE={}", taken.local_addr().unwrap().port());
    fs::write(home.path().join(".nccl.conf"), &setting).unwrap();
    assert_finds(&check_in(&home, &[]), "FAULT", &["the transfer failed", "cannot listen", &setting]);
}

#[test]
fn a_record_folder_is_tried_and_left_as_it_was() {
    let home = TempDir::new().unwrap();
    let check = |folder| check_in(&home, &[("NCCL_BRAID_RECORD_DIR", folder)]);
    assert_finds(&check("~/a/b").passed(), "ok", &[&format!("can be kept in {}/a/b", home.path().display())]);
    assert_finds(
        &check("/dev/null/a"),
        "FAULT",
        &["no record can be kept in /dev/null/a", "not a directory"],
    );
    assert_finds(&check("$HOME/a"), "FAULT", &["NCCL_BRAID_RECORD_DIR=$HOME/a", "not valid"]);
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
}

/// Checks in a network namespace of its own, once `script` has run there.
fn check_after(script: &str) -> Outcome {
    let mut isolated = command("unshare", "--net --mount sh -c");
    isolated.args([&format!(r#"{script} && exec "$@""#), "sh", BRAID]);
    prepare(&mut isolated, &TempDir::new().unwrap(), &plugin_library(), &[("NCCL_SOCKET_IFNAME", "")])
}

#[test]
fn what_the_check_cannot_see_is_not_the_job_s_fault() {
    let Some(()) = common::namespaces() else { return };
    let outcome = check_after("ip link set lo up && mount -t tmpfs none /proc").passed();
    assert_finds(&outcome, "skipped", &["kernel's settings", "mount -t proc"]);
    assert_finds(&outcome, "ok", &["every byte right"]);

    // Its /sys is still that of this machine, whose first interface may have the same name and index.
    let cable = "ip link add eth0 type veth peer name eth1 && ip address add 192.0.2.1/24 dev eth0 && \
                 ip link set eth0 up && ip link set eth1 up && \
                 until ip link show eth0 | grep -q 'state UP'; do sleep 0.1; done";
    let outcome = check_after(cable).passed();
    assert_finds(&outcome, "skipped", &["/sys does not show", "mount sysfs"]);
    assert_finds(&outcome, "skipped", &["lo, which is down"]);
    assert!(!outcome.out.contains("Mbit/s"), "{}", outcome.out);
}

#[test]
fn a_limit_on_threads_is_named_as_that() {
    let Some(()) = common::namespaces() else { return };
    // Root has no such limit, and this user has no other process.
    let user = 100_000 + std::process::id();
    for limit in [1, 3] {
        let flags = format!(
            "--nproc={limit} setpriv --reuid {user} --inh-caps +dac_override --ambient-caps +dac_override"
        );
        let outcome =
            prepare(command("prlimit", &flags).arg(BRAID), &TempDir::new().unwrap(), &plugin_library(), &[]);
        assert_finds(&outcome, "skipped", &["no threads left", "ulimit -u"]);
        assert_finds(&outcome, "FAULT", &[&format!("only {} more thread(s)", limit - 1), "ulimit -u"]);
        assert!(outcome.out.contains("\n1 fault(s)"), "{}", outcome.out);
    }
}

#[test]
fn low_limits_come_with_their_remedies() {
    let Some(()) = common::namespaces() else { return };
    let script = r#"ip link set lo up && ulimit -n 256 && echo 128 > /proc/sys/net/core/somaxconn &&
        echo 4096 16384 65536 > /proc/sys/net/ipv4/tcp_wmem && ulimit -l 64 &&
        exec setpriv --bounding-set=-ipc_lock "$@""#;
    let mut isolated = command("unshare", "--net sh -c");
    isolated.args([script, "sh", BRAID]);
    let cpus = [("NCCL_BRAID_CPUS", "1023")];
    let outcome = prepare(&mut isolated, &TempDir::new().unwrap(), &plugin_library(), &cpus).passed();
    assert_finds(&outcome, "warning", &["only 256 files", "ulimit -n"]);
    assert_finds(&outcome, "warning", &["64.0 KiB", "ulimit -l"]);
    assert_finds(&outcome, "warning", &["somaxconn = 128", "sysctl -w net.core.somaxconn"]);
    assert_finds(&outcome, "warning", &["tcp_wmem = 4096 16384 65536", "sysctl -w net.ipv4.tcp_wmem"]);
    assert_finds(&outcome, "warning", &["NCCL_BRAID_CPUS", "[1023]"]);
}

/// Checks a host whose interfaces, in this order, each have a cable and an address.
fn check_host(links: &[(&str, &str)], script: &str, variables: &[(&str, &str)]) -> Outcome {
    let [host, peer] = [(); 2].map(|()| Host::new().unwrap());
    for &(link, address) in links {
        host.cable(link, &peer, link, 1500).unwrap();
        peer.bring_up(link, []).unwrap();
        host.bring_up(link, (!address.is_empty()).then(|| address.into())).unwrap();
        host.wait_for_carrier(link).unwrap();
    }
    host.ip(script).unwrap();
    if script.contains("br0") {
        host.wait_for_carrier("br0").unwrap();
    }
    let mut command = command(BRAID, "");
    host.place(&mut command).unwrap();
    let variables = [&[("NCCL_SOCKET_IFNAME", "")], variables].concat();
    prepare(&mut command, &TempDir::new().unwrap(), &plugin_library(), &variables)
}

#[test]
fn it_names_what_the_bootstrap_takes_and_what_is_passed_over() {
    let Some(()) = common::namespaces() else { return };
    let links = [("usb0", "169.254.3.1/24"), ("eth0", "192.0.2.1/24"), ("cable", "169.254.7.1/24")];
    let outcome = check_host(&links, "", &[]);
    assert_finds(&outcome, "FAULT", &["bootstrap will take usb0 169.254.3.1", "NCCL_SOCKET_IFNAME=eth0"]);
    assert_finds(&outcome, "note", &["usb0 169.254.3.1 is passed over", "link-local"]);
    assert_finds(&outcome, "warning", &["cable 169.254.7.1 is passed over", "NCCL_SOCKET_IFNAME=cable"]);
    assert_finds(&outcome, "note", &["lo 127.0.0.1 is passed over", "no other"]);

    let cured = check_host(&links, "", &[("NCCL_SOCKET_IFNAME", "eth0")]).passed();
    assert_finds(&cured, "ok", &["bootstrap will take eth0"]);
    assert_finds(&cured, "note", &["usb0", "NCCL_SOCKET_IFNAME excludes it"]);
    let far_root = check_host(&links, "", &[("NCCL_COMM_ID", "198.51.100.7:29500")]);
    assert_finds(&far_root, "FAULT", &["bootstrap will fail", "NCCL_COMM_ID"]);
}

#[test]
fn it_names_bridges_shared_subnets_and_unequal_mtus_with_remedies_for_where_it_runs() {
    let Some(()) = common::namespaces() else { return };
    let links = [("eth0", "192.0.2.1/24"), ("eth1", "192.0.2.2/24"), ("veth0", "")];
    let script = "link set eth1 mtu 1400\nlink add br0 type bridge\nlink set veth0 master br0\n\
                  address add 172.18.0.1/16 dev br0\nlink set br0 up";
    let outcome = check_host(&links, script, &[]).passed();
    assert_finds(&outcome, "warning", &["br0 is a bridge", "NCCL_SOCKET_IFNAME=eth0,eth1"]);
    assert_finds(
        &outcome,
        "warning",
        &["eth1 shares a subnet with eth0", "sysctl -w net.ipv4.conf.all.arp_ignore"],
    );
    assert_finds(&outcome, "warning", &["MTU differs", "eth0 has 1500, eth1 has 1400"]);

    let in_a_pod = check_host(&links, script, &[("KUBERNETES_SERVICE_HOST", "192.0.2.9")]);
    assert_finds(&in_a_pod, "warning", &["shares a subnet", "securityContext.sysctls", "node pool"]);
    assert!(!in_a_pod.out.contains("sysctl -w"));
}

#[test]
fn json_holds_every_finding_and_nothing_else() {
    let mut command = command(BRAID, "check --json --plugin");
    let outcome = run(command.arg(plugin_library()).env("NCCL_SOCKET_IFNAME", "absent7"));
    let report: serde_json::Value = serde_json::from_str(&outcome.out).unwrap();
    let fault = report["findings"].as_array().unwrap().iter().find(|it| it["level"] == "fault").unwrap();
    assert_eq!(
        (outcome.code, &report["faults"], &fault["section"]),
        (Some(1), &1.into(), &"Interfaces".into())
    );
    assert!(fault["remedy"].as_str().unwrap().contains("NCCL_SOCKET_IFNAME"));
}
