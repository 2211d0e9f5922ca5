//! What one rank sends and receives in a collective, message by message, as NCCL's Ring algorithm
//! and Simple protocol cut it. Nothing here touches a network or any data.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::plugin::Window;

/// NCCL's buffer of 4 MiB a channel has eight steps.
const STEP_BYTES: usize = 512 << 10;
const STEPS: usize = 8;
/// All-reduce, all-gather and reduce-scatter move chunks of four steps, each as two messages.
const SLICED: Window = Window { slots: STEPS / 2, slot_bytes: 2 * STEP_BYTES };
pub const LONGEST_MESSAGE: usize = SLICED.slot_bytes;
const SLICES_PER_CHUNK: usize = 2;
const CHUNK_BYTES: usize = SLICES_PER_CHUNK * SLICED.slot_bytes;
/// A small chunk is not halved below this, so its second message is empty.
const MIN_SLICE_BYTES: usize = SLICED.slot_bytes / 32;
/// Broadcast and reduce send one step a message.
const CHAINED: Window = Window { slots: STEPS, slot_bytes: STEP_BYTES };
/// NCCL drops channels until each has this much: 64 bytes for each of its 512 threads.
const MIN_CHANNEL_BYTES: usize = 32 << 10;
/// `NCCL_P2P_NET_CHUNKSIZE`.
pub const DIRECT_STEP_BYTES: usize = 128 << 10;
/// The sends batched on one channel share this many slots.
const SHARED_STEPS: usize = 16;
const MAX_BATCH: usize = 8;
/// Cuts fall on multiples of this, so no element is ever split.
pub const ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Route {
    Sliced,
    Chained,
    /// Send and receive, which have connections of their own.
    Direct,
}

/// Names a connection, together with its direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Link {
    pub route: Route,
    pub channel: usize,
    pub peer: usize,
}

/// One move of NCCL's kernel. It takes a message, a piece of the input, or the two reduced, and
/// passes that to the next rank, the output, or both.
#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    pub bytes: usize,
    pub receives: bool,
    pub input: Option<usize>,
    pub sends: bool,
    pub output: Option<usize>,
}

/// Steps that run in order. Lanes run side by side.
#[derive(Debug, Default)]
pub struct Lane {
    pub from: Option<Link>,
    pub to: Option<Link>,
    pub steps: Vec<Step>,
}

/// A stretch of the output, and the stretch of input that it must equal.
#[derive(Debug)]
pub struct Expectation {
    pub output: Range<usize>,
    /// Whose input it is; none for the reduction of everyone's.
    pub source: Option<usize>,
    pub input: usize,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub lanes: Vec<Lane>,
    /// A rank's share for itself, which NCCL keeps off the network.
    pub kept: Option<Step>,
    pub input_bytes: usize,
    pub output_bytes: usize,
    /// Where the input and the output begin in a shared buffer, if the result is defined in place.
    pub in_place: Option<(usize, usize)>,
    pub expected: Vec<Expectation>,
}

impl Plan {
    pub fn sent_bytes(&self) -> usize {
        self.lanes.iter().flat_map(|lane| &lane.steps).filter(|step| step.sends).map(|step| step.bytes).sum()
    }
}

/// One rank's view of the job.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub rank: usize,
    pub ranks: usize,
    pub channels: usize,
    pub channels_per_peer: usize,
}

fn pieces(whole: Range<usize>, bytes: usize) -> impl Iterator<Item = Range<usize>> {
    let end = whole.end;
    whole.step_by(bytes).map(move |start| start..end.min(start + bytes))
}

/// Cuts `whole` into `parts` aligned pieces and returns one. The last may be short or empty.
fn share(whole: &Range<usize>, parts: usize, part: usize, at_least: usize) -> Range<usize> {
    let bytes = whole.len().div_ceil(parts).next_multiple_of(ALIGNMENT).max(at_least);
    let edge = |part: usize| whole.end.min(whole.start + part * bytes);
    edge(part)..edge(part + 1)
}

fn slices(chunk: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    (0..SLICES_PER_CHUNK).map(move |slice| share(&chunk, SLICES_PER_CHUNK, slice, MIN_SLICE_BYTES))
}

impl Shape {
    fn behind(self, hops: usize) -> usize {
        (self.rank + 2 * self.ranks - hops) % self.ranks
    }

    fn next(self) -> usize {
        (self.rank + 1) % self.ranks
    }

    /// The window of a link, given all that run in its direction.
    pub fn window(self, link: &Link, sends: bool, all: &[Link]) -> Window {
        // NCCL takes the peers in rounds, and deals the rounds to the channels in turn.
        let channel = |link: &Link| {
            let (from, to) = if sends { (self.rank, link.peer) } else { (link.peer, self.rank) };
            ((to + self.ranks - from) % self.ranks + link.channel) % self.channels
        };
        match link.route {
            Route::Sliced => SLICED,
            Route::Chained => CHAINED,
            Route::Direct => {
                let batch = all.iter().filter(|it| it.route == Route::Direct && channel(it) == channel(link));
                let slots = STEPS.min(SHARED_STEPS / batch.count().clamp(1, MAX_BATCH));
                Window { slots, slot_bytes: DIRECT_STEP_BYTES }
            }
        }
    }

