//! Emulated networks, made of network namespaces. They need root, iproute2 and nftables.
//!
//! An [`Emulator`] builds the network that a [`Profile`] describes. A test that wants another
//! topology joins [`Host`]s itself, and limits their rates with a [`Shaper`].

pub mod control;
mod emulator;
mod host;
mod profile;
mod shaper;
mod switch;

pub use emulator::{Counts, Emulator};
pub use host::{Flow, Host};
pub use profile::{CLOUDS, Fault, PRESETS, Preset, Profile};
pub use shaper::Shaper;
