//! Sockets and threads: the drivers of the protocol core.
//!
//! Flows are grouped in lanes, and one thread at a time turns a lane. Locks are taken in this
//! order: a lane's engine, a link's state, then any of the small ones, which hold no other.

pub mod driver;

pub(crate) mod buffer;
pub(crate) mod clock;
pub(crate) mod descriptor;
pub(crate) mod gate;
pub(crate) mod housekeeper;
pub(crate) mod link;
pub(crate) mod reactor;
pub(crate) mod route;
pub(crate) mod socket;

mod engine;
mod lane;
mod meter;
mod pipe;
mod poller;
mod regular;
mod seal;
mod thread;
mod uring;
mod workers;
mod zerocopy;
