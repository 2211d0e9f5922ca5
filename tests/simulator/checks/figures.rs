//! Prints the tables of `docs/simulator.md`:
//! `cargo test --release --test simulator figures -- --ignored --nocapture --test-threads 1`.
//! `BRAID_ROWS=text` keeps the rows whose names contain the text.

use crate::fabrics::round_time;
use crate::net::{Cap, Network};
use crate::rows::{Outcome, ROWS, SOCKETS, measure};
use crate::scenario::{Scenario, Transport, clean};
use crate::workload::{MIB, Workload};

const RUNS: u64 = 5;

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
    let millis = |outcome: &Outcome| format!("{:.1}", outcome.time.as_secs_f64() * 1e3);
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

#[test]
#[ignore = "prints a table, in minutes"]
fn large_jobs_at_100_gbit() {
    let open = Network { buffer: 2 * MIB, ..clean(100e9) };
    let networks = [
        ("open", open.clone()),
        ("capped", Network { cap: Some(Cap::Queued(10e9)), ..open.clone() }),
        ("hashed", Network { paths: vec![25e9; 8], ..open }),
    ];
    print_heading();
    for hosts in [64, 256] {
        for work in ["ring", "all-to-all"] {
            for (name, network) in &networks {
                let row = format!("{work}, {hosts} hosts, {name}");
                if !is_wanted(&row) {
                    continue;
                }
                let (workload, warm_up, timed) = match work {
                    "ring" => (Workload::new(hosts, 2).ring(MIB), 8, 3),
                    _ => (Workload::new(hosts, 1).all_to_all(|_, _| MIB), 1, 1),
                };
                let run = |transport| {
                    let scenario = Scenario { transport, ..Scenario::new(network.clone(), workload.clone()) };
                    let (time, world) = round_time(scenario, warm_up, timed);
                    Outcome::of(time, &world)
                };
                print_row(&row, &SOCKETS.map(run), run(Transport::Braid));
            }
        }
    }
}
