//! What the switch does to packets. It owns no device and reads no clock: times are in seconds.
//!
//! A packet that is not lost passes three drop-tail queues: its flow's cap, the path that its flow
//! hashes to, and the receiver's port. Then it spends half a round trip on the wire.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::packet::{LARGEST_FRAME, Packet};
use crate::network::profile::{MILLION, Profile};

/// A rested flow may exceed its cap by two full packets, without which a policer would cut each one.
const CAP_BURST_BYTES: f64 = (128 << 10) as f64;
/// A real link forwards a packet's first segments while its last still arrive, so one passes at once.
const LINK_BURST_BYTES: f64 = LARGEST_FRAME as f64;

/// A queue is known by the time at which it will be empty.
#[derive(Clone, Copy)]
struct Queue {
    bytes_per_s: f64,
    /// What passes a rested queue at once, and how much more may wait in it.
    burst: f64,
    depth: f64,
    empty_at: f64,
}

fn bytes_per_s(mbit: u32) -> f64 {
    f64::from(mbit) * 1e6 / 8.0
}

impl Queue {
    fn new(mbit: u32, burst: f64, depth: f64) -> Self {
        Self { bytes_per_s: bytes_per_s(mbit), burst, depth, empty_at: f64::NEG_INFINITY }
    }

    /// Returns the segments that fit, and when they leave. At a rate of 0, none does.
    fn enqueue(&mut self, packet: Packet, now: f64) -> Option<(Packet, f64)> {
        if self.bytes_per_s == 0.0 {
            return None;
        }
        self.empty_at = self.empty_at.max(now - self.burst / self.bytes_per_s);
        let room = self.depth - (self.empty_at - now) * self.bytes_per_s;
        let fitting = packet.segments_within(room as usize);
        let packet = packet.first(fitting)?;
        self.empty_at += packet.bytes() as f64 / self.bytes_per_s;
        Some((packet, self.empty_at.max(now)))
    }
}

/// What a packet comes to next.
#[derive(Clone, Copy)]
enum Stage {
    Cap,
    Path,
    Port,
    Wire,
    Host,
}

#[derive(Clone, Copy)]
struct Route {
    host: usize,
    flow_hash: u64,
    is_spared: bool,
}

pub struct Queues {
    pub one_way_delay: f64,
    pub carried_bytes: u64,
    pub dropped_bytes: u64,
    loss_ppm: u32,
    spared_port: Option<u16>,
    seed: u64,
    random: fastrand::Rng,
    /// What each flow's cap starts as, if flows are capped.
    new_cap: Option<Queue>,
    caps: HashMap<u64, Queue>,
    /// By receiving host.
    paths: Vec<Vec<Queue>>,
    ports: Vec<Queue>,
    /// By time, whose bits sort as it does, and then by order of arrival.
    due: BTreeMap<(u64, u64), (Stage, Route, Packet)>,
    serial: u64,
}

impl Queues {
    pub fn new(profile: &Profile, hosts: usize, spared_port: Option<u16>, seed: u64) -> Self {
        let buffer = f64::from(profile.buffer_kib) * 1024.0;
        let link = |mbit| Queue::new(mbit, LINK_BURST_BYTES, buffer);
        let mut ports = vec![link(profile.link_mbit); hosts];
        if profile.slow_host_mbit > 0 {
            ports[profile.slow_host] = link(profile.slow_host_mbit);
        }
        let cap = Queue::new(profile.flow_mbit, CAP_BURST_BYTES, if profile.policed { 0.0 } else { buffer });
        Self {
            one_way_delay: f64::from(profile.rtt_us) / 2e6,
            carried_bytes: 0,
            dropped_bytes: 0,
            loss_ppm: profile.loss_ppm,
            spared_port,
            seed,
            random: fastrand::Rng::with_seed(seed),
            new_cap: (profile.flow_mbit > 0).then_some(cap),
            caps: HashMap::new(),
            paths: vec![vec![link(profile.path_mbit); profile.paths.into()]; hosts],
            ports,
            due: BTreeMap::new(),
            serial: 0,
        }
    }

