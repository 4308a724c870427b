//! A token for one resource pool, which may not see the other VMs. The fault matrix has it too.

use std::time::Duration;

use capve_api::keys;
use capve_e2e::proxmox::Proxmox;
use capve_simulator::{Profile, Release, StorageKind, StorageProfile};
use capve_site::{ResourceKind, owned_resources};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    faults::{
        machine_harness::{MACHINE, MachineHarness},
        matrix::Harness,
    },
    support::{
        POOL, assert_contains, assert_nothing_left, count_writes,
        driver_harness::{DriverHarness, client, token},
        fixture::{GROUP, condition},
        in_pool, linked, proxmox,
        templates::until_sampled,
        three_nodes, writes,
    },
    vms::vm_harness::{VmHarness, site},
};

const HOUR: Duration = Duration::from_secs(3600);

async fn set_member(proxmox: &Proxmox, vmid: u32, is_member: bool) {
    let change = json!({"poolid": POOL, "vms": vmid.to_string(), "delete": u8::from(!is_member)});
    proxmox.admin("PUT /pools", change).await.unwrap();
}

fn kept(size: &str) -> Value {
    json!({"disks": [{"name": "data", "size": size, "slot": 1, "keep": true}]})
}

#[test]
fn proxmox_keeps_the_token_from_every_vm_outside_its_pool() {
    in_pool(async {
        let proxmox = proxmox(three_nodes());
        let config = json!({"vmid": 100, "scsi0": "local-lvm:1"});
        proxmox.admin("POST /nodes/pve1/qemu", config).await.unwrap();
        let (before, client) = (proxmox.simulator.vms(), client(&proxmox, token(&proxmox)));
        let (node, [other, new]) =
            ("pve1".parse().unwrap(), ["100", "101"].map(|it| it.parse().unwrap()));
        let in_pool = capve_proxmox::Params::new().with("pool", POOL);
        let with_disk = |drive: &str| in_pool.clone().with("scsi0", drive);
        for answer in [
            client.start_vm(&node, other).await,
            client.destroy_vm(&node, other).await,
            client.migrate_vm(&node, other, &"pve2".parse().unwrap(), false).await,
            client.clone_vm(&node, other, new, in_pool.clone()).await,
            client.create_vm(&node, new, Default::default()).await,
            client.create_vm(&node, new, with_disk("local-lvm:vm-100-disk-0")).await,
            client
                .create_vm(&node, new, with_disk("local-lvm:0,import-from=local-lvm:vm-100-disk-0"))
                .await,
        ] {
            assert!(matches!(answer, Err(capve_proxmox::Error::Forbidden(_))), "{answer:?}");
        }
        assert_eq!(proxmox.simulator.vms(), before);
    });
}

