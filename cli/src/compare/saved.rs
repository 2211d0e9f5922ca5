//! A comparison from saved logs of nccl-tests.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

use super::log::{self, Log, Row};
use super::results::{Results, Sample};
use crate::size;

/// Room for the INFO lines of thousands of ranks.
const MAX_LOG_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct NamedLog {
    name: String,
    path: PathBuf,
}

impl FromStr for NamedLog {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Either side may hold `=`, as in `workers=4=runs/n=8.log`, so the file that exists decides.
        let splits = || text.match_indices('=').map(|(at, _)| (text[..at].trim(), &text[at + 1..]));
        match splits().find(|(_, path)| Path::new(path).exists()).or(splits().next()) {
            Some((name, path)) if !name.is_empty() && !path.is_empty() => {
                Ok(Self { name: name.replace(char::is_control, " "), path: path.into() })
            }
            _ => Err("expected NAME=FILE, such as braid=braid.log"),
        }
    }
}

fn read(path: &Path) -> Result<Log> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_LOG_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    let limit = size::rounded(MAX_LOG_BYTES);
    ensure!(bytes.len() <= MAX_LOG_BYTES, "it is larger than {limit}: leave out the NCCL INFO lines");
    log::parse(&encoding_rs::UTF_8.decode(&bytes).0)
}

fn warn_of_doubts(named: &NamedLog, log: &Log) {
    let path = named.path.display();
    if !log.finished {
        eprintln!("braid: warning: {path} ends before nccl-tests' footer; its complete rows are used");
    }
    let other = log.networks.iter().find(|network| !network.eq_ignore_ascii_case("braid"));
    if let Some(network) = other.filter(|_| named.name.to_lowercase().starts_with("braid")) {
        eprintln!("braid: warning: in {path}, NCCL used the network {}, not Braid", network.escape_debug());
    }
}

/// The value that all rows agree on, among those that state one. Older releases state less.
fn consensus<T: Ord>(values: impl Iterator<Item = Option<T>>) -> Option<T> {
    let mut stated: BTreeSet<_> = values.flatten().collect();
    stated.pop_first().filter(|_| stated.is_empty())
}

pub fn compare(named_logs: &[NamedLog]) -> Result<Results> {
    let (mut names, mut logs) = (Vec::new(), Vec::new());
    for named in named_logs {
        let log = read(&named.path).with_context(|| format!("cannot use {}", named.path.display()))?;
        warn_of_doubts(named, &log);
        if !names.contains(&named.name) {
            names.push(named.name.clone());
        }
        logs.push(log);
    }
    let sized =
        || named_logs.iter().zip(&logs).filter_map(|(named, log)| Some((named.path.display(), log.ranks?)));
    for ((first, ranks), (second, other)) in sized().zip(sized().skip(1)) {
        ensure!(ranks == other, "{first} is of {ranks} ranks and {second} of {other}: they do not compare");
    }

    let rows = || logs.iter().flat_map(|log| &log.rows);
    let usual_test = consensus(rows().map(|row| row.test.as_deref()));
    let usual_op = consensus(rows().map(|row| row.op.as_deref()));
    let usual_root = consensus(rows().map(|row| row.root));
    let ranks = sized().next().map(|(_, ranks)| format!("{ranks} ranks"));
    let title = |row: &Row| {
        let test = row.test.as_deref().or(usual_test).unwrap_or("nccl-tests");
        let kind = super::describe_kind(
            test,
            &row.data_type,
            row.op.as_deref().or(usual_op),
            row.root.or(usual_root),
        );
        [Some(kind), ranks.clone()].into_iter().flatten().collect::<Vec<_>>().join(", ")
    };

    let mut results = Results::new(names);
    for (named, log) in named_logs.iter().zip(&logs) {
        let transport =
            results.transports.iter().position(|name| *name == named.name).expect("it was listed");
        for row in &log.rows {
            let sample = Sample { time_us: row.time_us, speed: row.bus_bw, ..Sample::default() };
            results.add(&title(row), Some(row.size), transport, sample);
        }
    }
    let comparable =
        results.transports.len() == 1 || results.all_lines().iter().any(|line| line.ratio.is_some());
    let titles: Vec<_> = results.groups.iter().map(|group| group.title.as_str()).collect();
    ensure!(comparable, "the logs have no test and size in common; they hold: {}", titles.join("; "));
    Ok(results)
}
