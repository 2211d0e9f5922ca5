//! A handle, from NCCL or as a dialer's first bytes: whatever is accepted is canonical and tame.
#![no_main]

use nccl_net_braid::protocol::wire::handle::{HANDLE_BYTES, Handle};

libfuzzer_sys::fuzz_target!(|bytes: [u8; HANDLE_BYTES]| {
    if let Ok(handle) = Handle::decode(&bytes) {
        assert!(!handle.addresses.is_empty() && handle.host.bytes().all(|byte| byte.is_ascii_graphic()));
        assert_eq!(Handle::decode(&handle.encode()), Ok(handle));
    }
});
