//! The variables that a job started from here would see: the environment, then NCCL's files.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use nccl_net_braid::config::Loaded;

use super::rules::Rules;

/// Selects a transport by name, and makes NCCL fail rather than fall back to another.
pub const NET: &str = "NCCL_NET";
pub const NET_PLUGIN: &str = "NCCL_NET_PLUGIN";
pub const TRANSPORT: &str = "Braid";
const SYSTEM_FILE: &str = "/etc/nccl.conf";
pub const PERSONAL_FILE: &str = ".nccl.conf";
pub const CONF_FILE: &str = "NCCL_CONF_FILE";
const ENVIRONMENT: &str = "environment";
/// Hundreds of times a line for each of NCCL's variables.
const LARGEST_FILE: u64 = 1 << 20;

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

    /// Shows the value as NCCL sees it, with quotes where something in it could be overlooked.
    pub fn as_read(&self) -> String {
        let Self { name, raw, source } = self;
        let is_plain = !raw.is_empty() && raw == self.value() && !raw.contains(char::is_whitespace);
        if is_plain { self.to_string() } else { format!("{name}={raw:?} ({source})") }
    }

    pub fn is_from_environment(&self) -> bool {
        self.source == ENVIRONMENT
    }

    /// Whether it is meant to select Braid, however it was typed.
    pub fn names_braid(&self) -> bool {
        let mut words = self.raw.split(|it: char| !it.is_ascii_alphanumeric());
        words.any(|word| word.eq_ignore_ascii_case(TRANSPORT))
    }
}

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={} ({})", self.name, self.value(), self.source)
    }
}

#[derive(Default)]
pub struct Variables {
    pub rules: Rules,
    /// In the order in which NCCL meets them. The first of a name wins, even with an empty value.
    settings: Vec<Variable>,
    /// The files that were read and are not plain text, so that NCCL makes nothing of most lines.
    pub garbled: Vec<PathBuf>,
}

impl Variables {
    /// For a release of NCCL that is not known.
    pub fn read() -> Self {
        Self::read_by(Rules::default())
    }

    pub fn read_by(rules: Rules) -> Self {
        let mut variables = Self { rules, ..Self::default() };
        for (name, value) in std::env::vars_os() {
            let [name, raw] = [name, value].map(|text| text.to_string_lossy().into_owned());
            variables.settings.push(Variable { name, raw, source: ENVIRONMENT.into() });
        }
        let named =
            std::env::var_os(CONF_FILE).filter(|path| !path.is_empty() && rules.reads_conf_file_variable());
        let personal = match named {
            Some(path) => vec![path.into()],
            None => Vec::from_iter(rules.homes().iter().map(|home| home.join(PERSONAL_FILE))),
        };
        personal.into_iter().chain([SYSTEM_FILE.into()]).for_each(|path| variables.add_file(path));
        variables
    }

    fn add_file(&mut self, path: PathBuf) {
        let mut bytes = Vec::new();
        // Like NCCL, pass over a file that cannot be read.
        _ = File::open(&path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes));
        let text = String::from_utf8_lossy(&bytes);
        for (line, number) in text.split('\n').zip(1..) {
            let line =
                line.strip_suffix('\r').filter(|_| self.rules.drops_carriage_returns()).unwrap_or(line);
            let line = line.split('\0').next().unwrap_or_default();
            // NCCL trims nothing else, so `export A=1` and `A = 1` do not set A.
            if let Some((name, raw)) = line.split_once('=').filter(|_| !line.trim_start().starts_with('#')) {
                let source = format!("{}:{number}", path.display());
                self.settings.push(Variable { name: name.into(), raw: raw.into(), source });
            }
        }
        if text.contains('\0') || text.lines().any(|line| line.trim_end().contains('\r')) {
            self.garbled.push(path);
        }
    }

    /// With those that an earlier one of the same name overrides.
    pub fn all(&self) -> impl Iterator<Item = &Variable> {
        self.settings.iter()
    }

    /// To NCCL an empty value is a value.
    pub fn as_set(&self, name: &str) -> Option<&Variable> {
        self.all().find(|variable| variable.name == name)
    }

    /// What would be in force if the environment did not have the variable.
    pub fn in_files(&self, name: &str) -> Option<&Variable> {
        self.all().find(|variable| variable.name == name && !variable.is_from_environment())
    }

    pub fn get(&self, name: &str) -> Option<&Variable> {
        self.as_set(name).filter(|variable| !variable.value().is_empty())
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
        self.get(NET).is_some_and(Variable::names_braid)
    }
}