    /// Gives the paths to every host these rates. A path of 0 drops everything.
    pub fn set_paths(&mut self, mbits: &[u32]) {
        for (path, &mbit) in self.paths.iter_mut().flat_map(|paths| paths.iter_mut().zip(mbits)) {
            path.bytes_per_s = bytes_per_s(mbit);
        }
    }

    pub fn handle_packet(&mut self, packet: Packet, now: f64) {
        let host = usize::from(packet.destination()).wrapping_sub(1);
        if host >= self.ports.len() {
            return;
        }
        let flow_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((self.seed, packet.flow()));
        let is_spared = self.spared_port.is_some_and(|port| packet.ports().contains(&port));
        let route = Route { host, flow_hash, is_spared };
        if is_spared {
            return self.schedule(now, Stage::Wire, route, packet);
        }
        let mut rest = Some(packet);
        while let Some(packet) = rest.take() {
            let is_lost = |_: &usize| self.loss_ppm > 0 && self.random.u32(..MILLION) < self.loss_ppm;
            let Some(lost) = (0..packet.segments()).find(is_lost) else {
                return self.schedule(now, Stage::Cap, route, packet);
            };
            rest = packet.after(lost + 1);
            let (bytes, ahead) = (packet.bytes(), packet.first(lost));
            let kept: usize = ahead.iter().chain(&rest).map(Packet::bytes).sum();
            self.dropped_bytes += bytes.saturating_sub(kept) as u64;
            if let Some(ahead) = ahead {
                self.schedule(now, Stage::Cap, route, ahead);
            }
        }
    }

    /// When there is next something to do.
    pub fn poll_timeout(&self) -> Option<f64> {
        self.due.first_key_value().map(|(&(time, _), _)| f64::from_bits(time))
    }

    /// The next packet that has reached its host by `now`, and that host.
    pub fn poll_delivery(&mut self, now: f64) -> Option<(usize, Packet)> {
        loop {
            let time = self.poll_timeout().filter(|&time| time <= now)?;
            let (_, (stage, route, packet)) = self.due.pop_first()?;
            let (queue, next) = match stage {
                Stage::Cap => {
                    (self.new_cap.map(|new| self.caps.entry(route.flow_hash).or_insert(new)), Stage::Path)
                }
                Stage::Path => {
                    let paths = &mut self.paths[route.host];
                    let path = route.flow_hash.checked_rem(paths.len() as u64);
                    (path.map(|path| &mut paths[path as usize]), Stage::Port)
                }
                Stage::Port => (Some(&mut self.ports[route.host]), Stage::Wire),
                Stage::Wire => {
                    self.schedule(time + self.one_way_delay, Stage::Host, route, packet);
                    continue;
                }
                Stage::Host => {
                    self.carried_bytes += if route.is_spared { 0 } else { packet.bytes() as u64 };
                    return Some((route.host, packet));
                }
            };
            let offered = packet.bytes();
            let passed = match queue {
                Some(queue) => queue.enqueue(packet, time),
                None => Some((packet, time)),
            };
            self.dropped_bytes += (offered - passed.as_ref().map_or(0, |(packet, _)| packet.bytes())) as u64;
            if let Some((packet, time)) = passed {
                self.schedule(time, next, route, packet);
            }
        }
    }

    fn schedule(&mut self, time: f64, stage: Stage, route: Route, packet: Packet) {
        self.serial += 1;
        self.due.insert((time.to_bits(), self.serial), (stage, route, packet));
    }
}

#[cfg(test)]
mod tests {
    use super::super::packet::tests::{HEADERS, SEGMENT, packet};
    use super::*;
    use crate::network::Preset;

    const SPARED: u16 = 7;
    /// Every queue has drained by then.
    const LATER: f64 = 10.0;

    fn queues(name: &str, changes: &str) -> Queues {
        let changes: Vec<_> = changes.split_whitespace().map(String::from).collect();
        Queues::new(&Preset::named(name).unwrap().profile.changed(&changes).unwrap(), 2, Some(SPARED), 1)
    }

    fn delivered(queues: &mut Queues, by: f64) -> Vec<Packet> {
        std::iter::from_fn(|| queues.poll_delivery(by)).map(|(_, packet)| packet).collect()
    }

