//! The counters that a process publishes, and their text form.
//!
//! Each second the plugin rewrites an anonymous file named [`FILE_NAME`], which a reader finds in
//! `/proc/PID/fd`. It opens no port and vanishes with the process. A reader may meet a rewrite, so
//! it accepts a text only when two reads in a row agree. The last line repeats the time of the
//! text's start, which shows a rewrite that was paused halfway.
//!
//! A line is a kind and then `key=value` words. Readers skip kinds and keys that they do not
//! know, so a release may add both.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::str::FromStr;

/// `/proc/PID/fd/N` links to `/memfd:braid-stats (deleted)`.
pub const FILE_NAME: &str = "braid-stats";
const FIRST_LINE: &str = "braid-stats 1";
const LAST_LINE: &str = "end";

/// Declares a record, with its line in the text form.
macro_rules! record {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $kind:ty,)* }) => {
        $(#[$about])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name {
            $($(#[$doc])* pub $field: $kind,)*
        }

        impl $name {
            pub(crate) fn write(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                $(write!(f, " {}={}", stringify!($field), self.$field)?;)*
                Ok(())
            }

            pub(crate) fn read(words: &HashMap<&str, &str>) -> Self {
                Self { $($field: words.get(stringify!($field)).and_then(|text| text.parse().ok()).unwrap_or_default(),)* }
            }
        }
    };
}
pub(crate) use record;

record! {
    /// Who a comm talks to. No field holds white space.
    PeerKey {
        host: String,
        /// The peer's listener, which tells the processes of one host apart.
        address: String,
        interface: String,
        /// `send` or `receive`.
        direction: String,
    }
}

record! {
    /// Sums over comms, closed ones included, so they never fall.
    Counters {
        messages: u64,
        bytes: u64,
        /// Sent a second time, or received and dropped.
        resent_bytes: u64,
        /// Flows lost, or given up as slow or silent; the sending side counts them.
        replacements: u64,
        /// Time with bytes on their way.
        network_wait_us: u64,
        /// Time that a posted request waited for the peer to post its half.
        peer_wait_us: u64,
        /// Frames that arrived from this peer and failed their check. Each was sent again.
        damaged_frames: u64,
        /// The part of `bytes` that compression kept off the wire.
        saved_bytes: u64,
        /// The longest round trip among the flows, added for each second. Its rate is their mean.
        round_trip_sum_us: u64,
    }
}

record! {
    /// The open comms, at this moment.
    Gauges {
        comms: u64,
        /// All of them, listed or not.
        flows: u64,
        pending: u64,
        /// The longest that any has had requests pending and completed none.
        stalled_s: u64,
    }
}

record! {
    Flow {
        /// Numbers the process's comms.
        comm: u64,
        /// Numbers the comm's flows; a replacement has a new one.
        serial: u64,
        interface: String,
        bytes: u64,
        /// Bytes a second while it has work; 0 at a receiver, or until measured.
        rate: u64,
        /// TCP's smoothed round trip.
        round_trip_us: u64,
        resent_bytes: u64,
        benched: bool,
    }
}

record! {
    Process {
        version: String,
        /// `epoll` or `uring`.
        io: String,
        /// Worker threads that have been started.
        workers: u64,
        /// Connections to the listeners that were turned away.
        refused: u64,
        /// When the counters were read, on a monotonic clock of the process.
        uptime_ms: u64,
    }
}

record! {
    /// Who publishes. No field holds white space.
    Origin {
        host: String,
        pid: u32,
        /// Empty if no launcher gave one.
        rank: String,
        /// The launcher's name for the job, or else NCCL's for the first communicator; empty if neither is known.
        job: String,
        /// Empty outside Kubernetes.
        pod: String,
        /// Names the kernel and its network namespace, which tells hosts of one name apart.
        machine: String,
        /// The addresses by which its peers know it, with commas between them.
        listeners: String,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub key: PeerKey,
    pub counters: Counters,
    pub gauges: Gauges,
    pub flows: Vec<Flow>,
}

impl Peer {
    /// The longest among its flows.
    pub fn round_trip_us(&self) -> Option<u64> {
        self.flows.iter().map(|flow| flow.round_trip_us).max()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    pub process: Process,
    pub origin: Origin,
    pub peers: Vec<Peer>,
}

impl Counters {
    /// The payload that crossed the network, by which a link's speed is judged.
    pub fn wire_bytes(&self) -> u64 {
        self.bytes.saturating_sub(self.saved_bytes)
    }
}

// A reader sums what other processes wrote, which may be anything.
impl std::ops::AddAssign<&Self> for Counters {
    fn add_assign(&mut self, other: &Self) {
        self.messages = self.messages.saturating_add(other.messages);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.resent_bytes = self.resent_bytes.saturating_add(other.resent_bytes);
        self.replacements = self.replacements.saturating_add(other.replacements);
        self.network_wait_us = self.network_wait_us.saturating_add(other.network_wait_us);
        self.peer_wait_us = self.peer_wait_us.saturating_add(other.peer_wait_us);
        self.damaged_frames = self.damaged_frames.saturating_add(other.damaged_frames);
        self.saved_bytes = self.saved_bytes.saturating_add(other.saved_bytes);
        self.round_trip_sum_us = self.round_trip_sum_us.saturating_add(other.round_trip_sum_us);
    }
}

impl std::ops::AddAssign<&Self> for Gauges {
    fn add_assign(&mut self, other: &Self) {
        self.comms = self.comms.saturating_add(other.comms);
        self.flows = self.flows.saturating_add(other.flows);
        self.pending = self.pending.saturating_add(other.pending);
        self.stalled_s = self.stalled_s.max(other.stalled_s);
    }
}

impl Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{FIRST_LINE}\nprocess")?;
        self.process.write(f)?;
        f.write_str("\norigin")?;
        self.origin.write(f)?;
        for peer in &self.peers {
            f.write_str("\npeer")?;
            peer.key.write(f)?;
            peer.counters.write(f)?;
            peer.gauges.write(f)?;
            for flow in &peer.flows {
                f.write_str("\nflow")?;
                flow.write(f)?;
            }
        }
        writeln!(f, "\n{LAST_LINE} uptime_ms={}", self.process.uptime_ms)
    }
}

impl FromStr for Snapshot {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::from_lines(&mut text.lines())
    }
}

