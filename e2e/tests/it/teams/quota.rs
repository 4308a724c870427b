//! The quota of each namespace.

use tokio::time::sleep;

use super::*;
use crate::{
    faults::machine_harness::MACHINE,
    support::{assert_contains, count_writes, linked, templates::until_sampled},
};

/// Each limit has room for three VMs of the default size.
#[tokio::test(start_paused = true)]
async fn each_limit_holds_in_a_burst_and_across_restarts() {
    let limits =
        [json!({"vms": 3}), json!({"cpus": 7}), json!({"memory": "12Gi"}), json!({"disk": "150G"})];
    for (round, quota) in limits.into_iter().enumerate() {
        let teams = Teams::new(json!({"quota": quota})).await;
        let spec = machine_spec(&teams.proxmox, if round % 2 == 0 { linked() } else { json!({}) });
        let names = Vec::from_iter((0..8).map(|number| format!("red:v{number}")));
        for name in names.iter().map(String::as_str).chain(["blue:a"]) {
            teams.add(name, json!({"spec": spec}));
        }
        for pause in [300, 700, 1500, 4000, 9000, 40_000] {
            sleep(Duration::from_millis(pause << round)).await;
            teams.deployment.injector().crash();
        }
        sleep(Duration::from_secs(300)).await;
        let with_reason = |reason| {
            let has_it = |name: &&String| {
                condition(&teams.server.get(&key(name)), "Reconciled")["reason"] == reason
            };
            Vec::from_iter(names.iter().filter(has_it))
        };
        let made = with_reason("AsExpected");
        assert_eq!(
            (made.len(), with_reason("QuotaExceeded").len(), teams.vms().len()),
            (3, 5, 4),
            "{quota}"
        );
        assert_eq!(
            teams.server.get(IDENTITY)["status"]["usage"][2],
            json!({"namespace": "red", "vms": 3, "cpus": 6, "memory": "12G", "disk": "150G"})
        );

        teams.delete(&key(made[0])).await;
        sleep(Duration::from_secs(180)).await;
        assert_eq!((with_reason("AsExpected").len(), teams.vms().len()), (3, 4), "{quota}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_counts_at_its_real_size_whatever_becomes_of_its_object() {
    for escape in
        ["Retain", "no finalizer", "a smaller spec", "a pending shrink", "other credentials"]
    {
        let teams = Teams::new(json!({"quota": {"cpus": 8}})).await;
        teams.make("red:a", json!({"hardware": {"cpu": 8}})).await;
        until_sampled().await;
        let small = json!({"hardware": {"cpu": 1}});
        match escape {
            "Retain" => {
                teams.edit("red:a", json!({"deletion": {"policy": "Retain"}}));
                teams.delete(&key("red:a")).await;
            }
            "no finalizer" => {
                teams.server.patch(&key("red:a"), json!({"metadata": {"finalizers": null}}));
                teams.delete(&key("red:a")).await;
            }
            "a smaller spec" => {
                teams.edit("red:a", small.clone());
                teams.server.annotate(&key("red:a"), keys::capi::PAUSED);
            }
            "a pending shrink" => {
                teams.edit("red:a", small.clone());
                teams.settled("red:a").await;
            }
            _ => {
                let server = json!({"endpoint": "other.invalid", "secretRef": {"name": "none"}});
                teams.edit("red:a", json!({"sites": [{"name": "a", "serverRef": server}]}));
            }
        }
        teams.add("red:b", json!({"spec": small}));
        assert_contains(teams.waits("red:b", "QuotaExceeded").await, "quota.cpus is 8");
        teams.deployment.injector().crash();
        sleep(Duration::from_secs(200)).await;
        assert_eq!(teams.vms().len(), 1, "{escape}");
    }
}

#[tokio::test(start_paused = true)]
async fn growth_waits_while_the_vm_is_looked_after_and_a_lower_quota_changes_nothing() {
    let teams = Teams::new(json!({"quota": {"disk": "120G"}})).await;
    for name in ["red:a", "red:b"] {
        teams.make(name, json!({})).await;
    }
    teams.edit("red:a", json!({"disks": [{"name": "data", "size": "20G", "slot": 1}]}));
    teams.settled("red:a").await;
    // A disk that leaves the spec stays on the VM.
    teams.edit(
        "red:a",
        json!({"disks": [{"name": "more", "size": "1G", "slot": 2}], "powerState": "Stopped"}),
    );
    assert_contains(
        teams.waits("red:a", "QuotaExceeded").await,
        "have 50G, and this one needs 71G",
    );
    assert!(!teams.vm("red:a").running && !teams.vm("red:a").config.contains_key("scsi2"));

    teams.edit_identity(json!({"quota": {"vms": 0, "disk": "1G"}}));
    teams.edit("red:b", json!({"hardware": {"cpu": 4}}));
    teams.settled("red:b").await;
    assert!(teams.vm("red:b").running);
    teams.edit_identity(json!({"quota": null}));
    teams.settled("red:a").await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_whose_image_is_larger_than_it_states_does_not_start_over_the_quota() {
    let teams = Teams::new(json!({"quota": {"disk": "2G"}})).await;
    teams.add_machine_with(json!({"spec": {"hardware": {"disk": "1G"}}}));
    assert_contains(teams.until_reason(MACHINE, "Ready", "QuotaExceeded").await, "needs 3584M");
    assert_eq!(count_writes(&teams.proxmox, "/status/start"), 0);
    teams.edit_identity(json!({"quota": {"disk": "4G"}}));
    teams.bring_up().await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_goes_to_the_one_of_its_sites_that_allows_it() {
    let teams = Teams::new(json!({"quota": {"vms": 0}})).await;
    for (name, fields) in [("narrow", json!({"bounds": {"nodes": ["pve1"]}})), ("open", json!({}))]
    {
        let mut identity = teams.server.backup(IDENTITY);
        merge(&mut identity["spec"], fields);
        identity["spec"]["quota"] = Value::Null;
        teams.server.create(&format!("proxmoxclusteridentities/{name}"), identity);
    }
    let sites =
        ["shared", "narrow", "open"].map(|it| json!({"name": it, "identityRef": {"name": it}}));
    teams.make("red:a", json!({"sites": sites, "node": "pve2"})).await;
    assert_eq!(teams.server.get(&key("red:a"))["status"]["site"], "open");
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_copied_cloned_or_adopted_needs_room_for_its_disks_beforehand() {
    let bounds = json!({"allowCopies": true, "allowAdoption": true});
    let teams = Teams::new(json!({"bounds": bounds, "quota": {"disk": "70G"}})).await;
    for (vmid, name) in [(100, "old"), (101, "golden")] {
        let config =
            json!({"vmid": vmid, "name": name, "scsi0": "local-lvm:30", "scsi1": "local-lvm:50"});
        teams.admin("POST /nodes/pve1/qemu", config).await;
    }
    teams.admin("POST /nodes/pve1/qemu/101/template", json!({})).await;
    until_sampled().await;
    let before = teams.vms();
    let named = json!({"vmID": 100, "name": "old"});
    let from_template =
        json!({"image": {"template": {"name": "golden"}}, "hardware": {"disk": "+5G"}});
    for (name, spec, size) in [
        ("red:copy", json!({"copyOf": named}), "needs 80G"),
        ("red:clone", from_template, "needs 85G"),
        ("red:adopted", json!({"adopt": named}), "needs 80G"),
    ] {
        teams.add(name, json!({"spec": spec}));
        assert_contains(teams.waits(name, "QuotaExceeded").await, size);
    }
    assert_eq!(teams.vms(), before);
    teams.edit_identity(json!({"quota": {"disk": "245G"}}));
    for name in ["red:copy", "red:clone", "red:adopted"] {
        teams.settled(name).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_was_grown_and_then_retained_counts_as_grown() {
    let teams = Teams::new(json!({"quota": {"disk": "100G"}})).await;
    teams.make("red:a", json!({"deletion": {"policy": "Retain"}})).await;
    for size in ["60G", "90G"] {
        teams.edit("red:a", json!({"hardware": {"disk": size}}));
        teams.deployment.injector().crash();
        teams.settled("red:a").await;
    }
    teams.delete(&key("red:a")).await;
    teams.add("red:b", json!({"spec": {"hardware": {"disk": "20G"}}}));
    assert_contains(teams.waits("red:b", "QuotaExceeded").await, "have 90G");
}

#[tokio::test(start_paused = true)]
async fn the_builder_of_an_image_counts_as_a_vm_of_its_namespace() {
    let teams = Teams::new(json!({"quota": {"vms": 1}})).await;
    let plain = machine_spec(&teams.proxmox, json!({}));
    let image = json!({"preparation": {"cloudConfig": "packages: [git]"}});
    teams.make("red:first", plain.clone()).await;
    teams.add("red:a", json!({"spec": machine_spec(&teams.proxmox, json!({"image": image}))}));
    assert_contains(teams.waits("red:a", "QuotaExceeded").await, "capve-build-");

    teams.delete(&key("red:first")).await;
    teams.waits("red:a", "PreparingImage").await;
    teams.until("the builder", || teams.vms().len() == 1).await;
    teams.add("red:b", json!({"spec": plain}));
    teams.waits("red:b", "QuotaExceeded").await;
}
