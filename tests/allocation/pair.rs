//! A sender and a receiver joined in memory, whose payload is counted rather than copied.

use std::time::Duration;

use nccl_net_braid::protocol::card::{CARD_BYTES, Card};
use nccl_net_braid::protocol::frame::Frame;
use nccl_net_braid::protocol::{Action, Batch, Endpoint, FlowId, Host, Part, Region, Role, Setup, Time};

static ZEROS: [u8; 1 << 20] = [0; _];

#[derive(Clone)]
struct Hollow(usize);

impl Region for Hollow {
    fn size(&self) -> usize {
        self.0
    }

    fn read(&self, _: &mut [u8]) {}

    fn write(&self, _: usize, _: &[u8]) {}
}

struct BusyHost;

impl Host for BusyHost {
    fn silence(&self, _: FlowId) -> Option<Duration> {
        None
    }

    fn cpu_bound(&self) -> bool {
        true
    }

    fn spare_flows(&self) -> isize {
        0
    }
}

pub struct Pair {
    /// The sender, then the receiver; and each flow's name at the two.
    ends: [Endpoint<Hollow>; 2],
    flows: Vec<[FlowId; 2]>,
    batch: Batch<Hollow>,
    now: Time,
}

impl Pair {
    /// One flow on each of `rails`.
    pub fn new(rails: usize) -> Self {
        let end = |role| {
            let card = Card {
                role,
                rail: 0,
                token: [1; 16],
                addresses: vec![([127, 0, 0, 1], 1).into()],
                host: String::new(),
            };
            Endpoint::new(&Setup { card, rails, max_flows: rails, timeout: None }, Time::ZERO)
        };
        let ends = [Role::Sender, Role::Receiver].map(end);
        let mut pair = Self { ends, flows: Vec::new(), batch: Batch::default(), now: Time::ZERO };
        pair.ends[0].handle_timeout(&BusyHost, pair.now);
        while let Some(Action::Dial { flow, rail }) = pair.ends[0].poll_action() {
            assert!(pair.ends[0].poll_write(flow, &mut pair.batch));
            pair.ends[0].handle_written(flow, &pair.batch, CARD_BYTES, false, pair.now);
            pair.flows.push([flow, pair.ends[1].handle_accepted(rail, 0, pair.now).unwrap()]);
        }
        pair
    }

    /// Posts one message at both ends, and runs until it is done at both.
    pub fn transfer(&mut self, size: usize) {
        let number = self.ends.each_mut().map(|end| end.post(Hollow(size), self.now))[0];
        while self.ends.iter().any(|end| end.done() <= number) {
            self.now += Duration::from_micros(10);
            for side in 0..2 {
                assert_eq!(self.ends[side].failure(), None);
                if self.ends[side].poll_timeout().is_some_and(|at| at <= self.now) {
                    self.ends[side].handle_timeout(&BusyHost, self.now);
                }
                while let Some(flow) = self.ends[side].poll_writable() {
                    self.carry(side, flow);
                }
            }
        }
    }

    fn carry(&mut self, side: usize, flow: FlowId) {
        if !self.ends[side].poll_write(flow, &mut self.batch) {
            return;
        }
        let (reader, to) =
            (&mut self.ends[1 - side], self.flows.iter().find(|ids| ids[side] == flow).unwrap()[1 - side]);
        for part in self.batch.parts() {
            let seal = Frame::Seal { intact: true }.encode();
            let mut bytes = match part {
                Part::Inline(range) => &self.batch.inline()[range.clone()],
                Part::Seal { bytes, .. } => &seal[bytes.clone()],
                _ => &ZEROS[..part.size()],
            };
            while !bytes.is_empty() {
                let plan = reader.poll_read(to).unwrap();
                let direct = plan.direct_size().min(bytes.len());
                let (staged, rest) = bytes[direct..].split_at(plan.staging.min(bytes.len() - direct));
                reader.handle_read(to, plan, direct, staged, self.now);
                bytes = rest;
            }
        }
        self.ends[side].handle_written(flow, &self.batch, self.batch.size(), false, self.now);
    }
}
