//! Loads the built library and drives its C tables as NCCL does.
//!
//! Ranks inherit `NCCL_BRAID_IO`, `NCCL_BRAID_WORKERS`, `NCCL_BRAID_ZEROCOPY` and `NCCL_BRAID_ENCRYPT`.
//! Tests that make
//! network namespaces need root; without it they say that they are skipped, or fail if `CI=true`.

mod harness;

mod compression;
mod contract;
mod diagnoses;
mod drivers;
mod endurance;
mod errors;
mod exits;
mod faults;
mod interfaces;
mod lifetimes;
mod measurements;
mod patience;
mod polling;
mod protection;
mod rails;
mod resources;
mod settings;
mod strays;
mod teardown;
mod topologies;
mod workers;
