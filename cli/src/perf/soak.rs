//! Runs of any length, in bounded memory.

use std::time::Duration;

use fastrand::Rng;

use super::report::Percentiles;

/// Percentiles are exact up to this many steps. Beyond, they are of an even sample, with 1,000 above p99.
const KEPT_STEPS: usize = 100_000;
/// Every rank's times for a batch of steps go to rank 0 in one message.
const BATCH_STEPS: u64 = 1000;
/// A batch is planned from the pace so far, so this bounds how far a change of pace overshoots.
const BATCH_TIME: Duration = Duration::from_secs(5);

/// Reads `90`, which is seconds, `5m` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim();
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    // To humantime, M is a month.
    let duration = seconds.or_else(|| humantime::parse_duration(&text.to_lowercase()).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a time above 0, such as 90s, 5m or 12h")
}

#[derive(Clone, Copy)]
pub enum Length {
    Steps(u64),
    Time(Duration),
}

impl Length {
    /// How many steps to run next, after `done` have taken `elapsed`. It is 0 at the end.
    pub fn next_batch(self, done: u64, elapsed: Duration) -> u64 {
        match self {
            Self::Steps(steps) => (steps - done).min(BATCH_STEPS),
            Self::Time(_) if done == 0 => 1,
            Self::Time(time) => {
                let ahead = time.saturating_sub(elapsed).min(BATCH_TIME).min(elapsed);
                ((done as f64 * ahead.div_duration_f64(elapsed)).ceil() as u64).min(BATCH_STEPS)
            }
        }
    }
}

/// For each step, some times in microseconds. It is a reservoir sample.
pub struct StepTimes {
    kept: Vec<Vec<f64>>,
    seen: usize,
    rng: Rng,
}

impl StepTimes {
    pub fn new() -> Self {
        Self { kept: Vec::new(), seen: 0, rng: Rng::with_seed(0) }
    }

    pub fn add(&mut self, times: Vec<f64>) {
        self.seen += 1;
        if self.kept.len() < KEPT_STEPS {
            self.kept.push(times);
        } else if let Some(replaced) = self.kept.get_mut(self.rng.usize(..self.seen)) {
            *replaced = times;
        }
    }

    /// The nearest-rank percentiles of each step's time `column`.
    pub fn percentiles(&self, column: usize) -> Percentiles {
        let mut times: Vec<_> = self.kept.iter().map(|step| step[column]).collect();
        times.sort_by(f64::total_cmp);
        let at = |percent: usize| times[(times.len() * percent).div_ceil(100) - 1];
        Percentiles { p50_us: at(50), p99_us: at(99) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn percentiles(count: u32) -> (f64, f64) {
        let mut times = StepTimes::new();
        (1..=count).rev().for_each(|time| times.add(vec![time.into()]));
        assert!(times.kept.len() <= KEPT_STEPS);
        let Percentiles { p50_us, p99_us } = times.percentiles(0);
        (p50_us, p99_us)
    }

    #[test]
    fn percentiles_are_times_that_were_measured() {
        assert_eq!([1, 20, 200].map(percentiles), [(1.0, 1.0), (10.0, 20.0), (100.0, 198.0)]);
    }

    #[test]
    fn a_long_run_is_sampled_from_end_to_end() {
        let (p50, p99) = percentiles(400_000);
        assert!((p50 - 200_000.0).abs() < 2000.0 && (p99 - 396_000.0).abs() < 2000.0, "{p50} {p99}");
    }

    #[test]
    fn a_run_ends_with_the_first_step_past_its_time_or_its_count() {
        let steps = |length: Length, step_ms: u64| {
            let mut done = 0;
            while let batch @ 1.. = length.next_batch(done, Duration::from_millis(done * step_ms)) {
                done += batch;
            }
            done
        };
        let minute = Length::Time(Duration::from_secs(60));
        assert_eq!([7, 7000, 70_000].map(|step_ms| steps(minute, step_ms)), [8572, 9, 1]);
        assert_eq!(steps(Length::Steps(12_345), 7), 12_345);
    }

    #[test]
    fn durations_are_read_as_typed() {
        for text in ["300", "300s", " 5m", "5M", "5 min", "4m 60s", "300.0"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(300)), "{text}");
        }
        for text in ["", "0", "0s", "-1", "soon", "inf", "nan"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
