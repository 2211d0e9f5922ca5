//! `braid compare` and `braid scale`. The logs among the fixtures are made up, with round figures.

mod common;

use std::fs::{read_to_string, write};
use std::path::Path;

use common::*;
use serde_json::Value;
use tempfile::TempDir;

const OLD_SOCKET: &str = "socket-2021-mpirun.log";

/// Compares logs of these names and contents inside `folder`.
fn compare_in(folder: &TempDir, logs: &[(&str, &[u8])]) -> Outcome {
    let mut command = braid("compare --svg chart.svg");
    for (index, (name, content)) in logs.iter().enumerate() {
        write(folder.path().join(format!("n={index}.log")), content).unwrap();
        command.arg("--log").arg(format!("{name}=n={index}.log"));
    }
    run(command.current_dir(folder))
}

fn compare(logs: &[(&str, &[u8])]) -> Outcome {
    compare_in(&TempDir::new().unwrap(), logs)
}

fn sample(name: &str) -> String {
    read_to_string(fixture(name)).unwrap()
}

fn ratios(outcome: &Outcome) -> Vec<String> {
    outcome.rows().iter().map(|row| row[6..].join(" ")).filter(|ratio| ratio != "-").collect()
}

/// The texts of a chart, which must be well-formed.
fn labels(path: &Path) -> Vec<String> {
    let svg = read_to_string(path).unwrap();
    let document = roxmltree::Document::parse(&svg).unwrap();
    let texts = document.descendants().filter(|node| node.has_tag_name("text"));
    texts.filter_map(|node| Some(node.text()?.trim().to_owned())).collect()
}

#[test]
fn logs_of_different_releases_give_ratios_and_a_chart() {
    let (folder, hostile) = (TempDir::new().unwrap(), "<b>a&b</b> 4=4");
    let (socket, braid) = (sample(OLD_SOCKET), sample("braid.log"));
    let outcome = compare_in(&folder, &[("socket", socket.as_bytes()), ("braid", braid.as_bytes())]).passed();
    assert_eq!(ratios(&outcome), ["2.00x", "3.00x", "4.00x"]);
    assert!(outcome.out.lines().last().unwrap().starts_with("# At 16M it takes "), "{}", outcome.out);
    assert!(
        outcome.out.starts_with("# all_reduce float sum, 2 ranks\n") && outcome.err.is_empty(),
        "{outcome:#?}"
    );

    compare_in(&folder, &[(hostile, socket.as_bytes()), ("braid", braid.as_bytes())]).passed();
    let labels = labels(&folder.path().join("chart.svg"));
    assert!(
        [hostile, "braid", "1M", "16M"].iter().all(|label| labels.contains(&label.to_string())),
        "{labels:?}"
    );
}

