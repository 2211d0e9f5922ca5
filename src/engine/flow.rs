//! A flow's socket, and the turn that a thread takes with it: reads, then a write.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, Mutex};

use super::buffer::Buffer;
use super::connection::{Connection, Locker};
use super::executor::{Executor, Interest};
use super::scratch::Scratch;
use super::slab::Key;
use super::task::{ERROR, HUNG_UP, POLLED, READABLE, TaskState, WOKEN, WRITABLE};
use crate::config::ZeroCopy;
use crate::connect::dial;
use crate::protocol::{
    BULK, FlowId, Loss, MAX_CHUNK, MAX_PARTS, Part, Region, SharedEndpoint, Stream, Target, Written,
};
use crate::sync::lock;
use crate::sys::clock;
use crate::sys::socket::{self, Socket};
use crate::sys::transfer::{MAX_SLICES, Transfer, Verb, slice, slice_mut};
use crate::sys::zerocopy::{self, ZeroCopySends};
use crate::telemetry::log;

/// Smaller messages cost more to pin than to copy.
const SMALLEST_ZERO_COPY: usize = (64 << 10) + 1;
static PADDING: [u8; MAX_CHUNK] = [0; _];
/// What the log has said of zero-copy sends.
static HAS_PINNED: AtomicBool = AtomicBool::new(false);
static WAS_REFUSED: AtomicBool = AtomicBool::new(false);
static WAS_COPIED: AtomicBool = AtomicBool::new(false);
const _: () = assert!(MAX_PARTS <= MAX_SLICES);

pub(super) struct Flow {
    pub connection: Arc<Connection>,
    pub id: FlowId,
    pub rail: usize,
    /// The route that it was dialled on.
    pub route: Option<usize>,
    /// Any thread may ask the kernel about it, or set an option.
    pub socket: Socket,
    pub state: TaskState,
    /// The endpoint has closed it, and whether what was written should still go out.
    is_closed: AtomicBool,
    flushes: AtomicBool,
    /// The kernel's reason why the path failed, or 0.
    pub path_error: AtomicI32,
    /// Only the thread with the claim locks it.
    io: Mutex<Io>,
}

struct Io {
    stream: Stream<Buffer>,
    registration: Option<(Arc<Executor>, Key)>,
    /// What epoll is watching for; `None` when a one-shot has fired.
    armed: Option<Interest>,
    /// A read may bring something, and a write may be taken.
    is_readable: bool,
    is_writable: bool,
    has_hung_up: bool,
    /// The reader waits for the endpoint, and the endpoint may have frames for the writer.
    is_parked: bool,
    has_frames: bool,
    reports_drain: bool,
    /// The socket's `SO_RCVLOWAT`.
    low_water: usize,
    zero_copy: ZeroCopySends,
    /// The comm counts it among the flows whose pages the kernel may hold.
    has_pages: bool,
    is_draining: bool,
}

impl Flow {
    pub fn new(
        connection: Arc<Connection>,
        id: FlowId,
        rail: usize,
        route: Option<usize>,
        socket: Socket,
        stream: Stream<Buffer>,
    ) -> Arc<Self> {
        let io = Mutex::new(Io {
            stream,
            registration: None,
            armed: None,
            is_readable: false,
            is_writable: true,
            has_hung_up: false,
            is_parked: false,
            has_frames: true,
            reports_drain: false,
            low_water: 1,
            zero_copy: ZeroCopySends::default(),
            has_pages: false,
            is_draining: false,
        });
        let (state, is_closed, flushes, path_error) = Default::default();
        Arc::new(Self { connection, id, rail, route, socket, state, is_closed, flushes, path_error, io })
    }

    /// The next thread to run it closes the socket.
    pub fn close(&self, flush: bool) {
        self.flushes.store(flush, Relaxed);
        self.is_closed.store(true, Release);
    }

    pub fn forget_registration(&self) {
        lock(&self.io).registration = None;
    }