    /// Offers 50 segments on each of these ports at time 0.
    fn burst(queues: &mut Queues, ports: impl IntoIterator<Item = u16>) {
        ports.into_iter().for_each(|port| queues.handle_packet(packet(port, 50), 0.0));
    }

    #[track_caller]
    fn assert_carried_by(queues: &mut Queues, time: f64, bytes: f64, within: usize) {
        delivered(queues, time);
        let short = bytes - queues.carried_bytes as f64;
        assert!((0.0..within as f64).contains(&short), "{} bytes, not {bytes}", queues.carried_bytes);
    }

    #[test]
    fn a_packet_arrives_after_half_a_round_trip() {
        let mut wan = queues("wan", "loss_ppm=0");
        wan.handle_packet(packet(1, 1), 1.0);
        assert_eq!([1.0299, 1.0301].map(|time| delivered(&mut wan, time).len()), [0, 1]);
    }

    #[test]
    fn flows_share_a_port_s_rate_and_buffer() {
        for (changes, mbit) in [("", 2500), ("slow_host=1 slow_host_mbit=100", 100)] {
            let mut lan = queues("lan", changes);
            burst(&mut lan, 100..200);
            let sent = LINK_BURST_BYTES + bytes_per_s(mbit) * 0.001;
            assert_carried_by(&mut lan, 0.0011, sent, HEADERS + 50 * SEGMENT);
            assert_carried_by(&mut lan, LATER, LINK_BURST_BYTES + 512.0 * 1024.0, HEADERS + SEGMENT);
            assert_eq!(lan.carried_bytes + lan.dropped_bytes, 100 * (HEADERS + 50 * SEGMENT) as u64);
        }
    }

    #[test]
    fn a_cap_queues_a_flow_and_a_policer_cuts_it() {
        let (mut zone, mut policed) = (queues("zone", ""), queues("policed", ""));
        burst(&mut zone, [1; 10]);
        assert_carried_by(
            &mut zone,
            0.0045,
            CAP_BURST_BYTES + bytes_per_s(400) * 0.004,
            HEADERS + 50 * SEGMENT,
        );
        delivered(&mut zone, LATER);
        assert_eq!(zone.dropped_bytes, 0);

        burst(&mut policed, [1, 2].repeat(10));
        assert_carried_by(&mut policed, LATER, 2.0 * CAP_BURST_BYTES, 2 * (HEADERS + SEGMENT));
    }

    #[test]
    fn dead_paths_take_their_share_of_flows_and_always_the_same_ones() {
        let mut ecmp = queues("ecmp", "");
        ecmp.set_paths(&[400, 400, 0, 400, 400, 400, 0, 400]);
        let [first, second] = [0.0, LATER].map(|now| {
            (1000..1400).for_each(|port| ecmp.handle_packet(packet(port, 1), now));
            let mut ports: Vec<_> = delivered(&mut ecmp, now + LATER).iter().map(Packet::ports).collect();
            ports.sort();
            ports
        });
        assert!((260..340).contains(&first.len()) && first == second, "{} arrived", first.len());
    }

    #[test]
    fn loss_takes_single_segments() {
        let mut lossy = queues("wan", "loss_ppm=100000");
        burst(&mut lossy, [1; 100]);
        let arrived: usize = delivered(&mut lossy, LATER).iter().map(Packet::segments).sum();
        assert!((4400..4600).contains(&arrived), "{arrived} of 5000");
        let lost = ((5000 - arrived) * SEGMENT) as f64;
        assert!((lossy.dropped_bytes as f64 / lost - 1.0).abs() < 0.05, "{}", lossy.dropped_bytes);
    }

    #[test]
    fn the_spared_port_is_neither_dropped_nor_counted() {
        let mut dead = queues("ecmp", "loss_ppm=1000000");
        dead.set_paths(&[0; 8]);
        burst(&mut dead, [SPARED]);
        assert_eq!((delivered(&mut dead, LATER).len(), dead.carried_bytes, dead.dropped_bytes), (1, 0, 0));
    }
}
