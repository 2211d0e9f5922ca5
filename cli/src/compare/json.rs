//! Reads what `-J` wrote, in nccl-tests, `braid perf` or `braid compare`.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;
use serde_json::Value;

use super::results::Sample;
use super::run::{NO_TIME, Row, Run};

/// The title of a table of `braid compare`.
static TITLE: LazyLock<Regex> = LazyLock::new(|| {
    let kind = r"^(.+?) (batch [0-9]+|[a-z0-9]+)(?: (sum|prod|max|min|avg|mulsum))?(?: root ([0-9]+))?";
    Regex::new(&format!(r"{kind}(?:, ([0-9]+) ranks)?(?:, ([0-9]+) hosts?)?(?:, (.*))?$"))
        .expect("it is valid")
});

pub fn parse(text: &str) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for value in serde_json::Deserializer::from_str(text).into_iter() {
        match value.context("its JSON is damaged or cut short")? {
            Value::Array(lines) => runs.extend(lines.iter().map(of_comparison).collect::<Result<Vec<_>>>()?),
            document => runs.push(of_benchmark(&document)?),
        }
    }
    ensure!(runs.iter().any(|run| !run.rows.is_empty()), "its JSON holds no result");
    Ok(runs)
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

fn of_benchmark(document: &Value) -> Result<Run> {
    let devices: Vec<_> = items(&document["devices"]).chain(items(&document["config"]["devices"])).collect();
    let hosts: BTreeSet<_> = devices.iter().filter_map(|device| device["hostname"].as_str()).collect();
    let program = text(&document["args"][0]);
    let program = program.and_then(|path| Some(path.rsplit('/').next()?.split_once("_perf")?.0.to_owned()));
    let demanded =
        items(&document["env"]).find_map(|pair| Some(text(pair)?.strip_prefix("NCCL_NET=")?.into()));
    let loaded = text(&document["transport"]).and_then(|it| Some(it.split_once(" (")?.0.to_owned()));
    let wrong = document["out_of_bounds"]["count"].as_u64();
    ensure!(wrong.unwrap_or(0) == 0, "the run had {} wrong results", wrong.unwrap_or(0));

    let (training, results) = (&document["training"], items(&document["results"]));
    let mut rows: Vec<_> = results.filter(|row| row["size"] != 0).map(row).collect::<Result<_>>()?;
    if training.is_object() {
        let step = &training["step"];
        rows.push(Row::of_step(
            &training["batch"].to_string(),
            time(&step["p50_us"])?,
            step["p99_us"].as_f64(),
        ));
    }
    Ok(Run {
        test: text(&training["preset"]).or(text(&document["test"])).or(program),
        ranks: Some(devices.len()).filter(|&count| count > 0),
        hosts: Some(hosts.len()).filter(|&count| count > 0),
        setting: text(&document["network"]),
        networks: loaded.or(demanded).into_iter().collect(),
        transport: None,
        rows,
        finished: wrong.is_some(),
    })
}

fn row(row: &Value) -> Result<Row> {
    let measured = if row["out_of_place"].is_null() { &row["in_place"] } else { &row["out_of_place"] };
    ensure!(measured["cpu_time"].is_null(), NO_TIME);
    ensure!(measured["nwrong"].as_f64().unwrap_or(0.0) == 0.0, "the run had wrong results");
    let sample = Sample {
        time_us: time(&measured["time"])?,
        speed: measured["bus_bw"].as_f64().context("a result has no bus_bw")?,
        cpu_seconds_per_gb: measured["cpu_seconds_per_gb"].as_f64(),
        ..Sample::default()
    };
    Ok(Row {
        size: Some(row["size"].as_u64().context("a result has no size")? as usize),
        data_type: text(&row["type"]).unwrap_or_default(),
        op: text(&row["redop"]),
        root: text(&row["root"]).unwrap_or(row["root"].to_string()).parse().ok(),
        sample,
    })
}

fn of_comparison(line: &Value) -> Result<Run> {
    let title = text(&line["test"]).unwrap_or_default();
    let found = TITLE.captures(&title).context("it is a list, but not one of `braid compare`")?;
    let word = |group| found.get(group).map(|it| it.as_str().to_owned());
    let number = |group| word(group)?.parse::<usize>().ok();
    let row = |run: &Value| {
        let sample = Sample { time_us: time(&run["time_us"])?, ..serde_json::from_value(run.clone())? };
        let (size, root) = (line["size"].as_u64().map(|it| it as usize), number(4).map(|it| it as u32));
        Ok(Row { size, data_type: found[2].into(), op: word(3), root, sample })
    };
    Ok(Run {
        test: word(1),
        ranks: number(5),
        hosts: number(6),
        setting: word(7),
        networks: BTreeSet::new(),
        transport: text(&line["transport"]),
        rows: items(&line["runs"]).map(row).collect::<Result<_>>()?,
        finished: true,
    })
}
