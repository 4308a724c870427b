//! Single machines through the real controllers and Cluster API.

use base64::prelude::*;
use capve_e2e::{modelled::Seed, proxmox::TOKEN_ID};
use serde_json::{Value, json};

use crate::support::{
    assert_contains, assert_nothing_left,
    fixture::{Fixture, condition},
    inject, labs, writes,
};

#[tokio::test]
async fn a_machine_gets_its_seed_status_and_events_and_no_secret_leaks() {
    let fixture = Fixture::new("one-machine").await;
    fixture.create_cluster().await;
    // Errors are where secrets leak.
    for request in ["/upload", "/qemu$"] {
        inject(&fixture.proxmox, request, 1, capve_simulator::Effect::FailTask);
    }
    inject(&fixture.proxmox, "/resize", 1, capve_simulator::Effect::Drop);
    inject(&fixture.proxmox, "/start", 1, capve_simulator::Effect::Warnings);
    let network = json!({"ipConfig": {"ip": "192.0.2.5/24", "gateway": "192.0.2.1"}, "nameServer": "192.0.2.53"});
    fixture
        .create_machine(
            "a",
            json!({"network": network, "cloudInit": {"user": {"runCmd": ["echo mine"]}}}),
        )
        .await;
    let object = fixture.until_running("a").await;
    let (status, vm) = (&object["status"], fixture.proxmox.simulator.vms().remove(0));
    assert_eq!(object["spec"]["providerID"], vm.config["smbios1"].replace("uuid=", "proxmox://"));
    assert_eq!(
        json!([status["node"], status["vmID"], status["instanceStatus"], status["ready"]]),
        json!([vm.node, vm.vmid, "running", true])
    );
    assert_eq!(
        status["addresses"],
        json!([{"type": "Hostname", "address": "a"}, {"type": "InternalIP", "address": "192.0.2.5"}])
    );
    fixture.until("machine/a", |machine| machine["status"]["phase"] == "Provisioned").await;

    let seed = Seed::read(&fixture.seed_of("a")).unwrap();
    assert_eq!(seed.meta_data["provider_id"], object["spec"]["providerID"]);
    assert_eq!(
        seed.cloud_config["runcmd"].as_array().unwrap()[1..],
        [json!("echo mine"), json!("echo bootstrap-secret")]
    );
    let nic = &seed.network_config["ethernets"]["eth0"];
    assert_contains(&vm.config["net0"], nic["match"]["macaddress"].as_str().unwrap());
    assert_eq!(nic["addresses"], json!(["192.0.2.5/24"]));

    assert_contains(
        fixture.patch("pxm/a", json!({"spec": {"hardware": {"cpu": 8}}})).await,
        "does not reach it",
    );
    let ha = json!({"spec": {"highAvailability": {"enabled": false}}});
    assert!(!fixture.patch("pxm/a", ha).await.contains("does not reach it"));
    fixture.delete("machine/a").await;
    fixture.until_gone("pxm/a").await;
    assert_nothing_left(&fixture.proxmox);

    let events = fixture.kubectl("get events,pxc -o json").await;
    for reason in ["Placed", "Created", "Started", "TaskWarnings", "Destroyed", "SeedRemoved"] {
        assert_contains(&events, &format!(r#""reason": "{reason}""#));
    }
    let log = std::fs::read_to_string(&labs::shared().await.1.log).unwrap();
    assert_contains(&log, &format!("/qemu/{}/config", vm.vmid));
    let everything = format!("{log}{events}{status}{:?}", vm.config);
    for secret in [&*fixture.proxmox.token_secret, "bootstrap-secret"] {
        assert!(!everything.contains(secret));
    }
    // The forms in which they sit in a Secret, and in a seed.
    for secret in [&*fixture.proxmox.token_secret, crate::support::CLOUD_CONFIG] {
        assert!(
            !everything.contains(&BASE64_STANDARD.encode(secret))
                && !everything.contains(&format!("{:?}", secret.as_bytes()))
        );
    }
}

#[tokio::test]
async fn ready_follows_the_vm_and_not_the_connection() {
    let fixture = Fixture::new("power").await;
    fixture.create_cluster().await;
    fixture.create_machine("a", json!({"node": "pve2"})).await;
    let running = fixture.until_running("a").await;
    let path = fixture.vm_path("a").await;

    fixture.proxmox.simulator.set_online("pve2", false);
    fixture.until_reason("pxm/a", "Reconciled", "ProxmoxUnreachable").await;
    assert_eq!(condition(&fixture.get("pxm/a").await, "Ready"), condition(&running, "Ready"));
    fixture.proxmox.simulator.set_online("pve2", true);

    fixture.proxmox.admin(&format!("POST {path}/status/stop"), json!({})).await.unwrap();
    let stopped =
        fixture.until("pxm/a", |found| condition(found, "Ready")["reason"] == "VMStopped").await;
    assert_eq!(stopped["status"]["instanceStatus"], "stopped");
    assert!(
        stopped["status"]["instanceStatusSince"].as_str()
            > running["status"]["instanceStatusSince"].as_str()
    );

    fixture.proxmox.admin(&format!("DELETE {path}"), Value::Null).await.unwrap();
    fixture.until_reason("pxm/a", "Ready", "VMMissing").await;
    assert_eq!(fixture.proxmox.simulator.vms(), []);
}

#[tokio::test]
async fn a_paused_cluster_is_left_alone_and_a_lost_status_is_rebuilt() {
    let fixture = Fixture::new("pause").await;
    fixture.create_cluster().await;
    fixture.create_machine("a", json!({})).await;
    let before = fixture.until_running("a").await;
    let written = writes(&fixture.proxmox);
    fixture.patch("pxm/a --subresource status", json!({"status": null})).await;
    assert_eq!(fixture.until_running("a").await["status"]["vmID"], before["status"]["vmID"]);

    fixture.patch("cluster/c", json!({"spec": {"paused": true}})).await;
    fixture.until_reason("pxm/a", "Paused", "Paused").await;
    fixture.until_reason("pxc/c", "Paused", "Paused").await;
    fixture.delete("pxm/a").await;
    // Deletion raises the generation, so this shows that a reconcile has seen it.
    fixture
        .until("pxm/a", |found| {
            condition(found, "Paused")["observedGeneration"] == found["metadata"]["generation"]
        })
        .await;
    assert_eq!(writes(&fixture.proxmox), written);

    fixture.patch("cluster/c", json!({"spec": {"paused": false}})).await;
    fixture.until_gone("pxm/a").await;
    assert_nothing_left(&fixture.proxmox);
}

#[tokio::test]
async fn the_cluster_and_its_secret_outlive_a_machine_whose_deletion_is_blocked() {
    let fixture = Fixture::new("outlive").await;
    fixture.create_cluster().await;
    fixture.create_machine("a", json!({})).await;
    fixture.until_running("a").await;
    fixture
        .proxmox
        .admin(
            &format!("POST {}/config", fixture.vm_path("a").await),
            json!({"scsi1": "local-lvm:10"}),
        )
        .await
        .unwrap();

    fixture.delete("secret/credentials pxc/c machine/a").await;
    assert_contains(fixture.until_reason("pxm/a", "Ready", "DeletionBlocked").await, "-disk-1");
    fixture.until_reason("pxc/c", "Ready", "Deleting").await;
    assert!(fixture.proxmox.simulator.vms()[0].running);

    fixture
        .kubectl(&format!("annotate pxm/a {}=true", capve_api::keys::DESTROY_ATTACHED_DISKS))
        .await;
    fixture.until_gone("pxm/a pxc/c secret/credentials").await;
    assert_nothing_left(&fixture.proxmox);
}

#[tokio::test]
async fn a_machine_waits_for_its_owner_and_its_bootstrap_data_which_travels_alone_if_not_cloud_config()
 {
    let fixture = Fixture::new("waiting").await;
    fixture.create_cluster().await;
    let [infrastructure, mut machine] = fixture.machine("a", json!({}));
    fixture.shell.apply(&[infrastructure]).await.unwrap();
    fixture.until_reason("pxm/a", "Ready", "WaitingForOwner").await;
    machine["spec"]["bootstrap"]["dataSecretName"] = json!("later");
    fixture.shell.apply(&[machine]).await.unwrap();
    fixture.until_reason("pxm/a", "Ready", "WaitingForBootstrapData").await;
    assert_eq!(writes(&fixture.proxmox), [""; 0]);

    fixture.kubectl("create secret generic later --from-literal value=version:v1alpha1").await;
    let object = fixture.until_running("a").await;
    assert_contains(
        &object["metadata"]["annotations"][capve_api::keys::CLAIM],
        r#"\"removable\":false"#,
    );
    assert_eq!(Seed::extract(&fixture.seed_of("a"), "user-data").unwrap(), b"version:v1alpha1");
}

#[tokio::test]
async fn a_copied_object_and_an_endpoint_at_another_proxmox_harm_nothing() {
    let (fixture, other) = (Fixture::new("copied").await, Fixture::new("other-proxmox").await);
    fixture.create_cluster().await;
    fixture.create_machine("a", json!({})).await;
    let mut copy = fixture.until_running("a").await;
    let (vmid, written) = (copy["status"]["vmID"].take(), writes(&fixture.proxmox));
    let kept = ["namespace", "labels", "annotations", "finalizers"]
        .map(|key| (key.to_owned(), copy["metadata"][key].take()));
    copy["metadata"] =
        Value::Object(kept.into_iter().chain([("name".to_owned(), json!("copy"))]).collect());
    fixture.shell.pipe("kubectl create -f -", &copy.to_string()).await.unwrap();
    fixture.until_reason("pxm/copy", "Ready", "VMOwnedByAnother").await;
    fixture.delete("pxm/copy").await;
    fixture.until_gone("pxm/copy").await;

    other.proxmox.admin("POST /nodes/pve1/qemu", json!({"vmid": vmid, "name": "a"})).await.unwrap();
    let point_at = async |target: &Fixture| {
        fixture.patch("secret/credentials", json!({"stringData": target.credentials()})).await;
        fixture
            .patch("pxc/c", json!({"spec": {"serverRef": {"endpoint": target.server.url()}}}))
            .await;
    };
    let others_writes = writes(&other.proxmox);
    point_at(&other).await;
    fixture.until_reason("pxm/a", "Reconciled", "WrongSite").await;
    fixture.until_running("a").await;
    fixture.delete("machine/a").await;
    fixture.until_reason("pxm/a", "Ready", "WrongSite").await;
    assert_eq!((writes(&fixture.proxmox), writes(&other.proxmox)), (written, others_writes));

    point_at(&fixture).await;
    fixture.until_gone("pxm/a").await;
    assert_nothing_left(&fixture.proxmox);
}

#[tokio::test]
async fn a_cluster_starts_with_its_first_endpoint_down_and_its_token_can_be_rotated() {
    let fixture = Fixture::new("fallback").await;
    let dead =
        capve_simulator::Server::start(fixture.proxmox.simulator.through("pve3"), 0).await.unwrap();
    fixture.proxmox.simulator.set_online("pve3", false);
    let server = json!({"endpoint": dead.url(), "fallbackEndpoints": [fixture.server.url()]});
    fixture.create_cluster_with(json!({"serverRef": server}), json!({})).await;
    fixture.create_machine("a", json!({})).await;
    fixture.until_running("a").await;

    // This revokes the old secret.
    let secret = fixture.proxmox.simulator.add_token(capve_e2e::proxmox::TOKEN_ID);
    fixture.patch("secret/credentials", json!({"stringData": {"PROXMOX_SECRET": secret}})).await;
    fixture.delete("machine/a").await;
    fixture.until_gone("pxm/a").await;
    assert_nothing_left(&fixture.proxmox);
}

#[tokio::test]
async fn deleting_the_whole_namespace_cleans_up() {
    let fixture = Fixture::new("doomed").await;
    fixture.create_cluster().await;
    for name in ["a", "b"] {
        fixture.create_machine(name, json!({})).await;
    }
    fixture.until_running("a").await;
    fixture.delete("namespace/doomed").await;
    fixture.until_gone("namespace/doomed").await;
    assert_nothing_left(&fixture.proxmox);
}

#[tokio::test]
async fn bad_objects_are_named_and_keep_no_good_one_waiting() {
    let fixture = Fixture::new("bad-objects").await;
    fixture.create_cluster().await;
    let (uuid, huge) = (
        "proxmox://0b5f6e0a-1111-4222-8333-444455556666",
        format!("#cloud-config\n#{}", "x".repeat(600_000)),
    );
    let mut objects =
        vec![fixture.object("v1", "Secret", "huge", json!({"stringData": {"value": huge}}))];
    let cases = [
        ("huge", json!({}), json!({}), "over 512 KiB"),
        (
            "regex",
            json!({}),
            json!({"node.qemu-scheduler/regex": "(a{1000}){1000}"}),
            "256 KiB compiled",
        ),
        ("claim", json!({"providerID": uuid}), json!({capve_api::keys::CLAIM: "{"}), "damaged"),
        ("foreign", json!({"providerID": "aws:///i-1"}), json!({}), "proxmox://<UUID>"),
        (
            "no-vmid",
            json!({}),
            json!({"vmid.qemu-scheduler/regex": "x", "vmid.qemu-scheduler/range": "100-999"}),
            "no free VMID",
        ),
    ];
    for (name, spec, annotations, _) in &cases {
        let [mut infrastructure, mut machine] = fixture.machine(name, spec.clone());
        infrastructure["metadata"]["annotations"] = annotations.clone();
        if *name == "huge" {
            machine["spec"]["bootstrap"]["dataSecretName"] = json!("huge");
        }
        objects.extend([infrastructure, machine]);
    }
    for object in objects {
        fixture.shell.pipe("kubectl create -f -", &object.to_string()).await.unwrap();
    }
    inject(&fixture.proxmox, "/cluster/resources", 3, capve_simulator::Effect::Drop);
    fixture.create_machine("good", json!({})).await;
    fixture.until_running("good").await;
    for (name, _, _, expected) in cases {
        fixture
            .until(&format!("pxm/{name}"), |found| {
                condition(found, "Reconciled")["message"].to_string().contains(expected)
            })
            .await;
    }
    assert_eq!(fixture.proxmox.simulator.vms().len(), 1);
}

#[tokio::test]
async fn one_manager_keeps_each_cluster_to_its_own_proxmox_and_login() {
    let (by_token, by_password) = (Fixture::new("site-a").await, Fixture::new("site-b").await);
    let password = by_password.proxmox.simulator.root_password();
    let login =
        json!({"PROXMOX_TOKENID": "", "PROXMOX_USER": "root@pam", "PROXMOX_PASSWORD": password});
    by_token.create_cluster().await;
    by_password.create_cluster_with(json!({}), login).await;
    for fixture in [&by_token, &by_password] {
        fixture.create_machine("a", json!({"vmID": 120})).await;
    }
    for (fixture, user) in [(&by_token, TOKEN_ID), (&by_password, "root@pam")] {
        fixture.until_running("a").await;
        let vms = fixture.proxmox.simulator.vms();
        assert!(matches!(&vms[..], [vm] if vm.config["description"].contains(fixture.namespace)));
        for request in fixture.proxmox.simulator.requests() {
            assert!(request.user == user || request.path == "/access/ticket", "{request:?}");
        }
    }
    let log = std::fs::read_to_string(&labs::shared().await.1.log).unwrap();
    let everything = log + &by_password.kubectl("get events,pxc,pxm -o json").await;
    assert!(!everything.contains(&password) && !everything.contains("PVE:root@pam:"));
}
