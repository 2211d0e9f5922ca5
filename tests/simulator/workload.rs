//! Who sends what to whom: plain streams, and collectives cut as NCCL cuts them.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// A ring's messages are at most this large, and a channel has this many in flight.
const SLICE: usize = MIB;
const RING_WINDOW: usize = 4;
/// The messages of a channel in one round of the referee's `ring`.
pub const RING_MESSAGES: usize = 8;
/// A chunk is two messages. A small one is not halved below this, so its second message is empty.
const LEAST_SLICE: usize = SLICE / 32;
/// NCCL drops channels until each has this much.
const LEAST_PER_CHANNEL: usize = 32 * KIB;
/// `NCCL_P2P_NET_CHUNKSIZE`, and the slots that a batch of sends shares.
const P2P_STEP: usize = 128 * KIB;
const P2P_SLOTS: usize = 16;
/// An all-to-all works on this many peers at a time, the nearest first.
const P2P_BATCH: usize = 8;
/// NCCL's steps: the most messages that any comm has in flight.
const STEPS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub size: usize,
    pub room: usize,
    /// How long the sender, and the receiver, wait before they post it.
    pub pauses: [Duration; 2],
}

impl Message {
    pub fn of(size: usize) -> Self {
        Self { size, room: size, pauses: [Duration::ZERO; 2] }
    }
}

#[derive(Clone, Debug)]
pub struct Comm {
    /// The sender's, and the receiver's.
    pub ranks: [usize; 2],
    /// Requests that each side keeps posted.
    pub window: usize,
    /// Messages that wait for nothing else, after which it closes. Without any, it stays open.
    pub script: Rc<[Message]>,
}

/// One move of NCCL's kernel: it takes a message, makes one, or both.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub bytes: usize,
    pub receives: bool,
    pub sends: bool,
}

/// Steps that run in order, between two comms. A phase's channels run side by side.
#[derive(Clone, Debug)]
pub struct Channel {
    pub from: usize,
    pub to: usize,
    pub steps: Rc<[Step]>,
}

#[derive(Clone, Debug, Default)]
pub struct Phase {
    /// It begins this long after the one before has ended.
    pub compute: Duration,
    pub channels: Vec<Channel>,
}

#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub comms: Vec<Comm>,
    /// For each rank, the phases of one round.
    pub programs: Vec<Vec<Phase>>,
    channels: usize,
    /// Comms by their ranks and channel, and whether they belong to the ring.
    known: BTreeMap<([usize; 2], usize, bool), usize>,
}

fn pieces(whole: usize, most: usize) -> impl Iterator<Item = usize> {
    (0..whole).step_by(most).map(move |start| most.min(whole - start))
}

impl Workload {
    pub fn new(ranks: usize, channels: usize) -> Self {
        Self { programs: vec![Vec::new(); ranks], channels, ..Self::default() }
    }

    /// `count` comms between two ranks, each of which carries the script.
    pub fn stream(mut self, ranks: [usize; 2], count: usize, script: &[Message]) -> Self {
        self.comms.extend(vec![Comm { ranks, window: RING_WINDOW, script: script.into() }; count]);
        self
    }

    fn comm(&mut self, ranks: [usize; 2], channel: usize, ring: bool) -> usize {
        let batch = (self.programs.len() - 1).min(P2P_BATCH);
        let window = if ring { RING_WINDOW } else { STEPS.min(P2P_SLOTS / batch) };
        *self.known.entry((ranks, channel, ring)).or_insert_with(|| {
            self.comms.push(Comm { ranks, window, script: Rc::default() });
            self.comms.len() - 1
        })
    }

    pub fn compute(mut self, compute: Duration) -> Self {
        self.programs.iter_mut().for_each(|phases| phases.push(Phase { compute, channels: Vec::new() }));
        self
    }

