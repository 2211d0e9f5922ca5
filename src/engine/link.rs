//! A comm's slow path: timers, dials, admissions and `TCP_INFO`. Only the supervisor's thread takes it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::connection::Connection;
use super::flow::Flow;
use crate::connect::candidates::Candidates;
use crate::connect::diagnosis::{Diagnosis, Health};
use crate::connect::{dial, tcp_info};
use crate::host::route::{Rail, Route};
use crate::protocol::wire::handle::Handle;
use crate::protocol::wire::handshake::{CommId, HELLO_BYTES, Hello, ReplayWindow, Secret, Welcome};
use crate::protocol::{Action, Failure, FlowId, Host, Loss, Role, Stream, Symptom, Time};
use crate::sync::lock;
use crate::sys::clock;
use crate::sys::socket::{self, Socket};

/// Who a comm is, and how it reaches its peer.
pub(crate) struct Ends {
    pub role: Role,
    pub comm: CommId,
    /// This end's own, with the protection that the comm has.
    pub handle: Handle,
    pub secret: Secret,
    pub rails: Vec<Rail>,
    pub label: String,
    pub traffic_class: Option<u8>,
}

pub(crate) struct Link {
    pub role: Role,
    /// Such as "sending to gpu-7 (192.0.2.7:41234) on eth0".
    pub label: String,
    /// The first choice of each rail.
    pub routes: Vec<Route>,
    pub options: socket::Options,
    pub secret: Secret,
    pub handle: Handle,
    comm: CommId,
    paths: Mutex<Paths>,
}

struct Paths {
    rails: Vec<Candidates>,
    /// Flows that were dialled and have not been seen open.
    dialling: Vec<FlowId>,
    hellos: ReplayWindow,
    /// The comm's health, and its requests done, at the last timer. The kernel's errors are kept until another is.
    health: Health,
    done: u64,
}

impl Link {
    pub(super) fn new(ends: Ends, timeout: Option<std::time::Duration>) -> Self {
        let Ends { role, comm, handle, secret, rails, label, traffic_class } = ends;
        let routes = rails.iter().map(|rail| rail.routes[0].clone()).collect();
        let rails = rails.into_iter().map(|rail| Candidates::new(rail, timeout)).collect();
        let (dialling, hellos, health, done) = Default::default();
        let paths = Mutex::new(Paths { rails, dialling, hellos, health, done });
        Self {
            role,
            label,
            routes,
            options: socket::Options { timeout, traffic_class },
            secret,
            handle,
            comm,
            paths,
        }
    }

    /// The name of the interface that a rail's flows leave by.
    pub fn interface(&self, rail: usize) -> String {
        lock(&self.paths).rails[rail].best().local.interface.name.clone()
    }
}

impl Connection {
    /// Fires the timer that was `asked` for, unless an earlier one has replaced it.
    pub(super) fn handle_timer(self: &Arc<Self>, asked: Time) {
        let now = clock::now();
        let inspected = self.locked(|state| {
            state.armed.take_if(|armed| *armed == asked)?;
            let wanted = state.endpoint.flows_to_inspect(now);
            let flows: Vec<_> = wanted.filter_map(|id| state.flow(id).cloned()).collect();
            Some((flows, state.endpoint.sends_on_long_path()))
        });
        let Some((inspected, sends_on_long_path)) = inspected.flatten() else { return };
        let host = Host {
            flows: inspected
                .iter()
                .map(|flow| (flow.id, tcp_info::inspect(&flow.socket, sends_on_long_path)))
                .collect(),
            spare_flows: self.engine.descriptors.spare_flows(),
            threads: if self.is_on_workers.load(Relaxed) {
                self.engine.workers(&self.link.routes[0]).size()
            } else {
                1
            },
        };
        let outcome = self.update(|state, now| {
            if state.endpoint.poll_timeout().is_some_and(|deadline| deadline <= now) {
                state.endpoint.handle_timeout(&host, now);
            }
            (Health::of(&state.endpoint, now), state.endpoint.done())
        });
        let Some((health, done)) = outcome else { return };
        let paths = &mut *lock(&self.link.paths);
        self.note_opened_routes(paths, health, now);
        self.note_path_errors(paths);
        for action in self.locked(|state| std::mem::take(&mut state.dials)).into_iter().flatten() {
            if let Action::Dial { flow, rail, packet_limit } = action {
                self.dial(paths, flow, rail, packet_limit);
            }
        }
        let has_advanced = std::mem::replace(&mut paths.done, done) != done;
        match health.symptom {
            // An ICMP message does not end an open flow, nor a dial if it arrives during a system call. Hosts
            // send few, so every socket is asked.
            Some(Symptom::Unreachable(_)) => {
                for flow in &inspected {
                    if let Some(errno) = flow.socket.take_path_error() {
                        let route = flow.route.filter(|_| paths.dialling.contains(&flow.id));
                        paths.rails[flow.rail].handle_error(route, errno);
                    }
                }
            }
            None if has_advanced => paths.rails.iter_mut().for_each(Candidates::forget_errors),
            _ => {}
        }
        let before = std::mem::replace(&mut paths.health, health);
        let diagnosis = self.diagnosis(paths, health);
        diagnosis.warn(&self.engine.notices, before, now);
        if host.flows.iter().any(|(_, tcp)| tcp.is_loss_limited) {
            diagnosis.report_no_bbr(&self.engine.notices, now);
        }
    }

