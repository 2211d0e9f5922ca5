//! The protocol core: framing, scheduling and recovery, with no socket and no clock.
//!
//! A driver owns an [`Endpoint`], tells it what happened (`handle_*`) and asks it what to do
//! (`poll_*`). `docs/architecture.md` describes the design, and `docs/wire.md` the bytes.
#![forbid(unsafe_code)]

pub mod frame;
pub mod handle;

mod backoff;
mod cells;
mod compat;
mod dialer;
mod endpoint;
mod failure;
mod features;
mod flow;
mod flow_id;
mod host;
mod limits;
mod liveness;
mod pool;
mod receive;
mod send;
mod tally;
mod transfer;

pub use compat::card;
pub use endpoint::Options;
pub use endpoint::{Endpoint, Setup};
pub use failure::Failure;
pub use failure::Symptom;
pub use features::Features;
pub use flow::{Action, Loss};
pub use flow_id::{FlowId, FlowSet};
pub use handle::Role;
pub use host::{Host, Region, Time};
pub(crate) use limits::LONG_PATH;
pub use limits::{EAGER_MAX, MAX_FLOWS, MAX_MESSAGE, MAX_REQUESTS, STAGING_BYTES};
pub use pool::Pool;
pub use send::budget::FlowBudget;
pub use tally::{FlowReport, Tally};
pub use transfer::{Batch, Part, ReadPlan};
