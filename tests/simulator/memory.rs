//! Buffers that check every access. Their contents are a formula, so large ones cost nothing.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use nccl_net_braid::protocol::Region;

/// What a buffer holds once its owner has it back.
pub const OVERWRITTEN: u8 = 0xDD;

pub fn byte(message: u64, at: usize) -> u8 {
    ((at as u32).wrapping_add(message as u32 * 7919).wrapping_mul(0x9e37_79b1) >> 24) as u8
}

#[derive(Debug)]
pub struct Memory {
    pub message: u64,
    room: usize,
    /// The size of the message that belongs in it.
    expected: usize,
    /// Whether its request is still pending.
    pub lent: Cell<bool>,
    written: RefCell<Vec<Range<usize>>>,
    /// It was given what an aborted sender had overwritten, so it must never be done.
    spoiled: Cell<bool>,
}

#[derive(Clone, Debug)]
pub struct Buffer(pub Rc<Memory>);

impl Buffer {
    pub fn new(message: u64, room: usize, expected: usize) -> Self {
        Self(Rc::new(Memory {
            message,
            room,
            expected,
            lent: Cell::new(true),
            written: RefCell::default(),
            spoiled: Cell::new(false),
        }))
    }

    pub fn touch(&self) {
        assert!(self.0.lent.get(), "message {} was touched after it was given back", self.0.message);
    }

    /// Stores bytes that are known to be `bytes` of `message`.
    pub fn place(&self, offset: usize, message: u64, bytes: Range<usize>) {
        self.touch();
        assert_eq!((message, bytes.start), (self.0.message, offset), "bytes landed in the wrong place");
        assert!(bytes.end <= self.0.expected.min(self.0.room), "message {message} was written past its end");
        self.0.written.borrow_mut().push(bytes);
    }

    pub fn assert_whole(&self) {
        assert!(!self.0.spoiled.get(), "message {} was given a wrong byte", self.0.message);
        let mut written = self.0.written.take();
        written.sort_by_key(|range| range.start);
        let covered =
            written.iter().fold(0, |end, range| if range.start <= end { end.max(range.end) } else { end });
        assert_eq!(covered, self.0.expected, "message {} has a hole", self.0.message);
    }
}

impl Region for Buffer {
    fn size(&self) -> usize {
        self.0.room
    }

    fn read(&self, into: &mut [u8]) {
        self.touch();
        let message = self.0.message;
        into.iter_mut().enumerate().for_each(|(at, out)| *out = byte(message, at));
    }

    /// Only final bytes may be written, because a GPU may read them before the request is done.
    fn write(&self, offset: usize, bytes: &[u8]) {
        let message = self.0.message;
        let wrong =
            bytes.iter().enumerate().fold(0, |wrong, (at, &got)| wrong | (got ^ byte(message, offset + at)));
        if wrong != 0 {
            let explained = |(at, &got)| got == OVERWRITTEN || got == byte(message, offset + at);
            assert!(bytes.iter().enumerate().all(explained), "message {message} was given a wrong byte");
            self.0.spoiled.set(true);
        }
        self.place(offset, message, offset..offset + bytes.len());
    }
}
