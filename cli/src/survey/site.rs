//! Where a rank is: its machine, and the interface that Braid would take first.

use std::hash::{BuildHasher, RandomState};
use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result, anyhow};
use nccl_net_braid::host::{interfaces, nic};
use serde::{Deserialize, Serialize};

use crate::job::cores::real_cores;
use crate::job::team::Member;
use crate::launch::variables::Variables;
use crate::plugin::Cloud;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub rank: usize,
    pub host: String,
    /// The same for all containers of one machine.
    pub boot_id: String,
    pub interface: String,
    pub interface_index: u32,
    pub mtu: Option<u32>,
    /// Tells what threads NCCL's Socket would have on the interface.
    pub cloud: Option<Cloud>,
    pub cpus: usize,
    pub listener: SocketAddr,
    /// Keeps strangers out of a measurement.
    pub token: u64,
}

impl Site {
    /// Listens where Braid would, so that a firewall treats both alike.
    pub fn open(member: &Member) -> Result<(Self, TcpListener)> {
        let variables = Variables::read();
        let choice = interfaces::Choice::from_lookup(|name| variables.value(name));
        let interface = choice.select(&interfaces::all()?).map_err(|error| anyhow!(error))?.remove(0);
        let ports = variables.load().settings.port_range.unwrap_or(0..=0);
        let addresses: Vec<_> =
            ports.map(|port| interface.scoped(SocketAddr::new(interface.address, port))).collect();
        let listener = TcpListener::bind(&addresses[..])
            .with_context(|| format!("cannot listen on {}", interface.name))?;
        let site = Self {
            rank: member.rank,
            host: member.hostname.clone(),
            boot_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
                .unwrap_or(member.hostname.clone()),
            mtu: nic::mtu(&interface),
            cloud: Cloud::of_interface(&interface.name),
            cpus: real_cores(),
            interface_index: interface.index,
            interface: interface.name,
            listener: listener.local_addr()?,
            token: RandomState::new().hash_one(member.pid),
        };
        Ok((site, listener))
    }

    /// Fit for a terminal.
    pub fn tamed(self) -> Self {
        let tame = |text: String| text.replace(char::is_control, "?");
        Self { host: tame(self.host), interface: tame(self.interface), ..self }
    }

    pub fn name(&self) -> String {
        format!("rank {} ({}, {})", self.rank, self.host, self.listener.ip())
    }
}

#[cfg(test)]
impl Site {
    /// A machine of its own.
    pub fn made_up(rank: usize) -> Self {
        Self {
            rank,
            host: format!("h{rank}"),
            boot_id: rank.to_string(),
            interface: "eth0".into(),
            interface_index: 2,
            mtu: Some(1500),
            cloud: None,
            cpus: 8,
            listener: ([192, 0, 2, 1], 1).into(),
            token: 0,
        }
    }
}