    fn around_the_ring(mut self, channels: usize, steps: Rc<[Step]>) -> Self {
        let ranks = self.programs.len();
        for rank in 0..ranks {
            let channel = |channel| Channel {
                from: self.comm([(rank + ranks - 1) % ranks, rank], channel, true),
                to: self.comm([rank, (rank + 1) % ranks], channel, true),
                steps: steps.clone(),
            };
            let channels = (0..channels).map(channel).collect();
            self.programs[rank].push(Phase { channels, ..Phase::default() });
        }
        self
    }

    /// The referee's `ring`: each message waits for the receive two before it.
    pub fn ring(self, bytes: usize) -> Self {
        let (count, ahead, channels) = (RING_MESSAGES, 2, self.channels);
        let step = |at| Step { bytes, receives: at >= ahead, sends: at < count };
        self.around_the_ring(channels, (0..count + ahead).map(step).collect())
    }

    pub fn all_reduce(self, bytes: usize) -> Self {
        let ranks = self.programs.len();
        let (channels, last_hop) = ((bytes / LEAST_PER_CHANNEL).clamp(1, self.channels), 2 * ranks - 2);
        let mut steps = Vec::new();
        for chunk in pieces(bytes / channels, ranks * 2 * SLICE).map(|lap| lap.div_ceil(ranks)) {
            let first = chunk.div_ceil(2).max(LEAST_SLICE).min(chunk);
            for hop in 0..=last_hop {
                let step = |bytes| Step { bytes, receives: hop > 0, sends: hop < last_hop };
                steps.extend([first, chunk - first].map(step));
            }
        }
        self.around_the_ring(channels, steps.into())
    }

    /// `bytes(from, to)` may differ for every pair.
    pub fn all_to_all(mut self, bytes: impl Fn(usize, usize) -> usize) -> Self {
        let ranks = self.programs.len();
        for rank in 0..ranks {
            for batch in (1..ranks).collect::<Vec<_>>().chunks(P2P_BATCH) {
                let mut phase = Phase::default();
                for distance in batch {
                    let (from, to) = ((rank + ranks - distance) % ranks, (rank + distance) % ranks);
                    self.transfer(&mut phase, [from, rank], bytes(from, rank), false);
                    self.transfer(&mut phase, [rank, to], bytes(rank, to), true);
                }
                self.programs[rank].push(phase);
            }
        }
        self
    }

    fn transfer(&mut self, phase: &mut Phase, ranks: [usize; 2], bytes: usize, sends: bool) {
        let most = match bytes {
            _ if bytes < P2P_STEP => P2P_STEP / 4,
            _ if bytes < STEPS * P2P_STEP => P2P_STEP / 2,
            _ => P2P_STEP,
        };
        let channels = if bytes > P2P_STEP { self.channels } else { 1 };
        let step = |bytes| Step { bytes, receives: !sends, sends };
        let steps: Rc<[Step]> = pieces(bytes / channels, most).map(step).collect();
        for channel in 0..channels {
            let comm = self.comm(ranks, channel, false);
            phase.channels.push(Channel { from: comm, to: comm, steps: steps.clone() });
        }
    }

    /// The step of `braid perf dlrm`: five all-to-alls and an all-reduce, with no time for compute.
    pub fn dlrm(self, scale: usize) -> Self {
        // MLPerf's DLRM: its batch, tables, embedding width and dense weights, in words of 4 bytes.
        let (batch, tables, width, dense, word) = (65_536, 26_usize, 128, 2_368_897, 4);
        let ranks = self.programs.len();
        let column = |owner| batch / scale / ranks * word * tables.saturating_sub(owner).div_ceil(ranks);
        self.all_to_all(|_, _| 24)
            .all_to_all(|_, to| column(to))
            .all_to_all(|_, to| column(to))
            .all_to_all(|from, _| column(from) * width)
            .all_to_all(|_, to| column(to) * width)
            .all_reduce(dense / scale * word)
    }
}
