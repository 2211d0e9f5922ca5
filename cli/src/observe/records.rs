//! Reads the records that processes left, and sorts them into runs.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nccl_net_braid::telemetry::record::{EXTENSION, Event, Record, Status};
use walkdir::WalkDir;

use super::history::{History, Window};
use super::jobs::{self, Life};
use super::publisher::Publisher;
use super::sharing::Sharing;

/// More than twice what the plugin writes.
const LARGEST_RECORD: u64 = 1 << 20;
/// What a busy host, a slow file server and the skew between clocks can add to a write.
pub const SLACK_MS: u64 = 2000;

#[derive(Clone, Default)]
pub struct Saved {
    pub publisher: Publisher,
    pub status: Status,
    pub events: Vec<Event>,
}

impl Saved {
    pub fn read(file: File) -> io::Result<Self> {
        let mut bytes = Vec::new();
        file.take(LARGEST_RECORD).read_to_end(&mut bytes)?;
        let record = encoding_rs::UTF_8.decode(&bytes).0.parse();
        let Record { status, events, earlier, latest } =
            record.map_err(|error: &str| io::Error::new(ErrorKind::InvalidData, error))?;
        let publisher = Publisher { file: status.started_ms, ..Publisher::of(latest, Some(earlier)) };
        Ok(Self { publisher, status, events })
    }

    /// The last moment at which the process may have been running.
    pub fn alive_until_ms(&self) -> u64 {
        if self.status.ended { self.status.written_ms } else { self.status.due_ms }
    }

    /// Whether it had stopped writing, without saying so, by this time.
    pub fn is_overdue(&self, now_ms: u64) -> bool {
        !self.status.ended && self.alive_until_ms().saturating_add(SLACK_MS) < now_ms
    }

    pub fn publisher_at(&self, now_ms: u64) -> Publisher {
        let age = Duration::from_millis(now_ms.saturating_sub(self.status.written_ms));
        Publisher { age, is_frozen: self.is_overdue(now_ms), ..self.publisher.clone() }
    }

    fn life(&self) -> Life {
        Life { from: self.status.started_ms, seen: self.status.written_ms, until: self.alive_until_ms() }
    }
}

/// The files in a folder, and in those within it, as when each host's was copied there.
pub fn files(folder: &Path, extensions: &[&str]) -> impl Iterator<Item = io::Result<PathBuf>> {
    let is_wanted = |path: &Path| {
        path.extension().is_some_and(|it| extensions.iter().any(|one| it == *one)) && path.is_file()
    };
    let paths = WalkDir::new(folder).into_iter().map(|entry| Ok(entry?.into_path()));
    paths.filter(move |path| path.as_deref().map_or(true, is_wanted))
}

/// Others may write to the folder, so by now the name may be that of a pipe or a terminal.
pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

/// The runs, oldest first.
pub fn load(paths: &[PathBuf]) -> Result<Vec<Vec<Saved>>> {
    let mut all = Vec::new();
    let mut add = |path: &Path, file: io::Result<File>| match file.and_then(Saved::read) {
        Ok(saved) => all.push(saved),
        Err(error) => eprintln!("braid: warning: {path:?} is left out: {error}"),
    };
    for path in paths {
        if !path.metadata().with_context(|| format!("cannot read {}", path.display()))?.is_dir() {
            add(path, File::open(path));
            continue;
        }
        super::folder::check(path)?;
        for found in files(path, &[EXTENSION]) {
            match found {
                Ok(path) => add(&path, open(&path)),
                Err(error) => eprintln!("braid: warning: {}", error.to_string().escape_debug()),
            }
        }
    }
    ensure!(!all.is_empty(), "there is no record; a job leaves them where NCCL_BRAID_RECORD_DIR says");
    let identity = |it: &Saved| (it.status.started_ms, it.publisher.host().to_owned(), it.publisher.pid);
    all.sort_by_key(identity);
    all.dedup_by_key(|it| identity(it));
    let members: Vec<_> = all.iter().map(|it| (&it.publisher, it.life())).collect();
    let groups = jobs::group(&members);
    Ok(groups.iter().map(|run| run.iter().map(|&index| std::mem::take(&mut all[index])).collect()).collect())
}

pub fn last_write_ms(run: &[Saved]) -> u64 {
    run.iter().map(|it| it.status.written_ms).max().unwrap_or(0)
}

/// A run as it was when its last record was written.
pub fn history(run: &[Saved]) -> History {
    let now_ms = last_write_ms(run);
    History(run.iter().map(|it| Window { latest: it.publisher_at(now_ms), earlier: None }).collect())
}

/// Whether some process of a run may have been running at that time.
pub fn was_running(run: &[Saved], at_ms: u64) -> bool {
    let alive_until_ms = |it: &Saved| it.alive_until_ms().max(it.status.written_ms);
    run.iter().any(|it| (it.status.started_ms..=alive_until_ms(it)).contains(&at_ms))
}

/// A record has rates only for its last seconds, so a job counts for as long as it ran.
pub fn sharing(runs: &[Vec<Saved>], at_ms: u64) -> Sharing<'_> {
    let has_traffic = |it: &&Publisher| it.snapshot.peers.iter().any(|peer| peer.counters.messages > 0);
    let running = runs.iter().filter(|run| was_running(run, at_ms));
    Sharing::of(running.map(|run| run.iter().map(|it| &it.publisher).filter(has_traffic)))
}
