//! Braid's end of a comm: the real endpoint, joined to the model's sockets.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use nccl_net_braid::protocol::wire::handshake::HELLO_BYTES;
use nccl_net_braid::protocol::{
    BULK, Failure, FlowBudget, FlowId, LONG_PATH, Loss, Part, PeerHost, Pool, ReadPlan, Region, Role, Setup,
    Target, TcpInfo, Time, Writer, Written,
};

use crate::caller::Requests;
use crate::driver::{Admission, Driver, Readiness, Scratch, Sockets, setup};
use crate::memory::Buffer;
use crate::net::{Dial, Kernel, Socket, SocketOptions};
use crate::random::Random;
use crate::scenario::Scenario;
use crate::stream::{Source, Stream};

/// The longest that an unruly driver holds a plan, as a worker does when it loses its core.
const LONGEST_HOLD: Duration = Duration::from_millis(3);
const RECEIVE_QUEUES: usize = 4;

/// The connections that an end has.
#[derive(Default)]
struct Table {
    comm: usize,
    side: usize,
    open: Vec<(FlowId, usize)>,
    /// Those whose hello has not been read.
    backlog: Vec<usize>,
    /// A receiver's caller starts once it has had a flow.
    accepted: bool,
    /// It copies its first sends before it closes, as `deregMr` does and a bare close does not.
    deregisters: bool,
}

/// What the comms of one rank share.
#[derive(Default)]
pub struct Process {
    pool: Arc<Pool>,
    budget: Arc<FlowBudget>,
    peer_hosts: Vec<Arc<PeerHost>>,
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
    pub fn new(comm: usize, side: usize, scenario: &Scenario, process: &mut Process) -> Self {
        let peer_host = scenario.host_of(scenario.workload.comms[comm].ranks[1 - side]);
        process.peer_hosts.resize_with(process.peer_hosts.len().max(peer_host + 1), Arc::default);
        let setup = Setup {
            timeout: scenario.timeout,
            compression: scenario.compression,
            seed: Random(scenario.seed ^ (comm as u64) << 32).next(),
            budget: process.budget.clone(),
            peer_host: process.peer_hosts[peer_host].clone(),
            ..setup([Role::Sender, Role::Receiver][side], scenario.network.rails.len(), scenario.max_flows)
        };
        let mut driver = Driver::new(setup, scenario.protection, process.pool.clone());
        driver.threads = scenario.threads;
        Self { driver, table: Table { comm, side, deregisters: scenario.seed % 2 == 1, ..Table::default() } }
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
    pub fn progress(&mut self, machine: Machine, scratch: &mut Scratch) -> bool {
        let now = machine.kernel.now;
        self.driver.pass(&mut ModelSockets { table: &mut self.table, machine }, scratch, now)
    }
}

impl Requests for BraidEnd {
    fn is_connected(&self) -> bool {
        if self.table.side == 0 { self.driver.endpoint.has_connected() } else { self.table.accepted }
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
        if self.table.deregisters {
            self.driver.endpoint.keep_pending_sends();
            self.driver.copy_at_once(now);
        }
        self.driver.endpoint.close(now);
    }

    /// The engine also waits until the kernel has let go, so no packet sees a reuse.
    fn give_back(&self, buffers: &mut VecDeque<Buffer>) {
        if !self.driver.endpoint.has_pins() {
            buffers.drain(..).for_each(|buffer| buffer.0.lent.set(false));
        }
    }
}

struct ModelSockets<'a> {
    table: &'a mut Table,
    machine: Machine<'a>,
}

impl ModelSockets<'_> {
    fn connection(&self, flow: FlowId) -> usize {
        self.table.open.iter().find(|(id, _)| *id == flow).expect("the flow has no socket").1
    }

    fn ranks(&self) -> [usize; 2] {
        self.machine.scenario.workload.comms[self.table.comm].ranks
    }

    fn shorten(&mut self, count: usize) -> usize {
        let Machine { scenario, random, .. } = &mut self.machine;
        if count > 1 && scenario.unruly && random.chance(0.3) { 1 + random.scaled(count - 1) } else { count }
    }

    /// Returns the bytes, and whether any go without a copy.
    fn gather(&self, writer: &Writer<Buffer>) -> (Stream, bool) {
        let (mut stream, mut zero_copied) = (Stream::default(), false);
        for part in writer.parts() {
            match part {
                Part::Bytes(bytes) => stream.push_bytes(bytes),
                Part::Padding(len) => stream.push(Source::Padding, 0..len),
                Part::Buffer(buffer, bytes) => {
                    buffer.touch();
                    let is_referenced = self.machine.scenario.zero_copy && buffer.size() > BULK;
                    zero_copied |= is_referenced;
                    let copied = Source::Copied(buffer.0.message);
                    stream
                        .push(if is_referenced { Source::Referenced(buffer.clone()) } else { copied }, bytes);
                }
            }
        }
        (stream, zero_copied)
    }
}

