//! What Braid tells the operator: the log, the counters, and the record that outlives a process.

pub(crate) mod journal;
pub(crate) mod log;
pub(crate) mod origin;
pub mod record;
pub mod stats;
