//! What a comm counts about itself.

use std::time::Duration;

use super::flow_id::FlowId;
use super::host::Time;

/// What pending work is waiting for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Wait {
    #[default]
    Nothing,
    /// Bytes are on their way.
    Network,
    /// The peer has not posted its half of the transfer.
    Peer,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub messages: u64,
    /// Payload of the messages that are complete.
    pub bytes: u64,
    /// Payload sent a second time, or received and thrown away.
    pub resent_bytes: u64,
    /// Flows that were lost, or given up as slow or silent.
    pub replacements: u64,
    /// Frames that failed their check.
    pub damaged_frames: u64,
    /// Payload that compression kept off the wire.
    pub saved_bytes: u64,
    pub network_wait: Duration,
    pub peer_wait: Duration,
    waiting: Wait,
    since: Time,
}

impl Tally {
    pub(super) fn wait_for(&mut self, what: Wait, now: Time) {
        if what != self.waiting {
            *self = self.at(now);
            self.waiting = what;
        }
    }

    pub fn waits_for_peer(&self) -> bool {
        self.waiting == Wait::Peer
    }

    /// The counts with the present wait included.
    pub(super) fn at(mut self, now: Time) -> Self {
        let waited = now.saturating_sub(self.since);
        match self.waiting {
            Wait::Nothing => {}
            Wait::Network => self.network_wait += waited,
            Wait::Peer => self.peer_wait += waited,
        }
        self.since = self.since.max(now);
        self
    }
}

#[derive(Clone, Copy, Debug)]
pub struct FlowReport {
    pub id: FlowId,
    pub rail: usize,
    /// Bytes that the flow has delivered.
    pub bytes: u64,
    /// Bytes a second while it has work; only a sender measures it.
    pub rate: Option<f64>,
    pub resent_bytes: u64,
    pub benched: bool,
}
