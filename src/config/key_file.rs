//! Reads `NCCL_BRAID_KEY_FILE`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Far more than any key. It stops a read of `/dev/urandom`.
const LONGEST: u64 = 64 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The key, without the blanks and line ends by which copies of a file differ. The error is a sentence.
pub fn read_key(path: &Path) -> Result<Vec<u8>, String> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(LONGEST + 1).read_to_end(&mut bytes)?;
        let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
        let key: Vec<_> = text.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).collect();
        match key.is_empty() {
            _ if bytes.len() as u64 > LONGEST => {
                Err(io::Error::other(format!("it is over {} KiB", LONGEST >> 10)))
            }
            true => Err(io::Error::other("it is empty")),
            false => Ok(key),
        }
    };
    read().map_err(|error| format!("cannot use NCCL_BRAID_KEY_FILE={}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_the_same_however_it_was_saved() {
        let path = std::env::temp_dir().join(format!("braid-key-{}", std::process::id()));
        for text in ["c2Vj\ncmV0", "c2Vj\ncmV0\n", "\u{feff}c2Vj\r\ncmV0 \r\n"] {
            std::fs::write(&path, text).unwrap();
            assert_eq!(read_key(&path).unwrap(), b"c2VjcmV0");
        }
        std::fs::remove_file(&path).unwrap();
    }

    #[test]
    fn what_is_no_key_is_refused_with_its_cause() {
        for (path, cause) in
            [("/dev/null", "empty"), ("/dev/zero", "over 64 KiB"), ("/no/key", "No such file")]
        {
            assert!(read_key(Path::new(path)).unwrap_err().contains(cause));
        }
    }
}
