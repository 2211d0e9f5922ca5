//! Asks the kernel how it would reach an address, as `ip route get` does.

use std::io::{self, Read};
use std::net::IpAddr;

use socket2::{Domain, Protocol, Socket, Type};

/// `nlmsghdr` and `rtmsg`, after which the attributes follow.
const HEADER_BYTES: usize = 16;
const ATTRIBUTES_AT: usize = HEADER_BYTES + 12;
const ROUTE_TYPE_AT: usize = HEADER_BYTES + 7;
/// Asks for the table's own entry. Without it, any address counts as on the link of a given device.
const RTM_F_FIB_MATCH: u32 = 0x2000;
/// A gateway of another family.
const RTA_VIA: u16 = 18;
/// One route with all its attributes is a few hundred bytes.
const ANSWER_BYTES: usize = 4096;

/// What a socket is bound to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    Any,
    Address(IpAddr),
    Device(u32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct NextHop {
    /// The index of the interface that packets leave by.
    pub device: u32,
    pub has_gateway: bool,
    /// The address is one of this host's.
    pub is_local: bool,
}

/// `Ok(None)` if there is no route, and an error if the kernel cannot be asked.
pub(crate) fn next_hop(to: IpAddr, from: Source) -> io::Result<Option<NextHop>> {
    let protocol = Protocol::from(libc::NETLINK_ROUTE);
    let socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM.nonblocking(), Some(protocol))?;
    // The kernel answers within this call.
    socket.send(&request(to, from))?;
    let mut answer = [0; ANSWER_BYTES];
    let length = (&socket).read(&mut answer)?;
    parse(&answer[..length]).unwrap_or_else(|| Err(io::ErrorKind::InvalidData.into()))
}

/// Whether IPv4 packets that arrive on a device are dropped unless the routes would answer them by it.
pub(crate) fn has_strict_filter(device: &str) -> bool {
    const STRICT: &str = "1";
    let mode = |name| {
        std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{name}/rp_filter")).unwrap_or_default()
    };
    mode("all").max(mode(device)).trim() == STRICT
}

fn request(to: IpAddr, from: Source) -> Vec<u8> {
    let octets = |address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let attribute = |kind: u16, value: &[u8]| {
        [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat()
    };
    let (family, bits) = if to.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
    let (source, source_bits, flags) = match from {
        Source::Any => (Vec::new(), 0, 0),
        Source::Address(address) => (attribute(libc::RTA_SRC, &octets(address)), bits, 0),
        Source::Device(index) => (attribute(libc::RTA_OIF, &index.to_ne_bytes()), 0, RTM_F_FIB_MATCH),
    };
    let route = [family as u8, bits, source_bits, 0, 0, 0, 0, 0];
    let body = [&route[..], &flags.to_ne_bytes(), &attribute(libc::RTA_DST, &octets(to)), &source].concat();
    let (length, flags) = ((HEADER_BYTES + body.len()) as u32, libc::NLM_F_REQUEST as u16);
    [&length.to_ne_bytes()[..], &libc::RTM_GETROUTE.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body]
        .concat()
}

fn parse(answer: &[u8]) -> Option<io::Result<Option<NextHop>>> {
    let short = |bytes: &[u8], at: usize| Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    if short(answer, 4)? != libc::RTM_NEWROUTE {
        let errno = i32::from_ne_bytes(*answer.get(HEADER_BYTES..)?.first_chunk()?).wrapping_neg();
        // The last two are the answers of `prohibit` and `blackhole` routes.
        let is_no_route =
            [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES, libc::EINVAL].contains(&errno);
        return Some(if is_no_route { Ok(None) } else { Err(io::Error::from_raw_os_error(errno)) });
    }
    let mut hop = NextHop { is_local: *answer.get(ROUTE_TYPE_AT)? == libc::RTN_LOCAL, ..NextHop::default() };
    let mut rest = answer.get(ATTRIBUTES_AT..)?;
    while let Some((length, kind)) = short(rest, 0).map(usize::from).zip(short(rest, 2)) {
        let value = rest.get(4..length)?;
        match kind {
            libc::RTA_OIF => hop.device = u32::from_ne_bytes(*value.first_chunk()?),
            libc::RTA_GATEWAY | libc::RTA_MULTIPATH | RTA_VIA => hop.has_gateway = true,
            _ => {}
        }
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    Some(Ok(Some(hop)))
}
