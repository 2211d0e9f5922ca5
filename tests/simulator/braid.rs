//! Braid's end of a comm: the real endpoint, joined to the model's sockets.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use nccl_net_braid::protocol::frame::Welcome;
use nccl_net_braid::protocol::handle::{HANDLE_BYTES, Handle};
use nccl_net_braid::protocol::{
    Batch, EAGER_MAX, Endpoint, Failure, FlowId, Host, Loss, Options, Part, ReadPlan, Region, Role, Time,
};

use crate::caller::Requests;
use crate::driver::{Driver, Readiness, Scratch, Sockets, setup};
use crate::memory::Buffer;
use crate::net::{Dial, Kernel, SocketOptions};
use crate::random::Random;
use crate::scenario::Scenario;
use crate::stream::{Source, Stream};

/// What the plugin sets on its sockets.
const OPTIONS: SocketOptions = SocketOptions { rto_max: Duration::from_secs(1), ..SocketOptions::LINUX };
/// The longest that an unruly driver holds a plan, as a worker does when it loses its core.
const LONGEST_HOLD: Duration = Duration::from_millis(3);
const RECEIVE_QUEUES: usize = 4;

/// The connections that an end has.
#[derive(Default)]
struct Table {
    comm: usize,
    side: usize,
    open: Vec<(FlowId, usize)>,
    /// A plan may outlive its flow.
    closed: Vec<(FlowId, usize)>,
    /// Those whose handle has not been read.
    backlog: Vec<usize>,
    /// A receiver's caller starts once it has had a flow.
    accepted: bool,
    /// On wire 1 it aborts as release 0.1.0 does: it voids its seals, and gives its buffers back
    /// while the kernel may still read them.
    wire_1: bool,
    salvages: bool,
    seals_void: Rc<Cell<bool>>,
}

pub struct BraidEnd {
    pub driver: Driver<Buffer>,
    table: Table,
}

/// What an end uses of its machine.
pub struct Machine<'a> {
    pub scenario: &'a Scenario,
    pub kernel: &'a mut Kernel,
    pub random: &'a mut Random,
    /// When the rank's processor has finished the reads that it has begun.
    pub busy_until: &'a mut Time,
}

impl BraidEnd {
    pub fn new(comm: usize, side: usize, scenario: &Scenario, shared: &Options) -> Self {
        let mut random = Random(scenario.seed ^ (comm as u64) << 32);
        let (role, token) = ([Role::Sender, Role::Receiver][side], [(); _].map(|()| random.next() as u8));
        let setup = setup(role, token, scenario.network.rails.len(), scenario.max_flows, scenario.timeout);
        let wire_1 = scenario.wire_1[side];
        let endpoint = if wire_1 {
            Endpoint::new(&setup, Time::ZERO)
        } else {
            Endpoint::with_options(&setup, shared.clone(), Time::ZERO)
        };
        Self {
            driver: Driver::new(endpoint),
            table: Table { comm, side, wire_1, salvages: scenario.seed % 2 == 1, ..Table::default() },
        }
    }

    /// Notes that a socket is ready. One that it does not know was dialled by the peer.
    pub fn notice(&mut self, connection: usize, kernel: &Kernel) {
        let Table { side, open, backlog, .. } = &mut self.table;
        let known = open.iter().any(|&(_, it)| it == connection) || backlog.contains(&connection);
        if !known && !kernel.connections[connection].sockets[*side].closed {
            backlog.push(connection);
        }
    }

    /// Returns whether there may be more to do.
    pub fn progress(&mut self, machine: Machine, scratch: &mut Scratch<Buffer>) -> bool {
        let now = machine.kernel.now;
        self.driver.pass(&mut ModelSockets { table: &mut self.table, machine }, scratch, now)
    }
}

impl Requests for BraidEnd {
    fn is_connected(&self) -> bool {
        if self.table.side == 0 { self.driver.endpoint.is_connected() } else { self.table.accepted }
    }

    fn post(&mut self, buffer: Buffer, now: Time) -> u64 {
        self.driver.endpoint.post(buffer, now)
    }

    fn done(&self) -> u64 {
        self.driver.endpoint.done()
    }

