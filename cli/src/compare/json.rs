//! Reads what `-J` wrote, in nccl-tests, `braid perf` or `braid compare`.
//!
//! A tree of JSON values takes up to a hundred times its text. So lists are walked, and only one of their
//! entries is a tree at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;
use serde::Deserialize;
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::facts::{self, Facts};
use super::results::Sample;
use super::run::{NO_TIME, Row, Run, Tally};
use crate::size;

/// Room for the configuration of 20,000 ranks.
const MAX_TREE_BYTES: usize = 4 << 20;

/// The title of a table of `braid compare`, without its facts.
static TITLE: LazyLock<Regex> = LazyLock::new(|| {
    let kind = r"^(.+?) (batch [0-9]+|[a-z0-9]+)(?: (sum|prod|max|min|avg|mulsum))?(?: root ([0-9]+))?";
    Regex::new(&format!(r"{kind}(?:, ([0-9]+) ranks)?(?:, ([0-9]+) hosts?)?(?:, (.*))?$"))
        .expect("it is valid")
});

type Text<'a> = Option<&'a RawValue>;

/// The keys that are read from the file of a benchmark.
#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Document<'a> {
    args: Text<'a>,
    env: Text<'a>,
    config: Text<'a>,
    devices: Text<'a>,
    results: Text<'a>,
    training: Text<'a>,
    out_of_bounds: Text<'a>,
    test: Text<'a>,
    transport: Text<'a>,
    network: Text<'a>,
    channels: Text<'a>,
    settings: Text<'a>,
    data: Text<'a>,
}

/// Those of a row of its results. A row may also list the time of every iteration on every rank.
#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct ResultRow<'a> {
    size: Text<'a>,
    r#type: Text<'a>,
    redop: Text<'a>,
    root: Text<'a>,
    out_of_place: Text<'a>,
    in_place: Text<'a>,
}

pub fn parse(text: &str, tally: &mut Tally) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.context("its JSON is damaged or cut short")?;
        if value.get().starts_with('[') {
            runs.extend(of_comparison(value, tally)?);
        } else {
            tally.add_run()?;
            runs.push(of_benchmark(
                serde_json::from_str(value.get()).context("it is no benchmark's JSON")?,
                tally,
            )?);
        }
    }
    ensure!(runs.iter().any(|run| !run.rows.is_empty()), "its JSON holds no result");
    Ok(runs)
}

fn tree(text: Text) -> Result<Value> {
    let text = text.map_or("null", RawValue::get);
    ensure!(
        text.len() <= MAX_TREE_BYTES,
        "a single entry of its JSON is over {}",
        size::rounded(MAX_TREE_BYTES)
    );
    Ok(serde_json::from_str(text)?)
}

/// Hands each entry of a list to `take`. Anything else than a list has none.
fn walk<'a>(list: Text<'a>, take: impl FnMut(&'a RawValue) -> Result<()>) -> Result<()> {
    struct Walker<'b, F>(F, &'b mut Result<()>);

    impl<'de, F: FnMut(&'de RawValue) -> Result<()>> Visitor<'de> for Walker<'_, F> {
        type Value = ();

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut entries: A) -> Result<(), A::Error> {
            while let (Ok(()), Some(entry)) = (&self.1, entries.next_element()?) {
                *self.1 = self.0(entry);
            }
            Ok(())
        }
    }

    let Some(list) = list.filter(|list| list.get().starts_with('[')) else { return Ok(()) };
    let mut outcome = Ok(());
    let walked = list.deserialize_seq(Walker(take, &mut outcome));
    outcome.and(walked.map_err(Into::into))
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(|text| text.trim().replace(char::is_control, " "))
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn time(value: &Value) -> Result<f64> {
    value.as_f64().filter(|time| *time > 0.0).context("a result has no time")
}

fn distinct(devices: &[&Value], keys: &[&str]) -> usize {
    let of_device = |device: &&Value| Vec::from_iter(keys.iter().map(|key| device[key].to_string()));
    devices.iter().map(of_device).collect::<BTreeSet<_>>().len()
}

/// nccl-tests lists a process once, however many GPUs it drives.
fn ranks(devices: &[&Value], config: &Value) -> usize {
    let each = ["nthreads", "ngpus"].map(|key| config[key].as_u64().unwrap_or(1) as usize);
    let has_pids = devices.iter().all(|device| !device["pid"].is_null());
    let processes = if has_pids { distinct(devices, &["hostname", "pid"]) } else { devices.len() };
    each.into_iter().fold(processes, usize::saturating_mul).max(devices.len())
}

