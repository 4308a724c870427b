//! Snippets, written through a real OpenSSH server.

use std::{fs, os::unix::fs::symlink};

use anyhow::{Context, ensure};
use capve_e2e::{eventually, modelled::Seed, proxmox::Proxmox, sshd::USER};
use capve_sftp::{Access, Address, Error, Proof, log_in};
use serde_json::{Value, json};

use crate::support::{
    assert_contains, assert_nothing_left, disks_and_seeds,
    fixture::{Fixture, WAIT_TIMEOUT},
    labs, merge,
    snippets::SnippetHost,
    three_nodes,
};

#[tokio::test]
async fn a_guest_boots_from_snippets_and_starts_again_once_they_and_their_drive_have_gone() {
    let Some(host) = SnippetHost::start("life").await else { return };
    let (lab, _) = labs::shared().await;
    let proxmox = Proxmox::new(three_nodes(), lab.guests.clone()).unwrap();
    let fixture = Fixture::on(&lab.shell, "snippets", proxmox.clone()).await;
    let login = host.login();
    fixture.create_cluster_with(host.serve(&proxmox), login.clone()).await;
    fixture.create_machine("a", json!({})).await;
    fixture.until_running("a").await;
    let machine = fixture.until("pxm/a", |found| found["status"]["addresses"][1].is_object()).await;
    assert_eq!(host.files(), ["meta 600", "network 600", "user 600"]);

    let uuid = machine["spec"]["providerID"].as_str().unwrap().trim_start_matches("proxmox://");
    let drive = fs::read(lab.folder.join(format!("seeds/{uuid}.iso"))).unwrap();
    let seed = Seed::read(&drive).unwrap();
    assert!(seed.runs("bootstrap-secret") && seed.meta_data["instance-id"] == uuid);
    assert!(proxmox.simulator.requests().iter().all(|request| !request.path.ends_with("/upload")));

    fixture.pretend_joined("a").await;
    fixture.until_event("SeedRemoved").await;
    assert_eq!((host.files().len(), disks_and_seeds(&proxmox).len()), (0, 1));
    assert!(host.is_kept());
    for action in ["stop", "start"] {
        let call = format!("POST {}/status/{action}", fixture.vm_path("a").await);
        proxmox.admin(&call, Value::Null).await.unwrap();
    }

    assert!(proxmox.simulator.has_storage("local-dir-c"));
    fixture.delete("cluster/c").await;
    fixture.until_gone("cluster/c").await;
    assert_nothing_left(&proxmox);
    assert!(!proxmox.simulator.has_storage("local-dir-c"));
    // This manager logs at trace level.
    let log = fs::read_to_string(lab.folder.join("logs/capve.log")).unwrap();
    let key_line = login["PROXMOX_SSH_PRIVATE_KEY"].as_str().unwrap().lines().nth(3).unwrap();
    assert!(!log.contains(key_line) && !log.contains("russh"));
}

#[tokio::test]
async fn each_obstacle_to_a_login_is_named_and_no_password_goes_to_an_unknown_host() {
    let Some(host) = SnippetHost::start("refusals").await else { return };
    let fixture = Fixture::new("snippet-logins").await;
    let (trusting, mut spec) = (host.serve(&fixture.proxmox), host.serve(&fixture.proxmox));
    // This cluster stays in the shared lab, and would keep another's storage of the default name.
    merge(
        &mut spec,
        json!({"storage": {"name": "logins"}, "serverRef": {"ssh": {"fingerprints": []}}}),
    );
    fixture.create_cluster_with(spec, json!({})).await;
    fixture.create_machine("a", json!({})).await;
    let expect = async |reason: &str, part: &str| {
        for (object, kind) in [("pxm/a", "Ready"), ("pxc/c", "Schedulable")] {
            assert_contains(fixture.until_reason(object, kind, reason).await, part);
        }
    };
    let set =
        async |keys: Value| fixture.patch("secret/credentials", json!({"stringData": keys})).await;

    expect("InvalidCredentials", "PROXMOX_SSH_USER").await;
    set(json!({"PROXMOX_SSH_USER": USER, "PROXMOX_SSH_PASSWORD": "wrong"})).await;
    expect("HostKeyNotTrusted", &host.sshd.fingerprint).await;
    assert!(!host.log().contains("password"), "{}", host.log());
    fixture.patch("pxc/c", json!({"spec": trusting})).await;
    expect("SnippetsNotWritable", "the login as capve was refused").await;

    set(json!({"PROXMOX_SSH_PASSWORD": format!("{}\n", host.sshd.password)})).await;
    fixture.until_running("a").await;
    fixture.until_reason("pxc/c", "Schedulable", "AsExpected").await;

    // Deleting takes no login.
    set(json!({"PROXMOX_SSH_PASSWORD": ""})).await;
    fixture.delete("machine/a").await;
    let gone = || async { host.files().is_empty().then_some(()).context("some are left") };
    eventually("the snippets to go", WAIT_TIMEOUT, gone).await.unwrap();
}

#[tokio::test]
async fn a_file_is_replaced_whole_and_privately_whatever_was_in_its_place() -> anyhow::Result<()> {
    let Some(host) = SnippetHost::start("files").await else { return Ok(()) };
    let (folder, outside) = (host.storage.join("snippets"), host.storage.join("outside"));
    fs::create_dir_all(&folder)?;
    let address = Address { host: "127.0.0.1".into(), port: host.sshd.port };
    let with_key = async |options: &[&str]| {
        let proof = Proof::PrivateKey(host.sshd.authorize(options).unwrap().into());
        let fingerprints = vec![host.sshd.fingerprint.clone()];
        log_in(&address, &Access { user: USER.into(), proof, fingerprints }).await
    };
    assert_eq!(with_key(&["-t", "ecdsa"]).await.err(), Some(Error::UnusableKey));
    assert_eq!(with_key(&["-t", "ed25519", "-N", "phrase"]).await.err(), Some(Error::UnusableKey));
    let session = with_key(&["-t", "rsa", "-b", "2048"]).await?;

    fs::write(&outside, "untouched")?;
    fs::write(folder.join("a.user"), "old")?;
    symlink(&outside, folder.join("a.draft"))?;
    let (path, bytes) =
        (folder.display().to_string(), Vec::from_iter((0..=250).cycle().take(700_001)));
    session.write(&path, "a.draft", &bytes).await?;
    session.rename(&path, "a.draft", "a.user").await?;
    session.probe(&path).await?;
    ensure!(fs::read(folder.join("a.user"))? == bytes && fs::read(&outside)? == b"untouched");
    assert_eq!(host.files(), ["user 600"]);

    for failure in [session.probe("/none").await, session.write("/none", "a", b"").await] {
        assert_eq!(failure.unwrap_err().to_string(), "cannot write in /none: No such file");
    }
    Ok(())
}
