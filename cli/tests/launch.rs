//! Jobs of separately started ranks, and how they end.

mod common;

use std::io::Write;
use std::net::TcpStream;

use common::*;
use nix::sys::signal::Signal;

const QUICK: &str = "perf all_reduce -e 1M -n 2";
/// Runs for about a minute at most, unless the test ends it first.
const LONG: &str = "perf all_reduce -e 1M -n 20000";

fn rank(words: &str, rank: usize, ranks: usize, port: u16) -> Running {
    start(&mut braid(&format!("{words} --rank {rank} --ranks {ranks} --rendezvous 127.0.0.1:{port}")))
}

#[test]
fn ranks_meet_in_any_order_and_ignore_strangers() {
    let port = free_port();
    let early = rank(QUICK, 2, 3, port);
    let first = rank(QUICK, 0, 3, port);
    let mut stranger = None;
    wait_until("rank 0 listens", || {
        stranger = TcpStream::connect(("127.0.0.1", port)).ok();
        stranger.is_some()
    });
    stranger.unwrap().write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let _silent = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let late = rank(QUICK, 1, 3, port);
    first.finish().right_in(1);
    assert!([early, late].into_iter().all(|other| other.finish().passed().out.is_empty()));
}

#[test]
fn the_variables_of_torchrun_place_a_rank() {
    let store = (free_port() - 1).to_string();
    let ranks = ["0", "1"].map(|rank| {
        let variables =
            [("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "localhost"), ("MASTER_PORT", &store)];
        start(braid(QUICK).envs(variables))
    });
    let [first, second] = ranks.map(Running::finish);
    first.right_in(1);
    second.passed();
}

#[test]
fn mpirun_starts_a_benchmark_and_a_comparison() {
    // Debian gives each MPI's launcher a name of its own too.
    let works = |name: &&str| command(name, "--version").output().is_ok_and(|output| output.status.success());
    let launchers: Vec<_> = ["mpirun", "mpirun.mpich"].into_iter().filter(works).collect();
    let Some(_) = needs("mpirun", launchers.first()) else { return };
    // Each MPI refuses the others' flags, but ignores their variables.
    let settings = [
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("OMPI_MCA_hwloc_base_binding_policy", "none"),
        ("OMPI_MCA_oob_tcp_if_include", "lo"),
        ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
        ("HYDRA_IFACE", "lo"),
    ];
    for launcher in launchers {
        let launch =
            |words: &str| run(command(launcher, "-np 3").envs(settings).arg(BRAID).args(words.split(' ')));
        assert!(launch(QUICK).right_in(1).out.contains("Rank  2"));
        let compared =
            launch("compare --runs 2 --plugin braid --plugin braid,A=1 alltoall -e 1M -n 2").passed();
        assert!(compared.out.contains("3 ranks") && compared.rows().len() == 2, "{}", compared.out);
    }
}

#[test]
fn a_rank_that_never_comes_is_named_by_all() {
    let (port, words) = (free_port(), format!("{QUICK} -T 3"));
    for present in [0, 1].map(|index| rank(&words, index, 3, port)) {
        present.finish().failed_with("rank 2 did not come within 3 s");
    }
    rank(&format!("{QUICK} -T 2"), 1, 2, port).finish().failed_with("rank 0 did not come within 2 s");
}

#[test]
fn ranks_that_disagree_are_named() {
    for (words, index, ranks, reason) in [
        ("perf all_reduce -e 2M -n 2", 1, 2, "was started with other flags"),
        (QUICK, 1, 3, "expects 3 ranks, but rank 0 expects 2"),
    ] {
        let port = free_port();
        for one in [rank(QUICK, 0, 2, port), rank(words, index, ranks, port)] {
            one.finish().failed_with("rank 1 (pid").failed_with(reason);
        }
    }
}

#[test]
fn a_rank_that_dies_is_named_by_all() {
    for victim in [0, 2] {
        let port = free_port();
        let mut ranks: Vec<_> = (0..3).map(|index| rank(LONG, index, 3, port)).collect();
        signal(ranks[0].rank_pids()[victim], Signal::SIGKILL);
        ranks.remove(victim);
        for survivor in ranks {
            survivor.finish().failed_with(&format!("braid: rank {victim} (")).failed_with(") died");
        }
    }
}

#[test]
fn a_local_rank_that_dies_or_freezes_is_named_and_none_is_left() {
    for (sent, reason) in
        [(Signal::SIGKILL, "rank 1 was ended by signal: 9"), (Signal::SIGSTOP, "silent for 3 s")]
    {
        let mut job = start(&mut braid(&format!("{LONG} --ranks 3 -T 3")));
        let pids = job.rank_pids();
        signal(pids[1], sent);
        job.finish().failed_with(&format!("rank 1 (pid {}", pids[1])).failed_with(reason);
        assert!(pids.into_iter().all(is_gone));
    }
}
