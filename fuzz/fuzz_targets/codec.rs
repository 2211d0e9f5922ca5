//! A compressed chunk from a peer: the back ends agree on it, and nothing of an earlier chunk shows in the
//! result. The same bytes, taken as a chunk, survive a round trip, and then damage to their encoding.
#![no_main]

use std::sync::{LazyLock, Mutex};

use braid_codec::{Backend, Codec};

/// They are kept from run to run, so that their scratch memory is stale.
static CODECS: LazyLock<Mutex<[Codec; 2]>> =
    LazyLock::new(|| Mutex::new([Codec::new(), Codec::with_backend(Backend::PORTABLE)]));

fn decode([fast, portable]: &mut [Codec; 2], packed: &[u8], length: usize) -> Option<Vec<u8>> {
    let (mut first, mut second) = (vec![0; length], vec![0xff; length]);
    let result = fast.decode(packed, &mut first);
    assert_eq!(portable.decode(packed, &mut second), result);
    result.ok()?;
    assert!(first == second);
    Some(first)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[low, high, damage], bytes)) = bytes.split_first_chunk() else { return };
    let number = usize::from(u16::from_le_bytes([low, high]));
    let codecs = &mut CODECS.lock().unwrap();
    decode(codecs, bytes, number);

    // Only the fast one encodes, so the two have different bytes left in their scratch memory.
    let mut packed = vec![0; 2 * bytes.len() + 128];
    let Some(length) = codecs[0].encode(bytes, &mut packed) else {
        return assert!(bytes.len() > braid_codec::MAX_INPUT);
    };
    packed.truncate(length);
    assert!(decode(codecs, &packed, bytes.len()).as_deref() == Some(bytes));
    packed[number % length] ^= damage;
    decode(codecs, &packed, bytes.len());
});
