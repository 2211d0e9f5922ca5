//! Reads the records that a job's processes left, and sorts them into runs.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nccl_net_braid::telemetry::record::{EXTENSION, Record};

use super::history::{History, Window};
use super::processes::Publisher;

/// Ten times what the plugin writes.
const LARGEST_RECORD: u64 = 1 << 20;
/// What a busy host, a slow file server and the skew between clocks can add to a write.
pub const SLACK_MS: u64 = 2000;

pub struct Saved {
    pub publisher: Publisher,
    pub record: Record,
}

impl Saved {
    /// The last moment at which the process may have been running.
    pub fn alive_until_ms(&self) -> u64 {
        let status = &self.record.status;
        if status.ended { status.written_ms } else { status.due_ms }
    }

    /// Whether it had stopped writing, without saying so, by this time.
    pub fn is_overdue(&self, now_ms: u64) -> bool {
        !self.record.status.ended && self.alive_until_ms().saturating_add(SLACK_MS) < now_ms
    }
}

fn read(path: &Path) -> Result<Saved> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_RECORD).read_to_end(&mut bytes)?;
    let record: Record = encoding_rs::UTF_8.decode(&bytes).0.parse().map_err(|error: &str| anyhow!(error))?;
    Ok(Saved { publisher: Publisher::of(record.latest.clone()), record })
}

/// The records in a folder, and in those within it, as when each host's was copied there.
fn find(path: &Path, files: &mut Vec<PathBuf>) -> std::io::Result<()> {
    for entry in fs::read_dir(path)? {
        let (kind, path) = entry.and_then(|entry| Ok((entry.file_type()?, entry.path())))?;
        if kind.is_dir() {
            find(&path, files)?;
        } else if path.is_file() && path.extension().is_some_and(|it| it == EXTENSION) {
            files.push(path);
        }
    }
    Ok(())
}

/// The runs, oldest first. Processes whose lives overlap belong to one.
pub fn load(paths: &[PathBuf]) -> Result<Vec<Vec<Saved>>> {
    let mut files = Vec::new();
    for path in paths {
        let is_folder = path.metadata().with_context(|| format!("cannot read {}", path.display()))?.is_dir();
        match is_folder {
            true => find(path, &mut files).with_context(|| format!("cannot list {}", path.display()))?,
            false => files.push(path.clone()),
        }
    }
    let complain = |path: &Path, error: &_| eprintln!("braid: warning: {path:?} is left out: {error}");
    let mut all: Vec<_> =
        files.iter().flat_map(|path| read(path).inspect_err(|it| complain(path, it))).collect();
    ensure!(!all.is_empty(), "there is no record; a job leaves them where NCCL_BRAID_RECORD_DIR says");
    let identity = |it: &Saved| (it.record.status.started_ms, it.publisher.host.clone(), it.publisher.pid);
    all.sort_by_key(identity);
    all.dedup_by_key(|it| identity(it));
    let (mut runs, mut until_ms) = (Vec::<Vec<_>>::new(), 0);
    for saved in all {
        if runs.is_empty() || saved.record.status.started_ms > until_ms {
            runs.push(Vec::new());
        }
        until_ms = until_ms.max(saved.alive_until_ms());
        runs.last_mut().expect("one was pushed").push(saved);
    }
    Ok(runs)
}

/// A run as it was when its last record was written.
pub fn history(run: &[Saved]) -> History {
    let now_ms = run.iter().map(|it| it.record.status.written_ms).max().unwrap_or(0);
    let window = |it: &Saved| {
        let age_ms = if it.is_overdue(now_ms) { now_ms - it.record.status.written_ms } else { 0 };
        let latest = Publisher { age: Duration::from_millis(age_ms), ..it.publisher.clone() };
        Window { latest, earlier: Some(Publisher::of(it.record.earlier.clone()).snapshot) }
    };
    History(run.iter().map(window).collect())
}
