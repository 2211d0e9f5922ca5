//! Drives one endpoint over sockets in memory, as the plugin's engine does over real ones.
//!
//! The allocation test, the benchmarks and the fuzzers include this file too, so it stands alone
//! and allocates nothing once it is warm.

use std::sync::Arc;

use braid_codec::Codec;
use nccl_net_braid::protocol::wire::handle::Handle;
use nccl_net_braid::protocol::wire::handshake::{HELLO_BYTES, Hello, Secret, WELCOME_BYTES, Welcome};
use nccl_net_braid::protocol::wire::record::Protection;
use nccl_net_braid::protocol::{
    Action, Compression, CopyJob, Endpoint, FlowId, Host, Loss, Pool, ReadPlan, Region, Role, STAGING_BYTES,
    Setup, SharedEndpoint, Stream, Target, TcpInfo, Time, Writer, Written,
};

/// More passes than any burst of work needs: an endpoint that asks for as many spins.
pub const MOST_PASSES: usize = 1_000_000;

pub enum Readiness {
    Readable,
    Writable,
    /// The peer has reset it, though it may still hold bytes.
    Reset,
}

/// The flow that a hello has made, or what to tell its dialer before the close.
pub type Admission = Result<FlowId, Option<[u8; WELCOME_BYTES]>>;

/// The sockets of one endpoint.
pub trait Sockets<R> {
    fn dial(&mut self, flow: FlowId, rail: usize, packet_limit: Option<u16>);
    fn close(&mut self, flow: FlowId, flush: bool);
    /// Offers each flow that the peer has dialled to `admit`, by its hello and its receive queue.
    fn accept(&mut self, admit: impl FnMut(&[u8; HELLO_BYTES], u32) -> Admission);
    fn poll(&mut self, ready: &mut Vec<(FlowId, Readiness)>);
    /// Fills the target and then `staged`. Returns how many bytes came, and the error if the stream has ended.
    fn read(
        &mut self,
        flow: FlowId,
        plan: ReadPlan,
        to: Option<Target<R>>,
        staged: &mut Vec<u8>,
    ) -> (usize, Option<Loss>);
    fn write(&mut self, flow: FlowId, from: &Writer<R>) -> Written;
    /// Has the flow reported as writable once all that it holds is sent.
    fn await_drain(&mut self, _flow: FlowId) {}
    fn tcp_info(&self, _flow: FlowId) -> TcpInfo {
        TcpInfo::default()
    }
    /// Until when the thread is kept from its next step.
    fn hold(&mut self) -> Option<Time> {
        None
    }
}

/// What is left to do with a plan.
enum Step {
    Read(ReadPlan),
    Write,
    Report(Written),
}

struct Flow<R> {
    id: FlowId,
    stream: Stream<R>,
    /// While a thread is held up in it, no other runs it or closes it.
    held: Option<(Time, Step)>,
    closing: Option<bool>,
    is_readable: bool,
    is_writable: bool,
    /// It is not read until the endpoint says so. If that forgets it, the run hangs.
    is_parked: bool,
    has_frames: bool,
}

/// Memory that any number of drivers can share.
#[derive(Default)]
pub struct Scratch {
    staged: Vec<u8>,
    ready: Vec<(FlowId, Readiness)>,
    host: Host,
    codec: Codec,
}

struct At<'a, R>(&'a mut Endpoint<R>, Time);

impl<R> SharedEndpoint<R> for At<'_, R> {
    fn with<T>(&mut self, change: impl FnOnce(&mut Endpoint<R>, Time) -> T) -> Option<T> {
        Some(change(self.0, self.1))
    }

    fn now(&self) -> Time {
        self.1
    }

    fn is_idle(&self) -> bool {
        true
    }
}

pub fn setup(role: Role, rails: usize, max_flows: usize) -> Setup {
    let (budget, peer_host, compression) = (Arc::default(), Arc::default(), Compression::Off);
    Setup {
        role,
        rails,
        max_flows,
        timeout: None,
        compression,
        is_on_this_host: false,
        seed: 1,
        budget,
        peer_host,
    }
}

pub fn secret() -> Secret {
    Secret::new(&[1; _], &[])
}

