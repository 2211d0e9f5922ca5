//! The two ends of a connection. Each owns a registered ring of slots, as in NCCL, and lends a
//! slot out only while the plugin has no request on it.

use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};

use super::Net;
use super::table::{Opaque, Table};

/// How many messages may be in flight, and the largest of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub slots: usize,
    pub slot_bytes: usize,
}

impl Window {
    pub fn bytes(self) -> usize {
        self.slots * self.slot_bytes
    }
}

#[derive(Clone, Copy)]
struct Slot {
    request: Opaque,
    bytes: usize,
}

/// Messages are numbered from 0. Those from `done` up to `posted` are the plugin's.
struct Ring<'net> {
    net: &'net Net,
    comm: Opaque,
    close: unsafe fn(Table, Opaque) -> Result<()>,
    window: Window,
    memory: *mut u8,
    region: Option<Opaque>,
    slots: Vec<Slot>,
    posted: usize,
    done: usize,
}

impl<'net> Ring<'net> {
    /// # Safety
    /// `comm` is an open comm of `net` that `close` closes, and has no other owner.
    unsafe fn new(
        net: &'net Net,
        comm: Opaque,
        close: unsafe fn(Table, Opaque) -> Result<()>,
        window: Window,
    ) -> Result<Self> {
        // Whole pages that are present from the start, like CUDA's pinned memory.
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
        // SAFETY: a new anonymous mapping aliases nothing.
        let memory = unsafe {
            libc::mmap(null_mut(), window.bytes(), libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
        };
        if memory == libc::MAP_FAILED {
            return Err(std::io::Error::last_os_error()).context("cannot map a connection's buffer");
        }
        let slots = vec![Slot { request: null_mut(), bytes: 0 }; window.slots];
        let mut ring =
            Self { net, comm, close, window, memory: memory.cast(), region: None, slots, posted: 0, done: 0 };
        // SAFETY: the memory stays mapped until it is deregistered.
        ring.region = Some(unsafe { net.table.register(comm, ring.memory, window.bytes()) }?);
        Ok(ring)
    }

    fn slot(&mut self, message: usize) -> &mut Slot {
        &mut self.slots[message % self.window.slots]
    }

    fn data(&self, message: usize) -> *mut u8 {
        self.memory.wrapping_add(message % self.window.slots * self.window.slot_bytes)
    }

    /// Posts messages up to `end` for as long as the plugin takes them.
    fn post_until(
        &mut self,
        end: usize,
        post: impl Fn(&Self, *mut u8, usize, Opaque) -> Result<Opaque>,
    ) -> Result<()> {
        while self.posted < end {
            let bytes = self.slot(self.posted).bytes;
            let request = post(self, self.data(self.posted), bytes, self.region.unwrap_or_default())?;
            if request.is_null() {
                break;
            }
            self.slot(self.posted).request = request;
            self.posted += 1;
        }
        Ok(())
    }

    /// Tests the oldest request only, as NCCL does.
    fn test_oldest(&mut self) -> Result<Option<i32>> {
        if self.done == self.posted {
            return Ok(None);
        }
        // SAFETY: the request is pending, since `done` moves past it when it completes.
        unsafe { self.net.table.test(self.slot(self.done).request) }
    }
}

impl Drop for Ring<'_> {
    fn drop(&mut self) {
        // SAFETY: this is NCCL's order. After deregMr the plugin may not touch the memory, even with
        // requests in flight; if that fails, the memory is left mapped.
        unsafe {
            if self.region.is_none_or(|region| self.net.table.deregister(self.comm, region).is_ok()) {
                libc::munmap(self.memory.cast(), self.window.bytes());
            }
            let _ = (self.close)(self.net.table, self.comm);
        }
    }
}

/// Fill [`Sender::vacant`], [`Sender::submit`] it, and call [`Sender::progress`] until idle.
pub struct Sender<'net> {
    ring: Ring<'net>,
    submitted: usize,
}

