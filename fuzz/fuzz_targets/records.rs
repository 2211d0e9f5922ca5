//! Any frame opens to what was sealed, and an encrypted one opens to nothing once it is altered.
#![no_main]

use nccl_net_braid::protocol::wire::frame::FIELD_BYTES;
use nccl_net_braid::protocol::wire::record::Records;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[kind, at, change], rest)) = input.split_first_chunk() else { return };
    let Some((fields, payload)) = rest.split_first_chunk::<FIELD_BYTES>() else { return };
    let mut records = if kind & 1 == 0 { Records::clear(true) } else { Records::encrypted(&[kind; _]) };
    records.next_frame();
    let mut sealed = payload.to_vec();
    let header = records.seal_header(fields, records.seal_payload(&mut sealed));
    let mut frame = [&header[..records.header_bytes()], &sealed].concat();
    let at = usize::from(at) % frame.len();
    frame[at] ^= change;
    let (header, body) = frame.split_at_mut(records.header_bytes());
    let opened = records.open_header(header).filter(|&(_, check)| records.open_payload(body, check));
    match opened {
        Some((read, _)) if change == 0 => assert!(read == *fields && body == payload),
        // A checksum of 32 bits has collisions, which a fuzzer may find.
        Some(_) => assert!(!records.is_encrypted()),
        None => assert_ne!(change, 0),
    }
});
