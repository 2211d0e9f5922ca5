//! A comm as NCCL holds it, and its requests.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crossbeam_utils::Backoff;

use super::context::Context;
use super::directory::Pairing;
use crate::error::{Class, Error, Result};
use crate::io::connection::Connection;
use crate::io::event_loop::{DRAIN_POLL, EventLoop};
use crate::protocol::{Failure, MAX_REQUESTS, Region, Role, Time};
use crate::sync::lock;
use crate::sys::buffer::Buffer;
use crate::sys::clock;

/// A request from its post until `test` reports it done.
#[derive(Clone, Copy, Debug)]
struct Pending {
    number: u64,
    size: usize,
    /// The registration that its buffer belongs to.
    region: usize,
    posted_at: Time,
    /// The profiler's handle for it, or 0.
    event: usize,
    failed: Option<Class>,
}

/// What `test` gives back for a request that is done.
pub(crate) struct Completion {
    pub size: usize,
    pub event: usize,
}

/// A place for one request. NCCL holds its address.
pub(crate) struct Request {
    comm: Weak<Comm>,
    pending: Mutex<Option<Pending>>,
}

pub(crate) struct Comm {
    context: Arc<Context>,
    pairing: Arc<Pairing>,
    /// The loop of the thread that first posted.
    home: OnceLock<Arc<EventLoop>>,
    requests: [Request; MAX_REQUESTS],
    /// The next request's number. Locked for the whole post, which keeps the numbers in step.
    posted: Mutex<u64>,
    warned: AtomicBool,
}

impl Comm {
    pub(super) fn new(context: Arc<Context>, pairing: Arc<Pairing>) -> Arc<Self> {
        context.handle_opened();
        Arc::new_cyclic(|comm| Self {
            context,
            pairing,
            home: OnceLock::new(),
            requests: std::array::from_fn(|_| Request { comm: comm.clone(), pending: Mutex::new(None) }),
            posted: Mutex::new(0),
            warned: AtomicBool::new(false),
        })
    }

    /// `None` when every place is taken; NCCL tries again. `start_event` is told a descriptor.
    pub fn post(
        &self,
        role: Role,
        buffer: Buffer,
        region: usize,
        start_event: Option<impl FnOnce(RawFd) -> usize>,
    ) -> Result<Option<&Request>> {
        self.context.check_process()?;
        let connection = &self.pairing.connection;
        if role != connection.role {
            return Err(Class::Usage.error("a send was posted to a receive comm, or the reverse"));
        }
        let mut posted = lock(&self.posted);
        let request = &self.requests[*posted as usize % MAX_REQUESTS];
        let mut place = lock(&request.pending);
        if place.is_some() {
            return Ok(None);
        }
        let event = start_event
            .map_or(0, |start| start(connection.flows().first().map_or(-1, |(_, socket)| socket.raw())));
        let home = self.home.get_or_init(|| self.context.runtime.reactor.bring_home(connection));
        let posted_at = home.post(connection, buffer);
        *place =
            Some(Pending { number: *posted, size: buffer.size(), region, posted_at, event, failed: None });
        *posted += 1;
        Ok(Some(request))
    }

    /// Returns once nothing can touch the region's memory. If a request still uses it the comm
    /// is being aborted, and what is pending fails, though its first sends may arrive.
    pub fn deregister(&self, region: usize) {
        if self.context.check_process().is_ok() {
            let done = self.pairing.connection.done();
            if self.pending().any(|pending| pending.region == region && pending.number >= done) {
                self.abandon(Connection::salvage_and_close);
            }
        }
    }

    /// A buffer that was not deregistered may have been freed, so this copies none.
    pub fn close(self: Arc<Self>) {
        if self.context.check_process().is_ok() {
            self.abandon(Connection::close);
            self.pairing.close();
            self.context.handle_closed(&self.pairing);
        } else {
            std::mem::forget(self);
        }
    }

