//! Decides when to send without copying.
//!
//! A send is done when the receiver has the message, not when the kernel lets go of its pages.
//! Only the loser of a resend can still hold them by then, and the receiver drops whatever that
//! carries. So the kernel's notifications matter for one thing: whether it copied after all.

use std::io::IoSliceMut;
use std::os::fd::RawFd;
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg};

use super::clock::{self, SharedTime};
use super::driver::Verb;
use crate::config::{Settings, ZeroCopy};
use crate::protocol::Time;

/// A deferred copy costs more than a plain one, so `auto` tries again only this rarely.
const RETRY_AFTER_COPY: Duration = Duration::from_secs(60);
/// Pinning fails while too much is pinned, which passes, or for memory that never can be.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(1);
const ORIGIN_ZEROCOPY: u8 = 5;
const CODE_COPIED: u8 = 1;
/// Holds one extended error and its address.
const CONTROL_WORDS: usize = 16;

#[derive(Debug)]
pub(super) struct Policy {
    mode: ZeroCopy,
    smallest: usize,
    /// Until then the kernel is taken to copy what is sent with `MSG_ZEROCOPY` or `SEND_ZC`.
    copies_until: SharedTime,
    refuses_until: SharedTime,
}

impl Policy {
    pub fn new(settings: &Settings) -> Self {
        let (copies_until, refuses_until) = Default::default();
        Self { mode: settings.zero_copy, smallest: settings.zero_copy_min, copies_until, refuses_until }
    }

    pub fn is_enabled(&self) -> bool {
        self.mode != ZeroCopy::Off
    }

    /// How to send a payload of `size` bytes without copying it, if it should be.
    pub fn verb(&self, size: usize, now: Time) -> Option<Verb> {
        let verb = if now < self.copies_until.get() { Verb::Splice } else { Verb::WriteZeroCopy };
        (self.is_enabled() && size >= self.smallest && now >= self.refuses_until.get()).then_some(verb)
    }

    pub fn handle_copied(&self) {
        if self.mode == ZeroCopy::Auto {
            self.copies_until.set(clock::now() + RETRY_AFTER_COPY);
        }
    }

    pub fn handle_refused(&self) {
        self.refuses_until.set(clock::now() + RETRY_AFTER_REFUSAL);
    }

    /// Empties a socket's queue of `MSG_ZEROCOPY` notifications.
    pub fn reap(&self, fd: RawFd) {
        #[repr(align(8))]
        struct Control([u8; CONTROL_WORDS * 8]);
        let mut control = Control([0; _]);
        let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
        while let Ok(message) =
            recvmsg::<SockaddrStorage>(fd, &mut [] as &mut [IoSliceMut; 0], Some(&mut control.0), flags)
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
        let verbs = |size, now| [&auto, &on, &off].map(|policy| policy.verb(size, now));
        let (size, start) = (64 << 10, clock::now());
        assert_eq!(verbs(size - 1, start), [None; 3]);
        assert_eq!(verbs(size, start), [Some(Verb::WriteZeroCopy), Some(Verb::WriteZeroCopy), None]);
        auto.handle_copied();
        on.handle_copied();
        assert_eq!(verbs(size, start), [Some(Verb::Splice), Some(Verb::WriteZeroCopy), None]);
        assert_eq!(auto.verb(size, clock::now() + RETRY_AFTER_COPY), Some(Verb::WriteZeroCopy));
        auto.handle_refused();
        on.handle_refused();
        assert_eq!(verbs(size, start), [None; 3]);
    }
}
