//! `braid perf` on one host: its results, its table, and what it refuses.

mod common;

use common::{braid, faulty_plugin, libnccl, plugin_library, run};
use serde_json::Value;
use tempfile::TempDir;

#[test]
fn without_flags_it_checks_one_all_reduce_of_braid_on_loopback() {
    let outcome = run(&mut braid("perf all_reduce")).right_in(1);
    assert_eq!(outcome.rows()[0][..5], ["33554432", "8388608", "float", "sum", "-1"]);
    assert!(
        outcome.out.contains("no GPU: Braid") && outcome.out.contains("device  0 lo "),
        "{}",
        outcome.out
    );
}

#[test]
fn every_collective_is_right_and_has_the_columns_of_nccl_tests() {
    // With 3 ranks, the last size is no multiple of a rank's share, a chunk or a message.
    for (collective, columns, bus_factor, in_place) in [
        ("all_reduce", "14245316 3561329 float sum -1", 4.0 / 3.0, "0"),
        ("all_gather", "14245296 1187108 float none -1", 2.0 / 3.0, "0"),
        ("reduce_scatter", "14245296 1187108 float sum -1", 2.0 / 3.0, "0"),
        ("broadcast", "14245316 3561329 float none 1", 1.0, "0"),
        ("reduce", "14245316 3561329 float sum 1", 1.0, "0"),
        ("alltoall", "14245296 1187108 float none -1", 2.0 / 3.0, "N/A"),
        ("sendrecv", "14245316 3561329 float sum -1", 1.0, "N/A"),
    ] {
        let flags = "--ranks 3 -b 11 -e 14M -f 109 -n 2 -r 1 -g 1";
        let outcome = run(&mut braid(&format!("perf {collective} {flags}"))).right_in(4);
        let last = &outcome.rows()[3];
        assert_eq!((last[..5].join(" ").as_str(), last[12]), (columns, in_place));
        let [size, time, alg_bw, bus_bw] = [0, 5, 6, 7].map(|column| last[column].parse::<f64>().unwrap());
        assert!((alg_bw - size / time / 1e3).abs() < 0.006, "{last:?}");
        assert!((bus_bw - size / time / 1e3 * bus_factor).abs() < 0.006, "{last:?}");
    }
}

#[test]
fn every_type_reduction_and_root_is_right() {
    run(&mut braid("perf all_reduce --ranks 3 -b 70K -e 70K -n 1 -w 0 -d all -o all")).right_in(50);
    run(&mut braid("perf reduce --ranks 4 -b 600K -e 600K -n 1 -d BFloat16 -o avg -r all")).right_in(4);
    run(&mut braid("perf reduce_scatter --ranks 5 --channels 3 -b 0 -e 1M -i 512K -n 1 -d int8 -o prod"))
        .right_in(3);
}

#[test]
fn json_and_footer_agree_with_the_table() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("out.json");
    let outcome = run(braid("perf allreduce -b 1MiB -e 2mb -n 3 -J").arg(&path)).right_in(2);
    let json: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let mut sum = 0.0;
    for (row, result) in outcome.rows().iter().zip(json["results"].as_array().unwrap()) {
        assert_eq!(row[0], result["size"].to_string());
        for (column, half) in [(7, "out_of_place"), (11, "in_place")] {
            let bus_bw = result[half]["bus_bw"].as_f64().unwrap();
            assert_eq!(row[column], format!("{bus_bw:.2}"));
            assert!(result[half]["cpu_seconds_per_gb"].as_f64().unwrap() > 0.0);
            sum += bus_bw;
        }
    }
    assert!(
        outcome.out.contains(&format!("\n# Avg bus bandwidth    : {:.6} \n", sum / 4.0)),
        "{}",
        outcome.out
    );
}

#[test]
fn unchecked_results_say_so_and_a_missed_minimum_fails() {
    let outcome = run(braid("perf all_reduce -e 1K -c 0").env("NCCL_TESTS_MIN_BW", "1e6"));
    assert_eq!((outcome.code, outcome.rows()[0][8], outcome.rows()[0][12]), (Some(1), "N/A", "N/A"));
    assert!(outcome.out.lines().any(|line| line.starts_with("# Avg bus") && line.ends_with(" FAILED")));
}

