//! The memory from which a link's seals are sent.
//!
//! Bytes sent without a copy are read when they leave the host, or on loopback when the peer reads
//! them, which may be long after an abort has given their buffer back. The seal behind them is sent
//! the same way, so voiding it here voids every seal that is still on its way.

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::protocol::frame::{Frame, HEADER_BYTES};

type Bytes = [AtomicU8; HEADER_BYTES];

/// Mapped at the first use, so a link that only carries small messages pays nothing.
#[derive(Debug, Default)]
pub(super) struct Seal(OnceLock<Option<Page>>);

impl Seal {
    /// `None`, for good, if the memory cannot be had or the seal was voided before its first use.
    /// The link's payloads must then be copied.
    pub fn bytes(&self) -> Option<&Bytes> {
        self.0.get_or_init(Page::map).as_ref().map(Page::bytes)
    }

    /// Must come before the buffer of a pending send is given back.
    pub fn void(&self) {
        if let Some(page) = self.0.get_or_init(|| None) {
            page.store(Frame::Seal { intact: false });
        }
    }
}

/// A mapping of its own, because the kernel may read it after the link is gone. It is shared,
/// because after a `fork` a store to a private one would go to a copy that the kernel does not hold.
#[derive(Debug)]
struct Page(NonNull<Bytes>);

// SAFETY: it owns its mapping, which holds only atomics.
unsafe impl Send for Page {}
// SAFETY: as above.
unsafe impl Sync for Page {}

impl Page {
    fn map() -> Option<Self> {
        let (size, access) = (NonZeroUsize::new(HEADER_BYTES)?, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        // SAFETY: a new mapping at an address that the kernel chooses.
        let page = Self(unsafe { mmap_anonymous(None, size, access, MapFlags::MAP_SHARED) }.ok()?.cast());
        page.store(Frame::Seal { intact: true });
        Some(page)
    }

    fn bytes(&self) -> &Bytes {
        // SAFETY: it is mapped until `self` is dropped, and any bytes are valid atomics.
        unsafe { self.0.as_ref() }
    }

    fn store(&self, frame: Frame) {
        self.bytes().iter().zip(frame.encode()).for_each(|(to, byte)| to.store(byte, SeqCst));
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: nothing in this process refers to the mapping any more.
        let _ = unsafe { munmap(self.0.cast(), HEADER_BYTES) };
    }
}
