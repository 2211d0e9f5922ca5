//! Starts the ranks of this host as children, perhaps on an emulated network, and lets each join its team.

use std::io::BufReader;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use braid_testkit::network::{Emulator, control};
use braid_testkit::process::Ranks;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::cores::SlowedClock;
use super::launcher::{DEFAULT_PORT, Placement, Seat};
use super::network::Network;
use super::team::{Team, Terms};

const INTERFACE_VARIABLE: &str = "NCCL_SOCKET_IFNAME";

/// How a process takes part in a job.
#[derive(Serialize, Deserialize)]
pub struct Ticket {
    seat: Seat,
    /// Another process on the same terminal says why a run failed.
    quiet: bool,
    stdin: Option<Stdin>,
}

/// A socket that rank 0 is handed as its standard input.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Stdin {
    /// The other ranks connect to it.
    Listener,
    /// It leads to the emulated network.
    Emulator,
}

impl Ticket {
    pub fn of_launcher(seat: Seat) -> Self {
        Self { seat, quiet: false, stdin: None }
    }

    /// Sets these variables and meets the other ranks, which must agree on `work`. Call it before the
    /// process has a second thread.
    pub fn join(
        self,
        environment: &[(String, String)],
        work: String,
        timeout: Duration,
    ) -> Result<(Team, Option<control::Client>)> {
        let Self { seat, quiet, stdin } = self;
        // Ranks that meet on loopback are all on this host, and have no business on a real interface.
        let unset = std::env::var_os(INTERFACE_VARIABLE).is_none_or(|name| name.is_empty());
        let loopback = (unset && seat.is_on_loopback()).then(|| (INTERFACE_VARIABLE.into(), "lo".into()));
        for (name, value) in loopback.iter().chain(environment) {
            // SAFETY: there is no other thread yet.
            unsafe { std::env::set_var(name, value) };
        }
        // NCCL does the same, and an all-to-all over tuned sockets needs it.
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

        let socket =
            |kind| (stdin == Some(kind)).then(|| std::io::stdin().as_fd().try_clone_to_owned()).transpose();
        let emulator = socket(Stdin::Emulator)?.map(|socket| control::Client(socket.into()));
        let listener = socket(Stdin::Listener)?.map(TcpListener::from);
        Ok((Team::join(&seat, Terms { work, timeout, quiet, listener })?, emulator))
    }
}

/// Runs `subcommand` of this program for each rank, with its ticket and `task` in JSON, and returns
/// whether all succeeded. `adjust` has the last word on each command.
pub fn supervise(
    subcommand: &str,
    task: &impl Serialize,
    placement: &Placement,
    network: &Network,
    adjust: impl Fn(&mut Command),
) -> Result<bool> {
    let program = std::env::current_exe().context("cannot find this program's file")?;
    let clock = network.clock.map(SlowedClock::start).transpose()?;
    let command = |seat: Seat, stdin: Option<(Stdin, OwnedFd)>| -> Result<Command> {
        let quiet = seat.rank > 0 && matches!(placement, Placement::Local(_));
        let (stdin, socket) = stdin.unzip();
        let mut command = Command::new(&program);
        command.arg(subcommand).arg(serde_json::to_string(&(Ticket { seat, quiet, stdin }, task))?);
        command.stdin(socket.map_or(Stdio::null(), Stdio::from));
        if let Some(clock) = &clock {
            clock.apply(&mut command);
        }
        adjust(&mut command);
        Ok(command)
    };
    let mut processes = Ranks::default();
    let passes = |processes: Ranks| Ok(processes.wait(None)?.is_none());
    match (placement, &network.profile) {
        (Placement::Seated(seat), _) => processes.start(seat.rank, command(seat.clone(), None)?)?,
        (&Placement::Local(ranks), None) => {
            // Bound here and handed to rank 0, so that no other program can take the port between.
            let listener =
                TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
            let port = listener.local_addr()?.port();
            let mut stdin = Some((Stdin::Listener, listener.into()));
            for rank in 0..ranks {
                let seat = Seat { rank, ranks, host: Ipv4Addr::LOCALHOST.to_string(), port };
                processes.start(rank, command(seat, stdin.take())?)?;
            }
        }
        (&Placement::Local(ranks), Some(profile)) => {
            let emulator = Emulator::new(profile.clone(), ranks, Some(DEFAULT_PORT))?;
            let (socket, far_end) = UnixStream::pair()?;
            let mut stdin = Some((Stdin::Emulator, far_end.into()));
            for (rank, host) in emulator.hosts().iter().enumerate() {
                let seat = Seat { rank, ranks, host: Emulator::address(0).to_string(), port: DEFAULT_PORT };
                let mut command = command(seat, stdin.take())?;
                command.env(INTERFACE_VARIABLE, emulator.interfaces().join(","));
                host.place(command.env("NCCL_SOCKET_FAMILY", "AF_INET"))?;
                processes.start(rank, command)?;
            }
            return std::thread::scope(|scope| {
                // It serves until rank 0 ends. If it fails, the closed socket ends rank 0.
                let emulator = &emulator;
                let server = scope.spawn(move || control::serve(emulator, BufReader::new(&socket), &socket));
                let passed = passes(processes);
                server.join().expect("the emulator does not panic").and(passed)
            });
        }
    }
    passes(processes)
}

/// What a child is started with.
#[derive(clap::Args)]
pub struct Assignment {
    /// A ticket and a task, in JSON
    json: String,
}

impl Assignment {
    pub fn open<Task: serde::de::DeserializeOwned>(&self) -> Result<(Ticket, Task)> {
        Ok(serde_json::from_str(&self.json)?)
    }
}
