//! Sorts processes into runs of jobs.
//!
//! Two processes belong together if they have a comm with each other, or bear the same job's name
//! and ran at the same time. Neither is enough alone: most ranks of a host have no comm, and the
//! ranks of one job may have been given several names, or none.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;

use anyhow::{Result, ensure};

use super::publisher::Publisher;

/// More would bury the message.
const JOBS_NAMED: usize = 12;

/// When a process ran, in milliseconds since 1970.
#[derive(Clone, Copy)]
pub struct Life {
    pub from: u64,
    /// It was still running then.
    pub seen: u64,
    /// It may have run until then.
    pub until: u64,
}

impl Life {
    /// That of a process which is running, and so overlaps any other's.
    pub const NOW: Self = Self { from: 0, seen: u64::MAX, until: u64::MAX };

    fn overlaps(self, other: Self) -> bool {
        self.from <= other.until && other.from <= self.until
    }
}

type Member<'a> = (&'a Publisher, Life);

/// Disjoint sets of indices, each known by its least.
struct Sets(Vec<usize>);

impl Sets {
    fn find(&mut self, mut index: usize) -> usize {
        while self.0[index] != index {
            self.0[index] = self.0[self.0[index]];
            index = self.0[index];
        }
        index
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.find(a), self.find(b));
        self.0[a.max(b)] = a.min(b);
    }
}

/// The indices of each run's members, which must come in the order of their starts.
pub fn group(members: &[Member]) -> Vec<Vec<usize>> {
    let mut sets = Sets((0..members.len()).collect());
    join_peers(members, &mut sets);
    for namesakes in namesakes(members) {
        if members[namesakes[0]].0.job().is_some() || is_one_job(members, &namesakes, &mut sets) {
            namesakes.iter().for_each(|&index| sets.join(namesakes[0], index));
        }
    }
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    (0..members.len()).for_each(|index| runs.entry(sets.find(index)).or_default().push(index));
    runs.into_values().collect()
}

/// The runs of one job, or all of them. `job_of` gives a member's name for its job.
pub fn select<'a, T>(
    runs: &'a [Vec<T>],
    wanted: Option<&str>,
    job_of: impl Fn(&'a T) -> Option<&'a str> + Copy,
) -> Result<Vec<&'a [T]>> {
    let mut selected: Vec<_> = runs.iter().map(Vec::as_slice).collect();
    let Some(wanted) = wanted.map(str::trim) else { return Ok(selected) };
    // Slurm's 1234 stands for its steps, such as 1234.0.
    let is_wanted =
        |job: &str| job.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    selected.retain(|run| run.iter().filter_map(job_of).any(is_wanted));
    let known: BTreeSet<_> = runs.iter().flatten().filter_map(job_of).collect();
    let known = Vec::from_iter(known.into_iter().take(JOBS_NAMED)).join(", ");
    ensure!(
        !selected.is_empty(),
        "there is no job {wanted:?}; those found are: {}",
        if known.is_empty() { "none with a name" } else { &known }
    );
    Ok(selected)
}

/// The name that most of a run's processes bear.
pub fn name<'a>(members: impl Iterator<Item = &'a Publisher>) -> Option<&'a str> {
    let mut counts = BTreeMap::<_, usize>::new();
    members.filter_map(Publisher::job).for_each(|job| *counts.entry(job).or_default() += 1);
    counts.into_iter().max_by_key(|&(_, count)| count).map(|(job, _)| job)
}

fn join_peers(members: &[Member], sets: &mut Sets) {
    // An address on loopback means something only on its own host.
    fn place(it: &Publisher, address: SocketAddr) -> (SocketAddr, Option<(&str, &str)>) {
        (address, address.ip().is_loopback().then(|| it.host_key()))
    }
    let mut listeners = HashMap::<_, Vec<_>>::new();
    for (index, (it, _)) in members.iter().enumerate() {
        it.listeners.iter().for_each(|&address| listeners.entry(place(it, address)).or_default().push(index));
    }
    for (index, (it, life)) in members.iter().enumerate() {
        for address in it.snapshot.peers.iter().flat_map(|peer| peer.key.address.parse()) {
            // In a narrow range of ports, each run listens where the last did.
            let owners = listeners.get(&place(it, address)).into_iter().flatten();
            let owners = owners.filter(|&&other| members[other].1.overlaps(*life));
            if let Some(&other) = owners.min_by_key(|&&other| members[other].1.from.abs_diff(life.from)) {
                sets.join(index, other);
            }
        }
    }
}

