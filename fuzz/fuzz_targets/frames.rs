//! Any frames on any flows, between any calls: no panic, and no access outside a buffer.
#![no_main]

use std::time::Duration;

use braid_fuzz::Harness;
use nccl_net_braid::protocol::Role;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&kind, mut input)) = input.split_first() else { return };
    let role = if kind & 1 == 0 { Role::Sender } else { Role::Receiver };
    let mut end = Harness::new(role);
    end.accept(0);
    while let Some((&[step, amount], rest)) = input.split_first_chunk() {
        let (which, amount) = (usize::from(step / 8), usize::from(amount));
        input = rest;
        match step % 8 {
            0 => end.post(amount << (which % 14)),
            1 => end.wait(Duration::from_micros((amount as u64) << (which % 16))),
            2 => end.accept(which),
            3 if amount == 0 => end.close(),
            3 => end.lose(which),
            4 => {
                let (bytes, rest) = input.split_at(amount.min(input.len()));
                end.feed(which, bytes);
                input = rest;
            }
            _ => {
                let Some((fields, rest)) = input.split_first_chunk() else { return };
                end.receive(which, fields);
                input = rest;
            }
        }
    }
});
