//! Each fault names its field and its cause.

use crossdock_crds::{Manifest, read};
use serde_json::{Value, json};

fn group(name: &str, changes: &Value) -> Value {
    let mut spec = json!({"groupKey": 1, "size": 4});
    spec.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    json!({"apiVersion": "crossdock.dev/v1alpha1", "kind": "CommunicatorGroup", "metadata": {"name": name}, "spec": spec})
}

fn faults(object: Value) -> String {
    Manifest::from_value(object).unwrap_err().to_string()
}

/// The cluster tests put the same cases to a real API server.
#[test]
fn the_shared_refusals_name_field_and_cause() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("refusals.json")).unwrap();
    for case in cases {
        let text = group(case["name"].as_str().unwrap_or("g"), &case["spec"]).to_string();
        let error = read(text.as_bytes()).unwrap_err();
        let [fault] = &error.faults().unwrap().0[..] else { panic!("{case} gave {error}") };
        assert_eq!(case["field"], fault.field);
        assert!(fault.cause.contains(case["cause"].as_str().unwrap()), "{case} gave {error}");
    }
}

#[test]
fn a_wrong_type_is_named() {
    let cases = [
        (json!({"size": "4"}), "spec.size: must be a whole number, not the text \"4\""),
        (json!({"size": null}), "spec.size: is required"),
        (json!({"size": 2.5}), "spec.size: must be a whole number, not 2.5"),
        (
            json!({"size": u64::MAX}),
            "spec.size: must be a whole number that fits in 64 bits, not 18446744073709551615",
        ),
        (json!({"timeout": 30}), "spec.timeout: must be a duration with a unit, such as 90s or 10m, not 30"),
        (json!({"groupAssignments": [[0, 1, 2], 3]}), "spec.groupAssignments[1]: must be a list, not 3"),
        (json!({"memory": "8Gi"}), "spec.memory: must be a mapping, not the text \"8Gi\""),
        (json!({"memory": {"pinned": 1}}), "spec.memory.pinned: must be true or false, not 1"),
    ];
    for (changes, message) in cases {
        assert_eq!(faults(group("g", &changes)), message);
    }
}

#[test]
fn a_misspelt_key_gets_a_suggestion_and_no_second_fault() {
    let changes = json!({"groupKey": null, "group_key": 1, "colour": 1});
    assert_eq!(
        faults(group("g", &changes)),
        "spec.colour: unknown field\n  spec.group_key: unknown field; did you mean groupKey?"
    );
    let mut object = group("g", &json!({}));
    object["metadata"]["namepsace"] = json!("x");
    assert_eq!(faults(object), "metadata.namepsace: unknown field; did you mean namespace?");
}

#[test]
fn a_template_may_use_what_kubernetes_accepts() {
    let container = json!({
        "name": "a", "image": "i", "restartPolicyRules": [],
        "resources": {"limits": {"cpu": 0.5, "memory": "1Gi", "nvidia.com/gpu": 8}},
        "readinessProbe": {"httpGet": {"port": "http"}},
    });
    let template = json!({"metadata": {"creationTimestamp": null}, "spec": {"containers": [container]}});
    let manifest = Manifest::from_value(group("g", &json!({"template": template}))).unwrap();
    assert!(manifest.to_string().ends_with("template: container a, image i\n  maxRestarts: 3"));
}

#[test]
fn messages_stay_short_and_free_of_control_characters() {
    let keys: Value = (0..1000).map(|i| (format!("\u{1b}[2J{i}{}", "x".repeat(1000)), json!(1))).collect();
    let message = faults(group("g", &keys));
    assert!(message.len() < 2000 && !message.contains('\u{1b}'), "{message}");
}
