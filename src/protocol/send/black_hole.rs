//! Black hole detection, after RFC 8899: a path that drops large packets and sends no ICMP message.
//!
//! Handshakes pass on such a path, so flow after flow opens and then sticks. New flows then use
//! smaller packets.

use std::time::Duration;

use crate::protocol::host::Time;
use crate::protocol::liveness::SETBACK_LASTS;

/// Ethernet's MTU, the least of IPv6, which fits any tunnel, and the least of IPv4.
const PACKET_SIZES: [u16; 3] = [1500, 1280, 576];
/// Flows that stick closer together than this may all have met one outage.
const STEP_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(in crate::protocol) struct BlackHole {
    /// The largest packet that new flows may send.
    pub packet_limit: Option<u16>,
    /// The comm's progress when the limit was set.
    pub limited_at: u64,
    run: Option<Run>,
}

/// Flows that stuck one after another, with nothing delivered between them.
#[derive(Clone, Copy, Debug)]
struct Run {
    progress: u64,
    first: Time,
    latest: Time,
}

impl BlackHole {
    /// Notes a flow, opened at `born`, that was given up with data in flight. Returns whether the limit has fallen.
    pub fn handle_stuck(&mut self, born: Time, path_mtu: Option<u32>, progress: u64, now: Time) -> bool {
        let ongoing = self.run.filter(|run| run.progress == progress && now < run.latest + SETBACK_LASTS);
        let first = ongoing.map_or(now, |run| run.first);
        let current = self.packet_limit.map(u32::from).or(path_mtu).unwrap_or(u32::MAX);
        let smaller = PACKET_SIZES.into_iter().find(|&size| u32::from(size) < current);
        // Only a handshake since the trouble began shows that small packets pass.
        let steps = smaller.is_some() && born >= first && now >= first + STEP_AFTER;
        self.run = Some(Run { progress, first: if steps { now } else { first }, latest: now });
        if steps {
            (self.packet_limit, self.limited_at) = (smaller, progress);
        }
        steps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(path_mtu: u32, stuck: &[(u64, u64)]) -> Option<u16> {
        let mut hole = BlackHole::default();
        for &(progress, millis) in stuck {
            let now = Time::from_millis(millis);
            hole.handle_stuck(now, Some(path_mtu), progress, now);
        }
        hole.packet_limit
    }

    #[test]
    fn packets_shrink_only_while_flows_keep_sticking_and_nothing_arrives() {
        assert_eq!(limit(9000, &[(0, 0), (0, 999)]), None);
        assert_eq!(limit(9000, &[(0, 0), (0, 1000)]), Some(1500));
        assert_eq!(limit(9000, &[(0, 0), (1, 1000)]), None);
        assert_eq!(limit(9000, &[(0, 0), (0, 3000)]), None);
        assert_eq!(limit(1500, &[(0, 0), (0, 1000), (0, 1999)]), Some(1280));
        assert_eq!(limit(1500, &[(0, 0), (0, 1000), (0, 2000), (0, 3000)]), Some(576));
    }

    #[test]
    fn a_flow_older_than_the_trouble_says_nothing_of_packet_sizes() {
        let (mut hole, at) = (BlackHole::default(), Time::from_millis);
        assert!(!hole.handle_stuck(at(0), Some(9000), 0, at(100)));
        assert!(!hole.handle_stuck(at(99), Some(9000), 0, at(1100)));
        assert!(hole.handle_stuck(at(100), Some(9000), 0, at(1100)));
    }
}
