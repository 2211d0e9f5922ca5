//! The sending half. It drives all recovery: the receiver only answers.
//!
//! TCP controls congestion, and the sender chooses among paths. [`budget`] says how many flows the comm
//! may use, [`paths`] which, and [`scheduler`] what each carries. [`loss`] finds a flow that is worse than
//! its siblings, and [`spare`] a path that is better than all of them. `docs/scheduling.md` explains them.

pub(super) mod budget;
pub(super) mod compression;
mod crossing;
mod loss;
pub(super) mod outbox;
mod path_delay;
pub(super) mod path_mtu;
mod paths;
pub(super) mod queue;
mod rate;
mod scheduler;
pub(super) mod sender;
mod spare;
