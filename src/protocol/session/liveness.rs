//! Tells a peer that cannot be reached from one that is late or paused.
//!
//! The kernel of a late peer still answers TCP, so only trouble that TCP shows is an error: no flow is
//! answered, or flow after flow is lost with data in it. A peer whose Braid says nothing is a warning.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::protocol::flow::{Flow, Flows, SILENT_AFTER, Stage};
use crate::protocol::host::{Host, Time};

/// How often a comm with pending work checks. Timeouts are whole seconds.
const CHECK_EVERY: Duration = Duration::from_millis(500);
/// A longer gap between checks means that this process was paused, which is not the peer's fault.
const LONGEST_STEP: Duration = Duration::from_secs(1);
/// By then TCP has timed out three times on a flow that connected and then stuck.
const PROVEN_AFTER: Duration = Duration::from_secs(2);
/// Keep-alive probes reveal a silence at most this long after it began.
const DETECTION_LAG: Duration = Duration::from_secs(10);
/// New flows get this long to cure a silence, however old it was when it was noticed.
const REDIAL_GRACE: Duration = Duration::from_secs(1);
/// A flow that swallows data is given up in about a second, so losses further apart are not one fault.
const LOSS_LASTS: Duration = Duration::from_secs(3);
/// TCP probes a closed window ever more rarely. Past this long since its last answer, the flow shows nothing.
const WINDOW_PROBE_STALE: Duration = Duration::from_secs(2);
/// A peer gets two pings before it is called unanswering, and they are at least a second apart.
const PING_SHARE: u32 = 4;

#[derive(Debug, Default)]
pub(super) struct Liveness {
    checked: Time,
    progress: u64,
    /// When work began, or a check last saw progress.
    progressed_at: Time,
    pending_for: Duration,
    /// The count of full packets to the peer's host, and whether it has grown since the last check.
    full_packets: u64,
    host_answers: bool,
    /// How long the trouble has lasted, and for how much of that it has been known.
    pub troubled_for: Duration,
    known_for: Duration,
    /// When a check last found no flow answered.
    silent_at: Option<Time>,
    /// When a flow was last lost with data or its first answers in it, and when one last opened.
    data_lost_at: Option<Time>,
    opened_at: Option<Time>,
    /// For each rail, when a receiver last gave up a new flow.
    stuck_at: BTreeMap<usize, Time>,
    /// Every flow's window has long been closed, so that TCP would notice an outage only minutes late.
    is_blind: bool,
    unanswered_for: Duration,
    pinged_after: Duration,
    /// When the peer's Braid answered on some flow while the comm made no progress, and when a check saw it.
    answered_at: Option<(Time, Time)>,
}

impl Liveness {
    pub fn rest(&mut self, now: Time) {
        *self = Self {
            checked: now,
            progressed_at: now,
            progress: self.progress,
            full_packets: self.full_packets,
            ..Self::default()
        };
    }

    pub fn handle_data_lost(&mut self, now: Time) {
        self.data_lost_at = Some(now);
    }

    /// Notes a silent flow that a receiver has closed. A new one lost its first answers, whereas an old
    /// one may only have been forgotten by a firewall. Data counts as lost once no rail in use is spared.
    pub fn handle_given_up(&mut self, flow: &Flow, others: &Flows, now: Time) {
        if flow.is_open() && flow.born >= self.progressed_at && is_recent(Some(flow.born), now) {
            self.stuck_at.insert(flow.rail, now);
            let is_stuck = |it: &Flow| is_recent(self.stuck_at.get(&it.rail).copied(), now);
            if others.iter().filter(|it| it.is_open()).all(is_stuck) {
                self.handle_data_lost(now);
            }
        }
    }

    pub fn handle_opened(&mut self, now: Time) {
        (self.opened_at, self.unanswered_for, self.pinged_after) =
            (Some(now), Duration::ZERO, Duration::ZERO);
    }

