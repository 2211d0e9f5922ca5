//! What this machine offers: interfaces, CPUs and descriptors.

pub mod cpus;
pub mod interfaces;
pub(crate) mod nccl_tls;
pub mod nic;
pub(crate) mod route;
pub(crate) mod routing_table;

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, RawFd};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

pub use crate::sys::socket::is_loss_based;

/// How many descriptors the process may hold.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft)
}

pub fn name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// An anonymous file. glibc has a wrapper for this call only from 2.27, and releases must load on 2.17.
pub fn memory_file(name: &str) -> io::Result<File> {
    let name = CString::new(name)?;
    // SAFETY: the name ends in a null and outlives the call.
    let fd =
        Errno::result(unsafe { libc::syscall(libc::SYS_memfd_create, name.as_ptr(), libc::MFD_CLOEXEC) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd as RawFd) })
}
