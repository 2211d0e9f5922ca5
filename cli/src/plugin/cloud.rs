//! The threads of NCCL's Socket as shipped, which NCCL picks by the vendor of the NIC.

use std::path::Path;

use serde::{Deserialize, Serialize};

const INTERFACES: &str = "/sys/class/net";

/// Anywhere else Socket has one flow for a connection, and no thread.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cloud {
    Aws,
    Google,
}

impl Cloud {
    pub fn name(self) -> &'static str {
        match self {
            Self::Aws => "AWS",
            Self::Google => "Google Cloud",
        }
    }

    /// Threads for each connection, and sockets for each thread.
    pub fn socket_threads(self) -> (u32, u32) {
        match self {
            Self::Aws => (2, 8),
            Self::Google => (4, 1),
        }
    }

    pub fn of_interface(name: &str) -> Option<Self> {
        Self::of_vendor(&Path::new(INTERFACES).join(name))
    }

    pub fn of_host() -> Option<Self> {
        Self::of_any(Path::new(INTERFACES))
    }

    fn of_any(interfaces: &Path) -> Option<Self> {
        interfaces.read_dir().ok()?.flatten().find_map(|interface| Self::of_vendor(&interface.path()))
    }

    /// These are the PCI vendors that NCCL's net_socket.cc knows.
    fn of_vendor(interface: &Path) -> Option<Self> {
        match std::fs::read_to_string(interface.join("device/vendor")).ok()?.trim() {
            "0x1d0f" => Some(Self::Aws),
            "0x1ae0" => Some(Self::Google),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_vendor_of_a_nic_tells_the_cloud() {
        for (vendor, expected) in
            [("0x1d0f\n", Some(Cloud::Aws)), ("0x1ae0\n", Some(Cloud::Google)), ("0x15b3\n", None)]
        {
            let interfaces = tempfile::tempdir().unwrap();
            for folder in ["lo", "eth0/device"] {
                std::fs::create_dir_all(interfaces.path().join(folder)).unwrap();
            }
            std::fs::write(interfaces.path().join("eth0/device/vendor"), vendor).unwrap();
            assert_eq!(Cloud::of_any(interfaces.path()), expected);
        }
    }
}
