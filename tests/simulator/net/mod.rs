//! Hosts that speak TCP through a switch. Nothing here knows what the connections carry.

mod connection;
mod cubic;
mod filter;
mod kernel;
mod network;
mod nic;
mod packet;
mod queue;
mod ranges;
mod receiver;
mod round_trip;
mod sender;
mod switch;

pub use connection::{Fault, Socket};
pub use filter::{Filter, Verdict};
pub use kernel::{Dial, Kernel};
pub use network::{Cap, Network, SocketOptions};
pub use packet::HEADERS;
pub use switch::Change;
