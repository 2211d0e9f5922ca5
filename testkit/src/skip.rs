//! Skips a test that lacks root or a tool, aloud. CI never skips.
//!
//! Cargo counts such a test as passed, so `run-tests` counts the lines that are written here.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

/// Passes on what a test needs. If it is missing, says that the test is skipped, or fails in CI.
pub fn needs<T>(what: &str, found: Option<T>) -> Option<T> {
    if found.is_none() {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "CI must provide {what}");
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        // Not `eprintln!`, which the test runner hides.
        let _ = std::io::stderr().write_all(format!("SKIPPED {test}: it needs {what}\n").as_bytes());
    }
    found
}

pub fn namespaces() -> Option<()> {
    static ALLOWED: LazyLock<bool> = LazyLock::new(|| {
        let probe = ["--net", "--mount", "sh", "-c", "tc -V && nft list ruleset"];
        Command::new("unshare").args(probe).output().is_ok_and(|output| output.status.success())
    });
    needs("root, iproute2 and nftables", ALLOWED.then_some(()))
}

/// What the emulator's switch needs.
pub fn tun_devices() -> Option<()> {
    namespaces()?;
    needs("/dev/net/tun", std::fs::File::open("/dev/net/tun").ok().map(drop))
}

/// `BRAID_LIBNCCL`, or the copy that the referee keeps.
pub fn libnccl() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let cache = variable("XDG_CACHE_HOME").or(variable("HOME").map(|home| home.join(".cache")));
    let path = variable("BRAID_LIBNCCL").or(cache.map(|cache| cache.join("nccl-referee/libnccl-2.30.7.so")));
    needs("NVIDIA's libnccl.so.2 in BRAID_LIBNCCL", path.filter(|path| path.exists()))
}
