//! Hellos and welcomes, made up or altered: no panic, and none but the genuine one admits a flow.
#![no_main]

use braid_fuzz::driver::{hello, secret};
use nccl_net_braid::protocol::Role;
use nccl_net_braid::protocol::wire::handshake::Hello;
use nccl_net_braid::protocol::wire::record::Protection;
use twox_hash::XxHash3_64;

/// Anyone can mend the checksum, so the fuzzer's changes must not stop there. Returns whether any were made.
fn alter(message: &mut [u8], changes: &[u8]) -> bool {
    let (body, sum) = message.split_last_chunk_mut::<4>().unwrap();
    body.iter_mut().zip(changes).for_each(|(byte, change)| *byte ^= change);
    *sum = (XxHash3_64::oneshot(body) as u32).to_le_bytes();
    changes.iter().take(body.len()).any(|&change| change != 0)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&kind, changes)) = input.split_first() else { return };
    let protection = if kind & 1 == 0 { Protection::Checksum } else { Protection::Encryption };
    let (mut bytes, greeting) = secret().greet(&hello(Role::Sender, protection, 0, 0)).unwrap();
    if kind & 2 == 0 {
        let is_altered = alter(&mut bytes, changes);
        assert_eq!(Hello::decode(&bytes).is_ok() && secret().admits(&bytes), !is_altered);
        // Noise reads it too, though a listener would have refused it by now.
        secret().welcome(&bytes, protection, 0);
    } else {
        let (mut welcome, _) = secret().welcome(&bytes, protection, 0).unwrap();
        let is_altered = alter(&mut welcome, changes);
        assert_eq!(matches!(greeting.finish(&welcome), Ok((_, Some(_)))), !is_altered);
    }
});
