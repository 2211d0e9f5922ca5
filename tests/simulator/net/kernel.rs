//! The hosts' kernels: the socket calls, and each packet's way from one socket to the other.

use std::collections::VecDeque;
use std::time::Duration;

use nccl_net_braid::protocol::{Loss, Time};

use super::connection::{Connection, Fault, Socket};
use super::filter::{Filter, Verdict};
use super::network::{Cap, Network, SocketOptions};
use super::nic::Nic;
use super::packet::{HEADERS, Kind, Packet};
use super::receiver::Receiver;
use super::round_trip::RoundTrip;
use super::sender::Sender;
use super::switch::{Change, Switch};
use crate::agenda::Agenda;
use crate::random::Random;
use crate::stream::Stream;

/// Keep-alive probes are not sent, but their outcome is kept: a connection that passes nothing is
/// reported silent after the first of these, and closed after the second.
const KEEPALIVE_DOUBT: Duration = Duration::from_secs(2);
const KEEPALIVE_DEATH: Duration = Duration::from_secs(7);
const SYN_TIMEOUT: Duration = Duration::from_secs(1);

/// The queue that a packet enters next.
#[derive(Clone, Copy)]
enum Hop {
    Nic,
    Path,
    Port,
    Socket,
}

enum Event {
    Packet(Packet, Hop),
    LinkFree { interface: usize },
    Syn { connection: usize },
    Timer { connection: usize, side: usize },
    Cut { connection: usize, side: usize },
    Keepalive { connection: usize },
}

pub struct Dial {
    pub comm: usize,
    /// By side.
    pub hosts: [usize; 2],
    pub options: SocketOptions,
    pub rail: usize,
    pub dialer: usize,
    pub packet_limit: Option<u16>,
}

pub struct Kernel {
    pub network: Network,
    pub now: Time,
    pub connections: Vec<Connection>,
    /// Sockets, by connection and side, whose process should look at them.
    pub ready: VecDeque<(usize, usize)>,
    /// For the connections in the order of their dials: the side that writes, the byte, the fault.
    pub faults: Vec<Option<(usize, usize, Fault)>>,
    /// Dials, by their order, whose first SYN is lost.
    pub lost_syns: Vec<usize>,
    /// With the time at which it began.
    pub filter: Option<(Filter, Time)>,
    /// Comms and sides at which nothing listens any more.
    refusing: Vec<(usize, usize)>,
    /// Bytes that came out of the switch, and that it dropped.
    pub carried: usize,
    pub dropped: usize,
    nics: Vec<Nic>,
    switch: Switch,
    /// For each rail, when its outage ends.
    down_until: Vec<Time>,
    /// Segments that pass before the next random loss.
    until_loss: usize,
    events: Agenda<Event>,
    random: Random,
}

impl Kernel {
    pub fn new(network: Network, hosts: usize, seed: u64) -> Self {
        let mut random = Random(seed);
        let rates = network.rails.repeat(hosts);
        Self {
            now: Time::ZERO,
            connections: Vec::new(),
            ready: VecDeque::new(),
            faults: Vec::new(),
            lost_syns: Vec::new(),
            filter: None,
            refusing: Vec::new(),
            carried: 0,
            dropped: 0,
            nics: rates.into_iter().map(|rate| Nic::new(rate, &network)).collect(),
            switch: Switch::new(&network, hosts),
            down_until: vec![Time::ZERO; network.rails.len()],
            until_loss: random.failures_before_success(network.loss),
            events: Agenda::default(),
            random,
            network,
        }
    }

    pub fn dial(&mut self, dial: Dial) -> usize {
        let Dial { comm, hosts, options, rail, dialer, packet_limit } = dial;
        let (connection, network) = (self.connections.len(), &self.network);
        let mut sockets = [0, 1].map(|side| {
            let sender = Sender::new(
                packet_limit.map_or(network.mtu, usize::from) - HEADERS,
                network.socket_buffer,
                options,
            );
            let (interface, hash) = (hosts[side] * network.rails.len() + rail, self.random.next() as usize);
            Socket::new(interface, hash, sender, Receiver::new(network.socket_buffer))
        });
        if let Some(&Some((side, byte, fault))) = self.faults.get(connection) {
            sockets[side].fault = Some((byte, fault));
        }
        let blocked = Some((self.now, self.down_until[rail]));
        let mut it = Connection {
            comm,
            rail,
            dialer,
            dialed_at: self.now,
            cap: None,
            sockets,
            swallowed: false,
            blocked,
        };
        if network.slow_one_in.is_some_and(|every| connection % every == 3) {
            it.set_cap(network.cap.unwrap_or(Cap::Shaped(network.rails[rail])).slower(10.0));
        } else if let Some(cap) = network.cap {
            it.set_cap(cap);
        }
        self.connections.push(it);
        let delay = if self.lost_syns.contains(&connection) { SYN_TIMEOUT } else { Duration::ZERO };
        self.events.schedule(self.now + delay, Event::Syn { connection });
        connection
    }

