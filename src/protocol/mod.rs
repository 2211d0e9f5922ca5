//! The protocol core: framing, scheduling and recovery, with no socket and no clock.
//!
//! A driver owns an [`Endpoint`], tells it what happened (`handle_*`) and asks it what to do
//! (`poll_*`). `docs/architecture.md` describes the protocol itself.
#![forbid(unsafe_code)]

pub mod card;
pub mod frame;

mod cells;
mod dialer;
mod endpoint;
mod failure;
mod flow;
mod liveness;
mod receiver;
mod ring;
mod sender;
mod tally;
mod transfer;

use std::time::Duration;

pub use endpoint::{Endpoint, Setup};
pub use failure::Failure;
pub use flow::{Action, FlowId, FlowSet, Loss};
pub use tally::{FlowReport, Tally};
pub use transfer::{Batch, Part, ReadPlan};

/// Time since an arbitrary origin that the driver chooses.
pub type Time = Duration;

/// Requests that a caller may have outstanding on one comm; NCCL's own limit.
pub const MAX_REQUESTS: usize = 32;
/// The largest message: NCCL reads a received size as a C `int`.
pub const MAX_MESSAGE: usize = i32::MAX as usize;
/// Messages up to this size go without credit. It covers every message of NCCL's LL protocol.
pub const EAGER_MAX: usize = 64 << 10;
/// Flows that one comm may use: enough for 320 Gbit/s under a cloud's 5 Gbit/s cap on each.
pub const MAX_FLOWS: usize = 64;
/// The most that a read may place in the driver's staging buffer: one eager frame and a header.
pub const STAGING_BYTES: usize = EAGER_MAX + 2 * frame::HEADER_BYTES;

/// Size of the sender's replay ring and of the receiver's stash, which mirrors it.
const EAGER_RING: usize = 4 * EAGER_MAX;
/// Copying this many bytes costs more than a system call, or a slice, of their own.
const WORTH_A_CALL: usize = 16 << 10;
/// After this many eager messages in a row the receiver stops volunteering credit, which would
/// double their packets, and the sender asks when it next needs some.
const EAGER_STREAK: u32 = 4;
/// How many messages a sender may run ahead of the receives that it knows are done.
const MESSAGE_WINDOW: u64 = 128;

/// Which way a comm carries messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Sender,
    Receiver,
}

impl Role {
    pub fn opposite(self) -> Self {
        match self {
            Self::Sender => Self::Receiver,
            Self::Receiver => Self::Sender,
        }
    }
}

/// A buffer that the caller lends from the post of a request until it is done or abandoned.
pub trait Region: Clone {
    fn size(&self) -> usize;
    /// Copies the whole buffer to `into`, which has its size.
    fn read(&self, into: &mut [u8]);
    /// Stores `bytes` at `offset`, in ascending order: a GPU may be polling flags in them.
    fn write(&self, offset: usize, bytes: &[u8]);
}

/// What the core asks of the machine when a timer fires.
pub trait Host {
    /// How long the peer's kernel has been silent on a flow that awaits its answer.
    /// `None` when nothing awaits one, as with a peer that is only late or paused.
    fn silence(&self, flow: FlowId) -> Option<Duration>;
    /// How long, in all, the flow has had bytes that waited on the network rather than on the peer's
    /// process. `None` if the kernel does not say.
    fn time_on_network(&self, _flow: FlowId) -> Option<Duration> {
        None
    }
    /// Whether the CPU, rather than the network, limits this comm, with no core to spare.
    fn cpu_bound(&self) -> bool;
    /// How many more flows the process can afford; negative when it should give some up.
    fn spare_flows(&self) -> isize;
}
