//! Runs the `braid` program as a user would, on loopback and within a time limit.
#![allow(dead_code, reason = "each test program uses its own part")]

pub mod cluster;
pub mod prometheus;

use std::fs::{File, read_to_string};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use braid_testkit::process::Process;
#[allow(unused_imports, reason = "each test program uses its own part")]
pub use braid_testkit::skip::{libnccl, namespaces, needs, tun_devices};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

pub const BRAID: &str = env!("CARGO_BIN_EXE_braid");
/// Only a hang takes this long, even on a busy machine.
const PATIENCE: Duration = Duration::from_secs(90);

/// `program` with these words, and without the settings of the shell or a launcher.
pub fn command(program: &str, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace()).env_clear().envs(std::env::vars_os().filter(|(name, _)| {
        ["PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH", "LLVM_PROFILE_FILE"].iter().any(|kept| name == kept)
    }));
    command
}

pub fn braid(words: &str) -> Command {
    command(BRAID, words)
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub struct Running {
    child: Process,
    folder: TempDir,
}

pub fn start(command: &mut Command) -> Running {
    let folder = TempDir::new().unwrap();
    let file = |name| File::create(folder.path().join(name)).unwrap();
    let child = Process::spawn(command.stdin(Stdio::null()).stdout(file("out")).stderr(file("err"))).unwrap();
    Running { child, folder }
}

pub fn run(command: &mut Command) -> Outcome {
    start(command).finish()
}

impl Running {
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    fn text(&self, name: &str) -> String {
        read_to_string(self.folder.path().join(name)).unwrap()
    }

    /// Waits until the ranks are connected, and returns their process ids.
    pub fn rank_pids(&mut self) -> Vec<i32> {
        wait_until("the table begins", || {
            assert!(self.child.try_wait().unwrap().is_none(), "it ended early: {}", self.text("err"));
            self.text("out").contains("(elements)")
        });
        let pid = |line: &str| line.split_once(" Pid ")?.1.split_whitespace().next()?.parse().ok();
        self.text("out").lines().filter_map(pid).collect()
    }

    /// Waits for a line with `marker` on standard error, and returns the rest of it.
    pub fn line_after(&self, marker: &str) -> String {
        let rest = || Some(self.text("err").split_once(marker)?.1.split_once('\n')?.0.to_owned());
        wait_until(marker, || rest().is_some());
        rest().unwrap()
    }

    pub fn finish(mut self) -> Outcome {
        wait_until("the program ends", || self.child.try_wait().unwrap().is_some());
        Outcome { code: self.child.wait().unwrap().code(), out: self.text("out"), err: self.text("err") }
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Outcome {
    #[track_caller]
    pub fn passed(self) -> Self {
        assert_eq!(self.code, Some(0), "{}\n{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn failed_with(self, cause: &str) -> Self {
        assert!(
            matches!(self.code, Some(1 | 2)) && self.err.contains(cause),
            "expected {cause:?}: {self:#?}"
        );
        self
    }

    /// The fields of every line that is not a comment.
    pub fn rows(&self) -> Vec<Vec<&str>> {
        let rows = self.out.lines().filter(|line| !line.starts_with('#') && !line.is_empty());
        rows.map(|line| line.split_whitespace().collect()).collect()
    }

    /// Asserts a table of nccl-tests with this many rows, all checked and right.
    #[track_caller]
    pub fn right_in(self, rows: usize) -> Self {
        let this = self.passed();
        assert_eq!(this.rows().len(), rows, "{}", this.out);
        assert!(this.rows().iter().all(|row| row.len() == 13 && row[8] == "0"), "{}", this.out);
        assert!(this.out.contains("\n# Out of bounds values : 0 OK\n"), "{}", this.out);
        this
    }
}

pub fn signal(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}

/// An orphan stays a zombie where no init process reaps it, but holds nothing by then.
pub fn is_gone(pid: i32) -> bool {
    read_to_string(format!("/proc/{pid}/status")).map_or(true, |status| status.contains("State:\tZ"))
}

/// A port that stays free: the kernel hands out none this low, and no other test gets the same.
pub fn free_port() -> u16 {
    const FIRST: u32 = 20_000;
    const PROGRAMS: u32 = 90;
    const PORTS_A_PROGRAM: u32 = 100;
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next =
        || (FIRST + std::process::id() % PROGRAMS * PORTS_A_PROGRAM + TAKEN.fetch_add(1, Relaxed)) as u16;
    // The probe does not listen, since another test's child may inherit it for a moment.
    let is_free = |port: &u16| {
        let probe = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        probe.set_reuse_address(true).unwrap();
        probe.bind(&SocketAddr::from(([127, 0, 0, 1], *port)).into()).is_ok()
    };
    std::iter::repeat_with(next).find(is_free).unwrap()
}

/// The plugin's shared library, which cargo builds along with the one that is linked in.
pub fn plugin_library() -> PathBuf {
    Path::new(BRAID).with_file_name("deps/libnccl_net_braid.so")
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Builds the referee's `faulty.c` in `folder`, and returns the value of `--plugin` for one of its faults.
pub fn faulty_plugin(folder: &TempDir, fault: &str) -> String {
    let library = folder.path().join("faulty.so");
    let [source, include] = ["../nccl-tests/referee/faulty.c", "../include"]
        .map(|path| Path::new(env!("CARGO_MANIFEST_DIR")).join(path));
    let mut compiler = command("cc", "-shared -fPIC -o");
    run(compiler.arg(&library).arg(source).arg("-I").arg(include).arg("-ldl")).passed();
    format!("{},INNER={},FAULT={fault}", library.display(), plugin_library().display())
}
