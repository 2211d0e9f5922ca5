//! A rank: another process of this executable, which runs the steps that a test sends it.
//!
//! A step is a closure that captures nothing. Both processes have the same code, so it travels as
//! its distance from a known function, and its argument and result as JSON.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitStatus};

use braid_testkit::process::Process;
use nccl_net_braid::telemetry::stats::{FILE_NAME, Snapshot};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

use super::{Buffer, Comm, DEADLINE, Host, Listener, Nccl, Request, Stream, wait_for};

/// Marks a process as a rank, and holds the name of its host if that is a namespace.
const RANK_VARIABLE: &str = "BRAID_TEST_RANK";
/// The only NCCL variables that ranks inherit, with which the whole suite runs in another mode.
const INHERITED: [&str; 4] =
    ["NCCL_BRAID_IO", "NCCL_BRAID_WORKERS", "NCCL_BRAID_ZEROCOPY", "NCCL_BRAID_ENCRYPT"];

pub type Settings<'a> = &'a [(&'a str, &'a str)];

/// What a rank keeps between steps.
#[derive(Default)]
pub struct Job {
    pub plugin: Option<Nccl>,
    pub device: i32,
    pub listeners: Vec<Listener>,
    pub comms: Vec<Comm>,
    pub streams: Vec<Stream>,
    pub buffer: Option<Buffer>,
    pub request: Option<Request>,
}

impl Job {
    /// The plugin, started in the newest version unless a step has chosen otherwise.
    pub fn nccl(&mut self) -> Nccl {
        *self.plugin.get_or_insert_with(|| Nccl::load(12).init())
    }

    /// Ends all as `ncclCommDestroy` would.
    pub fn destroy(&mut self) {
        self.streams.clear();
        self.comms.drain(..).for_each(Comm::close);
        self.plugin.take().unwrap().finalize();
    }
}

/// Takes over before the test runner starts, so a rank also keeps C's fatal `SIGPIPE`.
#[used]
#[unsafe(link_section = ".init_array")]
static BECOME_RANK: extern "C" fn() = become_rank;

extern "C" fn become_rank() {
    let Ok(host) = std::env::var(RANK_VARIABLE) else { return };
    if !host.is_empty() {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWUTS).unwrap();
        nix::unistd::sethostname(host).unwrap();
    }
    let test = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let mut job = Job::default();
    for line in BufReader::new(&test).lines() {
        let (adapter, step, argument): (usize, usize, Value) = serde_json::from_str(&line.unwrap()).unwrap();
        // SAFETY: `Rank::start` measured the distance to an `adapt` in this same executable.
        let adapter: unsafe fn(*const (), &mut Job, Value) -> Value =
            unsafe { std::mem::transmute(code_at(adapter)) };
        // SAFETY: and to the step that it was made for.
        let result = unsafe { adapter(code_at(step), &mut job, argument) };
        (&test).write_all(format!("{result}\n").as_bytes()).unwrap();
    }
    std::process::exit(0);
}

fn code_at(distance: usize) -> *const () {
    (BECOME_RANK as *const ()).wrapping_byte_add(distance)
}

/// # Safety
/// `step` must be a `fn(&mut Job, A) -> R`.
unsafe fn adapt<A: DeserializeOwned, R: Serialize>(step: *const (), job: &mut Job, argument: Value) -> Value {
    // SAFETY: by this function's contract.
    let step: fn(&mut Job, A) -> R = unsafe { std::mem::transmute(step) };
    json!(step(job, from_value(argument).unwrap()))
}

pub struct Rank {
    child: Process,
    channel: UnixStream,
    log: File,
}

/// A step that has been started.
#[must_use]
pub struct Pending<'a, R>(&'a Rank, PhantomData<R>);

impl<R: DeserializeOwned> Pending<'_, R> {
    #[track_caller]
    pub fn wait(self) -> R {
        let mut line = String::new();
        BufReader::new(&self.0.channel).read_line(&mut line).expect("the rank hangs");
        assert!(!line.is_empty(), "the rank has died");
        serde_json::from_str(&line).unwrap()
    }
}

impl Rank {
    pub fn on_loopback(settings: Settings) -> Self {
        Self::under(&[], settings)
    }

    /// On loopback, run by a program such as valgrind.
    pub fn under(wrapper: &[&str], settings: Settings) -> Self {
        Self::spawn(wrapper, None, &[&[("NCCL_SOCKET_IFNAME", "lo")], settings].concat())
    }

    pub fn on(host: &Host, settings: Settings) -> Self {
        Self::spawn(&[], Some(host), settings)
    }

