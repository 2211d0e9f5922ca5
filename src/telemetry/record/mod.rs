//! A flight recorder: the file in which a process leaves its counters and last events.

mod abridge;
mod file;
mod format;
mod neighbours;
mod recorder;

pub use abridge::OTHERS;
pub use file::has_writer;
pub use format::{DRAFT_EXTENSION, EXTENSION, Record, Status};
pub use neighbours::loss_of_process;
pub use recorder::OUTLIVED_AFTER_MS;
pub(crate) use recorder::Recorder;

pub use crate::telemetry::journal::{Event, Level, unix_ms};
