//! Gives each rank more cores than the machine has, by a slowed clock. `cores.c` does the work.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use clap::value_parser;
use nccl_net_braid::host;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cores.so"));
/// With less, the cost of a thread's sleeps begins to show in the results.
const LEAST_DILATION: u32 = 48;
/// Busy ranks may use a half of the real cores. The rest is for their sleeps and the emulator's switch.
const REAL_SHARE_DIVISOR: usize = 2;
/// As many as a large GPU host has for all of its ranks.
const MAX_CORES: i64 = 256;

#[derive(clap::Args)]
#[command(next_help_heading = "Many cores")]
#[group(id = "many-cores")]
pub struct Flags {
    /// Give each rank this many cores by slowing its clock; times and rates are then that clock's
    #[arg(long, global = true, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_CORES))]
    pub cores: Option<u16>,
    /// The percentage of the time in which a thread has only a third of its core, as beside data loaders
    #[arg(long, global = true, default_value_t = 0, value_name = "PERCENT", value_parser = value_parser!(u8).range(..=100))]
    pub busy: u8,
}

#[derive(Clone, Copy)]
pub struct SlowedClock {
    cores: u16,
    busy_percent: u8,
    /// How many times slower it runs.
    pub dilation: u32,
}

pub fn real_cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

impl Flags {
    pub fn clock(&self, ranks: usize) -> Option<SlowedClock> {
        let cores = self.cores?;
        let needed = (ranks * usize::from(cores) * REAL_SHARE_DIVISOR).div_ceil(real_cores());
        Some(SlowedClock { cores, busy_percent: self.busy, dilation: LEAST_DILATION.max(needed as u32) })
    }
}

impl SlowedClock {
    pub fn describe(self) -> String {
        let busy =
            if self.busy_percent > 0 { format!(", {}% busy", self.busy_percent) } else { String::new() };
        format!("{} cores a rank emulated by a slowed clock{busy}", self.cores)
    }

    pub fn start(self) -> Result<Running> {
        // In memory, since /tmp may forbid running code.
        let mut library = host::memory_file("cores.so")?;
        library.write_all(LIBRARY).context("cannot unpack the slowed clock")?;
        let (allowed, over) = (sched_getaffinity(Pid::from_raw(0))?, Arc::new(AtomicBool::new(false)));
        // Under a quota, spinning would use up the ranks' time.
        let cpus: Vec<_> = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
        let has_quota = real_cores() < cpus.len();
        let spin = |cpu| {
            let over = over.clone();
            thread::spawn(move || keep_awake(cpu, &over))
        };
        let spinners = if has_quota { Vec::new() } else { cpus.into_iter().map(spin).collect() };
        Ok(Running { clock: self, library, over, spinners })
    }
}

/// The real cores mostly idle, and a virtual machine's idle core loses its caches. So something spins on
/// each, at a priority that gives way to anything else.
fn keep_awake(cpu: usize, over: &AtomicBool) {
    let mut only = CpuSet::new();
    let is_bound = only.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &only)).is_ok();
    // SAFETY: it reads the one structure, and changes only this thread.
    let gives_way =
        unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &libc::sched_param { sched_priority: 0 }) }
            == 0;
    while is_bound && gives_way && !over.load(Relaxed) {
        std::hint::spin_loop();
    }
}

/// What the supervisor holds while its ranks run on a slowed clock.
pub struct Running {
    clock: SlowedClock,
    library: File,
    over: Arc<AtomicBool>,
    spinners: Vec<JoinHandle<()>>,
}

impl Running {
    pub fn apply(&self, command: &mut Command) {
        let SlowedClock { cores, busy_percent, dilation } = self.clock;
        let others = std::env::var("LD_PRELOAD").unwrap_or_default();
        command
            .env(
                "LD_PRELOAD",
                format!("/proc/{}/fd/{} {others}", std::process::id(), self.library.as_raw_fd()),
            )
            .env("CLOCK_CORES", cores.to_string())
            .env("CLOCK_DILATION", dilation.to_string())
            .env("CLOCK_BUSY", busy_percent.to_string())
            .env("CLOCK_FREE_SETUP", "1");
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.over.store(true, Relaxed);
        self.spinners.drain(..).for_each(|spinner| _ = spinner.join());
    }
}

/// Ends a rank's set-up, which runs at the machine's own speed. It fails unless `cores.c` was loaded, since
/// the loader only warns of that, and the results would then bear a false label.
pub fn start_charging() -> Result<()> {
    let program = libloading::os::unix::Library::this();
    // SAFETY: that is the function's signature in cores.c, and it only sets a flag.
    unsafe {
        program
            .get::<unsafe extern "C" fn()>("slowed_clock_start_charging")
            .context("the slowed clock was not loaded")?();
    }
    Ok(())
}
