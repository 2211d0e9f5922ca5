//! Rank 0's output: nccl-tests' table, which scripts read by position, and the same as JSON.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use braid_testkit::network::Counts;
use braid_testkit::network::control::Client;
use serde::{Deserialize, Serialize};

/// nccl-tests fails a run whose average is below this share of `NCCL_TESTS_MIN_BW`.
const MIN_BANDWIDTH_SHARE: f64 = 0.9;

/// The JSON file. Keys that nccl-tests also writes have its names.
#[derive(Default, Serialize, Deserialize)]
pub struct Document {
    pub test: String,
    pub braid_version: String,
    pub transport: String,
    pub network: String,
    pub channels: usize,
    pub settings: String,
    /// What timed messages held.
    pub data: String,
    /// What Braid's codec leaves of each kind of tensor in that data, whatever the transport.
    pub compressed_size: Vec<(String, f64)>,
    pub config: serde_json::Value,
    pub devices: Vec<RankInfo>,
    pub results: Vec<Row>,
    pub training: Option<Training>,
    pub out_of_bounds: OutOfBounds,
    pub average_bus_bandwidth: Option<Average>,
    /// Of the whole run, behind the emulator's switch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub switch: Option<Counts>,
}

#[derive(Serialize, Deserialize)]
pub struct RankInfo {
    pub rank: usize,
    pub pid: u32,
    pub hostname: String,
    pub device: usize,
    pub device_info: String,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub size: usize,
    pub count: usize,
    #[serde(rename = "type")]
    pub data_type: String,
    pub redop: String,
    pub root: i64,
    pub out_of_place: Measurement,
    pub in_place: Option<Measurement>,
}

