//! One socket's use of `MSG_ZEROCOPY`: whether it pays, and what the kernel still holds.

use std::io::IoSliceMut;
use std::sync::Once;
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

use super::socket::Socket;
use crate::protocol::Time;
use crate::telemetry::log;

/// This many sends in a row that the kernel copied after all show a path that always does, as
/// loopback and veth do. One may only have met a packet capture.
const COPIES_TO_GIVE_UP: u32 = 4;
/// A deferred copy costs more than a plain one, so a flow tries again only this rarely.
const RETRY_AFTER_COPY: Duration = Duration::from_secs(60);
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
    copies_in_a_row: u32,
    copied_until: Time,
    refused_until: Time,
}

impl ZeroCopySends {
    /// Whether to send without a copy now. One that is `forced` goes on though the kernel copies.
    pub fn is_worthwhile(&mut self, socket: &Socket, forced: bool, now: Time) -> bool {
        now >= self.refused_until
            && (forced || now >= self.copied_until)
            && *self.supported.get_or_insert_with(|| socket.enable_zero_copy())
    }

    pub fn handle_sent(&mut self) {
        static TOLD: Once = Once::new();
        TOLD.call_once(|| log::info("the kernel has pinned the pages of a send, for MSG_ZEROCOPY"));
        self.held += 1;
    }

    pub fn handle_refused(&mut self, errno: i32, now: Time) {
        static TOLD: Once = Once::new();
        let cause = std::io::Error::from_raw_os_error(errno);
        TOLD.call_once(|| log::info(&format!("a zero-copy send was refused ({cause}), and copied")));
        self.refused_until = now + RETRY_AFTER_REFUSAL;
    }

    /// Reads the kernel's notifications. Returns whether it has let go of every page.
    pub fn reap(&mut self, socket: &Socket, now: Time) -> bool {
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
                    self.handle_released(sends, error.ee_code & CODE_COPIED != 0, now);
                }
            }
        }
        self.held == 0
    }

    fn handle_released(&mut self, sends: u32, copied: bool, now: Time) {
        static TOLD: Once = Once::new();
        self.held = self.held.saturating_sub(sends);
        self.copies_in_a_row = if copied { self.copies_in_a_row.saturating_add(sends) } else { 0 };
        if self.copies_in_a_row >= COPIES_TO_GIVE_UP {
            TOLD.call_once(|| log::info("MSG_ZEROCOPY sends are copied by the kernel on this path"));
            self.copied_until = now + RETRY_AFTER_COPY;
        }
    }
}

/// Whether a zero-copy send failed for a reason that a plain one would not share: limits on
/// pinning and on notifications, or memory without pages.
pub fn is_refusal(errno: i32) -> bool {
    [libc::ENOBUFS, libc::ENOMEM, libc::EFAULT, libc::EINVAL, libc::EOPNOTSUPP, libc::EMSGSIZE]
        .contains(&errno)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stray_copies_are_forgiven_and_a_run_of_them_is_not() {
        let mut sends = ZeroCopySends::default();
        for copied in [true, false, true] {
            sends.handle_released(COPIES_TO_GIVE_UP - 1, copied, Time::ZERO);
            assert_eq!(sends.copied_until, Time::ZERO);
        }
        sends.handle_released(1, true, Time::ZERO);
        assert_eq!(sends.copied_until, RETRY_AFTER_COPY);
    }
}
