//! Live counters from the folder in which processes keep their records. Reading them takes only
//! the folder's group, where /proc takes root.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nccl_net_braid::telemetry::record::{DRAFT_EXTENSION, EXTENSION, has_writer, unix_ms};

use super::publisher::{Publisher, Scan};
use super::records::{self, Saved};

/// A running process has written within this time. An older file is parsed only if it is locked.
const RECENT: Duration = Duration::from_secs(60);

pub fn check(folder: &Path) -> Result<()> {
    fs::read_dir(folder).map(drop).with_context(|| format!("cannot list {}", folder.display()))
}

fn age(file: &File) -> Duration {
    let modified = file.metadata().and_then(|about| about.modified());
    modified.map_or(Duration::ZERO, |at| at.elapsed().unwrap_or_default())
}

/// The processes that still exist and have a communicator.
pub fn scan(folder: &Path) -> Scan {
    let (mut scan, now_ms) = (Scan::default(), unix_ms());
    for path in records::files(folder, &[EXTENSION]) {
        match path.and_then(|path| running(&path, now_ms)) {
            Ok(publisher) => scan.publishers.extend(publisher),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => scan.denied += 1,
            Err(error) if error.kind() == ErrorKind::InvalidData => scan.unreadable += 1,
            // It has just been replaced or pruned.
            Err(_) => {}
        }
    }
    // A restarted container has the host name and process ids of the last, whose records are still recent.
    scan.publishers.sort_by(|a, b| (a.host(), a.pid, b.file).cmp(&(b.host(), b.pid, a.file)));
    scan.publishers.dedup_by(|a, b| (a.host_key(), a.pid) == (b.host_key(), b.pid));
    scan.blindness = match check(folder) {
        Err(error) => Some(format!("{error:#}")),
        Ok(()) => (scan.publishers.is_empty() && scan.denied > 0).then(|| {
            format!(
                "records in {} are closed to this user; make it setgid, with one of this user's groups",
                folder.display()
            )
        }),
    };
    scan
}

fn running(path: &Path, now_ms: u64) -> std::io::Result<Option<Publisher>> {
    let file = records::open(path)?;
    let is_locked = has_writer(&file);
    if !is_locked && age(&file) > RECENT {
        return Ok(None);
    }
    let saved = Saved::read(file)?;
    Ok((!saved.status.ended && (is_locked || !saved.is_overdue(now_ms))).then(|| saved.publisher_at(now_ms)))
}

/// Removes the records, and the drafts that a kill left, of processes that have been gone for `limit`.
pub fn prune(folder: &Path, limit: Duration) -> Result<()> {
    let remove = |path: &Path| {
        let file = records::open(path)?;
        let is_old = age(&file) > limit && !has_writer(&file);
        // Between two writes a process holds no lock, and on some file systems it never does.
        let is_draft = path.extension().is_some_and(|it| it == DRAFT_EXTENSION);
        if is_old && (is_draft || Saved::read(file).map(|it| it.status.ended || it.is_overdue(unix_ms()))?) {
            fs::remove_file(path)?;
        }
        Ok(())
    };
    let mut outcome = Ok(());
    for path in records::files(folder, &[EXTENSION, DRAFT_EXTENSION]).flatten() {
        // What is no record is not Braid's to remove.
        let is_harmless =
            |error: &std::io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData);
        let removed = remove(&path).or_else(|error| if is_harmless(&error) { Ok(()) } else { Err(error) });
        outcome = outcome.and(removed.with_context(|| format!("cannot prune {path:?}")));
    }
    outcome
}
