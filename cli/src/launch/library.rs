//! Where Braid's library is, and how an NCCL of any age can be pointed at it.

use std::ffi::{CStr, OsStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// Before 2.21, `NCCL_NET_PLUGIN` takes only this part of [`INSTALLED_NAME`].
pub const SUFFIX: &str = "braid";
const INSTALLED_NAME: &str = "libnccl-net-braid.so";
/// What AMD's RCCL makes of the suffix.
pub const RCCL_NAME: &str = "librccl-net-braid.so";
const BUILT_NAME: &str = "libnccl_net_braid.so";
/// The loader splits `LD_LIBRARY_PATH` at the first two, and substitutes at the third.
const SPECIAL_TO_LOADER: &[u8] = b":;$";

/// The path of this command, also where /proc is not mounted.
pub fn this_program() -> PathBuf {
    std::env::current_exe().unwrap_or_else(|_| {
        // SAFETY: Linux gives every program this string, the path that it was started by, for its life.
        let started_by = unsafe { CStr::from_ptr(libc::getauxval(libc::AT_EXECFN) as *const c_char) };
        Path::new(".").join(OsStr::from_bytes(started_by.to_bytes()))
    })
}

/// The absolute path of the library that the user gave, or else of this installation's.
pub fn find(given: Option<&Path>) -> Result<PathBuf> {
    let within = |folder: &Path| [INSTALLED_NAME, BUILT_NAME, RCCL_NAME].map(|name| folder.join(name));
    if let Some(given) = given {
        let path = std::path::absolute(given)?;
        path.metadata().with_context(|| format!("cannot use --plugin {}", given.display()))?;
        return within(&path)
            .into_iter()
            .chain([path])
            .find(|path| path.is_file())
            .with_context(|| format!("--plugin {} holds no {INSTALLED_NAME}", given.display()));
    }
    let program = this_program().canonicalize();
    let folder = program.context("cannot tell where this command is installed")?.with_file_name("");
    let installed = folder.parent().unwrap_or(&folder).join("lib/braid").join(INSTALLED_NAME);
    [installed.clone()].into_iter().chain(within(&folder)).find(|path| path.is_file()).with_context(|| {
        format!(
            "the plugin is neither at {} nor in {}. `cargo install` gives the command alone: install the \
             wheel, the .deb or the tarball, or run `cargo build --release` in a checkout and pass \
             --plugin target/release/{BUILT_NAME}",
            installed.display(),
            folder.display(),
        )
    })
}

/// A folder fit for `LD_LIBRARY_PATH` in which the library has its installed name. If its own will
/// not do, this is a folder of the user's cache that holds only links.
pub fn searchable_folder(library: &Path) -> Result<PathBuf> {
    let is_plain =
        |folder: &Path| !folder.as_os_str().as_bytes().iter().any(|byte| SPECIAL_TO_LOADER.contains(byte));
    if let Some(folder) = library.parent().filter(|it| library.ends_with(INSTALLED_NAME) && is_plain(it)) {
        return Ok(folder.into());
    }
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache"))).context("there is no home")?;
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let folder = cache.join(format!("braid/{:016x}", hasher.finish()));
    ensure!(is_plain(&folder), "{} cannot be put on LD_LIBRARY_PATH", folder.display());
    for link in [INSTALLED_NAME, RCCL_NAME].map(|name| folder.join(name)) {
        let made = std::fs::create_dir_all(&folder).and_then(|()| symlink(library, &link));
        // An earlier run, or another rank at this moment, may have made the same link.
        if !link.read_link().is_ok_and(|target| target == library) {
            made.with_context(|| format!("cannot make the link {}", link.display()))?;
        }
    }
    Ok(folder)
}

/// Whether RCCL finds the library in its [`searchable_folder`].
pub fn has_rccl_name(library: &Path) -> bool {
    !library.ends_with(INSTALLED_NAME) || library.with_file_name(RCCL_NAME).exists()
}
