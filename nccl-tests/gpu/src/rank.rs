//! One rank: runs every collective at every size, and checks every element.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use cudarc::driver::CudaContext;
use cudarc::nccl::result as nccl;
use cudarc::nccl::sys::ncclUniqueId;

use crate::comm::{Comm, checked};
use crate::resets::Resetter;

/// Elements from each rank: one, ragged sizes around LL's and Simple's steps, and enough to go round
/// NCCL's 4 MiB buffers twice.
const COUNTS: [usize; 6] = [1, 255, 8_193, 131_071, (1 << 20) + 3, 1 << 22];
const ROUNDS: usize = 3;
/// The oldest release known to take an algorithm for each collective and to log its choice by name.
const OLDEST_NCCL: i32 = 22_600;

/// What the launcher tells the processes that it starts.
#[derive(Args)]
pub struct Role {
    #[arg(long, hide = true)]
    pub rank: Option<u32>,
    #[arg(long, hide = true, default_value = ".")]
    folder: PathBuf,
    #[arg(long, hide = true)]
    reset_flows: bool,
}

pub fn run(rank: u32, ranks: u32, role: &Role) -> Result<()> {
    let version = checked(nccl::get_nccl_version())?;
    ensure!(version >= OLDEST_NCCL, "this is NCCL {version}, and the test needs {OLDEST_NCCL} or later");
    let device = CudaContext::new(rank as usize % CudaContext::device_count()? as usize)?;
    let comm = Comm::join(&device, share_id(rank, &role.folder)?, rank, ranks)?;
    let resetter = role.reset_flows.then(Resetter::start);
    for (step, &count) in COUNTS.iter().cycle().take(ROUNDS * COUNTS.len()).enumerate() {
        check_collectives(&comm, rank as usize, ranks as usize, step, count)
            .with_context(|| format!("rank {rank}, step {step}, {count} elements"))?;
    }
    drop(resetter);
    comm.destroy()
}

fn share_id(rank: u32, folder: &Path) -> Result<ncclUniqueId> {
    let path = folder.join("id");
    if rank == 0 {
        let draft = folder.join("id.new");
        fs::write(&draft, checked(nccl::get_uniqueid())?.internal.map(|c| c.to_ne_bytes()[0]))?;
        fs::rename(draft, &path)?;
    }
    while !path.exists() {
        thread::sleep(Duration::from_millis(10));
    }
    let bytes: [u8; 128] = fs::read(path)?.as_slice().try_into()?;
    Ok(ncclUniqueId { internal: bytes.map(|byte| byte as _) })
}

fn check_collectives(comm: &Comm, rank: usize, ranks: usize, step: usize, count: usize) -> Result<()> {
    let input = |call, len| (0..len).map(|i| element(call, rank, i)).collect::<Vec<_>>();

    let call = 3 * step;
    let sum = |i| (0..ranks).map(|from| element(call, from, i)).fold(0, u32::wrapping_add);
    compare(&comm.all_reduce(&input(call, count))?, sum).context("all-reduce")?;

    let call = call + 1;
    let gathered = |i| element(call, i / count, i % count);
    compare(&comm.all_gather(&input(call, count))?, gathered).context("all-gather")?;

    let call = call + 1;
    let exchanged = |i| element(call, i / count, rank * count + i % count);
    compare(&comm.all_to_all(&input(call, ranks * count))?, exchanged).context("all-to-all")
}

/// Differs with each argument, so that stale, misplaced and repeated data all show.
fn element(call: usize, rank: usize, index: usize) -> u32 {
    let mixed =
        ((call as u64) << 48 | (rank as u64) << 40 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

fn compare(output: &[u32], expected: impl Fn(usize) -> u32) -> Result<()> {
    match output.iter().enumerate().find(|&(i, &value)| value != expected(i)) {
        Some((i, value)) => bail!("element {i} is {value:#x}, not {:#x}", expected(i)),
        None => Ok(()),
    }
}
