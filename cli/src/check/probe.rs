//! The steps that run a library's code. Each takes a process of its own, so that a damaged or
//! foreign library can neither crash the check nor answer to the name of the next one.

use std::ffi::{CStr, OsStr, OsString, c_char, c_void};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use nccl_net_braid::config::{INHERITED, TABLE};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Finding, limits};
use crate::launch::library::this_program;
use crate::launch::variables::Variables;
use crate::plugin::{Net, Source, Window};
use crate::size;

/// Every table that some NCCL since 2.13 asks for, and room for the next few.
const KNOWN_ABIS: std::ops::RangeInclusive<u32> = 4..=16;
/// A step takes well under a second, and this much only if packets are being dropped.
const PATIENCE: Duration = Duration::from_secs(15);
/// The plugin's background thread, and one to spare.
const THREADS_A_STEP: usize = 2;
/// NCCL's own ring of buffers, and messages that take the empty, eager and striped paths.
const WINDOW: Window = Window { slots: 8, slot_bytes: 1 << 20 };
const SIZES: [usize; 5] = [0, 8, 4099, 128 << 10, WINDOW.slot_bytes];
const MESSAGES: usize = 32 * SIZES.len();

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    transfer: bool,
    /// With none, it only tries whether a step has room to run.
    library: Option<OsString>,
}

#[derive(Serialize, Deserialize)]
pub struct Identity {
    /// Where the loader found it.
    pub path: OsString,
    pub transport: String,
    pub oldest_abi: u32,
    pub newest_abi: u32,
}

/// Why no step can run here, which must not be mistaken for a fault of the library.
pub(super) fn obstacle() -> Option<Finding> {
    let is_limit = |error: &anyhow::Error| {
        error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == ErrorKind::WouldBlock)
    };
    match ask(&mut step()) {
        Ok(THREADS_A_STEP..) => None,
        Err(error) if !is_limit(&error) => Some(Finding::skipped(
            format!("the check cannot try the plugin: {error:#}"),
            "run it where it may start itself again",
        )),
        _ => Some(Finding::skipped(
            "the check has no threads left to try the plugin with",
            limits::more_threads(),
        )),
    }
}

/// What the loader gives NCCL for this name or path.
pub fn identify(name: &OsStr) -> Result<Identity> {
    ask(step().arg("--").arg(name))
}

/// Sends checked messages through the library, with the job's settings but on loopback.
pub fn transfer(library: &Path, variables: &Variables) -> Result<String> {
    let names = TABLE.iter().map(|setting| setting.name).chain(INHERITED.iter().map(|it| it.name));
    ask(step()
        .args(["--transfer", "--"])
        .arg(library)
        .envs(names.filter_map(|name| Some((name, variables.value(name)?))))
        .envs([("NCCL_BRAID_ENABLE", "1"), ("NCCL_SOCKET_IFNAME", "=lo"), ("NCCL_IB_DISABLE", "1")])
        .env("NCCL_BRAID_RECORD_DIR", "off")
        .env_remove("NCCL_SOCKET_FAMILY")
        .env_remove("NCCL_DEBUG"))
}

fn step() -> Command {
    let mut command = Command::new(this_program());
    command.arg("probe");
    command
}

fn ask<T: DeserializeOwned>(command: &mut Command) -> Result<T> {
    let output = command.output().context("cannot start a process to try it in")?;
    // A foreign library may print as it loads.
    let stdout = String::from_utf8_lossy(&output.stdout);
    let answer = stdout.lines().rev().find_map(|line| serde_json::from_str::<Result<T, String>>(line).ok());
    let stderr = String::from_utf8_lossy(&output.stderr);
    let warning = stderr.lines().rev().find_map(|line| line.split_once("NET/Braid : "));
    match (answer, warning) {
        (Some(Ok(answer)), _) => Ok(answer),
        (Some(Err(error)), Some((_, warning))) => bail!("{error} ({warning})"),
        (Some(Err(error)), None) => bail!(error),
        _ if output.status.signal() == Some(libc::SIGALRM) => bail!("not done after {PATIENCE:?}"),
        _ => bail!("it crashed the process that loaded it ({})", output.status),
    }
}

