//! Drives one endpoint over the model's sockets, as the plugin's own drivers do over real ones.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use nccl_net_braid::protocol::card::{CARD_BYTES, Card};
use nccl_net_braid::protocol::frame::Welcome;
use nccl_net_braid::protocol::{
    Action, Batch, EAGER_MAX, Endpoint, FlowId, Host, Part, ReadPlan, Region, Role, Setup, Time,
};

use crate::caller::Caller;
use crate::memory::Buffer;
use crate::network::Connection;
use crate::stream::{Source, Stream};
use crate::world::{Event, Scenario, World};

/// The longest that an unruly driver holds a plan, as a worker does when it loses its core.
const LONGEST_HOLD: Duration = Duration::from_millis(3);
const RECEIVE_QUEUES: usize = 4;

pub struct End {
    pub endpoint: Endpoint<Buffer>,
    pub caller: Caller,
    /// A receiver's caller starts once it has had a flow.
    started: bool,
    /// Connections that it holds, or that wait to be accepted.
    pub connections: Vec<usize>,
    wakes: BTreeSet<Time>,
}

pub struct Write {
    flow: FlowId,
    batch: Batch<Buffer>,
    /// Once it is made: the count, and whether the socket was full.
    outcome: Option<(usize, bool)>,
}

impl End {
    pub fn new(end: usize, scenario: &Scenario) -> Self {
        let role = [Role::Sender, Role::Receiver][end % 2];
        let token = std::array::from_fn(|at| scenario.seed.to_le_bytes()[at % 8] ^ (end / 2 + at) as u8);
        let card =
            Card { role, rail: 0, token, addresses: vec![([127, 0, 0, 1], 1).into()], host: String::new() };
        let (rails, max_flows, timeout) =
            (scenario.network.rails.len(), scenario.max_flows, scenario.timeout);
        Self {
            endpoint: Endpoint::new(&Setup { card, rails, max_flows, timeout }, Time::ZERO),
            caller: Caller::default(),
            started: role == Role::Sender,
            connections: Vec::new(),
            wakes: BTreeSet::new(),
        }
    }

    pub fn abort(&mut self, now: Time) {
        self.started = true;
        self.caller.close(&mut self.endpoint, now);
    }
}

struct Kernel<'a> {
    held: &'a [usize],
    connections: &'a [Connection],
    side: usize,
    now: Time,
}

impl Host for Kernel<'_> {
    fn silence(&self, flow: FlowId) -> Option<Duration> {
        let mut held = self.held.iter().map(|&index| &self.connections[index]);
        held.find(|it| it.sockets[self.side].flow == Some(flow))?.silence(self.side, self.now)
    }

    fn cpu_bound(&self) -> bool {
        false
    }

    fn spare_flows(&self) -> isize {
        isize::MAX
    }
}

impl World {
    /// Does all that an end can do now.
    pub fn drive(&mut self, end: usize) {
        let (now, side) = (self.now, end % 2);
        self.ends[end].wakes.retain(|&at| at > now);
        if self.exited[side] {
            return;
        }
        if now < self.paused_until[side] {
            return self.wake(end, self.paused_until[side]);
        }
        for _ in 0..1_000_000 {
            let mut moved = self.serve_sockets(end);
            let End { endpoint, caller, started, connections, .. } = &mut self.ends[end];
            if !moved && endpoint.poll_timeout().is_some_and(|at| at <= now) {
                endpoint.handle_timeout(
                    &Kernel { held: connections, connections: &self.connections, side, now },
                    now,
                );
                moved = true;
            }
            let (script, window) = (&self.scenario.script, self.scenario.window);
            let next_post = started.then(|| caller.run(endpoint, side, script, window, now)).flatten();
            if !(self.obey(end) | moved) && self.ends[end].endpoint.poll_timeout().is_none_or(|at| at > now) {
                let next = self.ends[end].endpoint.poll_timeout().into_iter().chain(next_post).min();
                return next.into_iter().for_each(|at| self.wake(end, at));
            }
        }
        panic!("the endpoint spins without letting time pass");
    }

