//! Code that runs beside the application, and stays out of its way.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use nix::sys::signal::Signal::{self, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
use nix::sys::signal::{SigSet, SigmaskHow};

/// Keeps a fault that repeats from filling standard error and a core.
const PAUSE_AFTER_PANIC: Duration = Duration::from_millis(100);
/// A thread that has these blocked kills the process with them, past the application's crash handler.
const FAULTS: [Signal; 6] = [SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS];

/// Runs `step` until it returns `false`. The thread takes no signal but its own faults, and
/// outlives a panic, since other comms depend on it.
pub fn spawn(name: String, mut step: impl FnMut() -> bool + Send + 'static) -> io::Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    FAULTS.into_iter().for_each(|fault| blocked.remove(fault));
    let mask = blocked.thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = Builder::new().name(name).spawn(move || {
        while catch_unwind(AssertUnwindSafe(&mut step)).unwrap_or_else(|_| {
            std::thread::sleep(PAUSE_AFTER_PANIC);
            true
        }) {}
    });
    mask.thread_set_mask()?;
    thread
}

/// What the operator can do about a thread that could not start.
pub fn remedy(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EAGAIN) => {
            " (the process is at its limit on threads: raise ulimit -u, or the container's pids.max)"
        }
        _ => "",
    }
}

/// Handlers run in the reverse of the order in which they were registered.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the handler stays mapped.
    unsafe { libc::atexit(handler) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_blocks_all_signals_but_faults_and_its_parent_keeps_its_mask() {
        let before = SigSet::thread_get_mask().unwrap();
        let (tell, told) = std::sync::mpsc::channel();
        let step = move || tell.send(SigSet::thread_get_mask().unwrap()).is_err();
        spawn("masked".into(), step).unwrap().join().unwrap();
        let blocked = told.recv().unwrap();
        let open: Vec<_> = Signal::iterator().filter(|&signal| !blocked.contains(signal)).collect();
        assert_eq!(
            open,
            [SIGILL, SIGTRAP, SIGBUS, SIGFPE, Signal::SIGKILL, SIGSEGV, Signal::SIGSTOP, SIGSYS]
        );
        assert_eq!(SigSet::thread_get_mask().unwrap(), before);
    }
}
