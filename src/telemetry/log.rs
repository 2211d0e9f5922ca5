//! Logging through NCCL's logger. Each line also goes to the journal, whatever `NCCL_DEBUG` says.

use std::ffi::{CString, c_ulong};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use braid_ffi::{NET_LOG_INFO, NET_LOG_INIT, NET_LOG_NET, NET_LOG_WARN, net_logger};

use crate::sync::{lock, lock_or_give_up};
use crate::sys::per_process::PerProcess;
use crate::telemetry::journal::{self, Level};

static LOGGER: PerProcess<Mutex<net_logger>> = PerProcess::new();

/// # Safety
/// `logger` must be callable from any thread until it is replaced.
pub(crate) unsafe fn set_logger(logger: net_logger) {
    *lock(LOGGER.get()) = logger;
}

/// An address in NCCL's code.
pub(crate) fn logger_address() -> Option<usize> {
    lock(LOGGER.get()).map(|logger| logger as usize)
}

/// Returns once no thread is in the logger, which NCCL may then take away.
pub(crate) fn silence() {
    if let Some(mut logger) = LOGGER.existing().and_then(lock_or_give_up) {
        *logger = None;
    }
}

pub(crate) fn warn(text: &str) {
    emit(Level::Warning, text);
}

pub(crate) fn info(text: &str) {
    emit(Level::Info, text);
}

/// For a line that every message would bring.
pub(crate) fn info_once(was_logged: &AtomicBool, text: &str) {
    if !was_logged.load(Relaxed) && !was_logged.swap(true, Relaxed) {
        info(text);
    }
}

/// Only information to NCCL, since the peer may be saving a checkpoint.
pub(crate) fn stall(text: &str) {
    emit(Level::Stall, text);
}

/// Notes for the record alone that a comm's last flow was closed from the far end, with no goodbye.
/// Call it at once, also for an idle comm: if the peer was killed, the launcher is about to end this
/// process too. `comm` holds the peer's first listener in brackets, as the warning of a failure does.
pub(crate) fn lost(comm: &str) {
    journal::note(Level::Loss, comm);
}

fn emit(level: Level, text: &str) {
    journal::note(level, text);
    let (level, subsystems) = match level {
        Level::Warning => (NET_LOG_WARN, c_ulong::MAX),
        // NCCL's default mask shows INIT but not NET.
        _ => (NET_LOG_INFO, NET_LOG_INIT | NET_LOG_NET),
    };
    let line = format!("NET/Braid : {text}").replace(char::is_control, "?");
    let logger = lock(LOGGER.get());
    if let (Some(logger), Ok(line)) = (*logger, CString::new(line)) {
        // SAFETY: `set_logger`'s caller guarantees the function, and the format takes one string.
        unsafe { logger(level, subsystems, c"braid".as_ptr(), 0, c"%s".as_ptr(), line.as_ptr()) };
    }
}
