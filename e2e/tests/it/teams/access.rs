//! Who may use an identity, and how long it and its Secret stay.

use capve_e2e::proxmox::TOKEN_ID;
use tokio::time::sleep;

use super::*;
use crate::{
    faults::machine_harness::{CLUSTER, CREDENTIALS, MACHINE},
    support::{assert_contains, assert_nothing_left, writes},
};

#[tokio::test(start_paused = true)]
async fn a_namespace_that_loses_access_changes_nothing_and_can_still_delete() {
    let teams = Teams::new(json!({})).await;
    teams.add_machine();
    teams.bring_up().await;
    teams.make("a", json!({})).await;
    let written = writes(&teams.proxmox);

    teams.server.patch("namespaces/ns", json!({"metadata": {"labels": {"tenant": null}}}));
    assert_contains(
        teams.until_reason(CLUSTER, "Ready", "NamespaceNotAllowed").await,
        "allowedNamespaces",
    );
    teams.edit("a", json!({"hardware": {"cpu": 4}, "powerState": "Stopped"}));
    teams.add("b", json!({}));
    teams.add("unlisted:a", json!({}));
    for name in ["a", "b", "unlisted:a"] {
        teams.waits(name, "NamespaceNotAllowed").await;
    }
    teams.proxmox.allow_ha().unwrap();
    teams.server.patch(MACHINE, json!({"spec": {"highAvailability": {"enabled": true}}}));
    teams.until_reason(MACHINE, "Reconciled", "NamespaceNotAllowed").await;
    assert_eq!(condition(&teams.server.get(MACHINE), "Ready")["status"], "True");
    assert_eq!(writes(&teams.proxmox), written);

    // The machine's VM is left to its cluster, which must be able to destroy it too.
    teams.admin(&format!("PUT {}/config", teams.vm_path()), json!({"protection": 1})).await;
    teams.server.annotate(MACHINE, keys::ABANDON);
    teams.delete(MACHINE).await;
    teams.admin(&format!("PUT {}/config", teams.vm_path()), json!({"protection": 0})).await;
    for key in [&key("a"), &key("b"), CLUSTER] {
        teams.delete(key).await;
    }
    assert_nothing_left(&teams.proxmox);
}

#[tokio::test(start_paused = true)]
async fn an_identity_and_its_secret_stay_and_work_while_they_are_in_use() {
    let teams = Teams::new(json!({})).await;
    teams.make("red:a", json!({})).await;
    teams.add("unlisted:a", json!({}));
    teams.delete(CLUSTER).await;
    teams.server.delete(IDENTITY);
    teams.server.delete(CREDENTIALS);
    assert_contains(teams.until_reason(IDENTITY, "Ready", "Deleting").await, "ProxmoxVM/red/a");
    teams.deployment.assert_at_rest().await;

    teams.delete(&key("red:a")).await;
    assert_nothing_left(&teams.proxmox);
    teams.until_gone(IDENTITY).await;
    teams.until_gone(CREDENTIALS).await;
    assert_contains(
        teams.waits("unlisted:a", "InvalidCredentials").await,
        "no ProxmoxClusterIdentity shared",
    );
}

#[tokio::test(start_paused = true)]
async fn one_edit_rotates_the_token_of_every_user_and_the_identity_tells_whether_it_works() {
    let teams = Teams::new(json!({})).await;
    teams.add_machine();
    teams.bring_up().await;
    teams.make("red:a", json!({})).await;
    for kind in ["Ready", "Authorized", "Schedulable"] {
        teams.until_true(IDENTITY, kind).await;
    }

    let token = "capve@pve!second";
    let secret = teams.proxmox.simulator.add_token(token);
    teams.add_secret("secrets/wrong", &[(keys::TOKEN_ID, token), (keys::TOKEN_SECRET, "wrong")]);
    teams.add_secret("secrets/second", &[(keys::TOKEN_ID, token), (keys::TOKEN_SECRET, &secret)]);
    teams.edit_identity(json!({"serverRef": {"secretRef": {"name": "wrong"}}}));
    teams.until_reason(IDENTITY, "Ready", "AuthenticationFailed").await;
    teams.edit_identity(json!({"serverRef": {"secretRef": {"name": "second"}}}));
    teams.until_true(IDENTITY, "Ready").await;

    sleep(Duration::from_secs(600)).await;
    let rotated = teams.proxmox.simulator.requests().len();
    teams.delete(&key("red:a")).await;
    teams.delete(MACHINE).await;
    assert!(teams.proxmox.simulator.requests()[rotated..].iter().all(|it| it.user != TOKEN_ID));
    assert!(teams.server.get(CREDENTIALS)["metadata"]["finalizers"][0].is_null());
}

#[tokio::test(start_paused = true)]
async fn a_cluster_is_switched_to_an_identity_with_no_write_to_proxmox() {
    let teams = Teams::new(json!({"quota": {"vms": 1}})).await;
    let server = teams.server.get(IDENTITY)["spec"]["serverRef"].clone();
    teams.server.patch(CLUSTER, json!({"spec": {"identityRef": null, "serverRef": server}}));
    teams.add_machine();
    teams.bring_up().await;
    let written = writes(&teams.proxmox);
    teams
        .server
        .patch(CLUSTER, json!({"spec": {"identityRef": {"name": "shared"}, "serverRef": null}}));
    teams.add_named("b", json!({}), json!({}));
    teams.until_reason("proxmoxmachines/b", "Ready", "QuotaExceeded").await;
    teams.deployment.assert_at_rest().await;
    assert_eq!(writes(&teams.proxmox), written);
    teams.delete(MACHINE).await;
    teams.until_true("proxmoxmachines/b", "Ready").await;
}
