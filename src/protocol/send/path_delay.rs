//! How long a comm's path is, apart from its queues.

use std::time::Duration;

use crate::protocol::host::{Host, Time};
use crate::protocol::limits::LONG_PATH;

/// A queue may stand for long, but so may a detour.
const SHORTEST_LASTS: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct PathDelay {
    /// The shortest round trip that TCP has measured, and until when it is believed.
    pub shortest: Option<Duration>,
    shortest_until: Time,
    /// That, or more while every flow takes far longer: TCP keeps its shortest for minutes after a route has grown.
    pub round_trip: Duration,
}

impl PathDelay {
    /// A flow's own queue delays only TCP's smoothed round trip, and a busy receiver only the comm's own.
    pub fn update(&mut self, host: &Host, comms_own: Duration, now: Time) {
        let measured = host.flows.iter().filter_map(|(_, tcp)| Some((tcp.min_round_trip?, tcp.round_trip)));
        let Some((least, smoothed)) = measured.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1))) else { return };
        let shortest =
            self.shortest.filter(|&it| it < least && now < self.shortest_until).unwrap_or_else(|| {
                self.shortest_until = now + SHORTEST_LASTS;
                least
            });
        self.shortest = Some(shortest);
        self.round_trip = shortest.max(smoothed.min(comms_own).saturating_sub(LONG_PATH));
    }
}
