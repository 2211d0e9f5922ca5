//! The sending half of TCP, as Linux has it: what may go now, loss recovery and the timers.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use nccl_net_braid::protocol::Time;

use super::cubic::Cubic;
use super::network::SocketOptions;
use super::packet::{Ack, Data, LARGEST};
use super::ranges::Ranges;
use super::receiver::FIRST_WINDOW;
use super::round_trip::RoundTrip;

/// A packet, and a connection's share of the host's queue, hold about this long at its rate.
const BURST_TIME: Duration = Duration::from_millis(1);
/// `tcp_tso_rtt_log`: a near peer is sent larger packets, by an amount that halves with each of these.
const NEAR: Duration = Duration::from_micros(512);
/// What a tail loss probe waits beyond two round trips.
const PROBE_MARGIN: Duration = Duration::from_millis(2);
/// What the kernel adds to a segment before it rounds its memory up to a power of two.
const SEGMENT_OVERHEAD: usize = 640;

/// Both kinds of repair last until the bytes sent before they began are acknowledged.
#[derive(Clone, Copy, Debug)]
enum State {
    Open,
    /// Proportional rate reduction, RFC 6937, from a window of `from` bytes.
    Recovery {
        until: usize,
        from: usize,
        delivered: usize,
        sent: usize,
    },
    /// After a timeout. `undo` is the window and the threshold, should it prove spurious.
    Loss {
        until: usize,
        undo: Option<(f64, f64)>,
    },
}

#[derive(Debug)]
pub struct Sender {
    pub mss: usize,
    options: SocketOptions,
    /// Offsets in the stream: taken from the process, transmitted once, acknowledged, and allowed.
    pub written: usize,
    pub sent: usize,
    acked: usize,
    window_end: usize,
    buffer: usize,
    largest_buffer: usize,
    /// What was transmitted between the positions `accounted` and `transmitted`.
    flight: VecDeque<Range<usize>>,
    accounted: usize,
    pub transmitted: usize,
    /// A timeout gave up on all before this position.
    written_off: usize,
    lost: Ranges,
    /// Bytes that wait in the host's queue.
    pub queued: usize,
    state: State,
    cubic: Cubic,
    pub round_trip: RoundTrip,
    /// The position that ends this round trip, and the most bytes in flight in it and in the one before.
    round_end: usize,
    peaks: [usize; 2],
    last_sent: Time,
    /// When the timer started, if it runs.
    timer: Option<Time>,
    probed: bool,
    backoff: u32,
    pub timeouts: u32,
}

impl Sender {
    pub fn new(mss: usize, largest_buffer: usize, options: SocketOptions) -> Self {
        let mut sender = Self {
            mss,
            options,
            written: 0,
            sent: 0,
            acked: 0,
            window_end: FIRST_WINDOW.min(largest_buffer),
            buffer: 0,
            largest_buffer,
            flight: VecDeque::new(),
            accounted: 0,
            transmitted: 0,
            written_off: 0,
            lost: Ranges::default(),
            queued: 0,
            state: State::Open,
            cubic: Cubic::default(),
            round_trip: RoundTrip::new(Duration::ZERO),
            round_end: 0,
            peaks: [0; 2],
            last_sent: Time::ZERO,
            timer: None,
            probed: false,
            backoff: 0,
            timeouts: 0,
        };
        sender.grow_buffer();
        sender
    }

    /// Linux keeps room for two windows.
    fn grow_buffer(&mut self) {
        let wanted = 2 * self.cubic.window as usize * (self.mss + SEGMENT_OVERHEAD).next_power_of_two();
        self.buffer = self.buffer.max(wanted).min(self.largest_buffer);
    }

    pub fn unsent(&self) -> usize {
        self.written - self.sent
    }

    /// What the plugin makes of several timeouts in a row.
    pub fn stuck_for(&self) -> Duration {
        if self.backoff >= 3 { self.timeout() * self.backoff / 2 } else { Duration::ZERO }
    }

    pub fn unacked(&self) -> usize {
        self.sent - self.acked
    }

    /// Bytes that a write may add. The limit on unsent bytes is checked between packets.
    pub fn room(&self) -> usize {
        let allowed = self.options.unsent_limit.saturating_sub(self.unsent());
        (self.buffer - (self.written - self.acked)).min(allowed.min(self.buffer).next_multiple_of(LARGEST))
    }

