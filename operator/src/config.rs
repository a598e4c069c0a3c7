//! The operator's settings. The chart sets them all.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) const WEBHOOK_PORT: u16 = 9443;
pub(crate) const COORDINATOR_PORT: u16 = 7464;
pub(crate) const HTTP_PORT: u16 = 9464;
/// The audience of the agents' tokens, which makes them useless against the API server.
pub(crate) const AUDIENCE: &str = "crossdock.dev/coordinator";

/// Reconciles CommunicatorGroups into pods with agents. The Helm chart runs it.
#[derive(Clone, Debug, clap::Parser)]
#[command(version)]
pub struct Config {
    /// The name that the chart gave to the Lease, the webhooks and their Service.
    #[arg(long)]
    pub(crate) name: String,
    /// The operator's own namespace.
    #[arg(long, env = "POD_NAMESPACE")]
    pub(crate) namespace: String,
    /// This replica's name in the election.
    #[arg(long, env = "POD_NAME")]
    pub(crate) pod_name: String,
    /// Where agents reach this replica while it leads.
    #[arg(long, env = "POD_IP")]
    pub(crate) pod_ip: IpAddr,
    /// A namespace to watch; give it once for each. Without it, all are watched.
    #[arg(long = "watch", value_name = "NAMESPACE")]
    pub(crate) watched: Vec<String>,
    /// The sidecar's settings, as JSON.
    #[arg(long, value_parser = json::<Agent>)]
    pub(crate) agent: Agent,
    /// Give each group a NetworkPolicy, with these settings as JSON.
    #[arg(long, value_parser = json::<Policy>)]
    pub(crate) network_policy: Option<Policy>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Agent {
    pub image: String,
    pub pull_policy: String,
    pub pull_secrets: Vec<String>,
    pub requests: BTreeMap<String, Value>,
    pub limits: BTreeMap<String, Value>,
    pub peer_port: u16,
    pub metrics_port: u16,
    /// A directory of the node in which its pods' agents meet, to share memory.
    pub host_path: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Policy {
    pub egress: bool,
    /// Who may scrape the agents. Empty: anyone.
    pub metrics_from: Vec<NetworkPolicyPeer>,
}

fn json<T: DeserializeOwned>(text: &str) -> Result<T, serde_json::Error> {
    serde_json::from_str(text)
}

impl Config {
    pub(crate) fn coordinator_service(&self) -> String {
        format!("{}-coordinator", self.name)
    }

    /// The names in the operator's certificate: the webhooks' and the coordinator's.
    pub(crate) fn hosts(&self) -> [String; 2] {
        [self.name.clone(), self.coordinator_service()]
            .map(|service| format!("{service}.{}.svc", self.namespace))
    }

    pub(crate) fn coordinator_url(&self) -> String {
        format!("https://{}:{COORDINATOR_PORT}", self.hosts()[1])
    }
}
