//! The generated files match the types. To write them again:
//! `CROSSDOCK_GENERATE=1 cargo test -p crossdock-crds --features kube --test generated`

use std::fs;
use std::path::Path;

use crossdock_crds::crd;

fn check(path: &str, content: &str) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if std::env::var_os("CROSSDOCK_GENERATE").is_some() {
        fs::write(&file, content).unwrap();
    }
    let stale = fs::read_to_string(&file).unwrap() != content;
    assert!(!stale, "{path} has drifted from the types; run this test with CROSSDOCK_GENERATE=1");
}

#[test]
fn the_definition_and_the_charts_copy_are_current() {
    let yaml = serde_saphyr::to_string(&crd::definition()).unwrap();
    let yaml = format!("# Generated from crds/src by crds/tests/generated.rs. Do not edit.\n{yaml}");
    check("communicatorgroups.yaml", &yaml);
    check("../charts/crossdock/files/communicatorgroups.yaml", &yaml);
}

#[test]
fn the_readers_shape_is_current() {
    let shape = crd::shape();
    let lines: Vec<_> = shape.as_object().unwrap().iter().map(|(name, t)| format!("{name:?}: {t}")).collect();
    check("src/shape.json", &format!("{{\n{}\n}}\n", lines.join(",\n")));
}

#[test]
fn every_field_has_a_description() {
    fn visit(schema: &serde_json::Value) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            assert!(field["description"].is_string(), "{name}");
            visit(field);
        }
    }
    visit(&crd::definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
}
