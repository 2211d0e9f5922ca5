//! The protocol core: framing, scheduling and recovery, with no socket and no clock.
//!
//! A driver keeps a comm's [`Endpoint`] under a lock, tells it what happened (`handle_*`) and asks it what
//! to do (`poll_*`). The endpoint deals in frames and never touches their bytes. Each flow's [`Reader`] and
//! [`Writer`] do that, outside the lock. `docs/architecture.md` describes the design.
#![forbid(unsafe_code)]

pub mod wire;

mod backoff;
mod copy;
mod failure;
mod flow;
mod flow_id;
mod host;
mod limits;
mod pool;
mod receive;
mod send;
mod session;
mod stream;
mod tally;

pub use copy::{Copied, CopyJob};
pub use failure::{Failure, Symptom};
pub use flow::{Action, Loss};
pub use flow_id::FlowId;
pub use host::{Host, Region, TcpInfo, Time};
pub use limits::{BULK, LONG_PATH, MAX_CHUNK, MAX_FLOWS, MAX_MESSAGE, MAX_REQUESTS};
pub use pool::{POOL_BYTES, Pool};
pub use send::budget::FlowBudget;
pub use send::compression::Compression;
pub use send::path_mtu::PeerHost;
pub use session::{Endpoint, Setup};
pub use stream::{
    MAX_PARTS, Part, ReadPlan, Reader, STAGING_BYTES, SharedEndpoint, Stream, Target, Writer, Written,
};
pub use tally::{FlowReport, Tally};
pub use wire::handshake::Role;
