//! Reads the kernel's view of a flow, in the protocol's terms.

use std::time::Duration;

use crate::protocol::TcpInfo;
use crate::sys::socket::Socket;

/// One unanswered probe may merely be on its way.
const MISSED_PROBES: u8 = 2;
/// TCP has retried for over a second by this many timeouts in a row.
const STUCK_RETRANSMITS: u8 = 3;

/// A sandbox's kernel may leave it all blank, which reads as a flow that is well.
///
/// A flow that `sends_on_long_path` turns to BBR at its first loss. On shorter paths BBR overflows shared
/// queues, and with no loss its pacing only delays a message.
pub(crate) fn inspect(socket: &Socket, sends_on_long_path: bool) -> TcpInfo {
    let Some(info) = socket.info() else { return TcpInfo::default() };
    let micros = |micros: u32| Duration::from_micros(micros.into());
    let last_answer = Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
    // The peer's packets may arrive while ours do not.
    let retried = if info.tcpi_retransmits >= STUCK_RETRANSMITS { info.tcpi_retransmits } else { 0 };
    let stuck = micros(info.tcpi_rto) * retried.into() / 2;
    let min_round_trip = (1..u32::MAX).contains(&info.tcpi_min_rtt).then(|| micros(info.tcpi_min_rtt));
    TcpInfo {
        silence: (info.tcpi_unacked > 0 || info.tcpi_probes >= MISSED_PROBES).then(|| last_answer.max(stuck)),
        blocked_for: (info.tcpi_unacked == 0 && info.tcpi_notsent_bytes > 0).then_some(last_answer),
        min_round_trip,
        round_trip: micros(info.tcpi_rtt),
        acked: info.tcpi_bytes_acked,
        path_mtu: Some(info.tcpi_pmtu).filter(|&mtu| mtu > 0),
        is_loss_limited: sends_on_long_path && info.tcpi_total_retrans > 0 && !socket.prefer_bbr(),
    }
}