/// The other end of [`ask`].
pub fn run(args: Args) -> Result<ExitCode> {
    fn answer(outcome: Result<impl Serialize>) -> Result<ExitCode> {
        println!("\n{}", serde_json::to_string(&outcome.map_err(|error| format!("{error:#}")))?);
        Ok(ExitCode::SUCCESS)
    }
    nix::unistd::alarm::set(PATIENCE.as_secs() as u32);
    match args.library {
        Some(library) if args.transfer => answer(exchange(library.into())),
        Some(library) => answer(open(&library)),
        None => answer(Ok(limits::spare_threads())),
    }
}

fn open(name: &OsStr) -> Result<Identity> {
    // SAFETY: NCCL would run the same code, and nothing else happens in this process.
    let opened = unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL) };
    // The loader's own words are the innermost cause.
    let library = opened.map_err(|error| anyhow::anyhow!("{}", anyhow::Error::new(error).root_cause()))?;
    let library = Box::leak(Box::new(library));
    let tables: Vec<_> = KNOWN_ABIS
        .filter_map(|abi| {
            // SAFETY: only the symbol's address is taken.
            let symbol = unsafe { library.get::<*const c_void>(format!("ncclNetPlugin_v{abi}")) };
            Some((abi, *symbol.ok()?))
        })
        .collect();
    let (Some(&(oldest_abi, _)), Some(&(newest_abi, table))) = (tables.first(), tables.last()) else {
        bail!("{} is not an NCCL net plugin", name.display());
    };
    // SAFETY: every table starts with its name. The loader keeps the strings of a `Dl_info`, for
    // which zero is a value.
    let (transport, path) = unsafe {
        let (transport, mut info) = (*table.cast::<*const c_char>(), std::mem::zeroed());
        ensure!(!transport.is_null() && libc::dladdr(table, &mut info) != 0, "its table has no name");
        (CStr::from_ptr(transport), CStr::from_ptr(info.dli_fname))
    };
    let (transport, path) = (transport.to_string_lossy().into(), OsStr::from_bytes(path.to_bytes()).into());
    Ok(Identity { path, transport, oldest_abi, newest_abi })
}

fn exchange(library: PathBuf) -> Result<String> {
    let net = Net::load(&Source::Library(library), None, None)?;
    let (mut listener, handle) = net.listen(0)?;
    let mut dialer = net.dial(0, handle)?;
    let (mut sender, mut receiver) = (None, None);
    let (mut sender, mut receiver) = loop {
        match (sender.or(dialer.poll(WINDOW)?), receiver.or(listener.poll(WINDOW)?)) {
            (Some(sender), Some(receiver)) => break (sender, receiver),
            halves => (sender, receiver) = halves,
        }
    };

    // Each message starts at its own place in the noise, so a stale or misplaced byte shows.
    let noise: Vec<u8> = (0..(WINDOW.slot_bytes + MESSAGES) as u64)
        .map(|at| (at.wrapping_mul(at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
        .collect();
    let content = |message: usize| &noise[message..][..SIZES[message % SIZES.len()]];
    let start = Instant::now();
    receiver.expect(MESSAGES);
    while receiver.released() < MESSAGES || !sender.is_idle() {
        let next = sender.submitted();
        if let Some(slot) = sender.vacant().filter(|_| next < MESSAGES) {
            slot[..content(next).len()].copy_from_slice(content(next));
            sender.submit(content(next).len());
        }
        sender.progress()?;
        receiver.progress()?;
        if let Some(arrived) = receiver.arrived() {
            ensure!(arrived == content(receiver.released()), "message {} arrived wrong", receiver.released());
            receiver.release();
        }
    }
    let bytes = size::rounded((0..MESSAGES).map(|message| content(message).len()).sum());
    Ok(format!("{MESSAGES} messages, {bytes} in {} ms, every byte right", start.elapsed().as_millis()))
}
