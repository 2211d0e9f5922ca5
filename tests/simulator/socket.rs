//! A model of NCCL's own Socket transport, to run beside Braid.
//!
//! A comm moves one message at a time. Its size goes on a control socket. Its bytes follow there, or
//! are cut into equal parts for the data sockets in turn. A send is done when the kernel has it.

use std::collections::VecDeque;
use std::ops::Range;

use nccl_net_braid::protocol::{Failure, Region, Time};

use crate::caller::Requests;
use crate::memory::Buffer;
use crate::net::{Kernel, SocketOptions};
use crate::stream::{Source, Stream};

pub const OPTIONS: SocketOptions = SocketOptions { spins: true, ..SocketOptions::LINUX };
/// `NCCL_SOCKET_MIN_TASKSIZE`.
const LEAST_PART: usize = 64 << 10;
const SIZE_BYTES: usize = size_of::<u32>();

pub struct SocketEnd {
    /// The control socket, then the data sockets.
    connections: Range<usize>,
    side: usize,
    connected: bool,
    pending: VecDeque<Buffer>,
    /// Of each message that has been begun.
    sizes: Vec<usize>,
    done: usize,
    /// What the sender has yet to write of the oldest message's size.
    header: Option<Stream>,
    /// What is left of that message, by connection.
    parts: Vec<(usize, Range<usize>)>,
    parts_made: usize,
}

impl SocketEnd {
    pub fn new(connections: Range<usize>, side: usize) -> Self {
        Self {
            connections,
            side,
            connected: false,
            pending: VecDeque::new(),
            sizes: Vec::new(),
            done: 0,
            header: None,
            parts: Vec::new(),
            parts_made: 0,
        }
    }

    /// Returns whether a request was completed.
    pub fn progress(&mut self, kernel: &mut Kernel) -> bool {
        let side = self.side;
        self.connected = self.connected
            || side == 1
            || self.connections.clone().all(|it| kernel.connections[it].sockets[side].connected);
        let Some(buffer) = self.pending.front().cloned() else { return false };
        if self.sizes.len() == self.done {
            let Some(size) = self.exchange_size(&buffer, kernel) else { return false };
            self.cut(size);
        }
        self.parts.retain_mut(|(connection, bytes)| {
            if side == 0 {
                let mut stream = Stream::default();
                stream.push(Source::Copied(buffer.0.message), bytes.clone());
                kernel.write(*connection, side, &mut stream);
                bytes.start = bytes.end - stream.len;
            } else if kernel.readable(*connection, side) > 0 {
                let stream = kernel.read(*connection, side, bytes.len());
                let count = stream.len;
                stream.store(&buffer, bytes.start);
                bytes.start += count;
            }
            bytes.start < bytes.end
        });
        if self.parts.is_empty() {
            self.pending.pop_front();
            self.done += 1;
        }
        self.parts.is_empty()
    }

    fn exchange_size(&mut self, buffer: &Buffer, kernel: &mut Kernel) -> Option<usize> {
        let control = self.connections.start;
        if self.side == 1 {
            let size =
                (kernel.readable(control, 1) >= SIZE_BYTES).then(|| kernel.read(control, 1, SIZE_BYTES))?;
            return Some(u32::from_le_bytes(size.to_array()?) as usize);
        }
        let header = self.header.get_or_insert_with(|| {
            let mut header = Stream::default();
            header.push_bytes(&(buffer.size() as u32).to_le_bytes());
            header
        });
        kernel.write(control, 0, header);
        self.header.take_if(|header| header.len == 0).map(|_| buffer.size())
    }

    fn cut(&mut self, size: usize) {
        self.sizes.push(size);
        let data_sockets = self.connections.len() - 1;
        let part = size.div_ceil(data_sockets.max(1)).max(LEAST_PART);
        for start in (0..size).step_by(part) {
            let index = self.parts_made.checked_rem(data_sockets).map_or(0, |index| 1 + index);
            self.parts.push((self.connections.start + index, start..size.min(start + part)));
            self.parts_made += 1;
        }
    }
}

impl Requests for SocketEnd {
    fn is_connected(&self) -> bool {
        self.connected
    }

    fn post(&mut self, buffer: Buffer, _: Time) -> u64 {
        self.pending.push_back(buffer);
        (self.done + self.pending.len() - 1) as u64
    }

    fn done(&self) -> u64 {
        self.done as u64
    }

    fn received_size(&self, number: u64) -> Option<usize> {
        self.sizes.get(number as usize).copied()
    }

    /// Only its speed is modelled: on a broken connection it waits for ever.
    fn failure(&self) -> Option<Failure> {
        None
    }

    fn close(&mut self, _: Time) {
        self.pending.clear();
    }

    fn give_back(&self, buffers: &mut VecDeque<Buffer>) {
        buffers.clear();
    }
}
