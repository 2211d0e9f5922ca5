//! Braid's files under a root folder.
//!
//! ```text
//! braid/releases/VERSION/     the command and the library of each release that was ever installed
//! braid/braid                 a link into the current release
//! braid/libnccl-net-braid.so  likewise
//! ```
//!
//! Links are relative, since pods see the root under another path. The command takes the library beside
//! its own real path, so a job under `braid run` stays with one release while the links change.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use crate::default_plugin::DefaultPlugin;
use crate::files::{self, Staged};

/// The file of the image that names its release.
const VERSION: &str = "VERSION";
const LIBRARY: &str = "libnccl-net-braid.so";
const FILES: [&str; 2] = [LIBRARY, "braid"];
/// The name that AMD's RCCL looks for. It is a link beside each library.
const RCCL_LINK: &str = "librccl-net-braid.so";
/// Not lib64: ldconfig scans that, and would link the library's soname, making it every job's default.
const FOLDER: &str = "braid";
const RELEASES: &str = "releases";

pub enum Wanted {
    Absent,
    /// This image's release is there for jobs that pin it.
    Beside,
    /// That, and the links lead to it. With `default`, jobs also load it unasked.
    Current {
        default: bool,
    },
}

pub struct Node {
    payload: PathBuf,
    version: String,
    root: PathBuf,
    folder: PathBuf,
    default: DefaultPlugin,
}

impl Node {
    pub fn new(payload: PathBuf, root: PathBuf) -> Result<Self> {
        ensure!(root.is_dir(), "{root:?} is not a folder; is the volume mounted?");
        let named = payload.join(VERSION);
        let version = fs::read_to_string(&named).with_context(|| format!("cannot read {named:?}"))?;
        Ok(Self {
            payload,
            version: version.trim().into(),
            folder: root.join(FOLDER),
            default: DefaultPlugin::under(&root),
            root,
        })
    }

    pub fn apply(&self, wanted: &Wanted) -> Result<()> {
        // Two pods can overlap on a node, and would share the staging names.
        let root = File::open(&self.root).with_context(|| format!("cannot open {:?}", self.root))?;
        root.lock().with_context(|| format!("cannot lock {:?}", self.root))?;
        match wanted {
            Wanted::Absent => self.default.unset().and_then(|()| self.uninstall()),
            Wanted::Beside => self.install(),
            Wanted::Current { default: false } => {
                self.default.unset()?;
                self.install()?;
                self.switch()
            }
            Wanted::Current { default: true } => {
                self.install()?;
                self.switch()?;
                self.default.set(&self.folder.join(LIBRARY))
            }
        }
    }

    pub fn check(&self, wanted: &Wanted) -> Result<()> {
        match wanted {
            Wanted::Absent => {
                for path in self.folders().iter().flat_map(|folder| names_in(folder)) {
                    ensure!(path.symlink_metadata().is_err(), "{path:?} is still there");
                }
                self.default.check_unset()
            }
            Wanted::Beside => self.check_installed(),
            Wanted::Current { default } => {
                self.check_installed()?;
                for (text, path) in self.links() {
                    ensure!(files::is_link(&text, &path), "{path:?} is not a link to {text:?}");
                }
                if *default {
                    self.default.check_set(&self.folder.join(LIBRARY))
                } else {
                    self.default.check_unset()
                }
            }
        }
    }

    fn install(&self) -> Result<()> {
        let release = self.create_release()?;
        // Every file is whole on disk before any is renamed, so a full disk leaves the node as it was.
        let stage = |name| Staged::copy(&self.payload.join(name), &release.join(name), SystemTime::now());
        let staged: Vec<_> = self.stale_files()?.into_iter().map(stage).collect::<Result<_>>()?;
        staged.into_iter().try_for_each(Staged::replace)?;
        files::link(Path::new(LIBRARY), &release.join(RCCL_LINK))
    }

    fn check_installed(&self) -> Result<()> {
        let (release, stale) = (self.release(&self.version), self.stale_files()?);
        ensure!(stale.is_empty(), "in {release:?}, {stale:?} are missing or are not this image's");
        let link = release.join(RCCL_LINK);
        ensure!(files::is_link(Path::new(LIBRARY), &link), "{link:?} is not a link to {LIBRARY:?}");
        Ok(())
    }

    fn stale_files(&self) -> Result<Vec<&'static str>> {
        let mut stale = Vec::new();
        for name in FILES {
            if !files::is_copy(&self.payload.join(name), &self.release(&self.version).join(name))? {
                stale.push(name);
            }
        }
        Ok(stale)
    }

    fn switch(&self) -> Result<()> {
        self.links().iter().try_for_each(|(text, path)| files::link(text, path))
    }

    fn links(&self) -> [(PathBuf, PathBuf); 3] {
        let [library, command] =
            FILES.map(|name| (Path::new(RELEASES).join(&self.version).join(name), self.folder.join(name)));
        [library, command, (LIBRARY.into(), self.folder.join(RCCL_LINK))]
    }

    fn uninstall(&self) -> Result<()> {
        let folders = self.folders();
        folders.iter().flat_map(|folder| names_in(folder)).try_for_each(|path| files::remove(&path))?;
        for folder in folders.iter().rev() {
            // A folder stays if it holds someone else's files or is a mount point.
            let _ = fs::remove_dir(folder);
        }
        Ok(())
    }

    /// Each comes before those within it.
    fn folders(&self) -> Vec<PathBuf> {
        let releases = self.versions().into_iter().map(|version| self.release(&version));
        [self.folder.clone(), self.folder.join(RELEASES)].into_iter().chain(releases).collect()
    }

    fn versions(&self) -> Vec<String> {
        let entries = fs::read_dir(self.folder.join(RELEASES)).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    fn create_release(&self) -> Result<PathBuf> {
        let release = self.release(&self.version);
        for folder in [&self.folder, &self.folder.join(RELEASES), &release] {
            files::create_folder(folder)?;
        }
        Ok(release)
    }

    fn release(&self, version: &str) -> PathBuf {
        self.folder.join(RELEASES).join(version)
    }
}

fn names_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    FILES.into_iter().chain([RCCL_LINK]).map(|name| folder.join(name))
}
