//! Variables that job scripts set for Fast Socket or for NCCL's own Socket transport.

use super::settings::Apply;
use super::values::{self, MAX_CPU};

#[derive(Debug)]
pub struct Inherited {
    pub name: &'static str,
    /// What it does in Braid, or why it is not needed.
    pub meaning: &'static str,
    pub(super) apply: Option<Apply>,
}

impl Inherited {
    pub fn is_honoured(&self) -> bool {
        self.apply.is_some()
    }
}

const fn honoured(name: &'static str, meaning: &'static str, apply: Apply) -> Inherited {
    Inherited { name, meaning, apply: Some(apply) }
}

const fn not_needed(name: &'static str, meaning: &'static str) -> Inherited {
    Inherited { name, meaning, apply: None }
}

const FIRST_CPU: &str = "Workers stay off the CPUs below it.";
const RAISE_FIRST_CPU: Apply =
    |to, text| values::number(text, 0..=MAX_CPU).map(|cpu| to.first_cpu = to.first_cpu.max(cpu));
const FOUND: &str = "Braid finds the number of flows and workers.";
const CHUNKS: &str = "Chunks follow the message and each flow's rate.";
const EAGER: &str = "Every chunk goes in one write with its header.";
const BUFFERS: &str =
    "Braid bounds what a flow holds, and a fixed buffer would turn the kernel's tuning off.";
const POLLING: &str = "NCCL's own thread polls, and idle workers sleep.";
const RETRIES: &str = "Braid redials until NCCL_BRAID_TIMEOUT.";

pub static INHERITED: &[Inherited] = &[
    honoured("NCCL_FAST_SOCKET_ENABLE", "As NCCL_BRAID_ENABLE.", |to, text| {
        values::switch(text).map(|on| to.enable = on)
    }),
    honoured("NCCL_FLOW_PLACEMENT_ENABLE", "As NCCL_BRAID_PLACEMENT.", |to, text| {
        values::switch(text).map(|on| to.placement = on)
    }),
    honoured("NCCL_MIN_ZCOPY_SIZE", "Above 0, as NCCL_BRAID_ZEROCOPY_MIN.", |to, text| {
        values::size(text).filter(|&size| size > 0).map(|size| to.zero_copy_min = size)
    }),
    honoured("NCCL_QUEUE_SKIP", FIRST_CPU, RAISE_FIRST_CPU),
    honoured("NCCL_TX_CPU_START", FIRST_CPU, RAISE_FIRST_CPU),
    honoured("NCCL_RX_CPU_START", FIRST_CPU, RAISE_FIRST_CPU),
    not_needed("NCCL_SOCKET_NTHREADS", FOUND),
    not_needed("NCCL_NSOCKS_PERTHREAD", FOUND),
    not_needed("NCCL_NUM_FLOW_ENGINE", FOUND),
    not_needed("NCCL_DYNAMIC_CHUNK_SIZE", CHUNKS),
    not_needed("NCCL_SOCKET_MIN_TASKSIZE", CHUNKS),
    not_needed("NCCL_INLINE_THRESHOLD", EAGER),
    not_needed("NCCL_SOCKET_INLINE", EAGER),
    not_needed("NCCL_SOCK_NOTSENT_LOWAT", BUFFERS),
    not_needed("NCCL_SOCK_SEND_BUF", BUFFERS),
    not_needed("NCCL_SOCKET_SNDBUF", BUFFERS),
    not_needed("NCCL_SOCKET_RCVBUF", BUFFERS),
    not_needed("NCCL_THREAD_SPIN_ENABLE", POLLING),
    not_needed("NCCL_SOCK_BUSY_POLL", POLLING),
    not_needed("NCCL_SOCKET_POLL_TIMEOUT_MSEC", POLLING),
    not_needed("NCCL_SOCKET_RETRY_CNT", RETRIES),
    not_needed("NCCL_SOCKET_RETRY_SLEEP_MSEC", RETRIES),
    not_needed("NCCL_SOCKET_MAGIC", "Each comm has its own random token."),
    not_needed("NCCL_COLLNET_ENABLE", "Braid has no CollNet part."),
];
