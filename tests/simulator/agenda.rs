//! A priority queue that keeps equal keys in the order in which they came, so that a run replays.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use nccl_net_braid::protocol::Time;

/// The low bits of an entry, which name its slot. The serial number has the rest of the lower half.
const SLOT_BITS: u32 = 26;

pub struct Agenda<V> {
    /// The key, a serial number and a slot in one integer: comparing them is most of a large run.
    order: BinaryHeap<Reverse<u128>>,
    slots: Vec<Option<V>>,
    vacant: Vec<usize>,
    serial: u64,
}

impl<V> Default for Agenda<V> {
    fn default() -> Self {
        Self { order: BinaryHeap::new(), slots: Vec::new(), vacant: Vec::new(), serial: 0 }
    }
}

impl<V> Agenda<V> {
    pub fn push(&mut self, key: u64, value: V) {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            assert!(self.slots.len() < 1 << SLOT_BITS, "events pile up without end");
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[slot] = Some(value);
        self.serial += 1 << SLOT_BITS;
        self.order.push(Reverse(u128::from(key) << u64::BITS | u128::from(self.serial) | slot as u128));
    }

    pub fn first(&self) -> Option<u64> {
        self.order.peek().map(|entry| (entry.0 >> u64::BITS) as u64)
    }

    pub fn pop(&mut self) -> Option<V> {
        let slot = self.order.pop()?.0 as usize % (1 << SLOT_BITS);
        self.vacant.push(slot);
        self.slots[slot].take()
    }

    pub fn schedule(&mut self, at: Time, value: V) {
        self.push(at.as_nanos() as u64, value);
    }

    pub fn next_time(&self) -> Option<Time> {
        self.first().map(Time::from_nanos)
    }
}
