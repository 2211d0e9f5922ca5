//! What sysfs says about the hardware behind an interface.

use std::fs;
use std::path::{Path, PathBuf};

use super::interfaces::Interface;

/// What NCCL assumes of a link that does not tell its speed.
const UNKNOWN_SPEED_MBIT: u32 = 10_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    pub speed_mbit: u32,
    pub pci_path: Option<PathBuf>,
    pub numa_node: Option<usize>,
    /// The hardware address, or for want of one the interface's index.
    pub guid: u64,
}

impl Nic {
    pub fn of(interface: &Interface) -> Self {
        let folder = Path::new("/sys/class/net").join(interface.device());
        let read = |path: PathBuf| fs::read_to_string(path).unwrap_or_default().trim().to_owned();
        // A virtio interface hangs one level below its PCI function.
        let pci_path = folder.join("device").canonicalize().ok().and_then(|device| {
            let is_pci =
                |path: &&Path| fs::read_link(path.join("subsystem")).is_ok_and(|bus| bus.ends_with("pci"));
            device.ancestors().find(is_pci).map(Path::to_owned)
        });
        // An InfiniBand address is longer than 64 bits, and ends in the port's GUID.
        let octets = read(folder.join("address"));
        let address =
            octets.split(':').fold(0, |guid, octet| guid << 8 | u64::from_str_radix(octet, 16).unwrap_or(0));
        Self {
            speed_mbit: read(folder.join("speed"))
                .parse()
                .ok()
                .filter(|&mbit| mbit > 0)
                .unwrap_or(UNKNOWN_SPEED_MBIT),
            numa_node: pci_path.as_ref().and_then(|path| read(path.join("numa_node")).parse().ok()),
            pci_path,
            guid: if address == 0 { interface.index.into() } else { address },
        }
    }
}

#[doc(hidden)]
pub fn mtu(interface: &Interface) -> Option<u32> {
    fs::read_to_string(format!("/sys/class/net/{}/mtu", interface.device())).ok()?.trim().parse().ok()
}

/// Whether an interface may be as fast as any of these. A management controller's USB link is not.
#[doc(hidden)]
pub fn rivals(interface: &Interface, others: &[Interface]) -> bool {
    let speed = Nic::of(interface).speed_mbit;
    !is_usb(interface) && others.iter().all(|other| Nic::of(other).speed_mbit <= speed)
}

/// By its bus, or by the names that Linux and Dell's tools give such a link.
#[doc(hidden)]
pub fn is_usb(interface: &Interface) -> bool {
    let bus = fs::read_link(format!("/sys/class/net/{}/device/subsystem", interface.device()));
    bus.is_ok_and(|bus| bus.ends_with("usb"))
        || ["usb", "idrac"].iter().any(|it| interface.name.starts_with(it))
}

/// The host's RDMA devices. NCCL prefers any plugin to them.
pub fn rdma_devices() -> Vec<String> {
    let entries = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// The bytes that the interfaces with these names have sent. `/sys` may show another namespace's.
pub(crate) fn bytes_sent(is_wanted: impl Fn(&str) -> bool) -> Option<u64> {
    const SENT_BYTES_COLUMN: usize = 8;
    let table = fs::read_to_string("/proc/thread-self/net/dev").ok()?;
    let rows = table.lines().filter_map(|row| row.split_once(':')).filter(|(name, _)| is_wanted(name.trim()));
    rows.map(|(_, counts)| counts.split_whitespace().nth(SENT_BYTES_COLUMN)?.parse::<u64>().ok()).sum()
}