    /// A flow that opens sets the timer, so this follows at once.
    fn note_opened_routes(&self, paths: &mut Paths, health: Health, now: Time) {
        if paths.dialling.is_empty() {
            return;
        }
        let opened = self.locked(|state| {
            let is_open = |id: &mut FlowId| state.endpoint.flows().any(|flow| flow.id == *id);
            let opened: Vec<_> = paths.dialling.extract_if(.., is_open).collect();
            paths.dialling.retain(|&id| state.endpoint.has_flow(id));
            let flows = opened.into_iter().filter_map(|id| state.flow(id));
            flows.filter_map(|flow| Some((flow.rail, flow.route?))).collect::<Vec<_>>()
        });
        for (rail, route) in opened.into_iter().flatten() {
            if paths.rails[rail].handle_opened(route) {
                self.diagnosis(paths, health).report_detour(rail, route, &self.engine.notices, now);
            }
        }
    }

    fn note_path_errors(&self, paths: &mut Paths) {
        for (rail, route, errno) in
            self.locked(|state| std::mem::take(&mut state.path_errors)).into_iter().flatten()
        {
            paths.rails[rail].handle_error(route, errno);
        }
    }

    fn dial(self: &Arc<Self>, paths: &mut Paths, id: FlowId, rail: usize, packet_limit: Option<u16>) {
        let Some((is_ping, reaches_peer)) = self.inspect(|it| (it.is_ping(id), it.reaches_peer())) else {
            return;
        };
        let (link, candidates) = (&self.link, &mut paths.rails[rail]);
        // A peer that is only stopped must not be sought on another network.
        let route = if is_ping { candidates.best } else { candidates.choose(!reaches_peer, clock::now()) };
        if candidates.is_elsewhere(route) {
            self.locked(|state| state.endpoint.handle_elsewhere(id));
        }
        let hello = Hello {
            handle: link.handle.clone(),
            role: link.role,
            comm: link.comm,
            rail: rail as u8,
            serial: id.serial(),
        };
        let dialled =
            dial::dial(&candidates.list[route].route, link.options, packet_limit).and_then(|socket| {
                link.secret
                    .greet(&hello)
                    .map(|greeting| (socket, greeting))
                    .ok_or(std::io::ErrorKind::Other.into())
            });
        match dialled {
            Ok((socket, (hello, greeting))) => {
                let stream = Stream::dialled(id, &hello, greeting, &self.engine.pool);
                paths.dialling.push(id);
                self.attach(&Flow::new(self.clone(), id, rail, Some(route), socket, stream));
            }
            Err(error) => {
                let loss = dial::loss(&error);
                let is_exhausted = matches!(loss, Loss::Exhausted(_));
                if is_exhausted {
                    self.engine.descriptors.handle_shortage();
                }
                candidates.list[route].errno = error.raw_os_error().filter(|_| !is_exhausted);
                self.update(|state, now| state.endpoint.handle_loss(id, loss, now));
            }
        }
    }

    /// Takes a flow whose hello has proved the comm's secret. One that is only closed makes its dialer try
    /// again; the error is what to tell one that should not.
    pub fn admit(
        self: &Arc<Self>,
        socket: Socket,
        bytes: &[u8; HELLO_BYTES],
        hello: &Hello,
    ) -> Result<(), (Socket, Welcome)> {
        let (link, paths) = (&self.link, &mut *lock(&self.link.paths));
        if hello.handle.protection != link.handle.protection || !paths.hellos.admit(hello.serial) {
            return Ok(());
        }
        let Some((welcome, keys)) =
            link.secret.welcome(bytes, link.handle.protection, socket.receive_queue())
        else {
            return Ok(());
        };
        let (rail, is_short) =
            (usize::from(hello.rail) % link.routes.len(), self.engine.descriptors.spare_flows() < 0);
        let admitted = self.update(|state, now| {
            (!is_short || state.endpoint.make_room(now))
                .then(|| state.endpoint.handle_accepted(rail, hello.serial, now))
        });
        match admitted {
            Some(Some(Some(id))) => {
                paths.rails[rail].handle_accepted(socket.peer().map(|address| address.ip()));
                let stream = Stream::accepted(id, &welcome, keys, &self.engine.pool);
                self.attach(&Flow::new(self.clone(), id, rail, None, socket, stream));
                Ok(())
            }
            Some(None) => Ok(()),
            Some(Some(None)) | None => Err((socket, Welcome::UnknownComm)),
        }
    }

    /// Gives up spare flows if the process is short of descriptors.
    pub fn economize(self: &Arc<Self>) {
        if self.engine.descriptors.spare_flows() < 0 {
            self.update(|state, now| state.endpoint.shed(now));
        }
    }

    /// The cause of a failure, in words.
    pub fn explain(&self, failure: Failure) -> String {
        let paths = &mut *lock(&self.link.paths);
        self.note_path_errors(paths);
        let health = self.inspect(|endpoint| Health::of(endpoint, Time::ZERO)).unwrap_or_default();
        self.diagnosis(paths, health).cause(failure)
    }

    fn diagnosis<'a>(&'a self, paths: &'a Paths, health: Health) -> Diagnosis<'a> {
        Diagnosis { label: &self.link.label, health, rails: &paths.rails }
    }
}
