//! One socket's use of `MSG_ZEROCOPY`: whether the kernel takes it, and what it still holds.

use std::io::IoSliceMut;
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

use super::socket::Socket;

/// Pinning fails while too much is pinned, which passes, or for memory that never can be.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(1);
const ORIGIN_ZEROCOPY: u8 = 5;
const CODE_COPIED: u8 = 1;
/// Holds one extended error and its address.
const CONTROL_BYTES: usize = 128;

#[derive(Debug, Default)]
pub struct ZeroCopySends {
    /// Whether the kernel takes the flag; `None` until it is first wanted.
    supported: Option<bool>,
    /// Sends whose pages the kernel has not let go of.
    held: u32,
    refused_until: Duration,
    /// The kernel has copied a send after all, as it does on loopback and veth.
    pub was_copied: bool,
}

impl ZeroCopySends {
    pub fn is_possible(&mut self, socket: &Socket, now: Duration) -> bool {
        now >= self.refused_until && *self.supported.get_or_insert_with(|| socket.enable_zero_copy())
    }

    pub fn handle_sent(&mut self) {
        self.held += 1;
    }

    pub fn handle_refused(&mut self, now: Duration) {
        self.refused_until = now + RETRY_AFTER_REFUSAL;
    }

    /// Reads the kernel's notifications. Returns whether it has let go of every page.
    pub fn reap(&mut self, socket: &Socket) -> bool {
        #[repr(align(8))]
        struct Control([u8; CONTROL_BYTES]);
        let mut control = Control([0; _]);
        let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
        while self.held > 0
            && let Ok(message) =
                recvmsg::<()>(socket.raw(), &mut [] as &mut [IoSliceMut; 0], Some(&mut control.0), flags)
        {
            for item in message.cmsgs().into_iter().flatten() {
                if let ControlMessageOwned::Ipv4RecvErr(error, _) | ControlMessageOwned::Ipv6RecvErr(error, _) =
                    item
                    && error.ee_origin == ORIGIN_ZEROCOPY
                {
                    let sends = error.ee_data.wrapping_sub(error.ee_info).wrapping_add(1);
                    self.held = self.held.saturating_sub(sends);
                    self.was_copied |= error.ee_code & CODE_COPIED != 0;
                }
            }
        }
        self.held == 0
    }
}

/// Whether a zero-copy send failed for a reason that a plain one would not share: limits on
/// pinning and on notifications, or memory without pages.
pub fn is_refusal(errno: i32) -> bool {
    [libc::ENOBUFS, libc::ENOMEM, libc::EFAULT, libc::EINVAL, libc::EOPNOTSUPP, libc::EMSGSIZE]
        .contains(&errno)
}
