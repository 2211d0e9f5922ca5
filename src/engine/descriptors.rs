//! How many flows a process can afford.

use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::time::Duration;

use crate::host;
use crate::sys::clock::{self, SharedTime};

/// Spare flows may take this share of the descriptor limit. Peers take as many again for the
/// flows that they send on, and the rest is the application's.
const DESCRIPTOR_SHARE: u64 = 4;
/// Far more than any link needs: 400 Gbit/s in flows of 400 Mbit/s.
const MOST_SPARE_FLOWS: u64 = 1024;
/// After descriptors or ports ran out, comms shed flows for this long.
const SHORTAGE_LASTS: Duration = Duration::from_secs(5);

pub(crate) struct Descriptors {
    /// How many more flows senders may have, beyond the first of each.
    spare_flows: AtomicIsize,
    shortage_until: SharedTime,
}

impl Descriptors {
    pub(super) fn new() -> Self {
        let spare_flows = (host::descriptor_limit() / DESCRIPTOR_SHARE).min(MOST_SPARE_FLOWS) as isize;
        Self { spare_flows: spare_flows.into(), shortage_until: SharedTime::default() }
    }

    /// Negative when the process should give some up.
    pub(super) fn spare_flows(&self) -> isize {
        // Comms that grow at the same moment may overshoot a little, which is no reason to shed.
        if clock::now() < self.shortage_until.get() { -1 } else { self.spare_flows.load(Relaxed).max(0) }
    }

    pub(super) fn count_spare_flows(&self, change: isize) {
        self.spare_flows.fetch_sub(change, Relaxed);
    }

    pub fn handle_shortage(&self) {
        self.shortage_until.set(clock::now() + SHORTAGE_LASTS);
    }
}
