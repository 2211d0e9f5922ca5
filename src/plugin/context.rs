//! One communicator's use of the plugin, and its summary at the end.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::directory::Pairing;
use super::monitor;
use super::runtime::Runtime;
use crate::error::{Class, Result};
use crate::protocol::Endpoint;
use crate::protocol::wire::record::Protection;
use crate::sync::lock;
use crate::telemetry::log;
use crate::telemetry::stats::Counters;

/// How long `finalize` waits for peers to confirm the last messages, since the process may end
/// right after it. Only a peer that is paused or cut off takes more than a round trip.
pub(super) const FINALIZE_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Ledger {
    open: usize,
    closed: usize,
    sent: Counters,
    received: Counters,
}

pub(crate) struct Context {
    pub id: u64,
    pub runtime: Arc<Runtime>,
    /// NCCL's name for the communicator; `None` in ABIs that have one context for all.
    pub(super) communicator: Option<u64>,
    pub(super) traffic_class: Option<u8>,
    pub(super) protection: Protection,
    ledger: Mutex<Ledger>,
}

impl Context {
    pub(super) fn new(
        runtime: Arc<Runtime>,
        communicator: Option<u64>,
        traffic_class: Option<u8>,
        protection: Protection,
    ) -> Self {
        static ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: ID.fetch_add(1, Relaxed),
            runtime,
            communicator,
            traffic_class,
            protection,
            ledger: Mutex::default(),
        }
    }

    pub(super) fn check_process(&self) -> Result<()> {
        // Silent, since the logger's lock may have been held across the fork.
        if self.runtime.is_inherited() { Err(Class::Usage.silent()) } else { Ok(()) }
    }

    pub(super) fn handle_opened(&self) {
        lock(&self.ledger).open += 1;
    }

    pub(super) fn handle_closed(&self, pairing: &Pairing) {
        let mut ledger = lock(&self.ledger);
        let side = if pairing.connection.sends() { &mut ledger.sent } else { &mut ledger.received };
        *side += &monitor::counters(&pairing.connection);
        side.bytes += pairing.connection.inspect(Endpoint::unconfirmed_bytes).unwrap_or_default();
        (ledger.open, ledger.closed) = (ledger.open - 1, ledger.closed + 1);
        // Without `finalize`, the last close is the nearest thing to a communicator's end.
        if ledger.open == 0 && self.communicator.is_none() {
            self.summarize(&std::mem::take(&mut *ledger));
            drop(ledger);
            let is_sender = |it: &Pairing| it.terms.context == self.id && it.connection.sends();
            self.runtime.wait_until_settled(is_sender, FINALIZE_PATIENCE);
        }
    }

    pub(super) fn end(&self) {
        self.runtime.directory.abandon(self.id);
        self.summarize(&lock(&self.ledger));
    }

    fn summarize(&self, Ledger { closed, sent, received, .. }: &Ledger) {
        let name = self.communicator.map_or("all communicators".into(), |id| format!("communicator {id:#x}"));
        log::info(&format!(
            "{name} ended: {closed} comms, sent {} bytes, received {} bytes, resent {} bytes, replaced {} flows, \
             waited {:.3} s on the network and {:.3} s on peers, saved {} bytes by compression, met {} damaged frames",
            sent.bytes,
            received.bytes,
            sent.resent_bytes,
            sent.replacements,
            (sent.network_wait_us + received.network_wait_us) as f64 / 1e6,
            (sent.peer_wait_us + received.peer_wait_us) as f64 / 1e6,
            sent.saved_bytes,
            sent.damaged_frames + received.damaged_frames,
        ));
    }
}
