//! The simulator keeps Proxmox's awkward parts, and lets a person play the administrator.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use capve_e2e::proxmox::{Proxmox, TOKEN_ID};
use capve_proxmox::{Credentials, Params, Resource, VmId};
use capve_simulator::{StorageKind, StorageProfile, VmSummary};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::support::{
    assert_config, assert_contains, assert_nothing_left, driver_harness, proxmox, three_nodes,
};

async fn refusal(proxmox: &Proxmox, call: &str, parameters: Value) -> String {
    proxmox.admin(call, parameters).await.unwrap_err().to_string()
}

async fn with_vm_100(storage: &str) -> Proxmox {
    let mut profile = three_nodes();
    profile.storages.push(StorageProfile::new("ceph", StorageKind::Rbd, "images", 100));
    profile.storages.push(StorageProfile::new("thick", StorageKind::Lvm, "images", 100));
    profile.storages.push(StorageProfile::new("linstor", StorageKind::Linstor, "images", 100));
    let proxmox = proxmox(profile);
    let vm = json!({"vmid": 100, "name": "a", "description": "kept", "scsi0": format!("{storage}:8"), "net0": "virtio,bridge=vmbr0"});
    proxmox.admin("POST /nodes/pve1/qemu", vm).await.unwrap();
    proxmox
}

async fn administer(proxmox: &Proxmox, calls: &[(&str, Value)]) {
    for (call, parameters) in calls {
        proxmox.admin(call, parameters.clone()).await.unwrap();
    }
}

fn vm(proxmox: &Proxmox, vmid: u32) -> VmSummary {
    proxmox.simulator.vms().into_iter().find(|vm| vm.vmid == vmid).unwrap()
}

/// Backs up VM 100, and returns the archive.
async fn back_up(proxmox: &Proxmox) -> Value {
    proxmox
        .admin("POST /nodes/pve1/vzdump", json!({"vmid": 100, "storage": "local"}))
        .await
        .unwrap();
    let list = "GET /nodes/pve1/storage/local/content?content=backup&vmid=100";
    proxmox.admin(list, Value::Null).await.unwrap()[0]["volid"].take()
}

#[tokio::test(start_paused = true)]
async fn an_administrator_can_take_vms_through_their_lives() {
    let proxmox = with_vm_100("ceph").await;
    for (call, parameters) in [
        ("PUT /nodes/pve1/qemu/100/config", json!({"tags": "B,a;b"})),
        ("POST /nodes/pve1/qemu/100/template", json!({})),
        ("POST /nodes/pve1/qemu/100/clone", json!({"newid": 101, "target": "pve2"})),
        ("POST /nodes/pve2/qemu/101/status/start", json!({})),
        ("POST /nodes/pve2/qemu/101/migrate", json!({"target": "pve3", "online": true})),
    ] {
        proxmox.admin(call, parameters).await.unwrap();
    }
    let [template, clone] = &proxmox.simulator.vms()[..] else { panic!() };
    assert_eq!(
        (&*clone.node, clone.running, &*clone.config["tags"], &*clone.config["description"]),
        ("pve3", true, "a;b", "kept")
    );
    assert_eq!(clone.config["scsi0"], "ceph:base-100-disk-0/vm-101-disk-0,size=8G");
    assert!(["smbios1", "net0"].iter().all(|key| clone.config[*key] != template.config[*key]));

    assert_contains(
        refusal(&proxmox, "DELETE /nodes/pve1/qemu/100", Value::Null).await,
        "still in use by linked cloned",
    );
    assert_contains(
        refusal(&proxmox, "DELETE /nodes/pve3/qemu/101", Value::Null).await,
        "is running - destroy failed",
    );
    for call in [
        "POST /nodes/pve3/qemu/101/status/stop",
        "DELETE /nodes/pve3/qemu/101",
        "DELETE /nodes/pve1/qemu/100",
    ] {
        proxmox.admin(call, Value::Null).await.unwrap();
    }
    assert_nothing_left(&proxmox);
}