    /// Whether a writer that found the socket full would now write again.
    pub fn is_writable(&self) -> bool {
        let wakes = 3 * (self.written - self.acked) <= 2 * self.buffer
            && 2 * self.unsent() < self.options.unsent_limit;
        wakes || (self.options.spins && self.room() > 0)
    }

    pub fn window(&self) -> usize {
        self.cubic.window as usize * self.mss
    }

    fn in_flight(&self) -> usize {
        self.transmitted - self.accounted.max(self.written_off)
    }

    /// The retransmission timeout, with its back-off.
    pub fn timeout(&self) -> Duration {
        let first = self.round_trip.smoothed + self.options.rto_min.max(4 * self.round_trip.variation);
        first.saturating_mul(2_u32.saturating_pow(self.backoff)).min(self.options.rto_max)
    }

    /// The next packet, with nothing new from offset `stop` on.
    pub fn poll_packet(&mut self, stop: usize, now: Time) -> Option<Data> {
        let end = self.written.min(stop);
        if self.acked < self.written {
            self.timer.get_or_insert(now);
        }
        let next = self.lost.first().unwrap_or(self.sent..end.min(self.window_end));
        if next.is_empty() {
            return None;
        }
        if self.unacked() == 0 {
            self.cubic.handle_idle(now - self.last_sent, self.timeout(), now);
            (self.last_sent, self.timer) = (now, Some(now));
        }
        let gain = if self.cubic.window < self.cubic.threshold / 2.0 { 2.0 } else { 1.2 };
        let burst = gain * self.window() as f64 * BURST_TIME.div_duration_f64(self.round_trip.smoothed);
        let bonus = LARGEST.unbounded_shr(self.round_trip.least.div_duration_f64(NEAR) as u32);
        let goal = ((burst as usize).saturating_add(bonus).min(LARGEST) / self.mss).max(2) * self.mss;
        let room = self.window().saturating_sub(self.in_flight()) / self.mss * self.mss;
        let len = next.len().min(goal).min(room);
        // A small packet is put off while an acknowledgement is due that will allow a larger one.
        let small = len < goal && next.start + len < end && len < self.window() / 3;
        let deferred = small && self.in_flight() > 0 && matches!(self.state, State::Open);
        let host_is_full = self.queued >= (burst as usize).min(self.largest_buffer).max(2 * len);
        (len > 0 && !deferred && !host_is_full).then(|| self.transmit(next.start..next.start + len, now))
    }

    fn transmit(&mut self, bytes: Range<usize>, now: Time) -> Data {
        let data = Data { offset: bytes.start, len: bytes.len(), position: self.transmitted, sent_at: now };
        if self.lost.first().is_some_and(|lost| lost.start == bytes.start) {
            self.lost.remove_below(bytes.end);
        }
        if let State::Recovery { sent, .. } = &mut self.state {
            *sent += data.len;
        }
        (self.sent, self.last_sent) = (self.sent.max(bytes.end), now);
        (self.transmitted, self.queued) = (self.transmitted + data.len, self.queued + data.len);
        self.peaks[0] = self.peaks[0].max(self.in_flight());
        self.flight.extend((data.len > 0).then_some(bytes));
        data
    }

    /// `received` is the peer's own record, and stands for selective acknowledgements.
    pub fn handle_ack(&mut self, ack: Ack, received: &Ranges, now: Time) {
        if let State::Loss { undo, .. } = &mut self.state
            && ack.position > self.accounted
            && let Some(before) = undo.take().filter(|_| ack.position <= self.written_off)
        {
            (self.cubic.window, self.cubic.threshold) = before;
            (self.state, self.written_off) = (State::Open, 0);
        }
        let (delivered, lost) = self.account(ack.position, received);
        let advanced = ack.arrived > self.acked;
        (self.acked, self.window_end) = (self.acked.max(ack.arrived), self.window_end.max(ack.window_end));
        self.lost.remove_below(self.acked);
        if delivered > 0 || advanced {
            (self.timer, self.probed, self.backoff) = ((self.acked < self.written).then_some(now), false, 0);
        }
        if self.accounted > self.round_end {
            (self.round_end, self.peaks) = (self.transmitted, [0, self.peaks[0]]);
            self.cubic.begin_round(now);
        }
        if let Some(sent_at) = ack.echo {
            self.round_trip.sample(now - sent_at);
            self.cubic.sample(now - sent_at, self.round_trip.least, now);
        }
        self.change_state();
        self.adjust_window(delivered, advanced && lost == 0, now);
    }

