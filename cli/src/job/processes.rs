//! The ranks that this process starts. None outlives it, however it ends.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;

/// After one rank fails, the others get this long to say why and leave by themselves.
const GRACE: Duration = Duration::from_secs(2);
/// Rare enough not to disturb ranks that share this process's cores.
const POLL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Processes {
    running: Vec<(usize, Child)>,
}

impl Processes {
    /// Call this from the main thread: the kernel ties the rank's life to the calling thread's.
    pub fn start(&mut self, rank: usize, mut command: Command) -> Result<()> {
        let parent = nix::unistd::getpid();
        let die_with_parent = move || {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            if nix::unistd::getppid() == parent { Ok(()) } else { Err(nix::Error::ESRCH.into()) }
        };
        // SAFETY: the closure makes two system calls and allocates nothing.
        let child = unsafe { command.pre_exec(die_with_parent) }.spawn();
        self.running.push((rank, child.with_context(|| format!("cannot start rank {rank}"))?));
        Ok(())
    }

    /// Returns whether all ranks succeeded. One that failed has said why, unless a signal ended it.
    pub fn wait(mut self) -> Result<bool> {
        let (mut failed_at, mut killed) = (None, None);
        while !self.running.is_empty() && failed_at.is_none_or(|at: Instant| at.elapsed() < GRACE) {
            std::thread::sleep(POLL);
            for index in (0..self.running.len()).rev() {
                let Some(status) = self.running[index].1.try_wait()? else { continue };
                let (rank, _) = self.running.swap_remove(index);
                if !status.success() {
                    failed_at.get_or_insert_with(Instant::now);
                }
                killed = killed.or(status.signal().map(|_| (rank, status)));
            }
        }
        if let Some((rank, status)) = killed {
            bail!("rank {rank} was ended by {status}");
        }
        Ok(failed_at.is_none())
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for (_, child) in &mut self.running {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
