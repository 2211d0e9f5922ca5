//! An endpoint that the fuzzer plays the peer and the caller of.

#[path = "../tests/simulator/driver.rs"]
pub mod driver;
#[path = "../tests/allocation/hollow.rs"]
pub mod hollow;

use std::time::Duration;

use nccl_net_braid::protocol::wire::frame::{FIELD_BYTES, Frame};
use nccl_net_braid::protocol::{Endpoint, Loss, MAX_REQUESTS, Role, Time};

use hollow::{Hollow, HollowEnd, Socket};

pub struct Harness {
    end: HollowEnd,
    now: Time,
}

impl Harness {
    pub fn new(role: Role) -> Self {
        Self { end: HollowEnd::new(role, 2, 4, Default::default()), now: Time::ZERO }
    }

    pub fn endpoint(&self) -> &Endpoint<Hollow> {
        &self.end.driver.endpoint
    }

    pub fn accept(&mut self, rail: usize) {
        self.end.call(rail, self.now);
        self.settle();
    }

    pub fn post(&mut self, size: usize) {
        if self.endpoint().posted() - self.endpoint().done() < MAX_REQUESTS as u64 {
            self.end.driver.endpoint.post(Hollow(size), self.now);
        }
        self.settle();
    }

    pub fn wait(&mut self, time: Duration) {
        self.now += time;
        self.settle();
    }

    pub fn lose(&mut self, which: usize) {
        if let Some(&mut Socket { flow, .. }) = self.socket(which) {
            self.end.driver.endpoint.handle_loss(flow, Loss::Broken, self.now);
        }
        self.settle();
    }

    pub fn close(&mut self) {
        self.end.driver.endpoint.close(self.now);
        self.settle();
    }

    pub fn feed(&mut self, which: usize, bytes: &[u8]) {
        if let Some(socket) = self.socket(which) {
            socket.incoming.push(bytes, 0);
        }
        self.settle();
    }

    /// A frame with a good header, whatever its fields, and with the payload that they announce.
    pub fn receive(&mut self, which: usize, fields: &[u8; FIELD_BYTES]) {
        if let Some(socket) = self.socket(which) {
            socket.receive(fields, Frame::decode(fields).map_or(0, |frame| frame.payload()));
        }
        self.settle();
    }

    fn socket(&mut self, which: usize) -> Option<&mut Socket> {
        let open = &mut self.end.sockets.open;
        which.checked_rem(open.len()).map(|index| &mut open[index])
    }

    fn settle(&mut self) {
        self.end.run(self.now);
        for socket in &mut self.end.sockets.open {
            socket.outgoing.take(usize::MAX, None);
        }
        assert!(self.endpoint().done() <= self.endpoint().posted() && !self.endpoint().has_pins());
    }
}
