//! The variables that Braid reads: their values, their sources, and the ones that miss their mark.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use nccl_net_braid::config::{INHERITED, Loaded, PREFIX, TABLE};

use super::Finding;
use super::interfaces::IFNAME;
use crate::launch::variables::{CONF_FILE, PERSONAL_FILE, Variable, Variables};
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
    findings.extend(loaded.settings.record_dir.as_deref().map(record_folder));
    // Whether the job survives such a value shows under Plugin and Interfaces.
    for given in READ_BY_NCCL.iter().filter_map(|name| variables.get(name)) {
        let remedy = match given.raw.ends_with('\r') {
            true => "save the file with Unix line ends",
            false => "remove the quotes, blanks and comments",
        };
        findings.push(match given.raw == given.value() && !given.raw.contains(char::is_whitespace) {
            true => Finding::ok(given.to_string()),
            false => Finding::warning(format!("NCCL reads {}", given.as_read()), remedy),
        });
    }
    findings.extend(files(variables));
    findings.extend(variables.all().filter_map(|it| stray(it).or_else(|| overridden(it, variables))));
    findings
}

/// Makes nothing: it tries a file with no name, in the nearest folder that exists.
fn record_folder(folder: &Path) -> Finding {
    let folder = std::path::absolute(folder).unwrap_or(folder.into());
    let nearest = folder.ancestors().find(|it| it.symlink_metadata().is_ok()).unwrap_or(&folder);
    match tempfile::tempfile_in(nearest).and_then(|mut file| file.write_all(b"\n")) {
        Ok(()) => Finding::ok(format!("records can be kept in {}", folder.display())),
        Err(error) => Finding::fault(
            format!("no record can be kept in {}: {}: {}", folder.display(), nearest.display(), error.kind()),
            "give NCCL_BRAID_RECORD_DIR a folder that the job's user may write to",
        ),
    }
}

/// Files that NCCL is meant to read, and does not.
fn files(variables: &Variables) -> Vec<Finding> {
    let (rules, named) = (variables.rules, variables.get(CONF_FILE).filter(|it| it.is_from_environment()));
    let garbled = |path: &PathBuf| {
        let text = format!("NCCL cannot read the lines of {}", path.display());
        Finding::fault(text, "save it as UTF-8, with Unix line ends")
    };
    let mut findings: Vec<_> = variables.garbled.iter().map(garbled).collect();
    let home = std::env::var_os("HOME").map(PathBuf::from).filter(|home| !rules.homes().contains(home));
    let unread = home.map(|home| home.join(PERSONAL_FILE)).filter(|path| path.exists());
    findings.extend(match (named, unread) {
        (Some(file), _) if !rules.reads_conf_file_variable() => {
            Some(Finding::fault(format!("{rules} ignores {file}"), "use ~/.nccl.conf or /etc/nccl.conf"))
        }
        (Some(file), _) => Some(match File::open(&file.raw).and_then(|mut it| it.read(&mut [0])) {
            Ok(_) => {
                Finding::note(format!("{file} is read by NCCL 2.23 and later, in place of ~/.nccl.conf"))
            }
            Err(error) => {
                Finding::fault(format!("{} cannot be read: {error}", file.as_read()), "correct the path")
            }
        }),
        (None, Some(path)) => Some(Finding::warning(
            format!("{rules} ignores {}, since it takes the home folder from /etc/passwd", path.display()),
            "move it there, or to /etc/nccl.conf",
        )),
        (None, None) => None,
    });
    findings
}

/// In a shell's file the last line wins, and in NCCL's the first.
fn overridden(variable: &Variable, variables: &Variables) -> Option<Finding> {
    let file = |it: &Variable| it.source.rsplit_once(':').map(|(path, _)| path.to_owned());
    let first =
        variables.as_set(&variable.name).filter(|it| it.raw != variable.raw && file(it) == file(variable))?;
    Some(Finding::warning(
        format!("{variable} has no effect, since NCCL keeps {first}"),
        "remove one of them",
    ))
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
