//! ROOT/lib64/libnccl-net.so, which jobs load if they name no plugin.
//!
//! The installers of Fast Socket, TCPX, TCPXO and gIB `cp` over this name, and Braid gives way to them.
//! It puts a copy there: through a link, `cp` would write into Braid's own library, or fail in a
//! container that mounts only lib64.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fmt, fs};

use anyhow::{Result, ensure};

use crate::files::{self, Staged};

/// Braid knows its copy by this time of modification, which any write erases. It spells "brai".
const MARK: Duration = Duration::from_secs(0x6272_6169);

pub struct DefaultPlugin(PathBuf);

/// Another plugin has the name.
#[derive(Debug)]
pub struct Taken(PathBuf);

impl fmt::Display for Taken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?} is another plugin, and was left alone. Braid is installed beside it: \
             select it with NCCL_NET_PLUGIN, or remove the other plugin",
            self.0
        )
    }
}

impl std::error::Error for Taken {}

impl DefaultPlugin {
    pub fn under(root: &Path) -> Self {
        Self(root.join("lib64/libnccl-net.so"))
    }

    pub fn set(&self, library: &Path) -> Result<()> {
        self.ensure_not_taken()?;
        if files::is_copy(library, &self.0)? {
            return Ok(());
        }
        files::create_folder(&self.0.with_file_name(""))?;
        let staged = Staged::copy(library, &self.0, SystemTime::UNIX_EPOCH + MARK)?;
        // Another installer may have come during the copy.
        if self.is_braid() { staged.replace() } else { staged.create() }
    }

    pub fn unset(&self) -> Result<()> {
        if self.is_braid() { files::remove(&self.0) } else { Ok(()) }
    }

    pub fn check_set(&self, library: &Path) -> Result<()> {
        self.ensure_not_taken()?;
        ensure!(files::is_copy(library, &self.0)?, "{:?} is not a copy of {library:?}", self.0);
        Ok(())
    }

    pub fn check_unset(&self) -> Result<()> {
        ensure!(!self.is_braid(), "{:?} is still Braid", self.0);
        Ok(())
    }

    fn ensure_not_taken(&self) -> Result<()> {
        ensure!(self.is_braid() || fs::symlink_metadata(&self.0).is_err(), Taken(self.0.clone()));
        Ok(())
    }

    fn is_braid(&self) -> bool {
        let modified = fs::symlink_metadata(&self.0).and_then(|found| found.modified());
        modified.is_ok_and(|time| time == SystemTime::UNIX_EPOCH + MARK)
    }
}
