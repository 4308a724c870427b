//! What becomes of snippets and their storage when people interfere, on a paused clock.

use std::time::Duration;

use capve_api::keys;
use capve_preflight::role::SnippetStorages;
use capve_simulator::{Effect, StorageKind, StorageProfile};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::machine_harness::{CLUSTER, MACHINE, MachineHarness, SNIPPET_STORAGE};
use crate::support::{
    IGNITION, assert_contains, assert_nothing_left, cappx, count_writes, disks_and_seeds, inject,
};

fn harness() -> MachineHarness {
    let mut harness = MachineHarness::new();
    harness.use_snippets();
    harness
}

async fn migrate(harness: &MachineHarness, from: &str, to: &str) {
    let live = json!({"target": to, "online": 1, "with-local-disks": 1});
    let vmid = harness.claim().unwrap().vmid;
    harness.admin(&format!("POST /nodes/{from}/qemu/{vmid}/migrate"), live).await;
}

async fn delete_the_cluster(harness: &MachineHarness) {
    harness.server.delete(CLUSTER);
    harness.until_gone(CLUSTER).await;
}

#[tokio::test(start_paused = true)]
async fn a_snippet_that_someone_deletes_is_put_back_once_the_vm_is_off() {
    let mut harness = harness();
    harness.bootstrap = IGNITION;
    harness.add_cluster().await;
    harness.add_machine();
    harness.until_true(MACHINE, "Ready").await;
    let (simulator, snippet) =
        (&harness.proxmox.simulator, harness.claim().unwrap().seed_volumes()[2].to_string());
    let original = simulator.file("pve2", &snippet).unwrap();

    simulator.set_file("pve2", &snippet, None);
    harness.admin(&format!("POST {}/status/stop", harness.vm_path()), Value::Null).await;
    let start = format!("POST {}/status/start", harness.vm_path());
    assert_contains(
        harness.proxmox.admin(&start, Value::Null).await.unwrap_err(),
        "does not exist",
    );
    harness.until_reason(MACHINE, "Ready", "VMStopped").await;
    assert_eq!(simulator.file("pve2", &snippet), Some(original));
    harness.admin(&start, Value::Null).await;
    harness.bring_up().await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn snippets_are_found_again_after_a_restore_and_go_from_every_node_that_the_vm_was_on() {
    let harness = harness();
    harness.add_cluster().await;
    harness.add_machine();
    harness.until_true(MACHINE, "Ready").await;
    migrate(&harness, "pve2", "pve3").await;
    harness.until("six snippets", || disks_and_seeds(&harness.proxmox).len() == 8).await;
    harness.server.patch(MACHINE, json!({"metadata": {"annotations": null}, "status": null}));
    harness.until_true(MACHINE, "Ready").await;
    migrate(&harness, "pve3", "pve1").await;
    harness.until("nine snippets", || disks_and_seeds(&harness.proxmox).len() == 11).await;
    harness.bring_up().await;
    assert_eq!(disks_and_seeds(&harness.proxmox).len(), 1);
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_change_of_delivery_before_the_vm_is_made_leaves_nothing_of_the_first() {
    let harness = harness();
    harness.add_cluster().await;
    inject(&harness.proxmox, "^POST .*/qemu$", 3, Effect::NotForwarded);
    harness.add_machine();
    harness.until_reason(MACHINE, "Ready", "ProxmoxUnreachable").await;
    assert_eq!(disks_and_seeds(&harness.proxmox).len(), 3);
    harness.server.patch(CLUSTER, json!({"spec": {"bootstrapDelivery": "ISO"}}));
    harness.until_true(MACHINE, "Ready").await;
    assert!(disks_and_seeds(&harness.proxmox).iter().all(|volume| !volume.contains("snippets")));
    harness.server.delete(MACHINE);
    delete_the_cluster(&harness).await;
    assert_nothing_left(&harness.proxmox);
    assert!(!harness.proxmox.simulator.has_storage(SNIPPET_STORAGE));
}

#[tokio::test(start_paused = true)]
async fn no_secret_is_written_to_a_host_that_is_not_the_node() {
    let mut harness = harness();
    harness.cluster_spec["serverRef"]["ssh"] = json!({"hosts": {"pve2": "127.0.0.3"}});
    harness.add_cluster().await;
    harness.add_machine();
    let message = harness.until_reason(MACHINE, "Ready", "SnippetsNotWritable").await;
    assert_contains(message, "does not see the files that were written through 127.0.0.3:22");
    assert!(disks_and_seeds(&harness.proxmox).iter().all(|volume| volume.ends_with(".draft")));
}

#[tokio::test(start_paused = true)]
async fn nor_is_one_when_the_node_has_the_others_from_before() {
    let mut harness = harness();
    harness.bootstrap = IGNITION;
    harness.add_cluster().await;
    harness.add_machine();
    harness.until_true(MACHINE, "Ready").await;
    let user_data = harness.claim().unwrap().seed_volumes()[2].to_string();
    let ssh = json!({"hosts": {"pve2": "127.0.0.3"}});
    harness.proxmox.simulator.set_file("pve2", &user_data, None);
    harness.server.patch(CLUSTER, json!({"spec": {"serverRef": {"ssh": ssh}}}));
    harness.admin(&format!("POST {}/status/stop", harness.vm_path()), Value::Null).await;
    harness.until_reason(MACHINE, "Reconciled", "SnippetsNotWritable").await;
    assert_eq!(harness.proxmox.simulator.file("pve3", &user_data), None);
}

#[tokio::test(start_paused = true)]
async fn a_storage_that_someone_has_removed_holds_no_deletion_up() {
    let harness = MachineHarness::new();
    harness.add_cluster().await;
    harness.add_machine_with(cappx::make_vm(&harness.proxmox, "a", 100).await);
    harness.proxmox.change_role(|setup| setup.snippet_storages = SnippetStorages::Any).unwrap();
    harness.bring_up().await;
    harness.admin(&format!("DELETE /storage/{}", cappx::STORAGE), Value::Null).await;
    harness.server.delete(MACHINE);
    harness.until_gone(MACHINE).await;
    assert_eq!(harness.proxmox.simulator.vms(), []);
}

#[tokio::test(start_paused = true)]
async fn a_vm_of_cappx_that_has_left_its_snippet_behind_is_reported_and_stays_ready() {
    let harness = MachineHarness::new();
    harness.add_cluster().await;
    harness.add_machine_with(cappx::make_vm(&harness.proxmox, "a", 100).await);
    harness.bring_up().await;
    migrate(&harness, "pve2", "pve3").await;
    let snippet = format!("{}:snippets/a-user.yml", cappx::STORAGE);
    let message = harness.until_reason(MACHINE, "Reconciled", "SnippetMissing").await;
    assert_contains(message, &format!("{snippet}, which is not listed on pve3"));
    harness.until_true(MACHINE, "Ready").await;
    harness.proxmox.simulator.set_file("pve3", &snippet, Some("#cloud-config\n".into()));
    harness.until_true(MACHINE, "Reconciled").await;
    harness.server.delete(MACHINE);
    harness.until_gone(MACHINE).await;
    assert_nothing_left(&harness.proxmox);
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_cappx_had_begun_gets_no_second_vm() {
    let harness = MachineHarness::new();
    harness.add_cluster().await;
    let left = cappx::make_vm(&harness.proxmox, "a", 100).await;
    sleep(Duration::from_secs(30)).await;
    harness.add_machine_with(json!({"metadata": left["metadata"]}));
    assert_contains(harness.until_reason(MACHINE, "Ready", "VMHalfMade").await, "VM 100");
    for (call, parameters) in [
        ("PUT /config", json!({"protection": 0})),
        ("POST /status/stop", Value::Null),
        ("DELETE ", Value::Null),
    ] {
        harness.admin(&call.replace(' ', " /nodes/pve2/qemu/100"), parameters).await;
    }
    harness.until_true(MACHINE, "Ready").await;
}

#[tokio::test(start_paused = true)]
async fn an_iso_reaches_a_vm_on_another_node_slowly_on_scsi_and_with_no_ssh() {
    let mut harness = MachineHarness::new();
    let files = StorageProfile::new("cephfs", StorageKind::Nfs, "import,iso", 100);
    harness.proxmox.simulator.add_storage(files);
    harness.proxmox.change_role(|setup| setup.file_storage = "cephfs".parse().unwrap()).unwrap();
    harness.cluster_spec["seedStorage"] = json!("cephfs");
    inject(&harness.proxmox, "/upload$", 1, Effect::SlowTask(120));
    harness.add_cluster().await;
    harness.add_machine();
    harness.until_true(MACHINE, "Ready").await;
    let vm = harness.proxmox.simulator.vms().remove(0);
    assert!(vm.node == "pve2" && vm.config["scsi30"].starts_with("cephfs:iso/"), "{vm:?}");
    assert!(vm.config.keys().all(|key| !key.starts_with("ide")));
    harness.server.delete(MACHINE);
    harness.until_gone(MACHINE).await;
    assert!(
        harness.deployment.injector().writes.lock().iter().all(|write| !write.contains("SFTP"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_storage_stays_unless_the_cluster_made_it_and_it_is_unchanged_and_empty() {
    let own = StorageProfile::new(SNIPPET_STORAGE, StorageKind::Dir, "snippets", 1);
    let own = StorageProfile { path: format!("/var/lib/vz/{SNIPPET_STORAGE}"), ..own };
    for case in ["was there", "has a file", "has other content", "has a node down", "is shared"] {
        let harness = harness();
        let simulator = &harness.proxmox.simulator;
        if case == "was there" {
            simulator.add_storage(own.clone());
        }
        harness.add_cluster().await;
        harness.until_true(CLUSTER, "Schedulable").await;
        match case {
            "has a file" => simulator.set_file(
                "pve3",
                &format!("{SNIPPET_STORAGE}:snippets/a"),
                Some("a".into()),
            ),
            "has other content" => {
                harness
                    .admin(
                        &format!("PUT /storage/{SNIPPET_STORAGE}"),
                        json!({"content": "snippets,iso"}),
                    )
                    .await
            }
            "has a node down" => simulator.set_online("pve3", false),
            "is shared" => {
                let mut other = harness.server.get(CLUSTER);
                other["metadata"] = json!({});
                other["spec"]["storage"] = json!({"name": SNIPPET_STORAGE});
                harness.server.create("proxmoxclusters/other", other);
            }
            _ => {}
        }
        delete_the_cluster(&harness).await;
        assert!(simulator.has_storage(SNIPPET_STORAGE), "a storage that {case} has been removed");
    }
}

#[tokio::test(start_paused = true)]
async fn a_storage_that_cannot_be_made_is_named_with_the_cause_and_not_taken_for_ours() {
    let harness = harness();
    let only_its_own = SnippetStorages::Named(vec![SNIPPET_STORAGE.parse().unwrap()]);
    let mut setup = capve_e2e::proxmox::lab_setup(&crate::support::three_nodes()).unwrap();
    setup.snippet_storages = only_its_own;
    let script = setup.to_string().replace("\npvesm add", "\n# pvesm add");
    capve_e2e::pveum::paste(&harness.proxmox.simulator, &script).unwrap();
    harness.add_cluster().await;
    let message = harness.until_reason(CLUSTER, "Schedulable", "PermissionDenied").await;
    assert_contains(message, "takes Datastore.Allocate on /storage;");

    harness.server.patch(CLUSTER, json!({"spec": {"storage": {"path": "/a:b"}}}));
    harness.proxmox.change_role(|setup| setup.snippet_storages = SnippetStorages::Any).unwrap();
    let message = harness.until_reason(CLUSTER, "Schedulable", "StorageUnavailable").await;
    assert_contains(message, "cannot make storage local-dir-c at /a:b");
    sleep(Duration::from_secs(300)).await;
    assert!(count_writes(&harness.proxmox, "POST /storage") <= 11, "it spins");
    assert!(harness.server.get(CLUSTER)["metadata"]["annotations"][keys::MADE_STORAGES].is_null());
}

#[tokio::test(start_paused = true)]
async fn snippets_on_a_node_that_could_not_be_listed_at_an_adoption_still_go() {
    let harness = harness();
    harness.add_cluster().await;
    harness.add_machine();
    harness.until_true(MACHINE, "Ready").await;
    migrate(&harness, "pve2", "pve3").await;
    harness.until("six snippets", || disks_and_seeds(&harness.proxmox).len() == 8).await;
    inject(&harness.proxmox, "^GET /nodes/pve2/storage/.*/content", 1, Effect::NotForwarded);
    harness.server.patch(MACHINE, json!({"metadata": {"annotations": null}, "status": null}));
    harness.bring_up().await;
    assert_eq!(disks_and_seeds(&harness.proxmox).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_folder_keeps_its_owner_when_the_last_snippet_has_gone() {
    let harness = harness();
    harness.add_cluster().await;
    harness.add_machine();
    harness.bring_up().await;
    assert!(disks_and_seeds(&harness.proxmox).iter().all(|volume| !volume.contains(":snippets/")));
    assert!(!harness.proxmox.simulator.has_remade_folder("pve2", SNIPPET_STORAGE));
}
