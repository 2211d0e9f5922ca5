//! A host's cable to the switch: a tun device, with TCP segmentation offloaded as on a NIC.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use super::packet::LARGEST_FRAME;

/// An acknowledgement is copied out, so that it does not hold a whole frame's memory in the queues.
const SMALL_FRAME: usize = 256;

pub struct Tun {
    device: File,
    spare: Vec<u8>,
}

impl Tun {
    /// Adds an interface to the calling thread's network namespace, until this is dropped.
    pub fn create(name: &str) -> io::Result<Self> {
        let device =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
        // SAFETY: zero is a value for each of its fields.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
        for (place, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *place = byte as _;
        }
        let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4);
        // SAFETY: the first call takes an `ifreq` with a terminated name, and the second an integer.
        let failed = unsafe {
            libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) != 0
                || libc::ioctl(device.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) != 0
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(Self { device, spare: Vec::new() }) }
    }

    /// The next frame that the host has sent, if there is one.
    pub fn receive(&mut self) -> Option<Vec<u8>> {
        self.spare.clear();
        self.spare.reserve_exact(LARGEST_FRAME);
        // SAFETY: the kernel writes within the capacity, and returns how many bytes it wrote.
        unsafe {
            let read = libc::read(self.device.as_raw_fd(), self.spare.as_mut_ptr().cast(), LARGEST_FRAME);
            self.spare.set_len(usize::try_from(read).ok().filter(|&bytes| bytes > 0)?);
        }
        Some(if self.spare.len() <= SMALL_FRAME {
            self.spare.clone()
        } else {
            std::mem::take(&mut self.spare)
        })
    }

    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        (&self.device).write_all(frame)
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}
