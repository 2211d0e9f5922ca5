//! Wall and CPU time of a stretch of work.

use std::time::{Duration, Instant};

use anyhow::Result;
use nix::time::ClockId;
use serde::{Deserialize, Serialize};

pub struct Meter {
    wall: Instant,
    cpu: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct Reading {
    pub seconds: f64,
    /// Of all the rank's threads, in user and kernel mode.
    cpu_seconds: f64,
    sent_bytes: f64,
}

fn cpu_time() -> Result<Duration> {
    Ok(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?.into())
}

impl Meter {
    pub fn start() -> Result<Self> {
        Ok(Self { cpu: cpu_time()?, wall: Instant::now() })
    }

    pub fn stop(self, sent_bytes: f64) -> Result<Reading> {
        let seconds = self.wall.elapsed().as_secs_f64();
        Ok(Reading { seconds, cpu_seconds: (cpu_time()? - self.cpu).as_secs_f64(), sent_bytes })
    }
}

/// What all ranks spent on sending and receiving one gigabyte, if any byte was sent.
pub fn cpu_seconds_per_gb<'a>(readings: impl Iterator<Item = &'a Reading>) -> Option<f64> {
    let (cpu, bytes) =
        readings.fold((0.0, 0.0), |sum, one| (sum.0 + one.cpu_seconds, sum.1 + one.sent_bytes));
    (bytes > 0.0).then(|| cpu / bytes * 1e9)
}
