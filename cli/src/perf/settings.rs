//! The flags that say how every rank uses its transport.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::value_parser;
use serde::{Deserialize, Serialize};

use super::plan::Shape;
use crate::plugin::{Choice, Source, find_libnccl};

/// NCCL's own limit.
const MAX_CHANNELS: i64 = 64;

#[derive(clap::Args, Clone, Serialize, Deserialize)]
#[command(next_help_heading = "Transport")]
pub struct Settings {
    /// NCCL channels, each with connections of its own
    #[arg(long, global = true, default_value_t = 2, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_CHANNELS))]
    pub channels: u8,
    /// How many of them send and receive use for each peer
    #[arg(long, global = true, env = "NCCL_NCHANNELS_PER_NET_PEER", default_value_t = 1, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_CHANNELS))]
    channels_per_peer: u8,
    /// Which of the transport's devices to use
    #[arg(long, global = true, default_value_t = 0, value_name = "INDEX")]
    pub(super) device: usize,
    /// The libnccl to take NCCL's Socket transport from [default: the Python environment's, or the loader's]
    #[arg(long, global = true, env = "BRAID_LIBNCCL", value_name = "FILE")]
    pub(super) libnccl: Option<PathBuf>,
    /// Give up on a rank that is absent or silent, or a transfer that stands still, for this long
    #[arg(short = 'T', long, global = true, default_value_t = 60, value_name = "SECONDS", value_parser = value_parser!(u64).range(2..=86_400))]
    pub(super) timeout: u64,
}

impl Settings {
    /// Fails if a transport's library is missing, which a comparison would otherwise learn minutes in.
    pub fn find(&self, plugin: &Choice) -> Result<()> {
        match &plugin.source {
            Source::Socket => find_libnccl(self.libnccl.as_deref()),
            // The loader searches for a bare name.
            Source::Library(path) if path.components().count() > 1 => path
                .metadata()
                .map(drop)
                .with_context(|| format!("cannot load the plugin {}", path.display())),
            Source::Library(_) | Source::Braid => Ok(()),
        }
    }

    pub(super) fn shape(&self, rank: usize, ranks: usize) -> Shape {
        let channels_per_peer = self.channels_per_peer.min(self.channels).into();
        Shape { rank, ranks, channels: self.channels.into(), channels_per_peer }
    }
}
