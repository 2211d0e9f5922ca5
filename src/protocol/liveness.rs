//! Tells a peer that cannot be reached from one that is late or paused.
//!
//! The kernel of a late peer still answers TCP, so only the kernel's silence counts.

use std::time::Duration;

use super::flow::{Flows, Stage};
use super::host::{Host, Time};

/// How often a comm with pending work checks. Timeouts are whole seconds.
pub(super) const CHECK_EVERY: Duration = Duration::from_millis(500);
/// A longer gap between checks means that this process was paused, which is not the peer's fault.
const LONGEST_STEP: Duration = Duration::from_secs(1);
/// Keep-alive probes reveal a silence at most this long after it began.
const DETECTION_LAG: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Liveness {
    checked: Time,
    pending_for: Duration,
    unreachable_for: Duration,
}

impl Liveness {
    pub fn rest(&mut self, now: Time) {
        *self = Self { checked: now, ..Self::default() };
    }

    /// Marks silent flows, and returns for how long the peer has been unreachable.
    pub fn check(&mut self, flows: &mut Flows, host: &impl Host, now: Time) -> Duration {
        if now < self.checked + CHECK_EVERY {
            return self.unreachable_for;
        }
        let previous = std::mem::replace(&mut self.checked, now);
        let step = (now - previous).min(LONGEST_STEP);
        self.pending_for += step;
        let mut shortest = None;
        if flows.iter().any(|flow| flow.is_open() && flow.heard > previous) {
            shortest = Some(Duration::ZERO);
        } else {
            for flow in flows.iter_mut().filter(|flow| !matches!(flow.stage, Stage::Dialing { .. })) {
                let silence = host.silence(flow.id).unwrap_or_default();
                // Longer than the pause between a sender's probes, whose answer may be on its way.
                flow.silent = silence > 2 * CHECK_EVERY || (flow.silent && silence > Duration::ZERO);
                shortest = Some(shortest.map_or(silence, |other: Duration| other.min(silence)));
            }
        }
        self.unreachable_for = match shortest {
            Some(silence) if silence <= 2 * CHECK_EVERY => Duration::ZERO,
            silence => {
                let known = silence.unwrap_or_default().min(self.pending_for).min(DETECTION_LAG);
                known.max(self.unreachable_for + step)
            }
        };
        self.unreachable_for
    }

    pub fn next_check(&self) -> Time {
        self.checked + CHECK_EVERY
    }
}