#[test]
fn a_training_step_is_skewed_checked_and_includes_its_compute_time() {
    let outcome =
        run(&mut braid("perf dlrm --preset DCNv2 --scale 64 --ranks 4 -n 3 -w 1 --compute-ms 30")).passed();
    let rows = outcome.rows();
    let names: Vec<_> = rows.iter().map(|row| row[0]).collect();
    assert_eq!(names, ["splits", "lengths", "indices", "embeddings", "gradients", "dense", "step"]);
    // 256 samples a rank. Rank 2 keeps the fewest of the 214 indices, and rank 0 owns 7 tables.
    assert_eq!(
        [rows[2][1], rows[3][1]],
        [256 * 4 * (214 - 25), 3 * 256 * 7 * 128 * 4].map(|bytes| bytes.to_string())
    );
    let [p50, p99] = [2, 3].map(|column| rows[6][column].parse::<f64>().unwrap());
    assert!(30e3 <= p50 && p50 <= p99, "{}", outcome.out);
    assert!(outcome.out.contains("# Out of bounds values : 0 OK"));
}

#[test]
fn a_plugin_is_driven_by_path_through_every_abi() {
    for abi in 6..=12 {
        let plugin = format!("{},abi={abi}", plugin_library().display());
        let outcome = run(braid("perf all_reduce -b 8 -e 8M -f 1024 -n 2 --plugin").arg(plugin)).right_in(3);
        assert!(outcome.out.contains(&format!("ABI {abi})")), "{}", outcome.out);
    }
}

#[test]
fn nccl_s_own_transport_runs_as_shipped_and_tuned() {
    let Some(libnccl) = libnccl() else { return };
    for (plugin, tuned) in [("socket", false), ("socket-2x3", true)] {
        let mut command = braid(&format!("perf alltoall --ranks 3 -e 3M -n 2 --plugin {plugin}"));
        let outcome = run(command.env("BRAID_LIBNCCL", &libnccl).env("NCCL_DEBUG", "INFO")).passed();
        assert!(outcome.out.contains("no GPU: Socket") && outcome.out.contains(": 0 OK"), "{}", outcome.out);
        assert_eq!(
            outcome.out.contains("Using 2 threads and 3 sockets per thread"),
            tuned,
            "{}",
            outcome.out
        );
    }
}

#[test]
fn damaged_bytes_are_counted_and_fail_the_run() {
    let folder = TempDir::new().unwrap();
    let with = |fault, words: &str| run(braid(words).arg("--plugin").arg(faulty_plugin(&folder, fault)));

    // Each rank receives two messages of 32 KiB. Only a full check sees their last bytes.
    let outcome = with("last-byte", "perf sendrecv -e 64K -n 1");
    assert_eq!((outcome.code, outcome.rows()[0][8]), (Some(1), "4"), "{outcome:#?}");
    assert!(outcome.out.contains("# Out of bounds values : 4 FAILED"));
    for collective in ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"] {
        let outcome = with("last-byte", &format!("perf {collective} -e 64K -n 1 -d int32"));
        let row = &outcome.rows()[0];
        assert!(outcome.code == Some(1) && row[8] != "0" && row[12] != "0", "{outcome:#?}");
    }
    let outcome = with("last-byte", "perf dlrm --scale 512 -n 1");
    let counted = |line: &str| line.starts_with("# Out of bounds values") && line.ends_with(" FAILED");
    assert!(outcome.code == Some(1) && outcome.out.lines().any(counted), "{outcome:#?}");

    let outcome = with("first-byte", "perf sendrecv -e 64K -n 3 -w 0 -c 0");
    assert_eq!((outcome.code, outcome.rows()[0][8]), (Some(1), "12"), "{outcome:#?}");
}

#[test]
fn a_plugin_may_refuse_requests_but_not_fail_truncate_or_stall() {
    let folder = TempDir::new().unwrap();
    let with =
        |fault| run(braid("perf all_reduce -e 4M -n 2 -T 3 --plugin").arg(faulty_plugin(&folder, fault)));
    with("busy").right_in(1);
    with("error").failed_with("isend returned ncclSystemError");
    with("short").failed_with("a message of 524288 bytes arrived as 524287");
    with("stall").failed_with("no message moved for 3 s, waiting for rank");
}

