//! Each of the sender's rules, on both sides of its threshold. The simulator tests them together.

mod budget;
mod capacity;
mod fixture;
mod loss;
mod paths;
mod queue;
mod scheduler;
mod spare;