    /// Takes a turn, for a caller that has claimed the flow.
    pub fn run(self: Arc<Self>, scratch: &mut Scratch) {
        let has_more = self.connection.guarded(|| self.turn(&mut lock(&self.io), scratch)).unwrap_or(false);
        if has_more || !self.state.release() {
            self.connection.clone().requeue(self, scratch);
        }
    }

    /// Returns whether there is more to do at once.
    fn turn(self: &Arc<Self>, io: &mut Io, scratch: &mut Scratch) -> bool {
        let events = self.state.take();
        if self.is_closed.load(Acquire) {
            return self.retire(io);
        }
        io.is_readable |= events & (READABLE | HUNG_UP | ERROR) != 0;
        io.is_writable |= events & WRITABLE != 0;
        io.is_parked &= events & WOKEN == 0;
        io.has_frames |= events & WOKEN != 0 || (events & WRITABLE != 0 && io.reports_drain);
        if events & POLLED != 0 && io.registration.as_ref().is_some_and(|(executor, _)| executor.is_one_shot)
        {
            io.armed = None;
        }
        if !self.connection.may_touch_buffers(scratch) {
            return false;
        }
        if events & ERROR != 0 {
            self.reap(io);
        }
        let mut comm = Locker::new(&self.connection, Some(self.id), scratch.serves_callers);
        if events & HUNG_UP != 0 && !std::mem::replace(&mut io.has_hung_up, true) {
            comm.with(|endpoint, _| endpoint.handle_reset(self.id));
            comm.run_copies(&mut scratch.codec);
        }
        let mut read = 0;
        // One large read ends the turn, so that the caller can pass a message on before the next is read.
        while read < BULK && io.take_wake_up(&mut comm).can_read() {
            let count = self.read(io, &mut comm, scratch);
            comm.run_copies(&mut scratch.codec);
            // A parked flow that owes an answer stays ready until that is written.
            if count == 0 {
                break;
            }
            read += count;
        }
        // Acknowledgements are also when the kernel is likely to have sent more.
        io.has_frames |= read > 0 && io.stream.writer.awaits_drain;
        if io.take_wake_up(&mut comm).can_write() {
            self.write(io, &mut comm, scratch);
            comm.run_copies(&mut scratch.codec);
        }
        let has_more = io.take_wake_up(&mut comm).can_read() || io.can_write();
        self.watch(io, has_more, &mut comm);
        comm.run_copies(&mut scratch.codec);
        has_more
    }

    /// Returns how many bytes it read.
    fn read(&self, io: &mut Io, comm: &mut Locker, scratch: &mut Scratch) -> usize {
        let Some(plan) = io.stream.reader.plan(comm) else {
            io.is_parked = true;
            return 0;
        };
        let mut transfer = Transfer::new(self.socket.raw(), Verb::Read);
        match io.stream.reader.target() {
            Some(Target::Buffer(buffer, bytes)) => transfer.push(buffer.iovec(&bytes)),
            Some(Target::Block(bytes)) => transfer.push(slice_mut(bytes)),
            None => {}
        }
        transfer.push(slice_mut(&mut scratch.staging[..plan.staging]));
        // SAFETY: the slices are in the scratch, in the reader's block, or in a buffer that the plan has pinned.
        let outcome = unsafe { scratch.driver.run(&mut transfer) };
        let count = outcome.unwrap_or(0);
        // A short read has emptied the socket, but the end of the stream takes one more.
        io.is_readable =
            count == transfer.size() || (count > 0 && io.has_hung_up) || outcome == Err(libc::EINTR);
        io.stream.finish_read(comm, plan, count, &scratch.staging);
        if !matches!(outcome, Ok(1..) | Err(libc::EAGAIN | libc::EINTR)) {
            self.handle_error(outcome.err(), comm);
        }
        count
    }

