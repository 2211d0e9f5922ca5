//! How many workers the process can afford, and where each should run.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::{Pid, getppid};

use crate::config::{Settings, cpu_list};

/// Left to the framework's thread and to NCCL's proxy thread.
const RESERVED_CPUS: usize = 2;
/// A worker's packets cost about another core in the kernel.
const CPUS_PER_WORKER: usize = 2;
/// One worker is no faster than the thread that it relieves, and eight fill 200 to 400 Gbit/s.
const FEWEST_WORKERS: usize = 2;
const MOST_WORKERS: usize = 8;
/// A worker is confined to its own CPUs only if they leave room to dodge other ranks' threads.
const ROOMY_SHARE: usize = 4;

/// How torchrun, Open MPI, MPICH and Slurm give the number of ranks on a host.
const LOCAL_RANKS: [&str; 4] =
    ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"];

/// Where one worker runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seat {
    pub node: Option<usize>,
    /// It is the nearest worker for packets that arrive on these CPUs.
    pub share: Vec<usize>,
    pub affinity: Vec<usize>,
}

/// CPUs' worth of time that the affinity mask and the cgroup's quota allow.
pub fn allowance() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// This rank's part of the [`allowance`], which it may share with the host's other ranks.
pub fn rank_allowance() -> usize {
    let ranks = local_ranks(|name| std::env::var(name).ok()).unwrap_or_else(gpus);
    let [own, launcher] = [Pid::from_raw(0), getppid()].map(|process| allowed_cpus(process).len());
    share_among(ranks, allowance(), own, launcher)
}

fn local_ranks(variable: impl Fn(&str) -> Option<String>) -> Option<usize> {
    // Slurm writes `8(x4)` for eight ranks on each of four hosts.
    let count = |text: String| text.trim().split(['(', ',']).next()?.parse().ok();
    LOCAL_RANKS.into_iter().find_map(|name| variable(name).and_then(count))
}

/// Where no launcher says otherwise, each GPU has a rank.
fn gpus() -> usize {
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|index| index.parse::<u32>().is_ok());
    let devices = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    devices.filter(|device| device.file_name().to_str().is_some_and(is_gpu)).count()
}

/// Ranks share a quota, or else their launcher's CPUs, of which each may be bound to a part already.
fn share_among(ranks: usize, allowance: usize, own_cpus: usize, launcher_cpus: usize) -> usize {
    let shared = if allowance < own_cpus { allowance } else { launcher_cpus.max(own_cpus) };
    allowance.min(shared / ranks.max(1)).max(1)
}

fn allowed_cpus(process: Pid) -> Vec<usize> {
    let mask = sched_getaffinity(process).unwrap_or_default();
    (0..CpuSet::count()).filter(|&cpu| mask.is_set(cpu) == Ok(true)).collect()
}

pub fn pool_size(settings: &Settings, allowance: usize) -> usize {
    let affordable = allowance.saturating_sub(RESERVED_CPUS) / CPUS_PER_WORKER;
    let automatic = settings.cpus.as_ref().map_or(affordable, Vec::len).min(MOST_WORKERS);
    settings.workers.unwrap_or(if automatic < FEWEST_WORKERS { 0 } else { automatic })
}

/// Seats the pool on the NUMA nodes of the NICs.
pub fn seats(settings: &Settings, nodes: &[usize]) -> Vec<Seat> {
    let node_cpus = |&node: &usize| {
        let list = std::fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()?;
        Some((node, cpu_list(list.trim())?))
    };
    let nodes: Vec<_> = nodes.iter().filter_map(node_cpus).collect();
    arrange(settings, pool_size(settings, rank_allowance()), allowed_cpus(Pid::from_raw(0)), &nodes)
}

