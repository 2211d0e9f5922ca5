//! What the core needs from its driver: the time, the caller's buffers, and the kernel's view of a flow.

use std::ops::Range;
use std::time::Duration;

use super::flow_id::FlowId;

/// Time since an arbitrary origin that the driver chooses.
pub type Time = Duration;

/// A buffer that the caller lends from the post of a request until it is done or abandoned.
///
/// The core uses its bytes only while it has the message pinned, and gives a range that is being
/// written to one thread at a time.
pub trait Region: Clone {
    fn size(&self) -> usize;
    /// Whether a GPU is polling flags in it. Only final bytes may then go in, and only by [`write`](Self::write).
    fn is_polled(&self) -> bool;
    fn read<T>(&self, bytes: Range<usize>, read: impl FnOnce(&[u8]) -> T) -> T;
    fn modify<T>(&self, bytes: Range<usize>, modify: impl FnOnce(&mut [u8]) -> T) -> T;
    /// Stores `bytes` at `offset`; in ascending order, if the buffer is polled.
    fn write(&self, offset: usize, bytes: &[u8]);
}

/// What the kernel knows of a flow.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpInfo {
    /// How long the peer's kernel has owed an answer. `None` when it owes none, as with a peer that is
    /// only late or paused.
    pub silence: Option<Duration>,
    /// How long ago the peer's kernel last answered, if its window is closed. TCP then asks ever more rarely.
    pub blocked_for: Option<Duration>,
    pub min_round_trip: Option<Duration>,
    pub round_trip: Duration,
    /// Bytes that the peer's kernel has acknowledged.
    pub acked: u64,
    /// The largest packet that the kernel believes to pass.
    pub path_mtu: Option<u32>,
    /// It has lost packets on a long path, and the host allows no congestion control that bears that.
    pub is_loss_limited: bool,
}

/// The machine as the driver found it just before a timeout, so that the core makes no system call.
#[derive(Debug, Default)]
pub struct Host {
    /// For the flows that [`Endpoint::flows_to_inspect`](super::Endpoint::flows_to_inspect) named.
    pub flows: Vec<(FlowId, TcpInfo)>,
    /// How many more flows the process can afford; negative when it should give some up.
    pub spare_flows: isize,
    /// The threads that may carry the comm's bytes.
    pub threads: usize,
}

impl Host {
    pub(super) fn tcp(&self, id: FlowId) -> Option<&TcpInfo> {
        self.flows.iter().find(|(flow, _)| *flow == id).map(|(_, info)| info)
    }

    pub(super) fn silence(&self, id: FlowId) -> Option<Duration> {
        self.tcp(id)?.silence
    }
}
