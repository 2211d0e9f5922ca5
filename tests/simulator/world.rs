//! Runs comms over the model network, jumping a virtual clock from event to event.

use std::collections::BTreeMap;
use std::time::Duration;

use nccl_net_braid::protocol::{FlowId, Loss, ReadPlan, Time};

use crate::caller::Message;
use crate::driver::{End, Write};
use crate::memory::Buffer;
use crate::network::{Connection, Fault, KEEPALIVE_DEATH, Network};
use crate::random::Random;
use crate::stream::Stream;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub network: Network,
    pub comms: usize,
    pub script: Vec<Message>,
    /// Requests that each side keeps posted.
    pub window: usize,
    pub timeout: Option<Duration>,
    pub max_flows: usize,
    /// For the connections in the order of their dials: the side that writes, the byte, the fault.
    pub faults: Vec<Option<(usize, usize, Fault)>>,
    /// Dials, by their order, whose SYN is lost.
    pub lost_syns: Vec<usize>,
    pub incidents: Vec<(Time, Incident)>,
    /// Reads and writes are cut short, and take time, as when workers make them.
    pub unruly: bool,
    pub zero_copy: bool,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Incident {
    /// Strikes every connection that is open.
    All(Fault),
    /// A rail passes nothing for this long; its connections then wait out the kernel's back-off.
    Outage {
        rail: usize,
        lasts: Duration,
    },
    /// A side's process stops for this long, while its kernel runs on.
    Pause {
        side: usize,
        lasts: Duration,
    },
    Exit {
        side: usize,
    },
    /// A side closes its comm with requests in flight.
    Abort {
        side: usize,
    },
}

pub enum Event {
    Wake { end: usize },
    Syn { connection: usize },
    Answer { connection: usize, error: Option<Loss> },
    Transmit { connection: usize, side: usize },
    Arrive { connection: usize, side: usize, bytes: Stream },
    Cut { connection: usize, side: usize },
    Keepalive { connection: usize },
    Read { connection: usize, side: usize, flow: FlowId, plan: ReadPlan<Buffer> },
    Write { connection: usize, side: usize, write: Box<Write> },
    Incident(Incident),
}

pub struct World {
    pub scenario: Scenario,
    pub now: Time,
    pub random: Random,
    /// Two for each comm: its sender, then its receiver.
    pub ends: Vec<End>,
    pub connections: Vec<Connection>,
    pub paused_until: [Time; 2],
    pub exited: [bool; 2],
    events: BTreeMap<(Time, u64), Event>,
    serial: u64,
    /// For each rail: when each direction of its link is free, and when its outage ends.
    free_at: Vec<[Time; 2]>,
    down_until: Vec<Time>,
}

impl World {
    pub fn new(scenario: Scenario) -> Self {
        let rails = scenario.network.rails.len();
        let mut world = Self {
            now: Time::ZERO,
            random: Random(scenario.seed),
            ends: (0..2 * scenario.comms).map(|end| End::new(end, &scenario)).collect(),
            connections: Vec::new(),
            paused_until: [Time::ZERO; 2],
            exited: [false; 2],
            events: BTreeMap::new(),
            serial: 0,
            free_at: vec![[Time::ZERO; 2]; rails],
            down_until: vec![Time::ZERO; rails],
            scenario,
        };
        for (at, incident) in world.scenario.incidents.clone() {
            world.schedule(at, Event::Incident(incident));
        }
        (0..world.ends.len()).for_each(|end| world.schedule(Time::ZERO, Event::Wake { end }));
        world
    }

    pub fn schedule(&mut self, at: Time, event: Event) {
        self.serial += 1;
        self.events.insert((at.max(self.now), self.serial), event);
    }

    /// Runs until nothing more happens, or until `limit`.
    pub fn run(mut self, limit: Time) -> Self {
        while let Some(entry) = self.events.first_entry().filter(|entry| entry.key().0 <= limit) {
            let ((at, _), event) = entry.remove_entry();
            self.now = at;
            self.handle(event);
        }
        self
    }

