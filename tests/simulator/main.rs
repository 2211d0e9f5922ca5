//! The protocol core in a seeded simulator with virtual time.
//!
//! Every run checks exact delivery, that only final bytes are written, and that no buffer is
//! touched after it is given back. `BRAID_SEEDS=first..end` chooses the seeds of the random runs.

mod caller;
mod driver;
mod memory;
mod network;
mod properties;
mod random;
mod recovery;
mod seals;
mod speed;
mod stream;
mod world;

use std::time::Duration;

use caller::Message;
use network::Network;
use world::{Scenario, World};

const SENDER: usize = 0;
const RECEIVER: usize = 1;
const MIB: usize = 1 << 20;
const HOUR: Duration = Duration::from_secs(3600);

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// One comm on a clean 10 Gbit/s link, with NCCL's window.
fn scenario(script: Vec<Message>) -> Scenario {
    Scenario {
        network: Network {
            rails: vec![10e9],
            flow_rate: 10e9,
            round_trip: Duration::from_micros(50),
            packet: 64 << 10,
            socket_buffer: 4 * MIB,
            slow_one_in: None,
        },
        comms: 1,
        script,
        window: 4,
        timeout: Some(Duration::from_secs(120)),
        max_flows: 64,
        faults: Vec::new(),
        lost_syns: Vec::new(),
        incidents: Vec::new(),
        unruly: false,
        zero_copy: false,
        seed: 1,
    }
}

/// Runs a scenario that must deliver everything and end with nothing left open.
fn survive(scenario: Scenario) -> World {
    let world = World::new(scenario).run(10 * HOUR);
    for (index, end) in world.ends.iter().enumerate() {
        let outcome = (end.caller.done_at.len(), end.caller.failure, end.endpoint.is_over());
        assert_eq!(outcome, (world.scenario.script.len(), None, true), "end {index} at {:?}", world.now);
    }
    world
}
