//! Values as people paste them, and files as their editors save them.

use std::fs;

use base64::prelude::*;
use capve_e2e::proxmox::TOKEN_ID;
use serde_json::json;

use super::{Operator, Variables, run};
use crate::support::{fixture::Fixture, labs};

fn from_windows(text: &str) -> Vec<u8> {
    format!("\u{feff}{}", text.replace("\r\n", "\n").replace('\n', "\r\n")).into()
}

#[tokio::test]
async fn variables_work_as_they_are_pasted() {
    let operator = Operator::stock().await;
    let (proxmox, url) = (&operator.proxmox, &operator.variables["PROXMOX_URL"]);
    let (secret, fingerprint) = (&proxmox.token_secret, proxmox.simulator.fingerprint());
    let (whole, ca) = (format!("{TOKEN_ID}={secret}"), from_windows(&proxmox.simulator.ca_pem()));
    let ca_file = labs::folder("pasted").join("ca.pem");
    fs::write(&ca_file, &ca).unwrap();
    let mut wrapped = BASE64_STANDARD.encode(ca);
    wrapped.insert(76, '\n');
    let no_ca = ("PROXMOX_CA_BASE64", "");
    for changes in [
        &[("PROXMOX_SECRET", &*format!(" {secret}\r\n")), ("PROXMOX_URL", &format!("{url}/\r"))][..],
        &[("PROXMOX_TOKENID", &whole), ("PROXMOX_SECRET", "")],
        &[("PROXMOX_TOKENID", ""), ("PROXMOX_SECRET", &format!("PVEAPIToken={whole}"))],
        &[("PROXMOX_URL", url.trim_start_matches("https://").trim_end_matches("/api2/json"))],
        &[("PROXMOX_CA_BASE64", &wrapped)],
        &[no_ca, ("PROXMOX_FINGERPRINT", &fingerprint.to_uppercase())],
        &[no_ca, ("PROXMOX_FINGERPRINT", &fingerprint.to_lowercase().replace(':', ""))],
    ] {
        operator.capve_with(changes, "check").await.expect(0, &["Proxmox is ready"]);
    }
    let by_file = [no_ca, ("PROXMOX_CA_FILE", ca_file.to_str().unwrap())];
    operator.capve_with(&by_file, "check").await.expect(0, &["does not read PROXMOX_CA_FILE"]);

    for (changes, cause) in [
        (
            &[("PROXMOX_URL", "http://127.0.0.1:1")][..],
            "PROXMOX_URL: the endpoint is not an HTTPS URL",
        ),
        (&[("PROXMOX_TOKENID", "capve@pve")], "user@realm!name"),
        (&[("PROXMOX_SECRET", "")], "PROXMOX_SECRET"),
        (&[("PROXMOX_CA_BASE64", &proxmox.simulator.ca_pem())], "PROXMOX_CA_BASE64 is not base64"),
        (&[("PROXMOX_CA_BASE64", "bm8=")], "the CA is not a certificate"),
        (&[("PROXMOX_FINGERPRINT", "AB:CD")], "PROXMOX_FINGERPRINT"),
        (&[no_ca, ("PROXMOX_CA_FILE", "/missing")], "cannot read /missing"),
        (&[no_ca, ("PROXMOX_CA_FILE", "/dev/null")], "is empty"),
    ] {
        operator.capve_with(changes, "check").await.expect(2, &[cause]);
    }
}

#[tokio::test]
async fn the_manager_takes_the_same_values() {
    let fixture = Fixture::new("pasted").await;
    let proxmox = &fixture.proxmox;
    let bare = format!("127.0.0.1:{} ", fixture.server.port);
    let credentials = json!({
        "PROXMOX_TOKENID": format!("{TOKEN_ID}={}\r\n", proxmox.token_secret), "PROXMOX_SECRET": "",
        "ca.crt": String::from_utf8(from_windows(&proxmox.simulator.ca_pem())).unwrap(),
    });
    fixture.create_cluster_with(json!({"serverRef": {"endpoint": bare}}), credentials).await;
    let image = json!({"checksum": proxmox.image_checksum().to_uppercase()});
    fixture.create_machine("a", json!({"image": image, "hardware": {"disk": "50Gi"}})).await;
    fixture.until_running("a").await;
    assert!(proxmox.simulator.vms()[0].config["scsi0"].contains("size=50G"));
}

