//! A process that publishes counters, however they were found. Any user's process may publish, so
//! its words are not trusted.

use std::net::SocketAddr;
use std::time::Duration;

use nccl_net_braid::telemetry::stats::Snapshot;

/// Linux's limit on a host name.
const LONGEST_WORD: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Publisher {
    /// As the reader's /proc shows it, if it was found there.
    pub pid: u32,
    pub rank: Option<u32>,
    /// The addresses by which its peers know it.
    pub listeners: Vec<SocketAddr>,
    /// Changes when another process takes the id, or the counters start again from zero.
    pub file: u64,
    /// Since it last published.
    pub age: Duration,
    /// It should have published again by now.
    pub is_frozen: bool,
    pub snapshot: Snapshot,
    /// A record also holds older counters.
    pub earlier: Option<Snapshot>,
}

#[derive(Debug, Default)]
pub struct Scan {
    /// In order of host and process id.
    pub publishers: Vec<Publisher>,
    /// Processes or records that this user may not look into.
    pub denied: usize,
    /// Files of counters that made no sense.
    pub unreadable: usize,
    /// Why no job was found, if there may be some that cannot be seen from here.
    pub blindness: Option<String>,
}

impl Publisher {
    pub fn of(snapshot: Snapshot, earlier: Option<Snapshot>) -> Self {
        Self {
            pid: snapshot.origin.pid,
            rank: snapshot.origin.rank.parse().ok(),
            listeners: snapshot.origin.listeners.split(',').flat_map(str::parse).collect(),
            snapshot: tame(snapshot),
            earlier: earlier.map(tame),
            ..Self::default()
        }
    }

    pub fn host(&self) -> &str {
        &self.snapshot.origin.host
    }

    /// Equal for the processes of one host, and for no others.
    pub fn host_key(&self) -> (&str, &str) {
        (self.host(), &self.snapshot.origin.machine)
    }

    pub fn job(&self) -> Option<&str> {
        Some(&*self.snapshot.origin.job).filter(|job| !job.is_empty())
    }

    /// Such as "rank 3 on gpu-7 (192.0.2.7, pid 4242)".
    pub fn name(&self) -> String {
        let rank = self.rank.map(|rank| format!("rank {rank} on ")).unwrap_or_default();
        let address = self.listeners.first().map(|it| format!("{}, ", it.ip())).unwrap_or_default();
        format!("{rank}{} ({address}pid {})", self.host(), self.pid)
    }
}

/// Makes every word short, and harmless on a terminal.
fn tame(mut snapshot: Snapshot) -> Snapshot {
    let Snapshot { process, origin, peers } = &mut snapshot;
    let mut words = vec![&mut process.version, &mut process.io];
    words.extend([&mut origin.host, &mut origin.job, &mut origin.pod, &mut origin.machine]);
    for peer in peers {
        let key = &mut peer.key;
        words.extend([&mut key.host, &mut key.address, &mut key.interface, &mut key.direction]);
        words.extend(peer.flows.iter_mut().map(|flow| &mut flow.interface));
    }
    for word in words {
        *word =
            word.chars().take(LONGEST_WORD).map(|it| if it.is_ascii_graphic() { it } else { '?' }).collect();
    }
    snapshot
}
