//! Which library NCCL would load: in this environment as it is, and under `braid run`.

use std::path::{Path, PathBuf};

use super::Finding;
use super::probe::{self, Identity};
use crate::launch::variables::{Variable, Variables};
use crate::launch::{NET, NET_PLUGIN, TRANSPORT, library};

const DEFAULT_NAME: &str = "libnccl-net.so";
/// NCCL's own transports.
const BUILT_IN: [&str; 2] = ["IB", "Socket"];
const AMD_GPU_DRIVER: &str = "/dev/kfd";
const USE_RUN: &str = "start the job with `braid run -- COMMAND`, or after `eval \"$(braid env)\"`";

/// Returns a Braid library that loads, if there is one.
pub fn examine(given: Option<&Path>, variables: &Variables) -> (Option<PathBuf>, Vec<Finding>) {
    let mut findings = Vec::new();
    let mut failures = Vec::new();
    let names = variables.rules.plugin_names(variables.as_set(NET_PLUGIN).map(|it| &*it.raw));
    let found: Vec<_> = names.iter().filter_map(|names| resolve(names, &mut failures)).collect();
    let ambient = found.iter().find(|plugin| plugin.transport == TRANSPORT);

    let mut installed = None;
    match library::find(given) {
        Ok(path) => match probe::identify(path.as_os_str()) {
            Ok(Identity { transport, oldest_abi, newest_abi, .. }) if transport == TRANSPORT => {
                findings.push(Finding::ok(format!("{} loads, with ABI {oldest_abi} to {newest_abi}", path.display())));
                findings.extend(Path::new(AMD_GPU_DRIVER).exists().then(|| for_rccl(&path)));
                installed = Some(path);
            }
            Ok(other) => findings.push(Finding::fault(
                format!("{} is the plugin {:?}, not Braid", path.display(), other.transport),
                "give --plugin the path of libnccl-net-braid.so",
            )),
            Err(error) => findings.push(Finding::fault(
                format!("{} does not load: {error:#}", path.display()),
                "install the package for this architecture again; a build from source needs the glibc it was built on",
            )),
        },
        Err(_) if given.is_none() && ambient.is_some() => {
            findings.push(Finding::note("no plugin is installed with this command, so `braid run` needs --plugin"));
        }
        Err(error) => findings.push(Finding::fault(format!("{error:#}"), "install a package, or pass --plugin PATH")),
    }

    findings.push(verdict(variables, &found, &failures));
    let ambient = ambient.map(|plugin| PathBuf::from(&plugin.path));
    if let (Some(ambient), Some(installed)) = (&ambient, &installed)
        && std::fs::read(ambient).ok() != std::fs::read(installed).ok()
    {
        findings.push(Finding::warning(
            format!("{} is another build than {}", ambient.display(), installed.display()),
            format!("remove the one that you do not want, or {USE_RUN}"),
        ));
    }
    (installed.or(ambient), findings)
}

fn for_rccl(path: &Path) -> Finding {
    let name = library::RCCL_NAME;
    match library::has_rccl_name(path) {
        true => {
            Finding::note(format!("RCCL finds it as {name} under `braid run`; Braid is untested on AMD GPUs"))
        }
        false => Finding::warning(
            format!(
                "this host has an AMD GPU, and RCCL looks for {name}, which is not beside {}",
                path.display()
            ),
            "install a package of this release, or make a link of that name",
        ),
    }
}

fn resolve(names: &[String], failures: &mut Vec<String>) -> Option<Identity> {
    let mut last = None;
    for name in names {
        match probe::identify(name.as_ref()) {
            Ok(plugin) => return Some(plugin),
            Err(error) => last = Some(format!("{error:#}")),
        }
    }
    failures.extend(last);
    None
}

fn verdict(variables: &Variables, found: &[Identity], failures: &[String]) -> Finding {
    let (wanted, list, switch) =
        (variables.as_set(NET), variables.as_set(NET_PLUGIN), variables.off_switch());
    let is_wanted = |transport: &str| wanted.is_none_or(|net| net.raw.eq_ignore_ascii_case(transport));
    let is_usable =
        |it: &&Identity| is_wanted(&it.transport) && (it.transport != TRANSPORT || switch.is_none());
    let taken = found.iter().find(is_usable);
    let has_braid = found.iter().any(|plugin| plugin.transport == TRANSPORT);
    let absence = match list {
        Some(list) if failures.is_empty() => format!("{} does not name Braid", list.as_read()),
        Some(list) => format!("for {}, {} leads to {}", variables.rules, list.as_read(), failures.join("; ")),
        None => {
            format!("{NET_PLUGIN} is not set, and {DEFAULT_NAME} is not Braid or not on the library path")
        }
    };
    if let Some(net) = wanted.filter(|_| taken.is_none() && !BUILT_IN.into_iter().any(is_wanted)) {
        let (reason, remedy) = match switch {
            _ if !is_wanted(TRANSPORT) => (
                "is the name of no transport here".into(),
                format!(
                    "write {NET}={TRANSPORT} with no quotes, blanks, comment or Windows line end, or remove it"
                ),
            ),
            Some(switch) => (
                format!("demands Braid, but {switch} switches it off"),
                format!("unset one of them, or {USE_RUN}"),
            ),
            None => (format!("demands Braid, but {absence}"), USE_RUN.into()),
        };
        return Finding::fault(format!("NCCL will fail: {} {reason}", net.as_read()), remedy);
    }
    if let Some(switch) = switch {
        return Finding::warning(
            format!("Braid is switched off by {switch}"),
            format!("unset {}", switch.name),
        );
    }
    let reason = match (taken, wanted) {
        (Some(plugin), _) if plugin.transport == TRANSPORT => {
            let is_unsure = variables.rules.0.is_none() && list.is_some_and(|it| it.raw.contains(['/', '.']));
            let which = if is_unsure { "NCCL 2.21 or later, except 2.27.3," } else { "NCCL" };
            return Finding::ok(format!("{which} will use {} in this environment", plugin.path.display()));
        }
        (Some(other), _) => format!("it will use {:?}, from {}", other.transport, other.path.display()),
        (None, Some(net)) if has_braid => format!("{} names another transport", net.as_read()),
        _ => absence,
    };
    if list.is_some_and(Variable::names_braid) {
        Finding::fault(format!("NCCL will not use Braid in this environment: {reason}"), USE_RUN)
    } else {
        Finding::note(format!("NCCL will use Braid here only under `braid run`: {reason}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rccl_needs_its_own_name_beside_an_installed_library() {
        let folder = tempfile::TempDir::new().unwrap();
        let path = folder.path().join("libnccl-net-braid.so");
        assert!(for_rccl(&path).remedy.is_some());
        std::fs::write(folder.path().join(library::RCCL_NAME), "").unwrap();
        assert!(for_rccl(&path).remedy.is_none());
    }
}