impl<'net> Sender<'net> {
    /// # Safety
    /// `comm` is an open send comm of `net` with no other owner.
    pub(super) unsafe fn new(net: &'net Net, comm: Opaque, window: Window) -> Result<Self> {
        // SAFETY: the caller's promise.
        let ring = unsafe { Ring::new(net, comm, Table::close_send, window) }?;
        Ok(Self { ring, submitted: 0 })
    }

    /// How many messages have been submitted so far.
    pub fn submitted(&self) -> usize {
        self.submitted
    }

    pub fn is_idle(&self) -> bool {
        self.ring.done == self.submitted
    }

    fn has_room(&self) -> bool {
        self.submitted < self.ring.done + self.ring.window.slots
    }

    /// The slot of the next message, unless the window is full.
    pub fn vacant(&mut self) -> Option<&mut [u8]> {
        let (data, room) = (self.ring.data(self.submitted), self.ring.window.slot_bytes);
        // SAFETY: the slot's last message is done, and the borrow ends before the next is submitted.
        self.has_room().then(|| unsafe { std::slice::from_raw_parts_mut(data, room) })
    }

    /// Queues the first `bytes` of the vacant slot.
    pub fn submit(&mut self, bytes: usize) {
        assert!(self.has_room() && bytes <= self.ring.window.slot_bytes, "no vacant slot of {bytes} bytes");
        self.ring.slot(self.submitted).bytes = bytes;
        self.submitted += 1;
    }

    /// Returns whether a message was completed.
    pub fn progress(&mut self) -> Result<bool> {
        self.ring.post_until(self.submitted, |ring, data, bytes, region| {
            // SAFETY: the slot is registered, and is not lent out again until its request is done.
            unsafe { ring.net.table.isend(ring.comm, data, bytes, region) }
        })?;
        let done = self.ring.test_oldest()?.is_some();
        self.ring.done += usize::from(done);
        Ok(done)
    }
}

/// [`Receiver::expect`] messages, call [`Receiver::progress`], and [`Receiver::release`] each one
/// that has [`Receiver::arrived`].
pub struct Receiver<'net> {
    ring: Ring<'net>,
    expected: usize,
    released: usize,
}

impl<'net> Receiver<'net> {
    /// # Safety
    /// `comm` is an open receive comm of `net` with no other owner.
    pub(super) unsafe fn new(net: &'net Net, comm: Opaque, window: Window) -> Result<Self> {
        // SAFETY: the caller's promise.
        let ring = unsafe { Ring::new(net, comm, Table::close_recv, window) }?;
        Ok(Self { ring, expected: 0, released: 0 })
    }

    /// How many messages have been released so far.
    pub fn released(&self) -> usize {
        self.released
    }

    pub fn is_idle(&self) -> bool {
        self.ring.done == self.expected
    }

    pub fn expect(&mut self, messages: usize) {
        self.expected += messages;
    }

    /// The oldest message that is complete and not yet released.
    pub fn arrived(&self) -> Option<&[u8]> {
        let bytes = self.ring.slots[self.released % self.ring.window.slots].bytes;
        // SAFETY: its request is done, its size fits the slot, and the slot is not posted again
        // before `release`.
        (self.released < self.ring.done)
            .then(|| unsafe { std::slice::from_raw_parts(self.ring.data(self.released), bytes) })
    }

    pub fn release(&mut self) {
        assert!(self.released < self.ring.done, "no message has arrived");
        self.released += 1;
    }

    /// Returns whether a message was completed.
    pub fn progress(&mut self) -> Result<bool> {
        let Window { slots, slot_bytes } = self.ring.window;
        self.ring.post_until(self.expected.min(self.released + slots), |ring, data, _, region| {
            // SAFETY: the slot is registered, and is not lent out again until its request is done.
            unsafe { ring.net.table.irecv(ring.comm, data, slot_bytes, region) }
        })?;
        let Some(size) = self.ring.test_oldest()? else { return Ok(false) };
        let fits = usize::try_from(size).is_ok_and(|bytes| bytes <= slot_bytes);
        self.ring.slot(self.ring.done).bytes = if fits { size as usize } else { 0 };
        self.ring.done += 1;
        ensure!(fits, "the plugin reported {size} bytes in a buffer of {slot_bytes}");
        Ok(true)
    }
}
