//! The comms' timers, which any thread sets and the supervisor fires.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};

use super::connection::Connection;
use crate::protocol::Time;
use crate::sync::lock;
use crate::sys::poller::Waker;

/// A timer may be late by this part of its length.
const SLACK_SHARE: u32 = 8;

pub(super) struct Timers {
    wheel: Mutex<Wheel>,
    waker: Waker,
}

#[derive(Default)]
struct Wheel {
    /// By when each fires and then by age, with the time that was asked for.
    timers: BTreeMap<(Time, u64), (Time, Weak<Connection>)>,
    count: u64,
    /// When the supervisor will look next; zero while it is awake.
    sleeps_until: Time,
}

impl Timers {
    pub fn new() -> io::Result<Self> {
        Ok(Self { wheel: Mutex::default(), waker: Waker::new()? })
    }

    /// Timers are put off onto a grid, so that those of many comms share one wake-up.
    pub fn set(&self, asked: Time, connection: &Arc<Connection>, now: Time) {
        let slack = (asked.saturating_sub(now) / SLACK_SHARE).as_nanos() as u64;
        let at = Time::from_nanos((asked.as_nanos() as u64).next_multiple_of(1 << slack.max(1).ilog2()));
        let mut wheel = lock(&self.wheel);
        wheel.count += 1;
        let key = (at, wheel.count);
        wheel.timers.insert(key, (asked, Arc::downgrade(connection)));
        if at < wheel.sleeps_until {
            wheel.sleeps_until = Time::ZERO;
            drop(wheel);
            self.wake();
        }
    }

    pub fn wake(&self) {
        self.waker.wake();
    }

    /// Fires those that were due at `now`, and none that those set.
    pub fn fire(&self, now: Time) {
        let due = {
            let mut wheel = lock(&self.wheel);
            wheel.sleeps_until = Time::ZERO;
            let later = wheel.timers.split_off(&(now, u64::MAX));
            std::mem::replace(&mut wheel.timers, later)
        };
        for (asked, connection) in due.into_values() {
            connection
                .upgrade()
                .iter()
                .for_each(|connection| _ = connection.guarded(|| connection.handle_timer(asked)));
        }
    }

    /// Announces a sleep on this descriptor until at most `limit`, and returns when it must end.
    pub fn begin_sleep(&self, limit: Time) -> Time {
        let mut wheel = lock(&self.wheel);
        wheel.sleeps_until = wheel.timers.first_key_value().map_or(limit, |((at, _), _)| limit.min(*at));
        wheel.sleeps_until
    }

    pub fn end_sleep(&self) {
        self.waker.reset();
    }
}

impl AsFd for Timers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.waker.as_fd()
    }
}
