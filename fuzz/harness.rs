//! An endpoint that the fuzzer plays the peer and the caller of.

use std::time::Duration;

use nccl_net_braid::protocol::card::Card;
use nccl_net_braid::protocol::{
    Action, Batch, Endpoint, FlowId, Host, Loss, MAX_REQUESTS, Part, Region, Role, STAGING_BYTES, Setup, Time,
};

/// A buffer that holds nothing, and only checks the bounds of what is stored in it.
#[derive(Clone)]
pub struct Bounds(usize);

impl Region for Bounds {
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

struct QuietHost;

impl Host for QuietHost {
    fn silence(&self, _: FlowId) -> Option<Duration> {
        None
    }

    fn cpu_bound(&self) -> bool {
        false
    }

    fn spare_flows(&self) -> isize {
        4
    }
}

pub struct Harness {
    pub endpoint: Endpoint<Bounds>,
    flows: Vec<FlowId>,
    batch: Batch<Bounds>,
    now: Time,
}

impl Harness {
    pub fn new(role: Role) -> Self {
        let card = Card {
            role,
            rail: 0,
            token: [1; 16],
            addresses: vec![([127, 0, 0, 1], 1).into()],
            host: String::new(),
        };
        let endpoint = Endpoint::new(&Setup { card, rails: 2, max_flows: 4, timeout: None }, Time::ZERO);
        Self { endpoint, flows: Vec::new(), batch: Batch::default(), now: Time::ZERO }
    }

    pub fn accept(&mut self, rail: usize) {
        let flow = self.endpoint.handle_accepted(rail, 0, self.now);
        self.flows.extend(flow);
        self.settle();
    }

    pub fn post(&mut self, size: usize) {
        if self.endpoint.posted() - self.endpoint.done() < MAX_REQUESTS as u64 {
            self.endpoint.post(Bounds(size), self.now);
        }
        self.settle();
    }

    pub fn wait(&mut self, time: Duration) {
        self.now += time;
        self.endpoint.handle_timeout(&QuietHost, self.now);
        self.settle();
    }

    pub fn lose(&mut self, which: usize) {
        if let Some(flow) = self.flow(which) {
            self.endpoint.handle_loss(flow, Loss::Broken, self.now);
        }
        self.settle();
    }

    pub fn close(&mut self) {
        self.endpoint.close(self.now);
        self.settle();
    }

    pub fn feed(&mut self, which: usize, mut bytes: &[u8]) {
        let Some(flow) = self.flow(which) else { return };
        while !bytes.is_empty()
            && let Some(plan) = self.endpoint.poll_read(flow)
        {
            assert!(plan.direct.as_ref().is_none_or(|(bounds, range)| range.end <= bounds.0));
            assert!((1..=STAGING_BYTES).contains(&plan.staging));
            let direct = plan.direct_size().min(bytes.len());
            let (staged, rest) = bytes[direct..].split_at(plan.staging.min(bytes.len() - direct));
            self.endpoint.handle_read(flow, plan, direct, staged, self.now);
            bytes = rest;
        }
        self.settle();
    }

    fn flow(&self, which: usize) -> Option<FlowId> {
        self.flows.get(which % self.flows.len().max(1)).copied()
    }

    fn settle(&mut self) {
        while let Some(flow) = self.endpoint.poll_writable() {
            if self.endpoint.poll_write(flow, &mut self.batch) {
                let overruns = |part: &Part<Bounds>| matches!(part, Part::Payload { region, bytes, .. } if bytes.end > region.0);
                assert!(!self.batch.parts().iter().any(overruns));
                self.endpoint.handle_written(flow, &self.batch, self.batch.size(), false, self.now);
            }
        }
        while let Some(action) = self.endpoint.poll_action() {
            match action {
                Action::Dial { flow, .. } => self.flows.push(flow),
                Action::Close { flow, .. } => self.flows.retain(|&open| open != flow),
            }
        }
        assert!(self.endpoint.done() <= self.endpoint.posted() && !self.endpoint.lends_buffers());
    }
}
