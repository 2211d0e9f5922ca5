//! The one program of the installer image.

#![forbid(unsafe_code)]

mod default_plugin;
mod files;
mod node;
mod records;
mod taint;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use clap::{Args, Parser};
use nix::sys::signal::{SigSet, Signal};

use default_plugin::Taken;
use node::{Node, Wanted};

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
        /// Leave the links as they are, so that only jobs that pin this release get it
        #[arg(long, conflicts_with = "default")]
        beside: bool,
    },
    /// Remove every release and what else `install` made, and nothing else
    Uninstall {
        #[command(flatten)]
        target: Target,
    },
    /// Let every job write its records to FOLDER, and only one user read and prune them all
    ShareRecords {
        folder: PathBuf,
        /// That user, and the group of the same number
        #[arg(long, value_name = "ID")]
        owner: u32,
    },
    /// Write the records in FOLDER to standard output, as a tar archive
    PackRecords { folder: PathBuf },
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
    let outcome = match Command::parse() {
        Command::Install { target, beside: true, .. } => run(target, Wanted::Beside),
        Command::Install { target, default, .. } => run(target, Wanted::Current { default }),
        Command::Uninstall { target } => run(target, Wanted::Absent),
        Command::ShareRecords { folder, owner } => records::share(&folder, owner),
        Command::PackRecords { folder } => records::pack(&folder, std::io::stdout().lock()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("braid-installer: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(mut target: Target, wanted: Wanted) -> Result<()> {
    let mut payload = env::current_exe().context("cannot find this program's folder")?;
    payload.pop();
    let node = Node::new(payload, target.root)?;
    if target.check {
        return node.check(&wanted);
    }
    let stays = target.keep;
    let mut work = move || {
        let applied = node.apply(&wanted);
        // A node whose default is another plugin has Braid too, and must not be kept from its jobs.
        if applied.as_ref().err().is_none_or(|error| error.is::<Taken>()) {
            until_done(&mut target.untaint, taint::remove)?;
        }
        applied
    };
    if stays { keep(work) } else { work() }
}

/// A node gets the taint only as it joins, so after one success the API server is not asked again.
fn until_done(node: &mut Option<String>, untaint: impl FnOnce(&str) -> Result<()>) -> Result<()> {
    node.as_deref().map_or(Ok(()), untaint)?;
    *node = None;
    Ok(())
}

/// A failure is logged and tried again. Until the files are right, the pod's probe fails.
fn keep(mut work: impl FnMut() -> Result<()> + Send + 'static) -> Result<()> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_server_is_asked_until_it_has_agreed_once() {
        let (mut node, mut requests) = (Some("gpu-1".to_owned()), 0);
        for is_up in [false, true, true, false] {
            let _ = until_done(&mut node, |_| {
                requests += 1;
                is_up.then_some(()).context("it is down")
            });
        }
        assert_eq!(requests, 2);
    }
}