impl Sockets<Buffer> for ModelSockets<'_> {
    fn dial(&mut self, flow: FlowId, rail: usize, packet_limit: Option<u16>) {
        let hosts = self.ranks().map(|rank| self.machine.scenario.host_of(rank));
        let options = SocketOptions { rto_min: self.machine.scenario.rto_min, ..SocketOptions::LINUX };
        let dial =
            Dial { comm: self.table.comm, hosts, options, rail, dialer: self.table.side, packet_limit };
        self.table.open.push((flow, self.machine.kernel.dial(dial)));
    }

    fn close(&mut self, flow: FlowId, flush: bool) {
        for (_, connection) in self.table.open.extract_if(.., |(id, _)| *id == flow) {
            self.machine.kernel.close(connection, self.table.side, flush);
        }
    }

    fn accept(&mut self, mut admit: impl FnMut(&[u8; HELLO_BYTES], u32) -> Admission) {
        let (Table { side, open, backlog, accepted, .. }, kernel) =
            (&mut *self.table, &mut self.machine.kernel);
        backlog.retain(|&connection| {
            if kernel.readable(connection, *side) < HELLO_BYTES {
                let broken = kernel.connections[connection].sockets[*side].error.is_some();
                if broken {
                    kernel.close(connection, *side, false);
                }
                return !broken;
            }
            let hello = kernel.read(connection, *side, HELLO_BYTES).to_array().expect("it has arrived");
            match admit(&hello, (connection % RECEIVE_QUEUES) as u32) {
                Ok(flow) => {
                    open.push((flow, connection));
                    *accepted = true;
                }
                Err(refusal) => {
                    let mut answer = Stream::default();
                    refusal.iter().for_each(|bytes| answer.push_bytes(bytes));
                    kernel.write(connection, *side, &mut answer);
                    kernel.close(connection, *side, true);
                }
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

    fn read(
        &mut self,
        flow: FlowId,
        plan: ReadPlan,
        to: Option<Target<Buffer>>,
        staged: &mut Vec<u8>,
    ) -> (usize, Option<Loss>) {
        let (connection, side) = (self.connection(flow), self.table.side);
        let count =
            self.shorten(self.machine.kernel.readable(connection, side).min(plan.direct + plan.staging));
        let mut bytes = self.machine.kernel.read(connection, side, count);
        let direct = bytes.take(plan.direct);
        match to {
            Some(Target::Buffer(buffer, range)) => {
                assert!(!buffer.is_polled(), "the kernel was given a buffer that a GPU polls");
                direct.store(buffer, range.start);
            }
            Some(Target::Block(block)) => {
                direct.append_to(staged);
                block[..staged.len()].copy_from_slice(staged);
                staged.clear();
            }
            None => assert_eq!(plan.direct, 0),
        }
        bytes.append_to(staged);
        if let Some((_, rate)) =
            self.machine.scenario.busy_rank.filter(|&(rank, _)| rank == self.ranks()[side])
        {
            let Machine { busy_until, kernel, .. } = &mut self.machine;
            **busy_until = kernel.now.max(**busy_until) + Duration::from_secs_f64(count as f64 * 8.0 / rate);
        }
        (count, self.machine.kernel.connections[connection].sockets[side].error.filter(|_| count == 0))
    }

    fn write(&mut self, flow: FlowId, from: &Writer<Buffer>) -> Written {
        let ((mut all, zero_copied), connection, side) =
            (self.gather(from), self.connection(flow), self.table.side);
        let wanted = self.shorten(all.len);
        let mut bytes = all.take(wanted);
        self.machine.kernel.write(connection, side, &mut bytes);
        let unsent = self.machine.kernel.connections[connection].sockets[side].sender.unsent();
        Written { count: wanted - bytes.len, is_full: bytes.len > 0, unsent, zero_copied }
    }

    fn await_drain(&mut self, flow: FlowId) {
        let connection = self.connection(flow);
        self.machine.kernel.connections[connection].sockets[self.table.side].wants_drain = true;
    }

    /// The model has only CUBIC, as on a host that refuses BBR.
    fn tcp_info(&self, flow: FlowId) -> TcpInfo {
        let (connection, kernel) = (self.connection(flow), &self.machine.kernel);
        let socket @ Socket { sender, .. } = &kernel.connections[connection].sockets[self.table.side];
        let min_round_trip = socket.connected.then_some(sender.round_trip.least);
        let has_syn = socket.connected && kernel.connections[connection].dialer == self.table.side;
        TcpInfo {
            silence: kernel.silence(connection, self.table.side),
            blocked_for: (sender.unacked() == 0 && sender.unsent() > 0).then(|| kernel.now - socket.heard),
            min_round_trip,
            round_trip: sender.round_trip.smoothed,
            acked: (sender.sent - sender.unacked() + usize::from(has_syn)) as u64,
            path_mtu: Some(kernel.network.mtu as u32),
            is_loss_limited: min_round_trip >= Some(LONG_PATH)
                && sender.transmitted > sender.sent + sender.mss,
        }
    }

    fn hold(&mut self) -> Option<Time> {
        let Machine { scenario, kernel, random, busy_until } = &mut self.machine;
        let descheduled =
            (scenario.unruly && random.chance(0.1)).then(|| kernel.now + random.time(LONGEST_HOLD));
        descheduled.max(Some(**busy_until))
    }
}
