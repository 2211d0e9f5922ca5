//! Turns one of the protocol's plans into a transfer, and holds the memory that it needs.

use std::os::fd::RawFd;
use std::sync::LazyLock;

use crate::protocol::frame::{Frame, HEADER_BYTES};
use crate::protocol::{Batch, Part, ReadPlan, Region, STAGING_BYTES};
use crate::sys::buffer::Buffer;
use crate::sys::transfer::{Transfer, Verb, slice, slice_mut};

static INTACT_SEAL: LazyLock<[u8; HEADER_BYTES]> = LazyLock::new(|| Frame::Seal { intact: true }.encode());
static PADDING: [u8; Part::<Buffer>::MAX_PADDING] = [0; _];

/// Reused from one transfer to the next. Its bytes are on the heap, and stay put when it moves.
pub(super) struct Scratch {
    pub staging: Vec<u8>,
    pub batch: Batch<Buffer>,
}

impl Default for Scratch {
    fn default() -> Self {
        Self { staging: vec![0; STAGING_BYTES], batch: Batch::default() }
    }
}

fn is_payload_from(smallest: usize, part: &Part<Buffer>) -> bool {
    matches!(part, Part::Payload { region, .. } if region.size() >= smallest)
}

impl Scratch {
    pub fn read(&mut self, fd: RawFd, plan: &ReadPlan<Buffer>) -> Transfer {
        let mut transfer = Transfer::new(fd, Verb::Read);
        if let Some((buffer, bytes)) = &plan.direct {
            transfer.push(buffer.iovec(bytes));
        }
        transfer.push(slice_mut(&mut self.staging[..plan.staging]));
        transfer
    }

    /// Whether the batch has payload of a message of at least this size.
    pub fn has_payload_from(&self, smallest: usize) -> bool {
        self.batch.parts().iter().any(|part| is_payload_from(smallest, part))
    }

    /// Messages from `zero_copy_from` bytes up are not copied. The kernel reads such a write long
    /// after the call, so it holds one payload alone: a header's memory is reused at once.
    pub fn write(&mut self, fd: RawFd, zero_copy_from: usize) -> Transfer {
        let (verb, count) =
            match self.batch.parts().iter().position(|part| is_payload_from(zero_copy_from, part)) {
                None => (Verb::Write, self.batch.parts().len()),
                Some(0) => {
                    self.batch.mark_zero_copied();
                    (Verb::WriteZeroCopy, 1)
                }
                Some(before) => (Verb::WriteMore, before),
            };
        let mut transfer = Transfer::new(fd, verb);
        for part in &self.batch.parts()[..count] {
            transfer.push(match part {
                Part::Inline(bytes) => slice(&self.batch.inline()[bytes.clone()]),
                Part::Payload { region, bytes, .. } => region.iovec(bytes),
                Part::Seal { bytes, .. } => slice(&INTACT_SEAL[bytes.clone()]),
                Part::Padding(len) => slice(&PADDING[..*len]),
            });
        }
        transfer
    }
}