#[test]
fn a_vm_that_is_taken_out_of_the_pool_is_neither_missing_nor_let_go() {
    in_pool(async {
        let harness = MachineHarness::new();
        harness.add_cluster().await;
        harness.add_machine();
        harness.bring_up().await;
        let (vmid, written) = (harness.claim().unwrap().vmid.get(), writes(&harness.proxmox).len());
        set_member(&harness.proxmox, vmid, false).await;
        assert_contains(
            harness.until_reason(MACHINE, "Reconciled", "VMHidden").await,
            "their pool",
        );
        assert_eq!(condition(&harness.server.get(MACHINE), "Ready")["status"], "True");

        harness.server.delete(MACHINE);
        sleep(HOUR).await;
        assert!(!harness.server.get(MACHINE).is_null());
        assert_eq!(writes(&harness.proxmox)[written..], ["PUT /pools"]);
        set_member(&harness.proxmox, vmid, true).await;
        harness.until_gone(MACHINE).await;
        assert_nothing_left(&harness.proxmox);
    });
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_applied_anew_with_a_token_for_a_pool_is_not_made_twice() {
    let mut harness = VmHarness::new();
    harness.make("a", json!({"deletion": {"policy": "Retain"}})).await;
    let vmid = harness.vm("a").vmid;
    harness.delete("a").await;
    harness.west.keep_to_pool(POOL).unwrap();
    sleep(HOUR).await;

    harness.add("a", json!({}));
    assert_contains(
        harness.until_reason("a", "Reconciled", "VMHidden").await,
        &format!("VM {vmid}"),
    );
    set_member(&harness.west, vmid, true).await;
    harness.patch("a", json!({"metadata": {"annotations": {keys::EXISTING_VM: "take-over"}}}));
    assert_eq!(harness.settled("a").await["vmID"], vmid);
    assert_eq!(count_writes(&harness.west, "/qemu"), 1);
}

#[test]
fn placement_counts_the_memory_of_guests_that_cannot_be_seen() {
    in_pool(async {
        let harness = DriverHarness::new(proxmox(three_nodes()));
        for (node, vmid, gib) in [("pve1", 100, 200), ("pve2", 101, 100), ("pve3", 102, 200)] {
            let config = json!({"vmid": vmid, "memory": gib * 1024, "start": 1});
            harness.admin(&format!("POST /nodes/{node}/qemu"), config).await;
        }
        until_sampled().await;
        let large = json!({"hardware": {"memory": "70Gi"}});
        // Once the first is sampled, it must not count both as ours and in its node's figure.
        for name in ["a", "b"] {
            assert_eq!(harness.running(name, large.clone()).await.vm().node, "pve2");
            until_sampled().await;
        }
        assert_contains(harness.machine("c", large).trouble().await, "memory");
    });
}

#[tokio::test(start_paused = true)]
async fn two_pools_on_one_host_count_each_others_vms_once_and_have_a_base_each() {
    let mut red = proxmox(Profile::cluster(Release::V9, 1));
    red.keep_to_pool("red").unwrap();
    let mut harness = DriverHarness::new(red);
    let mut spec = linked();
    spec["hardware"] = json!({"memory": "100Gi"});
    let mut first = harness.running("a", spec.clone()).await;
    // The controller enters each claim as it is stored.
    first.restart_in(&harness);

    harness.proxmox.keep_to_pool("blue").unwrap();
    sleep(HOUR).await;
    let _second = harness.running("b", spec.clone()).await;
    assert_contains(harness.machine("c", spec).trouble().await, "memory");
    for pool in ["red", "blue"] {
        let listed = harness.proxmox.admin(&format!("GET /pools?poolid={pool}"), Value::Null).await;
        assert_eq!(listed.unwrap()[0]["members"].as_array().unwrap().len(), 2, "a VM and its base");
    }
}

#[test]
fn kept_disks_are_listed_with_their_vms_and_outlive_them_on_every_kind_of_storage() {
    for storage in ["local-lvm", "ceph", "drbd"] {
        in_pool(async {
            let mut profile = Profile::shared_storage();
            profile.storages.push(StorageProfile::new(
                "drbd",
                StorageKind::Linstor,
                "images",
                1024,
            ));
            let harness = DriverHarness::new(proxmox(profile));
            let mut spec = kept("1G");
            spec["storage"] = json!(storage);
            let mut machines =
                [harness.running("a", spec.clone()).await, harness.running("b", spec).await];
            let disks = async || {
                let mut items = owned_resources(&harness.site().reader).await.unwrap().items;
                items.retain(|item| item.kind == ResourceKind::Disk);
                Vec::from_iter(items.into_iter().map(|item| item.vmid))
            };
            let attached = disks().await;
            assert!(
                machines.iter().all(|it| attached.contains(&Some(it.claim().vmid))),
                "{storage}"
            );
            for machine in &mut machines {
                machine.delete().await;
            }
            assert_eq!(disks().await, [None, None], "{storage}");
        });
    }
}

#[test]
fn a_kept_disk_that_a_hidden_vm_may_have_is_not_attached_again() {
    in_pool(async {
        let mut harness = VmHarness::new();
        harness.make("a", kept("1G")).await;
        let vm = harness.vm("a");
        let volume = vm.config["scsi1"].split(',').next().unwrap();
        harness.by_hand("a", "PUT config", json!({"delete": "scsi1"})).await;
        harness.edit("a", json!({"disks": null})).await;
        let other = json!({"vmid": 100, "scsi0": volume});
        harness.west.admin(&format!("POST /nodes/{}/qemu", vm.node), other).await.unwrap();
        harness.strangers = vec![harness.west.simulator.vms().remove(0)];

        harness.patch("a", json!({"spec": kept("1G")}));
        harness.until("a", |object| object.to_string().contains("may not see could have it")).await;
        assert!(!harness.vm("a").config.contains_key("scsi1"));
        harness.edit("a", json!({"disks": null})).await;
        harness.audit().await;
    });
}

#[test]
fn a_vm_that_is_applied_anew_waits_for_its_hidden_namesake_anywhere_in_its_range() {
    in_pool(async {
        let harness = VmHarness::new();
        let mut in_range = json!({"sites": [site("west")]});
        in_range["sites"][0]["scheduling"] = json!({"vmIDRange": "2000-2010"});
        harness.make("first", in_range.clone()).await;
        in_range["deletion"] = json!({"policy": "Retain"});
        assert_eq!(harness.make("a", in_range.clone()).await["vmID"], 2001);
        harness.delete("a").await;
        harness.delete("first").await;
        set_member(&harness.west, 2001, false).await;
        sleep(HOUR).await;

        harness.add("a", in_range);
        assert_contains(harness.until_reason("a", "Reconciled", "VMHidden").await, "VM 2001");
        harness.patch("a", json!({"metadata": {"annotations": {keys::EXISTING_VM: "ignore"}}}));
        assert_eq!(harness.settled("a").await["vmID"], 2000);
    });
}

#[test]
fn a_machine_with_no_claim_waits_for_a_hidden_vm_of_ours_and_not_for_a_strangers() {
    for is_ours in [true, false] {
        in_pool(async {
            let mut harness = MachineHarness::new();
            harness.machine_spec["network"] = json!({});
            harness.add_cluster().await;
            harness.add_machine();
            harness.bring_up().await;
            let vmid = harness.claim().unwrap().vmid.get();
            if is_ours {
                set_member(&harness.proxmox, vmid, false).await;
                harness.server.patch(MACHINE, json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z", "finalizers": null}}));
            } else {
                harness.server.delete(MACHINE);
                harness.until_gone(MACHINE).await;
                harness.admin("POST /nodes/pve1/qemu", json!({"vmid": vmid})).await;
            }
            harness.server.delete("machines/a");
            sleep(HOUR).await;

            harness.add_machine();
            if is_ours {
                harness.until_reason(MACHINE, "Reconciled", "VMHidden").await;
            } else {
                harness.until_true(MACHINE, "Ready").await;
            }
        });
    }
}

#[test]
fn a_drain_is_sure_of_a_node_only_if_the_token_sees_every_vm_which_it_still_cannot_change() {
    in_pool(async {
        let harness = MachineHarness::new();
        harness.add_cluster().await;
        let name = "proxmoxnodemaintenances/pve3";
        let object = json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxNodeMaintenance", "spec": {"node": "pve3", "drain": true}});
        harness.server.create(name, object);
        let safe = || condition(&harness.server.get(name), "SafeToReboot").to_string();
        harness.until("the advice", || safe().contains("--see-all-vms")).await;

        harness.admin("POST /nodes/pve1/qemu", json!({"vmid": 100})).await;
        harness.proxmox.change_role(|setup| setup.sees_all_vms = true).unwrap();
        harness.until_true(name, "SafeToReboot").await;
        harness.add_machine();
        harness.bring_up().await;
        let client = client(&harness.proxmox, token(&harness.proxmox));
        let (node, vmid) = ("pve1".parse().unwrap(), "100".parse().unwrap());
        assert!(client.vm_config(&node, vmid).await.is_ok());
        assert!(matches!(
            client.start_vm(&node, vmid).await,
            Err(capve_proxmox::Error::Forbidden(_))
        ));
    });
}
