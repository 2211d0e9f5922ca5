//! Names from release 0.1.0, for the code that was written against it.

/// Deprecated: these are the items of `protocol::handle` under their earlier names.
pub mod card {
    pub use crate::protocol::handle::{
        HANDLE_BYTES as CARD_BYTES, Handle as Card, HandleError as CardError, MAGIC, MAX_RAILS,
        OLDEST_VERSION, Token, VERSION,
    };
}
