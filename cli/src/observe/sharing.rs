//! Counts the jobs that share each host's links. One job's counters cannot tell another job from a slow link.

use std::collections::{HashMap, HashSet};

use super::history::Window;
use super::publisher::Publisher;

/// By the host's key.
pub struct Sharing<'a>(HashMap<(&'a str, &'a str), usize>);

impl<'a> Sharing<'a> {
    /// Each job is given by its processes that use the network.
    pub fn of(jobs: impl Iterator<Item = impl Iterator<Item = &'a Publisher>>) -> Self {
        let mut counts = HashMap::new();
        for host in jobs.flat_map(|job| HashSet::<_>::from_iter(job.map(Publisher::host_key))) {
            *counts.entry(host).or_default() += 1;
        }
        Self(counts)
    }

    /// Of jobs that are running, where an idle one takes no share.
    pub fn of_running(jobs: &[Vec<&'a Window>]) -> Self {
        let is_busy = |window: &&&Window| window.rows().any(|row| row.pace.is_some_and(|it| it.messages > 0));
        Self::of(jobs.iter().map(|job| job.iter().filter(is_busy).map(|window| &window.latest)))
    }

    pub fn jobs_on(&self, host: (&str, &str)) -> usize {
        self.0.get(&host).copied().unwrap_or(0)
    }
}
