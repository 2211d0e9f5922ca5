//! Why a comm can go no further.

use std::fmt;
use std::time::Duration;

use super::wire::frame::Oversize;

/// Trouble with no known cause is reported once it has outlasted a link's flap or a route's change.
const WARN_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Not even the peer's kernel has answered for this long.
    Unreachable(Duration),
    /// Dials are refused: nothing listens there any more, or a firewall says so.
    PeerGone,
    PeerClosed,
    /// The peer sent what no Braid would.
    Violation(&'static str),
    Oversize(Oversize),
    WrongKey,
    /// No flow could be opened, for want of a local resource; holds the `errno`.
    Exhausted(i32),
    /// A request named memory that is not mapped.
    BadBuffer,
    /// The caller took back a buffer, or closed the comm, before the request was done.
    Abandoned,
}

/// What ails a comm that may yet recover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    Refused,
    /// No flow has been answered for this long.
    Unreachable(Duration),
    /// For this long flows have opened, and then lost their data.
    DataLost(Duration),
    /// TCP shows no fault, but the peer's Braid has said nothing for this long.
    Unanswered(Duration),
}

impl Symptom {
    pub fn is_worth_a_warning(self) -> bool {
        !matches!(self, Self::Unreachable(time) | Self::DataLost(time) if time < WARN_AFTER)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Unreachable(time) => {
                write!(f, "the peer has been unreachable for {:.0} s", time.as_secs_f64())
            }
            Self::PeerGone => {
                f.write_str("the peer's process is gone, or a firewall rejects its connections")
            }
            Self::PeerClosed => f.write_str("the peer has closed this connection, or no longer knows it"),
            Self::Violation(what) => write!(f, "the peer broke the protocol with {what}"),
            Self::Oversize(Oversize { sent, room }) => write!(
                f,
                "a send of {sent} bytes met a receive of {room} bytes; the ranks disagree on a size or a setting"
            ),
            Self::WrongKey => {
                f.write_str("the ranks have different keys; give all the same NCCL_BRAID_KEY_FILE")
            }
            Self::Exhausted(errno) => {
                write!(
                    f,
                    "this process cannot open a connection: {}",
                    std::io::Error::from_raw_os_error(errno)
                )
            }
            Self::BadBuffer => f.write_str("a request names memory that this process cannot access"),
            Self::Abandoned => f.write_str("a buffer was deregistered while a request still used it"),
        }
    }
}