pub fn hello(role: Role, protection: Protection, rail: usize, serial: u32) -> Hello {
    let (addresses, host, further) = (vec![([127, 0, 0, 1], 1).into()], String::new(), Vec::new());
    let handle = Handle { token: [0; _], protection, addresses, host, latency_us: 0, further };
    Hello { handle, role, comm: 0, rail: rail as u8, serial }
}

pub struct Driver<R> {
    pub endpoint: Endpoint<R>,
    /// How many threads the endpoint is told that it has.
    pub threads: usize,
    role: Role,
    protection: Protection,
    secret: Secret,
    pool: Arc<Pool>,
    flows: Vec<Flow<R>>,
    copies: Vec<(Time, CopyJob<R>)>,
}

impl<R: Region> Driver<R> {
    pub fn new(setup: Setup, protection: Protection, pool: Arc<Pool>) -> Self {
        let (role, endpoint) = (setup.role, Endpoint::new(setup, Time::ZERO));
        Self {
            endpoint,
            threads: 1,
            role,
            protection,
            secret: secret(),
            pool,
            flows: Vec::new(),
            copies: Vec::new(),
        }
    }

    pub fn is_parked(&self, id: FlowId) -> bool {
        self.flows.iter().any(|flow| flow.id == id && flow.is_parked)
    }

    /// When to make the next pass, if no socket is ready before.
    pub fn next_wake(&self) -> Option<Time> {
        let held = self.flows.iter().filter_map(|flow| Some(flow.held.as_ref()?.0));
        held.chain(self.copies.iter().map(|(at, _)| *at)).chain(self.endpoint.poll_timeout()).min()
    }

    /// Makes the copies that the endpoint wants, on the caller's own thread.
    pub fn copy_at_once(&mut self, now: Time) {
        while let Some(job) = self.endpoint.poll_copy() {
            self.endpoint.handle_copied(job.run(&self.pool, &mut Codec::default()), now);
        }
    }

    /// Gives every flow a turn. Returns whether another pass may find work.
    pub fn pass(&mut self, sockets: &mut impl Sockets<R>, scratch: &mut Scratch, now: Time) -> bool {
        sockets.accept(|hello, queue| self.admit(hello, queue, now));
        sockets.poll(&mut scratch.ready);
        for (id, readiness) in scratch.ready.drain(..) {
            let flow = self.flows.iter_mut().find(|flow| flow.id == id).expect("a socket has a flow");
            match readiness {
                Readiness::Readable => flow.is_readable = true,
                Readiness::Writable => (flow.is_writable, flow.has_frames) = (true, true),
                Readiness::Reset => self.endpoint.handle_reset(id),
            }
        }
        let mut moved = self.obey(sockets, scratch, now);
        for flow in &mut self.flows {
            moved |= flow.turn(&mut At(&mut self.endpoint, now), sockets, scratch);
        }
        let is_due = |endpoint: &Endpoint<R>| endpoint.poll_timeout().is_some_and(|at| at <= now);
        if !moved && is_due(&self.endpoint) {
            let (host, inspected) = (&mut scratch.host, self.endpoint.flows_to_inspect(now));
            (host.threads, host.spare_flows) = (self.threads, isize::MAX);
            host.flows.clear();
            host.flows.extend(inspected.map(|id| (id, sockets.tcp_info(id))));
            self.endpoint.handle_timeout(host, now);
            moved = true;
        }
        self.obey(sockets, scratch, now) || moved || is_due(&self.endpoint)
    }

    fn admit(&mut self, bytes: &[u8; HELLO_BYTES], queue: u32, now: Time) -> Admission {
        let hello = Hello::decode(bytes).map_err(|_| None)?;
        assert!(self.secret.admits(bytes), "damage to a hello passed its checksum");
        let (welcome, keys) = self.secret.welcome(bytes, self.protection, queue).expect("the hello is good");
        let id = self
            .endpoint
            .handle_accepted(hello.rail.into(), hello.serial, now)
            .ok_or(Some(Welcome::UnknownComm.refusal()))?;
        self.flows.push(Flow::new(id, Stream::accepted(id, &welcome, keys, &self.pool)));
        Ok(id)
    }

