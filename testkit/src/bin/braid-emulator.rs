//! The emulator as a program, for the referee.

use std::io::{stdin, stdout};
use std::num::NonZeroU32;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use braid_testkit::network::{Emulator, Host, PRESETS, Preset, Profile, control};
use serde_json::json;

const USAGE: &str = "usage:
  braid-emulator show NETWORKS [FIELD=VALUE...]   describe `all`, `fabrics` or a comma-separated list
  braid-emulator run NETWORK HOSTS LOW-HIGH [FIELD=VALUE...]
      make the hosts, and obey standard input until it ends; resets hit only those ports
A last change of dilation=N gives the real network for ranks whose clock runs N times slower.";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match &arguments[..] {
        [verb, names, changes @ ..] if verb == "show" => show(names, changes),
        [verb, name, count, ports, changes @ ..] if verb == "run" => run(name, count, ports, changes),
        _ => Err(anyhow::anyhow!(USAGE)),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn profile(name: &str, changes: &[String]) -> Result<Profile> {
    let preset = &Preset::named(name)?.profile;
    let profile =
        match changes.split_last().and_then(|(last, rest)| Some((last.strip_prefix("dilation=")?, rest))) {
            Some((dilation, rest)) => preset.changed(rest)?.dilated(dilation.parse::<NonZeroU32>()?.get())?,
            None => preset.changed(changes)?,
        };
    if let Err(error) = profile.validate(2) {
        bail!("{name}: {error}");
    }
    Ok(profile)
}

fn show(names: &str, changes: &[String]) -> Result<()> {
    let in_group = |preset: &&Preset| names == "all" || preset.profile.has_switch();
    let names: Vec<_> = match names {
        "all" | "fabrics" => PRESETS.iter().filter(in_group).map(|preset| preset.name).collect(),
        list => list.split(',').collect(),
    };
    let profiles = names.into_iter().map(|name| Ok((name, profile(name, changes)?)));
    println!("{}", json!(profiles.collect::<Result<Vec<_>>>()?));
    Ok(())
}

fn run(name: &str, count: &str, ports: &str, changes: &[String]) -> Result<()> {
    let (low, high) = ports.split_once('-').context(USAGE)?;
    let mut emulator = Emulator::new(profile(name, changes)?, count.parse()?, None)?;
    emulator.reset_ports = low.parse()?..=high.parse()?;
    let hosts: Vec<_> = emulator.hosts().iter().map(Host::path).collect();
    println!("{}", json!({ "hosts": hosts, "interfaces": emulator.interfaces() }));
    control::serve(&emulator, stdin().lock(), stdout())
}
