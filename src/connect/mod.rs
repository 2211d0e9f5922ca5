//! Making flows: the listeners, the routes to dial, and the words for a peer that cannot be reached.

pub(crate) mod acceptor;
pub(crate) mod candidates;
pub(crate) mod diagnosis;
pub(crate) mod dial;
pub(crate) mod tcp_info;
