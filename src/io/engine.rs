//! One turn of a lane: reads what is ready, writes what that made possible, and fires timers.
//!
//! A link is locked to plan a transfer and to report it, never during it.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use nix::sys::epoll::{EpollEvent, EpollFlags};

use super::buffer::Buffer;
use super::clock;
use super::driver::{self, Driver, Kind, Transfer, Verb};
use super::lane::{Job, Lane};
use super::link::{Link, Outlet};
use super::meter::Meter;
use super::regular::Regular;
use super::seal::Seal;
use super::socket::Socket;
use super::zerocopy::Policy;
use crate::protocol::frame::{Frame, HEADER_BYTES};
use crate::protocol::{Batch, Part, ReadPlan, Region, STAGING_BYTES, Time};

/// Flows served in one turn; the others come first in the next.
const EVENTS: usize = 64;
/// Reads of one flow in a turn: a header and its payload, twice. More would starve the caller.
const READ_ROUNDS: usize = 4;

/// An acknowledgement waits for a lull at most this long, well within what a sender allows.
const LONGEST_DEFERRAL: Duration = Duration::from_micros(200);

static INTACT_SEAL: LazyLock<[u8; HEADER_BYTES]> = LazyLock::new(|| Frame::Seal { intact: true }.encode());
static PADDING: [u8; Part::<Buffer>::MAX_PADDING] = [0; _];

pub(super) struct Engine {
    kind: Kind,
    /// Made at the first transfer, by a thread that will use it.
    driver: Option<Driver>,
    zero_copy: Arc<Policy>,
    meter: Meter,
    events: Vec<EpollEvent>,
    regular: Regular,
    reads: Vec<Job>,
    read_again: Vec<Job>,
    writes: Vec<Job>,
    /// Acknowledgements that wait for a lull, or for the next, to which they would add nothing.
    deferred: Vec<Job>,
    deferred_since: Option<Time>,
    expired: Vec<(Arc<Link>, Time)>,
    /// The group in progress. Its sockets stay open even if their flows are closed meanwhile.
    transfers: Vec<Transfer>,
    reading: Vec<(Job, Arc<Socket>, ReadPlan<Buffer>)>,
    writing: Vec<(Job, Arc<Socket>)>,
    staging: Vec<u8>,
    batches: Vec<Batch<Buffer>>,
}

impl Engine {
    pub fn new(kind: Kind, zero_copy: Arc<Policy>, longest_gap: Duration) -> Self {
        Self {
            kind,
            driver: None,
            zero_copy,
            meter: Meter::new(longest_gap),
            events: vec![EpollEvent::empty(); EVENTS],
            regular: Regular::default(),
            reads: Vec::new(),
            read_again: Vec::new(),
            writes: Vec::new(),
            deferred: Vec::new(),
            deferred_since: None,
            expired: Vec::new(),
            transfers: Vec::new(),
            reading: Vec::new(),
            writing: Vec::new(),
            staging: Vec::new(),
            batches: Vec::new(),
        }
    }

