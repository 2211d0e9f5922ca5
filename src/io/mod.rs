//! Drives the protocol core over real sockets. `docs/architecture.md` says which thread may touch what.

pub mod driver;

pub(crate) mod acceptor;
pub(crate) mod background;
pub(crate) mod connection;
pub(crate) mod event_loop;
pub(crate) mod reactor;

mod agenda;
mod candidates;
mod diagnosis;
mod machine;
mod mailbox;
mod meter;
mod operation;
mod slab;
mod workers;

#[cfg(test)]
mod tests;