    fn handle(&mut self, event: Event) {
        let (now, half_trip) = (self.now, self.scenario.network.round_trip / 2);
        match event {
            Event::Wake { end } => self.drive(end),
            Event::Syn { connection } => {
                let it = &mut self.connections[connection];
                it.sockets[1 - it.dialer].connected = true;
                let error = self.exited[1 - it.dialer].then_some(Loss::Refused);
                self.schedule(now + half_trip, Event::Answer { connection, error });
            }
            Event::Answer { connection, error } => {
                let it = &mut self.connections[connection];
                let side = it.dialer;
                it.sockets[side].connected = true;
                it.sockets[side].error = it.sockets[side].error.or(error);
                self.drive_socket(connection, side);
            }
            Event::Transmit { connection, side } => self.transmit(connection, side),
            Event::Arrive { connection, side, bytes } => {
                let it = &mut self.connections[connection];
                it.pipes[side].in_flight -= bytes.len;
                if it.sockets[1 - side].closed {
                    self.cut(connection, side);
                } else if it.sockets[1 - side].error.is_none() {
                    it.pipes[side].arrived.append(bytes);
                    self.drive_socket(connection, 1 - side);
                }
            }
            Event::Cut { connection, side } => {
                self.connections[connection].sockets[side].error.get_or_insert(Loss::Broken);
                self.drive_socket(connection, side);
            }
            Event::Keepalive { connection } if self.connections[connection].blocked_until(now).is_some() => {
                (0..2).for_each(|side| self.schedule(now, Event::Cut { connection, side }));
            }
            Event::Keepalive { .. } => {}
            Event::Read { connection, side, flow, plan } => {
                self.read(connection, side, flow, plan);
                self.drive_socket(connection, side);
            }
            Event::Write { connection, side, write } => {
                self.write(connection, side, write);
                self.drive_socket(connection, side);
            }
            Event::Incident(incident) => self.suffer(incident),
        }
    }

    fn drive_socket(&mut self, connection: usize, side: usize) {
        self.drive(2 * self.connections[connection].comm + side);
    }

    fn suffer(&mut self, incident: Incident) {
        let now = self.now;
        match incident {
            Incident::All(fault) => {
                (0..self.connections.len()).for_each(|connection| self.strike(connection, 0, fault))
            }
            Incident::Outage { rail, lasts } => {
                self.down_until[rail] = self.down_until[rail].max(now + lasts);
                for connection in 0..self.connections.len() {
                    if self.connections[connection].rail == rail {
                        self.strike(connection, 0, Fault::Stall(2 * lasts));
                    }
                }
            }
            Incident::Pause { side, lasts } => {
                self.paused_until[side] = self.paused_until[side].max(now + lasts)
            }
            Incident::Exit { side } => {
                self.exited[side] = true;
                (0..self.connections.len()).for_each(|connection| self.close(connection, side, true));
            }
            Incident::Abort { side } => {
                self.ends[side].abort(now);
                self.drive(side);
            }
        }
    }

    fn strike(&mut self, connection: usize, side: usize, fault: Fault) {
        let (now, it) = (self.now, &mut self.connections[connection]);
        let lasts = match fault {
            Fault::Slow => return it.rate /= 100.0,
            Fault::Reset => {
                return (0..2).for_each(|side| self.schedule(now, Event::Cut { connection, side }));
            }
            Fault::HalfReset => Duration::MAX,
            Fault::Silence => Duration::MAX,
            Fault::Stall(lasts) => lasts,
        };
        let (from, until) = it.blocked.filter(|&(_, until)| until > now).unwrap_or((now, now));
        it.blocked = Some((from, until.max(now.saturating_add(lasts))));
        self.schedule(now + KEEPALIVE_DEATH, Event::Keepalive { connection });
        if fault == Fault::HalfReset {
            self.schedule(now, Event::Cut { connection, side });
        }
    }