#[test]
fn repeated_names_and_concatenated_logs_are_repeated_runs() {
    let (socket, fast) = (sample(OLD_SOCKET), sample("braid.log"));
    let slow = fast.replace("500.00    2.10    2.10", "1000.0    1.05    1.05");
    let apart =
        compare(&[("braid", fast.as_bytes()), ("socket", socket.as_bytes()), ("braid", slow.as_bytes())]);
    assert_eq!(ratios(&apart)[0], "1.33x (1.00 to 2.00)");
    assert_eq!(
        compare(&[("braid", (fast + &slow).as_bytes()), ("socket", socket.as_bytes())]).out,
        apart.out
    );
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let (socket, clean) = (sample(OLD_SOCKET), sample("braid.log"));
    let with = |bytes: &[u8]| compare(&[("socket", socket.as_bytes()), ("braid", bytes)]).passed().out;
    let prefixed = |prefix: &str| clean.lines().map(|line| format!("{prefix}{line}\n")).collect::<String>();
    let utf16: Vec<_> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = with(clean.as_bytes());
    for variant in [
        clean.replace('\n', "\r\n").into_bytes(),
        clean.replace('\n', "\r").into_bytes(),
        clean.replace(' ', "\u{a0}").into_bytes(),
        clean.replace("  ", "\t").into_bytes(),
        prefixed(" 0: ").into_bytes(),
        prefixed("\x1b[32m2026-01-02T03:04:05Z\x1b[0m ").into_bytes(),
        [b"caf\xe9 cluster\n", clean.as_bytes()].concat(),
        utf16,
    ] {
        assert_eq!(with(&variant), expected, "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn doubtful_logs_draw_a_warning() {
    let (socket, clean) = (sample(OLD_SOCKET), sample("braid.log"));
    let cut = &clean[..clean.find("3000.00").unwrap()];
    let outcome = compare(&[("socket", socket.as_bytes()), ("braid", cut.as_bytes())]).passed();
    assert!(
        ratios(&outcome).len() == 2 && outcome.err.contains("ends before nccl-tests' footer"),
        "{outcome:#?}"
    );
    let outcome = compare(&[("braid", socket.as_bytes()), ("socket", clean.as_bytes())]).passed();
    assert!(outcome.err.contains("NCCL used the network Socket, not Braid"), "{outcome:#?}");
}

#[test]
fn logs_that_do_not_compare_are_refused_with_the_reason() {
    let clean = sample("braid.log");
    for (other, reason) in [
        (String::new(), "no result row"),
        (clean.replace(": 0 OK", ": 3 FAILED"), "line 14: the run had 3 wrong results"),
        (clean.replace("Rank  1", "Rank  7"), "is of 2 ranks and n=1.log of 8"),
        (clean.replace("all_reduce", "reduce_scatter"), "no test and size in common"),
        (clean.replace("float", "int32"), "no test and size in common"),
    ] {
        compare(&[("braid", clean.as_bytes()), ("socket", other.as_bytes())]).failed_with(reason);
    }
    run(&mut braid("compare --log a.log")).failed_with("expected NAME=FILE");
    run(&mut braid("compare --log a=absent.log")).failed_with("cannot use absent.log");
    run(&mut braid("compare --log a=/dev/zero")).failed_with("larger than 256.0 MiB");
    run(&mut braid("compare --svg /nonexistent/a.svg")).failed_with("cannot write /nonexistent/a.svg");
}

/// A made-up run, in which 1 MiB takes `time` microseconds.
fn made_up(test: &str, ranks: usize, hosts: usize, time: f64, bus_factor: f64) -> String {
    let devices = (0..ranks).map(|it| format!("#  Rank {it} Group 0 Pid 1 on h{} device 0\n", it % hosts));
    let (devices, rate) = (devices.collect::<String>(), 1048.576 / time);
    format!(
        "# Collective test starting: {test}\n{devices}# size time algbw\n\
         1048576 262144 float sum -1 {time:.1} {rate:.2} {:.2} 0\n# Out of bounds values : 0 OK\n",
        rate * bus_factor
    )
}

#[test]
fn only_like_is_compared_with_like() {
    let against =
        |ours: &str, theirs: &str| compare(&[("braid", ours.as_bytes()), ("socket", theirs.as_bytes())]);
    let all_reduce =
        |ranks, hosts, time| made_up("all_reduce_perf", ranks, hosts, time, 2.0 - 2.0 / ranks as f64);
    let sweep = all_reduce(2, 2, 100.0) + &all_reduce(4, 4, 200.0) + &all_reduce(16, 16, 800.0);
    let outcome = against(&sweep, &all_reduce(16, 16, 800.0)).passed();
    assert!(ratios(&outcome) == ["1.00x"] && outcome.err.contains("nothing to compare"), "{outcome:#?}");

    let four = all_reduce(4, 4, 200.0);
    against(&four, &all_reduce(4, 1, 20.0)).failed_with("4 ranks, 1 host");
    against(&four, &made_up("", 4, 4, 400.0, 0.75)).failed_with("unnamed test with busbw at 0.75");
    let outcome = against(&four, &made_up("", 4, 4, 400.0, 1.5)).passed();
    assert!(ratios(&outcome) == ["2.00x"] && outcome.err.contains("put with all_reduce"), "{outcome:#?}");
    against(&four, &four.replace(" time ", " cputime ")).failed_with("without -C 1");
    let outcome = against(&four, &format!("h0:1:1 [0] NCCL INFO Using network Braid\n{four}")).passed();
    assert!(outcome.err.contains("socket is no baseline"), "{outcome:#?}");
}

#[test]
fn json_and_gzip_read_as_the_table_does() {
    let table = made_up("all_reduce_perf", 2, 2, 200.0, 1.0);
    let json = r#"{"args": ["./build/all_reduce_perf"], "out_of_bounds": {"count": 0},
        "config": {"devices": [{"hostname": "a"}, {"hostname": "b"}]},
        "results": [{"size": 1048576, "type": "float", "redop": "sum", "root": "    -1",
                     "out_of_place": {"time": 600.0, "bus_bw": 1.75, "nwrong": 0.0}}]}"#;
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    std::io::Write::write_all(&mut packed, table.as_bytes()).unwrap();
    let packed = packed.finish().unwrap();
    let against = |json: &str| compare(&[("braid", &packed), ("socket", json.as_bytes())]);
    assert_eq!(ratios(&against(json).passed()), ["3.00x"]);
    against(&json.replace(r#""time""#, r#""cpu_time""#)).failed_with("without -C 1");
    against(&json[..100]).failed_with("cut short");
    compare(&[("a", &packed[..30])]).failed_with("as gzip");
}

#[test]
fn braids_own_outputs_are_logs() {
    for benchmark in ["dlrm --scale 256 -n 2 --data random", "reduce -e 4K -n 2"] {
        let perf = run(&mut braid(&format!("perf {benchmark} -J -"))).passed();
        let outcome = compare(&[("table", perf.err.as_bytes()), ("json", perf.out.as_bytes())]).passed();
        let ratio: f64 = ratios(&outcome)[0].trim_end_matches('x').parse().unwrap();
        assert!((ratio - 1.0).abs() <= 0.01 && outcome.err.is_empty(), "{outcome:#?}");

        let plugins = "--plugin braid --plugin braid,NCCL_BRAID_MAX_FLOWS=1";
        let live = run(&mut braid(&format!("compare {benchmark} --runs 2 {plugins} -J -"))).passed();
        let again = compare(&[("old", live.out.as_bytes())]).passed();
        assert!(again.rows().len() == 2 && live.err.contains(&ratios(&again)[0]), "{live:#?} {again:#?}");
        assert_eq!(ratios(&compare(&[("braid", live.out.as_bytes()), ("b", perf.out.as_bytes())])).len(), 1);
    }
}

#[test]
fn the_table_of_braid_perf_is_a_log() {
    let log = run(&mut braid("perf broadcast -b 8 -e 1M -f 64 -n 2 -r all")).right_in(6).out;
    let outcome = compare(&[("a", log.as_bytes()), ("b", log.as_bytes())]).passed();
    assert_eq!(ratios(&outcome), ["1.00x"; 6]);
    assert!(
        outcome.out.contains("# broadcast float root 1, 2 ranks") && outcome.err.is_empty(),
        "{outcome:#?}"
    );
}

#[test]
fn fresh_runs_take_turns_and_their_ratios_follow_from_their_times() {
    let (Some(()), Some(libnccl)) = (namespaces(), libnccl()) else { return };
    let folder = TempDir::new().unwrap();
    let words = "compare dlrm --scale 256 -n 2 -w 1 --ranks 3 --runs 2 --net host,straggler --data random \
                 --plugin braid --plugin socket --svg chart.svg -J out.json";
    let outcome = run(braid(words).env("BRAID_LIBNCCL", libnccl).current_dir(&folder)).passed();
    let progress = outcome.err.lines().filter(|line| line.starts_with('['));
    let order: Vec<_> = progress.map(|line| line.split(' ').nth(1).unwrap()).collect();
    assert_eq!(order, ["braid", "socket", "socket", "braid"].repeat(2));

    let json: Vec<Value> =
        serde_json::from_str(&read_to_string(folder.path().join("out.json")).unwrap()).unwrap();
    assert_eq!(json.len(), 4);
    for (pair, printed) in json.chunks(2).zip(ratios(&outcome)) {
        let total =
            |line: &Value| (0..2).map(|run| line["runs"][run]["time_us"].as_f64().unwrap()).sum::<f64>();
        assert!(printed.starts_with(&format!("{:.2}x (", total(&pair[1]) / total(&pair[0]))), "{printed}");
        assert!(pair[0]["cpu_seconds_per_gb"].as_f64().unwrap() > 0.0);
    }
    assert!(
        labels(&folder.path().join("chart.svg")).iter().any(|label| label.contains("emulated straggler"))
    );
}

#[test]
fn a_transport_that_delivers_wrong_bytes_gets_no_figure() {
    let folder = TempDir::new().unwrap();
    let mut command = braid("compare sendrecv -e 64K -n 1 --plugin braid --plugin");
    let outcome =
        run(command.arg(faulty_plugin(&folder, "last-byte"))).failed_with("it delivered 4 wrong values");
    assert_eq!(outcome.rows().iter().map(|row| row[1]).collect::<Vec<_>>(), ["braid"]);
}

#[test]
fn scaling_covers_zero_to_eight_workers_beside_socket() {
    let Some(libnccl) = libnccl() else { return };
    let mut command = braid("scale --real-cores --runs 1 all_reduce -e 4M -n 2");
    let outcome = run(command.env("BRAID_LIBNCCL", libnccl).env("NCCL_DEBUG", "INFO")).passed();
    let names: Vec<_> = outcome.rows().iter().map(|row| row[1].replace("braid-", "")).collect();
    assert_eq!(names.join(" "), "socket socket-4x1 socket-8x1 0 1 2 3 4 5 6 7 8 auto");
    assert_eq!(ratios(&outcome).len(), 12);
    // Braid's start-up line names the settings that reached it.
    assert!(outcome.err.contains("WORKERS=7"), "{}", outcome.err);
}

#[test]
fn too_few_cores_are_made_up_for_by_a_slowed_clock() {
    let Some(libnccl) = libnccl() else { return };
    let words = format!("-c 0 {BRAID} scale --runs 1 --workers 2 all_reduce -e 64K -n 1 -c 0");
    let outcome = run(command("taskset", &words).env("BRAID_LIBNCCL", libnccl)).passed();
    assert!(outcome.err.contains("each rank gets 12 by a slowed clock"), "{outcome:#?}");
    assert!(outcome.out.contains("12 cores a rank emulated by a slowed clock"), "{outcome:#?}");
    assert!(outcome.out.lines().last().unwrap().contains(" on braid-auto, "), "{outcome:#?}");
}

#[test]
fn on_a_cloud_socket_as_shipped_has_that_clouds_threads() {
    let (Some(()), Some(libnccl)) = (tun_devices(), libnccl()) else { return };
    let words = "compare --net cloud25 --cores 4 --runs 1 --plugin socket all_reduce -e 64K -n 1 -c 0";
    let mut command = braid(words);
    command.env("BRAID_LIBNCCL", libnccl).env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_FILE", "/dev/stderr");
    let outcome = run(&mut command).passed();
    assert!(
        outcome.out.contains("links 25000 Mbit/s") && outcome.out.contains("Google Cloud (4x1)"),
        "{outcome:#?}"
    );
    assert!(outcome.err.contains("Using 4 threads and 1 sockets per thread"), "{outcome:#?}");
    run(&mut braid("perf all_reduce --net cloud")).failed_with("needs --cores");
}

#[test]
fn a_missing_library_is_found_before_the_first_run() {
    for (words, reason) in [
        ("compare --libnccl ./absent.so", "pip install nvidia-nccl-cu12"),
        ("compare --plugin braid --plugin ./absent.so", "cannot load the plugin ./absent.so"),
    ] {
        let outcome = run(&mut braid(words)).failed_with(reason);
        assert!(!outcome.err.contains("[1/") && outcome.out.is_empty(), "{outcome:#?}");
    }
}

#[test]
fn whatever_in_a_heading_changes_the_job_keeps_runs_apart() {
    let settings = "# nThread 1 nGpus 1 minBytes 8 iters: 20 agg iters: 1 validation: 1 graph: 0\n";
    let usual = settings.to_owned()
        + &made_up("all_reduce_perf", 4, 4, 200.0, 1.5).replace("device 0", "device 0 [0x00] A100");
    for (other, fact) in [
        (
            usual.replace("Rank 2 Group 0", "Rank 2 Group 1").replace("Rank 3 Group 0", "Rank 3 Group 1"),
            "; groups: 2",
        ),
        (usual.replace("nGpus 1", "nGpus 2"), "; nGpus: 2"),
        (usual.replace("agg iters: 1", "agg iters: 8"), "; agg iters: 8"),
        (usual.replace("graph: 0", "graph: 4"), "; graph: 4"),
        (usual.replace("graph: 0", "graph: 0\n# Blocking Enabled: wait for completion"), "; blocking: 1"),
        (usual.replace("A100", "H100"), "; GPU: H100"),
    ] {
        compare(&[("braid", usual.as_bytes()), ("socket", other.as_bytes())]).failed_with(fact);
        let outcome = compare(&[("braid", other.as_bytes()), ("socket", other.as_bytes())]).passed();
        assert_eq!(ratios(&outcome), ["1.00x"]);
    }

    let json = |gpus: usize| {
        format!(
            r#"{{"args": ["all_reduce_perf"], "out_of_bounds": {{"count": 0}}, "config": {{"nthreads": 1, "ngpus": {gpus},
            "devices": [{{"hostname": "a", "pid": 1}}, {{"hostname": "b", "pid": 1}}]}},
            "results": [{{"size": 8, "type": "float", "out_of_place": {{"time": 6.0, "bus_bw": 1.0}}}}]}}"#
        )
    };
    compare(&[("braid", json(8).as_bytes()), ("socket", json(1).as_bytes())])
        .failed_with("16 ranks and n=1.log of 2");
}