fn of_benchmark(document: Document, tally: &mut Tally) -> Result<Run> {
    let word = |field| tree(field).map(|value| text(&value));
    let (config, listed, training) =
        (tree(document.config)?, tree(document.devices)?, tree(document.training)?);
    let devices: Vec<_> = items(&listed).chain(items(&config["devices"])).collect();
    let hosts: BTreeSet<_> = devices.iter().filter_map(|device| device["hostname"].as_str()).collect();
    let program = text(&tree(document.args)?[0]);
    let program = program.and_then(|path| Some(path.rsplit('/').next()?.split_once("_perf")?.0.to_owned()));
    let demanded =
        items(&tree(document.env)?).find_map(|pair| Some(text(pair)?.strip_prefix("NCCL_NET=")?.into()));
    let loaded = word(document.transport)?.and_then(|it| Some(it.split_once(" (")?.0.to_owned()));
    let wrong = tree(document.out_of_bounds)?["count"].as_u64();
    ensure!(wrong.unwrap_or(0) == 0, "the run had {} wrong results", wrong.unwrap_or(0));

    let mut facts = Facts::default();
    facts.read_config(&config);
    facts.read_settings(&word(document.settings)?.unwrap_or_default());
    facts.set(facts::GROUPS, distinct(&devices, &["group"]).max(1));
    facts.set(facts::DATA, word(document.data)?.unwrap_or_default());
    if let Some(channels) = tree(document.channels)?.as_u64() {
        facts.set(facts::CHANNELS, channels);
    }
    facts.set(facts::GPU, text(&config["devices"][0]["device_info"]).unwrap_or_default());

    let mut rows = Vec::new();
    walk(document.results, |entry| {
        tally.add_row()?;
        rows.extend(row(serde_json::from_str(entry.get()).context("a result is no object")?)?);
        Ok(())
    })?;
    if training.is_object() {
        let (batch, step) = (training["batch"].to_string(), &training["step"]);
        rows.push(Row::of_step(&batch, time(&step["p50_us"])?, step["p99_us"].as_f64()));
    }
    Ok(Run {
        test: text(&training["preset"]).or(word(document.test)?).or(program),
        ranks: Some(ranks(&devices, &config)).filter(|&count| count > 0),
        hosts: Some(hosts.len()).filter(|&count| count > 0),
        setting: word(document.network)?,
        facts,
        networks: loaded.or(demanded).into_iter().collect(),
        transport: None,
        rows,
        finished: wrong.is_some(),
    })
}

/// None for a size of 0.
fn row(row: ResultRow) -> Result<Option<Row>> {
    let size = tree(row.size)?.as_u64().context("a result has no size")? as usize;
    if size == 0 {
        return Ok(None);
    }
    let (measured, root) = (tree(row.out_of_place.or(row.in_place))?, tree(row.root)?);
    ensure!(measured["cpu_time"].is_null(), NO_TIME);
    ensure!(measured["nwrong"].as_f64().unwrap_or(0.0) == 0.0, "the run had wrong results");
    let sample = Sample {
        time_us: time(&measured["time"])?,
        speed: measured["bus_bw"].as_f64().context("a result has no bus_bw")?,
        cpu_seconds_per_gb: measured["cpu_seconds_per_gb"].as_f64(),
        ..Sample::default()
    };
    Ok(Some(Row {
        size: Some(size),
        data_type: text(&tree(row.r#type)?).unwrap_or_default(),
        op: text(&tree(row.redop)?),
        root: text(&root).unwrap_or(root.to_string()).parse().ok(),
        sample,
    }))
}

/// The lines of one transport in one table become one run.
fn of_comparison(lines: &RawValue, tally: &mut Tally) -> Result<Vec<Run>> {
    let (mut runs, mut known) = (Vec::new(), BTreeMap::new());
    walk(Some(lines), |line| {
        let line = tree(Some(line))?;
        let (title, transport) = (text(&line["test"]).unwrap_or_default(), text(&line["transport"]));
        let (start, facts) = Facts::split(&title);
        let found = TITLE.captures(start).context("it is a list, but not one of `braid compare`")?;
        let word = |group| found.get(group).map(|it| it.as_str().to_owned());
        let number = |group| word(group)?.parse::<usize>().ok();
        let index = *known.entry((title.clone(), transport.clone())).or_insert(runs.len());
        if index == runs.len() {
            tally.add_run()?;
            let (test, ranks, hosts, setting) = (word(1), number(5), number(6), word(7));
            runs.push(Run {
                test,
                ranks,
                hosts,
                setting,
                facts,
                transport,
                finished: true,
                ..Run::default()
            });
        }
        for run in items(&line["runs"]) {
            tally.add_row()?;
            let sample = Sample { time_us: time(&run["time_us"])?, ..Sample::deserialize(run)? };
            let (size, root) = (line["size"].as_u64().map(|it| it as usize), number(4).map(|it| it as u32));
            runs[index].rows.push(Row { size, data_type: found[2].into(), op: word(3), root, sample });
        }
        Ok(())
    })?;
    Ok(runs)
}
