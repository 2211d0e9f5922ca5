//! What crosses the network. Segments travel in bursts, as with TSO and GRO, but are lost one by one.

use nccl_net_braid::protocol::Time;

/// IPv4, and TCP with timestamps.
pub const HEADERS: usize = 52;
/// The most that segmentation offload takes at once.
pub const LARGEST: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Data {
    pub offset: usize,
    pub len: usize,
    /// Bytes transmitted before it, retransmissions included. It orders packets as RACK does.
    pub position: usize,
    pub sent_at: Time,
}

#[derive(Clone, Copy, Debug)]
pub struct Ack {
    /// Bytes that have arrived in order.
    pub arrived: usize,
    pub window_end: usize,
    /// The position at which the last packet to arrive ended.
    pub position: usize,
    /// When that packet was sent; `None` in a window update.
    pub echo: Option<Time>,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Syn,
    SynAck,
    Data(Data),
    Ack(Ack),
}

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub connection: usize,
    /// The side that sent it.
    pub side: usize,
    pub kind: Kind,
}

impl Packet {
    pub fn payload(&self) -> usize {
        if let Kind::Data(data) = self.kind { data.len } else { 0 }
    }

    pub fn size(&self) -> usize {
        HEADERS + self.payload()
    }

    /// The whole segments that fit in `room` bytes, if any do.
    pub fn trim(mut self, room: usize, mss: usize) -> Option<Self> {
        match &mut self.kind {
            Kind::Data(data) if HEADERS + data.len > room => {
                data.len = room.saturating_sub(HEADERS) / mss * mss;
                (data.len > 0).then_some(self)
            }
            _ => (room >= HEADERS).then_some(self),
        }
    }

    /// What follows the first `count` bytes of payload, if anything does.
    pub fn skip(self, count: usize) -> Option<Self> {
        let Kind::Data(Data { offset, len, position, sent_at }) = self.kind else { return None };
        let len = len.checked_sub(count).filter(|&len| len > 0)?;
        let kind = Kind::Data(Data { offset: offset + count, len, position: position + count, sent_at });
        Some(Self { kind, ..self })
    }
}
