//! The logger that a plugin is given: warnings always, the rest under `NCCL_DEBUG=INFO`.

use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::io::Write;
use std::sync::LazyLock;

use braid_ffi::{NET_LOG_WARN, net_logger};

unsafe extern "C" {
    fn braid_cli_log(
        level: c_int,
        flags: c_ulong,
        file: *const c_char,
        line: c_int,
        format: *const c_char,
        ...
    );
}

pub const LOGGER: net_logger = Some(braid_cli_log);

static VERBOSE: LazyLock<bool> = LazyLock::new(|| {
    let level = std::env::var("NCCL_DEBUG").unwrap_or_default();
    ["INFO", "TRACE"].iter().any(|name| level.trim().eq_ignore_ascii_case(name))
});

#[unsafe(no_mangle)]
unsafe extern "C" fn braid_cli_log_line(level: c_int, text: *const c_char) {
    if level != NET_LOG_WARN && !*VERBOSE {
        return;
    }
    // SAFETY: log.c passes a terminated buffer that outlives this call.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    let level = if level == NET_LOG_WARN { "WARN" } else { "INFO" };
    // One write keeps the lines of several ranks apart, and `#` keeps them out of a parsed table.
    let line = format!("# [{}] NCCL {level} {}\n", std::process::id(), text.trim_end());
    let _ = std::io::stderr().write_all(line.as_bytes());
}
