//! A comparison from saved runs, of like with like.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;

use super::results::Results;
use super::run::{Row, Run, Tally};
use super::{facts, json, log};
use crate::size;

/// Room for the INFO lines of thousands of ranks.
const MAX_LOG_BYTES: usize = 256 << 20;
/// More than anyone reads. Every size of a table has room for every transport.
const MAX_TABLES: usize = 5000;
const MAX_TRANSPORTS: usize = 64;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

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

/// A run, with the name that it is compared under and its file.
struct Entry {
    name: String,
    file: String,
    run: Run,
}

fn read_bounded(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_LOG_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    let limit = size::rounded(MAX_LOG_BYTES);
    ensure!(bytes.len() <= MAX_LOG_BYTES, "it is larger than {limit}: leave out the NCCL INFO lines");
    Ok(bytes)
}

fn read(named: &NamedLog, tally: &mut Tally) -> Result<Vec<Entry>> {
    let mut bytes = read_bounded(File::open(&named.path)?)?;
    if bytes.starts_with(&GZIP_MAGIC) {
        bytes = read_bounded(MultiGzDecoder::new(&bytes[..])).context("as gzip")?;
    }
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    // A launcher's prefix may begin with a bracket too.
    let is_json = text.trim_start_matches(|it: char| it.is_whitespace() || it == '[').starts_with('{');
    let mut runs = if is_json { json::parse(&text, tally)? } else { log::parse(&text, tally)? };
    // Of a comparison, the transport of that name is taken, or else all under their own.
    let is_named = |run: &Run| run.transport.as_ref() == Some(&named.name);
    if runs.iter().any(is_named) {
        runs.retain(is_named);
    }
    let entry = |run: Run| {
        let own = run.transport.as_ref().filter(|_| !is_named(&run));
        let name = own.map_or(named.name.clone(), |own| format!("{own}@{}", named.name));
        Entry { name, file: named.path.display().to_string(), run }
    };
    Ok(runs.into_iter().map(entry).collect())
}

/// The value that all agree on, among those that state one.
fn consensus<T: Ord>(values: impl Iterator<Item = Option<T>>) -> Option<T> {
    let mut stated: BTreeSet<_> = values.flatten().collect();
    stated.pop_first().filter(|_| stated.is_empty())
}

fn doubts(Entry { name, file, run }: &Entry, all: &[Entry]) -> Vec<String> {
    let says = |name: &str, word| name.to_lowercase().contains(word);
    let is_baseline = !says(name, "braid")
        && (says(name, "socket") || says(name, "base") || all.iter().any(|it| says(&it.name, "braid")));
    let mut doubts = Vec::new();
    doubts.extend(
        (!run.finished).then(|| format!("{file} ends before nccl-tests' footer; its complete rows are used")),
    );
    for network in run.networks.iter().map(|network| network.escape_debug().to_string()) {
        if name.to_lowercase().starts_with("braid") && !says(&network, "braid") {
            doubts.push(format!("in {file}, NCCL used the network {network}, not Braid"));
        } else if is_baseline && says(&network, "braid") {
            doubts.push(format!("in {file}, NCCL used the network Braid, so {name} is no baseline"));
        }
    }
    if run.ranks.is_none() {
        doubts.push(format!("{file} does not list its ranks, so it may be of another job than the rest"));
    } else if run.hosts == Some(1) && run.setting.is_none() {
        doubts.push(format!("in {file} all ranks share a host, where NCCL needs no network"));
    }
    if run.setting.is_none() && all.iter().any(|other| other.run.setting.is_some()) {
        doubts.push(format!("{file} is of nccl-tests, and others are of `braid perf`, which has no GPU"));
    }
    doubts
}

/// A run that does not name its test takes the name of those that it resembles.
fn name_tests(entries: &mut [Entry], warnings: &mut BTreeSet<String>) {
    let factors: Vec<_> = entries.iter().map(|entry| entry.run.bus_factor()).collect();
    for at in 0..entries.len() {
        let Entry { file, run, .. } = &entries[at];
        if run.test.is_some() {
            continue;
        }
        let could_be_one_test = |(other, factor): &(&Entry, &Option<RangeInclusive<f64>>)| {
            let overlap = factors[at].as_ref().zip(factor.as_ref());
            run.ranks.zip(other.run.ranks).is_none_or(|(ours, theirs)| ours == theirs)
                && overlap.is_some_and(|(a, b)| a.start() <= b.end() && b.start() <= a.end())
        };
        let alike = entries.iter().zip(&factors).filter(could_be_one_test);
        let factor = factors[at].as_ref().map_or(0.0, |range| range.start().midpoint(*range.end()));
        let test = consensus(alike.map(|(other, _)| other.run.test.as_ref()))
            .cloned()
            .unwrap_or(format!("unnamed test with busbw at {factor:.2} of algbw:"));
        let taken = if test.ends_with(':') { "others like it" } else { &test };
        warnings.insert(format!("{file} does not name its test; by its bandwidths it is put with {taken}"));
        entries[at].run.test = Some(test);
    }
}