    /// Takes as much from the front of `bytes` as the socket has room for.
    pub fn write(&mut self, connection: usize, side: usize, bytes: &mut Stream) {
        loop {
            let socket = &mut self.connections[connection].sockets[side];
            let count =
                if socket.sends() && !socket.closed { socket.sender.room().min(bytes.len) } else { 0 };
            if count == 0 {
                return socket.wants_room = bytes.len > 0 && socket.error.is_none();
            }
            socket.sender.written += count;
            bytes.move_to(&mut socket.outgoing, count);
            self.transmit(connection, side);
        }
    }

    /// Whether a socket that was full has room again, or one that was to drain has. It says so once.
    pub fn poll_writable(&mut self, connection: usize, side: usize) -> bool {
        let socket = &mut self.connections[connection].sockets[side];
        let writable = socket.wants_room && socket.connected && socket.sender.is_writable();
        let drained = socket.wants_drain && socket.sender.unsent() == 0;
        socket.wants_room &= !writable;
        socket.wants_drain &= !drained;
        writable || drained
    }

    pub fn readable(&self, connection: usize, side: usize) -> usize {
        let it = &self.connections[connection];
        if it.swallowed { 0 } else { it.sockets[side].receiver.readable() }
    }

    pub fn read(&mut self, connection: usize, side: usize, most: usize) -> Stream {
        let (count, mut bytes) = (most.min(self.readable(connection, side)), Stream::default());
        let sockets = &mut self.connections[connection].sockets;
        sockets[1 - side].outgoing.move_to(&mut bytes, count);
        let Socket { receiver, sender, error, .. } = &mut sockets[side];
        let update = receiver.handle_read(count, sender.mss, sender.round_trip.smoothed, self.now);
        if let Some(ack) = update.filter(|_| error.is_none()) {
            self.send(Packet { connection, side, kind: Kind::Ack(ack) });
        }
        bytes
    }

    /// Without `flush`, or with input unread, it is a reset.
    pub fn close(&mut self, connection: usize, side: usize, flush: bool) {
        let socket = &mut self.connections[connection].sockets[side];
        if !std::mem::replace(&mut socket.closed, true) {
            socket.finishing = flush && socket.receiver.readable() == 0 && socket.sender.written > 0;
            if socket.finishing { self.finish(connection, side) } else { self.cut(connection, 1 - side) }
        }
        // Nobody can read these any more, and a storm of dials would fill the memory with them.
        let sockets = &mut self.connections[connection].sockets;
        if sockets.iter().all(|socket| socket.closed) {
            sockets.iter_mut().for_each(|socket| socket.outgoing = Stream::default());
        }
    }

    /// The process at one side of a comm ends: its sockets close, and its listener too.
    pub fn exit(&mut self, comm: usize, side: usize) {
        self.refusing.push((comm, side));
        for connection in 0..self.connections.len() {
            if self.connections[connection].comm == comm {
                self.close(connection, side, true);
            }
        }
    }

    /// For how long the peer's kernel has left a socket without an answer that it awaits.
    pub fn silence(&self, connection: usize, side: usize) -> Option<Duration> {
        let socket = &self.connections[connection].sockets[side];
        if socket.sender.unacked() > 0 {
            return Some((self.now - socket.heard).max(socket.sender.stuck_for()));
        }
        let filtered = self.filter_on(connection).filter(|(filter, _)| filter.drops_probes(self.now));
        let since = filtered
            .map(|(_, from)| from.max(socket.heard))
            .into_iter()
            .chain(self.cut_off_since(connection));
        Some(self.now - since.min()?).filter(|&silence| silence >= KEEPALIVE_DOUBT)
    }

    pub fn change(&mut self, change: Change) {
        self.switch.change(change, self.now);
        for connection in 0..self.connections.len() {
            if self.cut_off_since(connection) == Some(self.now) {
                self.events.schedule(self.now + KEEPALIVE_DEATH, Event::Keepalive { connection });
            }
        }
    }

