//! The record layer: what protects one direction of a flow against damage, and if wanted against people.
//!
//! A header carries its payload's check, and has one of its own that covers the frame's number in the
//! flow. So no field is used before it is verified, and a frame is good in one place only.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, MAX_TAG_LEN, Nonce, UnboundKey};

use super::frame::FIELD_BYTES;
use super::{get, put};
use crate::checksum::checksum;
use crate::protocol::limits::MAX_CHUNK;

/// In clear. It keeps payloads aligned in the stream, which some processors copy twice as fast.
pub const HEADER_BYTES: usize = 32;
pub const MAX_HEADER_BYTES: usize = 2 * HEADER_BYTES;
pub const KEY_BYTES: usize = 32;

const CHECKSUM_BYTES: usize = 4;
/// A key then has sealed at most 16 GiB, a twentieth of what TLS 1.3 allows AES-GCM.
const FRAMES_PER_KEY: u64 = 1 << 14;
const _: () = assert!(FRAMES_PER_KEY * MAX_CHUNK as u64 <= 16 << 30);

/// A payload's checksum, or its authentication tag.
pub type Check = [u8; MAX_TAG_LEN];

/// A comm has the stronger of the two that its ends ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protection {
    /// Only headers have a checksum.
    Headers,
    Checksum,
    Encryption,
}

impl Protection {
    pub(super) fn from_byte(byte: u8) -> Option<Self> {
        [Self::Headers, Self::Checksum, Self::Encryption].get(usize::from(byte)).copied()
    }
}

enum Mode {
    Clear { checks_payload: bool },
    Encrypted(Box<LessSafeKey>),
}

/// Each frame is begun with [`next_frame`](Self::next_frame), and then sealed or opened once.
pub struct Records {
    mode: Mode,
    /// The number of the current frame, from 1.
    frame: u64,
}

impl Records {
    pub fn clear(checks_payload: bool) -> Self {
        Self { mode: Mode::Clear { checks_payload }, frame: 0 }
    }

    pub fn encrypted(key: &[u8; KEY_BYTES]) -> Self {
        Self { mode: Mode::Encrypted(Box::new(cipher(key))), frame: 0 }
    }

    pub fn is_encrypted(&self) -> bool {
        matches!(self.mode, Mode::Encrypted(_))
    }

    pub fn checks_payload(&self) -> bool {
        !matches!(self.mode, Mode::Clear { checks_payload: false })
    }

    pub fn header_bytes(&self) -> usize {
        if self.is_encrypted() { MAX_HEADER_BYTES } else { HEADER_BYTES }
    }

    pub fn has_begun(&self) -> bool {
        self.frame > 0
    }

    pub fn next_frame(&mut self) {
        self.frame += 1;
        if let Mode::Encrypted(key) = &mut self.mode
            && self.frame.is_multiple_of(FRAMES_PER_KEY)
        {
            // Noise's REKEY.
            let mut next = [0; KEY_BYTES];
            seal(key, u64::MAX, &mut next);
            **key = cipher(&next);
        }
    }

    /// The check of a payload that travels in clear.
    pub fn checksum(payload: &[u8]) -> Check {
        let mut check = Check::default();
        put(&mut check, 0, &checksum(payload));
        check
    }

    /// Encrypts a payload where it lies, if the flow is encrypted.
    pub fn seal_payload(&self, payload: &mut [u8]) -> Check {
        match &self.mode {
            Mode::Clear { checks_payload: false } => Check::default(),
            Mode::Clear { checks_payload: true } => Self::checksum(payload),
            Mode::Encrypted(key) => seal(key, 2 * self.frame + 1, payload),
        }
    }

    /// Returns whether a payload is intact, and decrypts it where it lies.
    pub fn open_payload(&self, payload: &mut [u8], check: Check) -> bool {
        match &self.mode {
            Mode::Clear { checks_payload } => !checks_payload || Self::checksum(payload) == check,
            Mode::Encrypted(key) => open(key, 2 * self.frame + 1, payload, check),
        }
    }

    /// The header is the first [`header_bytes`](Self::header_bytes) of the result.
    pub fn seal_header(&self, fields: &[u8; FIELD_BYTES], check: Check) -> [u8; MAX_HEADER_BYTES] {
        let mut header = [0; MAX_HEADER_BYTES];
        put(&mut header, 0, fields);
        put(&mut header, FIELD_BYTES, &check);
        if let Mode::Encrypted(key) = &self.mode {
            let (body, tag) = header.split_at_mut(MAX_HEADER_BYTES - MAX_TAG_LEN);
            tag.copy_from_slice(&seal(key, 2 * self.frame, body));
        } else {
            let sum = self.header_checksum(&header);
            put(&mut header, HEADER_BYTES - CHECKSUM_BYTES, &sum);
        }
        header
    }