    fn received_size(&self, number: u64) -> Option<usize> {
        self.driver.endpoint.received_size(number)
    }

    fn failure(&self) -> Option<Failure> {
        self.driver.endpoint.failure()
    }

    fn close(&mut self, now: Time) {
        self.table.seals_void.set(self.table.wire_1);
        // As `deregMr` does, and a bare close does not.
        if self.table.salvages {
            self.driver.endpoint.salvage();
        }
        self.driver.endpoint.close(now);
    }

    fn give_back(&self, buffers: &mut VecDeque<Buffer>) {
        if !self.driver.endpoint.lends_buffers() {
            for buffer in buffers.drain(..) {
                buffer.0.lent.set(false);
                // The present driver waits until the kernel has let go, so no packet sees the reuse.
                buffer.0.reused.set(self.table.wire_1);
            }
        }
    }
}

struct ModelSockets<'a> {
    table: &'a mut Table,
    machine: Machine<'a>,
}

impl ModelSockets<'_> {
    fn connection(&self, flow: FlowId) -> usize {
        let mut all = self.table.open.iter().chain(self.table.closed.iter().rev());
        all.find(|(id, _)| *id == flow).expect("the endpoint named a flow that it never had").1
    }

    fn ranks(&self) -> [usize; 2] {
        self.machine.scenario.workload.comms[self.table.comm].ranks
    }

    fn shorten(&mut self, count: usize) -> usize {
        let Machine { scenario, random, .. } = &mut self.machine;
        if count > 1 && scenario.unruly && random.chance(0.3) { 1 + random.scaled(count - 1) } else { count }
    }

    fn gather(&self, batch: &Batch<Buffer>) -> Stream {
        let (mut stream, zero_copy) = (Stream::default(), self.machine.scenario.zero_copy);
        for part in batch.parts() {
            match part {
                Part::Inline(bytes) => stream.push_bytes(&batch.inline()[bytes.clone()]),
                Part::Seal { bytes, .. } => {
                    let void = if zero_copy { self.table.seals_void.clone() } else { Rc::default() };
                    stream.push(Source::Seal(void), bytes.clone());
                }
                Part::Padding(len) => stream.push(Source::Padding, 0..*len),
                Part::Payload { message, region, bytes } => {
                    region.touch();
                    let referenced = zero_copy && region.size() > EAGER_MAX;
                    let source = if referenced {
                        Source::Referenced(region.clone())
                    } else {
                        Source::Copied(*message)
                    };
                    stream.push(source, bytes.clone());
                }
            }
        }
        stream
    }
}

impl Host for ModelSockets<'_> {
    fn silence(&self, flow: FlowId) -> Option<Duration> {
        let &(_, connection) = self.table.open.iter().find(|(id, _)| *id == flow)?;
        self.machine.kernel.silence(connection, self.table.side)
    }

    fn round_trip(&self, flow: FlowId) -> Option<Duration> {
        let socket = &self.machine.kernel.connections[self.connection(flow)].sockets[self.table.side];
        socket.connected.then_some(socket.sender.round_trip.smoothed)
    }

    fn min_round_trip(&self, flow: FlowId) -> Option<Duration> {
        let socket = &self.machine.kernel.connections[self.connection(flow)].sockets[self.table.side];
        socket.connected.then_some(socket.sender.round_trip.least)
    }

    fn path_mtu(&self, _flow: FlowId) -> Option<u32> {
        Some(self.machine.scenario.network.mtu as u32)
    }

    fn interface_bytes(&self) -> Option<u64> {
        Some(self.machine.kernel.sent_bytes(self.machine.scenario.host_of(self.ranks()[self.table.side])))
    }

    fn cpu_bound(&self) -> bool {
        false
    }

    fn spare_flows(&self) -> isize {
        isize::MAX
    }
}

