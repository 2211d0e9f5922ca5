//! `braid top`: each job's hosts and peers, the slowest first, and what holds it up.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::history::History;
use super::jobs::{self, Life};
use super::keyboard::Keyboard;
use super::publisher::Scan;
use super::sharing::Sharing;
use super::table::{self, Layout};
use super::view::JobView;
use super::{Selection, records, remote};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
/// What a terminal that does not tell its size is taken to have.
const USUAL_SIZE: (usize, usize) = (80, 24);

#[derive(clap::Args)]
pub struct Args {
    /// Exporters (`braid metrics --listen`) as HOST or HOST:PORT, or records and their folders
    /// [default: the processes of this host]
    #[arg(value_name = "SOURCE", conflicts_with_all = ["pids", "dir"])]
    sources: Vec<String>,
    /// Time between views, over which rates are measured, such as 10 or 1m
    #[arg(long, short = 'd', value_name = "TIME", default_value = "2", value_parser = super::interval)]
    interval: Duration,
    /// Stop after this many views [default: at q on a terminal, otherwise 1]
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Only this job
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// List each peer's flows under it
    #[arg(long)]
    flows: bool,
    /// Print each view as one line of JSON
    #[arg(long, short = 'J')]
    json: bool,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let is_file =
        |source: &&String| Path::new(source).exists() || source.contains('/') && !source.contains("://");
    let (files, exporters): (Vec<_>, Vec<_>) = args.sources.iter().partition(is_file);
    let screen = std::io::stdout().is_terminal().then(|| {
        terminal_size::terminal_size().map_or(USUAL_SIZE, |(width, height)| (width.0.into(), height.0.into()))
    });
    if files.is_empty() {
        args.watch(&remote::addresses(&exporters)?, screen)?;
    } else {
        ensure!(exporters.is_empty(), "give either records or exporters: {:?} is no file", exporters[0]);
        args.recall(&Vec::from_iter(files.into_iter().map(PathBuf::from)), screen.map(|size| size.0))?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    /// Shows the runs that went on to the time of the last record.
    fn recall(&self, paths: &[PathBuf], width: Option<usize>) -> Result<()> {
        let all = records::load(paths)?;
        let mut runs = jobs::select(&all, self.job.as_deref(), |it| it.publisher.job())?;
        let last_ms = runs.iter().map(|run| records::last_write_ms(run)).max().unwrap_or(0);
        runs.retain(|run| records::was_running(run, last_ms));
        let sharing = records::sharing(&all, last_ms);
        let histories: Vec<_> = runs.iter().map(|run| records::history(run)).collect();
        let jobs: Vec<_> = histories.iter().map(|it| JobView::of(&Vec::from_iter(&it.0), &sharing)).collect();
        let notes =
            [format!("{} process(es) left the latest records", runs.iter().copied().flatten().count())];
        super::print(&self.present(&notes, &jobs, width))?;
        Ok(())
    }

    fn watch(&self, exporters: &[String], screen: Option<(usize, usize)>) -> Result<()> {
        self.selection.check()?;
        let live = screen.filter(|_| self.count.is_none() && !self.json);
        let keyboard = if screen.is_some() { Keyboard::take() } else { Keyboard::default() };
        let mut history = History::default();
        history.add(self.scan(exporters)?.0.publishers);
        for number in 0..self.count.unwrap_or(if live.is_some() { u64::MAX } else { 1 }) {
            if !keyboard.wait(self.interval) {
                break;
            }
            let (scan, notes) = self.scan(exporters)?;
            history.add(scan.publishers);
            let members: Vec<_> = history.0.iter().map(|window| (&window.latest, Life::NOW)).collect();
            let windows = |indices: Vec<usize>| Vec::from_iter(indices.iter().map(|&it| &history.0[it]));
            let all: Vec<_> = jobs::group(&members).into_iter().map(windows).collect();
            let sharing = Sharing::of_running(&all);
            let runs = jobs::select(&all, self.job.as_deref(), |it| it.latest.job())?;
            let jobs: Vec<_> = runs.into_iter().map(|run| JobView::of(run, &sharing)).collect();
            let text = self.present(&notes, &jobs, screen.map(|size| size.0));
            let gap = if number > 0 && !self.json { "\n" } else { "" };
            if !super::print(
                &live.map_or(format!("{gap}{text}"), |(_, height)| fit_to_screen(&text, height)),
            )? {
                break;
            }
        }
        Ok(())
    }

    /// Also returns lines that say what was looked at, and what could not be.
    fn scan(&self, exporters: &[String]) -> Result<(Scan, Vec<String>)> {
        if !exporters.is_empty() {
            return remote::scan(exporters);
        }
        let scan = self.selection.scan()?;
        let mut notes = vec![match (scan.publishers.len(), &self.selection.dir) {
            (count, Some(folder)) => {
                format!("{count} running process(es) keep records in {}", folder.display())
            }
            (0, None) => "No process here publishes Braid's counters. One does while it has a communicator, \
                          unless NCCL_BRAID_STATS is off."
                .into(),
            (count, None) => format!("{count} process(es) use Braid on {}", nccl_net_braid::host::name()),
        }];
        if scan.denied > 0 {
            notes
                .push(format!("{} process(es) are closed to this user, and may use Braid too.", scan.denied));
        }
        notes.extend(scan.blindness.iter().map(|reason| format!("Note that {reason}.")));
        if scan.unreadable > 0 {
            notes.push(format!(
                "{} process(es) publish counters that this version cannot read.",
                scan.unreadable
            ));
        }
        Ok((scan, notes))
    }

    fn present(&self, notes: &[String], jobs: &[JobView], width: Option<usize>) -> String {
        if self.json {
            return format!("{}\n", self.to_json(notes, jobs));
        }
        let has_hosts = !self.sources.is_empty() || self.selection.dir.is_some();
        let layout = Layout { has_hosts, has_flows: self.flows, width };
        // Scripts read this host's table by position, so nothing else goes with it.
        if !has_hosts && width.is_none() {
            jobs.iter().flat_map(JobView::findings).for_each(|line| eprintln!("{line}"));
            let rows: Vec<_> = jobs.iter().flat_map(JobView::rows).copied().collect();
            return [notes, &table::render_peers(&rows, layout)].concat().join("\n") + "\n";
        }
        let wrap = |line: &String| textwrap::fill(line, width.unwrap_or(usize::MAX));
        let mut lines: Vec<_> = notes.iter().map(wrap).collect();
        // All the verdicts come before the long tables, which a screen cuts off.
        for job in jobs {
            let mut findings = job.findings();
            findings.extend((findings.is_empty() && has_hosts).then(|| "No host or link stands out.".into()));
            lines.extend([String::new(), job.heading()].iter().chain(&findings).map(wrap));
            lines.extend(job.host_table(width));
        }
        for job in jobs.iter().filter(|job| !job.rows().is_empty()) {
            lines.push(String::new());
            lines.extend((jobs.len() > 1).then(|| wrap(&job.heading())));
            lines.extend(job.peer_table(layout));
        }
        lines.join("\n") + "\n"
    }

    fn to_json(&self, notes: &[String], jobs: &[JobView]) -> Value {
        let processes: usize = jobs.iter().map(JobView::processes).sum();
        let mut view = json!({
            "processes": processes, "notes": notes, "suspects": [], "undecided": [], "hosts": [], "peers": [],
        });
        for (name, entries) in jobs.iter().flat_map(|job| job.to_json(self.flows)) {
            view[name].as_array_mut().expect("each is a list").extend(entries);
        }
        view
    }
}

fn fit_to_screen(text: &str, height: usize) -> String {
    // The last row is the cursor's.
    let (mut lines, room): (Vec<_>, _) =
        (text.lines().map(String::from).collect(), height.saturating_sub(1).max(1));
    if lines.len() > room {
        let hidden = lines.drain(room - 1..).count();
        lines.push(format!("{hidden} more lines; braid top -n 1 prints them all"));
    }
    format!("{CLEAR_SCREEN}{}\n", lines.join("\n"))
}