fn arrange(
    settings: &Settings,
    count: usize,
    mut cpus: Vec<usize>,
    nodes: &[(usize, Vec<usize>)],
) -> Vec<Seat> {
    if cpus.iter().any(|&cpu| cpu >= settings.first_cpu) {
        cpus.retain(|&cpu| cpu >= settings.first_cpu);
    }
    let local = |(node, own): &(usize, Vec<usize>)| {
        (Some(*node), cpus.iter().copied().filter(|cpu| own.contains(cpu)).collect())
    };
    let mut groups: Vec<(Option<usize>, Vec<usize>)> = nodes.iter().map(local).collect();
    groups.retain(|(_, cpus)| !cpus.is_empty());
    if groups.is_empty() || settings.cpus.is_some() {
        groups = vec![(None, settings.cpus.clone().unwrap_or(cpus))];
    }
    let seat = |worker: usize| {
        let (group, rank) = (worker % groups.len(), worker / groups.len());
        let (node, cpus) = &groups[group];
        let sharing = (count - group).div_ceil(groups.len());
        let first = rank * cpus.len() / sharing;
        let share: Vec<_> = cpus
            .iter()
            .copied()
            .skip(first)
            .take(((rank + 1) * cpus.len() / sharing - first).max(1))
            .collect();
        let confined = settings.cpus.is_some() || share.len() >= ROOMY_SHARE;
        Seat { node: *node, affinity: if confined { share.clone() } else { cpus.clone() }, share }
    };
    (0..count).map(seat).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pool_follows_the_allowance() {
        let sizes = [1, 2, 5, 6, 16, 96].map(|cpus| pool_size(&Settings::default(), cpus));
        assert_eq!(sizes, [0, 0, 0, 2, 7, 8]);
        assert_eq!(pool_size(&Settings { workers: Some(4), ..Settings::default() }, 2), 4);
    }

    #[test]
    fn the_ranks_of_a_host_share_its_cpus() {
        let workers = |allowance, own, launcher| {
            8 * pool_size(&Settings::default(), share_among(8, allowance, own, launcher))
        };
        // Unbound, bound to one of two sockets, and bound to CPUs of their own.
        assert_eq!([workers(96, 96, 96), workers(48, 48, 96), workers(12, 12, 96)], [40; 3]);
        // Under a quota of 48 CPUs, and of 32.
        assert_eq!([workers(48, 96, 96), workers(32, 96, 96)], [16, 0]);
        assert_eq!([0, 1].map(|ranks| share_among(ranks, 16, 16, 0)), [16, 16]);
    }

    #[test]
    fn each_launcher_gives_the_number_of_local_ranks() {
        let ranks = |name: &str, text: &str| local_ranks(|asked| (asked == name).then(|| text.into()));
        assert_eq!(LOCAL_RANKS.map(|name| ranks(name, " 8")), [Some(8); 4]);
        assert_eq!(
            ["8(x4)", "8,7", "many"].map(|text| ranks(LOCAL_RANKS[3], text)),
            [Some(8), Some(8), None]
        );
    }

    #[test]
    fn workers_stay_on_the_nodes_of_the_nics() {
        let nodes = [(1, (8..16).collect()), (2, (16..20).collect()), (3, (40..48).collect())];
        let seats = arrange(&Settings::default(), 4, (0..20).collect(), &nodes);
        assert_eq!(seats[0], Seat { node: Some(1), share: vec![8, 9, 10, 11], affinity: vec![8, 9, 10, 11] });
        assert_eq!(seats[3], Seat { node: Some(2), share: vec![18, 19], affinity: vec![16, 17, 18, 19] });
    }

    #[test]
    fn a_cpu_list_overrides_the_nodes() {
        let settings = Settings { cpus: Some(vec![3, 5]), ..Settings::default() };
        let seats = arrange(&settings, 3, (0..8).collect(), &[(0, vec![0, 1])]);
        assert_eq!(seats.iter().map(|seat| &seat.affinity[..]).collect::<Vec<_>>(), [[3], [3], [5]]);
    }
}
