//! Notes the moment at which another rank of this host ends.
//!
//! On a host with several GPUs most ranks have no comm, so no peer sees one of them die. The first
//! sockets to close would be those of whichever rank the launcher ends next, on any host.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::sys;
use crate::telemetry::journal::{self, Level};
use crate::telemetry::origin::network_namespace;

const THREAD_NAME: &str = "braid-watch";
/// A job's ranks start together, so the time between searches doubles from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// Each costs a descriptor. This is twice the GPUs of a large host.
const MOST_WATCHED: usize = 16;

/// The text of the loss that is noted for a process.
pub fn loss_of_process(pid: u32) -> String {
    format!("process {pid} of this host")
}

/// The job needs none of this, so nothing is said where a thread, /proc or Linux 5.3 is lacking.
pub(super) fn watch() {
    let (mut watched, mut pause) = (BTreeMap::new(), FIRST_PAUSE);
    _ = sys::thread::spawn(THREAD_NAME.into(), move || {
        let ended = wait_for_ends(&watched, pause);
        for pid in &ended {
            watched.remove(pid);
            journal::note(Level::Loss, &loss_of_process(*pid));
        }
        // A search takes milliseconds, in which the next end would be noted late.
        if ended.is_empty() {
            pause = LONGEST_PAUSE.min(2 * pause);
            let own = network_namespace("self");
            // A process that hides its namespace may still be on this host.
            let is_here = |pid: u32| network_namespace(&pid.to_string()).is_none_or(|it| Some(it) == own);
            for pid in processes().filter(|&pid| pid != std::process::id()) {
                if watched.len() < MOST_WATCHED && !watched.contains_key(&pid) && is_here(pid) && is_rank(pid)
                {
                    watched.extend(open_process(pid).map(|process| (pid, process)));
                }
            }
        }
        true
    });
}

fn wait_for_ends(watched: &BTreeMap<u32, OwnedFd>, limit: Duration) -> Vec<u32> {
    let mut ends: Vec<_> = watched.values().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)).collect();
    if poll(&mut ends, PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX)).is_err() {
        std::thread::sleep(limit);
    }
    watched.keys().zip(ends).filter(|(_, end)| end.any() == Some(true)).map(|(&pid, _)| pid).collect()
}

fn processes() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// It is known by its own thread of this name. The folder would tell too, but thousands of ranks may share that.
fn is_rank(pid: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads
        .flat_map(|thread| fs::read_to_string(thread.path().join("comm")))
        .any(|name| name.trim_end() == THREAD_NAME)
}

fn open_process(pid: u32) -> Option<OwnedFd> {
    // SAFETY: the call takes only numbers. glibc has a wrapper for it only from 2.36.
    let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
