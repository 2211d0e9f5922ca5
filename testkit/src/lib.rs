//! What the `braid` command, the referee and the tests share. It does not depend on the plugin.

pub mod libnccl;
pub mod library;
pub mod network;
pub mod process;
pub mod skip;
pub mod table;