impl Sockets<Buffer> for ModelSockets<'_> {
    fn dial(&mut self, flow: FlowId, rail: usize, packet_limit: Option<u16>) {
        let hosts = self.ranks().map(|rank| self.machine.scenario.host_of(rank));
        let options = SocketOptions { rto_min: self.machine.scenario.rto_min, ..OPTIONS };
        let dial =
            Dial { comm: self.table.comm, hosts, options, rail, dialer: self.table.side, packet_limit };
        self.table.open.push((flow, self.machine.kernel.dial(dial)));
    }

    fn close(&mut self, flow: FlowId, flush: bool) {
        // A flow that was turned away as it arrived has no socket.
        for entry in self.table.open.extract_if(.., |(id, _)| *id == flow) {
            self.machine.kernel.close(entry.1, self.table.side, flush);
            self.table.closed.push(entry);
        }
    }

    fn accept(&mut self, mut admit: impl FnMut(usize, u32) -> Option<FlowId>) {
        let (Table { side, open, backlog, accepted, .. }, kernel) =
            (&mut *self.table, &mut self.machine.kernel);
        backlog.retain(|&connection| {
            if kernel.readable(connection, *side) < HANDLE_BYTES {
                let broken = kernel.connections[connection].sockets[*side].error.is_some();
                if broken {
                    kernel.close(connection, *side, false);
                }
                return !broken;
            }
            let handle = kernel.read(connection, *side, HANDLE_BYTES).to_array().expect("it has arrived");
            let rail = Handle::decode(&handle).expect("a handle was damaged").rail.into();
            *accepted = true;
            if let Some(flow) = admit(rail, (connection % RECEIVE_QUEUES) as u32) {
                open.push((flow, connection));
            } else {
                let mut answer = Stream::default();
                answer.push_bytes(&Welcome::UnknownToken.encode());
                kernel.write(connection, *side, &mut answer);
                kernel.close(connection, *side, true);
            }
            false
        });
    }

    fn poll(&mut self, ready: &mut Vec<(FlowId, Readiness)>) {
        let (side, kernel) = (self.table.side, &mut self.machine.kernel);
        for &(flow, connection) in &self.table.open {
            if kernel.poll_writable(connection, side) {
                ready.push((flow, Readiness::Writable));
            }
            let broken = kernel.connections[connection].sockets[side].error.is_some();
            // On the other flows, the driver reads before it learns of the reset.
            if broken && connection.is_multiple_of(2) {
                ready.push((flow, Readiness::Reset));
            }
            if broken || kernel.readable(connection, side) > 0 {
                ready.push((flow, Readiness::Readable));
            }
        }
    }

    fn read(&mut self, flow: FlowId, plan: &ReadPlan<Buffer>, staged: &mut Vec<u8>) -> (usize, Option<Loss>) {
        let (connection, side) = (self.connection(flow), self.table.side);
        let count = self
            .shorten(self.machine.kernel.readable(connection, side).min(plan.direct_size() + plan.staging));
        let (mut bytes, direct) =
            (self.machine.kernel.read(connection, side, count), count.min(plan.direct_size()));
        if let Some((buffer, range)) = &plan.direct {
            assert!(!buffer.is_polled(), "the kernel was given a buffer that a GPU polls");
            bytes.take(direct).store(buffer, range.start);
        }
        bytes.append_to(staged);
        if let Some((_, rate)) =
            self.machine.scenario.busy_rank.filter(|&(rank, _)| rank == self.ranks()[side])
        {
            let Machine { busy_until, kernel, .. } = &mut self.machine;
            **busy_until = kernel.now.max(**busy_until) + Duration::from_secs_f64(count as f64 * 8.0 / rate);
        }
        (direct, self.machine.kernel.connections[connection].sockets[side].error.filter(|_| count == 0))
    }

    fn write(&mut self, flow: FlowId, batch: &mut Batch<Buffer>) -> (usize, bool) {
        if self.machine.scenario.zero_copy && !self.table.wire_1 {
            batch.mark_zero_copied();
        }
        let (connection, wanted) = (self.connection(flow), self.shorten(batch.size()));
        let mut bytes = self.gather(batch).take(wanted);
        self.machine.kernel.write(connection, self.table.side, &mut bytes);
        (wanted - bytes.len, bytes.len > 0)
    }

    fn hold(&mut self) -> Option<Time> {
        let Machine { scenario, kernel, random, busy_until } = &mut self.machine;
        let descheduled =
            (scenario.unruly && random.chance(0.1)).then(|| kernel.now + random.time(LONGEST_HOLD));
        descheduled.max(Some(**busy_until))
    }
}
