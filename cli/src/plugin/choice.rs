//! A transport as the user names it: `braid`, `socket`, `socket-2x8` or a path, then its settings.

use std::path::PathBuf;
use std::str::FromStr;

use braid_testkit::table::ABIS;
use serde::{Deserialize, Serialize};

pub const SOCKET_THREADS: &str = "NCCL_SOCKET_NTHREADS";
pub const SOCKETS_PER_THREAD: &str = "NCCL_NSOCKS_PERTHREAD";
/// NCCL lowers anything above these, and the run would then bear a false label.
const MAX_SOCKET_THREADS: u32 = 16;
const MAX_SOCKETS: u32 = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// The Braid that is linked into this program.
    Braid,
    /// NCCL's own transport.
    Socket,
    Library(PathBuf),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Choice {
    pub label: String,
    pub source: Source,
    /// The highest that the library exports, if not given.
    pub abi: Option<u32>,
    /// Variables to set before the transport is loaded.
    pub environment: Vec<(String, String)>,
}

impl Choice {
    pub fn is_stock_socket(&self) -> bool {
        let is_tuning = |(name, _): &(String, String)| name == SOCKET_THREADS || name == SOCKETS_PER_THREAD;
        self.source == Source::Socket && !self.environment.iter().any(is_tuning)
    }
}

pub fn socket_tuning(threads: u32, sockets: u32) -> Vec<(String, String)> {
    vec![(SOCKET_THREADS.into(), threads.to_string()), (SOCKETS_PER_THREAD.into(), sockets.to_string())]
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',').map(str::trim);
        let (source, mut environment) = source(parts.next().unwrap_or_default())?;
        let mut abi = None;
        for part in parts.filter(|part| !part.is_empty()) {
            match part.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
                Some(("abi", _)) if !matches!(source, Source::Library(_)) => {
                    return Err("abi= applies only to a plugin given by its path".into());
                }
                Some(("abi", value)) => {
                    let known = value.parse().ok().filter(|abi| ABIS.contains(abi));
                    abi = Some(known.ok_or(format!("abi must be {} to {}", ABIS.start(), ABIS.end()))?);
                }
                Some((name, value)) if !name.is_empty() => environment.push((name.into(), value.into())),
                // Values such as a list of interfaces hold commas themselves.
                _ => match environment.last_mut().filter(|_| text.contains('=') && !part.contains('=')) {
                    Some((_, value)) => *value = format!("{value},{part}"),
                    None => return Err(format!("expected VARIABLE=VALUE or abi=N, not {part:?}")),
                },
            }
        }
        Ok(Self { label: text.trim().replace(char::is_control, " "), source, abi, environment })
    }
}

fn source(name: &str) -> Result<(Source, Vec<(String, String)>), String> {
    let lower = name.to_ascii_lowercase();
    if name.contains('/') || name.contains(".so") {
        return Ok((Source::Library(name.into()), Vec::new()));
    }
    match (lower.as_str(), lower.strip_prefix("socket-").and_then(|tuning| tuning.split_once('x'))) {
        ("braid", _) => Ok((Source::Braid, Vec::new())),
        ("socket", _) => Ok((Source::Socket, Vec::new())),
        (_, Some((threads, sockets))) => match (threads.parse(), sockets.parse()) {
            (Ok(threads @ 1..=MAX_SOCKET_THREADS), Ok(sockets @ 1..=MAX_SOCKETS))
                if threads * sockets <= MAX_SOCKETS =>
            {
                Ok((Source::Socket, socket_tuning(threads, sockets)))
            }
            _ => {
                Err(format!("NCCL takes 1 to {MAX_SOCKET_THREADS} threads and {MAX_SOCKETS} sockets in all"))
            }
        },
        _ => Err("expected braid, socket, socket-THREADSxSOCKETS or the path of a plugin".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_follow_the_name() {
        let choice: Choice = "./a.so, abi=8,NCCL_SOCKET_IFNAME==eth0,eth1".parse().unwrap();
        assert_eq!((choice.source, choice.abi), (Source::Library("./a.so".into()), Some(8)));
        assert_eq!(choice.environment, [("NCCL_SOCKET_IFNAME".into(), "=eth0,eth1".into())]);

        let tuned: Choice = "Socket-2x8".parse().unwrap();
        let expected = [(SOCKET_THREADS.into(), "2".into()), (SOCKETS_PER_THREAD.into(), "8".into())];
        assert_eq!(tuned.environment, expected);
    }

    #[test]
    fn impossible_choices_are_refused() {
        for text in
            ["", "sockets", "socket-0x1", "socket-16x8", "braid,abi=8", "a.so,abi=5", "socket-1x8,braid"]
        {
            assert!(text.parse::<Choice>().is_err(), "{text}");
        }
    }
}
