//! The one program of the installer image.

#![forbid(unsafe_code)]

mod node;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use clap::{Args, Parser};
use nix::sys::signal::{SigSet, Signal};

use node::{Node, Wanted};

/// A driver upgrade may rewrite the folder. Looking costs a read of a few cached megabytes.
const REPAIR_PERIOD: Duration = Duration::from_secs(30);

/// Puts the Braid NCCL plugin on a Kubernetes node or in a pod's volume.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Put libnccl-net-braid.so and braid in ROOT/braid, leaving running jobs their old copy
    Install {
        #[command(flatten)]
        target: Target,
        /// Also link ROOT/lib64/libnccl-net.so to it, unless another plugin has that name
        #[arg(long)]
        default: bool,
    },
    /// Remove what `install` made, and nothing else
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
}

fn main() -> ExitCode {
    let (target, wanted) = match Command::parse() {
        Command::Install { target, default: false } => (target, Wanted::Installed),
        Command::Install { target, default: true } => (target, Wanted::Default),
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
        node.check(wanted)
    } else if target.keep {
        keep(node, wanted)
    } else {
        node.apply(wanted)
    }
}

/// A failure is logged and tried again, and meanwhile shows as a pod that is not ready.
fn keep(node: Node, wanted: Wanted) -> Result<()> {
    // A container's first process never gets a signal that it neither handles nor blocks.
    let stop = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    stop.thread_block()?;
    thread::spawn(move || {
        loop {
            if let Err(error) = node.apply(wanted) {
                eprintln!("braid-installer: {error:#}");
            }
            thread::sleep(REPAIR_PERIOD);
        }
    });
    stop.wait()?;
    Ok(())
}
