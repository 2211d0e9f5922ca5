//! Finds the NCCL that a job started from here would load.

use std::path::{Path, PathBuf};
use std::{env, fs};

use braid_testkit::library;

const NAME: &str = "libnccl.so.2";
const IN_WHEEL: &str = "nvidia/nccl/lib/libnccl.so.2";

/// A release, such as `[2, 21, 5]`.
pub type Release = [u32; 3];

/// Reads `2.21.5`, `2.21` or `v2.21.5-1`.
pub fn parse_release(text: &str) -> Result<Release, &'static str> {
    let mut numbers = text.trim().trim_start_matches('v').split(['.', '-', '+']).map(|it| it.parse().ok());
    let mut next = || numbers.next().flatten();
    let (major, minor) = next().zip(next()).ok_or("it must be a release such as 2.21.5")?;
    Ok([major, minor, next().unwrap_or(0)])
}

/// The package folders of the active Python environment.
fn site_packages() -> Vec<PathBuf> {
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).find(|folder| folder.join("python3").exists());
    let prefix = active.chain(on_path.map(|folder| folder.join(".."))).find(|prefix| prefix.is_dir());
    // Debian's pip installs under local/.
    let libraries = prefix.iter().flat_map(|prefix| ["lib", "local/lib"].map(|name| prefix.join(name)));
    let entries = libraries.flat_map(fs::read_dir).flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python"));
    pythons
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.path().join(name)))
        .collect()
}

fn installed(package_file: &str) -> Option<PathBuf> {
    site_packages().into_iter().map(|folder| folder.join(package_file)).find(|path| path.exists())
}

/// NVIDIA's wheel in the active Python environment, unless `LD_LIBRARY_PATH` leads to a libnccl.
pub fn of_python() -> Option<PathBuf> {
    let path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    installed(IN_WHEEL).filter(|_| !env::split_paths(&path).any(|folder| folder.join(NAME).exists()))
}

/// The releases that a job could load here, the likeliest last. None is known if PyTorch has NCCL built in.
pub fn releases() -> Vec<Release> {
    let wheel = installed(IN_WHEEL);
    if wheel.is_none() && installed("torch").is_some() {
        return Vec::new();
    }
    // The loader's comes first, since it would answer with the wheel's once that is loaded.
    let mut all: Vec<_> =
        [PathBuf::from(NAME)].into_iter().chain(wheel).filter_map(|path| release_of(&path)).collect();
    if of_python().is_none() {
        all.reverse();
    }
    all
}

fn release_of(path: &Path) -> Option<Release> {
    let code = u32::try_from(braid_testkit::libnccl::version(library::open(path).ok()?).ok()?).ok()?;
    // The major number took thousands before 2.9.
    let major = if code < 10_000 { 1000 } else { 10_000 };
    Some([code / major, code % major / 100, code % 100])
}
