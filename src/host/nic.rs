//! What sysfs says about the hardware behind an interface.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::interfaces::Interface;

/// What NCCL assumes of a link that does not tell its speed.
const UNKNOWN_SPEED_MBIT: u32 = 10_000;
/// PCI's class and subclass of an Ethernet controller.
const ETHERNET_CLASS: &str = "0x0200";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    pub speed_mbit: u32,
    /// Only where NCCL's Socket gives the same. A card that is traced or guessed may add a CPU to NCCL's
    /// topology, on which 2.23 to 2.26 crash.
    pub pci_path: Option<PathBuf>,
    pub numa_node: Option<usize>,
    /// The hardware address, or for want of one the interface's index.
    pub guid: u64,
}

impl Nic {
    pub fn of(interface: &Interface) -> Self {
        Self::in_sysfs(Path::new("/sys"), interface)
    }

    fn in_sysfs(sysfs: &Path, interface: &Interface) -> Self {
        let folder = sysfs.join("class/net").join(interface.device());
        let ports = ports_under(&folder);
        let functions: BTreeSet<_> = if ports.is_empty() && !interface.address.is_loopback() {
            hidden_functions(sysfs)
        } else {
            ports.iter().filter_map(|port| pci_function(port)).collect()
        };
        let nodes: BTreeSet<_> = functions.iter().map(|it| read(it, "numa_node").parse().ok()).collect();
        // A bridge claims the speed of its fastest veth, and a standby port adds nothing to a bond's.
        let of_ports = ports.iter().filter_map(|port| speed(port)).reduce(u32::saturating_add);
        // An InfiniBand address is longer than 64 bits, and ends in the port's GUID.
        let octets = read(&folder, "address");
        let address =
            octets.split(':').fold(0, |guid, octet| guid << 8 | u64::from_str_radix(octet, 16).unwrap_or(0));
        Self {
            speed_mbit: speed(&folder).into_iter().chain(of_ports).min().unwrap_or(UNKNOWN_SPEED_MBIT),
            pci_path: folder.join("device").canonicalize().ok().filter(|device| functions.contains(device)),
            numa_node: nodes.first().filter(|_| nodes.len() == 1).copied().flatten(),
            guid: if address == 0 { interface.index.into() } else { address },
        }
    }
}

pub fn mtu(interface: &Interface) -> Option<u32> {
    fs::read_to_string(format!("/sys/class/net/{}/mtu", interface.device())).ok()?.trim().parse().ok()
}

/// Whether an interface may be as fast as any of these. A management controller's USB link is not.
pub fn rivals(interface: &Interface, others: &[Interface]) -> bool {
    let speed = Nic::of(interface).speed_mbit;
    !is_usb(interface) && others.iter().all(|other| Nic::of(other).speed_mbit <= speed)
}

/// By its bus, or by the names that Linux and Dell's tools give such a link.
pub fn is_usb(interface: &Interface) -> bool {
    let bus = fs::read_link(format!("/sys/class/net/{}/device/subsystem", interface.device()));
    bus.is_ok_and(|bus| bus.ends_with("usb"))
        || ["usb", "idrac"].iter().any(|it| interface.name.starts_with(it))
}

fn read(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap_or_default().trim().to_owned()
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// A tunnel makes its speed up: 10 Mbit/s on older kernels.
fn speed(interface: &Path) -> Option<u32> {
    read(interface, "speed").parse().ok().filter(|&mbit| mbit > 0 && !interface.join("tun_flags").exists())
}

/// The interfaces with hardware that carry this one's traffic: those under a bond, bridge or VLAN,
/// the virtual function under Hyper-V's synthetic NIC, or else itself.
fn ports_under(interface: &Path) -> Vec<PathBuf> {
    let lower =
        entries(interface).filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"lower_"));
    let ports: Vec<_> = lower.flat_map(|entry| ports_under(&entry.path())).collect();
    if ports.is_empty() && interface.join("device").exists() { vec![interface.to_owned()] } else { ports }
}

/// A virtio interface hangs one level below its PCI function.
fn pci_function(interface: &Path) -> Option<PathBuf> {
    let is_pci = |path: &&Path| fs::read_link(path.join("subsystem")).is_ok_and(|bus| bus.ends_with("pci"));
    interface.join("device").canonicalize().ok()?.ancestors().find(is_pci).map(Path::to_owned)
}

/// A container sees none of its host's interfaces, but it does see the Ethernet cards on the PCI bus.
fn hidden_functions(sysfs: &Path) -> BTreeSet<PathBuf> {
    if entries(&sysfs.join("class/net")).any(|interface| interface.path().join("device").exists()) {
        return BTreeSet::new();
    }
    let functions =
        entries(&sysfs.join("bus/pci/devices")).filter_map(|entry| entry.path().canonicalize().ok());
    functions.filter(|function| read(function, "class").starts_with(ETHERNET_CLASS)).collect()
}