#[derive(Serialize, Deserialize)]
pub struct Measurement {
    /// Microseconds an iteration, averaged over the ranks.
    pub time: f64,
    pub alg_bw: f64,
    pub bus_bw: f64,
    pub nwrong: Option<u64>,
    pub cpu_seconds_per_gb: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Training {
    pub preset: String,
    pub batch: usize,
    pub steps: u64,
    pub phases: Vec<PhaseTimes>,
    pub step: Percentiles,
    pub cpu_seconds_per_gb: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct PhaseTimes {
    pub name: String,
    pub most_bytes_sent: usize,
    #[serde(flatten)]
    pub time: Percentiles,
}

#[derive(Serialize, Deserialize)]
pub struct Percentiles {
    pub p50_us: f64,
    pub p99_us: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct OutOfBounds {
    pub count: u64,
    pub okay: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Average {
    pub bandwidth: f64,
    /// None unless `NCCL_TESTS_MIN_BW` is set.
    pub okay: Option<bool>,
}

/// Sums over the measurements of all rows. A soak has too many rows to keep, unless JSON is asked for.
#[derive(Default)]
struct Totals {
    measurements: u64,
    wrong: u64,
    bus_bw: f64,
}

pub struct Report {
    document: Document,
    /// A sink on every rank but 0.
    out: Box<dyn Write>,
    json: Option<Box<dyn Write>>,
    /// Whether each row ends with the time of day.
    pub has_timestamps: bool,
    min_bandwidth: Option<f64>,
    totals: Totals,
    /// On rank 0 of an emulated network.
    emulator: Option<Client>,
}

/// `-J -` puts the JSON on standard output, and so the table on standard error.
pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

pub fn min_bandwidth() -> Result<Option<f64>> {
    let text = std::env::var("NCCL_TESTS_MIN_BW").unwrap_or_default();
    let number = Some(text.trim()).filter(|text| !text.is_empty()).map(str::parse).transpose();
    number.with_context(|| format!("NCCL_TESTS_MIN_BW is {text:?}, not a number of GB/s"))
}

fn verdict(okay: bool) -> &'static str {
    if okay { "OK" } else { "FAILED" }
}

impl Measurement {
    fn columns(&self) -> String {
        // Decimals give way to digits, so that the column keeps its width.
        let decimals = [1e4, 1e5].iter().filter(|&&limit| self.time.round() < limit).count();
        let wrong = self.nwrong.map_or("N/A".into(), |count| count.to_string());
        format!("  {:7.decimals$}  {:6.2}  {:6.2}  {wrong:>6}", self.time, self.alg_bw, self.bus_bw)
    }
}

impl Report {
    /// Opens the JSON file now, so that a bad path is not found after a long run.
    pub fn new(
        document: Document,
        speaks: bool,
        json: Option<&Path>,
        emulator: Option<Client>,
    ) -> Result<Self> {
        let takes_stdout = json.is_some_and(is_stdout);
        let create = |path: &Path| -> Result<Box<dyn Write>> {
            if takes_stdout {
                return Ok(Box::new(io::stdout()));
            }
            Ok(Box::new(File::create(path).with_context(|| format!("cannot write {}", path.display()))?))
        };
        let json = json.filter(|_| speaks).map(create).transpose()?;
        let out: Box<dyn Write> = match (speaks, takes_stdout) {
            (false, _) => Box::new(io::sink()),
            (true, false) => Box::new(io::stdout()),
            (true, true) => Box::new(io::stderr()),
        };
        let mut report = Self {
            document,
            out,
            json,
            has_timestamps: false,
            min_bandwidth: min_bandwidth()?,
            totals: Totals::default(),
            emulator,
        };
        report.introduce()?;
        Ok(report)
    }

    fn introduce(&mut self) -> Result<()> {
        let Document { test, braid_version, transport, network, channels, settings, data, devices, .. } =
            &self.document;
        writeln!(self.out, "# braid {braid_version}, no GPU: {transport}, {channels} channels, {network}")?;
        writeln!(self.out, "# Collective test starting: {test}_perf\n# {settings}")?;
        let sizes = match &self.document.compressed_size[..] {
            [(_, share)] => format!("{share:.2}"),
            parts => {
                Vec::from_iter(parts.iter().map(|(name, share)| format!("{name} {share:.2}"))).join(", ")
            }
        };
        writeln!(self.out, "# Data: {data}\n# Compressed size: {sizes}\n#\n# Using devices")?;
        for RankInfo { rank, pid, hostname, device, device_info } in devices {
            let (hostname, info) = (hostname.escape_debug().to_string(), device_info.escape_debug());
            writeln!(
                self.out,
                "#  Rank {rank:2} Group  0 Pid {pid:6} on {hostname:>10} device {device:2} {info}"
            )?;
        }
        Ok(writeln!(self.out, "#")?)
    }

    /// An emulated network's faults begin after the first warm-up.
    pub fn warmed_up(&self) -> Result<()> {
        self.emulator.as_ref().map_or(Ok(()), Client::disturb)
    }

    pub fn table_heading(&mut self) -> Result<()> {
        writeln!(self.out, "#{:62}out-of-place{:23}in-place", "", "")?;
        for [size, count, data_type, op, root, time, alg, bus, wrong] in [
            ["size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong"],
            ["(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", ""],
        ] {
            let half = format!("  {time:>7}  {alg:>6}  {bus:>6}  {wrong:>6}");
            let line = format!("# {size:>10}  {count:>12}  {data_type:>8}  {op:>6}  {root:>6}{half}{half}");
            writeln!(self.out, "{}", line.trim_end())?;
        }
        Ok(())
    }

    pub fn row(&mut self, row: Row) -> Result<()> {
        let Row { size, count, data_type, redop, root, out_of_place, in_place } = &row;
        let halves: String =
            std::iter::once(out_of_place).chain(in_place).map(Measurement::columns).collect();
        let stamp = self
            .has_timestamps
            .then(|| format!("  {}", humantime::format_rfc3339_seconds(SystemTime::now())));
        let stamp = stamp.unwrap_or_default();
        writeln!(self.out, "{size:12}  {count:12}  {data_type:>8}  {redop:>6}  {root:6}{halves}{stamp}")?;
        for half in std::iter::once(out_of_place).chain(in_place) {
            self.totals.measurements += 1;
            self.totals.wrong += half.nwrong.unwrap_or(0);
            self.totals.bus_bw += half.bus_bw;
        }
        if self.json.is_some() {
            self.document.results.push(row);
        }
        Ok(())
    }

    pub fn table_footer(&mut self) -> Result<()> {
        let Totals { measurements, wrong, bus_bw } = self.totals;
        let bandwidth = bus_bw / measurements.max(1) as f64;
        let okay = self.min_bandwidth.map(|least| bandwidth >= MIN_BANDWIDTH_SHARE * least);
        self.out_of_bounds(wrong)?;
        writeln!(self.out, "# Avg bus bandwidth    : {bandwidth:.6} {}", okay.map_or("", verdict))?;
        self.document.average_bus_bandwidth = Some(Average { bandwidth, okay });
        Ok(())
    }

    pub fn training(&mut self, training: Training, wrong: u64) -> Result<()> {
        writeln!(
            self.out,
            "# {:>10}  {:>14}  {:>12}  {:>12}",
            "phase", "most sent (B)", "p50 (us)", "p99 (us)"
        )?;
        let total = training.phases.iter().map(|phase| phase.most_bytes_sent).sum();
        let phases =
            training.phases.iter().map(|phase| (phase.name.as_str(), phase.most_bytes_sent, &phase.time));
        for (name, bytes, Percentiles { p50_us, p99_us }) in phases.chain([("step", total, &training.step)]) {
            writeln!(self.out, "{name:>12}  {bytes:14}  {p50_us:12.1}  {p99_us:12.1}")?;
        }
        self.out_of_bounds(wrong)?;
        let Percentiles { p50_us, p99_us } = training.step;
        writeln!(
            self.out,
            "# Step time            : p50 {:.2} ms, p99 {:.2} ms",
            p50_us / 1e3,
            p99_us / 1e3
        )?;
        writeln!(self.out, "# Samples a second     : {:.0}", training.batch as f64 / p50_us * 1e6)?;
        writeln!(self.out, "# Timed steps          : {}", training.steps)?;
        self.document.training = Some(training);
        Ok(())
    }

    fn out_of_bounds(&mut self, count: u64) -> Result<()> {
        self.document.out_of_bounds = OutOfBounds { count, okay: count == 0 };
        Ok(writeln!(self.out, "# Out of bounds values : {count} {}", verdict(count == 0))?)
    }

    /// Returns whether the run passed.
    pub fn finish(mut self) -> Result<bool> {
        self.document.switch = self.emulator.as_ref().map_or(Ok(None), Client::counts)?;
        if let Some(counts) = self.document.switch {
            writeln!(self.out, "# Switch               : {counts}")?;
        }
        writeln!(self.out, "#\n# Collective test concluded: {}_perf", self.document.test)?;
        if let Some(mut file) = self.json {
            let text = serde_json::to_string_pretty(&self.document)?;
            writeln!(file, "{text}").context("cannot write the JSON file")?;
        }
        let fast_enough = self.document.average_bus_bandwidth.and_then(|average| average.okay);
        Ok(self.document.out_of_bounds.okay && fast_enough.unwrap_or(true))
    }
}
