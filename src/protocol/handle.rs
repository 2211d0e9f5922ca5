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
        let mut out = Vec::with_capacity(2 * HANDLE_BYTES);
        out.extend(MAGIC);
        out.extend([VERSION, OLDEST_VERSION, u8::from(self.role == Role::Receiver), self.rail]);
        out.extend(self.token);
        out.push(0);
        for address in self.addresses.iter().take(MAX_RAILS) {
            let before = out.len();
            match address.ip() {
                IpAddr::V4(ip) => out.extend([4].iter().chain(&ip.octets())),
                IpAddr::V6(ip) => out.extend([6].iter().chain(&ip.octets())),
            }
            out.extend(address.port().to_le_bytes());
            if out.len() > HANDLE_BYTES {
                out.truncate(before);
                break;
            }
            out[ADDRESSES_AT - 1] += 1;
        }
        out.extend(self.host.bytes());
        std::array::from_fn(|at| out.get(at).copied().unwrap_or(0))
    }

    pub fn decode(bytes: &[u8; HANDLE_BYTES]) -> Result<Self, HandleError> {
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
        let host = rest.iter().take_while(|&&byte| byte != 0).map(|&byte| host_character(byte)).collect();
        let role = if role == 1 { Role::Receiver } else { Role::Sender };
        Ok(Self { role, rail, token, addresses, host })
    }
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
