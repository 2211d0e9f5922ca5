//! `braid completions` and `braid man`, both made from the command's own definition.

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(clap::Args)]
pub struct ManArgs {
    /// Where to write braid.1, and a page for each subcommand
    folder: PathBuf,
}

/// A shell would offer the hidden subcommands too.
fn public(command: clap::Command) -> clap::Command {
    let visible = command.get_subcommands().filter(|it| !it.is_hide_set()).cloned();
    let about = command.get_about().cloned().unwrap_or_default();
    let examples = command.get_after_help().cloned().unwrap_or_default();
    clap::Command::new("braid")
        .version(nccl_net_braid::VERSION)
        .about(about)
        .after_help(examples)
        .subcommands(visible)
}

pub fn completions(args: CompletionsArgs, command: clap::Command) -> Result<ExitCode> {
    // The generator panics if its reader has gone.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut public(command), "braid", &mut script);
    match std::io::stdout().write_all(&script) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

pub fn man(ManArgs { folder }: ManArgs, command: clap::Command) -> Result<ExitCode> {
    std::fs::create_dir_all(&folder)
        .and_then(|()| clap_mangen::generate_to(public(command), &folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
