//! Figures for the docs. They print what they measure, and fail only if a transfer does.
//!
//! `cargo test --release --test plugin measurements -- --ignored --nocapture --test-threads 1`

use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;

use crate::drivers::resent_percent;
use crate::faults::{Fault, ONE_FLOW, flows_once_there_are};
use crate::harness::*;
use crate::rails::unequal_rails;

fn report(what: &str, unit: &str, samples: impl IntoIterator<Item = f64>) {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    let [least, median, most] = [0, samples.len() / 2, samples.len() - 1].map(|at| samples[at]);
    println!("{what}: median {median:.1} {unit} ({least:.1} to {most:.1}, {} samples)", samples.len());
}

fn milliseconds(time: Duration) -> f64 {
    1e3 * time.as_secs_f64()
}

/// The longest wait between two messages while `event` is handled, and when it ended.
fn longest_gap(pair: &Pair, event: impl FnOnce()) -> (Duration, Duration) {
    pair.receiver.run((), |job, ()| job.streams[0].progress().longest_gap = Default::default());
    event();
    pair.advance();
    pair.receiver.progress().longest_gap
}

#[test]
#[ignore = "a measurement"]
fn share_of_fused_rails() {
    require_root!();
    let share = |_| {
        let network = unequal_rails();
        let pair = Pair::on(&network, &[]).fused().streaming(Traffic::Large);
        sleep_ms(500);
        let before = pair.receiver.progress();
        sleep_ms(2000);
        let after = pair.receiver.progress();
        pair.finish();
        100.0 * 8.0 * (after.bytes - before.bytes) as f64
            / (after.last_done_at - before.last_done_at).as_secs_f64()
            / 3e9
    };
    report("rails of 2 and 1 Gbit/s", "% of their sum", (0..3).map(share));
}

#[test]
#[ignore = "a measurement"]
fn share_of_bytes_resent() {
    require_root!();
    for (name, slow_mbit) in [("capped", 250), ("straggler", 25)] {
        report(name, "% resent", (0..3).map(|_| resent_percent(4000, 250, slow_mbit, 1000)));
    }
}

#[test]
#[ignore = "a measurement"]
fn time_from_the_links_return_to_traffic() {
    require_root!();
    let network = Network::plain();
    let pair = Pair::on(&network, &[]).streaming(Traffic::Mixed);
    let outage = |begin: &dyn Fn(), end: &dyn Fn(), round: u64| {
        let mut back_at = now();
        let (_, resumed_at) = longest_gap(&pair, || {
            begin();
            sleep_ms(1000 + 570 * round);
            back_at = now();
            end();
        });
        milliseconds(resumed_at - back_at)
    };
    report(
        "after all was dropped",
        "ms",
        (0..5).map(|round| outage(&|| network.cut(), &|| network.heal(), round)),
    );
    let (down, up) = (|| network.far.ip("link set r0 down"), || network.far.ip("link set r0 up"));
    report("after the link was down", "ms", (0..5).map(|round| outage(&down, &up, round)));
    // A link that is down draws a warning, which `finish` forbids.
    pair.transfer(0);
}

#[test]
#[ignore = "a measurement"]
fn time_from_a_peers_death_to_the_error() {
    require_root!();
    let network = Network::plain();
    for (killed, name) in ["sender killed", "receiver killed"].into_iter().enumerate() {
        let time = |_| {
            let pair = Pair::on(&network, &[]).streaming(Traffic::Large);
            let killed_at = now();
            pair.ranks()[killed].signal(Signal::SIGKILL);
            milliseconds(pair.ranks()[1 - killed].failure().1 - killed_at)
        };
        report(name, "ms", (0..5).map(time));
    }
}

#[test]
#[ignore = "a measurement"]
fn stall_when_the_only_flow_breaks() {
    require_root!();
    for traffic in [Traffic::Small, Traffic::Large] {
        let network = Network::plain();
        let pair = Pair::on(&network, ONE_FLOW).streaming(traffic);
        pair.pace(Duration::from_micros(500));
        // The tools that make a fault compete with the ranks, so the first row runs them to no effect.
        let faults = [
            ("no fault", Fault::ResetAtSender, false),
            ("reset", Fault::ResetAtSender, true),
            ("silence", Fault::Silence, true),
        ];
        for (name, fault, hits) in faults {
            let stall = |_| {
                sleep_ms(100);
                let flows =
                    if hits { flows_once_there_are(&network, 1) } else { vec![Flow { local: 1, remote: 1 }] };
                milliseconds(longest_gap(&pair, || fault.strike(&network, &flows)).0)
            };
            report(&format!("{traffic:?}, {name}"), "ms", (0..9).map(stall));
        }
        pair.finish();
    }
}

