//! Finds the processes that publish counters, and reads them. Any user's process may hold a file
//! of the right name, so neither its size nor its words are trusted.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use nccl_net_braid::telemetry::stats::{FILE_NAME, RANK_VARIABLES, Reading, Snapshot};

/// Several times what 4096 departed peers and as many present ones take.
const LARGEST_TEXT: u64 = 16 << 20;
/// A rewrite takes under a millisecond, unless the writer loses its CPU in the middle.
const READS: usize = 10;
const REREAD_AFTER: Duration = Duration::from_millis(5);
/// Linux's limit on a host name.
const LONGEST_WORD: usize = 64;
/// The inode that Linux gives the host's own PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
/// A process that has missed this many rewrites is stopped, or starved of CPU.
const FROZEN_AFTER: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default)]
pub struct Publisher {
    pub pid: u32,
    pub rank: Option<u32>,
    pub host: String,
    pub pod: Option<String>,
    /// The addresses by which its peers know it; none from release 0.1.0.
    pub listeners: Vec<SocketAddr>,
    /// The file's inode. It changes when the counters start again from zero.
    pub file: u64,
    /// Since the last rewrite.
    pub age: Duration,
    pub snapshot: Snapshot,
}

#[derive(Debug, Default)]
pub struct Scan {
    /// In order of process id.
    pub publishers: Vec<Publisher>,
    /// Processes that this user may not look into, whether or not they use Braid.
    pub denied: usize,
    /// Files of counters that made no sense.
    pub unreadable: usize,
    /// No job was found, and there may be some that this process cannot see.
    pub is_blind: bool,
}

/// What to say of a blind scan.
pub const BLIND: &str = "jobs in other containers, or of other users, cannot be seen from here; \
                         a pod needs hostPID, and the capabilities SYS_PTRACE and DAC_READ_SEARCH";

impl Publisher {
    /// Makes every word short, and harmless on a terminal.
    pub fn of(Reading { mut snapshot, origin }: Reading) -> Self {
        let origin = origin.unwrap_or_default();
        let mut words = vec![&mut snapshot.process.version, &mut snapshot.process.io];
        for peer in &mut snapshot.peers {
            let key = &mut peer.key;
            words.extend([&mut key.host, &mut key.address, &mut key.interface, &mut key.direction]);
            words.extend(peer.flows.iter_mut().map(|flow| &mut flow.interface));
        }
        words.into_iter().for_each(|word| *word = tame(word));
        Self {
            pid: origin.pid,
            rank: origin.rank.parse().ok(),
            host: tame(&origin.host),
            listeners: origin.listeners.split(',').flat_map(str::parse).collect(),
            snapshot,
            ..Self::default()
        }
    }

    pub fn is_frozen(&self) -> bool {
        self.age >= FROZEN_AFTER
    }

    /// Such as "rank 3 on gpu-7 (192.0.2.7, pid 4242)".
    pub fn name(&self) -> String {
        let rank = self.rank.map(|rank| format!("rank {rank} on ")).unwrap_or_default();
        let address = self.listeners.first().map(|it| format!("{}, ", it.ip())).unwrap_or_default();
        format!("{rank}{} ({address}pid {})", self.host, self.pid)
    }
}

/// Looks at `pids`, or at every process if there are none.
pub fn scan(pids: &[u32]) -> Result<Scan> {
    let entries = fs::read_dir("/proc").context("cannot list the processes in /proc")?;
    let mut running: Vec<u32> =
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    running.retain(|pid| pids.is_empty() || pids.contains(pid));
    running.sort_unstable();
    let (mut scan, mut seen) = (Scan::default(), HashSet::new());
    for pid in running {
        let files = counter_files(pid).unwrap_or_else(|error| {
            scan.denied += usize::from(error.kind() == ErrorKind::PermissionDenied);
            Vec::new()
        });
        for path in files {
            match read(pid, &path) {
                // A child holds its parent's file until it has finished starting.
                Ok(Some(publisher)) if seen.insert(publisher.file) => scan.publishers.push(publisher),
                Err(error) if error.kind() == ErrorKind::InvalidData => scan.unreadable += 1,
                // It has only just begun, or has just ended.
                _ => {}
            }
        }
    }
    let is_confined = fs::metadata("/proc/self/ns/pid").is_ok_and(|it| it.ino() != HOST_PID_NAMESPACE);
    scan.is_blind = scan.publishers.is_empty() && (scan.denied > 0 || is_confined && pids.is_empty());
    Ok(scan)
}

fn counter_files(pid: u32) -> io::Result<Vec<PathBuf>> {
    let wanted = PathBuf::from(format!("/memfd:{FILE_NAME} (deleted)"));
    let mut files = Vec::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        let path = entry?.path();
        match path.read_link() {
            Ok(target) if target == wanted => files.push(path),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
            _ => {}
        }
    }
    Ok(files)
}

fn read(pid: u32, path: &Path) -> io::Result<Option<Publisher>> {
    let mut previous = Vec::new();
    for attempt in 0..READS {
        // By now the number may be that of a pipe or a terminal.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
        let about = file.metadata()?;
        if !about.is_file() || about.len() == 0 {
            return Ok(None);
        } else if about.len() > LARGEST_TEXT {
            break;
        }
        let mut text = Vec::new();
        file.take(LARGEST_TEXT).read_to_end(&mut text)?;
        if text == previous
            && let Ok(reading) = String::from_utf8_lossy(&text).parse()
        {
            let age = about.modified()?.elapsed().unwrap_or_default();
            return Ok(Some(identify(Publisher { pid, file: about.ino(), age, ..Publisher::of(reading) })));
        }
        previous = text;
        if attempt > 0 {
            std::thread::sleep(REREAD_AFTER);
        }
    }
    Err(ErrorKind::InvalidData.into())
}

/// Adds what the process's environment says of it.
fn identify(publisher: Publisher) -> Publisher {
    let environment = fs::read(format!("/proc/{}/environ", publisher.pid)).unwrap_or_default();
    let environment = String::from_utf8_lossy(&environment);
    let variable =
        |name: &str| environment.split('\0').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
    let rank = RANK_VARIABLES.iter().find_map(|name| variable(name)?.trim().parse().ok());
    // A pod's host name is its own, unless it is on the node's network.
    let pod = variable("POD_NAME").or(variable("KUBERNETES_SERVICE_HOST").and(variable("HOSTNAME")));
    let host = if publisher.host.is_empty() { tame(&nccl_net_braid::host::name()) } else { publisher.host };
    Publisher { rank: rank.or(publisher.rank), pod: pod.map(tame), host, ..publisher }
}

pub fn tame(word: &str) -> String {
    word.chars().take(LONGEST_WORD).map(|it| if it.is_ascii_graphic() { it } else { '?' }).collect()
}
