//! How many workers the process can afford, and where they run.
//!
//! Launchers bind ranks, wrap them in scripts, or start them with no word of how many there are. So each
//! process that uses Braid announces the CPUs that it has, and counts those that have the same.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::config::{Settings, cpu_list};
use crate::sys::descriptor::Descriptor;

/// Left to NCCL's proxy thread, which spins. Workers sleep, so the framework gets what they do not need.
const RESERVED_CPUS: usize = 1;
/// One worker is no faster than the thread that it relieves, and sixteen fill 200 Gbit/s each way.
const FEWEST_WORKERS: usize = 2;
const MOST_WORKERS: usize = 16;

/// How torchrun, Open MPI, MPICH and Slurm give the number of ranks on a host.
const LOCAL_RANKS: [&str; 4] =
    ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"];

/// Where a pool of workers runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub node: Option<usize>,
    pub cpus: Vec<usize>,
}

/// This process's part of the host's CPUs.
pub struct CpuShare {
    /// CPUs in the affinity mask, and on the host.
    own: usize,
    host: usize,
    /// The same, or less if the cgroup has a quota.
    allowance: usize,
    /// The start of the names that processes in this cgroup announce, and of those that also have this mask.
    cgroup: String,
    mask: String,
    /// A name in the abstract namespace, which vanishes with the process. It takes no message.
    announcement: Option<Descriptor<UnixDatagram>>,
}

/// CPUs' worth of time that the affinity mask and the cgroup's quota allow.
pub fn allowance() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl CpuShare {
    /// For a process that only asks.
    pub fn new() -> Self {
        let (own, cgroup) =
            (allowed_cpus(Pid::from_raw(0)), std::fs::read("/proc/self/cgroup").unwrap_or_default());
        let cgroup = format!("braid-cpus/{:x}/", hash(&cgroup));
        Self {
            own: own.len(),
            host: allowed_cpus(Pid::from_raw(1)).len().max(own.len()),
            allowance: allowance(),
            mask: format!("{cgroup}{:x}/", hash(&own)),
            cgroup,
            announcement: None,
        }
    }

    pub(crate) fn announce() -> Self {
        let share = Self::new();
        let announce = || {
            let name = format!("{}{:x}", share.mask, getrandom::u64().unwrap_or(std::process::id().into()));
            let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
            socket.shutdown(std::net::Shutdown::Read).map(|()| socket)
        };
        Self { announcement: Descriptor::open(announce).ok(), ..share }
    }

    /// Every rank has announced itself by the time that a communicator carries data.
    pub fn cpus(&self) -> usize {
        let sockets = std::fs::read("/proc/thread-self/net/unix").unwrap_or_default();
        let sockets = String::from_utf8_lossy(&sockets);
        let count = |name: &str| sockets.matches(name).count() + usize::from(self.announcement.is_none());
        self.divide(count(&self.cgroup), count(&self.mask), local_ranks(|name| std::env::var(name).ok()))
    }

    /// Ranks in other network namespaces cannot be counted, but the launcher's number still bounds the share.
    fn divide(&self, in_cgroup: usize, with_mask: usize, launched: usize) -> usize {
        let of_quota =
            if self.allowance < self.own { self.allowance / in_cgroup.max(launched) } else { usize::MAX };
        (self.own / with_mask.max(1)).min(self.host / launched).min(of_quota).max(1)
    }
}

impl Default for CpuShare {
    fn default() -> Self {
        Self::new()
    }
}

fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn local_ranks(variable: impl Fn(&str) -> Option<String>) -> usize {
    // Slurm writes `8(x4)` for eight ranks on each of four hosts.
    let count = |text: String| text.trim().split(['(', ',']).next()?.parse().ok();
    LOCAL_RANKS.into_iter().find_map(|name| variable(name).and_then(count)).unwrap_or(1).max(1)
}

fn allowed_cpus(process: Pid) -> Vec<usize> {
    let mask = sched_getaffinity(process).unwrap_or_default();
    (0..CpuSet::count()).filter(|&cpu| mask.is_set(cpu) == Ok(true)).collect()
}

pub fn pool_size(settings: &Settings, cpus: usize) -> usize {
    let automatic =
        settings.cpus.as_ref().map_or(cpus.saturating_sub(RESERVED_CPUS), Vec::len).min(MOST_WORKERS);
    settings.workers.unwrap_or(if automatic < FEWEST_WORKERS { 0 } else { automatic })
}

