//! A card, as a handle and as a dialer's first bytes: whatever is accepted is canonical and tame.
#![no_main]

use nccl_net_braid::protocol::card::{CARD_BYTES, Card};

libfuzzer_sys::fuzz_target!(|bytes: [u8; CARD_BYTES]| {
    if let Ok(card) = Card::decode(&bytes) {
        assert!(!card.addresses.is_empty() && card.host.bytes().all(|byte| byte.is_ascii_graphic()));
        assert_eq!(Card::decode(&card.encode()), Ok(card));
    }
});
