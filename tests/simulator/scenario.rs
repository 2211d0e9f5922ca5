//! All that decides a run.

use std::time::Duration;

use nccl_net_braid::protocol::wire::record::Protection;
use nccl_net_braid::protocol::{Compression, Time};

use crate::net::{Change, Fault, Filter, Network, SocketOptions};
use crate::workload::{MIB, Message, Workload};

/// The sides of a comm, and the two ranks of a plain stream.
pub const SENDER: usize = 0;
pub const RECEIVER: usize = 1;
pub const HOUR: Duration = Duration::from_secs(3600);
/// The plugin's default.
pub const TIMEOUT: Duration = Duration::from_secs(120);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn us(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Braid,
    /// NCCL's own, with this many sockets for a comm's data.
    Socket(usize),
}

#[derive(Clone, Copy, Debug)]
pub enum Incident {
    /// Strikes every connection that is open.
    All(Fault),
    /// A rail passes nothing for this long.
    Outage {
        rail: usize,
        lasts: Duration,
    },
    Switch(Change),
    Filter(Filter),
    /// A rank's process stops for this long, while its kernel runs on.
    Pause {
        rank: usize,
        lasts: Duration,
    },
    Exit {
        rank: usize,
    },
    /// A rank closes its comms with requests in flight.
    Abort {
        rank: usize,
    },
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub network: Network,
    pub workload: Workload,
    pub transport: Transport,
    /// Ranks are dealt to the hosts in turn. `None` gives each its own.
    pub hosts: Option<usize>,
    pub timeout: Option<Duration>,
    /// The floor of TCP's retransmission timeout.
    pub rto_min: Duration,
    pub max_flows: usize,
    /// For the connections in the order of their dials: the side that writes, the byte, the fault.
    pub faults: Vec<Option<(usize, usize, Fault)>>,
    /// Dials, by their order, whose first SYN is lost.
    pub lost_syns: Vec<usize>,
    pub incidents: Vec<(Time, Incident)>,
    /// A rank whose processor reads no more than this many bits a second.
    pub busy_rank: Option<(usize, f64)>,
    /// Reads and writes are cut short, and take time, as when workers make them.
    pub unruly: bool,
    /// Large messages are sent without a copy, as with `NCCL_BRAID_ZEROCOPY=on`.
    pub zero_copy: bool,
    /// With more than [`Protection::Headers`], or with compression, a run moves real bytes and is slower.
    pub protection: Protection,
    pub compression: Compression,
    /// The workers that a rank says it has. They take no time.
    pub threads: usize,
    pub seed: u64,
}

impl Scenario {
    pub fn new(network: Network, workload: Workload) -> Self {
        Self {
            network,
            workload,
            transport: Transport::Braid,
            hosts: None,
            timeout: Some(TIMEOUT),
            rto_min: SocketOptions::LINUX.rto_min,
            max_flows: 64,
            faults: Vec::new(),
            lost_syns: Vec::new(),
            incidents: Vec::new(),
            busy_rank: None,
            unruly: false,
            zero_copy: false,
            protection: Protection::Headers,
            compression: Compression::Off,
            threads: 1,
            seed: 1,
        }
    }

    /// One comm on a clean 10 Gbit/s link, with NCCL's window.
    pub fn stream(script: &[Message]) -> Self {
        Self::new(clean(10e9), Workload::new(2, 1).stream([SENDER, RECEIVER], 1, script))
    }

    /// A run that lasts longer hangs: it has had all of its pauses, and several timeouts.
    pub fn patience(&self) -> Duration {
        let stopped = self.incidents.iter().map(|(_, incident)| match *incident {
            Incident::Pause { lasts, .. } => lasts,
            _ => Duration::ZERO,
        });
        let messages = self.workload.comms.iter().flat_map(|comm| comm.script.iter());
        3 * TIMEOUT + stopped.chain(messages.flat_map(|message| message.pauses)).sum::<Duration>()
    }

    pub fn host_of(&self, rank: usize) -> usize {
        self.hosts.map_or(rank, |hosts| rank % hosts)
    }
}

/// A short path with one rail, on which only the link limits a connection.
pub fn clean(rate: f64) -> Network {
    Network {
        rails: vec![rate],
        round_trip: us(50),
        mtu: 8896,
        buffer: MIB,
        cap: None,
        slow_one_in: None,
        paths: Vec::new(),
        loss: 0.0,
        fifo: false,
        host_burst: 0,
        socket_buffer: 4 * MIB,
    }
}
