//! Takes Braid's start-up taint off a node, through the API server and with the pod's service account.

use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Error};

/// With this prefix, the cluster autoscaler expects the taint to go, and still adds nodes for a job.
const KEY: &str = "startup-taint.cluster-autoscaler.kubernetes.io/braid";
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// Repairs wait for a request, so it must not take longer than their period.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Other controllers take their own taints off a new node at the same time.
const ATTEMPTS: u32 = 5;
/// The API server's answer to a patch whose `test` fails.
const UNPROCESSABLE: u16 = 422;

pub fn remove(node: &str) -> Result<()> {
    try_remove(node).with_context(|| format!("cannot remove the taint {KEY} from {node:?}"))
}

fn try_remove(node: &str) -> Result<()> {
    let client = Client::in_cluster(node)?;
    for _ in 0..ATTEMPTS {
        let Some(index) = client.find_taint()? else { return Ok(()) };
        match client.remove_taint(index) {
            Ok(()) => println!("removed the taint {KEY} from {node:?}"),
            Err(Error::StatusCode(UNPROCESSABLE)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    bail!("the API server did not take the patch in {ATTEMPTS} attempts")
}

struct Client {
    agent: Agent,
    url: String,
    authorization: String,
}

impl Client {
    /// The kubelet renews the token, so a client is made for each use.
    fn in_cluster(node: &str) -> Result<Self> {
        let variable = |name| env::var(name).with_context(|| format!("{name} is not set; is this a pod?"));
        let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let read = |name| {
            let path = Path::new(ACCOUNT).join(name);
            fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))
        };
        let bundle = read("ca.crt")?;
        let authorities = parse_pem(bundle.as_bytes()).filter_map(|item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        });
        let tls = TlsConfig::builder().root_certs(RootCerts::from(authorities)).build();
        let config = Agent::config_builder().tls_config(tls).proxy(None).timeout_global(Some(TIMEOUT));
        Ok(Self {
            agent: config.build().into(),
            url: format!("https://{host}:{port}/api/v1/nodes/{node}"),
            authorization: format!("Bearer {}", read("token")?.trim()),
        })
    }

    /// An empty patch reads the node. Admission confines a patch to the pod's own node, and cannot confine
    /// a `get`.
    fn find_taint(&self) -> Result<Option<usize>> {
        let node: Value = serde_json::from_slice(&self.patch(json!([]))?)?;
        Ok(node["spec"]["taints"].as_array().and_then(|all| all.iter().position(|taint| taint["key"] == KEY)))
    }

    /// Taints are a list that others edit too, so the patch first tests that this one has not moved.
    fn remove_taint(&self, index: usize) -> Result<(), Error> {
        let path = format!("/spec/taints/{index}");
        let test = json!({"op": "test", "path": format!("{path}/key"), "value": KEY});
        self.patch(json!([test, {"op": "remove", "path": path}])).map(drop)
    }

    /// Returns the node as it then is.
    fn patch(&self, operations: Value) -> Result<Vec<u8>, Error> {
        let request = self.agent.patch(&self.url).header("Authorization", &self.authorization);
        let request = request.content_type("application/json-patch+json");
        request.send(operations.to_string())?.body_mut().read_to_vec()
    }
}
