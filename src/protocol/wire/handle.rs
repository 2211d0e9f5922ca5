//! The 128 bytes by which NCCL introduces a receiver to its sender.
//!
//! The magic, the version and the way to the host name are the same in every version, so that ranks
//! which cannot talk can still name each other.

use std::net::{IpAddr, SocketAddr};

use super::record::Protection;
use super::{MAGIC, VERSION};

pub const HANDLE_BYTES: usize = 128;
/// NCCL fuses at most this many devices.
pub const MAX_RAILS: usize = 8;

/// Where the addresses start: after magic, versions, protection, token and their count.
const ADDRESSES_AT: usize = 25;

/// The secret that admits a flow to its comm. It never travels on one.
pub type Token = [u8; 16];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    pub token: Token,
    /// The least that the writer accepts.
    pub protection: Protection,
    /// The writer's listeners, one for each of its interfaces; never empty.
    pub addresses: Vec<SocketAddr>,
    /// The writer's host name, for messages only.
    pub host: String,
    /// `NCCL_BRAID_LATENCY_US`, on which all ranks must agree.
    pub latency_us: u32,
    /// More of the writer's listeners, which are not rails: they are tried if those cannot be reached.
    pub further: Vec<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HandleError {
    Foreign,
    OtherVersion { version: u8, host: String },
    Malformed,
}

impl Handle {
    /// Addresses that do not fit (beyond five of IPv6) are left out, and the host name is cut.
    /// Further addresses take only the room that it leaves.
    pub fn encode(&self) -> [u8; HANDLE_BYTES] {
        let room = HANDLE_BYTES - 1 - size_of_val(&self.latency_us);
        let mut out = Vec::with_capacity(2 * HANDLE_BYTES);
        out.extend(MAGIC);
        out.extend([VERSION, VERSION, self.protection as u8, 0]);
        out.extend(self.token);
        out.push(0);
        for &address in self.addresses.iter().take(MAX_RAILS) {
            if !push_address(&mut out, address, room) {
                break;
            }
            out[ADDRESSES_AT - 1] += 1;
        }
        out.extend(self.host.bytes());
        out.truncate(room);
        out.push(0);
        out.extend(self.latency_us.to_le_bytes());
        for &address in &self.further {
            push_address(&mut out, address, HANDLE_BYTES);
        }
        std::array::from_fn(|at| out.get(at).copied().unwrap_or(0))
    }

    pub fn decode(bytes: &[u8; HANDLE_BYTES]) -> Result<Self, HandleError> {
        let mut rest = &bytes[..];
        if take(&mut rest)? != MAGIC {
            return Err(HandleError::Foreign);
        }
        let [version, _, protection, _] = take(&mut rest)?;
        let token = take(&mut rest)?;
        let [count] = take(&mut rest)?;
        if !(1..=MAX_RAILS).contains(&count.into()) {
            return Err(HandleError::Malformed);
        }
        let addresses = (0..count).map(|_| take_address(&mut rest)).collect::<Result<_, _>>()?;
        let host: String =
            rest.iter().take_while(|&&byte| byte != 0).map(|&byte| host_character(byte)).collect();
        if version != VERSION {
            return Err(HandleError::OtherVersion { version, host });
        }
        rest = rest.get(host.len() + 1..).unwrap_or_default();
        let latency_us = u32::from_le_bytes(take(&mut rest)?);
        let further = std::iter::from_fn(|| take_address(&mut rest).ok()).collect();
        let protection = Protection::from_byte(protection).ok_or(HandleError::Malformed)?;
        Ok(Self { token, protection, addresses, host, latency_us, further })
    }
}

/// Returns whether it fitted.
fn push_address(out: &mut Vec<u8>, address: SocketAddr, room: usize) -> bool {
    let before = out.len();
    match address.ip() {
        IpAddr::V4(ip) => out.extend([4].iter().chain(&ip.octets())),
        IpAddr::V6(ip) => out.extend([6].iter().chain(&ip.octets())),
    }
    out.extend(address.port().to_le_bytes());
    let fits = out.len() <= room;
    out.truncate(if fits { room } else { before });
    fits
}

/// A peer's name goes into logs and labels, so only the characters of a host name pass.
fn host_character(byte: u8) -> char {
    if byte.is_ascii_alphanumeric() || b"-._".contains(&byte) { byte.into() } else { '?' }
}

fn take<const N: usize>(rest: &mut &[u8]) -> Result<[u8; N], HandleError> {
    let (head, tail) = rest.split_first_chunk().ok_or(HandleError::Malformed)?;
    *rest = tail;
    Ok(*head)
}

fn take_address(rest: &mut &[u8]) -> Result<SocketAddr, HandleError> {
    let ip = match take(rest)? {
        [4] => IpAddr::from(take::<4>(rest)?),
        [6] => IpAddr::from(take::<16>(rest)?),
        _ => return Err(HandleError::Malformed),
    };
    Ok(SocketAddr::new(ip, u16::from_le_bytes(take(rest)?)))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn handle(addresses: &[&str], host: &str) -> Handle {
        Handle {
            token: [7; 16],
            protection: Protection::Checksum,
            addresses: addresses.iter().map(|text| text.parse().unwrap()).collect(),
            host: host.into(),
            latency_us: 9,
            further: Vec::new(),
        }
    }

    #[test]
    fn the_layout_is_fixed() {
        let bytes = handle(&["127.0.0.1:258"], "node").encode();
        let expected =
            [&b"BRAD\x02\x02\x01\0"[..], &[7; 16], b"\x01\x04\x7f\0\0\x01\x02\x01node\0\x09\0\0\0"].concat();
        assert_eq!(bytes[..expected.len()], expected);
    }

    #[test]
    fn both_families_survive_the_round_trip() {
        let handle = handle(&["127.0.0.1:1", "[::1]:65535"], "gpu-7.cluster");
        assert_eq!(Handle::decode(&handle.encode()), Ok(handle));
    }

    #[test]
    fn what_does_not_fit_is_left_out() {
        let decoded = Handle::decode(&handle(&["[::1]:9"; 8], "a-very-long-host-name").encode()).unwrap();
        assert_eq!((decoded.addresses.len(), decoded.host.as_str(), decoded.latency_us), (5, "a-v", 9));
    }

    #[test]
    fn further_addresses_take_only_spare_room() {
        let further = ["192.0.2.1:1", "[::2]:2", "192.0.2.3:3"].map(|it| it.parse().unwrap());
        for (name_bytes, kept) in [(5, &[0, 1, 2][..]), (70, &[0, 2]), (91, &[])] {
            let handle =
                Handle { further: further.into(), ..handle(&["127.0.0.1:1"], &"n".repeat(name_bytes)) };
            let expected = Handle { further: kept.iter().map(|&at| further[at]).collect(), ..handle.clone() };
            assert_eq!(Handle::decode(&handle.encode()), Ok(expected));
        }
    }

    #[test]
    fn a_host_name_cannot_forge_a_log_line() {
        assert_eq!(Handle::decode(&handle(&["[::1]:9"], "a\n%s\"b").encode()).unwrap().host, "a??s?b");
    }

    #[test]
    fn another_version_is_named_with_its_host() {
        for version in [VERSION - 1, VERSION + 1] {
            let mut bytes = handle(&["[::1]:9"], "gpu-7").encode();
            bytes[4..6].fill(version);
            assert_eq!(
                Handle::decode(&bytes),
                Err(HandleError::OtherVersion { version, host: "gpu-7".into() })
            );
        }
        assert_eq!(Handle::decode(&[0; HANDLE_BYTES]), Err(HandleError::Foreign));
    }
}
