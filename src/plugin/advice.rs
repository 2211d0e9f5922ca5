//! What Braid makes of the host and the job before it offers a device, and what it tells the operator.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::devices::rules_out_ll;
use crate::config::{self, Loaded, Settings};
use crate::host::interfaces::{self, Interface};
use crate::host::nic;
use crate::telemetry::log;

/// The RDMA devices that NCCL would use if there were no plugin.
fn displaced_devices() -> Option<String> {
    let is_allowed = config::variable("NCCL_IB_DISABLE").is_none_or(|value| value == "0");
    Some(nic::rdma_devices().join(", ")).filter(|names| is_allowed && !names.is_empty())
}

/// Why a node's default plugin should step aside, for a job that has not asked for it.
pub(super) fn reason_to_yield(settings: &Settings) -> Option<String> {
    let names_braid =
        |name| config::variable(name).is_some_and(|value| value.to_lowercase().contains("braid"));
    let is_asked_for = ["NCCL_NET_PLUGIN", "NCCL_NET"].into_iter().any(names_braid)
        || settings.encrypt.unwrap_or(settings.key_file.is_some());
    let devices = displaced_devices().filter(|_| !is_asked_for)?;
    Some(format!("this host has RDMA devices ({devices}); set NCCL_NET=Braid to use Braid all the same"))
}

/// Says once what the operator may want to change.
pub(super) fn advise(loaded: &Loaded, chosen: &[Interface], allowed: &[Interface]) {
    static ADVISED: AtomicBool = AtomicBool::new(false);
    if ADVISED.swap(true, Relaxed) {
        return;
    }
    if !loaded.not_needed.is_empty() {
        log::info(&format!("not needed by Braid, which tunes itself: {}", loaded.not_needed.join(", ")));
    }
    if loaded.settings.latency_us > Some(0) && !rules_out_ll(config::variable("NCCL_PROTO")) {
        log::info(
            "NCCL is not told NCCL_BRAID_LATENCY_US, since it would then send large collectives by LL, at twice \
             the bytes; set NCCL_PROTO=Simple to tell it",
        );
    }
    for interface in interfaces::passed_over_as_link_local(chosen, allowed) {
        let (name, address) = (&interface.name, interface.address);
        let text = format!(
            "{name} ({address}) is passed over, since its address is link-local and another interface's is not; \
             to use it, set NCCL_SOCKET_IFNAME={name}"
        );
        if nic::rivals(interface, chosen) { log::warn(&text) } else { log::info(&text) }
    }
    if let Some(devices) = displaced_devices() {
        log::warn(&format!(
            "this host has RDMA devices ({devices}), which are probably faster than TCP, but the job asks for \
             Braid; set NCCL_BRAID_ENABLE=0 to use them, or NCCL_IB_DISABLE=1 to silence this"
        ));
    }
}
