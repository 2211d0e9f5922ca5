//! Decides when to send without copying.
//!
//! A send is done when the receiver has the message, not when the kernel lets go of its pages.
//! Only the loser of a resend can still hold them by then, and the receiver drops whatever that
//! carries. So the kernel's notifications matter for one thing: whether it copied after all.

use std::io::IoSliceMut;
use std::os::fd::RawFd;
use std::sync::Once;
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

use super::clock::{self, SharedTime};
use crate::config::{Settings, ZeroCopy};
use crate::log;
use crate::protocol::Time;

/// A deferred copy costs more than a plain one, so `auto` tries again only this rarely.
const RETRY_AFTER_COPY: Duration = Duration::from_secs(60);
/// Pinning fails while too much is pinned, which passes, or for memory that never can be.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(1);
/// A flow whose packets are stuck for this long has been replaced and reset.
const HELD_FOR: Duration = Duration::from_secs(1);
const ORIGIN_ZEROCOPY: u8 = 5;
const CODE_COPIED: u8 = 1;
/// Holds one extended error and its address.
const CONTROL_WORDS: usize = 16;

#[derive(Debug)]
pub(super) struct Policy {
    mode: ZeroCopy,
    smallest: usize,
    resume_at: SharedTime,
    used_until: SharedTime,
    told_of_copy: Once,
    told_of_refusal: Once,
}

impl Policy {
    pub fn new(settings: &Settings) -> Self {
        Self {
            mode: settings.zero_copy,
            smallest: settings.zero_copy_min,
            resume_at: SharedTime::default(),
            used_until: SharedTime::default(),
            told_of_copy: Once::new(),
            told_of_refusal: Once::new(),
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.mode != ZeroCopy::Off
    }

    /// The smallest payload to send without copying, unless none should be.
    pub fn threshold(&self, now: Time) -> Option<usize> {
        (self.is_enabled() && now >= self.resume_at.get()).then_some(self.smallest)
    }

    pub fn handle_used(&self, now: Time) {
        // Seldom written, since every worker reads it.
        if now + HELD_FOR > self.used_until.get() {
            self.used_until.set(now + 2 * HELD_FOR);
        }
    }

    /// Whether the kernel may hold packets that point into a caller's buffer.
    pub fn may_be_in_use(&self, now: Time) -> bool {
        now < self.used_until.get()
    }

    pub fn handle_copied(&self) {
        self.told_of_copy.call_once(|| log::info("zero-copy sends are copied by the kernel on this path"));
        if self.mode == ZeroCopy::Auto {
            self.resume_at.set(clock::now() + RETRY_AFTER_COPY);
        }
    }

    pub fn handle_refused(&self, errno: i32) {
        let cause = std::io::Error::from_raw_os_error(errno);
        self.told_of_refusal
            .call_once(|| log::info(&format!("a zero-copy send was refused ({cause}), and copied")));
        self.resume_at.set(self.resume_at.get().max(clock::now() + RETRY_AFTER_REFUSAL));
    }

    /// Empties a socket's queue of `MSG_ZEROCOPY` notifications.
    pub fn reap(&self, fd: RawFd) {
        #[repr(align(8))]
        struct Control([u8; CONTROL_WORDS * 8]);
        let mut control = Control([0; _]);
        let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
        while let Ok(message) =
            recvmsg::<()>(fd, &mut [] as &mut [IoSliceMut; 0], Some(&mut control.0), flags)
        {
            for item in message.cmsgs().into_iter().flatten() {
                if let ControlMessageOwned::Ipv4RecvErr(error, _) | ControlMessageOwned::Ipv6RecvErr(error, _) =
                    item
                    && error.ee_origin == ORIGIN_ZEROCOPY
                    && error.ee_code & CODE_COPIED != 0
                {
                    self.handle_copied();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(zero_copy: ZeroCopy) -> Policy {
        Policy::new(&Settings { zero_copy, ..Settings::default() })
    }

    #[test]
    fn only_auto_backs_off_when_the_kernel_copies() {
        let [auto, on, off] = [ZeroCopy::Auto, ZeroCopy::On, ZeroCopy::Off].map(policy);
        let start = clock::now();
        assert_eq!((auto.threshold(start), off.threshold(start)), (Some(64 << 10), None));
        auto.handle_copied();
        on.handle_copied();
        assert_eq!((auto.threshold(start), on.threshold(start)), (None, Some(64 << 10)));
        assert!(auto.threshold(clock::now() + RETRY_AFTER_COPY).is_some());
        on.handle_refused(libc::ENOBUFS);
        assert_eq!(on.threshold(start), None);
    }
}
