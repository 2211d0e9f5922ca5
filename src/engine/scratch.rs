//! What a thread needs while it runs flows.

use braid_codec::Codec;

use super::driver::{Driver, Kind};
use crate::protocol::STAGING_BYTES;

pub(super) struct Scratch {
    pub staging: Box<[u8]>,
    pub codec: Codec,
    pub driver: Driver,
    /// The comm, by its address, on which NCCL has made the call that this thread is in; or 0.
    pub called_on: usize,
    /// The thread empties the callers' queue before it leaves, so it need wake no other for that.
    pub serves_callers: bool,
}

impl Scratch {
    pub fn new(kind: Kind, serves_callers: bool) -> Self {
        let staging = vec![0; STAGING_BYTES].into();
        Self { staging, codec: Codec::default(), driver: Driver::new(kind), called_on: 0, serves_callers }
    }
}
