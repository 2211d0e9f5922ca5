//! The variables that Braid reads: their values, their sources, and the ones that miss their mark.

use std::fs::{File, read_to_string};

use nccl_net_braid::config::{INHERITED, Loaded, PREFIX, TABLE};
use nccl_net_braid::host::interfaces::{self, Choice, Interface};
use nccl_net_braid::host::nic::{self, Nic};

use super::Finding;
use crate::launch::variables::{CONF_FILE, Variable, Variables};
use crate::launch::{NET, NET_PLUGIN};

const IFNAME: &str = "NCCL_SOCKET_IFNAME";
/// NCCL reads these itself, and takes quotes and blanks for part of the value.
const READ_BY_NCCL: [&str; 5] = [NET, NET_PLUGIN, IFNAME, "NCCL_SOCKET_FAMILY", "NCCL_COMM_ID"];
/// A name this few edits from a setting's is taken for a misspelling of it.
const MOST_TYPOS: usize = 2;
/// Below this MTU, a link of [`FAST_LINK_MBIT`] spends most of its CPU on packets.
const JUMBO_MTU: u32 = 8000;
const FAST_LINK_MBIT: u32 = 25_000;

pub fn interfaces(variables: &Variables) -> Vec<Finding> {
    let choice = Choice::from_lookup(|name| variables.value(name));
    let all = interfaces::all().map_err(|error| format!("cannot list the interfaces: {error}"));
    let chosen = match all.and_then(|all| choice.select(&all)) {
        Ok(chosen) => chosen,
        Err(why) => {
            return vec![Finding::fault(why, format!("set {IFNAME} to a running interface, or unset it"))];
        }
    };
    let mut findings: Vec<_> = chosen.iter().map(describe).collect();
    if chosen.iter().all(|interface| interface.address.is_loopback()) {
        findings.push(Finding::note("no other host can reach loopback"));
    }
    if let Some(ignored) = variables.get(IFNAME).filter(|_| choice.ifname.is_none()) {
        let text = format!("{ignored} is ignored, as NCCL ignores a list of one character");
        findings.push(Finding::warning(text, "give more of the name"));
    }
    let rdma = nic::rdma_devices();
    if !rdma.is_empty() && variables.value("NCCL_IB_DISABLE").is_none_or(|value| value == "0") {
        findings.push(Finding::warning(
            format!(
                "NCCL prefers Braid to this host's RDMA devices ({}), which are probably faster",
                rdma.join(", ")
            ),
            "set NCCL_BRAID_ENABLE=0 to use them, or NCCL_IB_DISABLE=1 if they are not for NCCL",
        ));
    }
    findings
}

fn describe(interface: &Interface) -> Finding {
    let number = |file| {
        read_to_string(format!("/sys/class/net/{}/{file}", interface.device())).ok()?.trim().parse().ok()
    };
    let (speed, mtu): (Option<u32>, Option<u32>) = (number("speed"), number("mtu"));
    let nic = Nic::of(interface);
    let assumed = if speed == Some(nic.speed_mbit) { "" } else { " (assumed)" };
    let mut text = format!("{} {}, {} Mbit/s{assumed}", interface.name, interface.address, nic.speed_mbit);
    text.extend(mtu.map(|mtu| format!(", MTU {mtu}")));
    text.extend(nic.numa_node.map(|node| format!(", NUMA node {node}")));
    if nic.speed_mbit >= FAST_LINK_MBIT && mtu.is_some_and(|mtu| mtu < JUMBO_MTU) {
        Finding::warning(
            text,
            "small packets cost CPU at this speed: raise the MTU of the network and of every host on it",
        )
    } else {
        Finding::ok(text)
    }
}

pub fn examine(variables: &Variables, loaded: &Loaded) -> Vec<Finding> {
    let mut findings = Vec::new();
    for setting in TABLE {
        let refused =
            loaded.warnings.iter().any(|warning| warning.starts_with(&format!("{}=", setting.name)));
        findings.push(match variables.get(setting.name) {
            None => Finding::ok(format!("{}={} (default)", setting.name, setting.default)),
            Some(given) if refused => Finding::fault(
                format!("{given} is not valid, and is ignored"),
                format!("it accepts {}", setting.accepts),
            ),
            Some(given) => Finding::ok(given.to_string()),
        });
    }
    for (inherited, given) in INHERITED.iter().filter_map(|it| Some((it, variables.get(it.name)?))) {
        findings.push(match (loaded.not_needed.contains(&inherited.name), inherited.is_honoured()) {
            (false, _) => Finding::ok(format!("{given} is honoured. {}", inherited.meaning)),
            (true, true) => {
                Finding::note(format!("{given} has no effect with this value. {}", inherited.meaning))
            }
            (true, false) => Finding::note(format!("{given} is not needed. {}", inherited.meaning)),
        });
    }
    for given in READ_BY_NCCL.iter().filter_map(|name| variables.get(name)) {
        findings.push(match given.raw == given.value() {
            true => Finding::ok(given.to_string()),
            false => Finding::fault(
                format!("NCCL reads {} ({}) as {:?}", given.name, given.source, given.raw),
                "remove the quotes and blanks",
            ),
        });
    }
    if let Some(file) = variables.get(CONF_FILE) {
        findings.push(match File::open(&file.raw) {
            Ok(_) => {
                Finding::note(format!("{file} is read by NCCL 2.23 and later, in place of ~/.nccl.conf"))
            }
            Err(error) => Finding::fault(format!("{file} cannot be read: {error}"), "correct the path"),
        });
    }
    findings.extend(variables.all().filter_map(stray));
    findings
}

/// A variable that looks meant for Braid, but that nothing reads.
fn stray(variable: &Variable) -> Option<Finding> {
    let Variable { name, source, .. } = variable;
    let settings = || TABLE.iter().map(|setting| setting.name);
    let known = || settings().chain(INHERITED.iter().map(|it| it.name)).chain(READ_BY_NCCL);
    if known().any(|known| known == name) {
        return None;
    }
    let word = name.trim_start_matches('\u{feff}').split_whitespace().last()?.to_ascii_uppercase();
    if let Some(meant) = known().find(|known| *known == word) {
        return Some(Finding::fault(
            format!("{name:?} ({source}) does not set {meant}"),
            format!("write {meant}=VALUE, with nothing before the name or the ="),
        ));
    }
    let typos = |known: &&str| {
        let without_nccl = known.trim_start_matches("NCCL_");
        strsim::osa_distance(&word, known).min(strsim::osa_distance(&word, without_nccl))
    };
    let nearest = settings().min_by_key(typos)?;
    if typos(&nearest) <= MOST_TYPOS {
        Some(Finding::fault(
            format!("{name} ({source}) is not a setting"),
            format!("did you mean {nearest}?"),
        ))
    } else {
        let text = format!("{name} ({source}) is not a setting of this version");
        word.starts_with(PREFIX).then(|| Finding::warning(text, "remove it, or use one of the names above"))
    }
}
