//! `capve check` names what is wrong, and the fix. The cluster controller says the same.

use capve_e2e::{proxmox::lab_setup, pveum::paste};
use capve_simulator::{Profile, Server};
use serde_json::json;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use super::{Operator, script};
use crate::support::{assert_contains, fixture::Fixture, templates, three_nodes, without};

#[tokio::test]
async fn an_endpoint_that_is_closed_untrusted_or_refuses_the_token_ends_the_check() {
    let operator = Operator::stock().await;
    let fingerprint = operator.proxmox.simulator.fingerprint();
    let untrusted = operator.capve_with(&[("PROXMOX_CA_BASE64", "")], "check").await;
    untrusted.expect(3, &["pve-root-ca.pem", &format!("PROXMOX_FINGERPRINT={fingerprint}")]);
    assert!(operator.proxmox.simulator.requests().is_empty(), "the token was sent");

    let closed = operator.capve_with(&[("PROXMOX_URL", "https://127.0.0.1:1")], "check").await;
    closed.expect(3, &["cannot connect", "port 8006"]);
    let refused = operator.capve_with(&[("PROXMOX_SECRET", "hunter2")], "check -o json").await;
    let refused = refused.expect(3, &[&fingerprint]);
    assert!(!refused.out.contains("hunter2"));
    let last = refused.json()["checks"][2].take();
    assert_eq!(json!([last["topic"], last["status"]]), json!(["login", "failed"]));
    operator.capve_with(&[("PROXMOX_URL", "")], "check").await.expect(2, &["set PROXMOX_URL"]);
}

#[tokio::test]
async fn a_token_with_no_rights_is_told_of_privilege_separation() {
    let operator = Operator::stock().await;
    operator.proxmox.simulator.grant("capve@pve", Vec::new()).unwrap();
    operator.capve("check", "").await.expect(1, &["VM.Allocate", "privilege separation"]);
}

#[tokio::test]
async fn local_storage_is_refused_where_it_lacks_import_and_warned_of_where_it_has_backups() {
    let script = script("--pve 8.4 --file-storage local").await;
    let operator = Operator::new(Profile::stock_8_4(), &script).await;
    operator
        .capve("check", "")
        .await
        .expect(1, &["content type import", "fix: paste what `capve role`"]);
    operator
        .proxmox
        .admin("PUT /storage/local", json!({"content": "backup,iso,import"}))
        .await
        .unwrap();
    operator.capve("check", "").await.expect(0, &["WARNING", "every backup on local"]);
}

#[tokio::test]
async fn trouble_on_one_node_is_a_warning_and_on_all_a_failure() {
    let operator = Operator::stock().await;
    let simulator = &operator.proxmox.simulator;
    simulator.set_bridges("pve2", &[]);
    simulator.set_online("pve3", false);
    operator.capve("check", "").await.expect(0, &["[pve2] has no bridge vmbr0", "[pve3] offline"]);
    let other = operator.capve_with(&[("PROXMOX_BRIDGE", "vmbr7")], "check").await;
    other.expect(1, &["[pve1, pve2] has no bridge vmbr7", "--bridge vmbr7"]);
    simulator.set_quorum(false);
    operator.capve("check", "").await.expect(1, &["no quorum"]);
}

#[tokio::test]
async fn a_small_host_says_which_machine_does_not_fit_and_when_a_rollout_would_not() {
    let operator = Operator::new(Profile::standalone(), &script("").await).await;
    let full = operator.capve("check -f -", &operator.generate(5).await).await;
    full.expect(0, &["WARNING", "a rollout of a-md-0 needs room for one more"]);
    let over = operator.capve("check -f -", &operator.generate(7).await).await;
    over.expect(1, &["machine 6 of 7 of a-md-0", "0 MiB of memory left"]);
}

