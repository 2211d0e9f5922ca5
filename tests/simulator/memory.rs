//! Buffers that check every access. Their contents are a pattern, so large ones cost nothing until their
//! bytes are looked at.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::LazyLock;

use nccl_net_braid::protocol::Region;

use crate::random::Random;

/// What a buffer holds before it is written, and once its owner has it back.
pub const OVERWRITTEN: u8 = 0xDD;

/// Messages are stretches of one repeating pattern. Its length is prime, so no slip by whole
/// cells or by whole messages maps it onto itself.
const PERIOD: usize = 65_521;
const MESSAGE_SHIFT: usize = 7919;
/// Enough for a ring's message.
const PERIODS_KEPT: usize = 18;

/// The second half of a period compresses.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Random(0);
    let byte = |at| random.next() as u8 & if at < PERIOD / 2 { u8::MAX } else { 1 };
    (0..PERIOD).map(byte).collect::<Vec<_>>().repeat(PERIODS_KEPT)
});

/// These bytes of a message.
pub fn contents(message: u64, bytes: Range<usize>) -> Cow<'static, [u8]> {
    let rest = &PATTERN[(bytes.start + message as usize * MESSAGE_SHIFT) % PERIOD..];
    let repeated = || rest[..PERIOD].repeat(bytes.len().div_ceil(PERIOD))[..bytes.len()].to_vec().into();
    rest.get(..bytes.len()).map_or_else(repeated, Cow::from)
}

#[derive(Debug)]
enum Contents {
    /// These ranges hold their final bytes, and nothing else was written.
    Final(Vec<Range<usize>>),
    Bytes(Vec<u8>),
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
    received: RefCell<Contents>,
}

#[derive(Clone, Debug)]
pub struct Buffer(pub Rc<Memory>);

impl Buffer {
    pub fn new(message: u64, room: usize, expected: usize) -> Self {
        let (lent, reused, received) = (true.into(), false.into(), Contents::Final(Vec::new()).into());
        Self(Rc::new(Memory { message, room, expected, lent, reused, received }))
    }

    pub fn touch(&self) {
        assert!(self.0.lent.get(), "message {} was touched after it was given back", self.0.message);
    }

    /// Stores bytes that are known to be `bytes` of `message`.
    pub fn place(&self, offset: usize, message: u64, bytes: Range<usize>) {
        self.touch();
        assert_eq!((message, bytes.start), (self.0.message, offset), "bytes landed in the wrong place");
        assert!(bytes.end <= self.0.expected.min(self.0.room), "message {message} was written past its end");
        match &mut *self.0.received.borrow_mut() {
            Contents::Final(ranges) => ranges.push(bytes),
            Contents::Bytes(all) => all[bytes.clone()].copy_from_slice(&contents(message, bytes)),
        }
    }

    pub fn assert_whole(&self) {
        let Memory { message, expected, .. } = *self.0;
        match self.0.received.replace(Contents::Final(Vec::new())) {
            Contents::Bytes(all) => {
                assert!(all == *contents(message, 0..expected), "message {message} has a wrong byte")
            }
            Contents::Final(mut ranges) => {
                ranges.sort_by_key(|range| range.start);
                let covered =
                    ranges.iter().fold(0, |end, it| if it.start <= end { end.max(it.end) } else { end });
                assert_eq!(covered, expected, "message {message} has a hole");
            }
        }
    }
}

impl Region for Buffer {
    fn size(&self) -> usize {
        self.0.room
    }

    fn read<T>(&self, bytes: Range<usize>, read: impl FnOnce(&[u8]) -> T) -> T {
        self.touch();
        assert!(bytes.end <= self.0.room);
        read(&contents(self.0.message, bytes))
    }

    fn modify<T>(&self, bytes: Range<usize>, modify: impl FnOnce(&mut [u8]) -> T) -> T {
        self.touch();
        assert!(!self.is_polled(), "a buffer that a GPU polls was given bytes that may not be final");
        let mut all = match self.0.received.replace(Contents::Final(Vec::new())) {
            Contents::Bytes(all) => all,
            Contents::Final(ranges) => {
                let mut all = vec![OVERWRITTEN; self.0.expected.min(self.0.room)];
                ranges
                    .into_iter()
                    .for_each(|it| all[it.clone()].copy_from_slice(&contents(self.0.message, it)));
                all
            }
        };
        let result = modify(&mut all[bytes]);
        self.0.received.replace(Contents::Bytes(all));
        result
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        let range = offset..offset + bytes.len();
        if *bytes == *contents(self.0.message, range.clone()) {
            self.place(offset, self.0.message, range);
        } else {
            self.modify(range, |place| place.copy_from_slice(bytes));
        }
    }

    /// Half of the messages of random size, and none of a benchmark's.
    fn is_polled(&self) -> bool {
        self.0.expected % 2 == 1
    }
}
