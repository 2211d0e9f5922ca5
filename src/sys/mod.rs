//! The boundary with the kernel: sockets, epoll, io_uring, zero-copy, threads and the clock.
//!
//! It imports nothing of Braid but `sync`.

pub mod clock;
pub mod descriptor;
pub mod per_process;
pub mod poller;
pub mod socket;
pub mod thread;
pub mod transfer;
pub mod uring;
pub mod zerocopy;
