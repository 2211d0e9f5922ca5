//! How the processes of a benchmark start, find each other and end together.

pub mod cores;
mod hub;
pub mod launcher;
pub mod memory;
pub mod network;
pub mod supervisor;
pub mod team;
mod wire;

/// Rank 0 serves every rank from a thread of its own, which is comfortable up to here.
pub const MAX_RANKS: usize = 1024;
