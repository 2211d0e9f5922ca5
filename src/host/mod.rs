//! What this machine offers: interfaces, CPUs and descriptors.

pub mod cpus;
pub mod interfaces;
pub mod nic;

use nix::sys::resource::{Resource, getrlimit};

/// How many descriptors the process may hold.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft)
}

pub fn name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}
