//! `braid top`, `metrics` and `postmortem`: views of the counters that jobs publish and record.

pub mod metrics;
pub mod postmortem;
pub mod top;

mod exposition;
mod history;
mod processes;
mod records;
mod remote;
mod server;
mod table;
mod verdict;

use std::io::{ErrorKind, Write};
use std::time::Duration;

/// Jobs publish once a second, so looking more often shows nothing new.
const INTERVAL_SECONDS: std::ops::RangeInclusive<f64> = 1.0..=3600.0;

#[derive(clap::Args)]
struct Selection {
    /// Only these processes [default: all that use Braid]
    #[arg(long = "pid", short, value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
}

fn interval(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().trim_end_matches(['s', 'S']).trim().parse().ok();
    seconds
        .filter(|seconds| INTERVAL_SECONDS.contains(seconds))
        .map(Duration::from_secs_f64)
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