/// The host's RDMA devices, but for those whose ports are all down. NCCL prefers any plugin to them.
pub fn rdma_devices() -> Vec<String> {
    let is_down = |device: &fs::DirEntry| {
        let states: Vec<_> =
            entries(&device.path().join("ports")).map(|port| read(&port.path(), "state")).collect();
        !states.is_empty() && states.iter().all(|state| state.ends_with("DOWN"))
    };
    let devices = entries(Path::new("/sys/class/infiniband")).filter(|device| !is_down(device));
    let mut names: Vec<_> = devices.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    struct Sysfs(PathBuf);

    impl Sysfs {
        /// Ethernet functions, each with its NUMA node, beside a GPU.
        fn with_cards(test: &str, cards: &[(&str, i32)]) -> Self {
            let this = Self(std::env::temp_dir().join(format!("braid-sysfs-{}-{test}", std::process::id())));
            let ethernet = cards.iter().map(|&(name, node)| (name, node, "0x020000"));
            for (name, node, class) in ethernet.chain([("gpu", 7, "0x030200")]) {
                this.write(&format!("devices/{name}/class"), class);
                this.write(&format!("devices/{name}/numa_node"), node);
                this.link(&format!("devices/{name}/subsystem"), "bus/pci");
                this.link(&format!("bus/pci/devices/{name}"), &format!("devices/{name}"));
            }
            this
        }

        fn place(&self, path: &str) -> PathBuf {
            let path = self.0.join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        }

        fn write(&self, path: &str, value: impl std::fmt::Display) {
            fs::write(self.place(path), format!("{value}\n")).unwrap();
        }

        fn link(&self, path: &str, target: &str) {
            fs::create_dir_all(self.0.join(target)).unwrap();
            symlink(self.0.join(target), self.place(path)).unwrap();
        }

        fn add(&self, name: &str, speed: i32, device: Option<&str>, lower: &[&str]) {
            self.write(&format!("class/net/{name}/speed"), speed);
            device.inspect(|it| self.link(&format!("class/net/{name}/device"), &format!("devices/{it}")));
            for lower in lower {
                self.link(&format!("class/net/{name}/lower_{lower}"), &format!("class/net/{lower}"));
            }
        }

        /// The speed, the PCI function and the NUMA node.
        fn describe(&self, name: &str) -> String {
            let address = if name == "lo" { [127, 0, 0, 1] } else { [192, 0, 2, 1] }.into();
            let interface = Interface { name: name.into(), index: 1, address, netmask: address };
            let nic = Nic::in_sysfs(&self.0, &interface);
            let function = nic.pci_path.as_ref().and_then(|path| path.file_name()?.to_str());
            format!("{} {} {:?}", nic.speed_mbit, function.unwrap_or("-"), nic.numa_node)
        }
    }

    impl Drop for Sysfs {
        fn drop(&mut self) {
            fs::remove_dir_all(&self.0).unwrap();
        }
    }

    #[test]
    fn an_interface_is_traced_to_the_hardware_under_it() {
        let host = Sysfs::with_cards("host", &[("a", 1), ("b", 1), ("c", 0), ("d", -1)]);
        let interfaces: [(_, _, _, &[&str], _); _] = [
            ("eth0", 25_000, Some("a"), &[], "25000 a Some(1)"),
            ("eth1", 25_000, Some("b"), &[], "25000 b Some(1)"),
            ("eth2", 1000, Some("c"), &[], "1000 c Some(0)"),
            ("virtio", -1, Some("d/virtio2"), &[], "10000 - None"),
            ("veth", 10_000, None, &[], "10000 - None"),
            ("bond", 50_000, None, &["eth0", "eth1"], "50000 - Some(1)"),
            ("standby", 25_000, None, &["eth0", "eth2"], "25000 - None"),
            ("vlan", -1, None, &["bond"], "50000 - Some(1)"),
            ("bridge", 10_000, None, &["veth", "eth2"], "1000 - Some(0)"),
            ("synthetic", 25_000, Some("vmbus"), &["eth1"], "25000 - Some(1)"),
            ("xen", 2000, Some("vif"), &[], "2000 - None"),
        ];
        for (name, speed, device, lower, expected) in interfaces {
            host.add(name, speed, device, lower);
            assert_eq!(host.describe(name), expected, "{name}");
        }
        host.add("tun0", 10, None, &[]);
        host.write("class/net/tun0/tun_flags", "0x1001");
        assert_eq!(host.describe("tun0"), "10000 - None");
    }

    #[test]
    fn a_container_learns_what_its_hosts_cards_have_in_common() {
        let hosts: [(&[(&str, i32)], &str); 4] = [
            (&[], "10000 - None"),
            (&[("a", 1)], "10000 - Some(1)"),
            (&[("a", 1), ("b", 1)], "10000 - Some(1)"),
            (&[("a", 0), ("b", 1)], "10000 - None"),
        ];
        for (cards, expected) in hosts {
            let pod = Sysfs::with_cards("pod", cards);
            pod.add("eth0", 10_000, None, &[]);
            assert_eq!([pod.describe("eth0"), pod.describe("lo")], [expected, "10000 - None"]);
        }
    }
}
