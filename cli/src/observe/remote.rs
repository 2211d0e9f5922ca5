//! The page on which an exporter passes its host's counters whole to `braid top`.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use nccl_net_braid::telemetry::stats::Snapshot;
use serde::{Deserialize, Serialize};

use super::publisher::{Publisher, Scan};

pub const PATH: &str = "/counters";
const DEFAULT_PORT: u16 = 9477;
/// A host that is down delays a view by this much.
const TIMEOUT: Duration = Duration::from_secs(3);
const MOST_AT_ONCE: usize = 256;
const LARGEST_PAGE: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Page {
    processes: Vec<Process>,
    blindness: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Process {
    pid: u32,
    file: u64,
    age_ms: u64,
    is_frozen: bool,
    counters: String,
    earlier: Option<String>,
}

pub fn encode(scan: &Scan) -> Result<String> {
    let process = |it: &Publisher| Process {
        pid: it.pid,
        file: it.file,
        age_ms: it.age.as_millis() as u64,
        is_frozen: it.is_frozen,
        counters: it.snapshot.to_string(),
        earlier: it.earlier.as_ref().map(Snapshot::to_string),
    };
    let processes = scan.publishers.iter().map(process).collect();
    Ok(serde_json::to_string(&Page { processes, blindness: scan.blindness.clone() })?)
}

/// Reads hosts, with or without ports, and the URLs of their metrics. Commas may part them.
pub fn addresses(typed: &[&String]) -> Result<Vec<String>> {
    let address = |word: &str| {
        let text = word.trim_start_matches("http://").trim_end_matches('/').trim_end_matches("/metrics");
        match (text.trim_matches(['[', ']']).parse::<IpAddr>(), text.rsplit_once(':')) {
            _ if text.contains('/') => {
                bail!("{word:?} is neither a file nor an exporter's HOST:PORT, over plain HTTP")
            }
            (Ok(ip), _) => Ok(SocketAddr::new(ip, DEFAULT_PORT).to_string()),
            (_, None) => Ok(format!("{text}:{DEFAULT_PORT}")),
            (_, Some((host, port))) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(text.into()),
            _ => bail!("{word:?} is neither a file nor an exporter's HOST:PORT"),
        }
    };
    let words = typed.iter().flat_map(|list| list.split(|it: char| it == ',' || it.is_whitespace()));
    words.filter(|word| !word.is_empty()).map(address).collect()
}

fn fetch(address: &str) -> Result<Page> {
    let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).timeout_global(Some(TIMEOUT));
    let mut response = ureq::Agent::from(config.build()).get(format!("http://{address}{PATH}")).call()?;
    let page = response.body_mut().with_config().limit(LARGEST_PAGE).read_to_vec()?;
    serde_json::from_slice(&page).map_err(|_| anyhow!("it is not an exporter of this release"))
}

fn publisher(Process { pid, file, age_ms, is_frozen, counters, earlier }: Process) -> Option<Publisher> {
    let publisher = Publisher::of(counters.parse().ok()?, earlier.and_then(|text| text.parse().ok()));
    Some(Publisher { pid, file, age: Duration::from_millis(age_ms), is_frozen, ..publisher })
}

/// The processes of all exporters that answer, and lines that say which did not.
pub fn scan(addresses: &[String]) -> Result<(Scan, Vec<String>)> {
    let (mut scan, mut notes, mut answered) = (Scan::default(), Vec::new(), 0);
    for batch in addresses.chunks(MOST_AT_ONCE) {
        let pages: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = batch.iter().map(|address| scope.spawn(|| fetch(address))).collect();
            threads
                .into_iter()
                .map(|it| it.join().unwrap_or_else(|_| Err(anyhow!("internal error"))))
                .collect()
        });
        for (address, page) in batch.iter().zip(pages) {
            match page {
                Ok(Page { processes, blindness }) => {
                    answered += 1;
                    notes.extend(blindness.map(|reason| format!("{address} finds no job: {reason}")));
                    scan.publishers.extend(processes.into_iter().filter_map(publisher));
                }
                Err(error) => notes.push(format!("{address} is left out: {error}")),
            }
        }
    }
    let mut notes: Vec<_> = notes.iter().map(|note| note.replace(char::is_control, "?")).collect();
    ensure!(answered > 0, "no exporter answers, and no such file exists: {}", notes[0]);
    notes.insert(0, format!("{} process(es) use Braid on {answered} host(s)", scan.publishers.len()));
    Ok((scan, notes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_typed() {
        let typed = ["a, b:1,", "http://c:2/metrics", "::1", "[::1]:3"].map(String::from);
        assert_eq!(addresses(&typed.each_ref()).unwrap(), ["a:9477", "b:1", "c:2", "[::1]:9477", "[::1]:3"]);
        assert!(["a:b", ":1", "https://a"].iter().all(|typed| addresses(&[&typed.to_string()]).is_err()));
    }
}
