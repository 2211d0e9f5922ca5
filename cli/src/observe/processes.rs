//! Finds the processes that publish counters, and reads them. Any user's process may hold a file
//! of the right name, so neither its size nor its words are trusted.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use nccl_net_braid::stats::{FILE_NAME, Snapshot};

/// Several times what 4096 departed peers and as many present ones take.
const LARGEST_TEXT: u64 = 16 << 20;
/// A rewrite takes under a millisecond, unless the writer loses its CPU in the middle.
const READS: usize = 10;
const REREAD_AFTER: Duration = Duration::from_millis(5);
/// Linux's limit on a host name.
const LONGEST_WORD: usize = 64;
/// Where torchrun, Open MPI, MPICH and Slurm put a process's rank; the innermost launcher first.
const RANK_VARIABLES: [&str; 4] = ["RANK=", "OMPI_COMM_WORLD_RANK=", "PMI_RANK=", "SLURM_PROCID="];

#[derive(Clone, Debug, Default)]
pub struct Publisher {
    pub pid: u32,
    pub rank: Option<u32>,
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
            && let Ok(snapshot) = String::from_utf8_lossy(&text).parse()
        {
            let age = about.modified()?.elapsed().unwrap_or_default();
            return Ok(Some(Publisher {
                pid,
                rank: rank(pid),
                file: about.ino(),
                age,
                snapshot: tame(snapshot),
            }));
        }
        previous = text;
        if attempt > 0 {
            std::thread::sleep(REREAD_AFTER);
        }
    }
    Err(ErrorKind::InvalidData.into())
}

fn rank(pid: u32) -> Option<u32> {
    let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
    RANK_VARIABLES.iter().find_map(|name| {
        let value =
            environment.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(name.as_bytes()))?;
        std::str::from_utf8(value).ok()?.trim().parse().ok()
    })
}

/// Makes every word short, and harmless on a terminal.
fn tame(mut snapshot: Snapshot) -> Snapshot {
    let mut words = vec![&mut snapshot.process.version, &mut snapshot.process.io];
    for peer in &mut snapshot.peers {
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
