//! A middlebox that drops packets, or answers them with resets, by their size and direction.

use nccl_net_braid::protocol::Time;

use super::packet::{HEADERS, Kind, Packet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Drop,
    Reset,
    /// As from a full table of connections: those that are open pass.
    DropDials,
}

#[derive(Clone, Copy, Debug)]
pub struct Filter {
    /// The smallest and the largest packet that it catches, with their headers.
    pub sizes: (usize, usize),
    /// Whether it looks at what senders, and what receivers, send.
    pub sides: [bool; 2],
    /// The one rail that it sits on; `None` is all.
    pub rail: Option<usize>,
    pub verdict: Verdict,
    pub until: Time,
}

impl Filter {
    /// A port with this MTU, which sends no ICMP message.
    pub fn black_hole(mtu: usize) -> Self {
        Self {
            sizes: (mtu + 1, usize::MAX),
            sides: [true; 2],
            rail: None,
            verdict: Verdict::Drop,
            until: Time::MAX,
        }
    }

    /// Whether keep-alive and window probes go unanswered. They and their answers are bare headers.
    pub fn drops_probes(self, now: Time) -> bool {
        self.verdict == Verdict::Drop && self.catches(HEADERS, now)
    }

    /// A burst of segments shares the fate of its first.
    pub fn judge(self, packet: &Packet, mss: usize, now: Time) -> Option<Verdict> {
        let is_caught = self.catches(HEADERS + packet.payload().min(mss), now)
            && (self.verdict != Verdict::DropDials || matches!(packet.kind, Kind::Syn));
        (is_caught && self.sides[packet.side]).then_some(self.verdict)
    }

    fn catches(self, size: usize, now: Time) -> bool {
        (self.sizes.0..=self.sizes.1).contains(&size) && now < self.until
    }
}