#[tokio::test]
async fn what_a_manifest_names_is_checked() {
    let operator = Operator::new(three_nodes(), &script("--pool k8s").await).await;
    let manifest = operator.generate(1).await;
    let elsewhere = Server::start(Operator::stock().await.proxmox.simulator, 0).await.unwrap();
    let in_cluster =
        |field: &str| manifest.replace("  serverRef:\n", &format!("  {field}\n  serverRef:\n"));
    let in_machines = |field: &str| {
        manifest.replace("      hardware:\n", &format!("      {field}\n      hardware:\n"))
    };
    let fallback = format!("  serverRef:\n    fallbackEndpoints: [{}]\n", elsewhere.url());
    for (edited, code, expected) in [
        (in_cluster("pool: k8s"), 0, "k8s"),
        (in_cluster("pool: other"), 1, "there is no pool other"),
        (in_cluster("pool: other"), 1, "only in the pool k8s, and not in other"),
        (
            in_cluster("diskStorage: capve-k8s"),
            1,
            "storage capve-k8s does not allow the content type images",
        ),
        (in_cluster("seedStorage: typo"), 1, "has no storage typo"),
        (
            in_machines("options: {hugePages: 2}"),
            1,
            "hugepages, which Proxmox takes only from root",
        ),
        (in_machines("node: pve9"), 1, "not the node asked for (pve9)"),
        (manifest.replace("  serverRef:\n", &fallback), 1, "not signed by the given CA"),
        (manifest.replace("amd64.img", "amd64.qcow2.xz"), 2, "unpack it and serve that"),
    ] {
        assert_ne!(edited, manifest);
        operator.capve("check -f -", &edited).await.expect(code, &[expected]);
    }
    operator.capve("plan -f -", &in_cluster("pool: other")).await.expect(1, &["no pool other"]);
    operator.assert_only_read();
}

#[tokio::test]
async fn a_bridge_that_may_be_seen_and_not_used_fails() {
    let operator =
        Operator::new(three_nodes(), &script("").await.replace("SDN.Use", "SDN.Audit")).await;
    operator.capve("check", "").await.expect(1, &["lack SDN.Use"]);
}

#[tokio::test]
async fn the_cluster_controller_reports_the_checks_as_conditions() {
    let fixture = Fixture::on(
        &crate::support::labs::shared().await.0.shell,
        "checks",
        crate::support::proxmox(Profile::standalone()),
    )
    .await;
    let mut setup = lab_setup(&Profile::standalone()).unwrap();
    setup.pool = "k8s".parse().ok();
    let script = setup.to_string();
    let unmade = script.replace("pveum pool add k8s\n", "");
    paste(&fixture.proxmox.simulator, &crate::support::without(&unmade, "", "VM.PowerMgmt"))
        .unwrap();
    fixture.create_cluster_with(json!({"pool": "k8s"}), json!({})).await;
    assert_contains(
        fixture.until_reason("pxc/c", "Authorized", "PermissionDenied").await,
        "lack VM.PowerMgmt on /pool/k8s; add `--pve 9` to your `capve role` command",
    );
    fixture.until_reason("pxc/c", "Schedulable", "PoolUnavailable").await;
    let mut objects = fixture.machine("a", json!({"hardware": {"memory": 20_000}}));
    objects[0]["metadata"]["labels"][capve_api::keys::capi::DEPLOYMENT_NAME] = json!("md");
    fixture.shell.apply(&objects).await.unwrap();
    fixture.until_reason("pxm/a", "Ready", "PoolUnavailable").await;

    paste(&fixture.proxmox.simulator, &script).unwrap();
    let vmid = fixture.until_running("a").await["status"]["vmID"].take();
    let pools = fixture.proxmox.admin("GET /pools?poolid=k8s", json!(null)).await.unwrap();
    assert_eq!(pools[0]["members"][0]["vmid"], vmid);
    for kind in ["Authorized", "Schedulable", "BridgesAvailable"] {
        fixture.until_reason("pxc/c", kind, "AsExpected").await;
    }
    assert_contains(
        fixture.until_reason("pxc/c", "CapacityAvailable", "Unschedulable").await,
        "needs room for one more",
    );
}

#[tokio::test]
async fn the_documented_steps_work_with_either_certificate_and_outlast_its_renewal() {
    let operator = Operator::stock().await;
    let simulator = &operator.proxmox.simulator;
    let pinned = [("PROXMOX_CA_BASE64", ""), ("PROXMOX_FINGERPRINT", &simulator.fingerprint())];
    operator.capve_with(&pinned, "check").await.expect(0, &["only until Proxmox renews it"]);
    simulator.renew_node_certificates().unwrap();
    operator.capve("check", "").await.expect(0, &[]);

    let system_cas = crate::support::labs::folder("commands").join("public-ca.pem");
    std::fs::create_dir_all(system_cas.parent().unwrap()).unwrap();
    std::fs::write(&system_cas, simulator.public_ca_pem()).unwrap();
    let system = ("SSL_CERT_FILE", system_cas.to_str().unwrap());
    for _ in 0..2 {
        simulator.renew_by_acme().unwrap();
        operator.capve_with(&[system], "check").await.expect(3, &["unset PROXMOX_CA_BASE64"]);
        operator.capve_with(&[system, ("PROXMOX_CA_BASE64", "")], "check").await.expect(0, &[]);
    }
}