    pub fn take_down(&mut self, rail: usize, lasts: Duration) {
        self.down_until[rail] = self.down_until[rail].max(self.now + lasts);
        for connection in 0..self.connections.len() {
            if self.connections[connection].rail == rail {
                self.strike(connection, 0, Fault::Stall(lasts));
            }
        }
    }

    pub fn strike(&mut self, connection: usize, side: usize, fault: Fault) {
        let (now, it) = (self.now, &mut self.connections[connection]);
        let lasts = match fault {
            Fault::Slow => {
                return it.set_cap(it.cap.unwrap_or(Cap::Shaped(self.network.rails[it.rail])).slower(100.0));
            }
            Fault::Swallowed => return it.swallowed = true,
            Fault::Damage => {
                let Socket { outgoing, sender, .. } = &mut it.sockets[side];
                return outgoing.damage(outgoing.len.saturating_sub(sender.unsent()));
            }
            Fault::Reset => return (0..2).for_each(|side| self.break_off(connection, side)),
            Fault::HalfReset | Fault::Silence => Duration::MAX,
            Fault::Stall(lasts) => lasts,
        };
        let (from, until) = it.blocked_at(now).unwrap_or((now, now));
        it.blocked = Some((from, until.max(now.saturating_add(lasts))));
        self.events.schedule(now + KEEPALIVE_DEATH, Event::Keepalive { connection });
        if fault == Fault::HalfReset {
            self.break_off(connection, side);
        }
    }

    /// A line for each socket that is open, to show where a run hangs.
    pub fn describe(&self) -> String {
        let sockets = self.connections.iter().enumerate().flat_map(|it| [(it, 0), (it, 1)]);
        let line = |((index, it), side): ((usize, &Connection), usize)| {
            let Socket { sender, receiver, error, closed, .. } = &it.sockets[side];
            let (unsent, unacked, unread) = (sender.unsent(), sender.unacked(), receiver.readable());
            let blocked = it.blocked_at(self.now);
            (!closed).then(|| {
                format!("{index}.{side}: {unsent} unsent, {unacked} unacked, {unread} unread, {error:?}, blocked {blocked:?}\n")
            })
        };
        sockets.filter_map(line).collect()
    }

    pub fn next_event(&self) -> Option<Time> {
        self.events.next_time()
    }

    /// Moves the clock to the next event, and handles it.
    pub fn step(&mut self) {
        let Some((now, event)) = self.next_event().zip(self.events.pop()) else { return };
        self.now = now;
        match event {
            Event::Packet(packet, hop) => self.forward(packet, hop),
            Event::LinkFree { interface } => self.serve(interface),
            Event::Syn { connection } => {
                let it = &mut self.connections[connection];
                let (side, socket) = (it.dialer, &it.sockets[it.dialer]);
                if !socket.connected && !socket.closed && socket.error.is_none() {
                    it.dialed_at = now;
                    self.send(Packet { connection, side, kind: Kind::Syn });
                    self.events.schedule(now + SYN_TIMEOUT, Event::Syn { connection });
                }
            }
            Event::Timer { connection, side } => {
                let socket = &mut self.connections[connection].sockets[side];
                socket.armed.take_if(|at| *at == now);
                if socket.sends()
                    && socket.sender.deadline().is_some_and(|at| at <= now)
                    && let Some(data) = socket.sender.handle_timeout(now)
                {
                    self.send(Packet { connection, side, kind: Kind::Data(data) });
                }
                self.transmit(connection, side);
            }
            Event::Cut { connection, side } => match self.connections[connection].blocked_at(now) {
                None if self.cut_off_since(connection).is_none() => self.break_off(connection, side),
                // The next probe after the stall draws a reset.
                Some((_, until)) if until < Time::MAX => self.events.schedule(until, event),
                _ => {}
            },
            Event::Keepalive { connection } => {
                if self.cut_off_since(connection).is_some_and(|since| now - since >= KEEPALIVE_DEATH) {
                    (0..2).for_each(|side| self.break_off(connection, side));
                }
            }
        }
    }

    fn filter_on(&self, connection: usize) -> Option<(Filter, Time)> {
        self.filter.filter(|(filter, _)| filter.rail.is_none_or(|it| it == self.connections[connection].rail))
    }

    fn cut_off_since(&self, connection: usize) -> Option<Time> {
        let it = &self.connections[connection];
        let paths = it.sockets.iter().filter_map(|socket| self.switch.dead_since(socket.hash));
        paths.chain(it.blocked_at(self.now).map(|(from, _)| from)).min()
    }

