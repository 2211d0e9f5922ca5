//! How each release of NCCL reads its variables, where that has changed.

use std::fmt;
use std::path::PathBuf;

use nix::unistd::{User, getuid};

use super::libnccl::Release;

/// What is assumed of an NCCL that cannot be found. It still has the traps of the older ones.
const ASSUMED: Release = [2, 28, 9];

#[derive(Clone, Copy, Debug, Default)]
pub struct Rules(pub Option<Release>);

impl Rules {
    fn since(self, minor: u32) -> bool {
        self.0.unwrap_or(ASSUMED) >= [2, minor, 0]
    }

    /// The folders in which it looks for `.nccl.conf`. Before 2.30 it pays no heed to `HOME`.
    pub fn homes(self) -> Vec<PathBuf> {
        let named =
            std::env::var_os("HOME").map(PathBuf::from).filter(|_| self.0.is_none() || self.since(30));
        let listed = || User::from_uid(getuid()).ok()?.map(|user| user.dir).filter(|_| !self.since(30));
        let mut homes = Vec::from_iter(named.into_iter().chain(listed()));
        homes.dedup();
        homes
    }

    pub fn reads_conf_file_variable(self) -> bool {
        self.since(23)
    }

    /// Otherwise the carriage return of a Windows line end is part of the value.
    pub fn drops_carriage_returns(self) -> bool {
        self.since(30)
    }

    /// Whether it passes over interfaces that are down or have no cable, and puts libvirt's bridges last.
    pub fn wants_running_interfaces(self) -> bool {
        self.since(28)
    }

    /// Whether `NCCL_NET_PLUGIN` may be a path. PyTorch 2.8's NCCL, 2.27.3, lost that for a while.
    pub fn takes_path(self) -> bool {
        self.since(21) && self.0.is_none_or(|release| !([2, 27, 0]..[2, 27, 5]).contains(&release))
    }

    /// For each plugin that a value of `NCCL_NET_PLUGIN` asks for, the names that the loader is given in turn.
    pub fn plugin_names(self, value: Option<&str>) -> Vec<Vec<String>> {
        let entries = match value {
            Some(list) if self.since(28) && list.eq_ignore_ascii_case("none") => Vec::new(),
            Some(list) if self.since(27) => list.split(',').filter(|entry| !entry.is_empty()).collect(),
            Some(entry) if !entry.is_empty() => vec![entry],
            _ => return vec![vec!["libnccl-net.so".into()]],
        };
        let spellings = |entry: &str| {
            let is_file_name = self.since(27) && entry.starts_with("lib") && entry.ends_with(".so");
            let whole = (self.takes_path() || is_file_name).then(|| entry.into());
            let is_suffix = !is_file_name && (whole.is_none() || !entry.contains('/'));
            whole.into_iter().chain(is_suffix.then(|| format!("libnccl-net-{entry}.so"))).collect()
        };
        entries.into_iter().map(spellings).collect()
    }
}

impl fmt::Display for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0.unwrap_or(ASSUMED);
        write!(f, "NCCL {major}.{minor}.{patch}")
    }
}
