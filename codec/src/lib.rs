//! Lossless compression of tensors, fast enough to sit between a buffer and a socket.
//!
//! The codec is told no type, and each chunk decodes alone. README.md describes the format.
//!
//! ```
//! let chunk: Vec<u8> = (0..4096u64).flat_map(u64::to_le_bytes).collect();
//! let (mut packed, mut unpacked) = (vec![0; chunk.len() - 1], vec![0; chunk.len()]);
//!
//! let mut codec = braid_codec::Codec::default();
//! let length = codec.encode(&chunk, &mut packed).expect("small numbers shrink");
//! codec.decode(&packed[..length], &mut unpacked)?;
//! assert_eq!(unpacked, chunk);
//! # Ok::<(), braid_codec::DecodeError>(())
//! ```
#![warn(missing_docs, unreachable_pub)]

mod arch;
mod block;
mod chunk;
mod column;
mod half;
mod levels;
mod lookahead;
mod model;
mod repeats;
mod stream;
#[cfg(test)]
mod tests;
mod vector;

use std::fmt;

pub use arch::Backend;

/// The longest chunk. Its cells are numbered in 16 bits, and the scratch memory is sized for it.
pub const MAX_INPUT: usize = 1 << 20;

/// An encoder and decoder. It allocates about 100 KiB when it is made and nothing afterwards, and
/// no chunk depends on an earlier one.
pub struct Codec {
    backend: Backend,
    scratch: chunk::Scratch,
}

impl Codec {
    /// A codec on the fastest back end that this processor has.
    pub fn new() -> Self {
        Self::with_backend(Backend::fastest())
    }

    /// A codec on the given back end. All of them write the same bytes.
    pub fn with_backend(backend: Backend) -> Self {
        Self { backend, scratch: chunk::Scratch::new() }
    }

    /// Compresses `input` into the start of `output`, and returns the length of the result.
    ///
    /// It returns `None`, with anything left in `output`, if the result does not fit or `input` is
    /// longer than [`MAX_INPUT`]. When `output` is shorter than `input` it first reads a few KiB of
    /// samples, and returns `None` at once if they all look random.
    pub fn encode(&mut self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        if input.len() > MAX_INPUT {
            return None;
        }
        self.backend.encode(&mut self.scratch, input, output)
    }

    /// Restores a chunk into `output`, whose length must be the chunk's original one.
    ///
    /// It stores in no particular order, may read back what it stored, and takes time in proportion
    /// to `output` whatever `input` holds. There is no checksum: damaged input gives either an error
    /// or wrong bytes.
    pub fn decode(&mut self, input: &[u8], output: &mut [u8]) -> Result<(), DecodeError> {
        if output.len() > MAX_INPUT {
            return Err(DecodeError::TooLong);
        }
        self.backend.decode(&mut self.scratch, input, output)
    }
}

impl Default for Codec {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Codec").field("backend", &self.backend).finish_non_exhaustive()
    }
}

/// Why some bytes are not the encoding of a chunk of the given length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecodeError {
    /// The output is longer than [`MAX_INPUT`].
    TooLong,
    /// The input ended before the output was full.
    Truncated,
    /// The output was full before the input ended.
    TrailingBytes,
    /// A header or a count holds what no encoder writes.
    Malformed,
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooLong => "the chunk is longer than any that is compressed",
            Self::Truncated => "the compressed chunk ends too soon",
            Self::TrailingBytes => "the compressed chunk goes on past its end",
            Self::Malformed => "the compressed chunk is malformed",
        })
    }
}

impl std::error::Error for DecodeError {}
