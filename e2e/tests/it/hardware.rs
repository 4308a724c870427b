//! Instance types, templates and hardware, as a user of kubectl meets them.

use std::time::Duration;

use capve_e2e::modelled::Seed;
use capve_simulator::Profile;
use serde_json::json;

use crate::support::{
    assert_config, assert_contains,
    fixture::{Fixture, GROUP},
    labs, proxmox, templates,
};

#[tokio::test]
async fn a_machine_waits_for_its_instance_type_which_it_overrides_and_nobody_can_change() {
    let fixture = Fixture::new("instance-types").await;
    fixture.create_cluster().await;
    fixture.proxmox.simulator.add_pool("mine");
    let spec = json!({
        "instanceType": "big", "hardware": {"cpu": 4}, "pool": "mine", "sshAuthorizedKeys": ["ssh-ed25519 AAAA"],
        "options": {"balloon": 8192, "clusterTags": false}, "disks": [{"name": "data", "keep": true}],
    });
    fixture.create_machine("a", spec).await;
    assert_contains(fixture.until_reason("pxm/a", "Ready", "InstanceTypeMissing").await, "big");

    let disks = json!([{"name": "root", "size": "60G"}, {"name": "data", "size": "10G"}]);
    let size = json!({"spec": {"cpu": 8, "memory": 16384, "disks": disks}});
    let mut big = fixture.object(&format!("{GROUP}/v1beta1"), "ProxmoxInstanceType", "big", size);
    fixture.shell.apply(&[big.clone()]).await.unwrap();
    fixture.until_running("a").await;
    let vm = fixture.proxmox.simulator.vms().remove(0);
    assert_config(&vm, "cores=4 memory=16384 balloon=8192");
    assert!(
        vm.config["scsi0"].contains("size=60G")
            && vm.config["scsi1"].contains("size=10G")
            && !vm.config.contains_key("tags")
    );
    let pool = fixture.proxmox.admin("GET /pools?poolid=mine", json!(null)).await.unwrap();
    assert_eq!(pool[0]["members"][0]["vmid"], vm.vmid);
    assert_eq!(
        Seed::read(&fixture.seed_of("a")).unwrap().cloud_config["ssh_authorized_keys"],
        json!(["ssh-ed25519 AAAA"])
    );

    big["spec"]["cpu"] = json!(2);
    assert_contains(fixture.shell.apply(&[big]).await.unwrap_err(), "cannot change");
    fixture.kubectl("delete pxit big").await;
    fixture.delete("machine/a").await;
    assert_contains(fixture.until_event("DiskKept").await, "-data has outlived");
}

#[tokio::test]
async fn the_machines_version_picks_the_template_and_a_missing_one_or_a_missing_gpu_is_named() {
    let mut profile = Profile::shared_storage();
    profile.timing.sample_interval = Duration::from_secs(1);
    let fixture = Fixture::on(&labs::shared().await.0.shell, "versions", proxmox(profile)).await;
    fixture.create_cluster().await;
    let create = async |name: &str, version: &str, hardware| {
        let image = json!({"byVersion": [{"template": {"name": "kube-{version}"}}]});
        let mut objects = fixture.machine(name, json!({"image": image, "hardware": hardware}));
        objects[1]["spec"]["version"] = json!(version);
        fixture.shell.apply(&objects).await.unwrap();
    };
    for (name, version, vmid) in [("old", "v1.35.1", 900), ("new", "v1.36.3", 901)] {
        create(name, version, json!({"cpu": 1})).await;
        assert_contains(
            fixture.until_reason(&format!("pxm/{name}"), "Ready", "ImageUnavailable").await,
            version,
        );
        templates::build(
            &fixture.proxmox,
            "pve1",
            vmid,
            "ceph",
            json!({"name": format!("kube-{version}")}),
        )
        .await;
        fixture.until_running(name).await;
        let vm = fixture
            .proxmox
            .simulator
            .vms()
            .into_iter()
            .find(|vm| vm.config["name"] == name)
            .unwrap();
        assert_contains(&vm.config["scsi0"], &format!("ceph:base-{vmid}-"));
        assert_config(&vm, "tags=cluster-c;worker");
    }
    create("gpu", "v1.36.3", json!({"pciDevices": [{"mapping": "gpu"}]})).await;
    assert_contains(
        fixture.until_reason("pxm/gpu", "Ready", "DeviceUnavailable").await,
        "mapping gpu",
    );
}

#[tokio::test]
async fn what_needs_root_is_refused_by_name_with_a_token_and_works_with_roots_password() {
    let fixture = Fixture::new("root-hardware").await;
    fixture.create_cluster().await;
    fixture.create_machine("a", crate::site::root_options()).await;
    assert_contains(
        fixture.until_reason("pxm/a", "Ready", "RootRequired").await,
        "affinity, arch, hugepages",
    );
    let login = json!({"PROXMOX_USER": "root@pam", "PROXMOX_PASSWORD": fixture.proxmox.simulator.root_password()});
    let no_token = json!({"PROXMOX_TOKENID": null, "PROXMOX_SECRET": null});
    fixture.patch("secret/credentials", json!({"data": no_token, "stringData": login})).await;
    fixture.until_running("a").await;
    assert_config(&fixture.proxmox.simulator.vms()[0], "affinity=0-1 arch=aarch64 hugepages=any");
}