#[test]
fn impossible_requests_are_refused_with_the_reason() {
    for (words, reason) in [
        ("all_reduce -b 2M -e 1M", "-b 2M is larger than -e 1M"),
        ("all_reduce -b 12X", "expected a size in bytes"),
        ("all_reduce -b -1", "expected a size in bytes"),
        ("all_reduce -e 1e30", "above the limit of 64G"),
        ("all_reduce -b 64G --ranks 1000", "of memory, but"),
        ("all_reduce -b 0 -f 2", "from -b 0"),
        ("all_reduce -i 0", "-i 0"),
        ("all_reduce -b 1 -i 1", "over 100000 sizes"),
        ("all_reduce -n 0", "--iters"),
        ("all_reduce -d f8e4m3", "bfloat16 or all"),
        ("all_reduce -o xor", "avg or all"),
        ("all_reduce -g 8", "use --ranks"),
        ("broadcast -r 2", "not one of the 2 ranks"),
        ("all_reduce --ranks 1", "at least 2 ranks"),
        ("all_reduce --ranks 5000", "limit of 1024"),
        ("all_reduce --rank 1", "--rank needs --ranks"),
        ("all_reduce --rank 2 --ranks 2", "no rank 2 among 2"),
        ("all_reduce --rank 1 --ranks 2", "pass --rendezvous"),
        ("all_reduce --rank 1 --ranks 2 --rendezvous localhost --net capped", "not under a launcher"),
        ("all_reduce --channels 0", "--channels"),
        ("all_reduce --device 7", "no device 7"),
        ("all_reduce -J /nonexistent/out.json", "cannot write /nonexistent/out.json"),
        ("all_reduce --plugin ./absent.so", "cannot load the plugin"),
        ("all_reduce --plugin libm.so.6", "exports no ncclNetPlugin_v6 to v12"),
        ("all_reduce --plugin socket --libnccl ./absent.so", "pip install nvidia-nccl-cu12"),
        ("all_reduce --plugin socket --libnccl libm.so.6", "not an NCCL library"),
        ("all_reduce --data randm", "takes random, tensors or a file, and cannot use randm"),
        ("all_reduce --data /dev/zero", "no regular file"),
        ("all_reduce --data tensors -d int8", "for others, give a file"),
        ("all_reduce --data random --precision bf16", "--precision is for --data tensors"),
        ("all_reduce --busy 15", "--busy needs --cores"),
        ("dlrm --duration soon", "such as 90s, 5m or 12h"),
        ("dlrm --scale 100000", "less than one sample"),
        ("dlrm --compute-ms nan", "--compute-ms must be"),
    ] {
        let outcome = run(&mut braid(&format!("perf {words}"))).failed_with(reason);
        assert!(outcome.rows().is_empty(), "{words}");
    }
}

#[test]
fn libnccl_is_found_in_the_active_virtualenv() {
    let Some(libnccl) = libnccl() else { return };
    let prefix = TempDir::new().unwrap();
    let folder = prefix.path().join("lib/python3.12/site-packages/nvidia/nccl/lib");
    std::fs::create_dir_all(&folder).unwrap();
    std::os::unix::fs::symlink(libnccl, folder.join("libnccl.so.2")).unwrap();
    run(braid("perf all_reduce -e 4K -n 1 --plugin socket").env("VIRTUAL_ENV", prefix.path())).right_in(1);
}

#[test]
fn a_braid_that_is_switched_off_is_said_to_be() {
    run(braid("perf all_reduce").env("NCCL_BRAID_ENABLE", "0"))
        .failed_with("switched off by NCCL_BRAID_ENABLE=0");
}

#[test]
fn a_pasted_command_line_of_nccl_tests_runs() {
    let flags = "-z 1 -a 3 -m 2 -G 1 -N 2 -p 0 -R 1 -x 0 -C 0 -u 0 -I 0 -S 1 -D 0 -M 1";
    let outcome = run(&mut braid(&format!("perf all_reduce_perf -b 8 -e 16 -f 2 -g 1 {flags}"))).passed();
    assert_eq!(
        outcome.rows().iter().map(|row| (row[0], row.len())).collect::<Vec<_>>(),
        [("8", 14), ("16", 14)].repeat(2)
    );
    assert!(outcome.out.contains("agg iters: 2"));
    assert_eq!(outcome.err, "braid: ignoring -p -G -C -R -x -D -M -u -I, which only concern a GPU\n");
    run(&mut braid("perf all_reduce -g 8")).failed_with("use --ranks 8");
}

