//! The variables that a job started from here would see: the environment, then NCCL's files.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use nccl_net_braid::config::Loaded;

/// Selects a transport by name, and makes NCCL fail rather than fall back to another.
pub const NET: &str = "NCCL_NET";
pub const NET_PLUGIN: &str = "NCCL_NET_PLUGIN";
pub const TRANSPORT: &str = "Braid";
const SYSTEM_FILE: &str = "/etc/nccl.conf";
pub const CONF_FILE: &str = "NCCL_CONF_FILE";

pub struct Variable {
    pub name: String,
    /// As NCCL sees it.
    pub raw: String,
    /// The environment, or a file and line.
    pub source: String,
}

impl Variable {
    /// As Braid sees it: without the quotes and blanks that job files leave around a value.
    pub fn value(&self) -> &str {
        self.raw.trim().trim_matches(['"', '\'']).trim()
    }
}

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={} ({})", self.name, self.value(), self.source)
    }
}

#[derive(Default)]
pub struct Variables(BTreeMap<String, Variable>);

impl Variables {
    pub fn read() -> Self {
        let mut variables = Self::default();
        for (name, value) in std::env::vars_os() {
            variables.offer(&name.to_string_lossy(), &value.to_string_lossy(), "environment".into());
        }
        let named = std::env::var_os(CONF_FILE).filter(|path| !path.is_empty()).map(PathBuf::from);
        let personal = named.or_else(|| Some(std::env::home_dir()?.join(".nccl.conf")));
        for path in personal.into_iter().chain([SYSTEM_FILE.into()]) {
            // Like NCCL, pass over a file that cannot be read.
            let bytes = std::fs::read(&path).unwrap_or_default();
            for (line, number) in String::from_utf8_lossy(&bytes).lines().zip(1..) {
                // NCCL trims nothing, so `export A=1` and `A = 1` do not set A.
                if let Some((name, value)) = line.split_once('=').filter(|_| !line.starts_with('#')) {
                    variables.offer(name, value, format!("{}:{number}", path.display()));
                }
            }
        }
        variables
    }

    /// The first source to name a variable wins, even with an empty value.
    fn offer(&mut self, name: &str, raw: &str, source: String) {
        self.0.entry(name.into()).or_insert(Variable { name: name.into(), raw: raw.into(), source });
    }

    pub fn all(&self) -> impl Iterator<Item = &Variable> {
        self.0.values()
    }

    pub fn get(&self, name: &str) -> Option<&Variable> {
        self.0.get(name).filter(|variable| !variable.value().is_empty())
    }

    pub fn value(&self, name: &str) -> Option<String> {
        self.get(name).map(|variable| variable.value().into())
    }

    pub fn load(&self) -> Loaded {
        Loaded::from_lookup(|name| self.value(name))
    }

    /// The variable that switches Braid off, if it is off.
    pub fn off_switch(&self) -> Option<&Variable> {
        let loaded = self.load();
        let (name, _) = loaded.changed.iter().rfind(|(name, _)| {
            !Loaded::from_lookup(|wanted| self.value(wanted).filter(|_| wanted == *name)).settings.enable
        })?;
        self.get(name).filter(|_| !loaded.settings.enable)
    }

    pub fn demands_braid(&self) -> bool {
        self.get(NET).is_some_and(|net| net.value().eq_ignore_ascii_case(TRANSPORT))
    }
}
