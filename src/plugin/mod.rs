//! NCCL's model of a network, in safe Rust: devices, listens, comms and requests.

mod advice;
mod comm;
mod context;
mod devices;
mod directory;
mod exit;
mod lifecycle;
mod monitor;
mod runtime;
mod setup;

pub(crate) use comm::{Comm, Request};
pub(crate) use context::Context;
pub(crate) use devices::{Device, with_devices};
pub(crate) use lifecycle::{at_exit, finalize, init, legacy_context};
pub(crate) use setup::{Listener, connect, listen};
