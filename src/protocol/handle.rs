//! The 128 bytes that introduce an endpoint: NCCL's handle, which also begins every flow.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

pub const HANDLE_BYTES: usize = 128;
pub const MAGIC: [u8; 4] = *b"BRAD";
/// The newest and the oldest version of the protocol that this build speaks.
pub const VERSION: u8 = 1;
pub const OLDEST_VERSION: u8 = 1;
/// NCCL fuses at most this many devices.
pub const MAX_RAILS: usize = 8;

/// Where the addresses start: after magic, versions, role, rail, token and their count.
const ADDRESSES_AT: usize = 25;

/// The secret that admits a flow to its comm.
pub type Token = [u8; 16];

/// Tells apart the comms of one listen; 0 if either end is of release 0.1.0.
pub type Nonce = u32;

/// What follows the host name, where release 0.1.0 does not look.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trailer {
    /// A sender draws it. In a listen's handle, any but 0 says that the receiver reads it.
    pub nonce: Nonce,
    /// More of the writer's listeners, which are not rails: they are tried if those cannot be reached.
    pub further: Vec<SocketAddr>,
}

/// Which way a comm carries messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Sender,
    Receiver,
}

impl Role {
    pub fn opposite(self) -> Self {
        match self {
            Self::Sender => Self::Receiver,
            Self::Receiver => Self::Sender,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    /// The role of the endpoint that wrote the handle.
    pub role: Role,
    /// The rail that a flow was dialled on; 0 in the one that NCCL carries.
    pub rail: u8,
    pub token: Token,
    /// The writer's listeners, one for each of its interfaces; never empty.
    pub addresses: Vec<SocketAddr>,
    /// The writer's host name, for messages only.
    pub host: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandleError {
    Foreign,
    Incompatible { oldest: u8, newest: u8 },
    Malformed,
}

impl fmt::Display for HandleError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign => {
                f.write_str("it was not made by Braid; every rank must load the same net plugin")
            }
            Self::Incompatible { oldest, newest } => write!(
                f,
                "it is incompatible: the peer speaks Braid protocol versions {oldest} to {newest}, \
                 and this rank {OLDEST_VERSION} to {VERSION}"
            ),
            Self::Malformed => f.write_str("it is damaged"),
        }
    }
}

impl Handle {
    /// Addresses that do not fit (beyond five of IPv6) are left out, and the host name is cut.
    pub fn encode(&self) -> [u8; HANDLE_BYTES] {
        pad(&self.encode_within(HANDLE_BYTES))
    }

    /// Further addresses take only the room that the host name leaves.
    pub fn encode_with(&self, trailer: &Trailer) -> [u8; HANDLE_BYTES] {
        let mut out = self.encode_within(HANDLE_BYTES - 1 - size_of::<Nonce>());
        out.push(0);
        out.extend(trailer.nonce.to_le_bytes());
        for &address in &trailer.further {
            push_address(&mut out, address, HANDLE_BYTES);
        }
        pad(&out)
    }

    fn encode_within(&self, room: usize) -> Vec<u8> {
        let mut out = Vec::with_capacity(2 * HANDLE_BYTES);
        out.extend(MAGIC);
        out.extend([VERSION, OLDEST_VERSION, u8::from(self.role == Role::Receiver), self.rail]);
        out.extend(self.token);
        out.push(0);
        let addresses = self.addresses.iter().take(MAX_RAILS);
        out[ADDRESSES_AT - 1] = addresses.take_while(|&&it| push_address(&mut out, it, room)).count() as u8;
        out.extend(self.host.bytes());
        out.truncate(room);
        out
    }

    pub fn decode(bytes: &[u8; HANDLE_BYTES]) -> Result<Self, HandleError> {
        Self::decode_with_trailer(bytes).map(|(handle, _)| handle)
    }

    pub fn decode_with_trailer(bytes: &[u8; HANDLE_BYTES]) -> Result<(Self, Trailer), HandleError> {
        let mut rest = &bytes[..];
        if take(&mut rest)? != MAGIC {
            return Err(HandleError::Foreign);
        }
        let [newest, oldest, role, rail] = take(&mut rest)?;
        if oldest > VERSION || newest < OLDEST_VERSION {
            return Err(HandleError::Incompatible { oldest, newest });
        }
        let token = take(&mut rest)?;
        let [count] = take(&mut rest)?;
        if role > 1 || usize::from(rail) >= MAX_RAILS || !(1..=MAX_RAILS).contains(&count.into()) {
            return Err(HandleError::Malformed);
        }
        let addresses = (0..count).map(|_| take_address(&mut rest)).collect::<Result<_, _>>()?;
        let host: String =
            rest.iter().take_while(|&&byte| byte != 0).map(|&byte| host_character(byte)).collect();
        let role = if role == 1 { Role::Receiver } else { Role::Sender };
        rest = rest.get(host.len() + 1..).unwrap_or_default();
        let nonce = take(&mut rest).map_or(0, Nonce::from_le_bytes);
        let further = std::iter::from_fn(|| take_address(&mut rest).ok()).collect();
        Ok((Self { role, rail, token, addresses, host }, Trailer { nonce, further }))
    }
}

fn pad(bytes: &[u8]) -> [u8; HANDLE_BYTES] {
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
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
mod tests {
    use super::*;

    fn handle(addresses: &[&str], host: &str) -> Handle {
        let addresses = addresses.iter().map(|text| text.parse().unwrap()).collect();
        Handle { role: Role::Receiver, rail: 2, token: [7; 16], addresses, host: host.into() }
    }

    #[test]
    fn version_1_layout_is_fixed() {
        let bytes = handle(&["127.0.0.1:258"], "node").encode();
        let expected =
            [&b"BRAD\x01\x01\x01\x02"[..], &[7; 16], b"\x01\x04\x7f\0\0\x01\x02\x01node\0"].concat();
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
        assert_eq!((decoded.addresses.len(), decoded.host.as_str()), (5, "a-very-l"));
    }

    #[test]
    fn a_trailer_is_invisible_to_the_last_release_and_takes_only_spare_room() {
        let further = ["192.0.2.1:1", "[::2]:2", "192.0.2.3:3"].map(|it| it.parse().unwrap());
        let trailer = Trailer { nonce: 9, further: further.into() };
        for (name_bytes, kept) in [(5, &[0, 1, 2][..]), (70, &[0, 2]), (91, &[])] {
            let handle = handle(&["127.0.0.1:1"], &"n".repeat(name_bytes));
            let expected = Trailer { nonce: 9, further: kept.iter().map(|&at| further[at]).collect() };
            assert_eq!(
                Handle::decode_with_trailer(&handle.encode_with(&trailer)),
                Ok((handle.clone(), expected))
            );
            assert_eq!(Handle::decode_with_trailer(&handle.encode()), Ok((handle, Trailer::default())));
        }
    }

    #[test]
    fn a_host_name_cannot_forge_a_log_line() {
        assert_eq!(Handle::decode(&handle(&["[::1]:9"], "a\n%s\"b").encode()).unwrap().host, "a??s?b");
    }

    #[test]
    fn versions_must_overlap() {
        let mut bytes = handle(&["[::1]:9"], "").encode();
        bytes[4] = VERSION + 1;
        assert!(Handle::decode(&bytes).is_ok());
        bytes[5] = VERSION + 1;
        let error = HandleError::Incompatible { oldest: VERSION + 1, newest: VERSION + 1 };
        assert_eq!(Handle::decode(&bytes), Err(error));
        assert_eq!(Handle::decode(&[0; HANDLE_BYTES]), Err(HandleError::Foreign));
    }
}
