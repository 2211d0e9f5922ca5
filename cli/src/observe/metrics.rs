//! `braid metrics`: Prometheus text, printed, written to a file or served.

use std::fs::Permissions;
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nccl_net_braid::config;
use socket2::{Domain, Socket, Type};

use super::exposition::{self, Limits};
use super::{Selection, folder, remote, server};

/// The collector that reads the file runs as a user of its own.
const WORLD_READABLE: u32 = 0o644;
/// Records are pruned as often as their age limit, within these bounds. Each time walks the whole folder.
const PRUNE_EVERY: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Args {
    /// Replace this file atomically, for node_exporter's textfile collector
    #[arg(long, value_name = "FILE")]
    textfile: Option<PathBuf>,
    /// Rewrite the file this often, until interrupted
    #[arg(long, value_name = "TIME", requires = "textfile", conflicts_with = "listen", value_parser = super::interval)]
    interval: Option<Duration>,
    /// Serve /metrics at HOST:PORT. PORT alone is on loopback, and :PORT on every IPv4 and IPv6 address
    #[arg(long, value_name = "ADDRESS", conflicts_with = "textfile", value_parser = address)]
    listen: Option<String>,
    /// Remove the records of processes that ended longer ago than this, such as 7d
    #[arg(long, value_name = "AGE", requires = "dir", value_parser = age)]
    prune: Option<Duration>,
    /// Give every series this label `node`
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node: Option<String>,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    limits: Limits,
}

fn address(text: &str) -> Result<String, &'static str> {
    let text = text.trim().trim_start_matches("http://").trim_end_matches("/metrics").trim_end_matches('/');
    let (host, port) = text.rsplit_once(':').unwrap_or(("127.0.0.1", text));
    let port: u16 = port.parse().map_err(|_| "expected PORT, :PORT or HOST:PORT, with a port up to 65535")?;
    Ok(format!("{}:{port}", if host.is_empty() { "[::]" } else { host }))
}

fn age(text: &str) -> Result<Duration, &'static str> {
    config::duration(text).ok_or("expected a time such as 90m, 12h or 7d")
}

/// One socket serves both families on the wildcard address, whatever `net.ipv6.bindv6only` says.
fn listen(address: &str) -> std::io::Result<TcpListener> {
    let Some(any) = address.parse().ok().filter(|it: &SocketAddr| it.ip() == Ipv6Addr::UNSPECIFIED) else {
        return TcpListener::bind(address);
    };
    let Ok(socket) = Socket::new(Domain::IPV6, Type::STREAM, None) else {
        return TcpListener::bind((Ipv4Addr::UNSPECIFIED, any.port()));
    };
    socket.set_only_v6(false)?;
    socket.set_reuse_address(true)?;
    socket.bind(&any.into())?;
    socket.listen(libc::SOMAXCONN)?;
    Ok(socket.into())
}

fn keep_pruning(folder: PathBuf, age: Duration) {
    // It is said once, since a record that cannot be removed stays so.
    let mut has_warned = false;
    loop {
        if let Err(error) = folder::prune(&folder, age)
            && !std::mem::replace(&mut has_warned, true)
        {
            eprintln!("braid: warning: {error:#}");
        }
        std::thread::sleep(age.clamp(*PRUNE_EVERY.start(), *PRUNE_EVERY.end()));
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (scan, node) = (|| args.selection.scan(), args.node.as_deref().filter(|it| !it.is_empty()));
    let collect = || Ok(exposition::render(&scan()?, args.limits, node));
    args.selection.check()?;
    if let Some(reason) = scan()?.blindness {
        eprintln!("braid: warning: {reason}");
    }
    if let Some((folder, age)) = args.selection.dir.clone().zip(args.prune) {
        if args.listen.is_some() || args.interval.is_some() {
            std::thread::Builder::new().spawn(move || keep_pruning(folder, age))?;
        } else {
            folder::prune(&folder, age)?;
        }
    }
    if let Some(address) = &args.listen {
        let listener = listen(address).with_context(|| format!("cannot listen on {address}"))?;
        eprintln!("braid: serving http://{}/metrics", listener.local_addr()?);
        server::serve(&listener, &|path| match path {
            "/metrics" => Some(collect()),
            remote::PATH => Some(scan().and_then(|scan| remote::encode(&scan))),
            _ => None,
        });
    } else if let Some(path) = &args.textfile {
        let write = || replace(path, &collect()?).with_context(|| format!("cannot write {}", path.display()));
        write()?;
        while let Some(interval) = args.interval {
            std::thread::sleep(interval);
            // A disk that is full for a while should not end the monitoring for good.
            write().unwrap_or_else(|error| eprintln!("braid: {error:#}"));
        }
    } else {
        super::print(&collect()?)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn replace(path: &Path, text: &str) -> Result<()> {
    // A rename would put a file in the place of a link, or of a device such as /dev/stdout.
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    ensure!(path.symlink_metadata().map_or(true, |about| about.is_file()), "it is not a regular file");
    let mut draft = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    draft.as_file().set_permissions(Permissions::from_mode(WORLD_READABLE))?;
    draft.write_all(text.as_bytes())?;
    draft.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_typed() {
        for (typed, meant) in [
            ("9400", "127.0.0.1:9400"),
            (":9400", "[::]:9400"),
            ("[::1]:9400", "[::1]:9400"),
            (" http://localhost:9400/metrics", "localhost:9400"),
        ] {
            assert_eq!(address(typed).as_deref(), Ok(meant));
        }
        assert!(["", "localhost", "127.0.0.1", ":65536"].iter().all(|typed| address(typed).is_err()));
    }
}
