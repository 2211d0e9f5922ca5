//! No network makes Braid storm: whatever happens, bytes and dials stay within their budgets.

use std::time::Duration;

use crate::net::{Cap, Change, Network};
use crate::random::{Random, for_each_seed};
use crate::scenario::{Incident, SENDER, Scenario, clean, ms, us};
use crate::workload::{KIB, MIB, Workload};
use crate::world::World;

const SEEDS: u64 = 40;
const LASTS: Duration = Duration::from_secs(3);
/// What the manual promises. A comm resends one byte for this many that it delivers, after a first burst.
const DELIVERED_PER_RESENT: u64 = 8;
const RESEND_BURST: u64 = 4 * MIB as u64;
/// A process makes this many optional dials a second, and twice as many at once.
const DIALS_PER_SECOND: usize = 64;
/// A comm with no flow that works may dial on each rail at once, and then this often as it backs off.
const NEEDED_DIALS_PER_SECOND: usize = 4;
/// Headers, probes and their filler, for each flow and as a share of the payload.
const FRAMING_PER_FLOW: u64 = 65 * KIB as u64;
const PAYLOAD_PER_FRAMING: u64 = 100;

fn random_scenario(seed: u64) -> Scenario {
    let mut random = Random(seed);
    let (link, ranks) = (random.pick(&[100e6, 400e6, 1e9]), random.pick(&[2, 2, 4, 8]));
    let (flow, paths) = (link / random.pick(&[2.0, 5.0, 16.0]), random.pick(&[0, 0, 4, 8]));
    let network = Network {
        rails: vec![link; random.pick(&[1, 1, 1, 2])],
        round_trip: us(random.pick(&[50, 200, 1000, 20_000, 60_000])),
        mtu: random.pick(&[1500, 8896]),
        buffer: random.pick(&[64 * KIB, 256 * KIB, MIB, 8 * MIB]),
        cap: random.pick(&[
            None,
            None,
            Some(Cap::Shaped(flow)),
            Some(Cap::Queued(flow)),
            Some(Cap::Policed(flow)),
        ]),
        slow_one_in: random.pick(&[None, None, Some(7)]),
        paths: vec![link / random.pick(&[1.0, 4.0]); paths],
        loss: random.pick(&[0.0, 0.0, 1e-4, 5e-3]),
        fifo: random.chance(0.3),
        ..clean(link)
    };
    let (job, bytes) =
        (Workload::new(ranks, random.pick(&[1, 2, 4])), random.pick(&[32 * KIB, 256 * KIB, MIB]));
    let workload = match random.below(4) {
        0 => job.ring(bytes),
        1 => job.all_reduce(16 * bytes),
        2 => job.all_to_all(|_, _| bytes),
        _ => job.dlrm(64),
    };
    let mut scenario = Scenario { seed, ..Scenario::new(network, workload) };
    scenario.hosts = (ranks == 8 && random.chance(0.3)).then_some(4);
    scenario.threads = random.pick(&[1, 1, 3, 11]);
    for _ in 0..random.below(6) {
        let (rank, rate) = (random.below(ranks), link / random.pick(&[4.0, 40.0, f64::INFINITY]));
        let incidents = [
            Incident::Pause { rank, lasts: random.time(ms(500)) },
            Incident::Switch(Change::Port { host: scenario.host_of(rank), rate: link / 4.0 }),
            Incident::Switch(Change::RoundTrip(ms(100))),
            // The first path is left alone, so that a way through remains.
            Incident::Switch(Change::Path { path: 1 + random.below(paths.max(2) - 1), rate }),
        ];
        let kinds = incidents.len() - usize::from(paths == 0);
        scenario.incidents.push((ms(random.below(2000) as u64), random.pick(&incidents[..kinds])));
    }
    scenario
}

#[test]
fn bytes_and_dials_stay_within_their_budgets_on_every_network() {
    for_each_seed(SEEDS, |seed| {
        let world = World::new(random_scenario(seed)).run(LASTS);
        let Scenario { network, workload, incidents, .. } = &world.scenario;
        let context = format!("{} ranks on {network:?}, with {incidents:?}", world.ranks.len());
        let (mut written, mut dials) = (vec![0; workload.comms.len()], vec![0; world.ranks.len()]);
        for it in &world.kernel.connections {
            written[it.comm] += (it.sockets[SENDER].sender.written as u64).saturating_sub(FRAMING_PER_FLOW);
            dials[workload.comms[it.comm].ranks[it.dialer]] += 1;
        }
        assert!(world.delivered() > 0, "nothing moves: {context}");
        for (comm, sender) in world.senders().enumerate() {
            let (tally, posted) = (sender.tally(world.now()), world.callers[2 * comm].submitted_bytes as u64);
            assert_eq!(sender.failure(), None, "{context}");
            // The last resend may overdraw the budget by a flow's backlog.
            let resends = posted / DELIVERED_PER_RESENT + 2 * RESEND_BURST;
            assert!(tally.resent_bytes <= resends, "comm {comm}: {tally:?}; {context}");
            let allowed = posted + tally.resent_bytes + posted / PAYLOAD_PER_FRAMING;
            assert!(written[comm] <= allowed, "comm {comm} wrote {} of {allowed}: {context}", written[comm]);
        }
        let seconds = LASTS.as_secs() as usize;
        for (rank, &dials) in dials.iter().enumerate() {
            let comms = workload.comms.iter().filter(|comm| comm.ranks[SENDER] == rank).count();
            let needed = comms * network.rails.len() * (1 + seconds * NEEDED_DIALS_PER_SECOND);
            let allowed = needed + (2 + seconds) * DIALS_PER_SECOND;
            assert!(dials <= allowed, "rank {rank} dialled {dials} times of {allowed}: {context}");
        }
    });
}
