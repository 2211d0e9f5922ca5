//! Sockets with no network behind them, and buffers with no contents: payload is counted, not copied.
//!
//! They serve the allocation test, the benchmarks, the fuzzers and the checks of single frames, which
//! include this file beside the simulator's `driver.rs`.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use nccl_net_braid::protocol::wire::frame::FIELD_BYTES;
use nccl_net_braid::protocol::wire::handshake::HELLO_BYTES;
use nccl_net_braid::protocol::wire::record::{Check, HEADER_BYTES, Protection, Records};
use nccl_net_braid::protocol::{
    Compression, FlowId, Loss, Part, Pool, ReadPlan, Region, Role, Setup, Target, Time, Writer, Written,
};

use super::driver::{Admission, Driver, MOST_PASSES, Readiness, Scratch, Sockets, hello, secret, setup};

/// As long as the largest message that is sent.
static ZEROS: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; 4 << 20]);

/// A buffer of this size, which only checks the bounds of what is stored in it.
#[derive(Clone)]
pub struct Hollow(pub usize);

impl Region for Hollow {
    fn size(&self) -> usize {
        self.0
    }

    fn is_polled(&self) -> bool {
        self.0 % 2 == 1
    }

    fn read<T>(&self, bytes: Range<usize>, read: impl FnOnce(&[u8]) -> T) -> T {
        assert!(bytes.end <= self.0);
        read(&ZEROS[bytes])
    }

    fn modify<T>(&self, bytes: Range<usize>, modify: impl FnOnce(&mut [u8]) -> T) -> T {
        assert!(bytes.end <= self.0);
        modify(&mut vec![0; bytes.len()])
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
    pub incoming: Pipe,
    pub outgoing: Pipe,
    /// The peer's, for frames that are made by hand.
    records: Records,
}

impl Socket {
    /// Lets a frame arrive, with a good header whatever its fields.
    pub fn receive(&mut self, fields: &[u8; FIELD_BYTES], zeros: usize) {
        self.records.next_frame();
        self.incoming.push(&self.records.seal_header(fields, Check::default())[..HEADER_BYTES], zeros);
    }
}

#[derive(Default)]
pub struct HollowSockets {
    pub open: Vec<Socket>,
    /// The hellos of flows that the peer has dialled.
    pub backlog: Vec<[u8; HELLO_BYTES]>,
}

impl HollowSockets {
    fn socket(&mut self, flow: FlowId) -> &mut Socket {
        self.open.iter_mut().find(|socket| socket.flow == flow).expect("the flow has no socket")
    }
}

impl Sockets<Hollow> for HollowSockets {
    fn dial(&mut self, flow: FlowId, _rail: usize, _packet_limit: Option<u16>) {
        self.open.push(Socket {
            flow,
            incoming: Pipe::default(),
            outgoing: Pipe::default(),
            records: Records::clear(false),
        });
    }

    fn close(&mut self, flow: FlowId, _: bool) {
        self.open.retain(|socket| socket.flow != flow);
    }

    fn accept(&mut self, mut admit: impl FnMut(&[u8; HELLO_BYTES], u32) -> Admission) {
        for hello in std::mem::take(&mut self.backlog) {
            if let Ok(flow) = admit(&hello, 0) {
                self.dial(flow, 0, None);
            }
        }
    }

    fn poll(&mut self, ready: &mut Vec<(FlowId, Readiness)>) {
        let readable = self.open.iter().filter(|socket| !socket.incoming.is_empty());
        ready.extend(readable.map(|socket| (socket.flow, Readiness::Readable)));
    }

    fn read(
        &mut self,
        flow: FlowId,
        plan: ReadPlan,
        to: Option<Target<Hollow>>,
        staged: &mut Vec<u8>,
    ) -> (usize, Option<Loss>) {
        assert!(!matches!(to, Some(Target::Buffer(buffer, bytes)) if bytes.end > buffer.0));
        let incoming = &mut self.socket(flow).incoming;
        (incoming.take(plan.direct, None) + incoming.take(plan.staging, Some(staged)), None)
    }

    fn write(&mut self, flow: FlowId, from: &Writer<Hollow>) -> Written {
        let outgoing = &mut self.socket(flow).outgoing;
        for part in from.parts() {
            assert!(!matches!(&part, Part::Buffer(buffer, bytes) if bytes.end > buffer.0));
            match part {
                Part::Bytes(bytes) => outgoing.push(bytes, 0),
                _ => outgoing.push(&[], part.size()),
            }
        }
        Written { count: from.parts().map(|part| part.size()).sum(), ..Written::default() }
    }
}

pub struct HollowEnd {
    pub driver: Driver<Hollow>,
    pub sockets: HollowSockets,
    role: Role,
    scratch: Scratch,
}

impl HollowEnd {
    pub fn new(role: Role, rails: usize, max_flows: usize, pool: Arc<Pool>) -> Self {
        let setup = Setup { compression: Compression::Auto, ..setup(role, rails, max_flows) };
        let driver = Driver::new(setup, Protection::Headers, pool);
        Self { driver, sockets: HollowSockets::default(), role, scratch: Scratch::default() }
    }

    /// Lets the peer dial a flow.
    pub fn call(&mut self, rail: usize, now: Time) {
        let greeted = secret().greet(&hello(self.role.opposite(), Protection::Headers, rail, 0));
        self.sockets.backlog.extend(greeted.map(|(hello, _)| hello));
        self.run(now);
    }

    /// Does all that it can do now.
    pub fn run(&mut self, now: Time) {
        let rested = (0..MOST_PASSES).any(|_| !self.driver.pass(&mut self.sockets, &mut self.scratch, now));
        assert!(rested, "the endpoint spins without letting time pass");
        assert!(self.driver.next_wake().is_none_or(|at| at > now));
    }
}
