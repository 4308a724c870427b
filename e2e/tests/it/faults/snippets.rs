//! What becomes of snippets and their storage when people interfere, on a paused clock.

use std::time::Duration;

use capve_api::keys;
use capve_preflight::role::SnippetStorages;
use capve_simulator::{Effect, StorageKind, StorageProfile};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::scene::{CLUSTER, MACHINE, SNIPPET_STORAGE, Scene};
use crate::support::{
    IGNITION, assert_contains, assert_nothing_left, cappx, count_writes, disks_and_seeds, inject,
};

fn scene() -> Scene {
    let mut scene = Scene::new();
    scene.use_snippets();
    scene
}

async fn migrate(scene: &Scene, from: &str, to: &str) {
    let live = json!({"target": to, "online": 1, "with-local-disks": 1});
    let vmid = scene.claim().unwrap().vmid;
    scene.admin(&format!("POST /nodes/{from}/qemu/{vmid}/migrate"), live).await;
}

async fn delete_the_cluster(scene: &Scene) {
    scene.server.delete(CLUSTER);
    scene.until_gone(CLUSTER).await;
}

#[tokio::test(start_paused = true)]
async fn a_snippet_that_someone_deletes_is_put_back_once_the_vm_is_off() {
    let mut scene = scene();
    scene.bootstrap = IGNITION;
    scene.add_cluster().await;
    scene.add_machine();
    scene.until_true(MACHINE, "Ready").await;
    let (simulator, snippet) =
        (&scene.proxmox.simulator, scene.claim().unwrap().seed_volumes()[2].to_string());
    let original = simulator.file("pve2", &snippet).unwrap();

    simulator.set_file("pve2", &snippet, None);
    scene.admin(&format!("POST {}/status/stop", scene.vm_path()), Value::Null).await;
    let start = format!("POST {}/status/start", scene.vm_path());
    assert_contains(scene.proxmox.admin(&start, Value::Null).await.unwrap_err(), "does not exist");
    scene.until_reason(MACHINE, "Ready", "VMStopped").await;
    assert_eq!(simulator.file("pve2", &snippet), Some(original));
    scene.admin(&start, Value::Null).await;
    scene.bring_up().await;
    scene.audit().await;
}

