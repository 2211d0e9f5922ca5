//! `braid run` and `braid env`: the variables that make NCCL use Braid.

pub mod libnccl;
pub mod library;
pub mod rules;
pub mod variables;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Result;

use libnccl::Release;
use rules::Rules;
pub use variables::{NET, NET_PLUGIN, TRANSPORT};
use variables::{Variable, Variables};

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
/// The one transport that every NCCL has and every host can run.
const FALLBACK: &str = "Socket";

/// A shell's statuses for a command that is missing, and for one that cannot be started.
const NOT_FOUND: u8 = 127;
const NOT_RUNNABLE: u8 = 126;

#[derive(clap::Args)]
pub struct Target {
    /// Braid's library, or its folder [default: the one installed with this command]
    #[arg(long, value_name = "PATH")]
    pub plugin: Option<PathBuf>,
    /// The job's release of NCCL, whose rules for variables and files apply [default: the one found here]
    #[arg(long, value_name = "RELEASE", value_parser = libnccl::parse_release)]
    nccl: Option<Release>,
}

impl Target {
    pub fn releases(&self) -> Vec<Release> {
        self.nccl.map_or_else(libnccl::releases, |release| vec![release])
    }
}

#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    target: Target,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct EnvArgs {
    #[command(flatten)]
    target: Target,
    /// Print unquoted NAME=VALUE lines, as an env file takes them
    #[arg(long)]
    plain: bool,
}

/// A variable to set or, with no value, to remove.
type Change = (&'static str, Option<OsString>);

/// Becomes the command, so that its signals, streams and status need no forwarding.
pub fn run(args: RunArgs) -> Result<ExitCode> {
    let program = &args.command[0];
    let mut command = Command::new(program);
    for (name, value) in changes(&args.target, true)? {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let error = command.args(&args.command[1..]).exec();
    let hint = if program.as_bytes().contains(&b'=') { "; put variables before `braid run`" } else { "" };
    eprintln!("braid: cannot run {program:?}: {error}{hint}");
    Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_RUNNABLE }.into())
}

pub fn env(args: EnvArgs) -> Result<ExitCode> {
    let mut text = Vec::new();
    for (name, value) in changes(&args.target, !args.plain)? {
        let name = name.as_bytes();
        text.extend(match (value, args.plain) {
            (Some(value), true) => [name, b"=", value.as_bytes(), b"\n"].concat(),
            (Some(value), false) => {
                [b"export ", name, b"=", shlex::bytes::try_quote(value.as_bytes())?.as_ref(), b"\n"].concat()
            }
            (None, true) => continue,
            (None, false) => [b"unset ", name, b"\n"].concat(),
        });
    }
    std::io::stdout().write_all(&text)?;
    Ok(ExitCode::SUCCESS)
}

/// With Braid off, an `NCCL_NET` that asks for it would fail the job. One in a file can only be
/// overridden, and not with an empty value, which to NCCL is the name of a transport.
fn without_braid(variables: &Variables, switch: &Variable, can_unset: bool) -> Option<Change> {
    let is_unsettable = can_unset && !variables.in_files(NET).is_some_and(Variable::names_braid);
    match variables.get(NET).filter(|net| net.names_braid()) {
        Some(net) if !is_unsettable => {
            eprintln!(
                "braid: switched off by {switch}, so {NET}={FALLBACK} overrides {net}; for RDMA, set {NET}=IB"
            );
            Some((NET, Some(FALLBACK.into())))
        }
        net => {
            eprintln!("braid: switched off by {switch}, so NCCL will choose another transport");
            net.map(|_| (NET, None))
        }
    }
}

fn changes(target: &Target, can_unset: bool) -> Result<Vec<Change>> {
    let releases = target.releases();
    let variables = Variables::read_by(Rules(releases.last().copied()));
    // The plugin says so too, but only under NCCL_DEBUG.
    variables.load().warnings.iter().for_each(|warning| eprintln!("braid: warning: {warning}"));
    if let Some(switch) = variables.off_switch() {
        return Ok(Vec::from_iter(without_braid(&variables, switch, can_unset)));
    }
    let library = library::find(target.plugin.as_deref())?;
    // A path outlasts a script that replaces LD_LIBRARY_PATH. NCCL would split it at a comma.
    let takes_path = !releases.is_empty()
        && releases.into_iter().all(|release| Rules(Some(release)).takes_path())
        && !library.as_os_str().as_bytes().contains(&b',');
    let mut changes = vec![(NET, Some(TRANSPORT.into()))];
    match library::searchable_folder(&library) {
        Ok(folder) => changes.extend([
            (NET_PLUGIN, Some(if takes_path { library.into() } else { library::SUFFIX.into() })),
            (LIBRARY_PATH, Some(put_first(&folder, std::env::var_os(LIBRARY_PATH).unwrap_or_default())?)),
        ]),
        Err(error) => {
            eprintln!(
                "braid: naming the library by its path, which needs NCCL 2.21 or later, and not 2.27.3: {error:#}"
            );
            changes.push((NET_PLUGIN, Some(library.into())));
        }
    }
    if let Some(other) = variables.get(NET).filter(|_| !variables.demands_braid()) {
        eprintln!("braid: overriding {other}");
    }
    Ok(changes)
}

/// Never adds an empty entry, which the loader would take for the working directory.
fn put_first(folder: &Path, list: OsString) -> Result<OsString> {
    let others = std::env::split_paths(&list).filter(|entry| !list.is_empty() && entry != folder);
    Ok(std::env::join_paths([folder.to_owned()].into_iter().chain(others))?)
}
