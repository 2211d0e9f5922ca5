//! The bytes on the wire, which `docs/wire.md` lays out.

pub mod frame;
pub mod handle;
pub mod handshake;
pub mod record;

/// Both ends of a comm must speak this version.
pub const VERSION: u8 = 2;
/// Begins a handle, a hello and a welcome.
pub const MAGIC: [u8; 4] = *b"BRAD";

/// Writes a field of a fixed layout.
fn put(bytes: &mut [u8], at: usize, field: &[u8]) {
    bytes[at..at + field.len()].copy_from_slice(field);
}

fn get<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}