#[test]
fn tables_name_their_data_and_older_files_that_do_not_still_open() {
    let perf =
        |flags: &str| run(&mut braid(&format!("perf all_reduce -e 4K -n 1 -J - {flags}"))).passed().out;
    let (random, tensors) = (perf(""), perf("--data tensors"));
    compare(&[("a", random.as_bytes()), ("b", tensors.as_bytes())]).failed_with("; data: fp32 tensors");

    let mut older: Value = serde_json::from_str(&random).unwrap();
    older.as_object_mut().unwrap().retain(|key, _| key != "data" && key != "compressed_size");
    let outcome = compare(&[("a", random.as_bytes()), ("b", older.to_string().as_bytes())]).passed();
    assert!(outcome.out.starts_with("# all_reduce float sum, 2 ranks, within one host; data: random\n"));
    assert!(outcome.err.contains("n=1.log does not state its data"), "{outcome:#?}");
}

#[test]
fn json_that_would_be_a_huge_tree_is_read_in_little_memory() {
    let folder = TempDir::new().unwrap();
    // As a tree, these 8 MB would take 600 MB.
    let filler = r#"{"a":1},"#.repeat(1 << 20) + "1";
    let row = r#"{"size": 8, "type": "float", "out_of_place": {"time": 6.0, "bus_bw": 1.0}}"#;
    let read = |key: &str| {
        write(folder.path().join("a.json"), format!(r#"{{"{key}": [{filler}], "results": [{row}]}}"#))
            .unwrap();
        let script = r#"ulimit -v 300000; exec "$0" compare --log a=a.json"#;
        run(command("sh", "-c").args([script, BRAID]).current_dir(&folder))
    };
    assert_eq!(read("notes").passed().rows().len(), 1);
    read("devices").failed_with("a single entry of its JSON is over 4.0 MiB");
}

#[test]
fn a_long_title_is_broken_to_fit_the_chart() {
    let (folder, network) =
        (TempDir::new().unwrap(), "a network with many figures, ".repeat(8) + &"x".repeat(120));
    let log = format!("# braid 1, no GPU: Braid (b), 2 channels, {network}\n{}", sample("braid.log"));
    compare_in(&folder, &[("braid", log.as_bytes())]).passed();
    let labels = labels(&folder.path().join("chart.svg"));
    assert!(labels.iter().all(|label| label.len() <= 90), "{labels:?}");
    assert!(labels.concat().replace(' ', "").contains(&network.replace(' ', "")), "{labels:?}");
}
