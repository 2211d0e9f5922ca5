//! How much memory a job may take on this host.

use std::fs::read_to_string;
use std::path::Path;

use nix::sys::resource::{Resource, getrlimit};

/// The kernel's estimate of available memory, or the tightest limit of this process's cgroups.
pub fn available() -> Option<usize> {
    let meminfo = read_to_string("/proc/meminfo").ok()?;
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let free = line.split_whitespace().next()?.parse::<usize>().ok()? << 10;

    let cgroups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = cgroups.lines().filter_map(|line| {
        let (root, file, group) = match line.split_once(':')?.1.split_once(':')? {
            ("", group) => ("/sys/fs/cgroup", "memory.max", group),
            ("memory", group) => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => return None,
        };
        let limit = |group: &Path| {
            read_to_string(format!("{root}{}/{file}", group.display())).ok()?.trim().parse().ok()
        };
        Path::new(group).ancestors().filter_map(limit).min()
    });
    limits.chain([free]).min()
}

/// The tighter of `ulimit -v` and `ulimit -d`.
pub fn allowed_to_a_process() -> usize {
    let limits = [Resource::RLIMIT_AS, Resource::RLIMIT_DATA].into_iter().flat_map(getrlimit);
    limits.map(|(soft, _)| soft as usize).min().unwrap_or(usize::MAX)
}