#[tokio::test]
async fn a_file_gives_the_same_plan_however_it_was_saved() {
    let operator = Operator::stock().await;
    let manifest = operator.generate(2).await;
    let expected = operator.capve("plan -f -", &manifest).await.expect(0, &[]).out;
    let objects: Vec<serde_json::Value> = serde_saphyr::from_multiple(&manifest).unwrap();
    let config = labs::folder("saved").join("plugins.yaml");
    fs::write(&config, from_windows("scores:\n  Random: {enable: false}\n")).unwrap();
    let line = format!("capve plan -f - --scheduler-plugin-config {}", config.display());
    for saved in [
        from_windows(&manifest),
        manifest.replace("\r\n", "\n").replace('\n', "\r").into_bytes(),
        format!("\u{feff}{manifest}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("# mine\n---\n\n---\n{manifest}\n---\n# end").into(),
        manifest
            .replace("50G", "50Gi")
            .replace(
                &operator.variables["IMAGE_CHECKSUM"],
                &operator.variables["IMAGE_CHECKSUM"].to_uppercase(),
            )
            .into(),
        json!({"kind": "List", "items": objects}).to_string().into(),
    ] {
        assert_eq!(run(&line, &Variables::new(), &saved).await.expect(0, &[]).out, expected);
    }
}

#[tokio::test]
async fn a_bad_file_is_refused_with_the_cause_and_without_its_secret() {
    let operator = Operator::stock().await;
    let (manifest, secret) = (operator.generate(2).await, &operator.proxmox.token_secret);
    for (text, cause) in [
        (String::new(), "it has no ProxmoxCluster"),
        (format!("{manifest}\n---\n{manifest}"), "ProxmoxCluster a twice"),
        (
            include_str!("../../../../templates/cluster-template.yaml").to_owned(),
            "clusterctl generate cluster",
        ),
        (manifest.replace(secret, &format!("[{secret}")), "it is not YAML"),
        (manifest.replace(secret, &format!("[{secret}]")), "stringData.PROXMOX_SECRET is not text"),
        (
            manifest.replace("memory:", "memroy:"),
            "there is no field spec.template.spec.hardware.memroy",
        ),
        (manifest.replace("memory: 4096", "memory: lots"), "spec.template.spec.hardware.memory"),
        (manifest.replace("kind: ", "kind:\u{a0}"), "line 2 has a no-break space"),
        (manifest.replace("a-md-0", "A_md"), "metadata.name"),
        (
            manifest.replace(
                "      hardware:\n",
                "      disks: [{name: d, size: 1G}, {name: d, size: 2G}]\n      hardware:\n",
            ),
            "listed twice",
        ),
        (manifest.replace("50G", "fifty"), "hardware.disk"),
        (manifest.replace("replicas: 2", "replicas: -2"), "a-md-0: replicas"),
        (manifest.replace("v1beta1", "v1alpha1"), "another provider's"),
    ] {
        for command in ["check -f -", "plan -f -"] {
            let ran = operator.capve(command, &text).await.expect(2, &[cause]);
            assert!(!ran.errors.contains(secret), "{ran:?}");
        }
    }
    operator.capve("plan -f /missing", "").await.expect(2, &["cannot read /missing"]);
}

#[tokio::test]
async fn the_environments_token_goes_only_to_the_environments_proxmox() {
    let (operator, other) = (Operator::stock().await, Operator::stock().await);
    let without_secret = |manifest: String| manifest.replace("kind: Secret", "kind: Other");
    let own = without_secret(operator.generate(1).await);
    operator.capve("check -f -", &own).await.expect(0, &[]);
    let foreign = without_secret(other.generate(1).await);
    operator.capve("check -f -", &foreign).await.expect(2, &["PROXMOX_URL, which is another"]);
}

#[tokio::test]
async fn the_clusters_of_one_file_are_planned_together() {
    let mut operator = Operator::stock().await;
    operator.variables.insert("WORKER_MEMORY", "200Gi".into());
    let first = operator.generate(2).await;
    let second = first.replace(": a\n", ": b\n").replace(": a-", ": b-");
    operator.capve("check -f -", &second).await.expect(0, &[]);

    // Three nodes have room for three of the four workers.
    let both = format!("{first}\n---\n{second}");
    let plan = operator.capve("plan -f - -o json", &both).await.expect(1, &[]).json();
    let machines = plan["machines"].as_array().unwrap();
    let unplaced = Vec::from_iter(machines.iter().filter(|it| it["node"].is_null()));
    assert_eq!((machines.len(), unplaced.len()), (10, 1), "{plan}");
    assert_eq!(unplaced[0]["set"], "b-md-0");
    operator.capve("check -f -", &both).await.expect(1, &["b-md-0"]);
}
