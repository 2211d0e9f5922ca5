//! A real Prometheus with Braid's rules, and the plain HTTP to ask it and the exporter.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use braid_testkit::process::Process;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{braid, command, needs, wait_until};

const RULES: &str = include_str!("../../../deploy/helm/braid/files/rules.yaml");

pub struct Prometheus {
    _server: Process,
    address: String,
    _folder: TempDir,
}

impl Prometheus {
    /// The rules' windows become `seconds` long, and their other minutes become seconds.
    pub fn scrape(targets: &[String], seconds: usize) -> Self {
        let folder = TempDir::new().unwrap();
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules"],
            "scrape_configs": [{"job_name": "braid", "static_configs": [{"targets": targets}]}],
        });
        fs::write(folder.path().join("config"), config.to_string()).unwrap();
        let rules = RULES.replace("[5m]", &format!("[{seconds}s]")).replace("for: 5m", "for: 2s");
        fs::write(
            folder.path().join("rules"),
            rules.replace("> 120", "> 2").replace("bool 120", "bool 2").replace("> 30", "> 3"),
        )
        .unwrap();
        let mut server = command("prometheus", "--config.file=config --storage.tsdb.path=data");
        server.arg("--web.listen-address=127.0.0.1:0").current_dir(&folder);
        let (server, address) = listen(&mut server, "\"Listening on\" address=127.0.0.1:");
        Self { _server: server, address, _folder: folder }
    }

    pub fn query(&self, query: &str) -> Vec<Value> {
        let escaped: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let response = request(&self.address, &format!("GET /api/v1/query?query={escaped}"));
        // It answers in plain text until it is ready.
        let answer: Value =
            serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap_or_default();
        answer["data"]["result"].as_array().cloned().unwrap_or_default()
    }
}

pub fn has(program: &str) -> Option<()> {
    needs(program, command(program, "--version").output().ok().map(drop))
}

/// Starts `braid metrics --listen`, and returns its address.
pub fn exporter(flags: &str) -> (Process, String) {
    listen(&mut braid(&format!("metrics --listen 0 {flags}")), "http://127.0.0.1:")
}

/// Starts a server on a port of the kernel's choosing, which it names in its log after `marker`.
pub fn listen(command: &mut Command, marker: &str) -> (Process, String) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let helper = Process::spawn(command.stdout(Stdio::null()).stderr(log.reopen().unwrap())).unwrap();
    let mut port = None;
    wait_until("the server listens", || {
        let text = fs::read_to_string(&log).unwrap();
        port = text.split_once(marker).and_then(|(_, rest)| Some(rest.split_once(['/', '\n'])?.0.to_owned()));
        port.is_some()
    });
    (helper, format!("127.0.0.1:{}", port.unwrap()))
}

pub fn request(address: &str, line: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(format!("{line} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}
