//! The table of a comm's flows, and what both roles keep about each.

use std::collections::VecDeque;

use super::features::Features;
use super::flow_id::{FlowId, FlowSet};
use super::frame::Frame;
use super::host::Time;
use super::limits::{HEADER_BYTES, MAX_FLOWS};
use super::receive::inbox::Inbox;
use super::send::outbox::Outbox;

/// Room for the flows in use, and for as many again being dialled, benched or not yet known dead.
const MAX_SLOTS: usize = 2 * MAX_FLOWS;

/// What the driver must do with a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Connect to the peer from a new source port.
    Dial { flow: FlowId, rail: usize },
    /// With `flush`, what was written still goes out; without, it is dropped and the peer reset.
    Close { flow: FlowId, flush: bool },
}

/// How a flow ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Reset, closed, timed out or unroutable.
    Broken,
    /// The peer's host said that nothing listens.
    Refused,
    /// This host lacks descriptors, ports or memory; holds the `errno`.
    Exhausted(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// TCP is connecting. Past `patient_until` another dial starts beside this one.
    Dialing {
        patient_until: Option<Time>,
    },
    /// The handle is written, or being written, and the welcome awaited.
    Greeting,
    Open,
}

#[derive(Debug)]
pub(super) struct Flow {
    pub id: FlowId,
    pub rail: usize,
    pub stage: Stage,
    pub born: Time,
    pub heard: Time,
    /// The peer's kernel does not answer on this flow.
    pub silent: bool,
    /// When the liveness check first found it connected.
    pub first_checked: Option<Time>,
    /// It was dialled to hear whether the other end runs, and not because the sender wanted it.
    pub is_ping: bool,
    /// The receive queue that the flow lands on at the peer, if the peer said.
    pub queue: Option<u32>,
    /// Bytes to write before anything else: the handshake, and all that a receiver says.
    pub control: Vec<u8>,
    pub said_bye: bool,
    pub reading: bool,
    pub writing: bool,
    /// The socket is full until the driver says otherwise.
    pub blocked: bool,
    pub inbox: Inbox,
    pub outbox: Outbox,
    header: [u8; HEADER_BYTES],
    header_len: usize,
}

impl Flow {
    pub fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    pub fn is_greeting(&self) -> bool {
        self.stage == Stage::Greeting
    }

    /// Takes bytes from `input` towards a header, and returns it once it is whole.
    pub fn take_header(&mut self, input: &mut &[u8]) -> Option<[u8; HEADER_BYTES]> {
        let (taken, rest) = input.split_at(input.len().min(HEADER_BYTES - self.header_len));
        self.header[self.header_len..][..taken.len()].copy_from_slice(taken);
        self.header_len = (self.header_len + taken.len()) % HEADER_BYTES;
        *input = rest;
        (self.header_len == 0 && !taken.is_empty()).then_some(self.header)
    }
}

#[derive(Debug, Default)]
pub(super) struct Flows {
    slots: Vec<Option<Flow>>,
    generation: u32,
    /// Flows that may have something to write.
    pub dirty: FlowSet,
    /// Flows that were parked, and may be read again.
    resumed: FlowSet,
    pub actions: VecDeque<Action>,
}

impl Flows {
    pub fn is_full(&self) -> bool {
        self.iter().count() == MAX_SLOTS
    }

    /// Adds a flow that first writes `handshake`. The table must not be full.
    pub fn add(&mut self, rail: usize, stage: Stage, handshake: &[u8], now: Time) -> FlowId {
        let slot = self.slots.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slots.reserve_exact(1);
            self.slots.push(None);
            self.slots.len() - 1
        });
        let id = FlowId { slot: slot as u8, generation: self.generation };
        self.generation = self.generation.wrapping_add(1);
        self.slots[slot] = Some(Flow {
            id,
            rail,
            stage,
            born: now,
            heard: now,
            silent: false,
            first_checked: None,
            is_ping: false,
            queue: None,
            control: handshake.to_vec(),
            said_bye: false,
            reading: false,
            writing: false,
            blocked: false,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            header: [0; HEADER_BYTES],
            header_len: 0,
        });
        self.dirty.insert(id);
        id
    }

    pub fn close(&mut self, id: FlowId, flush: bool) -> Option<Flow> {
        let flow = self.slots.get_mut(id.slot())?.take_if(|flow| flow.id == id)?;
        self.actions.push_back(Action::Close { flow: id, flush });
        Some(flow)
    }

    pub fn get(&self, id: FlowId) -> Option<&Flow> {
        self.slots.get(id.slot())?.as_ref().filter(|flow| flow.id == id)
    }

    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut Flow> {
        self.slots.get_mut(id.slot())?.as_mut().filter(|flow| flow.id == id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Flow> + Clone {
        self.slots.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Flow> {
        self.slots.iter_mut().flatten()
    }

    /// Visits every flow, with the set in which to mark those that now have something to write.
    pub fn each(&mut self, mut visit: impl FnMut(&mut Flow, &mut FlowSet)) {
        self.slots.iter_mut().flatten().for_each(|flow| visit(flow, &mut self.dirty));
    }

    pub fn find(&self, wanted: impl Fn(&Flow) -> bool) -> Option<FlowId> {
        self.iter().find(|flow| wanted(flow)).map(|flow| flow.id)
    }

    /// Whether no open flow reaches the peer.
    pub fn is_stranded(&self) -> bool {
        !self.iter().any(|flow| flow.is_open() && !flow.silent)
    }

    /// Queues one of a sender's frames.
    pub fn send(&mut self, id: FlowId, frame: Frame, features: Features, now: Time) {
        if let Some(flow) = self.get_mut(id) {
            flow.outbox.push(frame, features, now);
            self.dirty.insert(id);
        }
    }

    pub fn resume_reading(&mut self) {
        for flow in self.slots.iter_mut().flatten() {
            if std::mem::take(&mut flow.inbox.parked) {
                self.resumed.insert(flow.id);
            }
        }
    }

    pub fn pop_resumed(&mut self) -> Option<FlowId> {
        std::iter::from_fn(|| self.resumed.pop()).find_map(|slot| Some(self.slots[slot].as_ref()?.id))
    }

    pub fn pop_dirty(&mut self) -> Option<FlowId> {
        loop {
            let slot = self.dirty.pop()?;
            if let Some(flow) = self.slots[slot].as_ref().filter(|flow| !flow.blocked && !flow.writing) {
                return Some(flow.id);
            }
        }
    }
}
