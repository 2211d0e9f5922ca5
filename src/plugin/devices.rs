//! The devices that NCCL sees: one for each interface, then those that it has fused.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Mutex, MutexGuard};

use crate::config::{self, Settings};
use crate::error::{Class, Result};
use crate::host::interfaces::Interface;
use crate::host::nic::Nic;
use crate::host::route::Netdev;
use crate::sync::lock;
use crate::sys::per_process::PerProcess;

/// Each further address costs a listener, and a handle holds about this many.
const MOST_FURTHER: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct Device {
    /// NCCL keeps these pointers for as long as it likes, so the strings are never freed.
    pub name: &'static CStr,
    pub pci_path: Option<&'static CStr>,
    pub guid: u64,
    pub speed_mbit: u32,
    pub latency_us: u32,
    /// The physical devices behind it: itself alone, unless it is fused.
    pub members: Vec<usize>,
    pub netdevs: Vec<Netdev>,
}

#[derive(Debug, Default)]
pub(crate) struct Devices {
    list: Vec<Device>,
    physical: usize,
    /// How many NCCL is told of.
    listed: usize,
    /// Every address at which a peer may be told to call.
    pub offered: Vec<Interface>,
}

/// They outlast every communicator, since NCCL keeps their numbers.
pub(super) fn devices() -> MutexGuard<'static, Devices> {
    static DEVICES: PerProcess<Mutex<Devices>> = PerProcess::new();
    lock(DEVICES.get())
}

pub(crate) fn with_devices<T>(run: impl FnOnce(&mut Devices) -> Result<T>) -> Result<T> {
    run(&mut devices())
}

impl Devices {
    /// Starts afresh for an NCCL that may have reloaded the plugin, and would take a fused device
    /// for a physical one. In case it has not, fused devices keep their numbers.
    pub fn discover(&mut self, interfaces: &[Interface], given: &Settings) {
        if !self.list[..self.physical].iter().map(|device| &device.netdevs[0].interface).eq(interfaces) {
            self.list = interfaces.iter().enumerate().map(|(index, it)| physical(index, it, given)).collect();
            self.physical = self.list.len();
        }
        self.listed = self.physical;
    }

    pub fn count(&self) -> usize {
        self.listed
    }

    pub fn get(&self, index: i32) -> Result<&Device> {
        let device = usize::try_from(index).ok().and_then(|index| self.list.get(index));
        device.ok_or_else(|| {
            Class::Argument.error(format!("there is no device {index}; there are {}", self.listed))
        })
    }

    /// The addresses to offer beside a device's own: first those on its interfaces, and IPv4 before
    /// IPv6, which takes more of the handle.
    pub fn further(&self, index: i32) -> Vec<Interface> {
        let own = || self.get(index).into_iter().flat_map(|it| &it.netdevs).map(|it| &it.interface);
        let is_further =
            |it: &&Interface| own().all(|own| own.address != it.address && it.may_stand_in_for(own));
        let mut further: Vec<_> = self.offered.iter().filter(is_further).cloned().collect();
        further.sort_by_key(|it| (own().all(|own| own.index != it.index), it.address.is_ipv6()));
        further.truncate(MOST_FURTHER);
        further
    }

    pub fn numa_nodes(&self) -> Vec<usize> {
        let mut nodes: Vec<_> = self
            .list
            .iter()
            .flat_map(|device| &device.netdevs)
            .filter_map(|netdev| netdev.numa_node)
            .collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    /// Returns the device that stripes over `members`. It is a new one even for a single member:
    /// once any device is new, NCCL 2.24 to 2.26 drop all that are not.
    pub fn fuse(&mut self, members: &[i32]) -> Result<usize> {
        let physical = |&index: &i32| usize::try_from(index).ok().filter(|&index| index < self.physical);
        let indices: Vec<_> = members.iter().filter_map(physical).collect();
        let repeats = (1..indices.len()).any(|at| indices[..at].contains(&indices[at]));
        if indices.is_empty() || indices.len() != members.len() || repeats {
            return Err(Class::Usage
                .error(format!("cannot fuse {members:?}: they must be distinct physical devices")));
        }
        let known = (self.physical..self.list.len()).find(|&index| self.list[index].members == indices);
        let index = known.unwrap_or_else(|| {
            let parts: Vec<_> = indices.iter().map(|&index| &self.list[index]).collect();
            self.list.push(Device {
                name: fused_name(&parts),
                speed_mbit: parts.iter().map(|part| part.speed_mbit).fold(0, u32::saturating_add),
                netdevs: parts.iter().flat_map(|part| part.netdevs.clone()).collect(),
                members: indices.clone(),
                ..*parts[0]
            });
            self.list.len() - 1
        });
        self.listed = self.listed.max(index + 1);
        Ok(index)
    }
}

/// NCCL gives a new name a place in its topology only above distinct PCI functions of one NUMA
/// node, and otherwise loses the device or fails. Under its first member's name, the device takes
/// that member's place, and NCCL goes on assuming that member's speed.
fn fused_name(parts: &[&Device]) -> &'static CStr {
    let functions: HashSet<_> = parts.iter().filter_map(|part| part.pci_path).collect();
    let nodes: HashSet<_> = parts.iter().map(|part| part.netdevs[0].numa_node).collect();
    if functions.len() < parts.len() || nodes.len() > 1 {
        return parts[0].name;
    }
    keep(&parts.iter().map(|part| part.name.to_bytes()).collect::<Vec<_>>().join(&b'+'))
}

fn physical(index: usize, interface: &Interface, given: &Settings) -> Device {
    let nic = Nic::of(interface);
    Device {
        name: keep(interface.name.as_bytes()),
        pci_path: nic.pci_path.map(|path| keep(path.as_os_str().as_bytes())),
        guid: nic.guid,
        speed_mbit: given.speed_mbit.unwrap_or(nic.speed_mbit),
        // Never measured: NCCL's ranks do not compare latencies, and hang if they choose different algorithms.
        latency_us: given.latency_us.filter(|_| rules_out_ll(config::variable("NCCL_PROTO"))).unwrap_or(0),
        members: vec![index],
        netdevs: vec![Netdev { interface: interface.clone(), numa_node: nic.numa_node }],
    }
}

/// NCCL charges the latency twice to Simple and once to LL, so a true one would move large collectives to LL,
/// which doubles their bytes. A list for single collectives, with a colon, may allow LL for others.
pub(super) fn rules_out_ll(protocols: Option<String>) -> bool {
    protocols.is_some_and(|list| {
        let names_ll =
            list.trim_start_matches('^').split(',').any(|name| name.trim().eq_ignore_ascii_case("LL"));
        !list.contains([':', ';']) && names_ll == list.starts_with('^')
    })
}

fn keep(text: &[u8]) -> &'static CStr {
    Box::leak(CString::new(text).unwrap_or_default().into_boxed_c_str())
}
