//! A listener's answer, in any pieces: only a welcome connects.
#![no_main]

use std::time::Duration;

use braid_fuzz::Harness;
use nccl_net_braid::protocol::frame::Welcome;
use nccl_net_braid::protocol::{Features, Role};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&piece, answer)) = input.split_first() else { return };
    let mut sender = Harness::new(Role::Sender, Features::ALL);
    sender.wait(Duration::ZERO);
    let welcome = answer.first_chunk();
    welcome
        .iter()
        .flat_map(|bytes: &&[u8; 32]| bytes.chunks(usize::from(piece) + 1))
        .for_each(|bytes| sender.feed(0, bytes));
    let admitted = matches!(welcome.and_then(Welcome::decode), Some(Welcome::Admitted { .. }));
    assert_eq!(sender.endpoint().is_connected(), admitted);
    sender.post(1 << 20);
    sender.feed(0, answer.get(32..).unwrap_or_default());
    sender.wait(Duration::from_secs(1));
});
