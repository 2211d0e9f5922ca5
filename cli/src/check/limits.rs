//! What the kernel offers, and the limits and sysctls that would cap Braid's speed.

use std::fs::read_to_string;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::RwLock;
use std::thread::Builder;

use nccl_net_braid::config::{Io, Settings, ZeroCopy};
use nccl_net_braid::engine::driver::Kind;
use nccl_net_braid::host::{self, cpus};
use nix::sched::sched_getaffinity;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::Pid;

use super::{Finding, remedy};
use crate::size;

/// Spare flows may take a quarter of the limit, and stop at 1024.
const AMPLE_DESCRIPTORS: u64 = 4096;
/// NCCL's two proxy threads and its bootstrap's, and Braid's background thread.
const FEWEST_THREADS: usize = 4;
/// Those, eight workers and the record's two, and as many again for the framework.
const AMPLE_THREADS: usize = 28;
const MOUNT_PROC: &str = "mount -t proc proc /proc";
/// Pages in flight count against the user's locked memory: 100 Gbit/s for 5 ms.
const AMPLE_LOCKED_BYTES: u64 = 64 << 20;
const CAP_IPC_LOCK: u32 = 14;
/// Linux's default for sending, which carries 30 Gbit/s on one flow at a round trip of 1 ms.
const AMPLE_TCP_BUFFER: u64 = 4 << 20;
/// Every peer of an all-to-all may dial a listener at once. This is the default since Linux 5.4.
const AMPLE_BACKLOG: u64 = 4096;
/// Eight ranks with 1024 spare flows each.
const AMPLE_PORTS: u64 = 8192;

struct Sysctl {
    name: &'static str,
    is_fine: fn(&[u64]) -> bool,
    harm: &'static str,
    advised: &'static str,
}

const fn must_be_on(name: &'static str, harm: &'static str) -> Sysctl {
    Sysctl { name, is_fine: |value| value != [0], harm, advised: "1" }
}

const SYSCTLS: &[Sysctl] = &[
    Sysctl {
        name: "net.ipv4.tcp_rmem",
        is_fine: |sizes| sizes.last() >= Some(&AMPLE_TCP_BUFFER),
        harm: "caps each flow's receive window",
        advised: "4096 131072 16777216",
    },
    Sysctl {
        name: "net.ipv4.tcp_wmem",
        is_fine: |sizes| sizes.last() >= Some(&AMPLE_TCP_BUFFER),
        harm: "caps what each flow has in flight",
        advised: "4096 16384 16777216",
    },
    must_be_on("net.ipv4.tcp_moderate_rcvbuf", "keeps receive windows from growing"),
    must_be_on("net.ipv4.tcp_window_scaling", "caps each flow's window at 64 KiB"),
    must_be_on("net.ipv4.tcp_sack", "makes recovery from lost packets slow"),
    Sysctl {
        name: "net.ipv4.tcp_slow_start_after_idle",
        is_fine: |value| value == [0],
        harm: "makes flows start slowly after each pause for compute",
        advised: "0",
    },
    Sysctl {
        name: "net.core.somaxconn",
        is_fine: |value| value.first() >= Some(&AMPLE_BACKLOG),
        harm: "delays connections when many peers dial at once",
        advised: "16384",
    },
    Sysctl {
        name: "net.ipv4.ip_local_port_range",
        is_fine: |range| matches!(*range, [low, high] if high + 1 >= low + AMPLE_PORTS),
        harm: "leaves few ports for flows",
        advised: "32768 60999",
    },
];

pub fn examine(settings: &Settings) -> Vec<Finding> {
    let mut findings =
        vec![driver(settings.io), zero_copy(settings.zero_copy), workers(settings), threads(), descriptors()];
    if !Path::new("/proc/sys").exists() {
        findings
            .push(Finding::skipped("the check cannot read the kernel's settings without /proc", MOUNT_PROC));
        return findings;
    }
    findings.extend(SYSCTLS.iter().map(|sysctl| {
        match read_to_string(format!("/proc/sys/{}", sysctl.name.replace('.', "/"))) {
            Ok(text) => sysctl.judge(&text),
            Err(_) => Finding::note(format!("{} cannot be read here", sysctl.name)),
        }
    }));
    findings
}

/// How many threads can run at once, up to [`AMPLE_THREADS`]. A user's and a cgroup's limits both count.
pub fn spare_threads() -> usize {
    let gate = RwLock::new(());
    std::thread::scope(|scope| {
        let _shut = gate.write();
        let start = |_| Builder::new().spawn_scoped(scope, || drop(gate.read())).ok();
        (0..AMPLE_THREADS).map_while(start).count()
    })
}

pub fn more_threads() -> String {
    let limit =
        remedy::limit("-u 65536", "nproc=65536 and --pids-limit -1", "raise the kubelet's podPidsLimit");
    format!("allow more threads: {limit}")
}

fn threads() -> Finding {
    let text = |count| format!("only {count} more thread(s) may start");
    match spare_threads() {
        count @ ..FEWEST_THREADS => {
            Finding::fault(format!("{}, and NCCL needs more", text(count)), more_threads())
        }
        count @ ..AMPLE_THREADS => Finding::warning(text(count), more_threads()),
        _ => Finding::ok("threads can be started"),
    }
}