    fn spawn(wrapper: &[&str], host: Option<&Host>, settings: Settings) -> Self {
        let executable = std::env::current_exe().unwrap();
        let words = [wrapper, &[executable.to_str().unwrap()]].concat();
        let (channel, far_end) = UnixStream::pair().unwrap();
        channel.set_read_timeout(Some(2 * DEADLINE)).unwrap();
        let log = File::from(memfd_create("log", MFdFlags::MFD_CLOEXEC).unwrap());
        let mut command = Command::new(words[0]);
        for (name, _) in
            std::env::vars().filter(|(name, _)| name.starts_with("NCCL_") && !INHERITED.contains(&&**name))
        {
            command.env_remove(name);
        }
        command
            .args(&words[1..])
            .env(RANK_VARIABLE, host.map_or("", |host| host.name))
            .env("NCCL_IB_DISABLE", "1")
            // Most tests count the bytes on the wire.
            .env("NCCL_BRAID_COMPRESS", "off")
            .envs(settings.iter().copied());
        command.stdin(OwnedFd::from(far_end)).stderr(log.try_clone().unwrap());
        if let Some(host) = host {
            host.inner.place(&mut command).unwrap();
        }
        Self { child: Process::spawn(&mut command).unwrap(), channel, log }
    }

    pub fn start<A: Serialize + DeserializeOwned, R: Serialize>(
        &self,
        argument: A,
        step: fn(&mut Job, A) -> R,
    ) -> Pending<'_, R> {
        let [adapter, step] = [adapt::<A, R> as *const (), step as *const ()]
            .map(|code| code.addr().wrapping_sub(code_at(0).addr()));
        (&self.channel)
            .write_all(format!("{}\n", json!((adapter, step, argument))).as_bytes())
            .expect("the rank has died");
        Pending(self, PhantomData)
    }

    #[track_caller]
    pub fn run<A: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned>(
        &self,
        argument: A,
        step: fn(&mut Job, A) -> R,
    ) -> R {
        self.start(argument, step).wait()
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
        if signal == Signal::SIGSTOP {
            self.wait_until_stopped();
        }
    }

    /// Until one of its threads has taken the signal, the others still answer peers.
    pub fn wait_until_stopped(&self) {
        waitid(Id::Pid(self.pid()), WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)
            .unwrap();
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// Makes it call `exit`, with whatever it has open.
    pub fn begin_exit(&self) {
        self.channel.shutdown(std::net::Shutdown::Write).unwrap();
    }

    pub fn exit(&mut self) -> ExitStatus {
        self.begin_exit();
        wait_for("the rank to exit", || self.child.try_wait().unwrap())
    }

    pub fn log(&self) -> String {
        fs::read_to_string(format!("/proc/self/fd/{}", self.log.as_raw_fd())).unwrap()
    }

    pub fn lines_with(&self, part: &str) -> Vec<String> {
        self.log().lines().filter(|line| line.contains(part)).map(String::from).collect()
    }

    #[track_caller]
    pub fn only_line_with(&self, part: &str) -> String {
        let [line] = self.lines_with(part).try_into().expect("exactly one such line");
        line
    }

    #[track_caller]
    pub fn only_warning(&self) -> String {
        self.only_line_with("WARN ")
    }

    /// The one warning that comes with an error, whatever was said before it.
    #[track_caller]
    pub fn only_error(&self) -> String {
        self.only_line_with(" failed: ")
    }

    #[track_caller]
    pub fn assert_no_warning(&self) {
        assert_eq!(self.lines_with("WARN "), [""; 0]);
    }

    /// A count in the summary line, such as `resent` or `replaced`.
    pub fn summary(&self, word: &str) -> u64 {
        let line = self.only_line_with(" ended: ");
        line.split(' ').skip_while(|it| *it != word).nth(1).unwrap().parse().unwrap()
    }

    fn list(&self, folder: &str) -> Vec<std::path::PathBuf> {
        fs::read_dir(format!("/proc/{}/{folder}", self.child.id()))
            .into_iter()
            .flatten()
            .flatten()
            .map(|it| it.path())
            .collect()
    }

    /// Its descriptors whose targets have `kind` in their names.
    pub fn descriptors(&self, kind: &str) -> Vec<std::path::PathBuf> {
        let matches = |path: &_| fs::read_link(path).is_ok_and(|it| it.to_string_lossy().contains(kind));
        self.list("fd").into_iter().filter(matches).collect()
    }

    pub fn threads(&self) -> usize {
        self.list("task").len()
    }

    pub fn resident_kib(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.child.id())).unwrap();
        status.split_whitespace().skip_while(|word| *word != "Anonymous:").nth(1).unwrap().parse().unwrap()
    }

    /// The counters as last published, up to a second ago.
    pub fn counters(&self) -> Snapshot {
        wait_for("the counters", || {
            fs::read_to_string(self.descriptors(FILE_NAME).first()?).ok()?.parse().ok()
        })
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let counters = self.descriptors(FILE_NAME).first().and_then(|file| fs::read_to_string(file).ok());
        let status = self.child.end();
        if std::thread::panicking() {
            eprintln!(
                "--- rank {} ended with {status:?}\n{}{}",
                self.child.id(),
                self.log(),
                counters.unwrap_or_default()
            );
        }
    }
}
