//! Optional features of the wire protocol.
//!
//! A welcome lists those that its writer understands, and each of a sender's frames says which of
//! them it uses. Both fields lie in bytes that release 0.1.0 writes as 0 and ignores.

use super::limits::HEADER_BYTES;

const OFFERED_AT: usize = 12;
const USED_AT: usize = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(u16);

impl Features {
    pub const NONE: Self = Self(0);
    /// A message of any size may leave before its receive is posted.
    pub const AHEAD_OF_CREDIT: Self = Self(1);
    /// No seal follows a chunk. The sender keeps its bytes right for as long as they can arrive.
    pub const NO_SEALS: Self = Self(2);
    pub const ALL: Self = Self(Self::AHEAD_OF_CREDIT.0 | Self::NO_SEALS.0);

    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Those of `self` that a welcome offers too.
    pub(super) fn agreed_with(self, welcome: &[u8; HEADER_BYTES]) -> Self {
        Self(self.0 & Self::read(welcome, OFFERED_AT).0)
    }

    pub(super) fn offer_in(self, welcome: [u8; HEADER_BYTES]) -> [u8; HEADER_BYTES] {
        self.write(welcome, OFFERED_AT)
    }

    pub(super) fn used_in(header: &[u8; HEADER_BYTES]) -> Self {
        Self::read(header, USED_AT)
    }

    pub(super) fn use_in(self, header: [u8; HEADER_BYTES]) -> [u8; HEADER_BYTES] {
        self.write(header, USED_AT)
    }

    fn read(header: &[u8; HEADER_BYTES], at: usize) -> Self {
        Self(u16::from_le_bytes([header[at], header[at + 1]]))
    }

    fn write(self, mut header: [u8; HEADER_BYTES], at: usize) -> [u8; HEADER_BYTES] {
        header[at..at + 2].copy_from_slice(&self.0.to_le_bytes());
        header
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::frame::{Frame, Welcome};

    #[test]
    fn only_what_both_ends_know_is_agreed() {
        let plain = Welcome::Admitted { queue: u32::MAX }.encode();
        assert_eq!(Features::ALL.agreed_with(&plain), Features::NONE);
        assert_eq!(Features::ALL.agreed_with(&Features(0xfffe).offer_in(plain)), Features::NO_SEALS);
        assert_eq!(Features::NONE.agreed_with(&Features::ALL.offer_in(plain)), Features::NONE);
    }

    #[test]
    fn the_layout_is_fixed_and_disturbs_no_other_field() {
        let (welcome, probe) = (Welcome::Admitted { queue: 5 }, Frame::Probe { filler: 9 });
        let (offer, used) = (Features::ALL.offer_in(welcome.encode()), Features::ALL.use_in(probe.encode()));
        assert_eq!((&offer[12..14], &used[2..4]), (&[3, 0][..], &[3, 0][..]));
        assert_eq!((Welcome::decode(&offer), Frame::decode(&used)), (Some(welcome), Ok(probe)));
    }
}
