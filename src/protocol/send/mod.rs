//! The sending half. It drives all recovery: the receiver only answers.
//!
//! TCP controls congestion, and the sender chooses among paths. [`budget`] says how many flows the
//! comm may use, [`paths`] which, [`scheduler`] what each carries, and [`loss`] when one has failed.

pub(super) mod budget;
mod eager_ring;
mod loss;
pub(super) mod outbox;
mod paths;
mod queue;
mod rate;
mod scheduler;
pub(super) mod sender;
