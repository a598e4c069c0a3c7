//! What Crossdock asks of a pod template. The API server checks the rest when the Job is made.

use serde_json::{Map, Value};

use crate::Faults;
use crate::fault::quoted;
use crate::names::{
    AGENT_CONTAINER, CONTAINERS_ANNOTATION, GROUP_LABEL, INDEX_ANNOTATION, listed_containers,
};
use crate::validate::is_dns_label;

pub(crate) fn check(template: &Map<String, Value>, group: &str, faults: &mut Faults) {
    let part = |name| template.get(name).unwrap_or(&Value::Null);
    let (metadata, spec) = (part("metadata"), part("spec"));
    if spec["containers"].as_array().is_none_or(Vec::is_empty) {
        faults.add("spec.template.spec.containers", "needs at least one container");
    }
    if spec["restartPolicy"].as_str().is_some_and(|policy| policy != "Never") {
        let cause = "must be Never or left out: a failed pod is replaced, up to spec.maxRestarts";
        faults.add("spec.template.spec.restartPolicy", cause);
    }

    let mut names = std::collections::HashSet::new();
    for list in ["initContainers", "containers"] {
        for (i, container) in spec[list].as_array().into_iter().flatten().enumerate() {
            let field = |name| format!("spec.template.spec.{list}[{i}].{name}");
            let name = container["name"].as_str().unwrap_or_default();
            if name == AGENT_CONTAINER {
                faults.add(&field("name"), format!("{name} is the sidecar, which Crossdock adds"));
            } else if !is_dns_label(name) {
                let rule = "must be at most 63 lower-case letters, digits and inner hyphens";
                faults.add(&field("name"), format!("{rule}, not {}", quoted(name)));
            } else if !names.insert(name) {
                faults.add(&field("name"), format!("another container is called {name}"));
            }
            if container["image"].as_str().is_none_or(str::is_empty) {
                faults.add(&field("image"), "is required");
            }
        }
    }

    if metadata["labels"][GROUP_LABEL].as_str().is_some_and(|label| label != group) {
        let cause = format!("{GROUP_LABEL} must be the group's own name or left out");
        faults.add("spec.template.metadata.labels", cause);
    }
    let (annotations, field) = (&metadata["annotations"], "spec.template.metadata.annotations");
    if !annotations[INDEX_ANNOTATION].is_null() {
        faults.add(field, format!("{INDEX_ANNOTATION} would give every pod the same index; remove it"));
    }
    if let Some(listed) = annotations[CONTAINERS_ANNOTATION].as_str() {
        if listed_containers(listed).next().is_none() {
            faults.add(field, format!("{CONTAINERS_ANNOTATION} names no container"));
        }
        for name in listed_containers(listed).filter(|name| !names.contains(name)) {
            faults.add(
                field,
                format!("{CONTAINERS_ANNOTATION} names {}, which is not a container", quoted(name)),
            );
        }
    }
}
