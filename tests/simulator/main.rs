//! The protocol core in a seeded simulator with virtual time. `docs/simulator.md` describes it.
//!
//! Every run checks exact delivery, that a polled buffer gets only final bytes, and that no buffer is
//! touched after it is given back. `BRAID_SEEDS=first..end` chooses the seeds of the random runs.

mod agenda;
mod braid;
mod caller;
pub mod driver;
mod fabrics;
#[path = "../allocation/hollow.rs"]
pub mod hollow;
mod memory;
mod net;
mod program;
mod random;
mod rows;
mod scenario;
mod socket;
mod stream;
mod workload;
mod world;

mod checks {
    mod budgets;
    mod congestion;
    mod figures;
    mod liveness;
    mod model;
    mod parking;
    mod properties;
    mod recovery;
    mod restraint;
    mod round_trips;
    mod speed;
}
