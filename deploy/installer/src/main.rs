//! The one program of the installer image.

#![forbid(unsafe_code)]

mod default_plugin;
mod files;
mod node;
mod taint;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use clap::{Args, Parser};
use nix::sys::signal::{SigSet, Signal};

use default_plugin::Taken;
use node::{Node, VERSION, Wanted};

/// A driver upgrade may rewrite the folder. Looking costs a read of a few cached megabytes.
const REPAIR_PERIOD: Duration = Duration::from_secs(30);

/// Puts the Braid NCCL plugin on a Kubernetes node or in a pod's volume.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Put this image's release in ROOT/braid/releases, and link to it from ROOT/braid
    Install {
        #[command(flatten)]
        target: Target,
        /// Also copy the library to ROOT/lib64/libnccl-net.so, unless another plugin has that name
        #[arg(long)]
        default: bool,
        /// Link to this release instead, which must be on the node
        #[arg(long = "use", value_name = "VERSION", default_value = VERSION)]
        version: String,
        /// Leave the links as they are, so that only jobs that pin this release get it
        #[arg(long, conflicts_with_all = ["default", "version"])]
        beside: bool,
    },
    /// Remove every release and what else `install` made, and nothing else
    Uninstall {
        #[command(flatten)]
        target: Target,
    },
}

#[derive(Args)]
struct Target {
    /// An existing folder; on GKE, the one that GPU pods see as /usr/local/nvidia
    root: PathBuf,
    /// Stay, and repair the folder if it changes, until SIGTERM
    #[arg(long)]
    keep: bool,
    /// Change nothing, and fail unless the work is already done
    #[arg(long, conflicts_with = "keep")]
    check: bool,
    /// Once the work is done, take Braid's start-up taint off this node
    #[arg(long, value_name = "NODE", conflicts_with = "check")]
    untaint: Option<String>,
}

fn main() -> ExitCode {
    let (target, wanted) = match Command::parse() {
        Command::Install { target, beside: true, .. } => (target, Wanted::Beside),
        Command::Install { target, version, default, .. } => {
            // Tags are written v0.3.0.
            (target, Wanted::Current { version: version.trim().trim_start_matches('v').into(), default })
        }
        Command::Uninstall { target } => (target, Wanted::Absent),
    };
    match run(target, wanted) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("braid-installer: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(target: Target, wanted: Wanted) -> Result<()> {
    let mut payload = env::current_exe().context("cannot find this program's folder")?;
    payload.pop();
    let node = Node::new(payload, target.root)?;
    if target.check {
        return node.check(&wanted);
    }
    let work = move || {
        let applied = node.apply(&wanted);
        // A node whose default is another plugin has Braid too, and must not be kept from its jobs.
        if applied.as_ref().err().is_none_or(|error| error.is::<Taken>())
            && let Some(name) = &target.untaint
        {
            taint::remove(name)?;
        }
        applied
    };
    if target.keep { keep(work) } else { work() }
}

/// A failure is logged and tried again. Until the files are right, the pod's probe fails.
fn keep(work: impl Fn() -> Result<()> + Send + 'static) -> Result<()> {
    // A container's first process never gets a signal that it neither handles nor blocks.
    let stop = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    stop.thread_block()?;
    thread::spawn(move || {
        loop {
            if let Err(error) = work() {
                eprintln!("braid-installer: {error:#}");
            }
            thread::sleep(REPAIR_PERIOD);
        }
    });
    stop.wait()?;
    Ok(())
}
