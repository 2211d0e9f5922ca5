//! Copies between a caller's buffer and a block, which a driver makes without holding the endpoint.

use std::sync::Arc;

use braid_codec::Codec;

use super::host::Region;
use super::pool::{Block, Pool};
use super::wire::frame::Chunk;

/// Its message is pinned until the outcome is handed back.
#[derive(Debug)]
pub enum CopyJob<R> {
    /// Keeps a send for replay, so that it can be done before it is acknowledged.
    Keep {
        message: u64,
        region: R,
    },
    Place(Placement<R>),
}

/// A chunk that has passed its check. If the block is the shorter, it is compressed.
#[derive(Debug)]
pub struct Placement<R> {
    pub(super) chunk: Chunk,
    pub(super) block: Block,
    pub(super) region: R,
}

#[derive(Debug)]
pub enum Copied {
    /// With no block if the pool is spent.
    Kept {
        message: u64,
        block: Option<Block>,
    },
    Placed(Chunk),
    Undecodable,
}

impl<R: Region> CopyJob<R> {
    pub fn run(self, pool: &Arc<Pool>, codec: &mut Codec) -> Copied {
        match self {
            Self::Keep { message, region } => {
                let mut block = pool.try_take(region.size());
                if let Some(block) = &mut block {
                    region.read(0..region.size(), |bytes| block.copy_from_slice(bytes));
                }
                Copied::Kept { message, block }
            }
            Self::Place(placement) => placement.run(pool, codec).map_or(Copied::Undecodable, Copied::Placed),
        }
    }
}

impl<R: Region> Placement<R> {
    fn run(self, pool: &Arc<Pool>, codec: &mut Codec) -> Option<Chunk> {
        let (Self { chunk, block, region }, bytes) = (&self, self.chunk.bytes());
        if block.len() == bytes.len() {
            region.write(bytes.start, block);
        } else if region.is_polled() {
            // The decoder stores in any order.
            let mut decoded = pool.take(bytes.len());
            codec.decode(block, &mut decoded).ok()?;
            region.write(bytes.start, &decoded);
        } else {
            region.modify(bytes, |place| codec.decode(block, place)).ok()?;
        }
        Some(*chunk)
    }
}
