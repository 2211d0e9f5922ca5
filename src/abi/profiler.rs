//! Tells NCCL's profiler of each request, as a socket event.

use std::ffi::c_void;
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::Mutex;

use braid_ffi::{
    NET_PROFILE_SOCKET_EVENT, NET_PROFILE_SOCKET_ID, NET_PROFILE_START, NET_PROFILE_STOP, net_profiler,
    net_socket_event,
};

use crate::protocol::Role;
use crate::sync::lock;
use crate::sys::per_process::PerProcess;

static PROFILER: PerProcess<Mutex<net_profiler>> = PerProcess::new();

/// # Safety
/// `profiler` must be callable for as long as requests are posted and tested.
pub(super) unsafe fn set(profiler: net_profiler) {
    *lock(PROFILER.get()) = profiler;
}

/// Returns the event's handle, or 0 if the profiler does not want it.
///
/// # Safety
/// `parent` must be the non-null handle that NCCL passed with the request.
pub(super) unsafe fn start(parent: *mut c_void, role: Role, fd: RawFd, length: usize) -> usize {
    let Some(profiler) = *lock(PROFILER.get()) else { return 0 };
    let mut details = net_socket_event { kind: NET_PROFILE_SOCKET_EVENT, ..Default::default() };
    (details.socket.fd, details.socket.receiving, details.socket.length) =
        (fd, (role == Role::Receiver).into(), length);
    let mut event = null_mut();
    // SAFETY: `set`'s caller guarantees the function, and ours `parent`.
    unsafe {
        profiler(&raw mut event, NET_PROFILE_START, parent, NET_PROFILE_SOCKET_ID, (&raw mut details).cast())
    };
    event.expose_provenance()
}

/// # Safety
/// `event` must come from [`start`], and be stopped only once.
pub(super) unsafe fn stop(event: usize) {
    if event != 0
        && let Some(profiler) = { *lock(PROFILER.get()) }
    {
        let mut event = std::ptr::with_exposed_provenance_mut(event);
        // SAFETY: `set`'s caller guarantees the function, and ours `event`.
        unsafe { profiler(&raw mut event, NET_PROFILE_STOP, null_mut(), NET_PROFILE_SOCKET_ID, null_mut()) };
    }
}
