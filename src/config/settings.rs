//! The values that variables set.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use crate::protocol::Compression;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    Auto,
    Uring,
    Epoll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZeroCopy {
    Auto,
    On,
    Off,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub enable: bool,
    pub timeout: Option<Duration>,
    pub port_range: Option<RangeInclusive<u16>>,
    pub max_flows: usize,
    pub checksum: bool,
    /// `None` follows NCCL's own TLS and the key file.
    pub encrypt: Option<bool>,
    pub key_file: Option<PathBuf>,
    pub compression: Compression,
    /// `None` leaves the count to Braid.
    pub workers: Option<usize>,
    pub cpus: Option<Vec<usize>>,
    /// Workers stay off the CPUs below this one.
    pub first_cpu: usize,
    pub placement: bool,
    pub io: Io,
    pub zero_copy: ZeroCopy,
    pub zero_copy_min: usize,
    pub stats: bool,
    pub record_dir: Option<PathBuf>,
    pub speed_mbit: Option<u32>,
    pub latency_us: Option<u32>,
}

/// Stores a value, or returns `None` and changes nothing if it is not acceptable.
pub(super) type Apply = fn(&mut Settings, &str) -> Option<()>;
