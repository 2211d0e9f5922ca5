//! The two ends of a connection. Each owns a registered ring of slots, as in NCCL, and lends a
//! slot out only while the plugin has no request on it.

use std::ops::Range;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use braid_ffi::NET_PTR_HOST;
use braid_testkit::table::{Message, Opaque, Outcome, Table};

use super::outcome::{check, object};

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
    /// The bytes and their registration, for a send from elsewhere than the slot.
    source: Option<(*mut u8, Opaque)>,
}

/// Messages are numbered from 0. Those from `done` up to `posted` are the plugin's.
struct Ring<'net> {
    table: &'net Table,
    comm: Opaque,
    close: unsafe fn(Table, Opaque) -> Outcome,
    window: Window,
    memory: *mut u8,
    region: Option<Opaque>,
    slots: Vec<Slot>,
    posted: usize,
    done: usize,
}

impl<'net> Ring<'net> {
    /// # Safety
    /// `comm` is an open comm of `table` that `close` closes, and has no other owner.
    unsafe fn new(
        table: &'net Table,
        comm: Opaque,
        close: unsafe fn(Table, Opaque) -> Outcome,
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
        let slots = vec![Slot { request: null_mut(), bytes: 0, source: None }; window.slots];
        let mut ring = Self {
            table,
            comm,
            close,
            window,
            memory: memory.cast(),
            region: None,
            slots,
            posted: 0,
            done: 0,
        };
        // SAFETY: the memory stays mapped until it is deregistered.
        let region = object(|out| unsafe { table.register(comm, memory, window.bytes(), NET_PTR_HOST, out) });
        ring.region = Some(region?);
        Ok(ring)
    }

    fn slot(&mut self, message: usize) -> &mut Slot {
        &mut self.slots[message % self.window.slots]
    }

    fn data(&self, message: usize) -> *mut u8 {
        self.memory.wrapping_add(message % self.window.slots * self.window.slot_bytes)
    }

    /// Posts the next message before `end`, with `room` bytes or else what its slot says. Returns whether
    /// the plugin took one. NCCL posts one a pass, so that its connections start together.
    fn post_next(
        &mut self,
        end: usize,
        room: Option<usize>,
        post: unsafe fn(Table, Opaque, Message, &mut Opaque) -> Outcome,
    ) -> Result<bool> {
        if self.posted >= end {
            return Ok(false);
        }
        let own = (self.data(self.posted), self.region.unwrap_or_default());
        let (data, region) = self.slot(self.posted).source.unwrap_or(own);
        let bytes = room.unwrap_or(self.slot(self.posted).bytes);
        let message = Message { data: data.cast(), bytes, region, parent: null_mut() };
        // SAFETY: the bytes are registered, and the slot is not lent out again until its request is done.
        let request = object(|request| unsafe { post(*self.table, self.comm, message, request) })?;
        self.slot(self.posted).request = request;
        self.posted += usize::from(!request.is_null());
        Ok(!request.is_null())
    }

    /// Tests the oldest request only, as NCCL does.
    fn test_oldest(&mut self) -> Result<Option<i32>> {
        if self.done == self.posted {
            return Ok(None);
        }
        // NCCL leaves room for the sizes of a whole group of receives.
        let (request, mut done, mut sizes) = (self.slot(self.done).request, 0, [0; 8]);
        // SAFETY: the request is pending, since `done` moves past it when it completes.
        check(unsafe { self.table.test(request, &mut done, sizes.as_mut_ptr()) })?;
        Ok((done != 0).then_some(sizes[0]))
    }
}

impl Drop for Ring<'_> {
    fn drop(&mut self) {
        // SAFETY: this is NCCL's order. After deregMr the plugin may not touch the memory, even with
        // requests in flight; if that fails, the memory is left mapped.
        unsafe {
            if self.region.is_none_or(|region| check(self.table.deregister(self.comm, region)).is_ok()) {
                libc::munmap(self.memory.cast(), self.window.bytes());
            }
            let _ = (self.close)(*self.table, self.comm);
        }
    }
}

/// Fill [`Sender::vacant`], [`Sender::submit`] it, and call [`Sender::progress`] until idle.
pub struct Sender<'net> {
    ring: Ring<'net>,
    /// Bytes that it can also send from, and their registration.
    pool: Option<(&'net [u8], Opaque)>,
    submitted: usize,
}

impl Drop for Sender<'_> {
    fn drop(&mut self) {
        if let Some((_, region)) = self.pool {
            // SAFETY: the comm is open until the ring is dropped, after this.
            let _ = unsafe { self.ring.table.deregister(self.ring.comm, region) };
        }
    }
}

impl<'net> Sender<'net> {
    /// # Safety
    /// `comm` is an open send comm of `table` with no other owner.
    pub(super) unsafe fn new(table: &'net Table, comm: Opaque, window: Window) -> Result<Self> {
        // SAFETY: the caller's promise.
        let ring = unsafe { Ring::new(table, comm, Table::close_send, window) }?;
        Ok(Self { ring, pool: None, submitted: 0 })
    }

    pub fn with_pool(mut self, pool: &'net [u8]) -> Result<Self> {
        let (&Ring { table, comm, .. }, data) = (&self.ring, pool.as_ptr().cast_mut().cast());
        // SAFETY: the pool outlives the comm, and a send only reads.
        let region = object(|out| unsafe { table.register(comm, data, pool.len(), NET_PTR_HOST, out) })?;
        self.pool = Some((pool, region));
        Ok(self)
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
        self.queue(bytes, None);
    }

    /// Queues a stretch of the pool in its place.
    pub fn submit_from_pool(&mut self, stretch: Range<usize>) {
        let (pool, region) = self.pool.expect("it was given a pool");
        let bytes = &pool[stretch];
        self.queue(bytes.len(), Some((bytes.as_ptr().cast_mut(), region)));
    }

    fn queue(&mut self, bytes: usize, source: Option<(*mut u8, Opaque)>) {
        assert!(self.has_room() && bytes <= self.ring.window.slot_bytes, "no vacant slot of {bytes} bytes");
        *self.ring.slot(self.submitted) = Slot { request: null_mut(), bytes, source };
        self.submitted += 1;
    }

    /// Returns whether a message was posted or completed.
    pub fn progress(&mut self) -> Result<bool> {
        if self.ring.post_next(self.submitted, None, Table::isend)? {
            return Ok(true);
        }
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
    /// `comm` is an open receive comm of `table` with no other owner.
    pub(super) unsafe fn new(table: &'net Table, comm: Opaque, window: Window) -> Result<Self> {
        // SAFETY: the caller's promise.
        let ring = unsafe { Ring::new(table, comm, Table::close_recv, window) }?;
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

    /// Returns whether a message was posted or completed.
    pub fn progress(&mut self) -> Result<bool> {
        let Window { slots, slot_bytes } = self.ring.window;
        if self.ring.post_next(self.expected.min(self.released + slots), Some(slot_bytes), Table::irecv)? {
            return Ok(true);
        }
        let Some(size) = self.ring.test_oldest()? else { return Ok(false) };
        let fits = usize::try_from(size).is_ok_and(|bytes| bytes <= slot_bytes);
        self.ring.slot(self.ring.done).bytes = if fits { size as usize } else { 0 };
        self.ring.done += 1;
        ensure!(fits, "the plugin reported {size} bytes in a buffer of {slot_bytes}");
        Ok(true)
    }
}
