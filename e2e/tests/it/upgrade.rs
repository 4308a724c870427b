//! The last release's manager makes VMs of every sort, and today's takes them over.
//! `make test-upgrade` builds the first, and runs this.

use std::{fs, os::unix::fs::symlink, path::Path};

use anyhow::{Result, ensure};
use capve_api::keys;
use capve_e2e::{Guests, Management, Settings, eventually};
use capve_manifests::{PLACEHOLDER_IMAGE, write_repository};
use capve_simulator::Profile;
use serde_json::{Value, json};

use crate::support::{
    CLOUD_CONFIG, IGNITION, bases_and_vms, disks_and_seeds,
    fixture::{Fixture, GROUP, WAIT_TIMEOUT, condition},
    ha_entries, labs, linked, machine_spec, merge, proxmox,
    snippets::SnippetHost,
    writes,
};

fn use_program(management: &Management, program: &Path) -> Result<()> {
    let link = management.shell.bin.join("capve");
    fs::remove_file(&link)?;
    Ok(symlink(program, link)?)
}

async fn create_vm(fixture: &Fixture, name: &str, mut spec: Value) {
    let server = json!({"endpoint": fixture.server.url(), "secretRef": {"name": "credentials"}});
    spec["sites"] = json!([{"name": "a", "serverRef": server}]);
    let vm = fixture.object(&format!("{GROUP}/v1beta1"), "ProxmoxVM", name, json!({"spec": spec}));
    fixture.shell.apply(&[vm]).await.unwrap();
}

/// Waits until each of `kinds` is at rest, and has a claim that `is_upgraded` or not.
async fn until_settled(fixture: &Fixture, kinds: &str, is_upgraded: bool) {
    let is_settled = |object: &Value| {
        let claim = object["metadata"]["annotations"][keys::CLAIM].as_str().unwrap_or_default();
        let is_in_sync = object["kind"] != "ProxmoxVM" || object["status"]["sync"] == "InSync";
        ["Ready", "Reconciled"].iter().all(|kind| condition(object, kind)["status"] == "True")
            && is_in_sync
            && claim.contains("firstBoot") == is_upgraded
    };
    fixture.until(kinds, |list| list["items"].as_array().unwrap().iter().all(is_settled)).await;
}

