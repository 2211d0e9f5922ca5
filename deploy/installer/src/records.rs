//! A node's folder of records, which jobs of any user write and the exporter reads.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use walkdir::WalkDir;

/// Setgid hands each record to the exporter's group. Sticky lets only its writer and the folder's owner
/// delete it.
const MODE: u32 = 0o3777;
const EXTENSION: &str = "braid";
/// Any job can put a file here, and the exporter's memory is limited. No record comes near this size.
const LARGEST_RECORD: u64 = 16 << 20;

/// Needs root with CAP_CHOWN, and no other capability.
pub fn share(folder: &Path, owner: u32) -> Result<()> {
    let change = || {
        let found = fs::metadata(folder)?;
        if found.mode() & 0o7777 != MODE {
            // Only the owner may change the mode, and only a member of the group may set setgid.
            chown(folder, Some(0), Some(0))?;
            fs::set_permissions(folder, Permissions::from_mode(MODE))?;
        }
        chown(folder, Some(owner), Some(owner))
    };
    change().with_context(|| format!("cannot give {folder:?} to user {owner}"))
}

/// The image has no tar, which `kubectl cp` needs.
pub fn pack(folder: &Path, out: impl Write) -> Result<()> {
    fs::read_dir(folder).with_context(|| format!("cannot list {folder:?}"))?;
    let mut archive = tar::Builder::new(out);
    let complain = |error: &walkdir::Error| eprintln!("braid-installer: left out: {error}");
    for entry in WalkDir::new(folder).into_iter().flat_map(|entry| entry.inspect_err(complain)) {
        let path = entry.path();
        if !entry.file_type().is_file() || path.extension().is_none_or(|it| it != EXTENSION) {
            continue;
        }
        match read(path) {
            Ok((mut header, bytes)) => {
                archive.append_data(&mut header, path.strip_prefix(folder)?, &*bytes)?
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {} // It has just been pruned.
            Err(error) => eprintln!("braid-installer: left out: {path:?}: {error}"),
        }
    }
    Ok(archive.into_inner()?.flush()?)
}

fn read(path: &Path) -> io::Result<(tar::Header, Vec<u8>)> {
    // By now the name may be that of a link or a pipe.
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags.bits()).open(path)?;
    let (mut header, mut bytes) = (tar::Header::new_gnu(), Vec::new());
    header.set_metadata(&file.metadata()?);
    header.set_size(file.take(LARGEST_RECORD).read_to_end(&mut bytes)? as u64);
    Ok((header, bytes))
}
