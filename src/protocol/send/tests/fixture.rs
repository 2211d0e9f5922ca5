use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::flow::{Flow, Flows, Stage};
use crate::protocol::frame::{Chunk, Frame};
use crate::protocol::send::outbox::{Delivery, Standing};
use crate::protocol::send::queue::Queue;
use crate::protocol::{Features, FlowId, Host, Region, Time};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// 64 KiB take about 1 ms.
pub const RATE: f64 = 65.536e6;

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn us(count: u64) -> Duration {
    Duration::from_micros(count)
}

/// A buffer that has only a size.
#[derive(Clone, Debug)]
pub struct Blank(pub usize);

impl Region for Blank {
    fn size(&self) -> usize {
        self.0
    }

    fn read(&self, _: &mut [u8]) {}

    fn write(&self, _: usize, _: &[u8]) {}
}

#[derive(Default)]
pub struct Kernel {
    pub silences: HashMap<usize, Duration>,
    pub round_trips: HashMap<usize, Duration>,
    pub smoothed_round_trip: Option<Duration>,
}

impl Host for Kernel {
    fn silence(&self, flow: FlowId) -> Option<Duration> {
        self.silences.get(&flow.slot()).copied()
    }

    fn min_round_trip(&self, flow: FlowId) -> Option<Duration> {
        self.round_trips.get(&flow.slot()).copied()
    }

    fn round_trip(&self, _: FlowId) -> Option<Duration> {
        self.smoothed_round_trip
    }

    fn cpu_bound(&self) -> bool {
        false
    }

    fn spare_flows(&self) -> isize {
        isize::MAX
    }
}

/// A queue, and active flows on one rail.
pub struct Comm {
    pub queue: Queue<Blank>,
    pub flows: Flows,
    pub ids: Vec<FlowId>,
    pub kernel: Kernel,
}

impl Comm {
    pub fn with_flows(count: usize) -> Self {
        let (mut queue, mut flows) = (Queue::new(Arc::default()), Flows::default());
        queue.features = Features::ALL;
        let ids = (0..count).map(|at| flows.add(0, Stage::Open, &[], us(at as u64))).collect();
        for flow in flows.iter_mut() {
            (flow.outbox.standing, flow.outbox.typical_rate) = (Standing::Active, RATE);
        }
        Self { queue, flows, ids, kernel: Kernel::default() }
    }

    pub fn flow(&mut self, at: usize) -> &mut Flow {
        self.flows.get_mut(self.ids[at]).unwrap()
    }

    /// Posts a message, and writes it whole on one flow.
    pub fn send(&mut self, at: usize, size: usize, now: Time) {
        let message = self.queue.posted();
        self.queue.post(Blank(size));
        self.queue.admit();
        let (chunk, _) = self.queue.take(message, 0..size as u32);
        self.flows.send(self.ids[at], Frame::Data(Chunk { wants_ack: true, ..chunk }), Features::ALL, now);
        let outbox = &mut self.flows.get_mut(self.ids[at]).unwrap().outbox;
        outbox.handle_written(outbox.acked + outbox.backlog(), &mut self.queue);
    }

    /// Acknowledges all that a flow holds.
    pub fn deliver(&mut self, at: usize, now: Time) -> Delivery {
        let outbox = &mut self.flows.get_mut(self.ids[at]).unwrap().outbox;
        outbox.handle_consumed(outbox.acked + outbox.backlog(), &mut self.queue, now).unwrap().unwrap()
    }

    pub fn set_rate(&mut self, at: usize, rate: f64) {
        self.flow(at).outbox.estimate.sample_rate(rate as u64, Duration::from_secs(1));
    }

    pub fn active(&self) -> Vec<usize> {
        self.flows.iter().filter(|flow| flow.outbox.is_active()).map(|flow| flow.id.slot()).collect()
    }
}