    /// A header's fields and its payload's check; `None` if it is damaged.
    pub fn open_header(&self, header: &[u8]) -> Option<([u8; FIELD_BYTES], Check)> {
        if let Mode::Encrypted(key) = &self.mode {
            let mut body: [u8; MAX_HEADER_BYTES - MAX_TAG_LEN] = get(header, 0);
            let tag = get(header, body.len());
            return open(key, 2 * self.frame, &mut body, tag)
                .then(|| (get(&body, 0), get(&body, FIELD_BYTES)));
        }
        let mut check = Check::default();
        put(&mut check, 0, &header[FIELD_BYTES..][..CHECKSUM_BYTES]);
        let is_intact = self.header_checksum(header) == get(header, HEADER_BYTES - CHECKSUM_BYTES);
        is_intact.then(|| (get(header, 0), check))
    }

    fn header_checksum(&self, header: &[u8]) -> [u8; CHECKSUM_BYTES] {
        let mut covered: [u8; HEADER_BYTES] = get(header, 0);
        put(&mut covered, HEADER_BYTES - CHECKSUM_BYTES, &(self.frame as u32).to_le_bytes());
        checksum(&covered)
    }
}

fn cipher(key: &[u8; KEY_BYTES]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("the key has the cipher's length"))
}

/// As Noise encodes a counter for AES-GCM.
fn nonce(counter: u64) -> Nonce {
    let mut nonce = [0; _];
    put(&mut nonce, 4, &counter.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

fn seal(key: &LessSafeKey, counter: u64, bytes: &mut [u8]) -> Check {
    let tag = key.seal_in_place_separate_tag(nonce(counter), Aad::empty(), bytes);
    get(tag.expect("a chunk is far below the cipher's limit").as_ref(), 0)
}

fn open(key: &LessSafeKey, counter: u64, bytes: &mut [u8], tag: Check) -> bool {
    key.open_in_place_separate_tag(nonce(counter), Aad::empty(), tag.into(), bytes, 0..).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIELDS: [u8; FIELD_BYTES] = [7; _];

    fn modes() -> [Records; 2] {
        [Records::clear(true), Records::encrypted(&[1; _])]
    }

    /// The next frame, with a payload of distinct words.
    fn sealed(records: &mut Records) -> Vec<u8> {
        let mut payload: Vec<u8> = (0..=u8::MAX).collect();
        records.next_frame();
        let header = records.seal_header(&FIELDS, records.seal_payload(&mut payload));
        [&header[..records.header_bytes()], &payload].concat()
    }

    fn opens(records: &Records, mut frame: Vec<u8>) -> bool {
        let (header, payload) = frame.split_at_mut(records.header_bytes());
        let opened = records.open_header(header).filter(|&(_, check)| records.open_payload(payload, check));
        opened.is_some_and(|(fields, _)| fields == FIELDS && payload.iter().copied().eq(0..=u8::MAX))
    }

    fn is_refused(records: &Records, mut frame: Vec<u8>) -> bool {
        let (header, payload) = frame.split_at_mut(records.header_bytes());
        records.open_header(header).is_none_or(|(_, check)| !records.open_payload(payload, check))
    }

    #[test]
    fn every_flipped_bit_and_every_swap_of_words_is_caught() {
        for mut records in modes() {
            let frame = sealed(&mut records);
            assert!(opens(&records, frame.clone()));
            for bit in 0..8 * frame.len() {
                let mut damaged = frame.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert!(is_refused(&records, damaged), "bit {bit}");
            }
            // TCP's checksum misses these.
            let words = records.header_bytes() / 2..frame.len() / 2;
            for (first, second) in
                words.clone().flat_map(|it| (it + 1..words.end).map(move |other| (it, other)))
            {
                let mut damaged = frame.clone();
                damaged.as_chunks_mut::<2>().0.swap(first, second);
                assert!(is_refused(&records, damaged), "words {first} and {second}");
            }
        }
    }

    #[test]
    fn a_frame_is_good_in_its_own_place_only() {
        for mut records in modes() {
            let first = sealed(&mut records);
            assert_ne!(sealed(&mut records), first);
            assert!(is_refused(&records, first));
        }
    }

    #[test]
    fn the_key_changes_after_its_share_of_frames_at_both_ends() {
        let [mut sender, mut receiver, mut stale] = [(); 3].map(|()| Records::encrypted(&[1; _]));
        (sender.frame, receiver.frame, stale.frame) =
            (FRAMES_PER_KEY - 1, FRAMES_PER_KEY - 1, FRAMES_PER_KEY);
        let frame = sealed(&mut sender);
        receiver.next_frame();
        assert!(opens(&receiver, frame.clone()) && is_refused(&stale, frame));
    }
}
