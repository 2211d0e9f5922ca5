//! Prints the tables of `docs/simulator.md`:
//! `cargo test --release --test simulator figures -- --ignored --nocapture --test-threads 1`.
//! `BRAID_ROWS=text` keeps the rows whose names contain the text.

use std::time::Duration;

use crate::fabrics::round_time;
use crate::net::{Cap, Network};
use crate::rows::{Outcome, ROWS, SOCKETS, measure};
use crate::scenario::{RECEIVER, Scenario, Transport, clean, ms};
use crate::workload::{MIB, RING_MESSAGES, Workload};
use crate::world::World;

const RUNS: u64 = 5;
/// At 100 Gbit/s a virtual millisecond is dear. TCP has its window in the first of these, and Braid
/// has made its first trials of more flows in the second.
const SOCKET_WARM_UP: Duration = ms(5);
const BRAID_WARM_UP: Duration = ms(100);
const RING_MEASURED: Duration = ms(10);

fn is_wanted(row: &str) -> bool {
    row.contains(&std::env::var("BRAID_ROWS").unwrap_or_default())
}

fn print_heading() {
    println!(
        "\n| Simulated, ms a round | Socket | 4 sockets | 16 sockets | Braid | Speed | Bytes | Dials a host |"
    );
    println!("|---|---|---|---|---|---|---|---|");
}

/// Speed and bytes are Braid's over those of the best Socket.
fn print_row(name: &str, sockets: &[Outcome], braid: Outcome) {
    let millis = |outcome: &Outcome| match outcome.time {
        Duration::MAX => String::from("stalls"),
        time => format!("{:.1}", time.as_secs_f64() * 1e3),
    };
    let times: Vec<_> =
        sockets.iter().map(millis).chain(std::iter::repeat(String::from("hangs"))).take(3).collect();
    let ratios = sockets.iter().min_by_key(|it| it.time).map_or(String::from(" | "), |best| {
        format!("{:.2} | {:.2}", best.time.div_duration_f64(braid.time), braid.carried / best.carried)
    });
    println!("| {name} | {} | {} | {ratios} | {} |", times.join(" | "), millis(&braid), braid.dials_per_host);
    assert!(braid.carried >= 1.0, "more arrived than the switch carried");
}

#[test]
#[ignore = "prints a table"]
fn the_referees_rows() {
    print_heading();
    for row in ROWS.into_iter().filter(|row| is_wanted(row)) {
        let sockets = SOCKETS.iter().filter(|_| !row.contains("deadpath"));
        let sockets: Vec<_> = sockets.map(|&transport| measure(row, transport, RUNS)).collect();
        print_row(row, &sockets, measure(row, Transport::Braid, RUNS));
    }
}

/// Each host has 100 Gbit/s, and each of the switch's queues 2 MiB.
fn large_network(name: &str) -> Network {
    let open = Network { buffer: 2 * MIB, ..clean(100e9) };
    match name {
        "capped" => Network { cap: Some(Cap::Queued(10e9)), ..open },
        "hashed" => Network { paths: vec![25e9; 8], ..open },
        _ => open,
    }
}

/// A ring can slip by many rounds before it feels its slowest link, so this times that link.
fn large_ring(network: Network, hosts: usize, transport: Transport) -> Outcome {
    let scenario = Scenario { transport, ..Scenario::new(network, Workload::new(hosts, 2).ring(MIB)) };
    let warm_up = if transport == Transport::Braid { BRAID_WARM_UP } else { SOCKET_WARM_UP };
    let world = World::new(scenario).run(warm_up + RING_MEASURED);
    let mut messages = vec![0; hosts];
    for (comm, caller) in world.scenario.workload.comms.iter().zip(world.callers.iter().skip(1).step_by(2)) {
        messages[comm.ranks[RECEIVER]] += caller.done_at.iter().filter(|&&at| at > warm_up).count() as u32;
    }
    let per_round = 2 * RING_MESSAGES as u32;
    let time = (RING_MEASURED * per_round).checked_div(messages.into_iter().min().unwrap_or(0));
    Outcome::of(time.unwrap_or(Duration::MAX), &world)
}

/// The second of two, in which each rank sends 64 MiB.
fn large_all_to_all(network: Network, hosts: usize, transport: Transport) -> Outcome {
    let workload = Workload::new(hosts, 1).all_to_all(|_, _| 64 * MIB / hosts);
    let (time, world) = round_time(Scenario { transport, ..Scenario::new(network, workload) }, 1, 1);
    Outcome::of(time, &world)
}

fn print_large_jobs(hosts: usize, networks: &[&str]) {
    print_heading();
    for (work, run) in [("ring", large_ring as fn(_, _, _) -> _), ("all-to-all", large_all_to_all)] {
        for name in networks {
            let row = format!("{work}, {hosts} hosts, {name}");
            let run = |transport| run(large_network(name), hosts, transport);
            if is_wanted(&row) {
                print_row(&row, &SOCKETS.map(run), run(Transport::Braid));
            }
        }
    }
}

#[test]
#[ignore = "prints a table"]
fn jobs_of_64_hosts() {
    print_large_jobs(64, &["open", "capped", "hashed"]);
}

#[test]
#[ignore = "prints a table"]
fn jobs_of_256_hosts() {
    print_large_jobs(256, &["hashed"]);
}