    /// Sends a side a FIN or a reset.
    fn cut(&mut self, connection: usize, side: usize) {
        if !self.connections[connection].swallowed {
            self.events.schedule(self.now + self.switch.delay, Event::Cut { connection, side });
        }
    }

    fn break_off(&mut self, connection: usize, side: usize) {
        let socket = &mut self.connections[connection].sockets[side];
        if socket.error.is_none() {
            socket.error = Some(Loss::Broken);
            self.ready.push_back((connection, side));
        }
    }

    /// Ends the stream of a closed socket, once all of it has arrived.
    fn finish(&mut self, connection: usize, side: usize) {
        let sockets = &mut self.connections[connection].sockets;
        if sockets[side].finishing && sockets[1 - side].receiver.arrived == sockets[side].sender.written {
            sockets[side].finishing = false;
            self.cut(connection, 1 - side);
        }
    }

    /// Sends all that TCP allows, and sets its timer.
    fn transmit(&mut self, connection: usize, side: usize) {
        let now = self.now;
        loop {
            let socket = &mut self.connections[connection].sockets[side];
            let sender = &socket.sender;
            if let Some((_, fault)) = socket.fault.take_if(|it| it.0 == sender.sent && sender.unsent() > 0) {
                self.strike(connection, side, fault);
                continue;
            }
            if !socket.sends() {
                return;
            }
            let (was_idle, limit) =
                (socket.sender.unacked() == 0, socket.fault.map_or(usize::MAX, |(byte, _)| byte));
            let Some(data) = socket.sender.poll_packet(limit, now) else { break };
            if was_idle {
                socket.heard = now;
            }
            self.send(Packet { connection, side, kind: Kind::Data(data) });
        }
        let socket = &mut self.connections[connection].sockets[side];
        if let Some(at) = socket.sender.deadline().map(|at| at.max(now))
            && socket.armed.is_none_or(|armed| at < armed)
        {
            socket.armed = Some(at);
            self.events.schedule(at, Event::Timer { connection, side });
        }
        if (socket.wants_room && socket.sender.is_writable())
            || (socket.wants_drain && socket.sender.unsent() == 0)
        {
            self.ready.push_back((connection, side));
        }
    }

    fn send(&mut self, packet: Packet) {
        let it = &mut self.connections[packet.connection];
        let leaves = match it.cap {
            Some(Cap::Shaped(_)) => it.sockets[packet.side].cap_queue.push(packet.size(), self.now),
            _ => self.now,
        };
        self.pass(packet, Hop::Nic, leaves);
    }

    fn pass(&mut self, packet: Packet, hop: Hop, at: Time) {
        if at > self.now {
            self.events.schedule(at, Event::Packet(packet, hop))
        } else {
            self.forward(packet, hop)
        }
    }

    /// Empties a host's queue as fast as its link allows.
    fn serve(&mut self, interface: usize) {
        self.nics[interface].serving = true;
        while let Some(packet) = self.nics[interface].pop(self.now) {
            self.lose_at_random(packet);
            if packet.payload() > 0 {
                self.connections[packet.connection].sockets[packet.side].sender.queued -= packet.payload();
                self.transmit(packet.connection, packet.side);
            }
        }
        match self.nics[interface].next_departure() {
            Some(at) => self.events.schedule(at, Event::LinkFree { interface }),
            None => self.nics[interface].serving = false,
        }
    }

    /// Hands the switch the segments of a packet that are not lost.
    fn lose_at_random(&mut self, packet: Packet) {
        let mss = self.network.mtu - HEADERS;
        let mut rest =
            Some(packet).filter(|_| self.connections[packet.connection].blocked_at(self.now).is_none());
        while let Some(packet) = rest {
            if let Some(left) = self.until_loss.checked_sub(packet.payload().div_ceil(mss).max(1)) {
                self.until_loss = left;
                return self.apply_cap(packet);
            }
            if self.until_loss > 0 {
                self.apply_cap(packet.trim(HEADERS + self.until_loss * mss, mss).expect("a segment fits"));
            }
            self.dropped += mss.min(packet.size());
            rest = packet.skip((self.until_loss + 1) * mss);
            self.until_loss = self.random.failures_before_success(self.network.loss);
        }
    }

