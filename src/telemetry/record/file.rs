//! The file that holds a record, and the lock which shows that its process exists.
//!
//! A stopped process writes as little as a killed one, but keeps its lock. The lock is POSIX's kind,
//! which a forked child does not inherit, and which a reader in any container can ask about.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, fcntl};

use super::format::{self, DRAFT_EXTENSION, Record};
use crate::telemetry::journal::Event;

/// A record names hosts and addresses. The group is for an exporter, by way of a setgid folder.
const OWNER_AND_GROUP: u32 = 0o640;

pub(super) struct RecordFile {
    path: PathBuf,
    lock: Option<File>,
    /// The locked file is the one that was last written, and nothing has been added to it.
    may_append: bool,
}

impl RecordFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, lock: None, may_append: false }
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// One write to an open file, where [`replace`](Self::replace) waits for the folder or for a file server.
    pub fn append(&mut self, events: &[Event]) {
        if let Some(mut file) =
            self.lock.as_ref().filter(|_| !events.is_empty() && std::mem::take(&mut self.may_append))
        {
            // The next record has them too.
            _ = file.write_all(format::lines(events).as_bytes());
        }
    }

    /// A reader, and a kill at any moment, find either the old record or the new one.
    pub fn replace(&mut self, record: &Record) -> io::Result<()> {
        let draft = self.path.with_extension(DRAFT_EXTENSION);
        let outcome = self.write(&draft, &record.to_string()).and_then(|inode| {
            // NFS would keep a replaced file that is open, under a hidden name.
            self.lock = None;
            fs::rename(&draft, &self.path).map(|()| inode)
        });
        if outcome.is_err() {
            _ = fs::remove_file(&draft);
        }
        self.lock = self.lock.take().or_else(|| take_lock(&self.path).ok());
        // Others may have put another file in its place.
        let locked = self.lock.as_ref().and_then(|file| Some(file.metadata().ok()?.ino()));
        self.may_append = outcome.as_ref().is_ok_and(|&inode| locked == Some(inode));
        outcome.map(drop)
    }

    /// Returns the new file's inode.
    fn write(&self, draft: &Path, text: &str) -> io::Result<u64> {
        // Others may write to the folder, so a link that is found there is not followed.
        let create = || File::options().write(true).create_new(true).mode(OWNER_AND_GROUP).open(draft);
        let mut file = create().or_else(|_| fs::create_dir_all(self.folder()).and_then(|()| create()))?;
        // The umask may have shut the group out. A bucket that is mounted has no modes to set.
        _ = file.set_permissions(Permissions::from_mode(OWNER_AND_GROUP));
        file.write_all(text.as_bytes())?;
        Ok(file.metadata()?.ino())
    }
}

fn whole_file(kind: i32) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 }
}

fn take_lock(path: &Path) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .append(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)?;
    // Some file systems have no locks. A stopped process then looks like one that is gone.
    _ = fcntl(&file, FcntlArg::F_SETLK(&whole_file(libc::F_RDLCK)));
    Ok(file)
}

/// Whether another process keeps this record. For a moment around each write it seems not to.
pub fn has_writer(record: &File) -> bool {
    let mut lock = whole_file(libc::F_WRLCK);
    fcntl(record, FcntlArg::F_GETLK(&mut lock)).is_ok() && i32::from(lock.l_type) != libc::F_UNLCK
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::journal::Level;

    #[test]
    fn events_are_added_once_to_each_record() {
        let folder = tempfile::tempdir().unwrap();
        let mut file = RecordFile::new(folder.path().join("rank.braid"));
        let loss = |at_ms| Event::new(at_ms, Level::Loss, "sending to gpu-1");
        for _ in 0..2 {
            file.replace(&Record { events: vec![loss(1)], ..Record::default() }).unwrap();
            [&[][..], &[loss(2), loss(3)], &[loss(4)]].into_iter().for_each(|events| file.append(events));
            let read: Record = fs::read_to_string(&file.path).unwrap().parse().unwrap();
            assert_eq!(read.events, [1, 2, 3].map(loss));
        }
    }
}
