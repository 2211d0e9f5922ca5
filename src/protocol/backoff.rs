//! The two ways in which Braid limits what it adds to a network: backoff and token buckets.

use std::time::Duration;

use super::host::Time;

/// A pause that doubles each time that an attempt is made, until one helps.
#[derive(Debug, Default)]
pub(super) struct Backoff {
    pause: Duration,
    pub not_before: Time,
}

impl Backoff {
    /// Rare enough to cost nothing, and soon enough to follow a network that has changed.
    pub const LONGEST: Duration = Duration::from_secs(30);

    pub fn halve(&mut self) {
        self.pause /= 2;
    }

    pub fn wait(&mut self, first: Duration, now: Time) {
        self.pause = (2 * self.pause).max(first).min(Self::LONGEST);
        self.not_before = now + self.pause;
    }
}

/// Starts full, at `DEPTH`. The last withdrawal may overdraw it, so that any size can pass.
#[derive(Debug, Default)]
pub(super) struct TokenBucket<const DEPTH: u64> {
    spent: u64,
}

impl<const DEPTH: u64> TokenBucket<DEPTH> {
    pub fn fill(&mut self, tokens: u64) {
        self.spent = self.spent.saturating_sub(tokens);
    }

    pub fn take(&mut self, tokens: u64) -> bool {
        let granted = self.spent < DEPTH;
        self.spent += if granted { tokens } else { 0 };
        granted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_doubles_up_to_its_limit() {
        let mut backoff = Backoff::default();
        let pauses = [(); 4].map(|()| {
            backoff.wait(Duration::from_secs(5), Time::ZERO);
            backoff.not_before.as_secs()
        });
        assert_eq!(pauses, [5, 10, 20, 30]);
    }

    #[test]
    fn an_overdraft_is_repaid_before_the_next_withdrawal() {
        let mut bucket = TokenBucket::<10>::default();
        bucket.fill(99);
        assert!(bucket.take(9) && bucket.take(6) && !bucket.take(1));
        bucket.fill(5);
        assert!(!bucket.take(1));
        bucket.fill(1);
        assert!(bucket.take(1));
    }
}