/// Processes of one name, or of none, whose lives overlap. A rank that starts again begins a new run.
fn namesakes(members: &[Member]) -> Vec<Vec<usize>> {
    #[derive(Default)]
    struct Run {
        indices: Vec<usize>,
        until: u64,
        /// When each rank was last seen.
        ranks: HashMap<u32, u64>,
    }
    let (mut over, mut latest) = (Vec::new(), BTreeMap::<_, Run>::new());
    for (index, &(it, life)) in members.iter().enumerate() {
        let run = latest.entry(it.job()).or_default();
        let is_restart = it.rank.and_then(|rank| run.ranks.get(&rank)).is_some_and(|&seen| seen < life.from);
        if is_restart || life.from > run.until {
            over.push(std::mem::take(run));
        }
        run.indices.push(index);
        run.until = run.until.max(life.until);
        run.ranks.extend(it.rank.map(|rank| (rank, life.seen)));
    }
    over.into_iter().chain(latest.into_values()).map(|run| run.indices).filter(|it| !it.is_empty()).collect()
}

/// Whether processes with no job's name are one job. Two jobs would both have a rank 0.
fn is_one_job(members: &[Member], indices: &[usize], sets: &mut Sets) -> bool {
    let ranks: Option<HashSet<_>> = indices.iter().map(|&index| members[index].0.rank).collect();
    let connected = indices.iter().filter(|&&index| !members[index].0.snapshot.peers.is_empty());
    let groups: HashSet<_> = connected.map(|&index| sets.find(index)).collect();
    ranks.map_or(groups.len() <= 1, |ranks| ranks.len() == indices.len())
}

#[cfg(test)]
mod tests {
    use nccl_net_braid::telemetry::stats::{Origin, Peer, PeerKey, Snapshot};

    use super::*;

    /// Each process has a job, a rank, a port, its peer's port, and the second of its start. It is
    /// seen for 10 s, and may have run for 20.
    fn runs(processes: &[(&str, u32, u16, u16, u64)], wanted: Option<&str>) -> Result<Vec<Vec<usize>>> {
        let address = |port| format!("192.0.2.1:{port}");
        let publisher = |&(job, rank, port, peer, _): &(&str, u32, u16, u16, u64)| {
            let origin = Origin {
                job: job.into(),
                rank: rank.to_string(),
                listeners: address(port),
                ..Origin::default()
            };
            let peer =
                Peer { key: PeerKey { address: address(peer), ..PeerKey::default() }, ..Peer::default() };
            Publisher::of(Snapshot { origin, peers: vec![peer], ..Snapshot::default() }, None)
        };
        let publishers: Vec<_> = processes.iter().map(publisher).collect();
        let lives = processes.iter().map(|it| Life { from: it.4, seen: it.4 + 10, until: it.4 + 20 });
        let runs = group(&Vec::from_iter(publishers.iter().zip(lives)));
        Ok(select(&runs, wanted, |&index| publishers[index].job())?.into_iter().map(Vec::from).collect())
    }

    #[test]
    fn jobs_that_run_at_once_are_told_apart_by_their_names_or_else_their_peers() {
        let named = [("7.0", 0, 1, 0, 0), ("8.0", 0, 2, 0, 0), ("7.0", 1, 3, 0, 0), ("8.0", 1, 4, 0, 0)];
        let nameless = [("", 0, 1, 3, 0), ("", 0, 2, 4, 0), ("", 1, 3, 1, 0), ("", 1, 4, 2, 0)];
        for processes in [named, nameless] {
            assert_eq!(runs(&processes, None).unwrap(), [[0, 2], [1, 3]]);
        }
        assert_eq!(runs(&named, Some("8")).unwrap(), [[1, 3]]);
        assert!(runs(&named, Some("9")).unwrap_err().to_string().ends_with("7.0, 8.0"));
    }

    #[test]
    fn one_job_stays_whole_with_several_names_or_none() {
        let stages = [("0xa", 0, 1, 0, 0), ("0xa", 1, 2, 3, 0), ("0xb", 2, 3, 2, 0), ("0xb", 3, 4, 0, 0)];
        let nameless = stages.map(|(_, rank, port, peer, start)| ("", rank, port, peer, start));
        for processes in [stages, nameless] {
            assert_eq!(runs(&processes, None).unwrap(), [[0, 1, 2, 3]]);
        }
    }

    #[test]
    fn a_restart_under_the_same_name_and_on_the_same_ports_is_a_new_run() {
        let processes = [("a", 0, 1, 2, 0), ("a", 1, 2, 1, 1), ("a", 0, 1, 2, 15), ("a", 1, 2, 1, 16)];
        assert_eq!(runs(&processes, None).unwrap(), [[0, 1], [2, 3]]);
    }
}