impl Snapshot {
    /// Takes the lines up to and with its last.
    pub(crate) fn from_lines<'a>(lines: &mut impl Iterator<Item = &'a str>) -> Result<Self, &'static str> {
        if lines.next() != Some(FIRST_LINE) {
            return Err("the counters are in an unknown format");
        }
        let mut snapshot = Self::default();
        for (kind, words) in lines.map(split) {
            match (kind, snapshot.peers.last_mut()) {
                (LAST_LINE, _) if Process::read(&words).uptime_ms == snapshot.process.uptime_ms => {
                    return Ok(snapshot);
                }
                (LAST_LINE, _) => break,
                ("process", _) => snapshot.process = Process::read(&words),
                ("origin", _) => snapshot.origin = Origin::read(&words),
                ("flow", Some(peer)) => peer.flows.push(Flow::read(&words)),
                ("peer", _) => snapshot.peers.push(Peer {
                    key: PeerKey::read(&words),
                    counters: Counters::read(&words),
                    gauges: Gauges::read(&words),
                    flows: Vec::new(),
                }),
                _ => {}
            }
        }
        Err("the counters are cut short, or half rewritten")
    }
}

/// A line's kind and words.
pub(crate) fn split(line: &str) -> (&str, HashMap<&str, &str>) {
    let mut words = line.split(' ');
    (words.next().unwrap_or_default(), words.filter_map(|word| word.split_once('=')).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_survives_its_text_and_later_additions() {
        let peer = Peer {
            key: PeerKey { host: "gpu-1".into(), address: "[::1]:7".into(), ..PeerKey::default() },
            counters: Counters { bytes: 9, ..Counters::default() },
            gauges: Gauges { pending: 2, ..Gauges::default() },
            flows: vec![Flow { rate: 5, benched: true, ..Flow::default() }],
        };
        let snapshot = Snapshot {
            process: Process { uptime_ms: 3, ..Process::default() },
            origin: Origin { job: "7.0".into(), ..Origin::default() },
            peers: vec![peer],
        };
        let text = snapshot.to_string();
        assert_eq!(text.replace("\nflow", " new=1\nrail a=b\nflow").parse(), Ok(snapshot));
        assert!(text[..text.len() - 4].parse::<Snapshot>().is_err());
    }

    #[test]
    fn half_a_rewrite_is_refused() {
        let at = |uptime_ms| Snapshot {
            process: Process { uptime_ms, ..Process::default() },
            ..Snapshot::default()
        };
        let (old, new) = (at(1000).to_string(), at(2000).to_string());
        let middle = old.rfind(LAST_LINE).unwrap();
        assert!([&new[..middle], &old[middle..]].concat().parse::<Snapshot>().is_err());
    }
}
