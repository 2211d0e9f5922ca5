//! What timed messages hold. It decides what a compressing transport gains, so every result names it.

use std::ops::Range;
use std::path::PathBuf;
use std::str::FromStr;

use braid_codec::Codec;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::element::mix;

/// Messages start at multiples of this, which keeps elements and rows of embeddings in place.
pub const GRAIN: usize = 512;
/// As much as the buffers of NCCL's two channels, so that a sender's caches fare alike.
const RANDOM_BYTES: usize = 8 << 20;
/// What Braid usually compresses at once.
pub const CHUNK_BYTES: usize = 128 << 10;
const PAGE_BYTES: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Data {
    #[default]
    Random,
    Tensors,
    File(PathBuf),
}

impl FromStr for Data {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text.trim().to_lowercase().as_str() {
            "" => return Err("expected random, tensors or a file"),
            "random" => Self::Random,
            "tensors" | "tensor" => Self::Tensors,
            _ => Self::File(text.into()),
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    #[value(aliases = ["float", "float32", "f32"])]
    Fp32,
    /// fp32 on the wire, from gradients that were computed in bf16
    #[value(aliases = ["amp", "mixed", "bf16-mixed"])]
    Autocast,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(aliases = ["half", "float16", "f16"])]
    Fp16,
}

impl Precision {
    pub fn bytes(self) -> usize {
        match self {
            Self::Fp32 | Self::Autocast => 4,
            Self::Bf16 | Self::Fp16 => 2,
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Data")]
#[group(id = "content")]
pub struct Flags {
    /// What messages hold: random, tensors, or a raw or .npy file [default: random; tensors for dlrm]
    #[arg(long, global = true, value_name = "random|tensors|FILE")]
    pub data: Option<Data>,
    /// Of generated tensors, and of dlrm's values [default: as -d or the model file says, else fp32]
    #[arg(long, global = true, value_enum, ignore_case = true)]
    pub precision: Option<Precision>,
}

/// The flags, with a benchmark's defaults filled in.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Content {
    pub data: Data,
    pub precision: Precision,
}

impl Content {
    pub fn describe(&self) -> String {
        let precision = format!("{:?}", self.precision).to_lowercase();
        let source = match &self.data {
            Data::Tensors => return format!("{precision} tensors"),
            Data::Random => "random".into(),
            // Titles are parsed at their semicolons.
            Data::File(path) => format!("file {}", path.file_name().unwrap_or_default().display())
                .replace(|it: char| it.is_control() || it == ';', "_"),
        };
        if self.precision == Precision::Fp32 { source } else { format!("{source} as {precision}") }
    }
}

pub fn random() -> Vec<u8> {
    let words: Vec<_> =
        (1..=(RANDOM_BYTES / size_of::<u64>()) as u64).map(|index| mix(index).to_le_bytes()).collect();
    words.into_flattened()
}

/// What Braid's codec leaves of `bytes`, as a share of them.
pub fn compressed_share(bytes: &[u8]) -> f64 {
    let (mut codec, mut output) = (Codec::new(), vec![0; CHUNK_BYTES]);
    let sent = |chunk: &[u8]| codec.encode(chunk, &mut output[..chunk.len() - 1]).unwrap_or(chunk.len());
    bytes.chunks(CHUNK_BYTES).map(sent).sum::<usize>() as f64 / bytes.len() as f64
}

/// The bytes that timed messages are sent from. Every rank has the same, so a receiver knows what is due.
/// Nothing is copied while the clock runs, since on a real host the GPU does that.
pub struct Pool {
    memory: Vec<u8>,
    start: usize,
    parts: Vec<Range<usize>>,
}

/// One kind of tensor, or all that there is.
pub struct Part {
    /// A multiple of [`GRAIN`].
    pub bytes: Vec<u8>,
    pub longest_message: usize,
}

impl Pool {
    /// Each part is followed by its own start, so that a message may begin anywhere in it.
    pub fn new(parts: &[Part]) -> Self {
        let room = |part: &Part| (part.bytes.len() + part.longest_message).next_multiple_of(PAGE_BYTES);
        let mut memory = Vec::<u8>::with_capacity(PAGE_BYTES + parts.iter().map(room).sum::<usize>());
        // On a page, as NCCL's buffers are: the speed of a copy depends on its alignment.
        let start = memory.as_ptr().align_offset(PAGE_BYTES);
        memory.resize(start, 0);
        let mut ranges = Vec::new();
        for part in parts {
            let (first, end) = (memory.len() - start, memory.len() + room(part));
            ranges.push(first..first + part.bytes.len());
            while memory.len() < end {
                memory.extend_from_slice(&part.bytes[..part.bytes.len().min(end - memory.len())]);
            }
        }
        Self { memory, start, parts: ranges }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.memory[self.start..]
    }

    /// A pool of one part serves every `index`.
    fn part(&self, index: usize) -> &Range<usize> {
        &self.parts[index % self.parts.len()]
    }

    /// Where the message `id` lies in [`Pool::bytes`]. Each lies elsewhere, so a stale one is a wrong one.
    pub fn message(&self, part: usize, id: u64, bytes: usize) -> Range<usize> {
        let part = self.part(part);
        let start = part.start + mix(id) as usize % (part.len() / GRAIN) * GRAIN;
        start..start + bytes
    }

    pub fn compressed_shares(&self) -> Vec<f64> {
        self.parts.iter().map(|part| compressed_share(&self.bytes()[part.clone()])).collect()
    }

    pub fn checksum(&self) -> u64 {
        self.bytes().as_chunks().0.iter().fold(0, |sum, word| mix(sum ^ u64::from_le_bytes(*word)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_bytes_do_not_shrink() {
        assert_eq!(compressed_share(&random()), 1.0);
    }

    #[test]
    fn a_message_starts_anywhere_in_its_part_and_goes_on_at_the_start() {
        let part =
            |first: u8| Part { bytes: [[first; GRAIN], [first + 1; GRAIN]].concat(), longest_message: 5000 };
        let pool = Pool::new(&[part(10), part(20)]);
        let grains =
            |id| Vec::from_iter(pool.bytes()[pool.message(1, id, 5000)].iter().step_by(GRAIN).copied());
        let seen: std::collections::BTreeSet<_> = (0..20).map(grains).collect();
        assert_eq!(Vec::from_iter(seen), [[20, 21].repeat(5), [21, 20].repeat(5)]);
        assert!(pool.bytes().as_ptr().addr().is_multiple_of(PAGE_BYTES));
    }
}
