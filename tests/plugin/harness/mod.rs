//! Plays NCCL's part: ranks that load the built library, and the hosts and links between them.

mod buffer;
mod nccl;
mod network;
mod pair;
mod rank;
mod stream;

use std::time::{Duration, Instant};

pub use braid_ffi::*;
pub use buffer::Buffer;
pub use nccl::{Comm, Handle, Listener, Nccl, Request, Role, library, profiled};
pub use network::{Flow, Host, Network, can_make_namespaces};
pub use pair::Pair;
pub use rank::{Job, Rank, Settings};
pub use stream::{Stream, Traffic};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// What takes milliseconds gets this long, so that only a hang fails on a loaded machine.
pub const DEADLINE: Duration = Duration::from_secs(30);

/// Polls until there is a value, and fails at the deadline.
#[track_caller]
pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "waited in vain for {what}");
        std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(20)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

pub fn sleep_ms(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

/// The time on a clock that all processes share.
pub fn now() -> Duration {
    nix::time::ClockId::CLOCK_MONOTONIC.now().unwrap().into()
}

#[track_caller]
pub fn assert_mentions(line: &str, parts: &[&str]) {
    for part in parts {
        assert!(line.contains(part), "{part:?} is not in {line:?}");
    }
}

/// Ends a test that cannot have namespaces.
macro_rules! require_root {
    () => {
        if !can_make_namespaces() {
            return;
        }
    };
}
pub(crate) use require_root;
