//! Braid, an NCCL network plugin that balances each connection over many TCP flows.
//!
//! Imports point one way: [`abi`] → `comms` → [`io`] → `sys` → [`protocol`].

pub mod abi;
pub mod config;
pub mod host;
pub mod io;
pub mod protocol;
#[doc(hidden)]
pub mod record;
pub mod stats;

mod comms;
mod error;
mod journal;
mod log;
mod sync;
mod sys;

/// The version of the plugin.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
