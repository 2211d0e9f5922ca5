//! Measures whether the thread that turns an event loop has time to spare.

use std::time::Duration;

use crate::protocol::Time;

/// A verdict covers this much time: several large messages.
const WINDOW: Duration = Duration::from_millis(8);
/// Even a thread that limits a ring waits for its peer some of the time.
const SATURATED_SHARE: f32 = 0.7;
/// A longer gap between a caller's polls is time off the CPU, or with nothing posted.
pub(super) const LONGEST_POLL_GAP: Duration = Duration::from_micros(20);
/// A worker's longer sleep is a pause in the job, not slack in the transfer.
pub(super) const LONGEST_WORKER_SLEEP: Duration = Duration::from_millis(2);

#[derive(Debug)]
pub(super) struct Meter {
    longest_gap: Duration,
    last: Time,
    busy: Duration,
    idle: Duration,
}

impl Meter {
    pub fn new(longest_gap: Duration) -> Self {
        Self { longest_gap, last: Time::ZERO, busy: Duration::ZERO, idle: Duration::ZERO }
    }

    /// Notes work from `start` to `end`. Now and then it returns whether the thread is saturated.
    pub fn record(&mut self, start: Time, end: Time) -> Option<bool> {
        self.idle += start.saturating_sub(self.last).min(self.longest_gap);
        self.busy += end.saturating_sub(start);
        self.last = end;
        let total = self.busy + self.idle;
        (total >= WINDOW).then(|| {
            self.idle = Duration::ZERO;
            std::mem::take(&mut self.busy).div_duration_f32(total) >= SATURATED_SHARE
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(busy_us: u64, gap_us: u64) -> bool {
        let mut meter = Meter::new(LONGEST_POLL_GAP);
        let at = |turn: u64| Time::from_micros(turn * (busy_us + gap_us));
        (0..).find_map(|turn| meter.record(at(turn), at(turn) + Duration::from_micros(busy_us))).unwrap()
    }

    #[test]
    fn time_off_the_cpu_is_not_spare_time() {
        assert_eq!([verdict(6, 4), verdict(8, 2), verdict(100, 5000)], [false, true, true]);
    }
}