    /// Gives up what is pending, and returns once neither a thread nor the kernel can use its buffers.
    fn abandon(&self, close: fn(&Connection) -> bool) {
        let (connection, backoff) = (&self.pairing.connection, Backoff::new());
        let was_pending = close(connection);
        // The farewell leaves now, and not when the background thread comes by.
        loop {
            self.home.get().map(|home| home.try_turn());
            if !(was_pending && connection.holds_buffers()) {
                return;
            }
            // Only a NIC's queue holds pages for longer than a thread's transfer takes.
            if backoff.is_completed() { std::thread::sleep(DRAIN_POLL) } else { backoff.snooze() }
        }
    }

    fn pending(&self) -> impl Iterator<Item = Pending> {
        self.requests.iter().filter_map(|request| *lock(&request.pending))
    }

    /// The error for a request that will never be done. Only the comm's first is logged.
    fn error(&self, failure: Option<Failure>) -> Error {
        let done = self.pairing.connection.done();
        let waiting: Vec<_> = self.pending().filter(|pending| pending.number >= done).collect();
        let since = waiting.iter().map(|pending| pending.posted_at).min().unwrap_or_else(clock::now);
        let (count, bytes) = (waiting.len(), waiting.iter().map(|pending| pending.size).sum::<usize>());
        let kind =
            if self.pairing.connection.role == Role::Sender { "send(s) of" } else { "receive(s) of up to" };
        let seconds = clock::now().saturating_sub(since).as_secs_f64();
        let mut error = explain(
            &self.pairing,
            failure,
            &format!("{count} {kind} {bytes} bytes pending for {seconds:.1} s"),
        );
        error.message.take_if(|_| self.warned.swap(true, Relaxed));
        error
    }
}

/// The one warning of a failed comm. No `failure` means that a panic has stopped it.
pub(super) fn explain(pairing: &Pairing, failure: Option<Failure>, pending: &str) -> Error {
    let class = failure.map_or(Class::Internal, Class::from);
    let cause = failure
        .map_or("Braid met an internal error; please report it".into(), |it| pairing.connection.explain(it));
    let remedy = match failure {
        Some(Failure::Unreachable(_)) => " (the limit is NCCL_BRAID_TIMEOUT)",
        Some(Failure::Exhausted(libc::EADDRINUSE)) => " (widen net.ipv4.ip_local_port_range)",
        Some(Failure::Exhausted(errno)) => remedy(Some(errno)),
        _ => "",
    };
    class.error(format!("{} failed: {cause}{remedy}; {pending}", pairing.connection.label))
}

/// What the operator can do about a shortage of descriptors.
pub(super) fn remedy(errno: Option<i32>) -> &'static str {
    match errno {
        Some(libc::EMFILE) => " (raise ulimit -n)",
        Some(libc::ENFILE) => " (raise fs.file-max)",
        _ => "",
    }
}

impl Request {
    /// Advances every request of the calling thread's comms, and says whether this one is done.
    pub fn test(&self) -> Result<Option<Completion>> {
        let comm = self.comm.upgrade().ok_or_else(|| Class::Usage.error("test on a closed comm"))?;
        comm.context.check_process()?;
        let pending = (*lock(&self.pending))
            .ok_or_else(|| Class::Usage.error("test on a request that was done already"))?;
        if let Some(class) = pending.failed {
            return Err(class.silent());
        }
        let connection = &comm.pairing.connection;
        if let Some(home) = comm.home.get().filter(|_| pending.number >= connection.done()) {
            home.poll(connection);
        }
        if pending.number >= connection.done() && !connection.may_have_failed() {
            return Ok(None);
        }
        match connection.outcome(pending.number) {
            Some(Ok(size)) => {
                *lock(&self.pending) = None;
                Ok(Some(Completion { size: size.unwrap_or(pending.size), event: pending.event }))
            }
            Some(Err(None)) => Ok(None),
            // The caller may reuse a buffer once its request has failed.
            _ if connection.holds_buffers() => Ok(None),
            failed => {
                let error = comm.error(failed.and_then(|outcome| outcome.err().flatten()));
                *lock(&self.pending) = Some(Pending { failed: Some(error.class), ..pending });
                Err(error)
            }
        }
    }
}
