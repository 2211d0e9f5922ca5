//! A flight recorder: the file in which a process leaves its counters and last events.

mod format;
mod recorder;

pub use format::{EXTENSION, Record, Status};
pub(crate) use recorder::Recorder;

pub use crate::telemetry::journal::{Event, Level, unix_ms};