    fn write(&self, io: &mut Io, comm: &mut Locker, scratch: &mut Scratch) {
        io.has_frames = false;
        if !io.stream.writer.plan(comm, &mut scratch.codec) {
            return;
        }
        let mut transfer = self.gather(io);
        let (mut written, mut error) = (Written::default(), None);
        if transfer.size() > 0 {
            self.report_drain(io, false);
            // SAFETY: the slices are static, in the writer, or in buffers that it has pinned until `finish`.
            let outcome = unsafe { scratch.driver.run(&mut transfer) };
            written.count = outcome.unwrap_or(0);
            written.is_full = written.count < transfer.size() && outcome != Err(libc::EINTR);
            error = outcome.err();
        }
        if transfer.verb == Verb::WriteZeroCopy {
            written.zero_copied = error.is_none();
            if written.zero_copied {
                io.zero_copy.handle_sent();
                log::info_once(&HAS_PINNED, "the kernel has pinned the pages of a send, for MSG_ZEROCOPY");
            } else if error.take_if(|errno| zerocopy::is_refusal(*errno)).is_some() {
                io.zero_copy.handle_refused(clock::now());
                written.is_full = false;
                log::info_once(&WAS_REFUSED, "a zero-copy send was refused, and copied");
            }
        }
        if self.connection.sends() {
            written.unsent = self.socket.unsent();
        }
        io.is_writable = !written.is_full;
        io.stream.writer.finish(comm, written);
        // The kernel tells why a dial failed only once. After any other error, what the peer wrote is still read.
        match error {
            Some(errno @ (libc::ECONNREFUSED | libc::EFAULT)) => self.handle_error(Some(errno), comm),
            Some(errno) if socket::is_about_the_path(errno) => self.path_error.store(errno, Relaxed),
            _ => {}
        }
    }

    /// The kernel reads a zero-copy write long after the call, so that holds one payload alone: a header's
    /// memory is reused at once.
    fn gather(&self, io: &mut Io) -> Transfer {
        let settings = &self.connection.engine.settings;
        let smallest = settings.zero_copy_min.max(SMALLEST_ZERO_COPY);
        let is_large =
            |part: Part<Buffer>| matches!(part, Part::Buffer(buffer, _) if buffer.size() >= smallest);
        let first_large =
            (settings.zero_copy == ZeroCopy::On).then(|| io.stream.writer.parts().position(is_large));
        let (verb, count) = match first_large.flatten() {
            Some(_) if !io.zero_copy.is_possible(&self.socket, clock::now()) => (Verb::Write, MAX_PARTS),
            Some(0) => (Verb::WriteZeroCopy, 1),
            Some(before) => (Verb::WriteMore, before),
            None => (Verb::Write, MAX_PARTS),
        };
        // Counted while the buffer is pinned, so that an abort sees one or the other.
        if verb == Verb::WriteZeroCopy && !std::mem::replace(&mut io.has_pages, true) {
            self.connection.count_flow_with_pages(self.id);
        }
        let mut transfer = Transfer::new(self.socket.raw(), verb);
        for part in io.stream.writer.parts().take(count) {
            transfer.push(match part {
                Part::Bytes(bytes) => slice(bytes),
                Part::Buffer(buffer, bytes) => buffer.iovec(&bytes),
                Part::Padding(len) => slice(&PADDING[..len]),
            });
        }
        transfer
    }

    /// `None` is the end of the stream.
    fn handle_error(&self, errno: Option<i32>, comm: &mut Locker) {
        if let Some(errno) = errno.filter(|&errno| socket::is_about_the_path(errno)) {
            self.path_error.store(errno, Relaxed);
        }
        let was_last = comm.with(|endpoint, now| {
            let was_last = endpoint.flows().map(|flow| flow.id).eq([self.id]);
            match errno {
                Some(libc::EFAULT) => endpoint.handle_bad_buffer(now),
                Some(libc::ECONNREFUSED) => endpoint.handle_loss(self.id, Loss::Refused, now),
                _ => endpoint.handle_loss(self.id, Loss::Broken, now),
            }
            was_last && endpoint.failure().is_none()
        });
        if was_last == Some(true) {
            log::lost(&self.connection.link.label);
        }
    }