    /// A comm whose flows are silent while others pass data to the same host is crowded out, not cut off.
    pub fn handle_full_packets(&mut self, count: u64) {
        self.host_answers |= std::mem::replace(&mut self.full_packets, count) != count;
    }

    /// A receiver may leave a message in its socket until it posts the receive.
    pub fn handle_parked_message(&mut self) {
        self.answered_at = None;
    }

    /// Marks silent flows. Returns for how long the peer has been unreachable, if it is so now.
    /// `progress` is any count that grows when data arrives.
    pub fn check(&mut self, flows: &mut Flows, host: &Host, progress: u64, now: Time) -> Option<Duration> {
        if now < self.next_check() {
            return None;
        }
        let previous = std::mem::replace(&mut self.checked, now);
        let step = (now - previous).min(LONGEST_STEP);
        let pending_for = self.pending_for + step;
        if progress != self.progress {
            *self = Self {
                checked: now,
                progressed_at: now,
                progress,
                pending_for,
                full_packets: self.full_packets,
                ..Self::default()
            };
            return None;
        }
        self.pending_for = pending_for;
        let heard = flows.iter().filter(|flow| flow.is_open()).map(|flow| flow.heard).max();
        if heard > Some(previous) {
            self.answered_at = self.answered_at.or(heard.zip(Some(now)));
            (self.unanswered_for, self.pinged_after) = Default::default();
        } else {
            self.unanswered_for += step;
        }
        let silence = mark_silent_flows(flows, host, now).filter(|_| !self.host_answers);
        self.host_answers = false;
        self.is_blind = flows.iter().next().is_some() && flows.iter().all(|flow| is_stale(flow, host));
        self.mark_overtaken_flows(flows, now);
        self.silent_at = silence.map(|_| now).or(self.silent_at);
        // One check may catch a new flow before it has been given anything to lose.
        let is_calm = self.silent_at.is_none_or(|at| at < previous) && !is_recent(self.data_lost_at, now);
        // A handshake that only the kernel has answered shows a paused peer once it has stood a while.
        let is_settled = flows.iter().any(|flow| flow.is_open() || is_proven(flow, now));
        if is_calm && (is_settled || self.troubled_for.is_zero()) {
            (self.troubled_for, self.known_for) = Default::default();
            return None;
        }
        let earlier = silence.unwrap_or_default().min(self.pending_for).min(DETECTION_LAG);
        self.troubled_for = earlier.max(self.troubled_for + step);
        self.known_for += step;
        let is_current = silence.is_some() || self.data_lost_at.is_some_and(|at| at >= previous);
        (is_current && self.known_for > REDIAL_GRACE).then_some(self.troubled_for)
    }

    /// The peer's Braid has answered on one flow, so another that has waited since well before that is
    /// dead, though a proxy on it acknowledges every byte.
    fn mark_overtaken_flows(&mut self, flows: &mut Flows, now: Time) {
        let Some((answered, _)) = self.answered_at.take_if(|(_, seen)| now >= *seen + SILENT_AFTER) else {
            return;
        };
        for flow in flows.iter_mut() {
            let since = if flow.is_greeting() { Some(flow.born) } else { flow.outbox.unanswered_since() };
            if since.is_some_and(|since| since.max(flow.heard) + SILENT_AFTER <= answered) {
                flow.silent = true;
                self.data_lost_at = flow.is_open().then_some(now).or(self.data_lost_at);
            }
        }
    }

    /// Whether to dial a flow just to hear the peer's Braid, whose silence is a warning at `limit`.
    /// The pauses double, since each ping waits in the listen queue of a stopped peer. A comm that is
    /// blind dials one at once, whose keep-alives then watch the path.
    pub fn poll_ping(&mut self, limit: Duration) -> bool {
        let is_due = std::mem::take(&mut self.is_blind)
            || self.unanswered_for >= ping_gap(limit).max(2 * self.pinged_after);
        if is_due {
            self.pinged_after = self.unanswered_for;
        }
        is_due
    }

