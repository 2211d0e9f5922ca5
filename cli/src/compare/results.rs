//! Measurements of several transports, and the ratios between them.

use std::collections::BTreeMap;

use braid_testkit::network::Counts;
use serde::{Deserialize, Serialize};

use super::conclusion::conclude;
use crate::size;

/// One run's result at one size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// Out of place for a collective; the median step for training.
    pub time_us: f64,
    /// Bus bandwidth in GB/s for a collective; steps a second for training.
    pub speed: f64,
    pub p99_us: Option<f64>,
    pub cpu_seconds_per_gb: Option<f64>,
    /// Of the whole run, and so the same at each of its sizes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub switch: Option<Counts>,
}

/// Results that differ only in transport and size: one table, and one panel of the chart.
pub struct Group {
    pub title: String,
    /// For each size, the samples of each transport. Training has no size.
    pub points: BTreeMap<Option<usize>, Vec<Vec<Sample>>>,
}

/// The transport that all ratios refer to.
#[derive(Clone, Copy)]
pub enum Reference {
    /// How many times faster this one is than each other.
    Subject(usize),
    /// How many times faster each other is than this one.
    Baseline(usize),
}

pub struct Results {
    pub transports: Vec<String>,
    pub reference: Reference,
    /// The transport that the closing sentence is about.
    pub subject: usize,
    pub groups: Vec<Group>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

/// One transport at one size.
#[derive(Serialize)]
pub struct Line<'a> {
    pub test: &'a str,
    pub size: Option<usize>,
    pub transport: &'a str,
    #[serde(skip)]
    pub index: usize,
    pub time_us: Spread,
    pub speed: Spread,
    pub p99_us: Option<f64>,
    pub cpu_seconds_per_gb: Option<f64>,
    /// The ratio of medians, between the worst and the best pairing of runs.
    pub ratio: Option<Spread>,
    /// The median of each count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub switch: Option<Counts>,
    pub runs: &'a [Sample],
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let (&least, &most) = (values.first()?, values.last()?);
        Some(Self { median: values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]), least, most })
    }

    fn over(self, other: Self) -> Self {
        Self {
            median: self.median / other.median,
            least: self.least / other.most,
            most: self.most / other.least,
        }
    }

    fn as_ratio(self) -> String {
        let Self { median, least, most } = self;
        if least == most {
            format!("{median:.2}x")
        } else {
            format!("{median:.2}x ({least:.2} to {most:.2})")
        }
    }
}

fn median_counts(runs: &[Sample]) -> Option<Counts> {
    let median = |field: fn(Counts) -> f64| {
        Some(Spread::of(runs.iter().filter_map(|run| run.switch).map(field))?.median)
    };
    Some(Counts {
        carried_bytes: median(|counts| counts.carried_bytes as f64)? as u64,
        dropped_share: median(|counts| counts.dropped_share)?,
        dials: median(|counts| counts.dials as f64)? as u64,
    })
}

impl Group {
    pub fn is_training(&self) -> bool {
        self.points.contains_key(&None)
    }
}

impl Results {
    /// The subject is Braid if a name says so, and otherwise the first transport.
    pub fn new(transports: Vec<String>) -> Self {
        let names: Vec<_> = transports.iter().map(|name| name.to_lowercase()).collect();
        let subject = names.iter().position(|name| name == "braid");
        let subject = subject.or(names.iter().position(|name| name.starts_with("braid"))).unwrap_or(0);
        Self { transports, reference: Reference::Subject(subject), subject, groups: Vec::new() }
    }

    pub fn add(&mut self, title: &str, size: Option<usize>, transport: usize, sample: Sample) {
        let index = self.groups.iter().rposition(|group| group.title == title).unwrap_or_else(|| {
            self.groups.push(Group { title: title.into(), points: BTreeMap::new() });
            self.groups.len() - 1
        });
        let point =
            self.groups[index].points.entry(size).or_insert_with(|| vec![Vec::new(); self.transports.len()]);
        point[transport].push(sample);
    }

