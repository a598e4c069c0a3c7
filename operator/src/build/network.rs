//! A group's headless Service and its NetworkPolicy.

use crossdock_crds::names::GROUP_LABEL;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Valid, metadata};
use crate::config::{COORDINATOR_PORT, Config, Policy};

/// Gives pod N the name `GROUP-N.GROUP` before it is ready, which is when torchrun looks for it.
pub fn service(valid: &Valid) -> Value {
    let name = valid.group.name_any();
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata(valid.group),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": true,
            "selector": {GROUP_LABEL: name, "batch.kubernetes.io/job-name": name},
        },
    })
}

/// Admits every port within the group, because NCCL and torchrun pick their own.
pub fn policy(valid: &Valid, config: &Config, settings: &Policy) -> Value {
    let members = json!({"matchLabels": {GROUP_LABEL: valid.group.name_any()}});
    let operator = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": config.namespace}},
        "podSelector": {"matchLabels": {"crossdock.dev/operator": config.name}},
    });
    let mut spec = json!({
        "podSelector": members,
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [{"podSelector": members}]},
            // The coordinator knocks here to tell a dead agent from a broken connection.
            {"from": [operator], "ports": [{"port": config.agent.peer_port}]},
            {"from": settings.metrics_from, "ports": [{"port": config.agent.metrics_port}]},
        ],
    });
    if settings.egress {
        spec["policyTypes"] = json!(["Ingress", "Egress"]);
        spec["egress"] = json!([
            {"to": [{"podSelector": members}]},
            {"to": [operator], "ports": [{"port": COORDINATOR_PORT}]},
            {"ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}]},
        ]);
    }
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata(valid.group), "spec": spec})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{config, group};

    #[test]
    fn the_policy_opens_every_port_within_the_group_and_limits_egress_only_on_request() {
        let group = group("g", json!({}));
        let spec = |egress| {
            policy(&Valid::new(&group).unwrap(), &config(), &Policy { egress, metrics_from: vec![] })["spec"]
                .take()
        };
        let members = json!([{"podSelector": {"matchLabels": {GROUP_LABEL: "g"}}}]);
        assert_eq!(spec(false)["ingress"][0], json!({"from": members}));
        assert_eq!(spec(false)["policyTypes"], json!(["Ingress"]));
        assert_eq!(spec(true)["egress"][0], json!({"to": members}));
    }
}
