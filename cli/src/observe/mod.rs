//! `braid top` and `braid metrics`: two views of the counters that running jobs publish.

pub mod metrics;
pub mod top;

mod exposition;
mod processes;
mod server;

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
