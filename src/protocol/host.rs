//! What the core needs from its driver: the time, the caller's buffers, and facts about the machine.

use std::time::Duration;

use super::flow_id::FlowId;

/// Time since an arbitrary origin that the driver chooses.
pub type Time = Duration;

/// A buffer that the caller lends from the post of a request until it is done or abandoned.
pub trait Region: Clone {
    fn size(&self) -> usize;
    /// Copies the whole buffer to `into`, which has its size.
    fn read(&self, into: &mut [u8]);
    /// Stores `bytes` at `offset`, in ascending order: a GPU may be polling flags in them.
    fn write(&self, offset: usize, bytes: &[u8]);
    /// Whether a GPU is polling flags in it. The kernel's copy stores in any order, so only
    /// [`write`](Self::write) may fill such a buffer.
    fn is_polled(&self) -> bool {
        false
    }
}

/// What the core asks of the machine when a timer fires.
pub trait Host {
    /// How long the peer's kernel has been silent on a flow that awaits its answer.
    /// `None` when nothing awaits one, as with a peer that is only late or paused.
    fn silence(&self, flow: FlowId) -> Option<Duration>;
    /// No longer asked.
    fn time_on_network(&self, _flow: FlowId) -> Option<Duration> {
        None
    }
    /// The shortest round trip that TCP has measured on a flow.
    fn min_round_trip(&self, _flow: FlowId) -> Option<Duration> {
        None
    }
    /// TCP's smoothed round trip on a flow.
    fn round_trip(&self, _flow: FlowId) -> Option<Duration> {
        None
    }
    /// The largest packet that the kernel believes to pass on a flow.
    fn path_mtu(&self, _flow: FlowId) -> Option<u32> {
        None
    }
    /// The bytes that the comm's interface has sent, for all processes together.
    fn interface_bytes(&self) -> Option<u64> {
        None
    }
    /// Whether the CPU, rather than the network, limits this comm, with no core to spare.
    fn cpu_bound(&self) -> bool;
    /// How many more flows the process can afford; negative when it should give some up.
    fn spare_flows(&self) -> isize;
}