#[tokio::test(start_paused = true)]
async fn what_proxmox_refuses_is_refused() {
    let proxmox = with_vm_100("thick").await;
    proxmox.admin("POST /nodes/pve1/qemu/100/template", json!({})).await.unwrap();
    let download =
        |file: &str| json!({"url": "https://a.example/a", "content": "import", "filename": file});
    for (call, parameters, expected) in [
        ("GET /nodes/pve1/frobnicate", Value::Null, "501"),
        ("DELETE /nodes/pve1/qemu/100", json!({"purge": 1}), "Unexpected content"),
        ("GET /nodes/pve2/qemu/100/config", Value::Null, "does not exist"),
        ("POST /nodes/pve2/qemu", json!({"vmid": 100}), "VM 100 already exists on node 'pve1'"),
        ("POST /nodes/pve1/qemu", json!({"vmid": 101, "colour": 1}), "not defined in schema"),
        (
            "POST /nodes/pve1/qemu",
            json!({"vmid": 101, "acpi": "true"}),
            "type check ('boolean') failed",
        ),
        ("POST /nodes/pve1/qemu", json!({"vmid": 101, "name": "a_b"}), "valid DNS name"),
        (
            "POST /nodes/pve1/qemu",
            json!({"vmid": 101, "scsi0": "local:8"}),
            "does not support vm images",
        ),
        (
            "POST /nodes/pve1/qemu",
            json!({"vmid": 101, "scsi0": "ceph:8,import-from=local:import/a.raw"}),
            "special syntax",
        ),
        (
            "POST /nodes/pve1/qemu",
            json!({"vmid": 101, "scsi0": "ceph:0,import-from=local:import/a.raw"}),
            "failed to stat",
        ),
        (
            "PUT /nodes/pve1/qemu/100/config",
            json!({"cores": 2, "digest": "0"}),
            "checksum mismatch",
        ),
        (
            "PUT /nodes/pve1/qemu/100/resize",
            json!({"disk": "scsi0", "size": "1G"}),
            "shrinking disks",
        ),
        (
            "POST /nodes/pve1/qemu/100/clone",
            json!({"newid": 101}),
            "Linked clone feature is not supported",
        ),
        (
            "POST /nodes/pve1/qemu/100/clone",
            json!({"newid": 101, "full": 1, "target": "pve2"}),
            "VM uses local storage",
        ),
        ("POST /nodes/pve1/storage/local/download-url", download("a.img"), "wrong extension"),
        (
            "POST /nodes/pve1/storage/local-lvm/download-url",
            download("a.raw"),
            "not a file based storage",
        ),
    ] {
        assert_contains(refusal(&proxmox, call, parameters).await, expected);
    }
    assert_eq!(proxmox.simulator.vms().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_token_has_only_its_privileges_and_is_never_root() {
    let proxmox = proxmox(three_nodes());
    let (node, vmid) = ("pve1".parse().unwrap(), VmId::try_from(100).unwrap());
    let roots_token =
        Credentials::token("root@pam!t", &proxmox.simulator.add_token("root@pam!t")).unwrap();
    let refused = driver_harness::client(&proxmox, roots_token)
        .create_vm(&node, vmid, Params::new().with("hugepages", "2"))
        .await;
    assert_contains(refused.unwrap_err(), "only root can set 'hugepages' config");

    let on_local = Params::new().with("scsi0", "local:8");
    let refused = driver_harness::client(&proxmox, driver_harness::token(&proxmox))
        .create_vm(&node, vmid, on_local)
        .await;
    assert_contains(
        refused.unwrap_err(),
        "Permission check failed (/storage/local, Datastore.AllocateSpace)",
    );
}

#[tokio::test(start_paused = true)]
async fn a_reused_vmid_shows_its_predecessor_until_the_next_sample() {
    let proxmox = with_vm_100("local-lvm").await;
    let client = driver_harness::client(&proxmox, driver_harness::token(&proxmox));
    let listed_name = async || match client.resources().await.unwrap().remove(0) {
        Resource::Qemu(vm) => vm.name,
        other => panic!("{other:?}"),
    };
    assert_eq!(listed_name().await, None);
    sleep(Duration::from_secs(10)).await;
    proxmox.admin("DELETE /nodes/pve1/qemu/100", Value::Null).await.unwrap();
    proxmox.admin("POST /nodes/pve1/qemu", json!({"vmid": 100, "name": "b"})).await.unwrap();
    assert_eq!(listed_name().await.unwrap(), "a");
    sleep(Duration::from_secs(10)).await;
    assert_eq!(listed_name().await.unwrap(), "b");
}

#[tokio::test(start_paused = true)]
async fn the_request_log_and_uploaded_files_can_be_read() {
    let proxmox = proxmox(three_nodes());
    let client = driver_harness::client(&proxmox, driver_harness::token(&proxmox));
    let task = client
        .upload(
            &"pve1".parse().unwrap(),
            &"pve2".parse().unwrap(),
            &"local:iso/a.iso".parse().unwrap(),
            b"\r\n--\0",
        )
        .await
        .unwrap();
    assert_eq!(task.node.as_str(), "pve1", "an upload's task runs where the connection was taken");
    sleep(Duration::from_secs(1)).await;

    let get = async |path| {
        proxmox
            .simulator
            .handle(http::Request::get(path).body(Bytes::new()).unwrap())
            .await
            .unwrap()
    };
    assert_eq!(get("/_sim/volumes/pve2/local:iso/a.iso").await.into_body(), &b"\r\n--\0"[..]);
    assert_eq!(get("/_sim/volumes/pve1/local:iso/a.iso").await.status(), 404);
    let log: Value = serde_json::from_slice(get("/_sim/requests").await.body()).unwrap();
    let first = ["method", "path", "user", "status"].map(|key| &log[0][key]);
    assert_eq!(json!(first), json!(["POST", "/nodes/pve2/storage/local/upload", TOKEN_ID, 200]));
}

#[tokio::test(start_paused = true)]
async fn a_fault_is_data_that_strikes_as_often_as_it_says() {
    let proxmox = proxmox(three_nodes());
    let fault =
        json!({"request": "^POST .*/qemu$", "skip": 1, "times": 1, "effect": {"LandLate": 30}});
    let request = http::Request::post("/_sim/faults").body(fault.to_string().into()).unwrap();
    assert_eq!(proxmox.simulator.handle(request).await.unwrap().status(), 200);
    let mut answered = Vec::new();
    for vmid in 100..103 {
        answered.push(proxmox.admin("POST /nodes/pve1/qemu", json!({"vmid": vmid})).await.is_ok());
    }
    assert_eq!((answered, proxmox.simulator.vms().len()), (vec![true, false, true], 2));
    sleep(Duration::from_secs(31)).await;
    assert_eq!(proxmox.simulator.vms().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_restore_has_new_volumes_and_only_a_unique_one_a_new_identity() {
    let proxmox = with_vm_100("ceph").await;
    let drives = json!({"scsi1": "ceph:1,serial=a", "scsi2": "ceph:2,backup=0", "ide2": "none,media=cdrom", "scsi3": "ceph:3"});
    let edit = "PUT /nodes/pve1/qemu/100/config";
    administer(&proxmox, &[(edit, drives), (edit, json!({"delete": "scsi3"}))]).await;
    let (archive, original) = (back_up(&proxmox).await, vm(&proxmox, 100));
    let create = "POST /nodes/pve1/qemu";
    administer(
        &proxmox,
        &[
            (create, json!({"vmid": 101, "archive": archive})),
            (create, json!({"vmid": 102, "archive": archive, "unique": 1, "storage": "thick"})),
        ],
    )
    .await;

    let [same, unique] = [101, 102].map(|vmid| vm(&proxmox, vmid));
    assert_config(&same, "scsi1=ceph:vm-101-disk-1,serial=a,size=1G ide2=none,media=cdrom");
    assert_config(&unique, "scsi0=thick:vm-102-disk-0,size=8G");
    assert!(!same.config.contains_key("scsi2") && !same.config.contains_key("unused0"));
    assert_eq!(same.config["description"], "kept\nscsi2: ceph:vm-100-disk-2,backup=0,size=2G");
    for key in ["smbios1", "net0"] {
        assert!(same.config[key] == original.config[key] && unique.config[key] != same.config[key]);
    }

    let mut over = json!({"vmid": 100, "archive": archive});
    assert_contains(refusal(&proxmox, create, over.clone()).await, "already exists");
    over["force"] = json!(1);
    administer(
        &proxmox,
        &[(create, over.clone()), ("POST /nodes/pve1/qemu/100/status/start", json!({}))],
    )
    .await;
    assert_config(&vm(&proxmox, 100), "unused0=ceph:vm-100-disk-2 unused1=ceph:vm-100-disk-3");
    let freed = proxmox.simulator.disk_log().into_iter().filter_map(|disk| disk.freed);
    assert_eq!(
        Vec::from_iter(freed.map(|freed| format!("{} {}", freed.user, freed.volid))),
        ["root@pam ceph:vm-100-disk-0", "root@pam ceph:vm-100-disk-1"]
    );
    assert_contains(refusal(&proxmox, create, over).await, "vm is running");
}

#[tokio::test(start_paused = true)]
async fn a_reassigned_disk_keeps_its_options_and_a_detached_one_loses_them() {
    let proxmox = with_vm_100("linstor").await;
    let (edit, reassign) =
        ("PUT /nodes/pve1/qemu/100/config", "POST /nodes/pve1/qemu/100/move_disk");
    let drives = json!({"scsi1": "ceph:1,serial=a", "scsi2": "ceph:2,serial=b", "boot": "order=scsi0;scsi2;net0"});
    administer(
        &proxmox,
        &[
            ("POST /nodes/pve1/qemu", json!({"vmid": 101})),
            (edit, drives),
            (edit, json!({"delete": "scsi2"})),
        ],
    )
    .await;
    assert_config(&vm(&proxmox, 100), "unused0=ceph:vm-100-disk-1 boot=order=scsi0;net0");
    let ids = || BTreeSet::from_iter(proxmox.simulator.disks().into_iter().map(|disk| disk.id));
    let before = ids();
    administer(
        &proxmox,
        &[
            (edit, json!({"virtio0": "ceph:vm-100-disk-1"})),
            (reassign, json!({"disk": "scsi0", "target-vmid": 101})),
            (reassign, json!({"disk": "scsi1", "target-vmid": 101, "target-disk": "scsi5"})),
        ],
    )
    .await;
    assert_config(&vm(&proxmox, 100), "virtio0=ceph:vm-100-disk-1,size=2G boot=order=net0");
    assert!(!vm(&proxmox, 100).config.contains_key("unused0"));
    assert_config(
        &vm(&proxmox, 101),
        "scsi0=linstor:pm-5eed0001_101,size=8G scsi5=ceph:vm-101-disk-0,serial=a,size=1G",
    );
    assert_eq!(ids(), before);

    let start = "POST /nodes/pve1/qemu/100/status/start";
    administer(&proxmox, &[(edit, json!({"boot": "order=virtio0"})), (start, json!({}))]).await;
    for (call, parameters, expected) in [
        (reassign, json!({"disk": "virtio0", "target-vmid": 101}), "detach first"),
        (edit, json!({"boot": "order=scsi0"}), "invalid bootorder"),
        (edit, json!({"delete": "virtio0"}), "can't unplug bootdisk"),
    ] {
        assert_contains(refusal(&proxmox, call, parameters).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_with_a_host_device_runs_but_cannot_be_cloned_or_migrated() {
    let proxmox = with_vm_100("ceph").await;
    administer(
        &proxmox,
        &[
            (
                "PUT /nodes/pve1/qemu/100/config",
                json!({"scsi1": "/dev/disk/by-path/pci-0000:01:00.0"}),
            ),
            ("POST /nodes/pve1/qemu/100/status/start", json!({})),
        ],
    )
    .await;
    for (call, parameters, expected) in [
        (
            "POST /nodes/pve1/qemu/100/clone",
            json!({"newid": 101}),
            "Full clone feature is not supported",
        ),
        ("POST /nodes/pve1/qemu/100/migrate", json!({"target": "pve2", "online": 1}), "aborted"),
    ] {
        assert_contains(refusal(&proxmox, call, parameters).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_disk_keeps_the_bytes_of_a_small_raw_file_wherever_it_goes() {
    let proxmox = with_vm_100("local-lvm").await;
    let (simulator, bytes) = (&proxmox.simulator, Bytes::from("a seed"));
    simulator.set_file("pve1", "local:import/a.raw", Some(bytes.clone()));
    administer(
        &proxmox,
        &[
            ("POST /nodes/pve1/qemu/100/status/start", json!({})),
            (
                "POST /nodes/pve1/qemu/100/config",
                json!({"virtio1": "local-lvm:0,import-from=local:import/a.raw"}),
            ),
            ("DELETE /nodes/pve1/storage/local/content/local:import/a.raw", Value::Null),
            ("POST /nodes/pve1/qemu/100/move_disk", json!({"disk": "virtio1", "storage": "thick"})),
        ],
    )
    .await;
    administer(
        &proxmox,
        &[
            ("POST /nodes/pve1/qemu", json!({"vmid": 101, "archive": back_up(&proxmox).await})),
            ("POST /nodes/pve1/qemu/101/clone", json!({"newid": 102})),
            ("POST /nodes/pve1/qemu/102/migrate", json!({"target": "pve2"})),
        ],
    )
    .await;
    assert_config(&vm(&proxmox, 102), "virtio1=thick:vm-102-disk-0,size=4M");
    assert_eq!(simulator.file("pve2", "thick:vm-102-disk-0"), Some(bytes));
    assert_eq!(simulator.file("pve2", "local-lvm:vm-102-disk-0"), None);
}

#[tokio::test(start_paused = true)]
async fn a_renewed_ca_is_listed() {
    let proxmox = proxmox(three_nodes());
    let listed =
        async || proxmox.admin("GET /nodes/pve2/certificates/info", Value::Null).await.unwrap();
    let before = listed().await;
    proxmox.simulator.renew_ca().unwrap();
    assert_ne!(listed().await[0]["fingerprint"], before[0]["fingerprint"]);
}