#[test]
fn a_lack_of_memory_is_said_to_be_one() {
    // The second limit leaves room for the buffers, but not for the program beside them.
    for kib in [500_000, 545_000] {
        let script = format!(r#"ulimit -v {kib}; exec "$0" perf all_reduce -b 256M -e 256M -n 1 -w 0"#);
        run(common::command("sh", "-c").args([&script, common::BRAID])).failed_with("out of memory");
    }
}

#[test]
fn a_model_comes_from_a_file() {
    let folder = TempDir::new().unwrap();
    let with = |text: &str| {
        std::fs::write(folder.path().join("my ads.json"), text).unwrap();
        run(braid("perf dlrm -n 2 -J - --model").arg("my ads.json").current_dir(&folder))
    };
    let model = r#"{"batch": 512, "dense_weights": 1000, "tables": [
        {"rows": 1000000, "dimension": 8, "indices": 20}, {"rows": 10, "dimension": 64, "count": 3}]}"#;
    let document: Value = serde_json::from_str(&with(&format!("\u{feff}{model}")).passed().out).unwrap();
    let training = &document["training"];
    // One rank has the large table, and the other all the wide ones.
    let sent = [2, 3].map(|phase| training["phases"][phase]["most_bytes_sent"].as_u64().unwrap());
    assert_eq!((training["preset"].as_str(), sent), (Some("my_ads"), [256 * 20 * 4, 256 * 3 * 64 * 4]));
    with(&model.replace("indices", "indeces")).failed_with("unknown field `indeces`");
    with(&model.replace("512", "0")).failed_with("batch must be 1 to");
    with(&model.replace("512", "60000000").replace("64", "6400")).failed_with("raise --scale");
}

#[test]
fn the_table_says_what_was_sent_and_how_far_it_shrinks() {
    let folder = TempDir::new().unwrap();
    let counts: Vec<_> =
        (0..1_u32 << 18).flat_map(|index| (index.wrapping_mul(index) >> 9 & 0xff).to_le_bytes()).collect();
    std::fs::write(folder.path().join("my counts.bin"), counts).unwrap();
    for (flags, data, sizes) in [
        (&[][..], "random", 1.0..=1.0),
        (&["--data", "Tensors"], "fp32 tensors", 0.75..=0.9),
        (&["--data", "tensors", "-d", "bf16"], "bf16 tensors", 0.65..=0.75),
        (&["--precision", "autocast"], "autocast tensors", 0.35..=0.55),
        (&["--data", "my counts.bin"], "file my counts.bin", 0.01..=0.26),
    ] {
        let out =
            run(braid("perf all_reduce -b 4M -e 4M -n 2").args(flags).current_dir(&folder)).right_in(1).out;
        let field = |name| out.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        assert_eq!(field("# Data: "), data);
        assert!(sizes.contains(&field("# Compressed size: ").parse::<f64>().unwrap()), "{out}");
    }
}

#[test]
fn ranks_whose_files_differ_say_so() {
    let (folders, port) = ([0, 1].map(|_| TempDir::new().unwrap()), common::free_port());
    let ranks = [0, 1].map(|rank| {
        std::fs::write(folders[rank].path().join("a.bin"), vec![rank as u8; 1 << 20]).unwrap();
        let words =
            format!("perf all_reduce --data a.bin --ranks 2 --rank {rank} --rendezvous 127.0.0.1:{port}");
        common::start(braid(&words).current_dir(&folders[rank]))
    });
    for rank in ranks {
        rank.finish().failed_with("rank 1 has other data than rank 0");
    }
}

#[test]
fn a_model_may_be_sharded_by_rows_over_hosts_of_several_gpus() {
    let folder = TempDir::new().unwrap();
    let model = r#"{"batch_size": 2.4e2, "dense_weights": 1001, "dtype": "bf16", "gpus_per_host": 4, "tables": [
        {"name": "user", "num_embeddings": 4e7, "embedding_dim": 33, "pooling_factor": 2.5, "sharding": "row_wise"},
        {"name": "hour", "num_embeddings": 24, "embedding_dim": 7, "pooling_factor": 0.3}]}"#;
    std::fs::write(folder.path().join("m.json"), model).unwrap();
    let outcome = run(braid("perf dlrm --ranks 3 -n 2 --model m.json").current_dir(&folder)).passed();
    let names: Vec<_> = outcome.rows().iter().map(|row| row[0]).collect();
    assert_eq!(names[3..], ["embeddings", "row-sums", "gradients", "row-grads", "dense", "step"]);
    for said in ["GPUs a host: 4", "# Data: bf16 tensors", "# Out of bounds values : 0 OK"] {
        assert!(outcome.out.contains(said), "{}", outcome.out);
    }
}

#[test]
fn a_soak_lasts_for_its_duration() {
    for benchmark in ["dlrm --scale 4096 --data random", "all_reduce -e 64K"] {
        let started = std::time::Instant::now();
        let outcome = run(&mut braid(&format!("perf {benchmark} --duration 700ms"))).passed();
        assert!(started.elapsed().as_millis() >= 700 && outcome.out.contains(": 0 OK"), "{outcome:#?}");
    }
}