    /// Shares `bytes` among the channels that a collective of `total` bytes would use. Every channel
    /// gets a lane, so that a plan of any size names all of its connections.
    fn ring(
        self,
        route: Route,
        bytes: usize,
        total: usize,
        steps: impl Fn(Range<usize>) -> Vec<Step>,
    ) -> Vec<Lane> {
        let used = (total / MIN_CHANNEL_BYTES).clamp(1, self.channels);
        let lane = |channel| Lane {
            from: Some(Link { route, channel, peer: self.behind(1) }),
            to: Some(Link { route, channel, peer: self.next() }),
            steps: steps(share(&(0..bytes), used, channel, 0)),
        };
        (0..self.channels).map(lane).collect()
    }

    pub fn all_reduce(self, bytes: usize) -> Plan {
        let (ranks, last_hop) = (self.ranks, 2 * self.ranks - 2);
        let lanes = self.ring(Route::Sliced, bytes, bytes, |part| {
            let mut steps = Vec::new();
            for round in pieces(part, ranks * CHUNK_BYTES) {
                // A chunk gathers every rank's input on its first lap, and is handed out on its second.
                for hop in 0..=last_hop {
                    steps.extend(slices(share(&round, ranks, self.behind(hop + 1), 0)).map(|slice| Step {
                        bytes: slice.len(),
                        receives: hop > 0,
                        input: (hop < ranks).then_some(slice.start),
                        sends: hop < last_hop,
                        output: (hop >= ranks - 1).then_some(slice.start),
                    }));
                }
            }
            steps
        });
        let expected = vec![Expectation { output: 0..bytes, source: None, input: 0 }];
        Plan { lanes, kept: None, input_bytes: bytes, output_bytes: bytes, in_place: Some((0, 0)), expected }
    }

    /// Takes each rank's block of `bytes` once around the ring. `ends` gives a slice's input and output.
    fn one_lap(
        self,
        bytes: usize,
        ends: impl Fn(usize, usize) -> (Option<usize>, Option<usize>),
    ) -> Vec<Lane> {
        self.ring(Route::Sliced, bytes, bytes * self.ranks, |part| {
            let mut steps = Vec::new();
            for chunk in pieces(part, CHUNK_BYTES) {
                for hop in 0..self.ranks {
                    steps.extend(slices(chunk.clone()).map(|slice| {
                        let (input, output) = ends(hop, slice.start);
                        Step {
                            bytes: slice.len(),
                            receives: hop > 0,
                            input,
                            sends: hop < self.ranks - 1,
                            output,
                        }
                    }));
                }
            }
            steps
        })
    }

    /// `bytes` is one rank's contribution.
    pub fn all_gather(self, bytes: usize) -> Plan {
        let block =
            |rank| Expectation { output: rank * bytes..(rank + 1) * bytes, source: Some(rank), input: 0 };
        Plan {
            lanes: self
                .one_lap(bytes, |hop, at| ((hop == 0).then_some(at), Some(self.behind(hop) * bytes + at))),
            kept: None,
            input_bytes: bytes,
            output_bytes: bytes * self.ranks,
            in_place: Some((self.rank * bytes, 0)),
            expected: (0..self.ranks).map(block).collect(),
        }
    }

    /// `bytes` is one rank's result.
    pub fn reduce_scatter(self, bytes: usize) -> Plan {
        let ends = |hop, at| (Some(self.behind(hop + 1) * bytes + at), (hop == self.ranks - 1).then_some(at));
        Plan {
            lanes: self.one_lap(bytes, ends),
            kept: None,
            input_bytes: bytes * self.ranks,
            output_bytes: bytes,
            in_place: Some((0, self.rank * bytes)),
            expected: vec![Expectation { output: 0..bytes, source: None, input: self.rank * bytes }],
        }
    }

    /// Passes `bytes` along the ring, from rank `first` to the one before it.
    fn chain(self, bytes: usize, first: usize, reads: bool, writes: bool, source: Option<usize>) -> Plan {
        let step = |piece: Range<usize>| Step {
            bytes: piece.len(),
            receives: self.rank != first,
            input: reads.then_some(piece.start),
            sends: self.next() != first,
            output: writes.then_some(piece.start),
        };
        Plan {
            lanes: self
                .ring(Route::Chained, bytes, bytes, |part| pieces(part, STEP_BYTES).map(step).collect()),
            kept: None,
            input_bytes: bytes,
            output_bytes: bytes,
            in_place: Some((0, 0)),
            expected: writes
                .then_some(Expectation { output: 0..bytes, source, input: 0 })
                .into_iter()
                .collect(),
        }
    }