impl Sysctl {
    fn judge(&self, text: &str) -> Finding {
        let words: Vec<_> = text.split_whitespace().collect();
        let numbers: Vec<_> = words.iter().filter_map(|word| word.parse().ok()).collect();
        let state = format!("{} = {}", self.name, words.join(" "));
        if (self.is_fine)(&numbers) {
            Finding::ok(state)
        } else {
            Finding::warning(format!("{state} {}", self.harm), remedy::sysctls(&[(self.name, self.advised)]))
        }
    }
}

fn driver(io: Io) -> Finding {
    match (Kind::choose(Io::Uring), io) {
        (Ok(_), _) => Finding::ok("io_uring is available"),
        (Err(error), Io::Uring) => Finding::warning(
            format!("NCCL_BRAID_IO asks for io_uring, but epoll will be used: {error}"),
            "unset it, or allow io_uring: Linux 5.19, kernel.io_uring_disabled=0 and the container's seccomp profile",
        ),
        (Err(error), _) => {
            Finding::note(format!("io_uring is not available, so epoll will be used: {error}"))
        }
    }
}

fn zero_copy(mode: ZeroCopy) -> Finding {
    if mode == ZeroCopy::Off {
        return Finding::ok("zero-copy sends are switched off");
    }
    if let Err(error) = try_zero_copy() {
        return Finding::warning(
            format!("sends cannot use MSG_ZEROCOPY: {error}"),
            "it needs Linux 4.14 or later",
        );
    }
    let locked = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(u64::MAX, |(soft, _)| soft);
    match if locked >= AMPLE_LOCKED_BYTES { Some(true) } else { may_lock_any_memory() } {
        Some(true) => return Finding::ok("zero-copy sends are available"),
        None => {
            return Finding::skipped(
                "the check cannot tell without /proc how much memory may be locked",
                MOUNT_PROC,
            );
        }
        Some(false) => {}
    }
    Finding::warning(
        format!(
            "sends cannot use MSG_ZEROCOPY once they exceed the {} of memory that may be locked",
            size::rounded(locked as usize)
        ),
        remedy::limit(
            "-l unlimited",
            "memlock=-1",
            "add IPC_LOCK to the container's securityContext.capabilities",
        ),
    )
}

fn try_zero_copy() -> io::Result<()> {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None)?;
    let (on, size) = (1 as libc::c_int, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads `size` bytes of `on`.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_ZEROCOPY,
            (&raw const on).cast(),
            size,
        )
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn may_lock_any_memory() -> Option<bool> {
    let status = read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    mask.map(|mask| mask & 1 << CAP_IPC_LOCK != 0)
}

fn workers(settings: &Settings) -> Finding {
    let mask = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    let outside: Vec<_> =
        settings.cpus.iter().flatten().filter(|&&cpu| mask.is_set(cpu) != Ok(true)).collect();
    let allowance = cpus::CpuShare::new().cpus();
    let pool = cpus::pool_size(settings, allowance);
    let state = format!("{allowance} CPU(s) allowed, up to {pool} workers");
    if !outside.is_empty() {
        let text = format!("NCCL_BRAID_CPUS names CPUs that this process is not allowed: {outside:?}");
        Finding::warning(text, "name CPUs of the job's own set, or unset it")
    } else if pool > allowance {
        Finding::warning(format!("{state}, which will compete for them"), "unset NCCL_BRAID_WORKERS")
    } else if pool == 0 && settings.workers.is_none() {
        let enough = (allowance..).find(|&cpus| cpus::pool_size(&Settings::default(), cpus) > 0);
        Finding::warning(
            format!("{state}: NCCL's own thread will move every byte"),
            format!(
                "for a link that one core cannot fill, allow each rank {} CPUs or more",
                enough.unwrap_or(0)
            ),
        )
    } else {
        Finding::ok(state)
    }
}

fn descriptors() -> Finding {
    match host::descriptor_limit() {
        limit @ ..AMPLE_DESCRIPTORS => Finding::warning(
            format!("only {limit} files may be open, which limits the number of flows"),
            remedy::limit("-n 65536", "nofile=65536", "begin the job's command with ulimit -n $(ulimit -Hn)"),
        ),
        limit => Finding::ok(format!("{limit} files may be open")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::Level;

    #[test]
    fn every_remedy_cures_its_warning() {
        for sysctl in SYSCTLS {
            assert_eq!(sysctl.judge(sysctl.advised).level, Level::Ok, "{}", sysctl.name);
        }
    }

    #[test]
    fn thresholds_hold_on_both_sides() {
        for (name, fine, poor) in [
            ("tcp_rmem", "4096\t131072\t4194304\n", "4096\t131072\t4194303\n"),
            ("tcp_wmem", "4096 16384 4194304", "4096 16384 4194303"),
            ("tcp_sack", "1", "0"),
            ("tcp_slow_start_after_idle", "0", "1"),
            ("somaxconn", "4096", "4095"),
            ("ip_local_port_range", "40000 48191", "40000 48190"),
        ] {
            let sysctl = SYSCTLS.iter().find(|sysctl| sysctl.name.ends_with(name)).unwrap();
            assert_eq!(
                [fine, poor].map(|text| sysctl.judge(text).level),
                [Level::Ok, Level::Warning],
                "{name}"
            );
        }
    }
}
