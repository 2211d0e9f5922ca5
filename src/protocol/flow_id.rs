//! Names for a comm's flows.

/// Names a flow. A slot is used again, but under another generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowId {
    pub(super) slot: u8,
    pub(super) generation: u32,
}

impl FlowId {
    pub fn slot(self) -> usize {
        self.slot.into()
    }

    /// Counts the flows that the comm has had, from 0.
    pub fn serial(self) -> u32 {
        self.generation
    }
}

/// A set of flow slots.
#[derive(Clone, Copy, Debug, Default)]
pub struct FlowSet(u128);

impl FlowSet {
    pub(super) fn insert(&mut self, flow: FlowId) {
        self.0 |= 1 << flow.slot;
    }

    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(super) fn pop(&mut self) -> Option<usize> {
        let slot = (self.0 != 0).then(|| self.0.trailing_zeros() as usize)?;
        self.0 &= self.0 - 1;
        Some(slot)
    }
}