    /// Does what the endpoint asks for. Returns whether there was anything.
    fn obey(&mut self, sockets: &mut impl Sockets<R>, scratch: &mut Scratch, now: Time) -> bool {
        let mut moved = false;
        loop {
            if let Some(action) = self.endpoint.poll_action() {
                match action {
                    Action::Dial { flow, rail, packet_limit } => {
                        let hello = hello(self.role, self.protection, rail, flow.serial());
                        let (bytes, greeting) = self.secret.greet(&hello).expect("there is randomness");
                        self.flows.push(Flow::new(flow, Stream::dialled(flow, &bytes, greeting, &self.pool)));
                        sockets.dial(flow, rail, packet_limit);
                    }
                    Action::Close { flow, flush } => self
                        .flows
                        .iter_mut()
                        .filter(|it| it.id == flow)
                        .for_each(|it| it.closing = Some(flush)),
                }
            } else if let Some(id) = self.endpoint.poll_ready() {
                let flow =
                    self.flows.iter_mut().find(|flow| flow.id == id).expect("the endpoint has only these");
                (flow.is_parked, flow.has_frames) = (false, true);
            } else if let Some(job) = self.endpoint.poll_copy() {
                self.copies.push((sockets.hold().unwrap_or(now), job));
            } else if let Some(index) = self.copies.iter().position(|(at, _)| *at <= now) {
                let copied = self.copies.remove(index).1.run(&self.pool, &mut scratch.codec);
                self.endpoint.handle_copied(copied, now);
            } else if let Some(index) =
                self.flows.iter().position(|it| it.closing.is_some() && it.held.is_none())
            {
                let flow = self.flows.remove(index);
                sockets.close(flow.id, flow.closing == Some(true));
            } else {
                return moved;
            }
            moved = true;
        }
    }
}

impl<R: Region> Flow<R> {
    fn new(id: FlowId, stream: Stream<R>) -> Self {
        Self {
            id,
            stream,
            held: None,
            closing: None,
            is_readable: false,
            is_writable: true,
            is_parked: false,
            has_frames: true,
        }
    }

    /// A step that was held up, or else a read and a write. Returns whether it did anything.
    fn turn(&mut self, comm: &mut At<R>, sockets: &mut impl Sockets<R>, scratch: &mut Scratch) -> bool {
        if let Some((_, step)) = self.held.take_if(|(at, _)| *at <= comm.1) {
            self.perform(step, comm, sockets, scratch);
            return true;
        }
        let is_free = |flow: &Self| flow.held.is_none() && flow.closing.is_none();
        let reads = is_free(self) && !self.is_parked && (self.is_readable || self.stream.reader.has_unread());
        if reads {
            match self.stream.reader.plan(comm) {
                Some(plan) => self.begin(Step::Read(plan), comm, sockets, scratch),
                None => self.is_parked = true,
            }
        }
        let writes =
            is_free(self) && self.is_writable && (self.has_frames || self.stream.writer.has_unwritten());
        if writes {
            self.has_frames = false;
            if self.stream.writer.plan(comm, &mut scratch.codec) {
                self.begin(Step::Write, comm, sockets, scratch);
            }
        }
        reads || writes
    }

    fn begin(&mut self, step: Step, comm: &mut At<R>, sockets: &mut impl Sockets<R>, scratch: &mut Scratch) {
        match sockets.hold().filter(|&until| until > comm.1) {
            Some(until) => self.held = Some((until, step)),
            None => self.perform(step, comm, sockets, scratch),
        }
    }

    fn perform(
        &mut self,
        step: Step,
        comm: &mut At<R>,
        sockets: &mut impl Sockets<R>,
        scratch: &mut Scratch,
    ) {
        match step {
            Step::Read(plan) => {
                assert!((1..=STAGING_BYTES).contains(&plan.staging));
                scratch.staged.clear();
                self.is_readable = false;
                let (count, error) =
                    sockets.read(self.id, plan, self.stream.reader.target(), &mut scratch.staged);
                self.stream.finish_read(comm, plan, count, &scratch.staged);
                if let Some(loss) = error {
                    comm.0.handle_loss(self.id, loss, comm.1);
                }
            }
            Step::Write => {
                let written = sockets.write(self.id, &self.stream.writer);
                self.is_writable = !written.is_full;
                self.begin(Step::Report(written), comm, sockets, scratch);
            }
            Step::Report(written) => {
                self.stream.writer.finish(comm, written);
                if self.stream.writer.awaits_drain && !self.stream.writer.has_unwritten() {
                    sockets.await_drain(self.id);
                }
            }
        }
    }
}
