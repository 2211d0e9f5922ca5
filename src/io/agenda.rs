//! What an event loop has yet to do.

use std::collections::{BinaryHeap, VecDeque};
use std::sync::Weak;

use super::slab::Key;
use crate::protocol::Time;

/// A timer may be late by this part of its length.
const TIMER_SLACK_SHARE: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Job {
    /// Up to this many reads, while each fills what it was offered.
    Read(u32),
    Write,
}

struct Timer<T> {
    at: Time,
    /// The time asked for, by which the owner knows its newest timer.
    asked: Time,
    owner: Weak<T>,
}

impl<T> Ord for Timer<T> {
    /// The earliest is the greatest, and so the top of the heap.
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        other.at.cmp(&self.at)
    }
}

impl<T> PartialOrd for Timer<T> {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Timer<T> {
    fn eq(&self, other: &Self) -> bool {
        self.at == other.at
    }
}

impl<T> Eq for Timer<T> {}

pub(super) struct Agenda<T> {
    pub jobs: VecDeque<(Key, Job)>,
    /// Flows that have been closed, given to another loop, or unparked.
    pub changed: Vec<Key>,
    /// Acknowledgements that wait for a lull, or for the next, to which they would add nothing.
    pub deferred: Vec<Key>,
    timers: BinaryHeap<Timer<T>>,
}

impl<T> Default for Agenda<T> {
    fn default() -> Self {
        Self { jobs: VecDeque::new(), changed: Vec::new(), deferred: Vec::new(), timers: BinaryHeap::new() }
    }
}

impl<T> Agenda<T> {
    /// Timers are put off onto a grid, so that those of many comms share one wake-up.
    pub fn set_timer(&mut self, asked: Time, owner: Weak<T>, now: Time) {
        let slack = (asked.saturating_sub(now) / TIMER_SLACK_SHARE).as_nanos() as u64;
        let at = Time::from_nanos((asked.as_nanos() as u64).next_multiple_of(1 << slack.max(1).ilog2()));
        self.timers.push(Timer { at, asked, owner });
    }

    pub fn next_timer(&self) -> Time {
        self.timers.peek().map_or(Time::MAX, |timer| timer.at)
    }

    pub fn pop_expired(&mut self, now: Time) -> Option<(Weak<T>, Time)> {
        (self.next_timer() <= now)
            .then(|| self.timers.pop())
            .flatten()
            .map(|timer| (timer.owner, timer.asked))
    }
}