    fn wake(&mut self, end: usize, at: Time) {
        if self.ends[end].wakes.first().is_none_or(|&first| at < first) {
            self.ends[end].wakes.insert(at);
            self.schedule(at, Event::Wake { end });
        }
    }

    fn connection_of(&self, end: usize, flow: FlowId) -> Option<usize> {
        let held = |&index: &usize| self.connections[index].sockets[end % 2].flow == Some(flow);
        self.ends[end].connections.iter().copied().find(held)
    }

    fn hold(&mut self) -> Option<Time> {
        (self.scenario.unruly && self.random.chance(0.1)).then(|| self.now + self.random.time(LONGEST_HOLD))
    }

    fn shorten(&mut self, count: usize) -> usize {
        if count > 1 && self.scenario.unruly && self.random.chance(0.3) {
            1 + self.random.scaled(count - 1)
        } else {
            count
        }
    }

    /// Carries out the endpoint's actions and writes. Returns whether there were any.
    fn obey(&mut self, end: usize) -> bool {
        let (side, mut moved) = (end % 2, false);
        loop {
            if let Some(action) = self.ends[end].endpoint.poll_action() {
                match action {
                    Action::Dial { flow, rail } => {
                        let connection = self.dial(end, rail, flow);
                        [end, end ^ 1]
                            .into_iter()
                            .for_each(|end| self.ends[end].connections.push(connection));
                    }
                    Action::Close { flow, flush } => {
                        // A flow that was turned away as it arrived has no socket.
                        if let Some(connection) = self.connection_of(end, flow) {
                            self.close(connection, side, flush);
                        }
                    }
                }
            } else if let Some(flow) = self.ends[end].endpoint.poll_writable() {
                let mut write = Box::new(Write { flow, batch: Batch::default(), outcome: None });
                let connection = self.connection_of(end, flow).expect("an unknown flow is writable");
                if self.ends[end].endpoint.poll_write(flow, &mut write.batch) {
                    match self.hold() {
                        Some(at) => self.schedule(at, Event::Write { connection, side, write }),
                        None => self.write(connection, side, write),
                    }
                }
            } else {
                return moved;
            }
            moved = true;
        }
    }

    fn serve_sockets(&mut self, end: usize) -> bool {
        let (side, mut moved) = (end % 2, false);
        self.ends[end].connections.retain(|&index| !self.connections[index].sockets[side].closed);
        for at in 0..self.ends[end].connections.len() {
            let connection = self.ends[end].connections[at];
            let it = &mut self.connections[connection];
            let (socket, readable) = (&mut it.sockets[side], it.pipes[1 - side].arrived.len);
            let Some(flow) = socket.flow else {
                if !socket.closed && (readable >= CARD_BYTES || socket.error.is_some()) {
                    self.accept(connection, end);
                    moved = true;
                }
                continue;
            };
            if socket.wants_room
                && socket.connected
                && it.pipes[side].held() < self.scenario.network.socket_buffer
            {
                socket.wants_room = false;
                self.ends[end].endpoint.handle_writable(flow);
            }
            if socket.error.is_some() && connection.is_multiple_of(2) {
                // On the other flows, the driver reads before it learns of the reset.
                self.ends[end].endpoint.handle_reset(flow);
            }
            if (readable > 0 || socket.error.is_some())
                && let Some(plan) = self.ends[end].endpoint.poll_read(flow)
            {
                moved = true;
                match self.hold() {
                    Some(at) => self.schedule(at, Event::Read { connection, side, flow, plan }),
                    None => self.read(connection, side, flow, plan),
                }
            }
        }
        moved
    }

