//! Drives one endpoint over sockets in memory, as the plugin's own drivers do over real ones.
//!
//! The allocation test, the benchmarks and the fuzzers include this file too, so it stands alone
//! and allocates nothing once it is warm.

use std::time::Duration;

use nccl_net_braid::protocol::handle::{Handle, Token};
use nccl_net_braid::protocol::{
    Action, Batch, Endpoint, FlowId, Host, Loss, MAX_FLOWS, ReadPlan, Region, Role, STAGING_BYTES, Setup,
    Time,
};

/// More passes than any burst of work needs: an endpoint that asks for as many spins.
pub const MOST_PASSES: usize = 1_000_000;

pub enum Readiness {
    Readable,
    Writable,
    /// The peer has reset it, though it may still hold bytes.
    Reset,
}

/// The sockets of one endpoint.
pub trait Sockets<R>: Host {
    fn dial(&mut self, flow: FlowId, rail: usize, packet_limit: Option<u16>);
    fn close(&mut self, flow: FlowId, flush: bool);
    /// Offers each flow that the peer has dialled to `admit`, by its rail and its receive queue.
    fn accept(&mut self, admit: impl FnMut(usize, u32) -> Option<FlowId>);
    fn poll(&mut self, ready: &mut Vec<(FlowId, Readiness)>);
    /// Returns how many bytes went to the plan's own buffer, and the error if the stream has ended.
    fn read(&mut self, flow: FlowId, plan: &ReadPlan<R>, staged: &mut Vec<u8>) -> (usize, Option<Loss>);
    /// Returns how many bytes were written, and whether the socket is full.
    fn write(&mut self, flow: FlowId, batch: &mut Batch<R>) -> (usize, bool);
    /// Until when the thread is kept from its next step with a plan.
    fn hold(&mut self) -> Option<Time> {
        None
    }
}

/// What is left to do with a plan.
enum Step<R> {
    Read(ReadPlan<R>),
    Write(Batch<R>),
    /// The answer to a write may come before the writer has reported it.
    Report(Batch<R>, usize, bool),
}

/// Memory that any number of drivers can share.
pub struct Scratch<R> {
    batches: Vec<Batch<R>>,
    staged: Vec<u8>,
    ready: Vec<(FlowId, Readiness)>,
}

impl<R> Default for Scratch<R> {
    fn default() -> Self {
        Self { batches: Vec::new(), staged: Vec::with_capacity(STAGING_BYTES), ready: Vec::new() }
    }
}

pub fn setup(role: Role, token: Token, rails: usize, max_flows: usize, timeout: Option<Duration>) -> Setup {
    let card =
        Handle { role, rail: 0, token, addresses: vec![([127, 0, 0, 1], 1).into()], host: String::new() };
    Setup { card, rails, max_flows, timeout }
}

pub struct Driver<R> {
    pub endpoint: Endpoint<R>,
    held: Vec<(Time, FlowId, Step<R>)>,
    /// Flows that are not read until the endpoint says so. If it forgets one, the run hangs.
    parked: Vec<FlowId>,
}

impl<R: Region> Driver<R> {
    pub fn new(endpoint: Endpoint<R>) -> Self {
        Self { endpoint, held: Vec::new(), parked: Vec::with_capacity(MAX_FLOWS) }
    }

    /// When to make the next pass, if no socket is ready before.
    pub fn next_wake(&self) -> Option<Time> {
        self.held.iter().map(|(at, ..)| *at).chain(self.endpoint.poll_timeout()).min()
    }