    /// For how long the peer's Braid has said nothing, once that is past the limit and a ping. While a dial
    /// has not connected, the network may be at fault, and keep-alives may be about to show it.
    pub fn unanswered(&self, flows: &Flows, limit: Duration) -> Option<Duration> {
        let is_dialing = flows.iter().any(|flow| matches!(flow.stage, Stage::Dialing { .. }));
        Some(self.unanswered_for).filter(|&time| !is_dialing && time >= limit.max(2 * ping_gap(limit)))
    }

    /// Whether the last check found no flow answered, and the peer was not heard in it or by a new flow since.
    pub fn is_silent(&self) -> bool {
        self.silent_at == Some(self.checked) && !self.unanswered_for.is_zero()
    }

    /// Whether handshakes pass and data does not.
    pub fn loses_data(&self, now: Time) -> bool {
        is_recent(self.data_lost_at, now) && is_recent(self.opened_at, now)
    }

    pub fn next_check(&self) -> Time {
        self.checked + CHECK_EVERY
    }
}

fn ping_gap(limit: Duration) -> Duration {
    (limit / PING_SHARE).max(SILENT_AFTER)
}

fn is_proven(flow: &Flow, now: Time) -> bool {
    flow.first_checked.is_some_and(|at| now >= at + PROVEN_AFTER)
}

fn is_stale(flow: &Flow, host: &Host) -> bool {
    host.tcp(flow.id).is_some_and(|tcp| tcp.silence.is_none() && tcp.blocked_for > Some(WINDOW_PROBE_STALE))
}

fn is_recent(event: Option<Time>, now: Time) -> bool {
    event.is_some_and(|at| now < at + LOSS_LASTS)
}

/// Returns the shortest silence, or `None` if some flow shows that the peer's kernel answers. One that
/// awaits an answer, and is too young to have been found silent, shows nothing.
fn mark_silent_flows(flows: &mut Flows, host: &Host, now: Time) -> Option<Duration> {
    let (mut shortest, mut is_answered) = (None::<Duration>, false);
    for flow in flows.iter_mut().filter(|flow| !matches!(flow.stage, Stage::Dialing { .. })) {
        flow.first_checked.get_or_insert(now);
        if is_stale(flow, host) {
            continue;
        }
        let silence = host.silence(flow.id);
        is_answered |= silence.is_none_or(|silence| silence <= SILENT_AFTER && is_proven(flow, now));
        let silence = silence.unwrap_or_default();
        flow.silent = silence > SILENT_AFTER || (flow.silent && silence > Duration::ZERO);
        shortest = Some(shortest.map_or(silence, |other| other.min(silence)));
    }
    (!is_answered).then(|| shortest.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether data counts as lost on giving up flows on these rails at `age`, beside one that is sound on rail 0.
    fn is_data_lost(rails: &[usize], stage: Stage, age: Duration) -> bool {
        let (mut flows, mut liveness) = (Flows::default(), Liveness::default());
        flows.add(0, Stage::Open, Time::ZERO);
        for &rail in rails {
            let id = flows.add(rail, stage, Time::ZERO);
            liveness.handle_given_up(&flows.close(id, false).unwrap(), &flows, age);
        }
        liveness.data_lost_at.is_some()
    }

    #[test]
    fn only_new_open_flows_that_stick_on_every_rail_in_use_count_as_lost_data() {
        let young = LOSS_LASTS - Duration::from_millis(1);
        assert!(is_data_lost(&[0], Stage::Open, young));
        assert!(is_data_lost(&[1, 0], Stage::Open, young));
        assert!(!is_data_lost(&[1], Stage::Open, young));
        assert!(!is_data_lost(&[0], Stage::Greeting, young));
        assert!(!is_data_lost(&[0], Stage::Open, LOSS_LASTS));
    }
}
