//! Finds the processes that publish counters, and reads them. Any user's process may hold a file
//! of the right name, so neither its size nor its words are trusted.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use nccl_net_braid::telemetry::stats::FILE_NAME;

use super::publisher::{Publisher, Scan};

/// Several times what 4096 departed peers and as many present ones take.
const LARGEST_TEXT: u64 = 16 << 20;
/// A rewrite takes under a millisecond, unless the writer loses its CPU in the middle.
const READS: usize = 10;
const REREAD_AFTER: Duration = Duration::from_millis(5);
/// The inode that Linux gives the host's own PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
/// A process that has missed this many rewrites is stopped, or starved of CPU.
const FROZEN_AFTER: Duration = Duration::from_secs(3);

const BLIND: &str = "jobs in other containers, or of other users, cannot be seen from here; set \
                     NCCL_BRAID_RECORD_DIR for them, and give that folder to --dir";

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
    let is_blind = scan.publishers.is_empty() && (scan.denied > 0 || is_confined && pids.is_empty());
    scan.blindness = is_blind.then(|| BLIND.into());
    scan.publishers.sort_by(|a, b| a.host().cmp(b.host()));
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
                file: about.ino(),
                age,
                is_frozen: age >= FROZEN_AFTER,
                ..Publisher::of(snapshot, None)
            }));
        }
        previous = text;
        if attempt > 0 {
            std::thread::sleep(REREAD_AFTER);
        }
    }
    Err(ErrorKind::InvalidData.into())
}
