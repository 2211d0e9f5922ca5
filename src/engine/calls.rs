//! What NCCL's threads do to a comm: post, poll and close.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::buffer::Buffer;
use super::connection::{Connection, Locker};
use super::flow::Flow;
use super::scratch::Scratch;
use super::task::{READABLE, WOKEN, WRITABLE};
use crate::protocol::{Endpoint, FlowReport, SharedEndpoint, Time};
use crate::sys::clock;
use crate::sys::socket::Socket;

/// A caller reads the flow that it is waiting for without asking epoll, which takes a system call
/// out of each message's latency. The other flows are served after this long.
const LONGEST_WITHOUT_EPOLL: Duration = Duration::from_micros(20);

/// An open flow, as the counters show it.
pub(crate) struct FlowView {
    pub report: FlowReport,
    flow: Arc<Flow>,
}

impl FlowView {
    pub fn socket(&self) -> &Socket {
        &self.flow.socket
    }
}

impl Connection {
    /// Posts a request, and returns the time. It leaves the writing to the next poll, as NCCL's Socket does, so
    /// that sends which are posted in a row share a system call and a packet.
    pub fn post(self: &Arc<Self>, buffer: Buffer) -> Time {
        self.call(|scratch| {
            let mut locker = Locker::new(self, None, true);
            let now = locker.with(|endpoint, now| {
                endpoint.post(buffer, now);
                now
            });
            self.guarded(|| locker.run_copies(&mut scratch.codec));
            let now = now.unwrap_or_else(clock::now);
            if self.engine.is_exiting.load(Relaxed) {
                self.run_all_flows(scratch);
            } else if !self.is_on_workers.load(Relaxed) {
                self.engine.handle_called(now);
            } else if !self.engine.callers.queue.is_empty() {
                // Its flows may be among those, and its polls will not run them.
                self.engine.serve_callers(scratch, false, now);
            }
            now
        })
    }

    /// Advances what no worker does, for a caller that waits for this comm.
    pub fn poll(self: &Arc<Self>) {
        let is_exiting = self.engine.is_exiting.load(Relaxed);
        if self.is_on_workers.load(Relaxed) && !is_exiting {
            return self.help_workers();
        }
        self.call(|scratch| {
            let now = clock::now();
            if is_exiting {
                return self.run_all_flows(scratch);
            }
            let is_poll_due = now >= self.engine.polled_at.get() + LONGEST_WITHOUT_EPOLL;
            if !self.engine.callers.queue.is_empty() {
                return self.engine.serve_callers(scratch, is_poll_due, now);
            }
            let lone_flow = (!is_poll_due).then(|| self.lone_flow()).flatten();
            let needs_poll = lone_flow.is_none();
            if let Some(flow) = lone_flow.filter(|flow| flow.state.notify(READABLE)) {
                flow.run(scratch);
            }
            self.engine.serve_callers(scratch, needs_poll, now);
        });
    }

    /// As in a fork-join pool, a thread that waits takes a flow that every worker is too busy for. It spins on
    /// a core anyway, which is a quarter of a small rank's. It posts nothing meanwhile, so each worker must have
    /// a flow waiting. To find that they have not takes no lock.
    fn help_workers(&self) {
        let workers = self.engine.workers(&self.link.routes[0]).size();
        if let Some(flow) = self.executor(0).queue.pop_surplus(workers) {
            // Not as a `call`, which would tell the supervisor that the callers' flows are attended.
            self.engine.with_scratch(|scratch| flow.run(scratch));
            self.engine.callers.wake();
        }
    }

    fn call<T>(self: &Arc<Self>, run: impl FnOnce(&mut Scratch) -> T) -> T {
        self.engine.calls.fetch_add(1, Relaxed);
        let result = self.engine.with_scratch(|scratch| {
            scratch.called_on = Arc::as_ptr(self).addr();
            run(scratch)
        });
        self.engine.calls.fetch_sub(1, Relaxed);
        result
    }

    fn lone_flow(&self) -> Option<Arc<Flow>> {
        self.locked(|state| state.flows().next().filter(|_| state.flows().count() == 1).cloned()).flatten()
    }

    /// At exit no other thread runs them, and epoll's word on them may have been taken and left unused.
    fn run_all_flows(self: &Arc<Self>, scratch: &mut Scratch) {
        let mut locker = Locker::new(self, None, true);
        let flows: Vec<_> = locker.change(|state, _| state.flows().cloned().collect()).unwrap_or_default();
        self.guarded(|| locker.run_copies(&mut scratch.codec));
        for flow in flows.into_iter().filter(|flow| flow.state.notify(WOKEN | READABLE | WRITABLE)) {
            flow.run(scratch);
        }
        self.engine.callers.run_queued(scratch);
    }

    /// Abandons what is pending and starts to say Bye. Returns whether anything was pending.
    pub fn close(self: &Arc<Self>) -> bool {
        let was_pending = self.update(|state, now| {
            let was_pending = state.endpoint.done() < state.endpoint.posted();
            state.endpoint.close(now);
            // At exit, they were not run while the comm had buffers.
            state.flows().for_each(Flow::schedule);
            was_pending
        });
        self.wake_executors(false);
        was_pending.unwrap_or(true)
    }

    /// For a caller whose buffers are still whole: copies the first sends, so that they outlast a close.
    pub fn keep_pending_sends(self: &Arc<Self>) {
        self.update(|state, _| state.endpoint.keep_pending_sends());
        // A worker may have taken one of the copies.
        while self.inspect(Endpoint::is_keeping_sends) == Some(true) {
            std::thread::yield_now();
        }
    }

    /// See [`Endpoint::promise_delivery`](crate::protocol::Endpoint::promise_delivery).
    pub fn promise_delivery(&self) {
        self.locked(|state| state.endpoint.promise_delivery());
    }

    /// Whether the peer could lose something if this process ended now.
    pub fn owes_peer(&self) -> bool {
        self.inspect(Endpoint::owes_peer) == Some(true)
    }

    /// Whether some thread is running one of its flows or copies.
    pub fn is_active(&self) -> bool {
        self.active.load(SeqCst) > 0
    }

    pub fn flows(&self) -> Vec<FlowView> {
        let views = self.locked(|state| {
            let view = |report: FlowReport| Some(FlowView { report, flow: state.flow(report.id)?.clone() });
            state.endpoint.flows().filter_map(view).collect()
        });
        views.unwrap_or_default()
    }
}
