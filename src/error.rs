//! Errors, in the classes by which a scheduler decides between retrying a job and holding it.

use crate::protocol::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// The peer or the network failed.
    Remote,
    /// This host lacks something.
    System,
    /// A mistake that a retry will repeat.
    Usage,
    Argument,
    /// A fault in Braid.
    Internal,
}

#[derive(Debug)]
pub(crate) struct Error {
    pub class: Class,
    /// The warning to log; `None` when it has been logged already.
    pub message: Option<String>,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Class {
    pub fn error(self, message: impl Into<String>) -> Error {
        Error { class: self, message: Some(message.into()) }
    }

    pub fn silent(self) -> Error {
        Error { class: self, message: None }
    }
}

impl From<Failure> for Class {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Unreachable(_) | Failure::PeerGone | Failure::PeerClosed | Failure::Violation(_) => {
                Self::Remote
            }
            Failure::Exhausted(_) => Self::System,
            Failure::Oversize(_) | Failure::WrongKey | Failure::BadBuffer | Failure::Abandoned => Self::Usage,
        }
    }
}
