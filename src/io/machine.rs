//! Answers the protocol core's questions from a comm's sockets and its process.

use std::sync::Arc;
use std::time::Duration;

use crate::host::nic;
use crate::host::route::Route;
use crate::protocol::{FlowId, Host};
use crate::sys::socket::Socket;

pub(super) struct Machine<'a, F> {
    pub socket_of: F,
    pub routes: &'a [Route],
    pub cpu_bound: bool,
    pub spare_flows: isize,
}

impl<'a, F: Fn(FlowId) -> Option<&'a Arc<Socket>>> Host for Machine<'a, F> {
    fn silence(&self, flow: FlowId) -> Option<Duration> {
        (self.socket_of)(flow)?.silence()
    }

    fn min_round_trip(&self, flow: FlowId) -> Option<Duration> {
        (self.socket_of)(flow)?.min_round_trip()
    }

    fn round_trip(&self, flow: FlowId) -> Option<Duration> {
        (self.socket_of)(flow).map(|socket| socket.round_trip())
    }

    fn path_mtu(&self, flow: FlowId) -> Option<u32> {
        (self.socket_of)(flow)?.path_mtu()
    }

    fn interface_bytes(&self) -> Option<u64> {
        nic::bytes_sent(|name| self.routes.iter().any(|it| it.local.interface.device() == name))
    }

    fn cpu_bound(&self) -> bool {
        self.cpu_bound
    }

    fn spare_flows(&self) -> isize {
        self.spare_flows
    }
}
