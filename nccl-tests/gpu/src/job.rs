//! Starts the ranks of one case, and ends them all if one fails or hangs.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use braid_testkit::process::Ranks;
use tempfile::TempDir;

use crate::case::{Case, Condition};

/// Ranks that share a GPU take turns on it, so a healthy case can be slow.
const DEADLINE: Duration = Duration::from_secs(300);

pub struct Launcher {
    plugin: PathBuf,
    ranks: u32,
    /// cudarc opens libnccl.so and never libnccl.so.2, the only name in NVIDIA's wheels and runtime images.
    nccl_alias: TempDir,
}

impl Launcher {
    pub fn new(plugin: PathBuf, nccl: &Path, ranks: u32) -> Result<Self> {
        let nccl_alias = TempDir::new()?;
        symlink(nccl, nccl_alias.path().join("libnccl.so"))?;
        Ok(Self { plugin, ranks, nccl_alias })
    }

    pub fn run(&self, case: &Case) -> Result<String> {
        let folder = TempDir::with_prefix("braid-gpu-test-")?;
        self.run_in(case, folder.path()).with_context(|| format!("logs are in {:?}", folder.keep()))
    }

    fn run_in(&self, case: &Case, folder: &Path) -> Result<String> {
        let mut ranks = Ranks::default();
        for rank in 0..self.ranks {
            ranks.start(rank as usize, self.command(case, rank, folder)?)?;
        }
        let failed = ranks.wait(Some(DEADLINE));
        let outcome = failed.and_then(|rank| rank.map_or(Ok(()), |rank| Err(anyhow!("rank {rank} failed"))));
        let text = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        let logs: Vec<_> = (0..self.ranks).map(|rank| log_files(folder, rank).map(text).concat()).collect();
        if outcome.is_err() {
            let complaints = logs.iter().flat_map(|log| log.lines());
            complaints
                .filter(|l| l.contains("NCCL WARN") || l.starts_with("FAILED"))
                .for_each(|l| println!("{l}"));
        }
        outcome.and_then(|()| case.confirm(&logs))
    }

    fn command(&self, case: &Case, rank: u32, folder: &Path) -> Result<Command> {
        let mut library_path = OsString::from(self.nccl_alias.path());
        if let Some(inherited) = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
            library_path.extend([":".into(), inherited]);
        }
        let [nccl_log, output] = log_files(folder, rank);
        let output = File::create(output)?;
        let mut command = Command::new(env::current_exe()?);
        command
            .stdout(output.try_clone()?)
            .stderr(output)
            .args([format!("--rank={rank}"), format!("--ranks={}", self.ranks)])
            .args((case.condition == Condition::Resets).then_some("--reset-flows"))
            .arg("--folder")
            .arg(folder)
            .env("LD_LIBRARY_PATH", library_path)
            .env("NCCL_HOSTID", format!("host{rank}"))
            .env("NCCL_SOCKET_IFNAME", "lo")
            // Otherwise ranks of one NVLink domain would bypass the network, whatever their hosts.
            .env("NCCL_MNNVL_ENABLE", "0")
            .env("NCCL_NET", "Braid")
            .env("NCCL_NET_PLUGIN", &self.plugin)
            .env("NCCL_DEBUG", "INFO")
            .env("NCCL_DEBUG_SUBSYS", "INIT,NET,TUNING")
            .env("NCCL_DEBUG_FILE", nccl_log)
            .env_remove("NCCL_COMM_ID")
            .envs(case.environment());
        Ok(command)
    }
}

/// NCCL buffers what it logs to stdout, and a killed rank would lose it; a file of its own gets whole lines.
fn log_files(folder: &Path, rank: u32) -> [PathBuf; 2] {
    ["nccl.log", "log"].map(|kind| folder.join(format!("rank{rank}.{kind}")))
}
