//! Reads a user's tensor from a raw or `.npy` file.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use regex::bytes::Regex;

use super::data::GRAIN;
use super::plan::LONGEST_MESSAGE;
use crate::size;

/// A longer file gives this many pieces from all along it, since the layers of a model differ.
const PIECES: usize = 16;
const PIECE_BYTES: usize = LONGEST_MESSAGE;
/// Braid finds repeats within one chunk. A shorter dump would repeat there, and seem to shrink the more.
const LEAST_BYTES: usize = 512 << 10;
/// NumPy itself reads no header longer than 10,000 bytes.
const HEAD_BYTES: usize = 16 << 10;

const NPY_MAGIC: &[u8] = b"\x93NUMPY";
const CONTAINERS: [(&[u8], &str); 3] = [
    (b"PK\x03\x04", "a zip archive, as torch.save and numpy.savez write"),
    (b"\x1f\x8b\x08", "compressed with gzip"),
    (b"\x80\x02\x8a\x0a", "a pickle, as older releases of torch.save write"),
];

/// A file, and where the tensor's bytes lie in it.
pub struct Dump {
    file: File,
    values: Range<usize>,
}

impl Dump {
    pub fn open(path: &Path) -> Result<Self> {
        Self::locate(path).with_context(|| {
            format!("--data takes random, tensors or a file, and cannot use {}", path.display())
        })
    }

    fn locate(path: &Path) -> Result<Self> {
        // Asked before it is opened, which for a pipe would block.
        let metadata = path.metadata()?;
        ensure!(metadata.is_file(), "it is no regular file, which every rank could read");
        let (file, length) = (File::open(path)?, metadata.len() as usize);
        let mut head = vec![0; length.min(HEAD_BYTES)];
        file.read_exact_at(&mut head, 0)?;
        if let Some((_, kind)) = CONTAINERS.iter().find(|(magic, _)| head.starts_with(magic)) {
            bail!("it is {kind}; write the tensor with numpy.save or tofile");
        }
        let values = if head.starts_with(NPY_MAGIC) { npy_header_bytes(&head)? } else { 0 }..length;
        ensure!(
            values.len() >= LEAST_BYTES,
            "it holds {}, and repeating less than {} would flatter compression; join more tensors in it",
            size::rounded(values.len()),
            size::rounded(LEAST_BYTES)
        );
        Ok(Self { file, values })
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let grains = self.values.len() / GRAIN;
        let mut bytes = vec![0; (grains * GRAIN).min(PIECES * PIECE_BYTES)];
        let is_whole = bytes.len() == grains * GRAIN;
        for (index, piece) in bytes.chunks_mut(PIECE_BYTES).enumerate() {
            let offset = if is_whole { index * PIECE_BYTES } else { index * grains / PIECES * GRAIN };
            self.file
                .read_exact_at(piece, (self.values.start + offset) as u64)
                .context("cannot read --data")?;
        }
        Ok(bytes)
    }
}

/// After the magic come the version, the length of the header's text, and that text.
fn npy_header_bytes(head: &[u8]) -> Result<usize> {
    let (text_at, length) = match head[NPY_MAGIC.len()..] {
        [1, _, a, b, ..] => (10, u32::from_le_bytes([a, b, 0, 0])),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d])),
        _ => bail!("its .npy header is cut short, or of a version after 3"),
    };
    let end = text_at + length as usize;
    let text = head.get(text_at..end).context("its .npy header is damaged or cut short")?;
    let kind = Regex::new(r#"descr['"]\s*:\s*['"](>|.?[OUS])"#).expect("it is valid").captures(text);
    match kind.as_ref().map(|found| &found[1]) {
        None => Ok(end),
        Some(b">") => bail!("its numbers are big-endian, unlike a GPU's"),
        Some(_) => bail!("it holds Python objects or text, not numbers"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(content: &[u8]) -> Result<Vec<u8>> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, content)?;
        Dump::open(file.path())?.read()
    }

    fn npy(version: u8, kind: &str, values: &[u8]) -> Vec<u8> {
        let text = format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': (1,), }}  \n");
        let length = (text.len() as u32).to_le_bytes();
        [NPY_MAGIC, &[version, 0], &length[..if version == 1 { 2 } else { 4 }], text.as_bytes(), values]
            .concat()
    }

    #[test]
    fn raw_and_npy_files_give_their_values() {
        let values: Vec<_> = (0..LEAST_BYTES + 3).map(|index| (index % 251) as u8).collect();
        for content in
            [values.clone(), npy(1, "<f4", &values), npy(2, "|u1", &values), npy(3, "<V2", &values)]
        {
            assert!(read(&content).unwrap() == values[..LEAST_BYTES]);
        }
    }

    #[test]
    fn a_long_file_is_sampled_from_end_to_end() {
        let content: Vec<_> = (0..2 * PIECES as u8).flat_map(|piece| vec![piece; PIECE_BYTES]).collect();
        let firsts: Vec<_> = read(&content).unwrap().into_iter().step_by(PIECE_BYTES).collect();
        assert_eq!(firsts, Vec::from_iter((0..2 * PIECES as u8).step_by(2)));
    }

    #[test]
    fn what_is_no_tensor_is_refused_with_the_reason() {
        let values = vec![0; LEAST_BYTES];
        for (content, reason) in [
            (Vec::new(), "it holds 0 B"),
            (npy(1, "<f4", &values[1..]), "would flatter compression"),
            (npy(1, "|O", &values), "Python objects"),
            (npy(1, ">f4", &values), "big-endian"),
            (npy(4, "<f4", &values), "version after 3"),
            (npy(1, "<f4", &[])[..20].to_vec(), "cut short"),
            ([b"PK\x03\x04", &values[..]].concat(), "torch.save"),
        ] {
            let error = format!("{:#}", read(&content).unwrap_err());
            assert!(error.contains(reason), "{error}");
        }
    }
}
