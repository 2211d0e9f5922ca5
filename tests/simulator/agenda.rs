//! A priority queue that keeps equal keys in the order in which they came, so that a run replays.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub struct Agenda<K, V> {
    /// The key, a serial number and a slot: small, because the heap moves them often.
    order: BinaryHeap<Reverse<(K, u64, u32)>>,
    slots: Vec<Option<V>>,
    vacant: Vec<u32>,
    serial: u64,
}

impl<K: Ord + Copy, V> Default for Agenda<K, V> {
    fn default() -> Self {
        Self { order: BinaryHeap::new(), slots: Vec::new(), vacant: Vec::new(), serial: 0 }
    }
}

impl<K: Ord + Copy, V> Agenda<K, V> {
    pub fn push(&mut self, key: K, value: V) {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        self.slots[slot as usize] = Some(value);
        self.serial += 1;
        self.order.push(Reverse((key, self.serial, slot)));
    }

    pub fn first(&self) -> Option<K> {
        self.order.peek().map(|entry| entry.0.0)
    }

    pub fn pop(&mut self) -> Option<(K, V)> {
        let Reverse((key, _, slot)) = self.order.pop()?;
        self.vacant.push(slot);
        Some((key, self.slots[slot as usize].take()?))
    }
}
