//! The sending half. It drives all recovery: the receiver only answers.
//!
//! TCP controls congestion, and the sender chooses among paths. [`budget`] and [`capacity`] say how many
//! flows the comm may use, [`paths`] which, and [`scheduler`] what each carries. [`loss`] finds a flow that
//! is worse than its siblings, and [`spare`] a path that is better than all of them.
//! `docs/scheduling.md` explains them.

mod black_hole;
pub(super) mod budget;
mod capacity;
mod eager_ring;
mod loss;
pub(super) mod outbox;
mod paths;
mod queue;
mod rate;
mod scheduler;
pub(super) mod sender;
mod spare;

#[cfg(test)]
mod tests;
