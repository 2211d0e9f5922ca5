//! `braid top`, `metrics` and `postmortem`: views of the counters that jobs publish and record.

pub mod metrics;
pub mod postmortem;
pub mod top;

mod departure;
mod exposition;
mod folder;
mod history;
mod hosts;
mod jobs;
mod keyboard;
mod processes;
mod publisher;
mod records;
mod remote;
mod server;
mod sharing;
mod table;
mod verdict;
mod view;

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use nccl_net_braid::config;

/// Jobs publish once a second, so looking more often shows nothing new.
const INTERVAL_SECONDS: std::ops::RangeInclusive<f64> = 1.0..=3600.0;

/// Where the running processes are found.
#[derive(clap::Args)]
struct Selection {
    /// Only these processes [default: all that use Braid]
    #[arg(long = "pid", short, value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    /// Read the records that running processes keep in this NCCL_BRAID_RECORD_DIR, in place of /proc
    #[arg(long, value_name = "FOLDER", conflicts_with = "pids")]
    dir: Option<PathBuf>,
}

impl Selection {
    /// Refuses a folder that was mistyped. One that goes missing later only makes a scan blind.
    fn check(&self) -> Result<()> {
        self.dir.as_deref().map_or(Ok(()), folder::check)
    }

    fn scan(&self) -> Result<publisher::Scan> {
        self.dir.as_deref().map_or_else(|| processes::scan(&self.pids), |dir| Ok(folder::scan(dir)))
    }
}

fn interval(text: &str) -> Result<Duration, String> {
    config::duration(text)
        .filter(|time| INTERVAL_SECONDS.contains(&time.as_secs_f64()))
        .ok_or_else(|| format!("expected {} to {} seconds", INTERVAL_SECONDS.start(), INTERVAL_SECONDS.end()))
}

/// Returns whether anyone is still reading.
fn print(text: &str) -> std::io::Result<bool> {
    let mut stdout = std::io::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