/// Polls every half-made comm in turn until all are made, as NCCL's service thread does.
fn make_all<T>(mut waiting: Vec<T>, mut poll: impl FnMut(&mut T) -> Option<Comm>) -> Vec<Comm> {
    let mut comms = Vec::new();
    while !waiting.is_empty() {
        waiting.retain_mut(|half| poll(half).map(|comm| comms.push(comm)).is_none());
    }
    comms
}

#[test]
#[ignore = "a measurement"]
fn connect_time_and_memory_of_many_comms() {
    require_root!();
    for count in [500, 5000] {
        let run = |_| {
            let network = Network::plain();
            let pair = Pair::on(&network, &[]);
            let before = pair.ranks().map(|rank| {
                rank.run((), |job, ()| {
                    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
                    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
                    job.nccl();
                    job.buffer = Some(Buffer::holding(0, 128 * KIB));
                });
                rank.resident_kib()
            });
            let handles: Vec<_> = (0..count).map(|_| pair.receiver.listen()).collect();
            let accepting = pair.receiver.start((), |job, ()| {
                job.comms =
                    make_all(std::mem::take(&mut job.listeners), |listener| listener.try_accept().unwrap());
            });
            let time = pair.sender.run(handles, |job, handles| {
                let (nccl, start) = (job.nccl(), now());
                job.comms = make_all(handles, |handle| nccl.try_connect(0, handle).unwrap());
                now() - start
            });
            accepting.wait();
            let use_each: fn(&mut Job, ()) = |job, ()| {
                let requests: Vec<_> =
                    job.comms.iter().map(|comm| comm.post(job.buffer.as_ref().unwrap())).collect();
                requests.into_iter().for_each(|request| assert_eq!(request.wait(), Ok(128 * KIB)));
            };
            pair.ranks().map(|rank| rank.start((), use_each)).into_iter().for_each(|step| step.wait());
            let each = |side: usize| (pair.ranks()[side].resident_kib() - before[side]) as f64 / count as f64;
            [milliseconds(time), each(0), each(1), pair.sender.descriptors("").len() as f64 / count as f64]
        };
        let runs: Vec<_> = (0..3).map(run).collect();
        let units = ["ms to connect", "KiB a send comm", "KiB a receive comm", "descriptors a comm"];
        for (column, unit) in units.iter().enumerate() {
            report(&format!("{count} comms"), unit, runs.iter().map(|run| run[column]));
        }
    }
}

/// Sends and receives 32 MiB, four messages at a time, as one rank of a ring does.
fn exchange_round(job: &Job, buffers: &[Buffer; 2]) -> f64 {
    const MESSAGES: usize = 32;
    let (start, mut pending, mut done) = (now(), [(); 2].map(|()| std::collections::VecDeque::new()), [0; 2]);
    while done != [MESSAGES; 2] {
        for side in 0..2 {
            if pending[side].len() < 4 && done[side] + pending[side].len() < MESSAGES {
                pending[side].push_back(job.comms[side].post(&buffers[side]));
            }
            done[side] +=
                usize::from(pending[side].pop_front_if(|oldest| oldest.test().unwrap().is_some()).is_some());
        }
    }
    (now() - start).as_secs_f64()
}

#[test]
#[ignore = "a measurement"]
fn speed_of_the_first_exchange_after_a_gap() {
    require_root!();
    for capped in [false, true] {
        let network = Network::plain();
        if capped {
            network.hosts().iter().for_each(|host| host.shape("r0", 4000, |_| 250));
        }
        let there = Pair::on(&network, &[]);
        there.connect();
        let back = Pair { sender: there.receiver, receiver: there.sender };
        back.connect();
        for gap_ms in [50, 1000] {
            let rounds: fn(&mut Job, u64) -> Vec<f64> = |job, gap_ms| {
                let buffers = [Buffer::new(MIB), Buffer::new(MIB)];
                let median_of = |count| {
                    let mut times: Vec<_> = (0..count).map(|_| exchange_round(job, &buffers)).collect();
                    *times.select_nth_unstable_by(count / 2, f64::total_cmp).1
                };
                median_of(20);
                let after_a_gap = |_| {
                    let steady = median_of(5);
                    sleep_ms(gap_ms);
                    100.0 * steady / median_of(1)
                };
                (0..7).map(after_a_gap).collect()
            };
            let [ratios, _] = back.ranks().map(|rank| rank.start(gap_ms, rounds)).map(|step| step.wait());
            report(
                &format!("{}, after {gap_ms} ms", if capped { "capped" } else { "clean" }),
                "% of steady speed",
                ratios,
            );
        }
    }
}