    fn accept(&mut self, connection: usize, end: usize) {
        let (side, it) = (end % 2, &mut self.connections[connection]);
        let Ok(card) = it.pipes[1 - side].arrived.take(CARD_BYTES).to_bytes().try_into() else {
            return self.close(connection, side, false);
        };
        let rail = Card::decode(&card).expect("a card was damaged").rail.into();
        it.sockets[side].flow =
            self.ends[end].endpoint.handle_accepted(rail, (connection % RECEIVE_QUEUES) as u32, self.now);
        self.ends[end].started = true;
        if it.sockets[side].flow.is_none() {
            let answer = Welcome::UnknownToken.encode();
            it.pipes[side].unsent.push(Source::Bytes(answer.into()), 0..answer.len());
            self.close(connection, side, true);
        }
    }

    pub fn read(&mut self, connection: usize, side: usize, flow: FlowId, plan: ReadPlan<Buffer>) {
        let available = self.connections[connection].pipes[1 - side].arrived.len;
        let count = self.shorten(available.min(plan.direct_size() + plan.staging));
        let (now, it) = (self.now, &mut self.connections[connection]);
        let mut bytes = it.pipes[1 - side].arrived.take(count);
        let direct = count.min(plan.direct_size());
        if let Some((buffer, range)) = &plan.direct {
            bytes.take(direct).store(buffer, range.start);
        }
        let (end, error) = (2 * it.comm + side, it.sockets[side].error.filter(|_| count == 0));
        let writer_waits = it.sockets[1 - side].wants_room;
        self.ends[end].endpoint.handle_read(flow, plan, direct, &bytes.to_bytes(), now);
        if let Some(loss) = error {
            self.ends[end].endpoint.handle_loss(flow, loss, now);
        }
        if writer_waits {
            self.schedule(now + self.scenario.network.round_trip / 2, Event::Wake { end: end ^ 1 });
        }
    }

    pub fn write(&mut self, connection: usize, side: usize, mut write: Box<Write>) {
        let Some((count, full)) = write.outcome else {
            write.outcome = Some(self.send(connection, side, &write.batch));
            // The answer may come before the writer has reported.
            return match self.hold() {
                Some(at) => self.schedule(at, Event::Write { connection, side, write }),
                None => self.write(connection, side, write),
            };
        };
        let it = &mut self.connections[connection];
        it.sockets[side].wants_room = full && it.sockets[side].error.is_none();
        self.ends[2 * it.comm + side].endpoint.handle_written(
            write.flow,
            &write.batch,
            count,
            full,
            self.now,
        );
    }

    fn send(&mut self, connection: usize, side: usize, batch: &Batch<Buffer>) -> (usize, bool) {
        let mut bytes = Stream::default();
        for part in batch.parts() {
            match part {
                Part::Inline(range) => {
                    bytes.push(Source::Bytes(batch.inline()[range.clone()].into()), 0..range.len())
                }
                Part::Seal { bytes: range, .. } => {
                    let void = &self.ends[2 * self.connections[connection].comm + side].caller.seals_void;
                    bytes.push(
                        Source::Seal(if self.scenario.zero_copy { void.clone() } else { Rc::default() }),
                        range.clone(),
                    );
                }
                Part::Padding(len) => bytes.push(Source::Padding, 0..*len),
                Part::Payload { message, region, bytes: range } => {
                    region.touch();
                    let referenced = self.scenario.zero_copy && region.size() > EAGER_MAX;
                    bytes.push(
                        if referenced {
                            Source::Referenced(region.clone())
                        } else {
                            Source::Copied(*message)
                        },
                        range.clone(),
                    );
                }
            }
        }
        let wanted = self.shorten(bytes.len);
        let it = &mut self.connections[connection];
        let socket = &it.sockets[side];
        let usable = socket.connected && !socket.closed && socket.error.is_none();
        let room = if usable {
            self.scenario.network.socket_buffer.saturating_sub(it.pipes[side].held())
        } else {
            0
        };
        it.pipes[side].unsent.append(bytes.take(wanted.min(room)));
        self.start_transmitting(connection, side);
        (wanted.min(room), room < wanted)
    }
}
