//! Braid, an NCCL network plugin that balances each connection over many TCP flows.
//!
//! `docs/architecture.md` gives the layout, and the direction of the imports.

pub mod abi;
pub mod config;
pub mod engine;
pub mod host;
pub mod protocol;
pub mod telemetry;

mod checksum;
mod connect;
mod error;
mod plugin;
mod sync;
mod sys;

/// The version of the plugin.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
