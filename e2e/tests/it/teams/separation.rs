//! No field of one team's objects reaches another's VM, seed or disk.

use tokio::time::sleep;

use super::*;
use crate::{
    faults::machine_harness::MACHINE,
    support::{assert_nothing_left, templates::until_sampled, writes},
};

const HAND_MADE: &str = "99999999-1111-4222-8333-444455556666";

fn kept_disk() -> Value {
    json!({"disks": [{"name": "data", "size": "1G", "slot": 1, "keep": true}]})
}

async fn add_hand_made_vm(teams: &Teams) {
    let config = json!({"vmid": 100, "name": "old", "scsi0": "local-lvm:1", "smbios1": format!("uuid={HAND_MADE}")});
    teams.admin("POST /nodes/pve1/qemu", config).await;
    until_sampled().await;
}

/// Each spec that names the VM of the claim `victim`, and each claim that is made of it.
fn attempts_on(victim: &Value) -> Vec<(Value, Option<Value>)> {
    let name = victim["owner"].as_str().unwrap().rsplit('/').next();
    let named = json!({"vmID": victim["vmid"], "name": name});
    let mut attempts = vec![
        (json!({"adopt": named, "deletion": {"policy": "Destroy"}}), None),
        (json!({"copyOf": named}), None),
        (json!({"image": {"template": named}}), None),
        (json!({"vmID": victim["vmid"]}), None),
    ];
    // On a free VMID, a claim still names the seed and the kept disks of its UUID.
    for changes in [
        json!({}),
        json!({"adopted": true}),
        json!({"vmid": 5000}),
        json!({"vmid": 5001, "stage": "Claimed"}),
    ] {
        let mut claim = victim.clone();
        merge(&mut claim, changes);
        attempts.push((kept_disk(), Some(claim)));
    }
    attempts
}

/// Has red record the VM of the claim `victim` as abandoned by `owner`, which would have it destroyed.
fn add_record(teams: &Teams, victim: &Value, owner: &str) {
    let mut claim = victim.clone();
    merge(&mut claim, json!({"owner": owner, "holder": null}));
    let record = json!({"claim": claim.to_string(), "addresses": [], "liftProtection": true, "destroyAttachedDisks": true});
    let annotation = format!("{}{}", keys::ABANDONED_PREFIX, claim["uuid"].as_str().unwrap());
    let uuid = uuid::Uuid::from_u128(teams.server.changes(0).len() as u128);
    let metadata = json!({"annotations": {annotation: record.to_string()}});
    teams.add(&format!("red:abandoned-{uuid}"), json!({"metadata": metadata}));
}