    /// No path reorders, so what was transmitted before `position` is either delivered or lost.
    /// Returns the bytes of each.
    fn account(&mut self, position: usize, received: &Ranges) -> (usize, usize) {
        let (count, mut lost) = (position.saturating_sub(self.accounted), 0);
        while self.accounted < position {
            let first = &mut self.flight[0];
            let bytes = first.start..first.end.min(first.start + position - self.accounted);
            (first.start, self.accounted) = (bytes.end, self.accounted + bytes.len());
            if first.start == first.end {
                self.flight.pop_front();
            }
            received.gaps(bytes, |gap| {
                lost += gap.len();
                self.lost.insert(gap);
            });
        }
        (count - lost, lost)
    }

    fn change_state(&mut self) {
        match self.state {
            State::Recovery { until, .. } if self.acked >= until => {
                (self.cubic.window, self.state) = (self.cubic.threshold, State::Open)
            }
            State::Loss { until, .. } if self.acked >= until => self.state = State::Open,
            _ => {}
        }
        if matches!(self.state, State::Open) && self.lost.first().is_some() {
            self.state = State::Recovery { until: self.sent, from: self.window(), delivered: 0, sent: 0 };
            self.cubic.handle_loss();
        }
    }

    fn adjust_window(&mut self, newly_delivered: usize, repairing: bool, now: Time) {
        let (mss, in_flight) = (self.mss, self.in_flight());
        if let State::Recovery { from, delivered, sent, .. } = &mut self.state {
            *delivered += newly_delivered;
            let target = self.cubic.threshold as usize * mss;
            let allowed = if in_flight > target {
                (target * *delivered / *from).saturating_sub(*sent)
            } else {
                let earned = delivered.saturating_sub(*sent).max(newly_delivered);
                (earned + if repairing { mss } else { 0 }).min(target - in_flight)
            };
            let least = if *sent == 0 || in_flight == 0 { mss } else { 0 };
            return self.cubic.window = (in_flight + allowed.max(least)).div_ceil(mss) as f64;
        }
        // A window that is not used does not grow. Deferral leaves up to a packet of it unused.
        let peak = self.peaks[0].max(self.peaks[1]);
        let unused = if self.cubic.in_slow_start() { peak } else { LARGEST.min(self.window() / 3) };
        if peak + unused >= self.window() {
            self.cubic.grow(newly_delivered as f64 / mss as f64, self.round_trip.least, now);
            self.grow_buffer();
        }
    }

    fn would_probe(&self) -> bool {
        !self.probed && self.unacked() > 0 && matches!(self.state, State::Open)
    }

    pub fn deadline(&self) -> Option<Time> {
        // A lone segment's acknowledgement may be delayed, so its probe waits for as long as a timeout.
        let margin = if self.unacked() > self.mss { PROBE_MARGIN } else { self.options.rto_min };
        let probe = if self.would_probe() { 2 * self.round_trip.smoothed + margin } else { Duration::MAX };
        Some(self.timer? + self.timeout().min(probe))
    }

    /// Returns a probe of the window, a tail loss probe or a retransmission.
    pub fn handle_timeout(&mut self, now: Time) -> Option<Data> {
        self.timer = Some(now);
        if self.queued > 0 {
            return None;
        }
        if self.would_probe() {
            self.probed = true;
            return Some(self.transmit(self.sent - self.unacked().min(self.mss)..self.sent, now));
        }
        self.backoff += 1;
        if self.unacked() > 0 {
            let undo = match self.state {
                State::Loss { undo, .. } => undo,
                State::Recovery { .. } => None,
                State::Open => {
                    let before = (self.cubic.window, self.cubic.threshold);
                    self.cubic.handle_loss();
                    Some(before)
                }
            };
            self.cubic.handle_timeout();
            (self.state, self.written_off) = (State::Loss { until: self.sent, undo }, self.transmitted);
            self.timeouts += 1;
        }
        Some(self.transmit(self.acked..self.sent.min(self.acked + self.mss), now))
    }
}