async fn make_everything(iso: &Fixture, snippets: &Fixture) {
    let kept = json!({"name": "vault", "size": "1G", "keep": true});
    let mut enrolled = json!({
        "node": "pve1", "highAvailability": {"enabled": true}, "storage": "ceph",
        "disks": [kept, {"name": "data", "size": "1G"}],
    });
    merge(&mut enrolled, linked());
    iso.create_machine("enrolled", enrolled).await;
    iso.boot("flatcar", json!({"node": "pve1"}), IGNITION).await;
    let address = json!({"ipConfig": {"ip": "192.0.2.5/24"}});
    iso.create_machine(
        "abandoned",
        json!({"node": "pve3", "storage": "local-lvm", "network": address}),
    )
    .await;
    snippets.create_machine("booting", json!({"node": "pve1"})).await;
    snippets.boot("ignition", json!({"node": "pve2"}), IGNITION).await;

    let seeded = json!({
        "node": "pve2", "cloudInit": {"userData": CLOUD_CONFIG},
        "networkDevices": [{"name": "wan", "tag": 10}, {"name": "lan", "ipv4": {"address": "192.0.2.6/24"}}],
        "disks": [{"name": "vault", "size": "1G", "slot": 1, "keep": true}, {"name": "data", "size": "1G", "slot": 2, "bus": "virtio"}],
    });
    create_vm(iso, "seeded", machine_spec(&iso.proxmox, seeded)).await;
    create_vm(iso, "blank", json!({"node": "pve1", "powerState": "Stopped"})).await;
    let legacy = json!({"vmid": 100, "name": "legacy", "scsi0": "local-lvm:8", "smbios1": "uuid=99999999-1111-4222-8333-444455556666"});
    iso.proxmox.admin("POST /nodes/pve1/qemu", legacy).await.unwrap();
    let adopted = json!({"adopt": {"vmID": 100, "name": "legacy"}, "disks": [{"name": "root"}], "deletion": {"policy": "Destroy"}});
    create_vm(iso, "adopted", adopted).await;

    for (fixture, machine) in [(iso, "enrolled"), (iso, "flatcar"), (snippets, "ignition")] {
        fixture.until_running(machine).await;
        fixture.pretend_joined(machine).await;
    }
    iso.until_reason("pxm/enrolled", "HighlyAvailable", "AsExpected").await;
    until_settled(iso, "pxm,pxvm", false).await;
    until_settled(snippets, "pxm", false).await;
    iso.proxmox.simulator.set_online("pve3", false);
    iso.kubectl(&format!("annotate pxm/abandoned {}=true", keys::ABANDON)).await;
    iso.delete("machine/abandoned").await;
    iso.until_gone("pxm/abandoned").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the last release"]
async fn nothing_restarts_and_all_deletes_cleanly() -> Result<()> {
    let released = Path::new(env!("CARGO_TARGET_TMPDIR")).join("released");
    let settings =
        Settings { checkout: released.clone(), ..labs::settings("upgrade", Guests::Modelled) };
    let management = Management::start(&settings).await?;
    use_program(&management, &released.join("bin/capve"))?;
    let old = management.start_manager("released", &["--leader-elect=false"]).await?;

    let (proxmox, shell) = (proxmox(Profile::shared_storage()), &management.shell);
    let host = SnippetHost::start("upgrade").await.expect("there is no OpenSSH");
    let with_snippets = host.serve(&proxmox);
    proxmox.change_role(|setup| {
        setup.high_availability = true;
        setup.snippet_storages = capve_preflight::role::SnippetStorages::Any;
    })?;
    let iso = Fixture::on(shell, "iso", proxmox.clone()).await;
    let snippets = Fixture::on(shell, "snippets", proxmox.clone()).await;
    iso.create_cluster().await;
    snippets.create_cluster_with(with_snippets, host.login()).await;
    make_everything(&iso, &snippets).await;
    drop(old);

    let (before, written) = (bases_and_vms(&proxmox).1, writes(&proxmox).len());
    let components = write_repository(
        &labs::checkout(),
        &labs::folder("upgrade-repository"),
        PLACEHOLDER_IMAGE,
    )?;
    let manifest = shell.pipe("clusterctl generate yaml", &fs::read_to_string(components)?).await?;
    shell.pipe("kubectl apply --server-side --force-conflicts -f -", &manifest).await?;
    use_program(&management, &labs::binaries().join("capve"))?;
    let _new = management.start_manager("capve", &["--leader-elect=false"]).await?;
    until_settled(&iso, "pxm,pxvm", true).await;
    until_settled(&snippets, "pxm", true).await;
    eventually("the Ignition machines' seed disks", WAIT_TIMEOUT, || async {
        let vms = bases_and_vms(&proxmox).1;
        ensure!(vms.iter().filter(|vm| vm.config.contains_key("virtio15")).count() == 2);
        Ok(())
    })
    .await?;

    for (before, after) in before.iter().zip(bases_and_vms(&proxmox).1) {
        assert_eq!((before.vmid, before.running), (after.vmid, after.running));
        let is_rewritten = after.config["description"].contains(" installation=");
        assert_eq!(is_rewritten, after.node != "pve3", "{after:?}");
        let may_change = ["description", "digest", "scsi30", "cicustom"];
        for (key, value) in
            before.config.iter().filter(|(key, _)| !may_change.contains(&key.as_str()))
        {
            assert_eq!(after.config.get(key), Some(value), "{key} of VM {}", after.vmid);
        }
    }
    for write in &writes(&proxmox)[written..] {
        assert!(write.ends_with("/config") || write.contains("/storage/"), "{write}");
    }
    iso.create_machine("next", json!({"network": {"ipConfig": {"ip": "192.0.2.5/24"}}})).await;
    iso.until_reason("pxm/next", "Ready", "AddressHeld").await;
    iso.delete("machine/next").await;

    proxmox.simulator.set_online("pve3", true);
    shell.run("kubectl delete pxvm,clusters --all --all-namespaces --timeout 10m").await?;
    assert_eq!((bases_and_vms(&proxmox).1, ha_entries(&proxmox).await), (Vec::new(), Vec::new()));
    let left = disks_and_seeds(&proxmox);
    assert!(left.len() == 2 && left.iter().all(|disk| disk.ends_with("-vault")), "{left:?}");
    Ok(())
}
