//! How many workers the process can afford, and where each should run.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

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

pub fn pool_size(settings: &Settings, allowance: usize) -> usize {
    let affordable = allowance.saturating_sub(RESERVED_CPUS) / CPUS_PER_WORKER;
    let automatic = settings.cpus.as_ref().map_or(affordable, Vec::len).min(MOST_WORKERS);
    settings.workers.unwrap_or(if automatic < FEWEST_WORKERS { 0 } else { automatic })
}

/// Seats the pool on the NUMA nodes of the NICs.
pub fn seats(settings: &Settings, nodes: &[usize]) -> Vec<Seat> {
    let mask = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    let allowed = (0..CpuSet::count()).filter(|&cpu| mask.is_set(cpu) == Ok(true));
    let node_cpus = |&node: &usize| {
        let list = std::fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()?;
        Some((node, cpu_list(list.trim())?))
    };
    let nodes: Vec<_> = nodes.iter().filter_map(node_cpus).collect();
    arrange(settings, pool_size(settings, allowance()), allowed.collect(), &nodes)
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
