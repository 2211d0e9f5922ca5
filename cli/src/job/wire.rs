//! What ranks and the hub say to each other: one JSON value a line. No measured byte goes this way.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Both sides speak at least this often, which tells a paused or unplugged host from a busy one.
pub const HEARTBEAT: Duration = Duration::from_millis(500);
/// Room for the times of a batch of steps on the most ranks.
const MAX_LINE_BYTES: u64 = 1 << 30;
/// All that is read from a connection that has not yet shown itself to be a rank.
pub const MAX_HELLO_BYTES: u64 = 1 << 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    pub rank: usize,
    pub hostname: String,
    pub pid: u32,
}

impl std::fmt::Display for Member {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "rank {} (pid {} on {})", self.rank, self.pid, self.hostname.escape_debug())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub member: Member,
    pub ranks: usize,
    /// Describes the work, on which all ranks must agree.
    pub work: String,
}

#[derive(Serialize, Deserialize)]
pub enum ToHub {
    Alive,
    /// This rank's letters of one round, each with its addressee.
    Post(Vec<(usize, Value)>),
    Failed(String),
    Leaving,
}

#[derive(Serialize, Deserialize)]
pub enum ToRank {
    Alive,
    Welcome(Vec<Member>),
    /// The letters of one round, in the order of their senders.
    Mail(Vec<Value>),
    Abort(String),
    Dismissed,
}

pub fn send(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

pub fn receive<T: DeserializeOwned>(reader: &mut BufReader<&TcpStream>) -> io::Result<T> {
    receive_within(reader, MAX_LINE_BYTES)
}

pub fn receive_within<T: DeserializeOwned>(reader: &mut BufReader<&TcpStream>, limit: u64) -> io::Result<T> {
    let mut line = Vec::new();
    reader.take(limit).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

pub fn configure(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))
}

/// Completes "rank 3 ..." for a connection that failed with `error`.
pub fn fate(error: &io::Error, timeout: Duration) -> String {
    match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
            format!("has been silent for {} s", timeout.as_secs())
        }
        io::ErrorKind::InvalidData => "does not speak this version's protocol".into(),
        _ => "died".into(),
    }
}