    fn report_drain(&self, io: &mut Io, is_wanted: bool) {
        if std::mem::replace(&mut io.reports_drain, is_wanted) != is_wanted {
            self.socket.report_drain(is_wanted);
        }
    }

    /// A thread that `sleeps` is woken when the rest of a chunk is there, and not by each of its packets.
    fn set_low_water(&self, io: &mut Io, sleeps: bool) {
        let awaited = io.stream.reader.awaited();
        let low_water = if sleeps && awaited > BULK { awaited } else { 1 };
        if std::mem::replace(&mut io.low_water, low_water) != low_water {
            self.socket.set_receive_low_water(low_water);
        }
    }

    /// Moves the flow to its comm's executor, and has epoll watch it there unless it `has_more` to do anyway.
    fn watch(self: &Arc<Self>, io: &mut Io, has_more: bool, comm: &mut Locker) {
        let awaits_drain =
            io.stream.writer.awaits_drain && !io.stream.writer.has_unwritten() && !io.has_hung_up;
        let is_new_drain = awaits_drain && !io.reports_drain;
        self.report_drain(io, awaits_drain);
        let interest = Interest { readable: !io.is_parked, writable: !io.is_writable || awaits_drain };
        let executor = self.connection.executor(self.rail);
        if let Some((old, key)) = io.registration.take_if(|(old, _)| !Arc::ptr_eq(old, executor)) {
            old.deregister(self, key);
        }
        if !has_more {
            self.set_low_water(io, executor.is_one_shot);
        }
        match &io.registration {
            Some(_) if has_more && executor.is_one_shot => return,
            Some(_) if !is_new_drain && io.armed.is_some_and(|it| executor.covers(it, interest)) => return,
            Some((_, key)) => executor.arm(&self.socket, *key, interest),
            None => match executor.register(self, interest) {
                Ok(key) => io.registration = Some((executor.clone(), key)),
                Err(error) => {
                    _ = comm.with(|endpoint, now| endpoint.handle_loss(self.id, dial::loss(&error), now))
                }
            },
        }
        io.armed = Some(interest);
    }

    fn reap(&self, io: &mut Io) -> bool {
        let is_free = io.zero_copy.reap(&self.socket);
        if io.zero_copy.was_copied {
            log::info_once(&WAS_COPIED, "MSG_ZEROCOPY sends are copied by the kernel on this path");
        }
        is_free
    }

    /// Lets go of a closed flow. One whose pages the kernel still holds is reset, and runs until it does not.
    fn retire(self: &Arc<Self>, io: &mut Io) -> bool {
        if let Some((executor, key)) = io.registration.take() {
            executor.deregister(self, key);
        }
        if !self.flushes.load(Relaxed) {
            self.socket.discard_on_close();
        }
        if io.has_pages && !self.reap(io) {
            self.connection.engine.draining.push(self.clone());
            if !std::mem::replace(&mut io.is_draining, true) {
                self.socket.disconnect();
                self.connection.engine.timers.wake();
            }
        } else if std::mem::take(&mut io.has_pages) {
            self.connection.handle_pages_released(self.id);
        }
        false
    }

    /// Has the flow run soon. The caller must then wake its executor.
    pub fn schedule(self: &Arc<Self>) {
        if self.state.notify(WOKEN) {
            self.connection.executor(self.rail).queue.push(self.clone());
        }
    }
}

impl Io {
    /// Takes over what the endpoint has said of this flow during the turn.
    fn take_wake_up(&mut self, comm: &mut Locker) -> &Self {
        if std::mem::take(&mut comm.is_own_flow_ready) {
            self.is_parked = false;
            self.has_frames = true;
        }
        self
    }

    fn can_read(&self) -> bool {
        !self.is_parked && (self.is_readable || self.stream.reader.has_unread())
    }

    fn can_write(&self) -> bool {
        self.is_writable && (self.has_frames || self.stream.writer.has_unwritten())
    }
}