/// A run that does not state a fact takes the value that the others of its test agree on.
fn fill_in_facts(entries: &mut [Entry], warnings: &mut BTreeSet<String>) {
    // It makes a title long, and tells tables apart only if it differs.
    if consensus(entries.iter().map(|entry| entry.run.facts.get(facts::GPU))).is_some() {
        entries.iter_mut().for_each(|entry| entry.run.facts.remove(facts::GPU));
    }
    for name in facts::OFTEN_UNSTATED {
        for at in 0..entries.len() {
            let Entry { file, run, .. } = &entries[at];
            if run.facts.get(name).is_some() {
                continue;
            }
            let of_test = entries.iter().filter(|other| other.run.test == run.test);
            if let Some(usual) = consensus(of_test.map(|other| other.run.facts.get(name))).map(String::from) {
                warnings.insert(format!("{file} does not state its {name}; it is put with {name}: {usual}"));
                entries[at].run.facts.set(name, usual);
            }
        }
    }
}

pub fn compare(named_logs: &[NamedLog]) -> Result<Results> {
    let (mut entries, mut tally) = (Vec::new(), Tally::default());
    for named in named_logs {
        entries
            .extend(read(named, &mut tally).with_context(|| format!("cannot use {}", named.path.display()))?);
    }
    let mut warnings = entries.iter().flat_map(|entry| doubts(entry, &entries)).collect();
    name_tests(&mut entries, &mut warnings);
    fill_in_facts(&mut entries, &mut warnings);
    let results = tabulate(&entries)?;
    let is_alone =
        |group| results.transports.len() > 1 && results.lines(group).iter().all(|it| it.ratio.is_none());
    let unmatched: Vec<_> =
        results.groups.iter().filter(|it| is_alone(it)).map(|it| it.title.as_str()).collect();
    if unmatched.len() == results.groups.len() {
        let sized = || entries.iter().filter_map(|entry| Some((&entry.file, entry.run.ranks?)));
        if let Some(((first, ranks), (second, other))) =
            sized().zip(sized().skip(1)).find(|(a, b)| a.1 != b.1)
        {
            bail!("{first} is of {ranks} ranks and {second} of {other}: they do not compare");
        }
        bail!(
            "the logs have no test and size in common, of the same job on the same hosts; they hold:\n  {}",
            unmatched.join("\n  ")
        );
    }
    warnings.extend(unmatched.iter().map(|title| format!("there is nothing to compare with for {title}")));
    warnings.iter().for_each(|warning| eprintln!("braid: warning: {warning}"));
    Ok(results)
}

/// Runs share a table only if all that they state agrees.
fn tabulate(entries: &[Entry]) -> Result<Results> {
    let runs = || entries.iter().map(|entry| &entry.run);
    let usual_ranks = consensus(runs().map(|run| run.ranks));
    let usual_setting = consensus(runs().map(|run| run.setting.as_ref()));
    let mut names: Vec<String> = Vec::new();
    for entry in entries {
        names.extend((!names.contains(&entry.name)).then(|| entry.name.clone()));
    }
    ensure!(names.len() <= MAX_TRANSPORTS, "the files hold over {MAX_TRANSPORTS} transports");
    let (mut results, mut usual_of_test) = (Results::new(names.clone()), BTreeMap::new());
    for Entry { name, run, .. } in entries {
        let rows = || runs().filter(|other| other.test == run.test).flat_map(|other| &other.rows);
        let (usual_op, usual_root) = *usual_of_test.entry(&run.test).or_insert_with(|| {
            (consensus(rows().map(|it| it.op.as_deref())), consensus(rows().map(|it| it.root)))
        });
        let ranks = run.ranks.or(usual_ranks);
        let hosts_agree = consensus(runs().filter(|it| it.ranks == ranks).map(|it| it.hosts)).is_some();
        let hosts = run
            .hosts
            .filter(|_| !hosts_agree)
            .map(|it| format!("{it} host{}", if it > 1 { "s" } else { "" }));
        let job =
            [ranks.map(|it| format!("{it} ranks")), hosts, run.setting.as_ref().or(usual_setting).cloned()];
        let job = String::from_iter(job.into_iter().flatten().map(|part| format!(", {part}")))
            + &run.facts.suffix();
        let transport = names.iter().position(|it| it == name).expect("it was listed");
        for Row { size, data_type, op, root, sample } in &run.rows {
            let test = run.test.as_deref().unwrap_or_default();
            let kind = super::describe_kind(test, data_type, op.as_deref().or(usual_op), root.or(usual_root));
            results.add(&(kind + &job), *size, transport, *sample);
            ensure!(results.groups.len() <= MAX_TABLES, "the files hold over {MAX_TABLES} kinds of run");
        }
    }
    Ok(results)
}
