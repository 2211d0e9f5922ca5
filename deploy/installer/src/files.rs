//! Changes to a folder that are safe under running jobs: each name is replaced whole, by a rename.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};

/// Pods run as any user.
const MODE: u32 = 0o755;

/// A file or link under a hidden name, ready to take its place. It is deleted if it does not.
pub struct Staged {
    hidden: PathBuf,
    path: PathBuf,
}

impl Staged {
    fn begin(path: &Path) -> Result<Self> {
        let hidden = hidden_name(path);
        remove_one(&hidden)?;
        Ok(Self { hidden, path: path.into() })
    }

    pub fn copy(source: &Path, path: &Path, modified: SystemTime) -> Result<Self> {
        let staged = Self::begin(path)?;
        let write = || {
            let mut file = File::create_new(&staged.hidden)?;
            io::copy(&mut File::open(source)?, &mut file)?;
            file.set_permissions(Permissions::from_mode(MODE))?;
            file.set_modified(modified)?;
            file.sync_all()
        };
        write().with_context(|| format!("cannot copy {source:?} to {path:?}"))?;
        Ok(staged)
    }

    /// A rename leaves running jobs the file that they mapped; writing in place would crash them.
    pub fn replace(self) -> Result<()> {
        self.finish(fs::rename(&self.hidden, &self.path))
    }

    /// Fails if the name is taken, even at this very moment.
    pub fn create(self) -> Result<()> {
        self.finish(fs::hard_link(&self.hidden, &self.path))
    }

    fn finish(&self, named: io::Result<()>) -> Result<()> {
        named
            .and_then(|()| File::open(self.path.with_file_name("."))?.sync_all())
            .with_context(|| format!("cannot install {:?}", self.path))?;
        println!("installed {:?}", self.path);
        Ok(())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.hidden);
    }
}

fn hidden_name(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.new", path.file_name().unwrap_or_default().display()))
}

pub fn is_copy(source: &Path, path: &Path) -> Result<bool> {
    let wanted = fs::read(source).with_context(|| format!("cannot read {source:?}"))?;
    let looks_right = fs::symlink_metadata(path)
        .is_ok_and(|found| found.len() == wanted.len() as u64 && found.permissions().mode() & 0o777 == MODE);
    Ok(looks_right && fs::read(path).is_ok_and(|found| found == wanted))
}

pub fn is_link(text: &Path, path: &Path) -> bool {
    fs::read_link(path).is_ok_and(|found| found == text)
}

pub fn link(text: &Path, path: &Path) -> Result<()> {
    if is_link(text, path) {
        return Ok(());
    }
    let staged = Staged::begin(path)?;
    symlink(text, &staged.hidden).with_context(|| format!("cannot link {path:?}"))?;
    staged.replace()
}

pub fn create_folder(path: &Path) -> Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(MODE))),
    }
    .with_context(|| format!("cannot create {path:?}"))
}

/// Also removes what a killed installer had staged for this name.
pub fn remove(path: &Path) -> Result<()> {
    remove_one(path).and_then(|()| remove_one(&hidden_name(path)))
}

fn remove_one(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {path:?}"))?,
    }
    println!("removed {path:?}");
    Ok(())
}
