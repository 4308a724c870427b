//! Templates that are prepared ahead of need.

use std::time::Duration;

use capve_api::keys;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{VERSION, add, bases, harness, until_ready};
use crate::{
    faults::{images::until_collected, machine_harness::MachineHarness},
    support::{assert_contains, count_writes, fixture::GROUP, three_nodes},
};

const TEMPLATE: &str = "proxmoxmachinetemplates/t";

fn add_template(harness: &MachineHarness, versions: &str) {
    let template = json!({
        "apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxMachineTemplate",
        "metadata": {"labels": {keys::capi::CLUSTER_NAME: "c"}, "annotations": {keys::PREPARE_AHEAD: versions}},
        "spec": {"template": {"spec": harness.machine_spec}},
    });
    harness.server.create(TEMPLATE, template);
}

fn prepared(harness: &MachineHarness) -> Value {
    harness.server.get(TEMPLATE)["status"]["prepared"].take()
}

#[tokio::test(start_paused = true)]
async fn the_first_machine_on_each_node_is_only_a_clone() {
    let (mut harness, guests) = harness(three_nodes());
    harness.cluster_spec["imageRetention"] = json!("5m");
    harness.machine_spec["placement"] = json!({"nodes": ["pve2", "pve3"]});
    harness.add_cluster().await;
    add(&harness, "a", VERSION, json!({"node": "pve2"}));
    add_template(&harness, "True, 1.37.0");
    let ready = json!([{"version": VERSION, "ready": true}, {"version": "v1.37.0", "ready": true}]);
    harness.until("both versions", || prepared(&harness) == ready).await;
    sleep(Duration::from_secs(1200)).await;
    assert_eq!(bases(&harness), ["pve2", "pve2", "pve3", "pve3"]);

    let made = || ["/qemu", "/migrate"].map(|ending| count_writes(&harness.proxmox, ending));
    let before = made();
    for (name, version) in [("b", VERSION), ("c", "v1.37.0")] {
        add(&harness, name, version, json!({"node": "pve3"}));
        until_ready(&harness, name).await;
    }
    assert_eq!((made(), guests.builds(), guests.booted().len()), (before, 2, 3));

    harness.server.patch(TEMPLATE, json!({"metadata": {"annotations": null}}));
    for name in ["a", "b", "c"] {
        harness.server.delete(&format!("proxmoxmachines/{name}"));
    }
    until_collected(&harness).await;
    assert_eq!(prepared(&harness), Value::Null);
}

#[tokio::test(start_paused = true)]
async fn what_is_not_a_whole_version_builds_nothing() {
    let (harness, guests) = harness(three_nodes());
    harness.add_cluster().await;
    add_template(&harness, "v1.37");
    sleep(Duration::from_secs(60)).await;
    assert_contains(&prepared(&harness)[0]["message"], "list versions such as");
    assert_eq!(guests.builds(), 0);
}