    /// With `block`, first sleeps until there is an event. Returns the time at its end.
    pub fn turn(&mut self, lane: &Lane, block: bool) -> Time {
        if !block
            && self.deferred.is_empty()
            && let Some(key) = self.regular.guess()
            && let Some(job) = lane.member(key)
            && let Some(start) = Some(clock::now()).filter(|&now| !lane.is_due(now))
        {
            return self.read_regular(lane, job, start);
        }
        let events = lane.poller.wait(&mut self.events, block && self.deferred.is_empty());
        self.regular.handle_events(events);
        if block {
            lane.resume();
        }
        let start = clock::now();
        if !self.deferred.is_empty()
            && (events.is_empty() || start >= *self.deferred_since.get_or_insert(start) + LONGEST_DEFERRAL)
        {
            self.deferred_since = None;
            self.writes.append(&mut self.deferred);
        }
        if events.is_empty() && self.writes.is_empty() && !lane.is_due(start) {
            return self.account(lane, start, start);
        }
        for event in events {
            let Some((link, flow)) = lane.member(event.data() as usize) else { continue };
            if event.events().contains(EpollFlags::EPOLLERR)
                && let Some(socket) = link.socket(flow).filter(|socket| socket.allows_zero_copy())
            {
                self.zero_copy.reap(socket.raw());
            }
            if event.events().contains(EpollFlags::EPOLLHUP) {
                link.handle_reset(flow);
            }
            if event.events().contains(EpollFlags::EPOLLOUT) {
                link.handle_writable(
                    flow,
                    Outlet { lane, writes: &mut self.writes, deferred: &mut self.deferred },
                );
            }
            if event.events() != EpollFlags::EPOLLOUT {
                self.reads.push((link, flow));
            }
        }
        // In the order of the events, which is the order of arrival.
        self.reads.reverse();
        self.read_all(lane, start);
        // Judged by `start`: a timer must not take an answer that came since for one that is late.
        if lane.is_due(start) {
            lane.take_due(start, &mut self.writes, &mut self.expired);
            while let Some((link, at)) = self.expired.pop() {
                link.handle_timer(
                    at,
                    Outlet { lane, writes: &mut self.writes, deferred: &mut self.deferred },
                );
            }
        }
        self.flush(lane, start);
        self.account(lane, start, clock::now())
    }

    fn read_regular(&mut self, lane: &Lane, job: Job, start: Time) -> Time {
        self.reads.push(job);
        let bytes = self.read_all(lane, start);
        self.regular.handle_read(bytes);
        self.account(lane, start, if bytes > 0 { clock::now() } else { start })
    }

    /// Returns how many bytes came.
    fn read_all(&mut self, lane: &Lane, now: Time) -> usize {
        let mut bytes = 0;
        for _ in 0..READ_ROUNDS {
            while !self.reads.is_empty() {
                bytes += self.read_group(lane);
                self.flush(lane, now);
            }
            self.reads.extend(self.read_again.drain(..).rev());
        }
        self.reads.clear();
        bytes
    }

    /// Writes what was deferred, for a thread that will not be back soon.
    pub fn finish(&mut self, lane: &Lane) {
        while !self.deferred.is_empty() {
            self.writes.append(&mut self.deferred);
            self.flush(lane, clock::now());
        }
    }

    /// Runs `change`, and makes the writes that it leads to. Returns the time at the end.
    pub fn act(&mut self, lane: &Lane, change: impl FnOnce(Outlet, Time)) -> Time {
        let start = clock::now();
        change(Outlet { lane, writes: &mut self.writes, deferred: &mut self.deferred }, start);
        if self.writes.is_empty() {
            return start;
        }
        self.flush(lane, start);
        self.account(lane, start, clock::now())
    }

    fn account(&mut self, lane: &Lane, start: Time, end: Time) -> Time {
        if let Some(saturated) = self.meter.record(start, end) {
            lane.set_saturated(saturated);
        }
        end
    }

    fn width(&mut self) -> usize {
        self.driver.get_or_insert_with(|| Driver::new(self.kind)).width()
    }

    fn read_group(&mut self, lane: &Lane) -> usize {
        let width = self.width();
        if self.staging.is_empty() {
            self.staging = vec![0; width * STAGING_BYTES];
        }
        self.transfers.clear();
        self.reading.clear();
        for staging in self.staging.chunks_mut(STAGING_BYTES).take(width) {
            let mut jobs = std::iter::from_fn(|| self.reads.pop());
            let Some((job, (socket, plan))) =
                jobs.find_map(|job| job.0.plan_read(job.1).map(|plan| (job, plan)))
            else {
                break;
            };
            let mut transfer = Transfer::new(socket.raw(), Verb::Read);
            if let Some((buffer, bytes)) = &plan.direct {
                transfer.push(buffer.iovec(bytes));
            }
            transfer.push(driver::slice_mut(&mut staging[..plan.staging]));
            self.transfers.push(transfer);
            self.reading.push((job, socket, plan));
        }
        self.run();
        let now = clock::now();
        let results = self.transfers.iter().zip(self.staging.chunks(STAGING_BYTES));
        for (((link, flow), _socket, plan), (transfer, staging)) in self.reading.drain(..).zip(results) {
            let outcome = transfer.outcome.unwrap_or(Err(libc::EAGAIN));
            link.finish_read(
                flow,
                plan,
                outcome,
                staging,
                now,
                Outlet { lane, writes: &mut self.writes, deferred: &mut self.deferred },
            );
            if outcome == Ok(transfer.size()) {
                self.read_again.push((link, flow));
            }
        }
        self.transfers.iter().filter_map(|transfer| transfer.outcome?.ok()).sum()
    }