    pub fn lines<'a>(&'a self, group: &'a Group) -> Vec<Line<'a>> {
        let time = |runs: &[Sample]| Spread::of(runs.iter().map(|run| run.time_us));
        let line = |size: Option<usize>, point: &'a [Vec<Sample>], index: usize| {
            let (runs, time_us) = (&point[index], time(&point[index])?);
            let median =
                |field: fn(&Sample) -> Option<f64>| Some(Spread::of(runs.iter().filter_map(field))?.median);
            let ratio = match self.reference {
                Reference::Subject(other) | Reference::Baseline(other) if other == index => None,
                Reference::Subject(subject) => time(&point[subject]).map(|subject| time_us.over(subject)),
                Reference::Baseline(baseline) => {
                    time(&point[baseline]).map(|baseline| baseline.over(time_us))
                }
            };
            Some(Line {
                test: &group.title,
                size,
                transport: &self.transports[index],
                index,
                time_us,
                speed: Spread::of(runs.iter().map(|run| run.speed))?,
                p99_us: median(|run| run.p99_us),
                cpu_seconds_per_gb: median(|run| run.cpu_seconds_per_gb),
                ratio,
                switch: median_counts(runs),
                runs,
            })
        };
        let of_point = |(&size, point): (&Option<usize>, &'a Vec<Vec<Sample>>)| {
            (0..point.len()).filter_map(move |index| line(size, point, index))
        };
        group.points.iter().flat_map(of_point).collect()
    }

    pub fn all_lines(&self) -> Vec<Line<'_>> {
        self.groups.iter().flat_map(|group| self.lines(group)).collect()
    }

    pub fn tables(&self) -> String {
        self.groups.iter().map(|group| self.table(group)).collect::<Vec<_>>().join("\n")
    }

    fn table(&self, group: &Group) -> String {
        let lines = self.lines(group);
        let width = self
            .transports
            .iter()
            .map(|name| name.chars().count())
            .chain(["transport".len()])
            .max()
            .unwrap_or(0);
        let row = |[size, transport, runs, time, speed, cpu, ratio]: [&str; 7]| {
            let row = format!(
                "{size:>12}  {transport:width$}  {runs:>4}  {time:>12}  {speed:>12}  {cpu:>8}  {ratio}"
            );
            format!("{}\n", row.trim_end())
        };
        let ratio_heading = match self.reference {
            Reference::Subject(subject) => format!("speed-up of {}", self.transports[subject]),
            Reference::Baseline(baseline) => format!("speed-up over {}", self.transports[baseline]),
        };
        let (time, speed) =
            if group.is_training() { ("p50 (us)", "p99 (us)") } else { ("time (us)", "busbw (GB/s)") };
        let heading = row(["size", "transport", "runs", time, speed, "CPU-s/GB", &ratio_heading]);
        let mut text = format!("# {}\n#{}", group.title, &heading[1..]);
        for line in &lines {
            text += &row([
                &line.size.map_or("step".into(), |size| size.to_string()),
                line.transport,
                &line.runs.len().to_string(),
                &format!("{:.1}", line.time_us.median),
                &line.p99_us.map_or(format!("{:.3}", line.speed.median), |p99| format!("{p99:.1}")),
                &line.cpu_seconds_per_gb.map_or("-".into(), |cpu| format!("{cpu:.2}")),
                &line.ratio.map_or("-".into(), Spread::as_ratio),
            ]);
        }
        if let Reference::Subject(subject) = self.reference {
            for point in lines.chunk_by(|a, b| a.size == b.size).filter(|point| point.len() > 2) {
                let rivals = point.iter().filter_map(|line| Some((line, line.ratio?)));
                if let Some((best, ratio)) = rivals.min_by(|a, b| a.1.median.total_cmp(&b.1.median)) {
                    let (at, subject) =
                        (best.size.map_or("step".into(), size::exact), &self.transports[subject]);
                    text += &format!(
                        "# {at:>10}: {subject} is {} the best other, {}\n",
                        ratio.as_ratio(),
                        best.transport
                    );
                }
            }
        }
        for line in lines.iter().filter(|line| line.size == lines[0].size) {
            if let Some(counts) = line.switch {
                text += &format!("# {:>10}: {:width$}  {counts}\n", "switch", line.transport);
            }
        }
        text.extend(conclude(&lines, self.subject).map(|sentence| format!("# {sentence}\n")));
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_of_medians_and_spans_the_extreme_pairings() {
        let mut results = Results::new(vec!["socket".into(), "Braid".into()]);
        for (transport, time_us) in [(0, 400.0), (0, 200.0), (0, 300.0), (1, 50.0), (1, 100.0)] {
            results.add("t", Some(8), transport, Sample { time_us, ..Sample::default() });
        }
        let ratios =
            |results: &Results| results.all_lines().iter().map(|line| line.ratio).collect::<Vec<_>>();
        let expected = Some(Spread { median: 4.0, least: 2.0, most: 8.0 });
        assert_eq!(ratios(&results), [expected, None]);
        results.reference = Reference::Baseline(0);
        assert_eq!(ratios(&results), [None, expected]);
    }
}
