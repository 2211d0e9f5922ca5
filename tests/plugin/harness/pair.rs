//! Two ranks, and a stream from one to the other.

use std::time::Duration;

use super::stream::Progress;
use super::{Handle, Network, Rank, Settings, Stream, Traffic, wait_for, wait_until};

impl Rank {
    pub fn listen(&self) -> Handle {
        self.run((), |job, ()| {
            let (listener, handle) = job.nccl().listen(job.device).unwrap();
            job.listeners.push(listener);
            handle
        })
    }

    pub fn start_connect(&self, handle: Handle) -> super::rank::Pending<'_, Result<(), i32>> {
        self.start(handle, |job, handle| {
            job.nccl().connect(job.device, handle).map(|comm| job.comms.push(comm))
        })
    }

    pub fn accept(&self) {
        self.run((), |job, ()| job.comms.push(job.listeners.pop().unwrap().accept().unwrap()));
    }

    pub fn progress(&self) -> Progress {
        self.run((), |job, ()| *job.streams[0].progress())
    }

    /// Lets its stream post `count` more requests than it has, and returns how many that makes.
    pub fn allow(&self, count: u64) -> u64 {
        self.run(count, |job, count| {
            let mut progress = job.streams[0].progress();
            progress.limit = progress.posted.saturating_add(count);
            progress.limit
        })
    }

    #[track_caller]
    pub fn wait_until_done(&self, count: u64) {
        wait_until(&format!("{count} requests to be done"), || {
            let progress = self.progress();
            assert!(progress.done >= count || progress.failure.is_none(), "{progress:?}");
            progress.done >= count
        });
    }

    /// The error that ends its stream, and when it came.
    #[track_caller]
    pub fn failure(&self) -> (i32, Duration) {
        wait_for("an error", || self.progress().failure)
    }

    pub fn destroy(&self) {
        self.run((), |job, ()| job.destroy());
    }
}

pub struct Pair {
    pub sender: Rank,
    pub receiver: Rank,
}

impl Pair {
    pub fn on_loopback(settings: Settings) -> Self {
        Self { sender: Rank::on_loopback(settings), receiver: Rank::on_loopback(settings) }
    }

    pub fn on(network: &Network, settings: Settings) -> Self {
        Self { sender: Rank::on(&network.near, settings), receiver: Rank::on(&network.far, settings) }
    }

    pub fn ranks(&self) -> [&Rank; 2] {
        [&self.sender, &self.receiver]
    }

    #[track_caller]
    pub fn connect(&self) {
        self.sender.start_connect(self.receiver.listen()).wait().unwrap();
        self.receiver.accept();
    }

    /// Makes both ranks use their first two devices as one.
    pub fn fused(self) -> Self {
        for rank in self.ranks() {
            rank.run((), |job, ()| job.device = job.nccl().fuse(&[0, 1]).unwrap());
        }
        self
    }

    /// Connects if need be, and prepares a stream that posts nothing yet.
    #[track_caller]
    pub fn idle(self, traffic: Traffic) -> Self {
        if self.sender.run((), |job, ()| job.comms.is_empty()) {
            self.connect();
        }
        for rank in self.ranks() {
            rank.run(traffic, |job, traffic| job.streams.push(Stream::start(job.comms[0], traffic)));
        }
        self
    }

    /// A stream without end, which is under way on return.
    #[track_caller]
    pub fn streaming(self, traffic: Traffic) -> Self {
        let pair = self.idle(traffic);
        if traffic == Traffic::Small {
            // Unpaced, it would take a core and reach no other state.
            pair.pace(Duration::from_micros(200));
        }
        pair.resume();
        pair.advance();
        pair
    }

    pub fn resume(&self) {
        self.receiver.allow(u64::MAX);
        self.sender.allow(u64::MAX);
    }

    pub fn pace(&self, gap: Duration) {
        self.sender.run(gap, |job, gap| job.streams[0].progress().pace = gap);
    }

    /// Moves `count` messages of an idle stream.
    #[track_caller]
    pub fn transfer(&self, count: u64) {
        let total = self.sender.allow(count);
        self.receiver.run(total, |job, total| job.streams[0].progress().limit = total);
        self.receiver.wait_until_done(total);
        self.sender.wait_until_done(total);
    }

    /// Waits for messages that are posted only after this call.
    #[track_caller]
    pub fn advance(&self) {
        self.receiver.wait_until_done(self.sender.progress().posted + 16);
    }

    /// Checks that all that was posted arrives, and that neither rank has had cause to warn.
    #[track_caller]
    pub fn finish(&self) {
        self.transfer(0);
        for rank in self.ranks() {
            rank.assert_no_warning();
        }
        for rank in [&self.receiver, &self.sender] {
            rank.destroy();
            rank.assert_no_warning();
        }
    }
}
