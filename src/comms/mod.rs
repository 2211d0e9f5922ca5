//! NCCL's model of a network, in safe Rust: devices, listens, comms and requests.

mod comm;
mod context;
mod devices;
mod directory;
mod lifecycle;
mod monitor;
mod runtime;

pub(crate) use comm::{Comm, Request};
pub(crate) use context::{Context, Listener};
pub(crate) use devices::Device;
pub(crate) use lifecycle::{at_exit, finalize, init, legacy_context, with_devices};
