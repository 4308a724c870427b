//! Where an identity's bounds put VMs, and what happens when they shrink.

use tokio::time::sleep;

use super::*;
use crate::{
    faults::machine_harness::{CLUSTER, MACHINE},
    support::{INSTALLATION, assert_contains, ha_entries, writes},
};

#[tokio::test(start_paused = true)]
async fn what_a_spec_leaves_open_is_chosen_within_the_bounds() {
    let bounds = json!({"pool": "red", "nodes": ["pve3"], "storages": ["local-lvm"], "vmIDRange": "2000-2001"});
    let teams = Teams::on(Profile::shared_storage(), json!({"bounds": bounds})).await;
    teams.proxmox.simulator.add_pool("red");
    teams.add_machine();
    teams.bring_up().await;
    teams.make("red:a", json!({})).await;
    for (vm, vmid) in teams.vms().iter().zip([2000, 2001]) {
        assert_eq!((vm.vmid, &*vm.node), (vmid, "pve3"));
        assert!(vm.config["scsi0"].starts_with("local-lvm:"));
    }
    let pool = teams.proxmox.admin("GET /pools?poolid=red", Value::Null).await.unwrap();
    assert_eq!(pool[0]["members"].as_array().unwrap().len(), 2);
    teams.add("red:b", json!({}));
    assert_contains(teams.waits("red:b", "Unschedulable").await, "the identity's 2000-2001");

    teams.server.patch(CLUSTER, json!({"spec": {"failureDomainPerNode": true}}));
    let domains = || teams.server.get(CLUSTER)["status"]["failureDomains"].clone();
    teams
        .until("one domain", || domains() == json!([{"name": "pve3", "controlPlane": true}]))
        .await;
    let listed = json!([{"name": "a", "nodes": ["pve1"]}, {"name": "b", "nodes": ["pve3"]}]);
    teams
        .server
        .patch(CLUSTER, json!({"spec": {"failureDomainPerNode": null, "failureDomains": listed}}));
    let open = json!([{"name": "a", "controlPlane": false}, {"name": "b", "controlPlane": true}]);
    teams.until("one open domain", || domains() == open).await;
    teams.server.patch(CLUSTER, json!({"spec": {"diskStorage": "ceph"}}));
    assert_contains(
        teams.until_reason(CLUSTER, "Schedulable", "OutOfBounds").await,
        "use local-lvm",
    );
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_is_edited_cannot_place_a_vm_out_of_bounds() {
    let bounds = json!({"nodes": ["pve3"], "storages": ["local-lvm"], "vmIDRange": "2000-2009"});
    let teams = Teams::on(Profile::shared_storage(), json!({"bounds": bounds})).await;
    teams.make("red:model", json!({})).await;
    let changes =
        [json!({"node": "pve1"}), json!({"vmid": 3000}), json!({"storages": {"disk": "ceph"}})];
    for (number, change) in changes.into_iter().enumerate() {
        let name = format!("red:v{number}");
        teams.add(&name, json!({"metadata": {"annotations": {keys::capi::PAUSED: ""}}}));
        let uid = teams.server.get(&key(&name))["metadata"]["uid"].clone();
        let uuid = capve_vm::uuid_for(INSTALLATION, uid.as_str().unwrap());
        let mut claim = teams.claim_of(&key("red:model"));
        merge(
            &mut claim,
            json!({"owner": format!("ProxmoxVM/red/v{number}"), "uuid": uuid, "holder": uid}),
        );
        merge(
            &mut claim,
            json!({"stage": "Claimed", "vmid": 2005 + number, "disks": [], "nics": null}),
        );
        merge(&mut claim, change);
        let annotations = json!({keys::CLAIM: claim.to_string(), keys::capi::PAUSED: null});
        teams.server.patch(&key(&name), json!({"metadata": {"annotations": annotations}}));
        teams.settled(&name).await;
        let vm = teams.vm(&name);
        assert!(
            vm.node == "pve3" && vm.vmid < 2010 && vm.config["scsi0"].starts_with("local-lvm:"),
            "{vm:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn bounds_that_shrink_leave_all_that_runs_as_it_is() {
    let teams =
        Teams::on(Profile::shared_storage(), json!({"bounds": {"nodes": ["pve1", "pve2"]}})).await;
    teams.proxmox.allow_ha().unwrap();
    teams.add_machine();
    teams.bring_up().await;
    teams.make("red:a", json!({"node": "pve1", "highAvailability": {"enabled": true}})).await;
    sleep(Duration::from_secs(60)).await;
    let (before, written) = (teams.vms(), writes(&teams.proxmox).len());

    teams.edit_identity(json!({"bounds": {
        "pool": "none", "nodes": ["pve3"], "storages": ["none"], "networks": [{"bridge": "vmbr9"}],
        "images": {}, "vmIDRange": "100-101",
    }}));
    sleep(Duration::from_secs(900)).await;
    assert_eq!(teams.vms(), before);
    teams.settled("red:a").await;
    teams.until_true(MACHINE, "Reconciled").await;
    // A failover now goes only to an allowed node.
    assert_eq!(writes(&teams.proxmox).len(), written + 1);
    assert_contains(ha_entries(&teams.proxmox).await.join("\n"), " pve1,pve3 ");

    let in_group = json!({"highAvailability": {"enabled": true, "group": "everywhere"}});
    let mut harness = teams.0;
    harness.add_ha_rule("everywhere", "pve1,pve2,pve3").await;
    let teams = Teams(harness);
    let before = teams.vms();
    teams.server.patch(MACHINE, json!({"spec": in_group}));
    assert_contains(teams.until_reason(MACHINE, "Reconciled", "OutOfBounds").await, "HA group");

    teams.edit("red:a", json!({"hardware": {"cpu": 4}}));
    assert_contains(teams.waits("red:a", "OutOfBounds").await, "the bridge vmbr0; use vmbr9");
    teams.add_named("b", json!({}), json!({}));
    teams.until_reason("proxmoxmachines/b", "Ready", "OutOfBounds").await;
    assert_eq!(teams.vms(), before);
    teams.edit_identity(json!({"bounds": {"networks": null}}));
    teams.settled("red:a").await;
}