    /// Writes until every flow has nothing left or a full socket. Flow windows bound that.
    fn flush(&mut self, lane: &Lane, now: Time) {
        while !self.writes.is_empty() {
            let width = self.width();
            self.batches.resize_with(width, Batch::default);
            self.transfers.clear();
            self.writing.clear();
            let group = self.writes.len().min(width);
            for (link, flow) in self.writes.drain(..group) {
                let batch = &mut self.batches[self.writing.len()];
                if let Some(socket) = link.plan_write(flow, batch) {
                    self.transfers.push(write_transfer(&socket, batch, &link.seal, &self.zero_copy, now));
                    self.writing.push(((link, flow), socket));
                }
            }
            self.run();
            let now = clock::now();
            let results = self.transfers.iter().zip(&self.batches);
            for (((link, flow), _socket), (transfer, batch)) in self.writing.drain(..).zip(results) {
                let outcome = transfer.outcome.unwrap_or(Err(libc::EAGAIN));
                let full = outcome != Ok(transfer.size());
                link.finish_write(
                    flow,
                    batch,
                    outcome,
                    full,
                    now,
                    Outlet { lane, writes: &mut self.writes, deferred: &mut self.deferred },
                );
            }
        }
    }

    fn run(&mut self) {
        if let Some(driver) = &mut self.driver {
            // SAFETY: each slice is this engine's own memory, untouched since the transfer was
            // built, or a caller's buffer, which its plan pins until it is handed back.
            unsafe { driver.run(&mut self.transfers, &self.zero_copy) };
        }
    }
}

/// The kernel reads a zero-copy write long after the call, so such a write holds only a payload and
/// its seal: a header's memory is reused at once.
fn write_transfer(
    socket: &Socket,
    batch: &Batch<Buffer>,
    seal: &Seal,
    policy: &Policy,
    now: Time,
) -> Transfer {
    let parts = batch.parts();
    let is_lent = |part: &Part<Buffer>| match part {
        Part::Payload { region, .. } => policy.covers(region.size()),
        Part::Seal { total, .. } => policy.covers(*total),
        Part::Inline(_) | Part::Padding(_) => false,
    };
    let first_lent = parts.iter().position(is_lent);
    let voidable = first_lent.and_then(|_| seal.bytes());
    let method = voidable.and_then(|_| policy.method(socket.allows_zero_copy(), now));
    let (verb, count) = match first_lent.zip(method) {
        None => (Verb::Write, parts.len()),
        Some((0, method)) => {
            policy.handle_used(now);
            (Verb::WriteZeroCopy(method), parts.iter().take_while(|part| is_lent(part)).count())
        }
        Some((before, _)) => (Verb::WriteMore, before),
    };
    let mut transfer = Transfer::new(socket.raw(), verb);
    for part in &parts[..count] {
        transfer.push(match (part, voidable) {
            (Part::Inline(bytes), _) => driver::slice(&batch.inline()[bytes.clone()]),
            (Part::Payload { region, bytes, .. }, _) => region.iovec(bytes),
            (Part::Seal { bytes, .. }, Some(seal)) => driver::slice(&seal[bytes.clone()]),
            (Part::Seal { bytes, .. }, None) => driver::slice(&INTACT_SEAL[bytes.clone()]),
            (Part::Padding(len), _) => driver::slice(&PADDING[..*len]),
        });
    }
    transfer
}
