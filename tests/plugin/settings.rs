//! Settings, and what the log says about them.

use crate::harness::*;

fn started(settings: Settings) -> Rank {
    let rank = Rank::on_loopback(settings);
    assert_eq!(rank.run((), |job, ()| job.nccl().devices()), 1);
    rank
}

#[test]
fn one_line_gives_version_interfaces_and_the_settings_that_differ() {
    let rank = started(&[
        ("NCCL_BRAID_TIMEOUT", "30"),
        ("NCCL_BRAID_ZEROCOPY_MIN", "4m"),
        ("NCCL_BRAID_STATS", "TRUE"),
        ("NCCL_BRAID_CPUS", ""),
    ]);
    rank.run((), |_, ()| Nccl::load(12).init().finalize());
    let line = rank.only_line_with("version");
    assert_mentions(
        &line,
        &[
            "INFO NET/Braid",
            env!("CARGO_PKG_VERSION"),
            "lo:127.0.0.1",
            "NCCL_BRAID_TIMEOUT=30",
            "NCCL_BRAID_ZEROCOPY_MIN=4m",
        ],
    );
    assert!(!line.contains("STATS") && !line.contains("CPUS"), "{line}");
    rank.assert_no_warning();
}

#[test]
fn a_bad_value_of_any_setting_is_a_warning_and_a_safe_one_is_used() {
    // Any text may name a key file.
    let table: Vec<_> =
        nccl_net_braid::config::TABLE.iter().filter(|it| it.name != "NCCL_BRAID_KEY_FILE").collect();
    let settings: Vec<_> = table.iter().map(|setting| (setting.name, "%s%n\nperhaps")).collect();
    let pair = Pair::on_loopback(&settings).idle(Traffic::Mixed);
    pair.transfer(30);
    for setting in table {
        assert_mentions(
            &pair.sender.only_line_with(&format!("{}=\"", setting.name)),
            &["WARN", "%s%n", "perhaps", setting.accepts],
        );
    }
    assert_mentions(&pair.sender.only_line_with("version"), &["settings: NCCL_BRAID_ENCRYPT=on"]);
}

#[test]
fn ranks_whose_settings_differ_work_together() {
    let names = ["IO", "WORKERS", "ZEROCOPY", "ZEROCOPY_MIN", "MAX_FLOWS", "TIMEOUT", "STATS"]
        .map(|name| format!("NCCL_BRAID_{name}"));
    let rank = |values: [&str; 7]| {
        Rank::on_loopback(&names.iter().map(String::as_str).zip(values).collect::<Vec<_>>())
    };
    let (plain, lavish) =
        (["epoll", "0", "off", "4M", "1", "0", "off"], ["auto", "3", "on", "1K", "64", "500", "on"]);
    for (sender, receiver) in [(plain, lavish), (lavish, plain)] {
        let pair = Pair { sender: rank(sender), receiver: rank(receiver) }.idle(Traffic::Mixed);
        pair.transfer(500);
        pair.finish();
    }
}

#[test]
fn switched_off_it_offers_no_device_and_starts_nothing() {
    for (abi, switch) in
        (6..=12).zip([("NCCL_BRAID_ENABLE", "Off"), ("NCCL_FAST_SOCKET_ENABLE", "0")].into_iter().cycle())
    {
        let rank = Rank::on_loopback(&[switch]);
        rank.run(abi, |job, abi| assert_eq!(job.plugin.insert(Nccl::load(abi).init()).devices(), 0));
        assert_eq!((rank.threads(), rank.descriptors("anon_inode").len()), (1, 0));
        rank.destroy();
        assert_mentions(&rank.only_line_with("NET/Braid"), &["INFO", "switched off", switch.0]);
    }
}

#[test]
fn variables_of_other_transports_are_honoured_or_named_once() {
    let rank = started(&[
        ("NCCL_SOCKET_NTHREADS", "4"),
        ("NCCL_NSOCKS_PERTHREAD", "2"),
        ("NCCL_MIN_ZCOPY_SIZE", "1048576"),
        ("NCCL_FAST_SOCKET_ENABLE", "0"),
        ("NCCL_BRAID_ENABLE", "1"),
    ]);
    assert_mentions(&rank.only_line_with("version"), &["NCCL_MIN_ZCOPY_SIZE=1048576"]);
    rank.destroy();
    rank.run((), |job, ()| _ = job.nccl());
    assert_mentions(
        &rank.only_line_with("not needed"),
        &["INFO", "NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD"],
    );
    rank.assert_no_warning();
}

#[test]
fn on_a_host_with_rdma_it_offers_no_device_unless_the_job_asks_for_it() {
    require_root!();
    let script = "mount -t tmpfs none /sys/class && mkdir -p /sys/class/infiniband/mlx5_0 && exec \"$0\"";
    for (given, devices, warnings) in [
        (("NCCL_NET_PLUGIN", "libnccl-net.so"), 0, 0),
        (("NCCL_NET_PLUGIN", "braid"), 1, 1),
        (("NCCL_NET", "BRAID"), 1, 1),
        (("NCCL_BRAID_ENCRYPT", "on"), 1, 1),
        (("NCCL_IB_DISABLE", "1"), 1, 0),
    ] {
        let rank = Rank::under(
            &["unshare", "--mount", "sh", "-c", script],
            &[("NCCL_IB_DISABLE", "0"), ("NCCL_BRAID_ENCRYPT", "auto"), given],
        );
        let offered = rank.run((), |job, ()| job.nccl().devices());
        assert_eq!((offered, rank.lines_with("WARN").len()), (devices, warnings), "{given:?}");
        assert_eq!(rank.lines_with("mlx5_0").is_empty(), given.0 == "NCCL_IB_DISABLE");
    }
}
