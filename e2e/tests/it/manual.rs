//! The manual's examples and links.

use std::fs;

use capve_api::{ProxmoxMachine, keys};
use capve_spec::{ResolvedFailureDomain, SpecContext};
use regex::Regex;
use serde_json::{Value, json};

use crate::support::{
    fixture::{Fixture, GROUP},
    machine_spec,
    manual::{pages, yaml_blocks},
    merge,
};

/// A block is whole objects, unless its first line says what it is a part of.
fn objects(fixture: &Fixture, block: &str, name: &str) -> Vec<Value> {
    let mut documents: Vec<Value> = serde_saphyr::from_multiple(block).unwrap();
    let ours = |kind, spec| {
        vec![
            json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": kind, "metadata": {"name": name}, "spec": spec}),
        ]
    };
    match block.lines().next().unwrap() {
        "# In a ProxmoxMachine's spec" => {
            let spec = machine_spec(&fixture.proxmox, documents.remove(0));
            let machine = ProxmoxMachine::new(name, serde_json::from_value(spec.clone()).unwrap());
            let spec_context =
                SpecContext { kubernetes_version: Some("v1.36.3"), ..Default::default() };
            capve_spec::machine::new_vm(&machine, &ResolvedFailureDomain::default(), spec_context)
                .unwrap();
            ours("ProxmoxMachine", spec)
        }
        "# In a ProxmoxCluster's spec" => {
            let mut spec = json!({"serverRef": {"endpoint": "https://pve1.example:8006", "secretRef": {"name": "a"}}});
            merge(&mut spec, documents.remove(0));
            ours("ProxmoxCluster", spec)
        }
        "# The scheduler's config" => {
            capve_scheduler::Scheduler::new(&block.parse().unwrap()).unwrap();
            Vec::new()
        }
        _ if documents[0]["kind"] == "List" => documents[0]["items"].as_array().unwrap().clone(),
        _ => documents,
    }
}

#[tokio::test]
async fn every_example_is_applied() {
    let (fixture, pages) = (Fixture::new("manual").await, pages());
    let blocks = pages.iter().flat_map(|(_, page)| yaml_blocks(page)).zip(0..);
    let mut all = Vec::from_iter(
        blocks.flat_map(|(block, n)| objects(&fixture, block, &format!("example-{n}"))),
    );
    for object in &mut all {
        // No address in an example may be dialled.
        object["metadata"]["annotations"][keys::capi::PAUSED] = json!("true");
        object["metadata"]["namespace"] = json!(fixture.namespace);
    }
    assert_eq!(fixture.shell.apply(&all).await.unwrap().matches(" created\n").count(), all.len());
    assert!(all.len() > 10);
}

/// As GitHub makes it.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
}

#[test]
fn every_link_leads_somewhere() {
    let link = Regex::new(r"\]\(([^):#]*)(?:#([^)]*))?\)").unwrap();
    for (path, page) in pages() {
        for found in link.captures_iter(&page) {
            let file =
                if found[1].is_empty() { path.clone() } else { path.with_file_name(&found[1]) };
            let Ok(target) = fs::read_to_string(file) else { panic!("{} in {path:?}", &found[0]) };
            let mut headings = target.lines().filter(|line| line.starts_with('#')).map(anchor);
            assert!(
                found.get(2).is_none_or(|it| headings.any(|own| own == it.as_str())),
                "{} in {path:?}",
                &found[0]
            );
        }
    }
}
