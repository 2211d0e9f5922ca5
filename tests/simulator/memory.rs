//! Buffers that check every access. Their contents are a pattern, so large ones cost nothing.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::LazyLock;

use nccl_net_braid::protocol::Region;

use crate::random::Random;

/// What a buffer holds once its owner has it back.
pub const OVERWRITTEN: u8 = 0xDD;

/// Messages are stretches of one repeating pattern. Its length is prime, so no slip by whole
/// cells or by whole messages maps it onto itself.
const PERIOD: usize = 65_521;
const MESSAGE_SHIFT: usize = 7919;

static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Random(0);
    (0..PERIOD).map(|_| random.next() as u8).collect::<Vec<_>>().repeat(2)
});

/// These bytes of a message, in pieces.
pub fn contents(message: u64, bytes: Range<usize>) -> impl Iterator<Item = &'static [u8]> {
    let period = &PATTERN[(bytes.start + message as usize * MESSAGE_SHIFT) % PERIOD..][..PERIOD];
    bytes.clone().step_by(PERIOD).map(move |at| &period[..PERIOD.min(bytes.end - at)])
}

#[derive(Debug)]
pub struct Memory {
    pub message: u64,
    room: usize,
    /// The size of the message that belongs in it.
    pub expected: usize,
    /// Whether its request is still pending.
    pub lent: Cell<bool>,
    /// Its owner has it back, and has filled it with [`OVERWRITTEN`].
    pub reused: Cell<bool>,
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
            reused: Cell::new(false),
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
        let pieces = contents(self.0.message, 0..into.len());
        into.chunks_mut(PERIOD).zip(pieces).for_each(|(out, piece)| out.copy_from_slice(piece));
    }

    /// Only final bytes may be written, because a GPU may read them before the request is done.
    fn write(&self, offset: usize, bytes: &[u8]) {
        let message = self.0.message;
        let right = || contents(message, offset..offset + bytes.len());
        if !bytes.chunks(PERIOD).eq(right()) {
            let explained = |(&got, &right)| got == OVERWRITTEN || got == right;
            assert!(
                bytes.iter().zip(right().flatten()).all(explained),
                "message {message} was given a wrong byte"
            );
            self.0.spoiled.set(true);
        }
        self.place(offset, message, offset..offset + bytes.len());
    }

    /// Half of the messages of random size, and none of a benchmark's.
    fn is_polled(&self) -> bool {
        self.0.expected % 2 == 1
    }
}
