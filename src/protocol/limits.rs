//! Limits that both ends of a comm, or the core and its driver, must agree on.

use std::time::Duration;

/// Requests that a caller may have outstanding on one comm; NCCL's own limit.
pub const MAX_REQUESTS: usize = 32;
/// The largest message: NCCL reads a received size as a C `int`.
pub const MAX_MESSAGE: usize = i32::MAX as usize;
/// A send up to this size is done as soon as it is written, since a copy costs less than an
/// acknowledgement. It covers every message of NCCL's LL protocol.
pub const EAGER_MAX: usize = 64 << 10;
/// Flows that one comm may use: enough for 320 Gbit/s under a cloud's 5 Gbit/s cap on each.
pub const MAX_FLOWS: usize = 64;
pub const HEADER_BYTES: usize = 32;
/// The most that a read may place in the driver's staging buffer: one eager frame and a header.
pub const STAGING_BYTES: usize = EAGER_MAX + 2 * HEADER_BYTES;
/// From this round trip on, a stray loss costs CUBIC seconds, and a trial of more flows takes as long.
pub(crate) const LONG_PATH: Duration = Duration::from_millis(10);

/// How many messages a sender may run ahead of the receives that it knows are done.
pub(super) const MESSAGE_WINDOW: u64 = 128;
/// Bounds what a comm sends ahead of credit, and what it copies for replay: 4 Gbit/s over 60 ms,
/// and several times what a socket holds by default.
pub(super) const BYTE_WINDOW: u64 = 32 << 20;
/// Without [`AHEAD_OF_CREDIT`](super::Features::AHEAD_OF_CREDIT), eager messages must fit in a
/// ring of this size at the receiver.
pub(super) const EAGER_RING: usize = 4 * EAGER_MAX;
/// Copying this many bytes costs more than a system call. Fewer measure latency, not rate.
pub(super) const BULK: usize = 16 << 10;
