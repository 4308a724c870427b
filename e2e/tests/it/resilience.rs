//! What someone takes off an object comes back, and what is settled is not written to. The API
//! server is real, and so are its admission policies.

use std::time::Duration;

use capve_api::keys;
use serde_json::{Value, json};

use crate::support::{
    assert_contains, bases_and_vms,
    fixture::{Fixture, GROUP, condition},
};

const OBJECTS: &str = "pxc/c pxm/a pxvm/v secret/credentials";

async fn with_one_of_each(namespace: &'static str) -> (Fixture, Value) {
    let fixture = Fixture::new(namespace).await;
    fixture.create_cluster().await;
    fixture.create_machine("a", json!({"network": {"ipConfig": {"ip": "192.0.2.5/24"}}})).await;
    let server = json!({"endpoint": fixture.server.url(), "secretRef": {"name": "credentials"}});
    let spec = json!({"sites": [{"name": "a", "serverRef": server}], "powerState": "Stopped", "drift": {"interval": "10s"}});
    let vm = fixture.object(&format!("{GROUP}/v1beta1"), "ProxmoxVM", "v", json!({"spec": spec}));
    fixture.shell.apply(std::slice::from_ref(&vm)).await.unwrap();
    fixture.until_running("a").await;
    fixture.pretend_joined("a").await;
    fixture.until_event("SeedRemoved").await;
    fixture.until("pxvm/v", |vm| condition(vm, "Reconciled")["status"] == "True").await;
    (fixture, vm)
}

/// The finalizers and owners of each object in `list`.
fn holds(list: &Value) -> Vec<Vec<String>> {
    let of_object = |object: &Value| {
        let metadata =
            ["finalizers", "ownerReferences"].map(|key| object["metadata"][key].as_array());
        let mut all =
            Vec::from_iter(metadata.into_iter().flatten().flatten().map(Value::to_string));
        all.sort();
        all
    };
    list["items"].as_array().unwrap().iter().map(of_object).collect()
}

#[tokio::test]
async fn finalizers_and_owners_come_back_and_then_no_version_changes() {
    let (fixture, _) = with_one_of_each("resilience").await;
    let before = holds(&fixture.get(OBJECTS).await);
    assert!(before.iter().all(|holds| !holds.is_empty()), "{before:?}");
    fixture
        .patch(OBJECTS, json!({"metadata": {"finalizers": null, "ownerReferences": null}}))
        .await;
    fixture.until(OBJECTS, |list| holds(list) == before).await;

    // A reconcile of the ProxmoxVM comes every 10 s. Cluster API may still be writing at first.
    let versions = async || {
        tokio::time::sleep(Duration::from_secs(12)).await;
        fixture.kubectl(&format!("get {OBJECTS} -o jsonpath={{..resourceVersion}}")).await
    };
    capve_e2e::eventually("two looks to agree", 120, || async {
        let (first, second) = (versions().await, versions().await);
        anyhow::ensure!(first == second, "{first} became {second}");
        Ok(())
    })
    .await
    .unwrap();
}

#[tokio::test]
async fn a_replaced_vm_keeps_its_claim_and_one_that_is_being_deleted_cannot_be_replaced() {
    let (fixture, mut manifest) = with_one_of_each("replace").await;
    let vmid = fixture.get("pxvm/v").await["status"]["vmID"].take();
    manifest["spec"]["options"] = json!({"protection": true});
    let replace = async || fixture.shell.pipe("kubectl replace -f -", &manifest.to_string()).await;
    capve_e2e::eventually("the replacement", 60, &replace).await.unwrap();
    let is_whole = |vm: &Value| {
        vm["metadata"]["annotations"][keys::CLAIM].is_string()
            && condition(vm, "Reconciled")["observedGeneration"] == 2
            && condition(vm, "Reconciled")["status"] == "True"
    };
    assert_eq!(fixture.until("pxvm/v", is_whole).await["status"]["vmID"], vmid);

    fixture.delete("pxvm/v").await;
    fixture.until_reason("pxvm/v", "Ready", "DeletionBlocked").await;
    assert_contains(replace().await.unwrap_err(), "would leave its VMs behind");
    fixture.patch("pxvm/v", json!({"metadata": {"finalizers": null}})).await;
    fixture.until_gone("pxvm/v").await;
    assert_eq!(
        bases_and_vms(&fixture.proxmox).1.len(),
        2,
        "a finalizer can still be removed on purpose"
    );
}

#[tokio::test]
async fn the_shipped_role_lets_a_vm_be_abandoned() {
    let (fixture, _) = with_one_of_each("abandon-vm").await;
    let node = fixture.get("pxvm/v").await["status"]["node"].take();
    let (node, simulator) = (node.as_str().unwrap(), &fixture.proxmox.simulator);
    simulator.set_online(node, false);
    fixture.kubectl(&format!("annotate pxvm/v {}=true", keys::ABANDON)).await;
    fixture.delete("pxvm/v").await;
    fixture.until_gone("pxvm/v").await;
    assert_contains(fixture.kubectl("get pxvm -o name").await, "/abandoned-");
    simulator.set_online(node, true);
    fixture.until("pxvm", |list| list["items"] == json!([])).await;
    assert_eq!(bases_and_vms(&fixture.proxmox).1.len(), 1);
}