    pub fn broadcast(self, bytes: usize, root: usize) -> Plan {
        self.chain(bytes, root, self.rank == root, true, Some(root))
    }

    pub fn reduce(self, bytes: usize, root: usize) -> Plan {
        self.chain(bytes, (root + 1) % self.ranks, true, self.rank == root, None)
    }

    /// The lanes of one send or one receive of the stretch `whole`.
    fn direct(self, peer: usize, whole: Range<usize>, sends: bool) -> impl Iterator<Item = Lane> {
        let message_bytes = match whole.len() {
            bytes if bytes < DIRECT_STEP_BYTES => DIRECT_STEP_BYTES / 4,
            bytes if bytes < STEPS * DIRECT_STEP_BYTES => DIRECT_STEP_BYTES / 2,
            _ => DIRECT_STEP_BYTES,
        };
        let used = if whole.len() > DIRECT_STEP_BYTES { self.channels_per_peer } else { 1 };
        let step = move |piece: Range<usize>| Step {
            bytes: piece.len(),
            receives: !sends,
            input: sends.then_some(piece.start),
            sends,
            output: (!sends).then_some(piece.start),
        };
        (0..self.channels_per_peer).map(move |channel| {
            let link = Link { route: Route::Direct, channel, peer };
            let mut steps: Vec<_> =
                pieces(share(&whole, used, channel, 0), message_bytes).map(step).collect();
            // An empty transfer still sends a message.
            if whole.is_empty() && channel == 0 {
                steps.push(step(whole.clone()));
            }
            Lane { from: (!sends).then_some(link), to: sends.then_some(link), steps }
        })
    }

    /// Every rank sends to the next and receives from the one before.
    pub fn send_receive(self, bytes: usize) -> Plan {
        let source = self.behind(1);
        Plan {
            lanes: self
                .direct(source, 0..bytes, false)
                .chain(self.direct(self.next(), 0..bytes, true))
                .collect(),
            input_bytes: bytes,
            output_bytes: bytes,
            expected: vec![Expectation { output: 0..bytes, source: Some(source), input: 0 }],
            ..Plan::default()
        }
    }

    /// `bytes(from, to)` may differ for every pair. Blocks lie in the order of their ranks.
    pub fn all_to_all(self, bytes: impl Fn(usize, usize) -> usize) -> Plan {
        let sent = |from, to| {
            let start = (0..to).map(|earlier| bytes(from, earlier)).sum::<usize>();
            start..start + bytes(from, to)
        };
        let received = |from| {
            let start = (0..from).map(|earlier| bytes(earlier, self.rank)).sum::<usize>();
            start..start + bytes(from, self.rank)
        };
        let mut lanes = Vec::new();
        for distance in 1..self.ranks {
            let (from, to) = (self.behind(distance), (self.rank + distance) % self.ranks);
            lanes.extend(self.direct(from, received(from), false).chain(self.direct(
                to,
                sent(self.rank, to),
                true,
            )));
        }
        let (own_input, own_output) = (sent(self.rank, self.rank), received(self.rank).start);
        let block = |from| Expectation {
            output: received(from),
            source: Some(from),
            input: sent(from, self.rank).start,
        };
        Plan {
            lanes,
            kept: Some(Step {
                bytes: own_input.len(),
                input: Some(own_input.start),
                output: Some(own_output),
                ..Step::default()
            }),
            input_bytes: sent(self.rank, self.ranks - 1).end,
            output_bytes: received(self.ranks - 1).end,
            in_place: None,
            expected: (0..self.ranks).map(block).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPE: Shape = Shape { rank: 1, ranks: 4, channels: 2, channels_per_peer: 2 };

    fn messages(lane: &Lane) -> Vec<usize> {
        lane.steps.iter().filter(|step| step.sends).map(|step| step.bytes).collect()
    }

    #[test]
    fn a_large_all_reduce_moves_its_bus_bytes_in_messages_of_one_mebibyte() {
        let plan = SHAPE.all_reduce(64 << 20);
        assert_eq!(plan.sent_bytes(), 96 << 20);
        assert!(plan.lanes.iter().all(|lane| messages(lane) == [1 << 20; 48]));
    }

    #[test]
    fn a_small_all_reduce_uses_one_channel_and_empty_second_slices() {
        let plan = SHAPE.all_reduce(4096);
        assert_eq!(messages(&plan.lanes[0]), [1024, 0].repeat(6));
        assert!(plan.lanes[1].steps.is_empty());
    }

    #[test]
    fn direct_messages_shrink_with_the_transfer() {
        for (bytes, first, channels) in
            [(0, 0, 1), (100 << 10, 32 << 10, 1), (512 << 10, 64 << 10, 2), (1 << 20, 128 << 10, 2)]
        {
            let sent: Vec<_> =
                SHAPE.send_receive(bytes).lanes.iter().map(messages).filter(|m| !m.is_empty()).collect();
            assert_eq!((sent[0][0], sent.len()), (first, channels), "{bytes}");
        }
    }
}
