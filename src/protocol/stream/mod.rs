//! The bytes of one flow: frames are checked, encrypted and compressed here, by whichever thread has the
//! flow, and without the endpoint's lock.

mod reader;
mod writer;

use std::sync::Arc;

pub use reader::{ReadPlan, Reader, STAGING_BYTES, Target};
pub use writer::{MAX_PARTS, Part, Writer, Written};

use super::flow_id::FlowId;
use super::host::{Region, Time};
use super::pool::Pool;
use super::session::Endpoint;
use super::wire::handshake::{Greeting, Keys};

/// A comm's endpoint, as a flow reaches it.
pub trait SharedEndpoint<R> {
    /// Locks the endpoint, and gives the time. `None` if a panic has left it in doubt.
    fn with<T>(&mut self, change: impl FnOnce(&mut Endpoint<R>, Time) -> T) -> Option<T>;
    fn now(&self) -> Time;
    /// Whether no other flow is waiting for a thread.
    fn is_idle(&self) -> bool;
}

pub struct Stream<R> {
    pub reader: Reader<R>,
    pub writer: Writer<R>,
}

impl<R: Region> Stream<R> {
    /// A flow that this end dialled. It writes `hello`, and reads the welcome.
    pub fn dialled(id: FlowId, hello: &[u8], greeting: Greeting, pool: &Arc<Pool>) -> Self {
        Self { reader: Reader::greeting(id, greeting, pool), writer: Writer::new(id, hello, None, pool) }
    }

    /// A flow that the peer dialled, and whose hello has been read. It first writes `welcome`.
    pub fn accepted(id: FlowId, welcome: &[u8], keys: Keys, pool: &Arc<Pool>) -> Self {
        Self {
            reader: Reader::open(id, keys.reading, pool),
            writer: Writer::new(id, welcome, Some(keys.writing), pool),
        }
    }

    /// Ends the read that [`Reader::plan`] began. It brought `count` bytes, of which those beyond the
    /// plan's target are in `staging`.
    pub fn finish_read(
        &mut self,
        comm: &mut impl SharedEndpoint<R>,
        plan: ReadPlan,
        count: usize,
        staging: &[u8],
    ) {
        if let Some(records) = self.reader.finish(comm, plan, count, staging) {
            self.writer.open(records);
        }
    }
}
