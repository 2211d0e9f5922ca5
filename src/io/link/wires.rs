//! The sockets of a link's flows, each registered with the lane that serves it.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::Link;
use crate::io::lane::Lane;
use crate::io::reactor::Reactor;
use crate::io::socket::Socket;
use crate::protocol::FlowId;

pub(super) struct Wire {
    flow: FlowId,
    rail: usize,
    pub socket: Arc<Socket>,
    lane: Arc<Lane>,
    key: usize,
    watches_writable: bool,
}

impl Drop for Wire {
    fn drop(&mut self) {
        self.lane.leave(&self.socket, self.key);
    }
}

pub(super) struct Wires {
    /// Indexed by flow slot.
    slots: Vec<Option<Wire>>,
    reactor: Arc<Reactor>,
    /// What this link has added to the reactor's count of spare flows.
    spare: usize,
}

impl Wires {
    pub fn new(reactor: Arc<Reactor>) -> Self {
        reactor.links.fetch_add(1, Relaxed);
        Self { slots: Vec::new(), reactor, spare: 0 }
    }

    pub fn insert(
        &mut self,
        flow: FlowId,
        rail: usize,
        socket: Socket,
        lane: Arc<Lane>,
        link: &Weak<Link>,
    ) -> io::Result<()> {
        let key = lane.join(&socket, link.clone(), flow, false)?;
        if self.slots.len() <= flow.slot() {
            self.slots.resize_with(flow.slot() + 1, || None);
        }
        self.slots[flow.slot()] =
            Some(Wire { flow, rail, socket: Arc::new(socket), lane, key, watches_writable: false });
        self.recount();
        Ok(())
    }

    pub fn remove(&mut self, flow: FlowId, flush: bool) {
        let wire = self.slots.get_mut(flow.slot()).and_then(|slot| slot.take_if(|wire| wire.flow == flow));
        if let Some(wire) = wire.filter(|_| !flush) {
            wire.socket.discard_on_close();
        }
        self.recount();
    }

    pub fn reset_all(&mut self) {
        self.slots.drain(..).flatten().for_each(|wire| wire.socket.discard_on_close());
        self.recount();
    }

    pub fn iter(&self) -> impl Iterator<Item = &Wire> {
        self.slots.iter().flatten()
    }

    pub fn socket(&self, flow: FlowId) -> Option<&Arc<Socket>> {
        self.get(flow).map(|wire| &wire.socket)
    }

    pub fn lane(&self, flow: FlowId) -> Option<&Arc<Lane>> {
        self.get(flow).map(|wire| &wire.lane)
    }

    pub fn watch_writable(&mut self, flow: FlowId, watch: bool) -> io::Result<()> {
        match self.slots.get_mut(flow.slot()) {
            Some(Some(wire)) if wire.flow == flow && wire.watches_writable != watch => {
                wire.watches_writable = watch;
                wire.lane.poller.change(&*wire.socket, wire.key, watch)
            }
            _ => Ok(()),
        }
    }

    /// Moves each flow to the lane that `choose` names. One that cannot move stays where it is.
    pub fn relocate(&mut self, link: &Weak<Link>, choose: impl Fn(usize, &Socket) -> Arc<Lane>) {
        for wire in self.slots.iter_mut().flatten() {
            let lane = choose(wire.rail, &wire.socket);
            if !Arc::ptr_eq(&lane, &wire.lane)
                && let Ok(key) = lane.join(&wire.socket, link.clone(), wire.flow, wire.watches_writable)
            {
                wire.lane.leave(&wire.socket, wire.key);
                // A write may be waiting in the old lane, which may never be turned again.
                lane.hand_over(link.clone(), wire.flow);
                (wire.lane, wire.key) = (lane, key);
            }
        }
    }

    fn get(&self, flow: FlowId) -> Option<&Wire> {
        self.slots.get(flow.slot())?.as_ref().filter(|wire| wire.flow == flow)
    }

    fn recount(&mut self) {
        let spare = self.iter().count().saturating_sub(1);
        self.reactor.spare_in_use.fetch_add(spare.wrapping_sub(self.spare), Relaxed);
        self.spare = spare;
    }
}

impl Drop for Wires {
    fn drop(&mut self) {
        self.slots.clear();
        self.recount();
        self.reactor.links.fetch_sub(1, Relaxed);
    }
}
