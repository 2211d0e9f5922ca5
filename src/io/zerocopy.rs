//! Decides when, and how, to send without copying.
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
use crate::protocol::{EAGER_MAX, Time};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// `MSG_ZEROCOPY` or `SENDMSG_ZC`.
    Flag,
    /// What `auto` turns to where the kernel copies those.
    Pipe,
}

#[derive(Debug)]
pub(super) struct Policy {
    mode: ZeroCopy,
    smallest: usize,
    /// For each method.
    resume_at: [SharedTime; 2],
    used_until: SharedTime,
    told_of_copy: Once,
    told_of_refusal: [Once; 2],
}

impl Policy {
    pub fn new(settings: &Settings) -> Self {
        Self {
            mode: settings.zero_copy,
            // An eager message is done, and its buffer reused, before the receiver has it.
            smallest: settings.zero_copy_min.max(EAGER_MAX + 1),
            resume_at: Default::default(),
            used_until: SharedTime::default(),
            told_of_copy: Once::new(),
            told_of_refusal: [Once::new(), Once::new()],
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.mode != ZeroCopy::Off
    }

    /// Whether the chunks of a message of this size are sent without copying.
    pub fn covers(&self, size: usize) -> bool {
        self.is_enabled() && size >= self.smallest
    }

    /// How to send them now, on a socket that `takes_flag` or not.
    pub fn method(&self, takes_flag: bool, now: Time) -> Option<Method> {
        [(Method::Flag, takes_flag), (Method::Pipe, self.mode == ZeroCopy::Auto)]
            .into_iter()
            .find(|&(method, allowed)| allowed && now >= self.resume_at[method as usize].get())
            .map(|(method, _)| method)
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
        self.told_of_copy.call_once(|| log::info("MSG_ZEROCOPY sends are copied by the kernel on this path"));
        if self.mode == ZeroCopy::Auto {
            self.resume_at[Method::Flag as usize].set(clock::now() + RETRY_AFTER_COPY);
        }
    }

    pub fn handle_refused(&self, method: Method, errno: i32) {
        let cause = std::io::Error::from_raw_os_error(errno);
        self.told_of_refusal[method as usize]
            .call_once(|| log::info(&format!("a zero-copy send was refused ({cause}), and copied")));
        let resume_at = &self.resume_at[method as usize];
        resume_at.set(resume_at.get().max(clock::now() + RETRY_AFTER_REFUSAL));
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
    fn auto_turns_to_the_pipe_when_the_kernel_copies_and_to_copying_when_that_is_refused() {
        let (auto, start) = (policy(ZeroCopy::Auto), clock::now());
        assert_eq!(
            (auto.method(true, start), auto.method(false, start)),
            (Some(Method::Flag), Some(Method::Pipe))
        );
        auto.handle_copied();
        assert_eq!(auto.method(true, start), Some(Method::Pipe));
        auto.handle_refused(Method::Pipe, libc::EFAULT);
        assert_eq!(auto.method(true, start), None);
        assert_eq!(auto.method(true, clock::now() + RETRY_AFTER_COPY), Some(Method::Flag));
    }

    #[test]
    fn on_gives_way_only_to_a_refusal() {
        let (on, start) = (policy(ZeroCopy::On), clock::now());
        on.handle_copied();
        assert_eq!(on.method(true, start), Some(Method::Flag));
        on.handle_refused(Method::Flag, libc::ENOBUFS);
        assert_eq!(on.method(true, start), None);
    }

    #[test]
    fn eager_messages_are_always_copied() {
        let eager = Policy::new(&Settings { zero_copy_min: 1, ..Settings::default() });
        assert!(!eager.covers(EAGER_MAX) && eager.covers(EAGER_MAX + 1));
        assert!(!policy(ZeroCopy::Off).covers(usize::MAX));
    }
}