#[tokio::test]
async fn a_privilege_that_a_setting_takes_is_foreseen() {
    let operator = Operator::stock().await;
    let manifest = operator.generate(1).await;
    for (setting, expected) in [
        ("startup: order=1", "takes Sys.Modify on /"),
        ("rng0: source=/dev/hwrng", "pveum acl modify /mapping/hwrng --users capve@pve"),
        ("cpu: custom-ours", "takes Mapping.Use on /mapping/cpu/ours"),
    ] {
        let options =
            format!("      options:\n        extraConfig:\n          {setting}\n      hardware:\n");
        let edited = manifest.replace("      hardware:\n", &options);
        operator.capve("check -f -", &edited).await.expect(1, &[expected]);
    }
}

#[tokio::test]
async fn a_privilege_that_a_templates_cpu_takes_is_foreseen() {
    let mut profile = three_nodes();
    profile.timing.sample_interval = std::time::Duration::from_millis(1);
    let mut operator = Operator::new(profile, &script("").await).await;
    operator.proxmox.simulator.add_cpu_model("ours");
    templates::build(&operator.proxmox, "pve1", 900, "local-lvm", json!({"cpu": "custom-ours"}))
        .await;
    operator.variables.insert("TEMPLATE_NAME", templates::NAME.into());
    let manifest = operator.generate(1).await;
    operator.capve("check -f -", &manifest).await.expect(1, &["Mapping.Use on /mapping/cpu/ours"]);
}

#[tokio::test]
async fn ha_rules_that_are_missing_or_would_not_hold_are_named() {
    let operator =
        Operator::new(Profile::shared_storage(), &script("--ha --disk-storage ceph").await).await;
    let rule = json!({"rule": "ranked", "type": "node-affinity", "resources": "vm:100", "nodes": "pve1:2,pve2:1"});
    for (call, parameters) in [
        ("POST /nodes/pve1/qemu", json!({"vmid": 100, "memory": 16})),
        ("POST /cluster/ha/resources", json!({"sid": "vm:100", "state": "stopped"})),
        ("POST /cluster/ha/rules", rule),
    ] {
        operator.proxmox.admin(call, parameters).await.unwrap();
    }
    let manifest = operator.generate(1).await;
    for (field, code, expected) in [
        ("group: ranked", 0, "ranked has priorities"),
        ("group: typo", 1, "no HA group or node affinity rule typo"),
        ("rules: [ranked]", 1, "no resource affinity rule ranked"),
    ] {
        let with_ha =
            format!("      highAvailability: {{enabled: true, {field}}}\n      hardware:\n");
        let edited = manifest.replace("      hardware:\n", &with_ha);
        operator.capve("check -f -", &edited).await.expect(code, &[expected]);
    }
}

#[tokio::test]
async fn broken_ssh_between_nodes_fails_only_where_seeds_depend_on_it() {
    let operator = Operator::stock().await;
    operator.proxmox.simulator.set_ssh_broken("pve2", true);
    operator.capve("check", "").await.expect(0, &[]);

    // Only the endpoint answers at this port, as behind a firewall.
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, port) = (format!("https://{}", listener.local_addr().unwrap()), operator.server.port);
    let _forwarding = JoinSet::from_iter([async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut client, &mut server).await });
        }
    }]);
    let walled = operator.capve_with(&[("PROXMOX_URL", &url)], "check").await;
    let walled = walled.expect(1, &["no seed can be sent to pve2", "pvecm updatecerts"]);
    assert!(!walled.out.contains("sent to pve3"), "{walled:?}");
}

#[tokio::test]
async fn a_prepared_image_takes_the_right_to_migrate_only_on_local_storage() {
    for (storage, code) in [("local-lvm", 1), ("ceph", 0)] {
        let script = script(&format!("--disk-storage {storage} --file-storage nfs")).await;
        let operator =
            Operator::new(Profile::shared_storage(), &without(&script, "", "VM.Migrate")).await;
        let manifest = operator.generate(1).await;
        operator.capve("check -f -", &manifest).await.expect(code, &["VM.Migrate"]);
    }
}
