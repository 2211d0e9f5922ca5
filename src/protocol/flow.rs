//! The table of a comm's flows, and what both roles keep about each.

use std::collections::VecDeque;
use std::time::Duration;

use super::flow_id::{FlowId, FlowSet};
use super::host::Time;
use super::limits::MAX_FLOWS;
use super::receive::inbox::Inbox;
use super::send::outbox::Outbox;
use super::wire::frame::Frame;
use super::wire::handshake::Role;

/// Room for the flows in use, and for as many again being dialled, benched or not yet known dead.
const MAX_SLOTS: usize = 2 * MAX_FLOWS;
/// Longer than the pause between a sender's probes, whose answer may be on its way.
pub(super) const SILENT_AFTER: Duration = Duration::from_secs(1);

/// What the driver must do with a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Connect to the peer from a new source port, and send no packet above the limit.
    Dial { flow: FlowId, rail: usize, packet_limit: Option<u16> },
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
    /// The hello is written, or being written, and the welcome awaited.
    Greeting,
    Open,
}

#[derive(Debug)]
pub(super) struct Flow {
    pub id: FlowId,
    /// Its serial at the peer, if that dialled it.
    pub peers_serial: Option<u32>,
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
    /// It leads to another listener than the comm's best, which may be a stranger's.
    pub is_elsewhere: bool,
    /// The receive queue that the flow lands on at the peer, if the peer said.
    pub queue: Option<u32>,
    /// The largest packet that it sends, if that is less than the interface's.
    pub packet_limit: Option<u16>,
    /// The bytes that were written, and those that the peer's kernel had acknowledged when TCP was last asked. As
    /// Linux has it, a dialer's SYN counts as one.
    pub tcp_written: u64,
    pub tcp_acked: u64,
    pub said_bye: bool,
    /// The socket was full at the last write.
    pub blocked: bool,
    pub inbox: Inbox,
    pub outbox: Outbox,
}

impl Flow {
    /// What both ends call it: its dialer's serial, and which end that is. This end has the given `role`.
    pub fn name(&self, role: Role) -> u32 {
        let sender_dialled = self.peers_serial.is_none() == (role == Role::Sender);
        self.peers_serial.unwrap_or(self.id.serial()) << 1 | u32::from(sender_dialled)
    }

    pub fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    pub fn is_greeting(&self) -> bool {
        self.stage == Stage::Greeting
    }

    /// Whether it is known to do better than a silent flow, and has not merely been idle through an outage.
    pub fn is_answering(&self, now: Time) -> bool {
        self.is_open() && !self.silent && now < self.heard + SILENT_AFTER
    }
}

#[derive(Debug, Default)]
pub(super) struct Flows {
    slots: Vec<Option<Flow>>,
    generation: u32,
    /// Flows that have something to write, or that were parked and may be read again.
    pub dirty: FlowSet,
    pub actions: VecDeque<Action>,
}

impl Flows {
    pub fn is_full(&self) -> bool {
        self.iter().count() == MAX_SLOTS
    }

    /// The table must not be full.
    pub fn add(&mut self, rail: usize, stage: Stage, now: Time) -> FlowId {
        let slot = self.slots.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slots.reserve_exact(1);
            self.slots.push(None);
            self.slots.len() - 1
        });
        let id = FlowId { slot: slot as u8, generation: self.generation };
        self.generation = self.generation.wrapping_add(1);
        self.slots[slot] = Some(Flow {
            id,
            peers_serial: None,
            rail,
            stage,
            born: now,
            heard: now,
            silent: false,
            first_checked: None,
            is_ping: false,
            is_elsewhere: false,
            queue: None,
            packet_limit: None,
            tcp_written: (stage != Stage::Open).into(),
            tcp_acked: 0,
            said_bye: false,
            blocked: false,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
        });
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

    pub fn in_slot(&mut self, slot: usize) -> Option<&mut Flow> {
        self.slots[slot].as_mut()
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

    /// Whether some open flow reaches the peer.
    pub fn reach_peer(&self) -> bool {
        self.iter().any(|flow| flow.is_open() && !flow.silent)
    }

    /// Queues one of a sender's frames.
    pub fn send(&mut self, id: FlowId, frame: Frame, now: Time) {
        if let Some(flow) = self.get_mut(id) {
            flow.outbox.push(frame, now);
            self.dirty.insert(id);
        }
    }

    pub fn resume_reading(&mut self) {
        for flow in self.slots.iter_mut().flatten() {
            if std::mem::take(&mut flow.inbox.parked) {
                self.dirty.insert(flow.id);
            }
        }
    }

    pub fn pop_dirty(&mut self) -> Option<FlowId> {
        std::iter::from_fn(|| self.dirty.pop()).find_map(|slot| Some(self.slots[slot].as_ref()?.id))
    }
}
