//! Sockets with no network behind them, and buffers with no contents: payload is counted, not copied.
//!
//! They serve the allocation test, the benchmarks, the fuzzers and the checks of single frames, which
//! include this file beside the simulator's `driver.rs`.

use std::collections::VecDeque;
use std::time::Duration;

use nccl_net_braid::protocol::frame::Frame;
use nccl_net_braid::protocol::{
    Batch, Endpoint, Features, FlowId, Host, Loss, Options, Part, ReadPlan, Region, Role, Time,
};

use super::driver::{Driver, MOST_PASSES, Readiness, Scratch, Sockets, setup};

/// A buffer of this size, which only checks the bounds of what is stored in it.
#[derive(Clone)]
pub struct Hollow(pub usize);

impl Region for Hollow {
    fn size(&self) -> usize {
        self.0
    }

    fn read(&self, into: &mut [u8]) {
        assert_eq!(into.len(), self.0);
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.0);
    }
}

/// One direction of a connection.
pub struct Pipe {
    bytes: VecDeque<u8>,
    /// The stream: so many of `bytes`, then so many zeros, and so on.
    runs: VecDeque<[usize; 2]>,
}

impl Default for Pipe {
    /// With room for more than a pass writes, so that no growth is blamed on the endpoint.
    fn default() -> Self {
        Self { bytes: VecDeque::with_capacity(256 << 10), runs: VecDeque::with_capacity(1024) }
    }
}

impl Pipe {
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn push(&mut self, bytes: &[u8], zeros: usize) {
        self.bytes.extend(bytes);
        self.runs.extend((bytes.len() + zeros > 0).then_some([bytes.len(), zeros]));
    }

    /// Removes up to `most` bytes, and adds them to `into` if there is one. Returns how many.
    pub fn take(&mut self, most: usize, mut into: Option<&mut Vec<u8>>) -> usize {
        let mut left = most;
        while left > 0
            && let Some(run) = self.runs.front_mut()
        {
            let (bytes, zeros) = (run[0].min(left), run[1].min(left.saturating_sub(run[0])));
            if let Some(into) = &mut into {
                into.extend_from_slice(&self.bytes.make_contiguous()[..bytes]);
                into.resize(into.len() + zeros, 0);
            }
            self.bytes.drain(..bytes);
            (*run, left) = ([run[0] - bytes, run[1] - zeros], left - bytes - zeros);
            self.runs.pop_front_if(|run| *run == [0; 2]);
        }
        most - left
    }
}

pub struct Socket {
    pub flow: FlowId,
    pub rail: usize,
    pub incoming: Pipe,
    pub outgoing: Pipe,
}

#[derive(Default)]
pub struct HollowSockets {
    pub open: Vec<Socket>,
    /// The rails of flows that the peer has dialled.
    pub backlog: Vec<usize>,
}

impl HollowSockets {
    fn socket(&mut self, flow: FlowId) -> &mut Socket {
        self.open.iter_mut().find(|socket| socket.flow == flow).expect("the flow has no socket")
    }
}

impl Host for HollowSockets {
    fn silence(&self, _: FlowId) -> Option<Duration> {
        None
    }

    fn cpu_bound(&self) -> bool {
        false
    }

    fn spare_flows(&self) -> isize {
        isize::MAX
    }
}

impl Sockets<Hollow> for HollowSockets {
    fn dial(&mut self, flow: FlowId, rail: usize, _packet_limit: Option<u16>) {
        self.open.push(Socket { flow, rail, incoming: Pipe::default(), outgoing: Pipe::default() });
    }

    fn close(&mut self, flow: FlowId, _: bool) {
        self.open.retain(|socket| socket.flow != flow);
    }

    fn accept(&mut self, mut admit: impl FnMut(usize, u32) -> Option<FlowId>) {
        for rail in std::mem::take(&mut self.backlog) {
            if let Some(flow) = admit(rail, 0) {
                self.dial(flow, rail, None);
            }
        }
    }

    fn poll(&mut self, ready: &mut Vec<(FlowId, Readiness)>) {
        let readable = self.open.iter().filter(|socket| !socket.incoming.is_empty());
        ready.extend(readable.map(|socket| (socket.flow, Readiness::Readable)));
    }

    fn read(&mut self, flow: FlowId, plan: &ReadPlan<Hollow>, staged: &mut Vec<u8>) -> (usize, Option<Loss>) {
        assert!(plan.direct.as_ref().is_none_or(|(buffer, bytes)| bytes.end <= buffer.0));
        let incoming = &mut self.socket(flow).incoming;
        let direct = incoming.take(plan.direct_size(), None);
        incoming.take(plan.staging, Some(staged));
        (direct, None)
    }

    fn write(&mut self, flow: FlowId, batch: &mut Batch<Hollow>) -> (usize, bool) {
        let outgoing = &mut self.socket(flow).outgoing;
        for part in batch.parts() {
            assert!(!matches!(part, Part::Payload { region, bytes, .. } if bytes.end > region.0));
            match part {
                Part::Inline(bytes) => outgoing.push(&batch.inline()[bytes.clone()], 0),
                Part::Seal { bytes, .. } => {
                    outgoing.push(&Frame::Seal { intact: true }.encode()[bytes.clone()], 0)
                }
                _ => outgoing.push(&[], part.size()),
            }
        }
        (batch.size(), false)
    }
}

pub struct HollowEnd {
    pub driver: Driver<Hollow>,
    pub sockets: HollowSockets,
    scratch: Scratch<Hollow>,
}

impl HollowEnd {
    pub fn new(role: Role, features: Features, rails: usize, max_flows: usize) -> Self {
        let endpoint = Endpoint::with_options(
            &setup(role, [1; _], rails, max_flows, None),
            Options { features, ..Options::default() },
            Time::ZERO,
        );
        Self { driver: Driver::new(endpoint), sockets: HollowSockets::default(), scratch: Scratch::default() }
    }

    /// Does all that it can do now.
    pub fn run(&mut self, now: Time) {
        let rested = (0..MOST_PASSES).any(|_| !self.driver.pass(&mut self.sockets, &mut self.scratch, now));
        assert!(rested, "the endpoint spins without letting time pass");
        assert!(self.driver.next_wake().is_none_or(|at| at > now));
    }
}
