//! Reads the output of nccl-tests as people keep it.
//!
//! Columns have changed between releases, launchers put anything before a line, and NCCL logs into
//! the middle of rows. So a row is recognised by its shape: `size count type`, and after that, on
//! the same line or a later one, `time algbw busbw errors`.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use regex::Regex;

use super::facts;
use super::run::{NO_TIME, ROUNDING, Row, Run, Tally};

macro_rules! patterns {
    ($($(#[$doc:meta])* $name:ident = $pattern:expr;)+) => {
        $($(#[$doc])* static $name: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("it is valid"));)+
    };
}

patterns! {
    COLOUR = r"\x1b\[[0-9;?]*[A-Za-z]";
    /// What follows the host name in a line of NCCL's own.
    NCCL_LINE = r":[0-9]+:[0-9]+ \[-?[0-9]+\] .*NCCL ";
    ROW_START = concat!(
        r"(?:^|[\s:>\]|])([0-9]+)\s+[0-9]+\s+(u?int(?:8|32|64)?|char|half|float|double|bfloat16|f8e4m3|f8e5m2)",
        r"(?:\s+(sum|prod|max|min|avg|mulsum|none))?"
    );
    ERRORS = r"^(?:N/A|[0-9](?:\.[0-9]+)?e[+-][0-9]+|[0-9]+(?:$|[^.,0-9]))";
    TEST_NAME = r"\b(all_reduce|all_gather|reduce_scatter|broadcast|reduce|alltoallv?|sendrecv|gather|scatter|hypercube)_perf(?:_mpi)?(?:\s+-|\s*$)";
    RANK = r"\bRank\s+([0-9]+)\s+(?:Group\s+([0-9]+)\s+)?(?:Pid\s+[0-9]+\s+)?on\s+(\S+)\s+device(?:\s+[0-9]+\s+\[\S*\](.*))?";
    SETTINGS = r"#\s+nThread\s+[0-9]";
    BLOCKING = r"#\s+Blocking\s+Enabled(?:.*(no\s+barrier|iteration))?";
    DATA = r"# Data: (.*\S)";
    NETWORK = r"NCCL INFO Using network (\S+)";
    /// The heading of releases before 2019, which give times in milliseconds.
    OLDEST_HEADING = r"\bbytes\s+N\s+type\b";
    /// The first line of `braid perf`, with its transport and its network.
    BRAID_PERF = r"# braid \S+, no GPU: (\S+) .*, ([0-9]+) channels, (.*\S)";
    MODEL = r"# preset (\S+) scale \S+ batch ([0-9]+)";
    STEP = r"\bstep\s+[0-9]+\s+([0-9]+\.[0-9])\s+([0-9]+\.[0-9])";
    FOOTER = r"Out of bounds values\s*:\s*([0-9]+)";
}

/// Old releases left a rank's own share, up to half, out of all_gather's and reduce_scatter's algbw.
const ALGBW_TOLERANCE: f64 = 0.55;

/// A row has under 30, whatever a launcher adds. The rest of a longer line is not looked at.
const WORDS_OF_A_ROW: usize = 1000;

/// A row whose results may be still to come.
struct OpenRow {
    line: usize,
    row: Row,
    halves: usize,
}

#[derive(Default)]
struct Reader {
    earlier: Vec<Run>,
    run: Run,
    /// Those of this run, and all that have been seen.
    run_hosts: BTreeSet<String>,
    hosts: BTreeSet<String>,
    groups: BTreeSet<String>,
    batch: Option<String>,
    in_milliseconds: bool,
    open: Option<OpenRow>,
    tally: Tally,
}

pub fn parse(text: &str, tally: &mut Tally) -> Result<Vec<Run>> {
    let mut reader = Reader { tally: std::mem::take(tally), ..Reader::default() };
    for (index, line) in text.lines().enumerate() {
        for piece in COLOUR.replace_all(line, "").split('\r') {
            reader.read(index + 1, piece)?;
        }
    }
    reader.heading();
    *tally = reader.tally;
    ensure!(
        !reader.earlier.is_empty(),
        "it holds no result row of nccl-tests (size, count, type ... time, algbw, busbw)"
    );
    Ok(reader.earlier)
}

impl Reader {
    /// The run that a line of a heading belongs to: after any rows, a new one.
    fn heading(&mut self) -> &mut Run {
        // A run may have broken off in mid-row.
        self.open = None;
        if !self.run.rows.is_empty() {
            self.earlier.push(std::mem::take(&mut self.run));
            (self.run_hosts, self.batch) = Default::default();
        }
        &mut self.run
    }

    fn read(&mut self, number: usize, line: &str) -> Result<()> {
        if let Some(found) = NETWORK.captures(line) {
            let run = if self.run.finished { self.heading() } else { &mut self.run };
            run.networks.insert(found[1].into());
        }
        let line = self.without_nccl_line(line);
        if let Some(found) = ROW_START.captures(line) {
            self.close_row()?;
            let Ok(size) = found[1].parse() else { bail!("line {number}: {} is not a size", &found[1]) };
            let op = found.get(3).map(|op| op.as_str().to_owned());
            let row = Row { size: Some(size), data_type: found[2].into(), op, ..Row::default() };
            if self.run.finished {
                self.heading();
            }
            self.open = Some(OpenRow { line: number, row, halves: 0 });
            self.read_results(number, &line[found.get_match().end()..], true)?;
        } else if let Some(found) = FOOTER.captures(line) {
            ensure!(&found[1] == "0", "line {number}: the run had {} wrong results", &found[1]);
            self.run.finished = !self.run.rows.is_empty();
            self.close_row()?;
        } else if let Some((found, batch)) =
            self.batch.as_ref().and_then(|it| Some((STEP.captures(line)?, it)))
        {
            self.add(Row::of_step(batch, found[1].parse()?, Some(found[2].parse()?)))?;
        } else if !self.read_heading(number, line)? {
            self.read_results(number, line, false)?;
        }
        Ok(())
    }

    fn add(&mut self, row: Row) -> Result<()> {
        if self.run.rows.is_empty() {
            self.tally.add_run()?;
        }
        self.run.rows.push(row);
        self.tally.add_row()
    }

    /// Returns whether the line is part of one.
    fn read_heading(&mut self, number: usize, line: &str) -> Result<bool> {
        if let Some(found) = RANK.captures(line) {
            let rank: u32 = found[1].parse().unwrap_or(0);
            // Rank 0 comes first, so it also ends a run that failed before its first row.
            let earlier_ranks = self.heading().ranks.filter(|_| rank > 0);
            self.run_hosts.retain(|_| rank > 0);
            self.run_hosts.insert(found[3].into());
            self.hosts.insert(found[3].into());
            self.groups.retain(|_| rank > 0);
            self.groups.extend(found.get(2).map(|group| group.as_str().into()));
            self.run.facts.set(facts::GROUPS, self.groups.len().max(1));
            if let (0, Some(model)) = (rank, found.get(4)) {
                self.run.facts.set(
                    facts::GPU,
                    Vec::from_iter(model.as_str().split_whitespace().take(WORDS_OF_A_ROW)).join(" "),
                );
            }
            self.run.ranks = earlier_ranks.max(Some(rank as usize + 1));
            self.run.hosts = Some(self.run_hosts.len());
        } else if let Some(found) = TEST_NAME.captures(line) {
            let run = if line.contains("concluded") { &mut self.run } else { self.heading() };
            run.test = Some(found[1].into());
        } else if let Some(found) = BRAID_PERF.captures(line) {
            self.heading().networks = [found[1].into()].into();
            self.run.facts.set(facts::CHANNELS, &found[2]);
            self.run.setting = Some(found[3].replace(char::is_control, " "));
        } else if SETTINGS.is_match(line) {
            self.heading().facts.remove(facts::BLOCKING);
            self.run.facts.read_settings(line);
        } else if let Some(found) = BLOCKING.captures(line) {
            let mode = found.get(1).map_or(1, |words| if words.as_str() == "iteration" { 3 } else { 2 });
            self.heading().facts.set(facts::BLOCKING, mode);
        } else if let Some(found) = DATA.captures(line) {
            self.heading().facts.set(facts::DATA, &found[1]);
        } else if let Some(found) = MODEL.captures(line) {
            self.heading().test = Some(found[1].replace(char::is_control, " "));
            self.run.facts.read_settings(&line[found.get_match().end()..]);
            self.batch = Some(found[2].into());
        } else if line.contains("algbw") {
            ensure!(!line.contains("cputime"), "line {number}: {NO_TIME}");
            self.in_milliseconds = OLDEST_HEADING.is_match(line);
            self.heading();
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Cuts off a line of NCCL's. Its host name touches whatever came before, and may begin with digits.
    fn without_nccl_line<'a>(&mut self, line: &'a str) -> &'a str {
        let Some(found) = NCCL_LINE.find(line) else { return line };
        let before = &line[..found.start()];
        if let Some(rest) =
            self.hosts.iter().filter_map(|host| before.strip_suffix(host)).min_by_key(|rest| rest.len())
        {
            return rest;
        }
        if before.split_whitespace().count() == 1 {
            self.hosts
                .extend(before.rsplit([' ', ':']).next().filter(|host| !host.is_empty()).map(String::from));
        }
        before
    }

    fn close_row(&mut self) -> Result<()> {
        match self.open.take() {
            Some(OpenRow { line, halves: 0, .. }) => {
                bail!("line {line}: this row has no time, algbw and busbw that fit its size")
            }
            _ => Ok(()),
        }
    }

    fn read_results(&mut self, number: usize, text: &str, starts_row: bool) -> Result<()> {
        let Some(open) = &mut self.open else { return Ok(()) };
        let words: Vec<_> = text.split_whitespace().take(WORDS_OF_A_ROW).collect();
        let (mut at, size, mut complete) = (0, open.row.size.unwrap_or(0), None);
        while open.halves < 2 && at < words.len() {
            let Some((time_us, bus_bw, errors)) = results(&words[at..], size, self.in_milliseconds) else {
                if starts_row && at == 0 {
                    open.row.root = words[0].parse().ok();
                }
                at += 1;
                continue;
            };
            // Older releases print the largest rounding error here, which is far below 1.
            ensure!(errors < 1.0, "line {number}: the run had {errors} wrong results");
            if open.halves == 0 && size > 0 {
                (open.row.sample.time_us, open.row.sample.speed) = (time_us, bus_bw);
                complete = Some(open.row.clone());
            }
            (open.halves, at) = (open.halves + 1, at + 4);
        }
        complete.map_or(Ok(()), |row| self.add(row))
    }
}

/// Reads `time algbw busbw errors` from the start of `words`, if they are that and fit `size`.
fn results(words: &[&str], size: usize, in_milliseconds: bool) -> Option<(f64, f64, f64)> {
    let [time, alg_bw, bus_bw, errors, ..] = words else { return None };
    let number = |word: &str| word.parse::<f64>().ok().filter(|number| number.is_finite() && *number >= 0.0);
    let bandwidth = |word: &str| number(word).filter(|_| word.contains('.'));
    let time_us = number(time)? * if in_milliseconds { 1e3 } else { 1.0 };
    let (alg_bw, bus_bw) = (bandwidth(alg_bw)?, bandwidth(bus_bw)?);
    let errors =
        number(ERRORS.find(errors)?.as_str().trim_end_matches(|c: char| !c.is_ascii_digit())).unwrap_or(0.0);
    let implied = size as f64 / time_us / 1e3;
    let fits = size == 0 || time_us > 0.0 && (alg_bw - implied).abs() <= ROUNDING + ALGBW_TOLERANCE * implied;
    fits.then_some((time_us, bus_bw, errors))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Vec<Run>> {
        super::parse(text, &mut Tally::default())
    }

    fn only_row(text: &str) -> (usize, f64, f64) {
        let runs = parse(text).unwrap_or_else(|error| panic!("{error}: {text}"));
        let [Row { size: Some(size), sample, .. }] = runs[0].rows[..] else { panic!("{runs:?}: {text}") };
        (size, sample.time_us, sample.speed)
    }

    #[test]
    fn the_columns_of_every_release_give_the_same_row() {
        for text in [
            "1048576 262144 float sum -1 500.00 2.10 3.15 0 510.00 2.06 3.08 0",
            "1048576 262144 float none 0 500.0 2.10 3.15 N/A 510.0 2.06 3.08 N/A",
            "1048576 262144 float sum 500.0 2.10 3.15 2e-07 510.0 2.06 3.08 2e-07",
            "1048576 262144 float 500 2.10 3.15 0e+00 510 2.06 3.08 0e+00",
            "1048576 262144 float 3 500.0 2.10 3.15 0e+00 510.0 2.06 3.08 0e+00",
            "1048576 262144 float sum -1 500.0 2.10 3.15 0 490.1 520.2 519.3 1.25 510 2.06 3.08 0 1.0 2.0 3.0 4.0",
            "1048576 262144 float sum -1 500.0 2.10 3.15 0 510.0 2.06 3.08 0  2026-01-02 03:04:05",
            "# bytes N type op time algbw busbw res\n1048576 262144 float sum 0.500 2.10 3.15 2e-07 0.510 2.06 3.08 2e-07",
        ] {
            assert_eq!(only_row(text), (1 << 20, 500.0, 3.15), "{text}");
        }
    }

    #[test]
    fn launchers_may_put_anything_before_a_line() {
        for prefix in
            ["[1,0]<stdout>:", " 0: ", "node-1: ", "2026-01-02T03:04:05.678Z ", "[pod/a/b] ", "\x1b[0m", "> "]
        {
            let text = format!("{prefix}1048576 262144 float sum -1 500.0 2.10 3.15 0 510.0 2.06 3.08 0\r\n");
            assert_eq!(only_row(&text), (1 << 20, 500.0, 3.15), "{text}");
        }
    }

    #[test]
    fn nccl_may_log_into_the_middle_of_a_row() {
        let text = "#  Rank  0 Group  0 Pid 7 on 3fa9 device  0 [0x00] GPU\n\
            1048576 262144 float sum 13fa9:7:9 [0] NCCL INFO Channel 00 : 0 1\n\
            3fa9:7:9 [0] NCCL INFO 1 2.10 3.15 0 coll channels\n\
            0: 500.0 2.10 3.15 03fa9:7:9 [0] NCCL INFO Using network Socket\n\
            0: 510.0 2.06 3.08 0\n";
        assert_eq!(only_row(text), (1 << 20, 500.0, 3.15));
        let log = parse(text).unwrap().remove(0);
        assert_eq!((log.rows[0].root, log.networks), (Some(1), ["Socket".to_owned()].into()));
    }

    #[test]
    fn wrong_results_and_damaged_rows_are_refused_by_line() {
        let good = "1048576 262144 float sum -1 500.0 2.10 3.15 0 510.0 2.06 3.08 0\n";
        for (bad, cause) in [
            (
                "1048576 262144 float sum -1 500.0 2.10 3.15 0 510.0 2.06 3.08 12\n",
                "line 2: the run had 12 wrong",
            ),
            ("# Out of bounds values : 2 FAILED\n", "line 2: the run had 2 wrong"),
            (
                "1048576 262144 float sum -1 500,0 2,10 3,15 0 510,0 2,06 3,08 0\n",
                "line 2: this row has no time",
            ),
            ("1048576 262144 float sum -1 50.0 2.10 3.15 0\n", "line 2: this row has no time"),
        ] {
            let error = parse(&format!("{good}{bad}{good}")).unwrap_err().to_string();
            assert!(error.starts_with(cause), "{error}");
        }
    }
}
