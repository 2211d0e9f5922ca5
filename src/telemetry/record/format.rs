//! A record, and its text form: a status, the events, two texts of counters, and any events added since.
//!
//! As in those, readers skip the kinds of line and the keys that they do not know.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::str::FromStr;

use crate::telemetry::journal::{Event, Level};
use crate::telemetry::stats::{self, Snapshot, record};

pub const EXTENSION: &str = "braid";
/// That of a record while it is written.
pub const DRAFT_EXTENSION: &str = "braid-draft";
const FORMAT: &str = "braid-record";
const VERSION: &str = "1";
/// The line after which the counters come.
const COUNTERS: &str = "counters";
const LEVELS: [(Level, &str); 4] =
    [(Level::Info, "info"), (Level::Loss, "loss"), (Level::Stall, "stall"), (Level::Warning, "warning")];

record! {
    /// Times are since 1970.
    Status {
        started_ms: u64,
        written_ms: u64,
        /// A process that still runs will have written again by then.
        due_ms: u64,
        /// The last time after which a message is known to have completed.
        moved_ms: u64,
        /// The process has exited, or has ended its last communicator.
        ended: bool,
        /// What the process gave to `exit`; 0 until then.
        exit_status: u8,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub status: Status,
    pub events: Vec<Event>,
    /// With `latest`, this gives rates.
    pub earlier: Snapshot,
    pub latest: Snapshot,
}

impl Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{FORMAT} {VERSION}\nstatus")?;
        self.status.write(f)?;
        write!(f, "\n{}{COUNTERS}\n{}{}", lines(&self.events), self.earlier, self.latest)
    }
}

pub(super) fn lines(events: &[Event]) -> String {
    let line = |Event { at_ms, level, text }: &Event| {
        let name = LEVELS.iter().find(|known| known.0 == *level).map_or("", |known| known.1);
        format!("event {at_ms} {name} {text}\n")
    };
    events.iter().map(line).collect()
}

impl FromStr for Record {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // It may have come by way of an editor or a ticket.
        let mut lines =
            text.trim_start_matches('\u{feff}').lines().map(str::trim).filter(|it| !it.is_empty());
        match lines.next().and_then(|line| line.split_once(' ')) {
            Some((FORMAT, VERSION)) => {}
            Some((FORMAT, _)) => return Err("it is the record of a newer Braid"),
            _ => return Err("it is not one of Braid's records"),
        }
        let (mut status, mut events) = (Status::default(), Vec::new());
        for line in lines.by_ref().take_while(|line| *line != COUNTERS) {
            match stats::split(line) {
                ("status", words) => status = Status::read(&words),
                ("event", _) => events.extend(event(line)),
                _ => {}
            }
        }
        let mut snapshot = || Snapshot::from_lines(&mut lines).map_err(|_| "it is cut short");
        let (earlier, latest) = (snapshot()?, snapshot()?);
        events.extend(lines.filter(|line| stats::split(line).0 == "event").filter_map(event));
        Ok(Self { status, events, earlier, latest })
    }
}

fn event(line: &str) -> Option<Event> {
    let mut words = line.splitn(4, ' ').skip(1);
    let (at_ms, name) = (words.next()?.parse().ok()?, words.next()?);
    let level = LEVELS.iter().find(|known| known.1 == name).map_or(Level::Info, |known| known.0);
    Some(Event::new(at_ms, level, words.next()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::stats::{Origin, Peer};

    #[test]
    fn a_record_survives_its_text_an_editor_and_later_additions() {
        let record = Record {
            status: Status { written_ms: 5, ended: true, ..Status::default() },
            events: vec![Event::new(4, Level::Stall, "a b=c\ncounters")],
            earlier: Snapshot::default(),
            latest: Snapshot {
                origin: Origin { pid: 7, listeners: "[::1]:7".into(), ..Origin::default() },
                peers: vec![Peer::default()],
                ..Snapshot::default()
            },
        };
        let text = record.to_string();
        let edited = format!("\u{feff}{}", text.replace('\n', " \r\n\r\n"));
        for text in [&text, &edited, &text.replace("\nevent", " new=1\ngpu a=b\nevent")] {
            assert_eq!(text.parse().as_ref(), Ok(&record));
        }
        assert_eq!(text[..text.len() - 20].parse::<Record>(), Err("it is cut short"));
        assert!(text.replace("record 1", "record 2").parse::<Record>().unwrap_err().contains("newer"));
    }

    /// A rank of `braid perf` left it, when Braid knew nothing of jobs, damage or compression.
    #[test]
    fn a_stored_record_opens_whole() {
        let stored = include_str!("stored.braid");
        let rewritten = stored.parse::<Record>().unwrap().to_string();
        assert_eq!(rewritten.lines().count(), stored.lines().count());
        for (old, new) in stored.lines().zip(rewritten.lines()) {
            assert!(old.split(' ').all(|word| new.split(' ').any(|it| it == word)), "{old}\n{new}");
        }
    }
}