    fn apply_cap(&mut self, packet: Packet) {
        let it = &mut self.connections[packet.connection];
        let depth = match it.cap {
            Some(Cap::Queued(_)) => self.network.buffer,
            Some(Cap::Policed(_)) => 0,
            _ => return self.forward(packet, Hop::Path),
        };
        let kept = it.sockets[packet.side].cap_queue.admit(packet, depth, self.network.mtu, self.now);
        self.leave_queue(packet, kept, Hop::Path, Duration::ZERO);
    }

    fn leave_queue(&mut self, offered: Packet, kept: Option<(Packet, Time)>, next: Hop, delay: Duration) {
        self.dropped += offered.size() - kept.map_or(0, |(packet, _)| packet.size());
        if let Some((packet, at)) = kept {
            self.pass(packet, next, at + delay);
        }
    }

    fn forward(&mut self, packet: Packet, hop: Hop) {
        let (now, depth, mtu) = (self.now, self.network.buffer, self.network.mtu);
        let sockets = &mut self.connections[packet.connection].sockets;
        let to = sockets[1 - packet.side].interface;
        let Socket { interface, hash, ref mut turn, .. } = sockets[packet.side];
        match hop {
            Hop::Nic => {
                self.nics[interface].push(packet, turn);
                if !self.nics[interface].serving {
                    self.serve(interface);
                }
            }
            Hop::Path => {
                let path = self.switch.path(to, hash);
                let kept = path.map_or(Some((packet, now)), |path| path.admit(packet, depth, mtu, now));
                self.leave_queue(packet, kept, Hop::Port, Duration::ZERO);
            }
            Hop::Port => {
                let kept = self.switch.ports[to].admit(packet, depth, mtu, now);
                self.leave_queue(packet, kept, Hop::Socket, self.switch.delay);
            }
            Hop::Socket => self.deliver(packet),
        }
    }

    fn deliver(&mut self, packet: Packet) {
        let (connection, side, now) = (packet.connection, 1 - packet.side, self.now);
        let mss = self.connections[connection].sockets[packet.side].sender.mss;
        match self.filter_on(connection).and_then(|(filter, _)| filter.judge(&packet, mss, now)) {
            Some(Verdict::Drop | Verdict::DropDials) => return,
            Some(Verdict::Reset) if matches!(packet.kind, Kind::Syn) => {
                self.connections[connection].sockets[packet.side].error.get_or_insert(Loss::Refused);
                return self.ready.push_back((connection, packet.side));
            }
            Some(Verdict::Reset) => return (0..2).for_each(|side| self.break_off(connection, side)),
            None => {}
        }
        let it = &mut self.connections[connection];
        let [socket, peer] = it.sockets.get_disjoint_mut([side, 1 - side]).expect("there are two sides");
        (self.carried, socket.heard) = (self.carried + packet.size(), now);
        match packet.kind {
            Kind::Syn => self.send(Packet { connection, side, kind: Kind::SynAck }),
            Kind::SynAck if socket.connected => {}
            Kind::SynAck => {
                if self.refusing.contains(&(it.comm, 1 - side)) {
                    socket.error.get_or_insert(Loss::Refused);
                }
                for socket in [socket, peer] {
                    (socket.connected, socket.sender.round_trip) = (true, RoundTrip::new(now - it.dialed_at));
                }
                self.ready.push_back((connection, side));
            }
            Kind::Data(data) if it.swallowed => {
                let (receiver, sender) = (&mut socket.receiver, &socket.sender);
                let ack = receiver.handle_data(data);
                let update =
                    receiver.handle_read(receiver.readable(), sender.mss, sender.round_trip.smoothed, now);
                self.send(Packet { connection, side, kind: Kind::Ack(update.unwrap_or(ack)) });
            }
            Kind::Data(_) if socket.error.is_some() || (socket.closed && !socket.finishing) => {
                self.cut(connection, 1 - side)
            }
            // New bytes reset a closed socket, which then resends nothing. A duplicate is only acknowledged.
            Kind::Data(data) if socket.closed && data.offset + data.len > socket.receiver.arrived => {
                socket.finishing = false;
                self.cut(connection, 1 - side)
            }
            Kind::Data(data) => {
                let before = socket.receiver.arrived;
                let ack = socket.receiver.handle_data(data);
                self.ready.extend((ack.arrived > before).then_some((connection, side)));
                self.send(Packet { connection, side, kind: Kind::Ack(ack) });
                self.finish(connection, 1 - side);
            }
            Kind::Ack(ack) => {
                socket.sender.handle_ack(ack, &peer.receiver.received, now);
                self.transmit(connection, side);
            }
        }
    }
}