#[tokio::test(start_paused = true)]
async fn snippets_are_found_again_after_a_restore_and_go_from_every_node_that_the_vm_was_on() {
    let scene = scene();
    scene.add_cluster().await;
    scene.add_machine();
    scene.until_true(MACHINE, "Ready").await;
    migrate(&scene, "pve2", "pve3").await;
    scene.until("six snippets", || disks_and_seeds(&scene.proxmox).len() == 8).await;
    scene.server.patch(MACHINE, json!({"metadata": {"annotations": null}, "status": null}));
    scene.until_true(MACHINE, "Ready").await;
    migrate(&scene, "pve3", "pve1").await;
    scene.until("nine snippets", || disks_and_seeds(&scene.proxmox).len() == 11).await;
    scene.bring_up().await;
    assert_eq!(disks_and_seeds(&scene.proxmox).len(), 1);
    scene.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_change_of_delivery_before_the_vm_is_made_leaves_nothing_of_the_first() {
    let scene = scene();
    scene.add_cluster().await;
    inject(&scene.proxmox, "^POST .*/qemu$", 3, Effect::NotForwarded);
    scene.add_machine();
    scene.until_reason(MACHINE, "Ready", "ProxmoxUnreachable").await;
    assert_eq!(disks_and_seeds(&scene.proxmox).len(), 3);
    scene.server.patch(CLUSTER, json!({"spec": {"bootstrapDelivery": "ISO"}}));
    scene.until_true(MACHINE, "Ready").await;
    assert!(disks_and_seeds(&scene.proxmox).iter().all(|volume| !volume.contains("snippets")));
    scene.server.delete(MACHINE);
    delete_the_cluster(&scene).await;
    assert_nothing_left(&scene.proxmox);
    assert!(!scene.proxmox.simulator.has_storage(SNIPPET_STORAGE));
}

#[tokio::test(start_paused = true)]
async fn no_secret_is_written_to_a_host_that_is_not_the_node() {
    let mut scene = scene();
    scene.cluster_spec["serverRef"]["ssh"] = json!({"hosts": {"pve2": "127.0.0.3"}});
    scene.add_cluster().await;
    scene.add_machine();
    let message = scene.until_reason(MACHINE, "Ready", "SnippetsNotWritable").await;
    assert_contains(message, "does not see the files that were written through 127.0.0.3:22");
    assert!(disks_and_seeds(&scene.proxmox).iter().all(|volume| volume.ends_with(".draft")));
}

#[tokio::test(start_paused = true)]
async fn nor_is_one_when_the_node_has_the_others_from_before() {
    let mut scene = scene();
    scene.bootstrap = IGNITION;
    scene.add_cluster().await;
    scene.add_machine();
    scene.until_true(MACHINE, "Ready").await;
    let user_data = scene.claim().unwrap().seed_volumes()[2].to_string();
    let ssh = json!({"hosts": {"pve2": "127.0.0.3"}});
    scene.proxmox.simulator.set_file("pve2", &user_data, None);
    scene.server.patch(CLUSTER, json!({"spec": {"serverRef": {"ssh": ssh}}}));
    scene.admin(&format!("POST {}/status/stop", scene.vm_path()), Value::Null).await;
    scene.until_reason(MACHINE, "Reconciled", "SnippetsNotWritable").await;
    assert_eq!(scene.proxmox.simulator.file("pve3", &user_data), None);
}

#[tokio::test(start_paused = true)]
async fn a_storage_that_someone_has_removed_holds_no_deletion_up() {
    let scene = Scene::new();
    scene.add_cluster().await;
    scene.add_machine_with(cappx::make_vm(&scene.proxmox, "a", 100).await);
    scene.proxmox.change_role(|setup| setup.snippet_storages = SnippetStorages::Any).unwrap();
    scene.bring_up().await;
    scene.admin(&format!("DELETE /storage/{}", cappx::STORAGE), Value::Null).await;
    scene.server.delete(MACHINE);
    scene.until_gone(MACHINE).await;
    assert_eq!(scene.proxmox.simulator.vms(), []);
}

#[tokio::test(start_paused = true)]
async fn a_vm_of_cappx_that_has_left_its_snippet_behind_is_reported_and_stays_ready() {
    let scene = Scene::new();
    scene.add_cluster().await;
    scene.add_machine_with(cappx::make_vm(&scene.proxmox, "a", 100).await);
    scene.bring_up().await;
    migrate(&scene, "pve2", "pve3").await;
    let snippet = format!("{}:snippets/a-user.yml", cappx::STORAGE);
    let message = scene.until_reason(MACHINE, "Reconciled", "SnippetMissing").await;
    assert_contains(message, &format!("{snippet}, which is not listed on pve3"));
    scene.until_true(MACHINE, "Ready").await;
    scene.proxmox.simulator.set_file("pve3", &snippet, Some("#cloud-config\n".into()));
    scene.until_true(MACHINE, "Reconciled").await;
    scene.server.delete(MACHINE);
    scene.until_gone(MACHINE).await;
    assert_nothing_left(&scene.proxmox);
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_cappx_had_begun_gets_no_second_vm() {
    let scene = Scene::new();
    scene.add_cluster().await;
    let left = cappx::make_vm(&scene.proxmox, "a", 100).await;
    sleep(Duration::from_secs(30)).await;
    scene.add_machine_with(json!({"metadata": left["metadata"]}));
    assert_contains(scene.until_reason(MACHINE, "Ready", "VMHalfMade").await, "VM 100");
    for (call, parameters) in [
        ("PUT /config", json!({"protection": 0})),
        ("POST /status/stop", Value::Null),
        ("DELETE ", Value::Null),
    ] {
        scene.admin(&call.replace(' ', " /nodes/pve2/qemu/100"), parameters).await;
    }
    scene.until_true(MACHINE, "Ready").await;
}

#[tokio::test(start_paused = true)]
async fn an_iso_reaches_a_vm_on_another_node_slowly_on_scsi_and_with_no_ssh() {
    let mut scene = Scene::new();
    let files = StorageProfile::new("cephfs", StorageKind::Nfs, "import,iso", 100);
    scene.proxmox.simulator.add_storage(files);
    scene.proxmox.change_role(|setup| setup.file_storage = "cephfs".parse().unwrap()).unwrap();
    scene.cluster_spec["seedStorage"] = json!("cephfs");
    inject(&scene.proxmox, "/upload$", 1, Effect::SlowTask(120));
    scene.add_cluster().await;
    scene.add_machine();
    scene.until_true(MACHINE, "Ready").await;
    let vm = scene.proxmox.simulator.vms().remove(0);
    assert!(vm.node == "pve2" && vm.config["scsi30"].starts_with("cephfs:iso/"), "{vm:?}");
    assert!(vm.config.keys().all(|key| !key.starts_with("ide")));
    scene.server.delete(MACHINE);
    scene.until_gone(MACHINE).await;
    assert!(scene.deployment.tap().writes.lock().iter().all(|write| !write.contains("SFTP")));
}

#[tokio::test(start_paused = true)]
async fn a_storage_stays_unless_the_cluster_made_it_and_it_is_unchanged_and_empty() {
    let own = StorageProfile::new(SNIPPET_STORAGE, StorageKind::Dir, "snippets", 1);
    let own = StorageProfile { path: format!("/var/lib/vz/{SNIPPET_STORAGE}"), ..own };
    for case in ["was there", "has a file", "has other content", "has a node down", "is shared"] {
        let scene = scene();
        let simulator = &scene.proxmox.simulator;
        if case == "was there" {
            simulator.add_storage(own.clone());
        }
        scene.add_cluster().await;
        scene.until_true(CLUSTER, "Schedulable").await;
        match case {
            "has a file" => simulator.set_file(
                "pve3",
                &format!("{SNIPPET_STORAGE}:snippets/a"),
                Some("a".into()),
            ),
            "has other content" => {
                scene
                    .admin(
                        &format!("PUT /storage/{SNIPPET_STORAGE}"),
                        json!({"content": "snippets,iso"}),
                    )
                    .await
            }
            "has a node down" => simulator.set_online("pve3", false),
            "is shared" => {
                let mut other = scene.server.get(CLUSTER);
                other["metadata"] = json!({});
                other["spec"]["storage"] = json!({"name": SNIPPET_STORAGE});
                scene.server.create("proxmoxclusters/other", other);
            }
            _ => {}
        }
        delete_the_cluster(&scene).await;
        assert!(simulator.has_storage(SNIPPET_STORAGE), "a storage that {case} has been removed");
    }
}

#[tokio::test(start_paused = true)]
async fn a_storage_that_cannot_be_made_is_named_with_the_cause_and_not_taken_for_ours() {
    let scene = scene();
    let only_its_own = SnippetStorages::Named(vec![SNIPPET_STORAGE.parse().unwrap()]);
    let mut setup = capve_e2e::proxmox::lab_setup(&crate::support::three_nodes()).unwrap();
    setup.snippet_storages = only_its_own;
    let script = setup.to_string().replace("\npvesm add", "\n# pvesm add");
    capve_e2e::pveum::paste(&scene.proxmox.simulator, &script).unwrap();
    scene.add_cluster().await;
    let message = scene.until_reason(CLUSTER, "Schedulable", "PermissionDenied").await;
    assert_contains(message, "takes Datastore.Allocate on /storage;");

    scene.server.patch(CLUSTER, json!({"spec": {"storage": {"path": "/a:b"}}}));
    scene.proxmox.change_role(|setup| setup.snippet_storages = SnippetStorages::Any).unwrap();
    let message = scene.until_reason(CLUSTER, "Schedulable", "StorageUnavailable").await;
    assert_contains(message, "cannot make storage local-dir-c at /a:b");
    sleep(Duration::from_secs(300)).await;
    assert!(count_writes(&scene.proxmox, "POST /storage") <= 11, "it spins");
    assert!(scene.server.get(CLUSTER)["metadata"]["annotations"][keys::MADE_STORAGES].is_null());
}

#[tokio::test(start_paused = true)]
async fn snippets_on_a_node_that_could_not_be_listed_at_an_adoption_still_go() {
    let scene = scene();
    scene.add_cluster().await;
    scene.add_machine();
    scene.until_true(MACHINE, "Ready").await;
    migrate(&scene, "pve2", "pve3").await;
    scene.until("six snippets", || disks_and_seeds(&scene.proxmox).len() == 8).await;
    inject(&scene.proxmox, "^GET /nodes/pve2/storage/.*/content", 1, Effect::NotForwarded);
    scene.server.patch(MACHINE, json!({"metadata": {"annotations": null}, "status": null}));
    scene.bring_up().await;
    assert_eq!(disks_and_seeds(&scene.proxmox).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_folder_keeps_its_owner_when_the_last_snippet_has_gone() {
    let scene = scene();
    scene.add_cluster().await;
    scene.add_machine();
    scene.bring_up().await;
    assert!(disks_and_seeds(&scene.proxmox).iter().all(|volume| !volume.contains(":snippets/")));
    assert!(!scene.proxmox.simulator.has_remade_folder("pve2", SNIPPET_STORAGE));
}
