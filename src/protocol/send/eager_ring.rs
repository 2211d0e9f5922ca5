//! For release 0.1.0's receivers, which keep early messages in a ring where the sender tells them to.

use crate::protocol::limits::EAGER_RING;

/// They copy fastest from the start of a cache line.
const ALIGNMENT: usize = 64;

/// Places count the bytes since the ring was last empty.
#[derive(Debug, Default)]
pub(super) struct EagerRing {
    head: usize,
}

impl EagerRing {
    /// A place for a message, given that of the `oldest` one which the receiver may still hold.
    pub fn place(&mut self, size: usize, oldest: Option<usize>) -> Option<usize> {
        let mut at = oldest.map_or(0, |_| self.head);
        if at % EAGER_RING + size > EAGER_RING {
            at = at.next_multiple_of(EAGER_RING);
        }
        (at + size - oldest.unwrap_or(0) <= EAGER_RING).then(|| {
            self.head = (at + size).next_multiple_of(ALIGNMENT);
            at
        })
    }

    pub fn offset(place: usize) -> u32 {
        (place % EAGER_RING) as u32
    }
}
