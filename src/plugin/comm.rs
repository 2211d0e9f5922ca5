//! A comm as NCCL holds it, and its requests.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use crossbeam_utils::Backoff;

use super::context::Context;
use super::directory::Pairing;
use super::lifecycle;
use crate::engine::buffer::Buffer;
use crate::engine::supervisor::DRAIN_POLL;
use crate::error::{Class, Error, Result};
use crate::protocol::{Endpoint, Failure, MAX_REQUESTS, Region, Role, Time};
use crate::sync::lock;
use crate::sys::clock;

/// NCCL registers a comm's buffers in the order LL, LL128, Simple, and may leave out the first two. The GPU
/// polls all but Simple's.
const PROTOCOLS: usize = 3;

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
    /// How many buffers have been registered.
    regions: AtomicUsize,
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
            regions: AtomicUsize::new(0),
            requests: std::array::from_fn(|_| Request { comm: comm.clone(), pending: Mutex::new(None) }),
            posted: Mutex::new(0),
            warned: AtomicBool::new(false),
        })
    }

    /// Returns the number of a new region, from 1.
    pub fn register(&self) -> usize {
        let region = self.regions.fetch_add(1, Relaxed) + 1;
        if region == 1 {
            lifecycle::watch_exit();
        }
        region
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
        if role != connection.link.role {
            return Err(Class::Usage.error("a send was posted to a receive comm, or the reverse"));
        }
        let mut posted = lock(&self.posted);
        let request = &self.requests[*posted as usize % MAX_REQUESTS];
        let mut place = lock(&request.pending);
        if place.is_some() {
            return Ok(None);
        }
        let event = start_event
            .map_or(0, |start| start(connection.flows().first().map_or(-1, |it| it.socket().raw())));
        let is_polled =
            buffer.is_polled() || (1..self.regions.load(Relaxed).min(PROTOCOLS)).contains(&region);
        let posted_at = connection.post(buffer.polled(is_polled && role == Role::Receiver));
        *place =
            Some(Pending { number: *posted, size: buffer.size(), region, posted_at, event, failed: None });
        *posted += 1;
        Ok(Some(request))
    }

    /// Returns once nothing can touch the region's memory. If a request still uses it the comm
    /// is being aborted, and what is pending fails, though its first sends may arrive.
    pub fn deregister(&self, region: usize) {
        if self.context.check_process().is_ok() {
            let done = self.pairing.connection.completions.done();
            if self.pending().any(|pending| pending.region == region && pending.number >= done) {
                self.pairing.connection.keep_pending_sends();
                self.abandon();
            }
        }
    }

    /// A buffer that was not deregistered may have been freed, so this copies none.
    pub fn close(self: Arc<Self>) {
        if self.context.check_process().is_ok() {
            self.abandon();
            self.pairing.close();
            self.context.handle_closed(&self.pairing);
        } else {
            std::mem::forget(self);
        }
    }

    /// Gives up what is pending, and returns once neither a thread nor the kernel can use its buffers.
    fn abandon(&self) {
        let (connection, backoff) = (&self.pairing.connection, Backoff::new());
        let was_pending = connection.close();
        // The farewell leaves now, and not when the supervisor comes by.
        loop {
            self.context.runtime.engine.run_callers_flows(false);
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
        let done = self.pairing.connection.completions.done();
        let waiting: Vec<_> = self.pending().filter(|pending| pending.number >= done).collect();
        let since = waiting.iter().map(|pending| pending.posted_at).min().unwrap_or_else(clock::now);
        let (count, bytes) = (waiting.len(), waiting.iter().map(|pending| pending.size).sum::<usize>());
        let kind = if self.pairing.connection.sends() { "send(s) of" } else { "receive(s) of up to" };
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
    class.error(format!("{} failed: {cause}{remedy}; {pending}", pairing.connection.link.label))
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
        let (connection, completions) = (&comm.pairing.connection, &comm.pairing.connection.completions);
        if completions.size(pending.number).is_none() {
            connection.poll();
        }
        // Read first, since the requests that are done are published before a failure.
        let has_failed = completions.has_failed();
        if let Some(received) = completions.size(pending.number) {
            *lock(&self.pending) = None;
            let size = if connection.sends() { pending.size } else { received };
            return Ok(Some(Completion { size, event: pending.event }));
        }
        // The caller may reuse a buffer once its request has failed.
        if !has_failed || connection.holds_buffers() {
            return Ok(None);
        }
        let error = comm.error(connection.inspect(Endpoint::failure).flatten());
        *lock(&self.pending) = Some(Pending { failed: Some(error.class), ..pending });
        Err(error)
    }
}
