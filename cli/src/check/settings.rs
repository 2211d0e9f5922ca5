//! The variables that Braid reads: their values, their sources, and the ones that miss their mark.

use std::fs::File;

use nccl_net_braid::config::{INHERITED, Loaded, PREFIX, TABLE};

use super::Finding;
use super::interfaces::IFNAME;
use crate::launch::variables::{CONF_FILE, Variable, Variables};
use crate::launch::{NET, NET_PLUGIN};

/// NCCL reads these itself, and takes quotes and blanks for part of the value.
const READ_BY_NCCL: [&str; 5] = [NET, NET_PLUGIN, IFNAME, "NCCL_SOCKET_FAMILY", "NCCL_COMM_ID"];
/// A name this few edits from a setting's is taken for a misspelling of it.
const MOST_TYPOS: usize = 2;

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
