//! Limits that both ends of a comm, or the core and its driver, must agree on.

use std::time::Duration;

/// Requests that a caller may have outstanding on one comm; NCCL's own limit.
pub const MAX_REQUESTS: usize = 32;
/// The largest message: NCCL reads a received size as a C `int`.
pub const MAX_MESSAGE: usize = i32::MAX as usize;
/// Flows that one comm may use: enough for 320 Gbit/s under a cloud's 5 Gbit/s cap on each.
pub const MAX_FLOWS: usize = 64;
/// A chunk is checked and then copied, or the reverse, and this much stays in the cache between the two.
pub const MAX_CHUNK: usize = 1 << 20;
const _: () = assert!(MAX_CHUNK <= braid_codec::MAX_INPUT);
/// Chunks start at multiples of a page, and so of the 128-byte lines that NCCL's LL128 must get whole.
pub const CHUNK_ALIGNMENT: u32 = 4096;
/// Copying this many bytes costs more than a system call. Fewer measure latency, not rate.
pub const BULK: usize = 16 << 10;
/// Copying a message of up to this size for replay costs less than an acknowledgement of it.
pub(super) const EAGER_MAX: usize = 64 << 10;
/// From this round trip on, a stray loss costs CUBIC seconds.
pub const LONG_PATH: Duration = Duration::from_millis(10);

/// How many messages a sender may run ahead of the receives that it knows are done.
pub(super) const MESSAGE_WINDOW: u64 = 128;
/// Bounds what a comm sends ahead of its receives, and what it copies for replay: 4 Gbit/s over 60 ms,
/// and several times what a socket holds by default.
pub(super) const BYTE_WINDOW: u64 = 32 << 20;
