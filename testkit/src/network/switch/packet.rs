//! An IPv4 TCP packet as a tun device hands it over: after a virtio header, and with up to 64 KiB of
//! segments in one. Loss and full queues take single segments, so a packet can be cut.

/// The size of `virtio_net_hdr`, and the offsets of its `gso_type` and `gso_size`.
const VIRTIO_BYTES: usize = 10;
const GSO_TYPE: usize = 1;
const GSO_SIZE: usize = 4;
/// Offsets in a frame. The hosts send no IP options.
const IP: usize = VIRTIO_BYTES;
const IP_LENGTH: usize = IP + 2;
const IP_PROTOCOL: usize = IP + 9;
const IP_CHECKSUM: usize = IP + 10;
const IP_SOURCE: usize = IP + 12;
const TCP: usize = IP + 20;
const TCP_SEQUENCE: usize = TCP + 4;
const TCP_DATA_OFFSET: usize = TCP + 12;
const TCP_FLAGS: usize = TCP + 13;
const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
const FIN: u8 = 1;

/// The most that an IP packet holds, with room for the headers before it.
pub const LARGEST_FRAME: usize = 65536 + 128;

pub struct Packet(Vec<u8>);

impl Packet {
    /// None for all but TCP over IPv4.
    pub fn parse(frame: Vec<u8>) -> Option<Self> {
        let is_tcp = frame.len() > TCP_FLAGS
            && frame[IP] == IPV4_WITHOUT_OPTIONS
            && i32::from(frame[IP_PROTOCOL]) == libc::IPPROTO_TCP;
        is_tcp.then_some(Self(frame)).filter(|packet| packet.headers() <= packet.bytes())
    }

    pub fn frame(&self) -> &[u8] {
        &self.0
    }

    /// From the IP header on.
    pub fn bytes(&self) -> usize {
        self.0.len() - IP
    }

    /// Both addresses and both ports.
    pub fn flow(&self) -> [u8; 12] {
        self.field(IP_SOURCE)
    }

    /// The last byte of the destination's address.
    pub fn destination(&self) -> u8 {
        self.0[TCP - 1]
    }

    pub fn ports(&self) -> [u16; 2] {
        [TCP, TCP + 2].map(|at| u16::from_be_bytes(self.field(at)))
    }

    pub fn segments(&self) -> usize {
        self.segment_bytes().map_or(1, |bytes| (self.bytes() - self.headers()).div_ceil(bytes))
    }

    /// How many of its segments fit in `room` bytes.
    pub fn segments_within(&self, room: usize) -> usize {
        if room >= self.bytes() {
            return self.segments();
        }
        self.segment_bytes().map_or(0, |bytes| room.saturating_sub(self.headers()) / bytes)
    }

    /// Its first `count` segments.
    pub fn first(mut self, count: usize) -> Option<Self> {
        if count < self.segments() {
            let payload = self.segment_bytes().filter(|_| count > 0)? * count;
            self.0.truncate(IP + self.headers() + payload);
            self.0[TCP_FLAGS] &= !FIN;
            self.mend_headers();
        }
        Some(self)
    }

    /// A copy without its first `count` segments.
    pub fn after(&self, count: usize) -> Option<Self> {
        let skipped = self.segment_bytes().filter(|_| count < self.segments())? * count;
        let (headers, payload) = self.0.split_at(IP + self.headers());
        let mut rest = Self([headers, &payload[skipped..]].concat());
        rest.set(TCP_SEQUENCE, &self.sequence().wrapping_add(skipped as u32).to_be_bytes());
        rest.mend_headers();
        Some(rest)
    }

    fn sequence(&self) -> u32 {
        u32::from_be_bytes(self.field(TCP_SEQUENCE))
    }

    fn headers(&self) -> usize {
        TCP - IP + 4 * usize::from(self.0[TCP_DATA_OFFSET] >> 4)
    }

    /// None if it is a single segment.
    fn segment_bytes(&self) -> Option<usize> {
        (self.0[GSO_TYPE] != 0).then(|| u16::from_ne_bytes(self.field(GSO_SIZE)).into())
    }

    /// TCP's checksum needs no mending: it is offloaded, so the receiver does not check it.
    fn mend_headers(&mut self) {
        if self.segments() == 1 {
            self.0[GSO_TYPE] = 0;
        }
        self.set(IP_LENGTH, &(self.bytes() as u16).to_be_bytes());
        self.set(IP_CHECKSUM, &[0, 0]);
        self.set(IP_CHECKSUM, &self.ip_checksum().to_be_bytes());
    }

    /// RFC 1071. It is 0 over a header that holds its checksum.
    fn ip_checksum(&self) -> u16 {
        let words = (IP..TCP).step_by(2).map(|at| u16::from_be_bytes(self.field(at)));
        !words.fold(0, |sum: u16, word| {
            let (sum, carry) = sum.overflowing_add(word);
            sum + u16::from(carry)
        })
    }

    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[at + index])
    }

    fn set(&mut self, at: usize, bytes: &[u8]) {
        self.0[at..][..bytes.len()].copy_from_slice(bytes);
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub const SEGMENT: usize = 1000;
    pub const HEADERS: usize = 40;

    /// A packet to host 1 that ends its stream. Each segment is filled with its number.
    pub fn packet(port: u16, segments: u8) -> Packet {
        let payload = (0..segments).flat_map(|number| [number; SEGMENT]);
        let mut packet = Packet([0; IP + HEADERS].into_iter().chain(payload).collect());
        packet.set(GSO_TYPE, &[1]);
        packet.set(GSO_SIZE, &(SEGMENT as u16).to_ne_bytes());
        packet.set(IP, &[IPV4_WITHOUT_OPTIONS]);
        packet.set(IP_PROTOCOL, &[libc::IPPROTO_TCP as u8]);
        packet.set(IP_SOURCE, &[10, 77, 0, 1, 10, 77, 0, 2]);
        packet.set(TCP, &port.to_be_bytes());
        packet.set(TCP_SEQUENCE, &u32::MAX.to_be_bytes());
        packet.set(TCP_DATA_OFFSET, &[5 << 4, FIN]);
        packet.mend_headers();
        Packet::parse(packet.0).unwrap()
    }

    #[test]
    fn both_sides_of_a_cut_are_sound_packets() {
        let whole = packet(1, 5);
        let (tail, head) = (whole.after(4).unwrap(), whole.first(2).unwrap());
        for (part, segments, sequence, last_byte, flags) in
            [(head, 2, u32::MAX, 1, 0), (tail, 1, 4 * SEGMENT as u32 - 1, 4, FIN)]
        {
            let length = usize::from(u16::from_be_bytes(part.field(IP_LENGTH)));
            assert_eq!((length, part.bytes()), (HEADERS + segments * SEGMENT, length));
            assert_eq!((part.sequence(), part.ip_checksum(), part.0[TCP_FLAGS]), (sequence, 0, flags));
            assert_eq!((part.0.last(), part.segment_bytes().is_some()), (Some(&last_byte), segments > 1));
        }
    }

    #[test]
    fn only_whole_segments_fit() {
        let three = packet(1, 3);
        let fitting = [0, HEADERS + SEGMENT - 1, HEADERS + SEGMENT, three.bytes() - 1, three.bytes()];
        assert_eq!(fitting.map(|room| three.segments_within(room)), [0, 0, 1, 2, 3]);
        assert!(three.after(3).is_none() && three.first(0).is_none() && packet(1, 1).first(0).is_none());
    }
}