/// A pool for each NUMA node that has a NIC and some of the process's CPUs, or else one for all.
pub fn placements(settings: &Settings, nodes: &[usize]) -> Vec<Placement> {
    let node_cpus = |&node: &usize| {
        let list = std::fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()?;
        Some((node, cpu_list(list.trim())?))
    };
    place(settings, allowed_cpus(Pid::from_raw(0)), &nodes.iter().filter_map(node_cpus).collect::<Vec<_>>())
}

fn place(settings: &Settings, mut cpus: Vec<usize>, nodes: &[(usize, Vec<usize>)]) -> Vec<Placement> {
    if cpus.iter().any(|&cpu| cpu >= settings.first_cpu) {
        cpus.retain(|&cpu| cpu >= settings.first_cpu);
    }
    let local = |(node, own): &(usize, Vec<usize>)| Placement {
        node: Some(*node),
        cpus: cpus.iter().copied().filter(|cpu| own.contains(cpu)).collect(),
    };
    // A node with few of the process's CPUs would crowd the whole pool onto them.
    let is_roomy = |placement: &Placement| 2 * placement.cpus.len() >= cpus.len().min(2 * MOST_WORKERS);
    let placements: Vec<_> = nodes.iter().map(local).filter(is_roomy).collect();
    if placements.is_empty() || settings.cpus.is_some() || !settings.placement {
        return vec![Placement { node: None, cpus: settings.cpus.clone().unwrap_or(cpus) }];
    }
    placements
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The workers of a process with `own` of a host's 96 CPUs.
    fn workers(own: usize, quota: usize, in_cgroup: usize, with_mask: usize, launched: usize) -> usize {
        let share = CpuShare { own, host: 96, allowance: own.min(quota), ..CpuShare::new() };
        pool_size(&Settings::default(), share.divide(in_cgroup, with_mask, launched))
    }

    #[test]
    fn the_pool_follows_the_share_from_three_cpus_upward() {
        let sizes = [1, 2, 3, 4, 12, 96].map(|cpus| pool_size(&Settings::default(), cpus));
        assert_eq!(sizes, [0, 0, 2, 3, 11, 16]);
        assert_eq!(pool_size(&Settings { workers: Some(4), ..Settings::default() }, 2), 4);
    }

    #[test]
    fn eight_ranks_get_the_same_pools_however_they_are_bound() {
        for launched in [1, 8] {
            // Unbound, bound to one of two sockets, and bound to CPUs of their own.
            let pools =
                [(96, 8), (48, 4), (12, 1)].map(|(own, with_mask)| workers(own, 96, 8, with_mask, launched));
            assert_eq!(pools, [11; 3]);
            assert_eq!([48, 16].map(|quota| workers(96, quota, 8, 8, launched)), [5, 0]);
        }
    }

    #[test]
    fn ranks_that_cannot_be_counted_are_taken_from_the_launcher() {
        assert_eq!(
            [workers(96, 96, 1, 1, 8), workers(12, 96, 1, 1, 8), workers(96, 48, 1, 1, 8)],
            [11, 11, 5]
        );
    }

    #[test]
    fn each_launcher_gives_the_number_of_local_ranks() {
        let ranks = |name: &str, text: &str| local_ranks(|asked| (asked == name).then(|| text.into()));
        assert_eq!(LOCAL_RANKS.map(|name| ranks(name, " 8")), [8; 4]);
        assert_eq!(["8(x4)", "8,7", "many", "0"].map(|text| ranks(LOCAL_RANKS[3], text)), [8, 8, 1, 1]);
    }

    #[test]
    fn workers_stay_on_the_nodes_of_the_nics_that_have_room() {
        let nodes = [(1, (8..20).collect()), (2, (4..8).collect()), (3, (40..48).collect())];
        let placed = place(&Settings::default(), (0..20).collect(), &nodes);
        assert_eq!(placed, [Placement { node: Some(1), cpus: (8..20).collect() }]);
        let anywhere =
            place(&Settings { placement: false, ..Settings::default() }, (0..20).collect(), &nodes);
        assert_eq!(anywhere, [Placement { node: None, cpus: (0..20).collect() }]);
    }

    #[test]
    fn a_cpu_list_overrides_the_nodes() {
        let settings = Settings { cpus: Some(vec![3, 5]), ..Settings::default() };
        let placed = place(&settings, (0..2).collect(), &[(0, vec![0, 1])]);
        assert_eq!(placed, [Placement { node: None, cpus: vec![3, 5] }]);
    }
}
