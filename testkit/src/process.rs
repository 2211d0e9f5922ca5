//! Child processes that do not outlive their parent, however it ends.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;

/// After one rank fails, the others get this long to say why and leave by themselves.
const GRACE: Duration = Duration::from_secs(2);
/// Rare enough not to disturb ranks that share this process's cores.
const POLL: Duration = Duration::from_millis(20);

/// A child that is killed when this is dropped, or when the thread that started it ends.
pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let parent = nix::unistd::getpid();
        let die_with_parent = move || {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            if nix::unistd::getppid() == parent { Ok(()) } else { Err(nix::Error::ESRCH.into()) }
        };
        // SAFETY: the closure makes two system calls and allocates nothing.
        unsafe { command.pre_exec(die_with_parent) }.spawn().map(Self)
    }

    /// Kills it unless it has ended already.
    pub fn end(&mut self) -> io::Result<ExitStatus> {
        self.0.kill()?;
        self.0.wait()
    }
}

impl Deref for Process {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for Process {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

/// The ranks of one job, which end together.
#[derive(Default)]
pub struct Ranks {
    running: Vec<(usize, Process)>,
}

impl Ranks {
    pub fn start(&mut self, rank: usize, mut command: Command) -> Result<()> {
        let process = Process::spawn(&mut command).with_context(|| format!("cannot start rank {rank}"))?;
        self.running.push((rank, process));
        Ok(())
    }

    /// Returns the first rank that failed, which has said why. One that a signal ended has not, so
    /// that is an error.
    pub fn wait(mut self, limit: Option<Duration>) -> Result<Option<usize>> {
        let (start, mut failed, mut killed) = (Instant::now(), None::<(usize, Instant)>, None);
        while !self.running.is_empty() && failed.is_none_or(|(_, at)| at.elapsed() < GRACE) {
            if let Some(limit) = limit.filter(|&limit| start.elapsed() > limit) {
                bail!("still running after {limit:?}");
            }
            std::thread::sleep(POLL);
            for index in (0..self.running.len()).rev() {
                let Some(status) = self.running[index].1.try_wait()? else { continue };
                let (rank, _) = self.running.swap_remove(index);
                if !status.success() {
                    failed.get_or_insert((rank, Instant::now()));
                }
                killed = killed.or(status.signal().map(|_| (rank, status)));
            }
        }
        if let Some((rank, status)) = killed {
            bail!("rank {rank} was ended by {status}");
        }
        Ok(failed.map(|(rank, _)| rank))
    }
}
