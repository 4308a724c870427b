//! What hinders a migration: what is told beforehand, at once, and only in the task.

use capve_simulator::{Release, StorageKind, StorageProfile};
use serde_json::{Value, json};

use crate::cluster::{Cluster, MIGRATE, PRECONDITIONS, live};

const ABORTED: &str = "migration aborted";

#[tokio::test(start_paused = true)]
async fn the_preconditions_allow_an_offline_node_and_list_every_node_as_not_allowed() {
    for release in [Release::V8, Release::V9] {
        let cluster = Cluster::new(release).await;
        cluster.run_vm("pve1", 100, json!({"scsi0": "local-lvm:1", "scsi1": "ceph:1"})).await;
        cluster.ok("PUT /storage/ceph", json!({"nodes": "pve1,pve2"})).await;
        cluster.set_online("pve2", false);
        let mut expected = json!({
            "running": 1,
            "allowed_nodes": ["pve2"],
            "not_allowed_nodes": {"pve2": {}, "pve3": {"unavailable_storages": ["ceph"]}},
            "local_disks": [{
                "volid": "local-lvm:vm-100-disk-0", "drivename": "scsi0", "size": 1 << 30,
                "cdrom": 0, "is_attached": 1, "is_unused": 0, "is_tpmstate": 0, "is_vmstate": 0,
                "replicate": 1, "shared": 0,
            }],
            "local_resources": [], "mapped-resources": [], "mapped-resource-info": {},
        });
        if release == Release::V9 {
            expected["has-dbus-vmstate"] = json!(1);
            expected["local_disks"][0]["is_cloudinit"] = json!(0);
        }
        assert_eq!(cluster.get(&format!("{PRECONDITIONS}?target=pve3")).await, expected);
        let auditor = cluster.with_privileges(&["VM.Audit"]);
        auditor.assert_refused(PRECONDITIONS, Value::Null, "(/vms/100, VM.Migrate)").await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_target_its_storages_the_quorum_and_the_lock_are_checked_before_the_reply() {
    let cluster = Cluster::with_vm(json!({"scsi0": "local-lvm:1"})).await;
    cluster.ok("PUT /storage/local-lvm", json!({"nodes": "pve1,pve2"})).await;
    for (parameters, text) in [
        (live("pve1"), "target is local node."),
        (live("pve9"), "no such cluster node 'pve9'"),
        (live("pve3"), "storage 'local-lvm' is not available on node 'pve3'"),
        (json!({"target": "pve2"}), "can't migrate running VM without --online"),
    ] {
        cluster.assert_refused(MIGRATE, parameters, text).await;
    }
    cluster.ok("PUT /nodes/pve1/qemu/100/config", json!({"lock": "backup"})).await;
    for (is_quorate, text) in [(true, "VM is locked (backup)"), (false, "no quorum")] {
        cluster.set_quorum(is_quorate);
        cluster.assert_refused(MIGRATE, live("pve2"), text).await;
        cluster.assert_refused(PRECONDITIONS, Value::Null, text).await;
    }
    assert!(cluster.tasks().iter().all(|task| task.kind != "qmigrate"));
}

#[tokio::test(start_paused = true)]
async fn what_ties_a_vm_to_its_node_aborts_the_task_and_changes_nothing() {
    for (config, cause) in [
        (json!({"ide2": "local:iso/a.iso,media=cdrom"}), "'local:iso/a.iso': local cdrom image"),
        (json!({"ide2": "cdrom,media=cdrom"}), "can't migrate local cdrom drive"),
        (json!({"scsi1": "local-lvm:vm-101-disk-0"}), "owned by other VM (owner = VM 101)"),
        (json!({"scsi1": "/dev/sdz"}), "'/dev/sdz': local file/device"),
        (json!({"hostpci0": "01:00.0"}), "VM which uses local devices: hostpci0"),
        (json!({"hostpci0": "mapping=gpu"}), "uses following mapped devices: hostpci0:gpu"),
        (json!({"hostpci0": "mapping=rare"}), "to 'pve2': missing mapped devices hostpci0"),
    ] {
        let cluster = Cluster::new(Release::V9).await;
        cluster.set_file("pve1", "local:iso/a.iso", Some("a".into()));
        cluster.ok("POST /nodes/pve1/qemu", json!({"vmid": 101, "scsi0": "local-lvm:1"})).await;
        let map = ["node=pve1,path=01:00.0", "node=pve2,path=01:00.0"];
        cluster.ok("POST /cluster/mapping/pci", json!({"id": "gpu", "map": map})).await;
        cluster.ok("POST /cluster/mapping/pci", json!({"id": "rare", "map": map[0]})).await;
        cluster.run_vm("pve1", 100, config).await;
        let before = (cluster.vms(), cluster.disks());
        cluster.task(MIGRATE, live("pve2")).await.assert(ABORTED, cause);
        assert_eq!((cluster.vms(), cluster.disks()), before);
    }
}

#[tokio::test(start_paused = true)]
async fn local_disks_need_consent_and_the_target_must_take_a_login() {
    let cluster = Cluster::with_vm(json!({"scsi0": "local-lvm:1"})).await;
    let ended = cluster.task(MIGRATE, json!({"target": "pve2", "online": 1})).await;
    ended.assert(ABORTED, "without with-local-disks option");
    cluster.set_online("pve2", false);
    cluster.task(MIGRATE, live("pve2")).await.assert(ABORTED, "Can't connect to destination");
    cluster.assert_runs_on("pve1");
}

#[tokio::test(start_paused = true)]
async fn a_local_linked_clone_migrates_only_from_lvm_thin() {
    for (kind, status, line) in [
        (StorageKind::LvmThin, "OK", "successfully"),
        (StorageKind::Zfs, ABORTED, "as it's a clone of 'base-900-disk-0'"),
        (StorageKind::Dir, ABORTED, "as it's a clone of 'base-900-disk-0.raw'"),
    ] {
        let cluster = Cluster::new(Release::V9).await;
        cluster.add_storage(StorageProfile::new("own", kind, "images", 100));
        cluster.ok("POST /nodes/pve1/qemu", json!({"vmid": 900, "scsi0": "own:1"})).await;
        cluster.ok("POST /nodes/pve1/qemu/900/template", Value::Null).await;
        cluster.ok("POST /nodes/pve1/qemu/900/clone", json!({"newid": 100})).await;
        cluster.ok("POST /nodes/pve1/qemu/100/status/start", Value::Null).await;
        cluster.task(MIGRATE, live("pve2")).await.assert(status, line);
    }
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_of_a_local_disk_is_told_and_lets_only_zfs_migrate_and_only_offline() {
    for (kind, status, line) in [
        (StorageKind::Zfs, "OK", "successfully"),
        (StorageKind::LvmThin, ABORTED, "non-migratable snapshot exists"),
    ] {
        let cluster = Cluster::new(Release::V9).await;
        cluster.add_storage(StorageProfile::new("own", kind, "images", 100));
        cluster.run_vm("pve1", 100, json!({"scsi0": "own:1"})).await;
        cluster.add_snapshot(100, "before");
        let told = cluster.get(PRECONDITIONS).await;
        assert_eq!(told["local_disks"][0]["referenced_in_snapshot"], json!({"before": 1}));
        cluster.task(MIGRATE, live("pve2")).await.assert(ABORTED, "non-replicated snapshot exists");
        cluster.ok("POST /nodes/pve1/qemu/100/status/stop", Value::Null).await;
        cluster.task(MIGRATE, live("pve2")).await.assert(status, line);
    }
}