    /// One turn of the event loop. Returns whether another may find work.
    pub fn pass(&mut self, sockets: &mut impl Sockets<R>, scratch: &mut Scratch<R>, now: Time) -> bool {
        let mut moved = false;
        while let Some(index) = self.held.iter().position(|(at, ..)| *at <= now) {
            let (_, flow, step) = self.held.remove(index);
            self.perform(flow, step, sockets, scratch, now);
        }
        sockets.accept(|rail, queue| self.endpoint.handle_accepted(rail, queue, now));
        let mut ready = std::mem::take(&mut scratch.ready);
        sockets.poll(&mut ready);
        for (flow, readiness) in ready.drain(..) {
            match readiness {
                Readiness::Writable => self.handle_writable(flow),
                Readiness::Reset => self.endpoint.handle_reset(flow),
                Readiness::Readable if self.parked.contains(&flow) => {}
                Readiness::Readable => {
                    if let Some(plan) = self.endpoint.poll_read(flow) {
                        self.begin(flow, Step::Read(plan), sockets, scratch, now);
                        moved = true;
                    } else if self.endpoint.is_parked(flow) {
                        self.parked.push(flow);
                    }
                }
            }
        }
        scratch.ready = ready;
        let is_due = |endpoint: &Endpoint<R>| endpoint.poll_timeout().is_some_and(|at| at <= now);
        if !moved && is_due(&self.endpoint) {
            self.endpoint.handle_timeout(sockets, now);
            moved = true;
        }
        self.obey(sockets, scratch, now) || moved || is_due(&self.endpoint)
    }

    fn handle_writable(&mut self, flow: FlowId) {
        // A report that is still to come would say that the socket is full.
        for (_, held, step) in &mut self.held {
            if let Step::Report(_, _, full) = step {
                *full &= *held != flow;
            }
        }
        self.endpoint.handle_writable(flow);
    }

    /// Carries out the endpoint's actions and writes. Returns whether there were any.
    fn obey(&mut self, sockets: &mut impl Sockets<R>, scratch: &mut Scratch<R>, now: Time) -> bool {
        let mut moved = false;
        loop {
            if let Some(action) = self.endpoint.poll_action() {
                match action {
                    Action::Dial { flow, rail } => {
                        sockets.dial(flow, rail, self.endpoint.packet_limit().map(|it| it.0))
                    }
                    Action::Close { flow, flush } => sockets.close(flow, flush),
                }
            } else if let Some(flow) = self.endpoint.poll_resumed() {
                self.parked.retain(|&parked| parked != flow);
            } else if let Some(flow) = self.endpoint.poll_writable() {
                let mut batch = scratch.batches.pop().unwrap_or_default();
                if self.endpoint.poll_write(flow, &mut batch) {
                    self.begin(flow, Step::Write(batch), sockets, scratch, now);
                } else {
                    scratch.batches.push(batch);
                }
            } else {
                return moved;
            }
            moved = true;
        }
    }

    fn begin(
        &mut self,
        flow: FlowId,
        step: Step<R>,
        sockets: &mut impl Sockets<R>,
        scratch: &mut Scratch<R>,
        now: Time,
    ) {
        match sockets.hold().filter(|&until| until > now) {
            Some(until) => self.held.push((until, flow, step)),
            None => self.perform(flow, step, sockets, scratch, now),
        }
    }

    fn perform(
        &mut self,
        flow: FlowId,
        step: Step<R>,
        sockets: &mut impl Sockets<R>,
        scratch: &mut Scratch<R>,
        now: Time,
    ) {
        match step {
            Step::Read(plan) => {
                assert!((1..=STAGING_BYTES).contains(&plan.staging));
                scratch.staged.clear();
                let (direct, error) = sockets.read(flow, &plan, &mut scratch.staged);
                self.endpoint.handle_read(flow, plan, direct, &scratch.staged, now);
                if let Some(loss) = error {
                    self.endpoint.handle_loss(flow, loss, now);
                }
            }
            Step::Write(mut batch) => {
                let (count, full) = sockets.write(flow, &mut batch);
                self.begin(flow, Step::Report(batch, count, full), sockets, scratch, now);
            }
            Step::Report(batch, count, full) => {
                self.endpoint.handle_written(flow, &batch, count, full, now);
                scratch.batches.push(batch);
            }
        }
    }
}
