//! When the workers start, and how many there are.

use crate::harness::*;

/// Makes a process see 64 CPUs, or the block of 8 that `BOUND_TO` numbers. Process 1 sees them all.
const MANY_CPUS: &str = r#"
#define _GNU_SOURCE
#include <sched.h>
#include <stdlib.h>
#include <string.h>
int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *set) {
  const char *block = pid == 1 ? NULL : getenv("BOUND_TO");
  memset(set, 0, size);
  for (int cpu = 0; cpu < 64; cpu++)
    if (!block || cpu / 8 == atoi(block)) CPU_SET_S(cpu, size, set);
  return 0;
}
int sched_setaffinity(pid_t pid, size_t size, const cpu_set_t *set) { return 0; }
"#;

/// A host of 64 CPUs, whose ranks see no others.
struct Machine {
    network: Network,
    folder: tempfile::TempDir,
}

impl Machine {
    fn new() -> Self {
        let (network, folder) = (Network::plain(), tempfile::tempdir().unwrap());
        std::fs::write(folder.path().join("cpus.c"), MANY_CPUS).unwrap();
        let mut compiler = std::process::Command::new("cc");
        assert!(
            compiler
                .args(["-shared", "-fPIC", "cpus.c", "-o", "cpus.so"])
                .current_dir(&folder)
                .status()
                .unwrap()
                .success()
        );
        Self { network, folder }
    }

    fn rank(&self, settings: Settings) -> Rank {
        let library = self.folder.path().join("cpus.so");
        let own = [("LD_PRELOAD", library.to_str().unwrap()), ("NCCL_BRAID_WORKERS", "auto")];
        let rank = Rank::on(&self.network.near, &[&own, settings].concat());
        rank.run((), |job, ()| _ = job.nccl());
        rank
    }
}

/// The workers that a rank starts as it sends a message of this size to itself.
fn workers_after(rank: &Rank, size: usize) -> usize {
    let before = rank.threads();
    rank.run(size, |job, size| crate::contract::exchange(job.nccl().connect_to_self(), size, size));
    rank.threads() - before
}

#[test]
fn workers_start_by_themselves_at_the_first_large_message() {
    require_root!();
    let machine = Machine::new();
    let rank = machine.rank(&[("BOUND_TO", "0")]);
    assert_eq!([KIB, MIB].map(|size| workers_after(&rank, size)), [0, 7]);
    rank.assert_no_warning();
}

#[test]
fn eight_ranks_share_a_host_however_they_are_launched() {
    require_root!();
    let machine = Machine::new();
    let (torchrun, mp_spawn) = (("LOCAL_WORLD_SIZE", "8"), ("UNRELATED", "1"));
    let srun = ("SLURM_STEP_TASKS_PER_NODE", "8(x4)");
    for (launcher, is_bound) in [(torchrun, false), (srun, true), (srun, false), (mp_spawn, false)] {
        let ranks = ["0", "1", "2", "3", "4", "5", "6", "7"]
            .map(|block| machine.rank(&[launcher, (if is_bound { "BOUND_TO" } else { "UNBOUND" }, block)]));
        assert_eq!(workers_after(&ranks[3], MIB), 7, "{launcher:?}, bound: {is_bound}");
    }
}

#[test]
fn one_process_that_drives_eight_gpus_has_the_whole_host() {
    require_root!();
    let machine = Machine::new();
    let rank = machine.rank(&[("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")]);
    rank.run((), |_, ()| (1..8).for_each(|_| _ = Nccl::load(12).init()));
    assert_eq!(workers_after(&rank, MIB), 16);
}
