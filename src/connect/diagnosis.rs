//! Puts into words why a comm does not reach its peer, and what to change.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use super::candidates::Candidates;
use crate::host::nic;
use crate::host::route::{Reach, Route};
use crate::protocol::{Endpoint, Failure, Region, Symptom, Time};
use crate::sync::lock;
use crate::telemetry::log;

/// Trouble is reported after this long if the kernel has named a cause.
const WARN_WITH_CAUSE_AFTER: Duration = Duration::from_secs(1);
/// A process has many comms with a peer, and says each thing about it at most this often.
const REPEAT_AFTER: Duration = Duration::from_secs(600);
/// More would bury the message.
const ERRORS_NAMED: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Topic {
    Refused,
    Unreachable,
    Unanswered,
    Mtu,
    Detour,
    Damage,
    NoBbr,
}

/// What a process has said lately about each peer's host.
#[derive(Default)]
pub(crate) struct Notices(Mutex<HashMap<(IpAddr, Topic), Time>>);

impl Notices {
    fn is_news(&self, peer: IpAddr, topic: Topic, now: Time) -> bool {
        let mut said = lock(&self.0);
        if said.get(&(peer, topic)).is_some_and(|&at| now < at + REPEAT_AFTER) {
            return false;
        }
        said.retain(|_, at| now < *at + REPEAT_AFTER);
        said.insert((peer, topic), now);
        true
    }
}

/// What an endpoint says of itself, copied so that the words can be found without its lock.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Health {
    pub has_connected: bool,
    pub has_failed: bool,
    pub symptom: Option<Symptom>,
    pub packet_limit: Option<u16>,
    pub damaged_frames: u64,
}

impl Health {
    pub fn of(endpoint: &Endpoint<impl Region>, now: Time) -> Self {
        Self {
            has_connected: endpoint.has_connected(),
            has_failed: endpoint.failure().is_some(),
            symptom: endpoint.symptom(),
            packet_limit: endpoint.confirmed_packet_limit(),
            damaged_frames: endpoint.tally(now).damaged_frames,
        }
    }
}

/// What is known of one comm.
pub(crate) struct Diagnosis<'a> {
    /// Such as "sending to gpu-7 (192.0.2.7:41234) on eth0".
    pub label: &'a str,
    pub health: Health,
    pub rails: &'a [Candidates],
}