    pub fn dial(&mut self, end: usize, rail: usize, flow: FlowId) -> usize {
        let (connection, network) = (self.connections.len(), &self.scenario.network);
        let slow = network.slow_one_in.is_some_and(|every| connection % every == 3);
        let rate = if slow { network.flow_rate / 10.0 } else { network.flow_rate };
        let (sockets, pipes) = Default::default();
        let mut it = Connection { comm: end / 2, rail, dialer: end % 2, rate, sockets, pipes, blocked: None };
        it.sockets[end % 2].flow = Some(flow);
        if let Some(&Some((side, byte, fault))) = self.scenario.faults.get(connection) {
            it.pipes[side].fault = Some((byte, fault));
        }
        self.connections.push(it);
        if self.now >= self.down_until[rail] && !self.scenario.lost_syns.contains(&connection) {
            self.schedule(self.now + network.round_trip / 2, Event::Syn { connection });
        }
        connection
    }

    pub fn close(&mut self, connection: usize, side: usize, flush: bool) {
        let it = &mut self.connections[connection];
        (it.sockets[side].flow, it.sockets[side].closed) = (None, true);
        // Unread input turns a close into a reset.
        if !flush || it.pipes[1 - side].arrived.len > 0 {
            it.pipes[side].unsent = Stream::default();
        }
        it.pipes[side].finishing = true;
        self.start_transmitting(connection, side);
    }

    /// Ends a side's stream, after what is already on its way to it.
    fn cut(&mut self, connection: usize, side: usize) {
        let it = &self.connections[connection];
        if it.blocked_until(self.now).is_none() {
            let at = it.pipes[1 - side].last_arrival.max(self.now + self.scenario.network.round_trip / 2);
            self.schedule(at, Event::Cut { connection, side });
        }
    }

    pub fn start_transmitting(&mut self, connection: usize, side: usize) {
        if !std::mem::replace(&mut self.connections[connection].pipes[side].transmitting, true) {
            self.schedule(self.now, Event::Transmit { connection, side });
        }
    }

    /// Sends one packet. A flow keeps one packet in the link's queue, so flows share it in turns.
    fn transmit(&mut self, connection: usize, side: usize) {
        let (now, network, it) = (self.now, &self.scenario.network, &mut self.connections[connection]);
        if let Some(until) = it.blocked_until(now) {
            if until < Time::MAX {
                self.schedule(until, Event::Transmit { connection, side });
            }
            return;
        }
        let pipe = &mut it.pipes[side];
        if pipe.unsent.len == 0 || it.sockets[side].error.is_some() {
            pipe.transmitting = false;
            if std::mem::take(&mut pipe.finishing) {
                self.cut(connection, 1 - side);
            }
            return;
        }
        if let Some((_, fault)) = pipe.fault.take_if(|(byte, _)| *byte == pipe.sent) {
            self.strike(connection, side, fault);
            return self.schedule(now, Event::Transmit { connection, side });
        }
        let bytes =
            pipe.unsent.take(network.packet.min(pipe.fault.map_or(usize::MAX, |(byte, _)| byte - pipe.sent)));
        (pipe.sent, pipe.in_flight) = (pipe.sent + bytes.len, pipe.in_flight + bytes.len);
        let time_at = |rate: f64| Duration::from_secs_f64(bytes.len as f64 * 8.0 / rate);
        let free_at = &mut self.free_at[it.rail][side];
        *free_at = now.max(*free_at) + time_at(network.rails[it.rail]);
        let gone = (now + time_at(it.rate)).max(*free_at);
        pipe.last_arrival = gone + network.round_trip / 2;
        let arrival = pipe.last_arrival;
        self.schedule(arrival, Event::Arrive { connection, side, bytes });
        self.schedule(gone, Event::Transmit { connection, side });
    }
}
