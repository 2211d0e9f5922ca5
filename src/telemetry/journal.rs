//! The last lines that the process logged, kept in memory for its record.

use std::sync::{Mutex, MutexGuard};
use std::thread::Thread;
use std::time::SystemTime;

use crate::sync::lock;
use crate::sys::per_process::PerProcess;

const EVENTS_KEPT: usize = 32;
/// Room for a failure's warning, with two long names in it.
const LONGEST_TEXT: usize = 400;
/// Trouble this old no longer explains what happens now: frameworks give up well within it.
const STALE_AFTER_MS: u64 = 3_600_000;
const LOSSES_KEPT: usize = 32;
/// A launcher ends a whole job within this time. An earlier loss was one that the job outlived.
const LOSS_STALE_AFTER_MS: u64 = 60_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Info,
    /// Another process went without a goodbye. It is not logged, since it may well be harmless.
    Loss,
    Stall,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// Since 1970.
    pub at_ms: u64,
    pub level: Level,
    /// One line of printable ASCII.
    pub text: String,
}

#[derive(Default)]
struct Journal {
    events: Vec<Event>,
    /// Kept apart, so that flows which are often reset push no warning out.
    losses: Vec<Event>,
    follower: Option<Thread>,
}

static JOURNAL: PerProcess<Mutex<Journal>> = PerProcess::new();

fn journal() -> MutexGuard<'static, Journal> {
    lock(JOURNAL.get())
}

/// The wall clock, by which the records of several hosts are put in order.
pub fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

impl Event {
    pub(crate) fn new(at_ms: u64, level: Level, text: &str) -> Self {
        let printable = |it: char| if it == ' ' || it.is_ascii_graphic() { it } else { '?' };
        Self { at_ms, level, text: text.chars().take(LONGEST_TEXT).map(printable).collect() }
    }
}

pub(crate) fn note(level: Level, text: &str) {
    let mut journal = journal();
    let event = Event::new(unix_ms(), level, text);
    match level {
        Level::Loss => add_loss(&mut journal.losses, event),
        _ => add(&mut journal.events, event),
    }
    if let Some(follower) = journal.follower.as_ref().filter(|_| level != Level::Info) {
        follower.unpark();
    }
}

/// Has `thread` unparked at each loss, stall and warning.
pub(crate) fn follow(thread: Thread) {
    journal().follower = Some(thread);
}

pub(crate) fn events() -> Vec<Event> {
    let journal = journal();
    [&journal.events[..], &journal.losses].concat()
}

/// The first losses of a job's end are the ones that say who went first. Of one peer's only the last
/// counts, since the peer outlived the others.
fn add_loss(losses: &mut Vec<Event>, loss: Event) {
    losses.retain(|it| it.text != loss.text && it.at_ms + LOSS_STALE_AFTER_MS > loss.at_ms);
    if losses.len() < LOSSES_KEPT {
        losses.push(loss);
    }
}

/// One failure brings a flood of others, so trouble is dropped last, and from the middle.
fn add(events: &mut Vec<Event>, event: Event) {
    let stale_before = event.at_ms.saturating_sub(STALE_AFTER_MS);
    events.push(event);
    if events.len() > EVENTS_KEPT {
        let dispensable = events.iter().position(|it| it.at_ms < stale_before || it.level == Level::Info);
        events.remove(dispensable.unwrap_or(EVENTS_KEPT / 2));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_keeps_its_first_and_last_lines_until_they_are_stale() {
        let mut events = vec![Event::new(0, Level::Info, "version")];
        (1..=1000).for_each(|at_ms| add(&mut events, Event::new(at_ms, Level::Warning, "failed")));
        assert_eq!((events.len(), events[0].at_ms, events[EVENTS_KEPT - 1].at_ms), (EVENTS_KEPT, 1, 1000));
        add(&mut events, Event::new(1 + STALE_AFTER_MS, Level::Info, "not yet"));
        assert_eq!(events[0].at_ms, 1);
        add(&mut events, Event::new(2 + STALE_AFTER_MS, Level::Info, "now"));
        assert_eq!((events[0].at_ms, &*events[EVENTS_KEPT - 1].text), (2, "now"));
    }

    #[test]
    fn the_first_losses_are_kept_until_they_are_stale() {
        let mut losses = Vec::new();
        let mut lose = |at_ms, peer: u64| {
            add_loss(&mut losses, Event::new(at_ms, Level::Loss, &peer.to_string()));
            (losses.len(), losses[0].at_ms)
        };
        assert_eq!([lose(1, 0), lose(2, 0)], [(1, 1), (1, 2)]);
        (1..100).for_each(|peer| _ = lose(3, peer));
        assert_eq!(lose(1 + LOSS_STALE_AFTER_MS, 100), (LOSSES_KEPT, 2));
        assert_eq!(lose(3 + LOSS_STALE_AFTER_MS, 100), (1, 3 + LOSS_STALE_AFTER_MS));
    }

    #[test]
    fn a_text_is_one_short_line() {
        let text = Event::new(0, Level::Info, &"a b\n\x1bé".repeat(1000)).text;
        assert!(text.starts_with("a b???a") && text.len() == LONGEST_TEXT);
    }
}