impl Diagnosis<'_> {
    /// Warns of what has not failed the comm yet. `before` is its health at the last call.
    pub fn warn(&self, notices: &Notices, before: Health, now: Time) {
        let is_news = |topic| notices.is_news(self.rails[0].best().remote.ip(), topic, now);
        if let Some(limit) = self.health.packet_limit
            && before.packet_limit.is_none()
            && is_news(Topic::Mtu)
        {
            let advice = self.mtu_advice();
            log::warn(&format!(
                "{}: large packets were lost, so it sends at most {limit} bytes in each; {advice}",
                self.label
            ));
        }
        if self.health.damaged_frames > before.damaged_frames && is_news(Topic::Damage) {
            log::warn(&format!(
                "{}: a frame arrived damaged, and was sent again. A NIC, an offload or a switch between the two \
                 hosts corrupts data that TCP's checksum passes; `braid top` counts such frames",
                self.label
            ));
        }
        let Some(symptom) = self.health.symptom.filter(|_| !self.health.has_failed) else {
            return;
        };
        let has_cause = self.errors().next().is_some();
        let is_due = |time| symptom.is_worth_a_warning() || (has_cause && time >= WARN_WITH_CAUSE_AFTER);
        let text = match symptom {
            Symptom::Refused if is_news(Topic::Refused) => self.cause(Failure::PeerGone),
            Symptom::Unreachable(time) | Symptom::DataLost(time)
                if is_due(time) && is_news(Topic::Unreachable) =>
            {
                self.cause(Failure::Unreachable(time))
            }
            Symptom::Unanswered(time) if is_news(Topic::Unanswered) => format!(
                "the peer's Braid has not answered for {:.0} s, though TCP reports no fault: its process is \
                 stopped, or a proxy or sandbox hides that it is cut off",
                time.as_secs_f64()
            ),
            _ => return,
        };
        log::warn(&format!("{} is still trying: {text}", self.label));
    }

    pub fn report_no_bbr(&self, notices: &Notices, now: Time) {
        if notices.is_news(self.rails[0].best().remote.ip(), Topic::NoBbr, now) {
            log::info(&format!(
                "{} loses packets on a long path, and this host does not allow BBR, so it takes more flows; \
                 add bbr to net.ipv4.tcp_allowed_congestion_control",
                self.label
            ));
        }
    }

    /// Says that a rail has connected on another route than NCCL chose. It is a warning if that
    /// one should have worked.
    pub fn report_detour(&self, rail: usize, route: usize, notices: &Notices, now: Time) {
        let Candidates { chosen, list, .. } = &self.rails[rail];
        let (first, Route { local, remote, .. }) = (&list[0].route, &list[route].route);
        let has_fallen_back = (local.interface.index, remote) != (first.local.interface.index, &first.remote);
        if (has_fallen_back || local.interface.index != chosen.index)
            && notices.is_news(remote.ip(), Topic::Detour, now)
        {
            let text = format!("{} goes by {} to {remote}", self.label, local.interface.name);
            if has_fallen_back {
                let (name, tried) = (&first.local.interface.name, first.remote);
                log::warn(&format!(
                    "{text}, since {tried} did not answer by {name}; `braid check` looks for the cause"
                ));
            } else {
                log::info(&format!("{text}, since no route leads to the peer by {}", chosen.name));
            }
        }
    }

    /// A failure's cause, with all that the kernel and the routes add to it.
    pub fn cause(&self, failure: Failure) -> String {
        if !matches!(failure, Failure::Unreachable(_) | Failure::PeerGone | Failure::PeerClosed) {
            return failure.to_string();
        }
        let Route { remote, reach, .. } = *self.rails[0].best();
        let is_new = !self.health.has_connected;
        if is_new && reach == Reach::ThisHost && !remote.ip().is_loopback() {
            return format!(
                "the peer's address {} is this host's own, and the peer is not there. Unless it has exited, it is \
                 on a host with the same address, as on a container bridge: set NCCL_SOCKET_IFNAME to an \
                 interface that joins the hosts",
                remote.ip()
            );
        }
        let mut parts = vec![failure.to_string()];
        let errors: Vec<_> = self.errors().take(ERRORS_NAMED).collect();
        parts.extend((!errors.is_empty()).then(|| format!("the kernel last said {}", errors.join(", "))));
        let (theirs, ours) = if remote.is_ipv4() { ("IPv4", "IPv6") } else { ("IPv6", "IPv4") };
        let chosen = &self.rails[0].chosen;
        parts.extend(match self.health.symptom {
            _ if failure == Failure::PeerClosed => None,
            Some(Symptom::DataLost(_)) => {
                Some(format!("handshakes pass but data does not; {}", self.mtu_advice()))
            }
            _ if is_new && chosen.address.is_ipv4() != remote.is_ipv4() => Some(format!(
                "the peer offers {theirs} and {} has {ours}: give both hosts one family, and set \
                 NCCL_SOCKET_FAMILY to it",
                chosen.name
            )),
            _ if is_new && remote.ip().is_loopback() => {
                Some("a peer on another host must not have NCCL_SOCKET_IFNAME name loopback".into())
            }
            _ if is_new => Some("check NCCL_SOCKET_IFNAME, the routes and the firewall on both hosts".into()),
            _ => None,
        });
        parts.join("; ")
    }

    /// The kernel's last error for each listener.
    fn errors(&self) -> impl Iterator<Item = String> {
        let mut named = Vec::new();
        let failed =
            self.rails.iter().flat_map(|rail| &rail.list).filter_map(|it| Some((it.route.remote, it.errno?)));
        failed
            .filter(move |(remote, _)| {
                !named.contains(remote) && {
                    named.push(*remote);
                    true
                }
            })
            .map(|(remote, errno)| format!("\"{}\" for {remote}", io::Error::from_raw_os_error(errno)))
    }

    fn mtu_advice(&self) -> String {
        let interface = &self.rails[0].best().local.interface;
        let mtu = nic::mtu(interface).map(|mtu| format!(" ({mtu})")).unwrap_or_default();
        format!(
            "the MTU of {}{mtu} may be more than a switch or the peer takes: make them agree",
            interface.name
        )
    }
}
