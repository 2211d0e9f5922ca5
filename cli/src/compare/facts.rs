//! What a run's heading says of its job, beside the test and the ranks. Runs that differ in any of it do
//! not share a table.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

pub const DATA: &str = "data";
pub const GPU: &str = "GPU";
pub const GROUPS: &str = "groups";
pub const CHANNELS: &str = "channels";
pub const BLOCKING: &str = "blocking";
const COMPUTE: &str = "compute";

/// A run that does not state these may have had any value. For the others it had the usual one.
pub const OFTEN_UNSTATED: [&str; 3] = [DATA, GPU, COMPUTE];

/// A number's name in the line of settings, its usual value, and its keys in the JSON of nccl-tests or braid.
const NUMBERS: [(&str, &str, &[&str]); 10] = [
    ("nThread", "1", &["nthreads"]),
    ("nGpus", "1", &["ngpus"]),
    ("agg iters", "1", &["aggregated_iterations", "agg_iters"]),
    ("graph", "0", &["graph"]),
    ("unalign", "0", &["unalign"]),
    (BLOCKING, "0", &["blocking_collectives", "blocking"]),
    ("average", "1", &["average"]),
    ("GPUs a host", "1", &[]),
    (GROUPS, "1", &[]),
    (CHANNELS, "2", &[]),
];

static SETTING: LazyLock<Regex> = LazyLock::new(|| {
    let names = NUMBERS.map(|(name, ..)| name).join("|");
    Regex::new(&format!(r"\b({names}|{COMPUTE}):? ([0-9]+(?:\.[0-9]+ ms)?)")).expect("it is valid")
});

/// Only those that are unusual.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts(BTreeMap<String, String>);

impl Facts {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        let value = value.to_string().trim().replace(|it: char| it.is_control() || it == ';', " ");
        if value.is_empty() || NUMBERS.iter().any(|&(known, usual, _)| (known, usual) == (name, &value)) {
            self.remove(name);
        } else {
            self.0.insert(name.into(), value);
        }
    }

    /// Reads the line that begins with `nThread`, or with `preset`.
    pub fn read_settings(&mut self, line: &str) {
        let spaced = Vec::from_iter(line.split_whitespace().take(WORDS_OF_SETTINGS)).join(" ");
        SETTING.captures_iter(&spaced).for_each(|found| self.set(&found[1], &found[2]));
    }

    pub fn read_config(&mut self, config: &Value) {
        for (name, _, keys) in NUMBERS {
            let values = keys.iter().map(|key| &config[key]);
            for number in values.filter_map(|value| value.as_u64().or(value.as_bool().map(u64::from))) {
                self.set(name, number);
            }
        }
    }

    /// How a table's title ends.
    pub fn suffix(&self) -> String {
        self.0.iter().map(|(name, value)| format!("; {name}: {value}")).collect()
    }

    /// Takes a title apart again.
    pub fn split(title: &str) -> (&str, Self) {
        let (mut parts, mut facts) = (title.split("; "), Self::default());
        let start = parts.next().unwrap_or_default();
        parts.filter_map(|part| part.split_once(": ")).for_each(|(name, value)| facts.set(name, value));
        (start, facts)
    }
}

/// Several times what any release writes, with a launcher's prefix.
const WORDS_OF_SETTINGS: usize = 200;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heading_its_json_and_its_title_give_the_same_facts() {
        let (mut of_line, mut of_json) = (Facts::default(), Facts::default());
        of_line
            .read_settings("# nThread 1 nGpus 8 minBytes 8 warmup iters: 5 iters: 9 agg iters: 4 graph: 0");
        of_json.read_config(&serde_json::json!({
            "nthreads": 1, "ngpus": 8, "aggregated_iterations": 4, "graph": 0, "blocking_collectives": false
        }));
        assert_eq!(of_line.suffix(), "; agg iters: 4; nGpus: 8");
        assert_eq!(of_json, of_line);
        assert_eq!(Facts::split(&format!("net: a, b{}", of_line.suffix())), ("net: a, b", of_line));
    }
}
