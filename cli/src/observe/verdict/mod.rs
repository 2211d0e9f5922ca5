//! Names the host that holds a job up, or says that the counters cannot tell.
//!
//! In a collective everyone waits for a neighbour, so a long wait points at nobody. The cause is the
//! host that has stopped, the one whose bytes move slowly, or the one that waits least. Someone will
//! drain a host that is named, so every rule here would rather name none.
//!
//! The alerts in the chart's `rules.yaml` follow the same rules, with the same thresholds.

mod links;
#[cfg(test)]
mod tests;
mod waits;

use serde::Serialize;

use super::hosts::{Cluster, Host};
use super::publisher::Publisher;

/// Differences under this many seconds a second, summed over comms, are noise.
const LEAST_WAIT: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Frozen,
    SlowLink,
    Late,
}

#[derive(Debug, Serialize)]
pub struct Culprit {
    pub cause: Cause,
    pub host: String,
    /// Only where the evidence singles out one of the host's ranks.
    pub rank: Option<u32>,
    pub pid: Option<u32>,
    pub reason: String,
}

/// Something is wrong, and the evidence against several hosts is even.
#[derive(Debug, Serialize)]
pub struct Doubt {
    pub cause: Cause,
    /// Empty if it may be any.
    pub hosts: Vec<String>,
    pub reason: String,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub culprits: Vec<Culprit>,
    pub doubts: Vec<Doubt>,
}

impl Verdict {
    /// Each cause brings the signs of those after it, so only the first that is found counts.
    pub fn on(cluster: &Cluster) -> Self {
        let mut verdict = Self::default();
        for judge in [frozen, waits::stall, links::slow, waits::lateness] {
            if verdict.is_empty() {
                judge(cluster, &mut verdict);
            }
        }
        verdict
    }

    pub fn is_empty(&self) -> bool {
        self.culprits.is_empty() && self.doubts.is_empty()
    }

    pub fn lines(&self) -> Vec<String> {
        let culprits = self.culprits.iter().map(|it| format!("Culprit: {}", it.reason));
        culprits.chain(self.doubts.iter().map(|it| format!("Cannot tell {}", it.reason))).collect()
    }

    fn blame(&mut self, cause: Cause, host: &Host, reason: String) {
        self.blame_member(cause, host, host.sole_member(), reason);
    }

    fn blame_member(&mut self, cause: Cause, host: &Host, member: Option<&Publisher>, reason: String) {
        let (rank, pid) = (member.and_then(|it| it.rank), member.map(|it| it.pid));
        self.culprits.push(Culprit { cause, host: host.name.into(), rank, pid, reason });
    }

    fn doubt(&mut self, cause: Cause, hosts: &[&Host], reason: String) {
        self.doubts.push(Doubt { cause, hosts: hosts.iter().map(|it| it.name.into()).collect(), reason });
    }
}

/// The upper one, so that of two the better sets the standard.
fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or_default()
}

fn frozen(cluster: &Cluster, verdict: &mut Verdict) {
    let stricken: Vec<_> =
        cluster.observed().filter(|host| host.members.iter().any(|it| it.is_frozen)).collect();
    let (count, all) = (stricken.len(), cluster.observed().count());
    if count > 1 && 2 * count > all {
        let reason = format!("which host stopped first: processes on {count} of {all} are frozen or gone");
        return verdict.doubt(Cause::Frozen, &stricken, reason);
    }
    for host in stricken {
        for &it in host.members.iter().filter(|it| it.is_frozen) {
            let reason =
                format!("{} is frozen or gone: it has been silent for {} s", it.name(), it.age.as_secs());
            verdict.blame_member(Cause::Frozen, host, Some(it), reason);
        }
    }
}
