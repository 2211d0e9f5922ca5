//! Braid's files under a root folder, and the steps that change them safely under running jobs.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

const FILES: [&str; 2] = ["libnccl-net-braid.so", "braid"];
/// Not lib64: ldconfig scans that, and would link the library's soname, making it every job's default.
const FOLDER: &str = "braid";
const LINK_FOLDER: &str = "lib64";
const LINK_NAME: &str = "libnccl-net.so";
/// Relative, since pods see the root under another path. A link with this text is known to be Braid's.
const LINK_TEXT: &str = "../braid/libnccl-net-braid.so";
/// Pods run as any user.
const MODE: u32 = 0o755;

#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Absent,
    Installed,
    /// Installed, and loaded by jobs that name no plugin.
    Default,
}

pub struct Node {
    payload: PathBuf,
    root: PathBuf,
}

impl Node {
    pub fn new(payload: PathBuf, root: PathBuf) -> Result<Self> {
        ensure!(root.is_dir(), "{root:?} is not a folder; is the volume mounted?");
        Ok(Self { payload, root })
    }

    pub fn apply(&self, wanted: Wanted) -> Result<()> {
        // Two pods can overlap on a node, and would share the staging names.
        let root = File::open(&self.root).with_context(|| format!("cannot open {:?}", self.root))?;
        root.lock().with_context(|| format!("cannot lock {:?}", self.root))?;
        if wanted != Wanted::Default && self.is_default() {
            remove(&self.link())?;
        }
        match wanted {
            Wanted::Absent => self.uninstall(),
            Wanted::Installed => self.install(),
            Wanted::Default => self.install().and_then(|()| self.become_default()),
        }
    }

    pub fn check(&self, wanted: Wanted) -> Result<()> {
        for name in FILES {
            let path = self.installed(name);
            if wanted == Wanted::Absent {
                ensure!(!path.exists(), "{path:?} is still there");
            } else {
                ensure!(self.is_current(name)?, "{path:?} is missing or is not this image's");
            }
        }
        match (wanted == Wanted::Default, self.is_default()) {
            (true, false) => bail!("{:?} is not a link to Braid", self.link()),
            (false, true) => bail!("{:?} is still a link to Braid", self.link()),
            _ => Ok(()),
        }
    }

    fn install(&self) -> Result<()> {
        let mut stale = Vec::new();
        for name in FILES {
            if !self.is_current(name)? {
                stale.push(name);
            }
        }
        if stale.is_empty() {
            return Ok(());
        }
        let folder = self.root.join(FOLDER);
        create_folder(&folder)?;
        // Every file is whole on disk before any is renamed, so a full disk leaves the old release as it was.
        if let Err(error) = stale.iter().try_for_each(|name| self.stage(name)) {
            for name in stale {
                let _ = fs::remove_file(self.staged(name));
            }
            return Err(error);
        }
        for name in stale {
            // A rename leaves running jobs the file that they mapped; writing in place would crash them.
            let path = self.installed(name);
            fs::rename(self.staged(name), &path).with_context(|| format!("cannot replace {path:?}"))?;
            println!("installed {path:?}");
        }
        File::open(&folder).and_then(|f| f.sync_all()).with_context(|| format!("cannot sync {folder:?}"))
    }

    fn stage(&self, name: &str) -> Result<()> {
        let path = self.staged(name);
        remove(&path)?;
        let write = || {
            let mut file = File::create_new(&path)?;
            io::copy(&mut File::open(self.payload.join(name))?, &mut file)?;
            file.set_permissions(Permissions::from_mode(MODE))?;
            file.sync_all()
        };
        write().with_context(|| format!("cannot write {path:?}"))
    }

    fn become_default(&self) -> Result<()> {
        if self.is_default() {
            return Ok(());
        }
        create_folder(&self.root.join(LINK_FOLDER))?;
        let link = self.link();
        // symlink never replaces a name, even one that appears at this moment.
        match symlink(LINK_TEXT, &link) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => bail!(
                "{link:?} is another plugin, and was left alone. Braid is installed beside it: \
                 select it with NCCL_NET_PLUGIN, or remove the other plugin"
            ),
            outcome => outcome.with_context(|| format!("cannot link {link:?}"))?,
        }
        println!("linked {link:?}");
        Ok(())
    }

    fn uninstall(&self) -> Result<()> {
        for name in FILES {
            remove(&self.installed(name))?;
            remove(&self.staged(name))?;
        }
        // The folder stays if it holds someone else's files or is a mount point.
        let _ = fs::remove_dir(self.root.join(FOLDER));
        Ok(())
    }

    fn is_current(&self, name: &str) -> Result<bool> {
        let source = self.payload.join(name);
        let wanted = fs::read(&source).with_context(|| format!("cannot read {source:?}"))?;
        let path = self.installed(name);
        let looks_right = fs::symlink_metadata(&path).is_ok_and(|found| {
            found.len() == wanted.len() as u64 && found.permissions().mode() & 0o777 == MODE
        });
        Ok(looks_right && fs::read(&path).is_ok_and(|found| found == wanted))
    }

    fn is_default(&self) -> bool {
        fs::read_link(self.link()).is_ok_and(|text| text == Path::new(LINK_TEXT))
    }

    fn installed(&self, name: &str) -> PathBuf {
        self.root.join(FOLDER).join(name)
    }

    fn staged(&self, name: &str) -> PathBuf {
        self.installed(&format!(".{name}.new"))
    }

    fn link(&self) -> PathBuf {
        self.root.join(LINK_FOLDER).join(LINK_NAME)
    }
}

fn create_folder(path: &Path) -> Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(MODE))),
    }
    .with_context(|| format!("cannot create {path:?}"))
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {path:?}"))?,
    }
    println!("removed {path:?}");
    Ok(())
}