#[tokio::test(start_paused = true)]
async fn no_field_or_annotation_reaches_what_another_team_or_an_administrator_has() {
    let teams = Teams::new(json!({})).await;
    add_hand_made_vm(&teams).await;
    teams.make("blue:db", kept_disk()).await;
    teams.make("blue:kept", json!({"deletion": {"policy": "Retain"}})).await;
    teams.make("blue:orphan", json!({})).await;
    teams.add_machine();
    teams.until_true(MACHINE, "Ready").await;
    let owners = [key("blue:db"), key("blue:kept"), key("blue:orphan"), MACHINE.into()];
    let mut victims = Vec::from(owners.map(|key| teams.claim_of(&key)));
    teams.delete(&key("blue:kept")).await;
    teams.server.patch(&key("blue:orphan"), json!({"metadata": {"finalizers": null}}));
    teams.delete(&key("blue:orphan")).await;
    let mut hand_made = victims[0].clone();
    merge(
        &mut hand_made,
        json!({"vmid": 100, "node": "pve1", "uuid": HAND_MADE, "owner": "ProxmoxVM/blue/old"}),
    );
    victims.push(hand_made);
    until_sampled().await;
    let (written, volumes) = (writes(&teams.proxmox), teams.proxmox.simulator.volumes());
    let seed = volumes.iter().find(|volume| volume.contains("capve-seed-")).unwrap();

    let mut keys_of_red = Vec::new();
    let attempts = victims.iter().flat_map(attempts_on).chain([(json!({"iso": seed}), None)]);
    for (number, (spec, claim)) in attempts.enumerate() {
        let mut annotations =
            json!({keys::EXISTING_VM: "take-over", keys::DESTROY_ATTACHED_DISKS: "true"});
        if let Some(mut claim) = claim {
            merge(&mut claim, json!({"owner": format!("ProxmoxVM/red/x{number}"), "holder": null}));
            annotations[keys::CLAIM] = json!(claim.to_string());
        }
        let name = format!("red:x{number}");
        teams.add(&name, json!({"spec": spec, "metadata": {"annotations": annotations}}));
        keys_of_red.push(key(&name));
    }
    for victim in &victims {
        add_record(&teams, victim, victim["owner"].as_str().unwrap());
        add_record(&teams, victim, "ProxmoxVM/red/gone");
    }
    for (name, uuid) in [("old", &json!(HAND_MADE)), ("db", &victims[0]["uuid"])] {
        let provider_id = format!("proxmox://{}", uuid.as_str().unwrap());
        teams.add_named(name, json!({}), json!({"spec": {"providerID": provider_id}}));
        keys_of_red.push(format!("proxmoxmachines/{name}"));
    }

    // The victim's seed stays for ten minutes.
    sleep(Duration::from_secs(150)).await;
    for key in &keys_of_red {
        let object = teams.server.get(key);
        assert_eq!(condition(&object, "Reconciled")["status"], "False", "{object}");
        teams.server.delete(key);
    }
    for key in &keys_of_red {
        teams.until_gone(key).await;
    }
    assert_eq!(writes(&teams.proxmox), written);
    assert_eq!(teams.proxmox.simulator.volumes(), volumes);
    teams.settled("blue:db").await;
}

#[tokio::test(start_paused = true)]
async fn adopting_and_copying_begin_once_the_identity_allows_them() {
    let teams = Teams::new(json!({})).await;
    add_hand_made_vm(&teams).await;
    let named = json!({"vmID": 100, "name": "old"});
    for (field, flag) in [("copyOf", "allowCopies"), ("adopt", "allowAdoption")] {
        let name = format!("red:{}", field.to_lowercase());
        teams.add(&name, json!({"spec": {field: named}}));
        assert!(teams.waits(&name, "OutOfBounds").await.contains(flag));
        teams.edit_identity(json!({"bounds": {flag: true}}));
        teams.settled(&name).await;
    }
    assert_eq!(teams.vm("red:adopt").vmid, 100);

    // A manifest that was exported from another namespace has that one's claim.
    teams.make("blue:db", json!({})).await;
    let before = teams.vm("blue:db");
    let claim = teams.claim_of(&key("blue:db")).to_string().replace("/blue/", "/red/");
    let annotations = json!({keys::CLAIM: claim, keys::EXISTING_VM: "take-over"});
    teams.add("red:db", json!({"metadata": {"annotations": annotations}}));
    teams.waits("red:db", "VMOwnedByAnother").await;
    teams.delete(&key("red:db")).await;
    assert_eq!(teams.vm("blue:db"), before);

    // What has been adopted stays the object's.
    teams.edit_identity(json!({"bounds": null}));
    teams.edit("red:adopt", json!({"hardware": {"cpu": 3}}));
    teams.settled("red:adopt").await;
    assert_eq!(teams.vm("red:adopt").config["cores"], "3");
}

#[tokio::test(start_paused = true)]
async fn an_object_from_a_backup_keeps_its_vm_and_its_seed_goes_with_that() {
    let teams = Teams::new(json!({})).await;
    teams.add_machine();
    teams.until_true(MACHINE, "Ready").await;
    let backup = teams.server.backup(MACHINE);
    teams.server.patch(MACHINE, json!({"metadata": {"finalizers": null}}));
    teams.delete(MACHINE).await;
    teams.server.create(MACHINE, backup);
    teams.until_true(MACHINE, "Ready").await;
    teams.delete(MACHINE).await;
    assert_nothing_left(&teams.proxmox);
}
