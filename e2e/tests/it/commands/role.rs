//! `capve role` gives enough, and nothing more.

use std::{process::Command, sync::Arc, time::Duration};

use capve_controller::progress::obstacle;
use capve_driver::{AddressLookup, Addresses, Progress};
use capve_e2e::proxmox::Proxmox;
use capve_simulator::{Profile, Release, SilentGuests};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Operator, Variables, run, script};
use crate::support::{
    assert_contains, assert_nothing_left,
    driver_harness::{DriverHarness, first_nic},
    merge, on_paused_clock,
    snippets::SnippetHost,
    three_nodes, without,
};

const SNIPPETS: &str = "snips";

/// Takes a machine through its whole life after `script` has been pasted. Fails with its first trouble.
fn live(profile: Profile, script: &str) -> Result<(), String> {
    on_paused_clock(async {
        let harness =
            DriverHarness::new(Proxmox::set_up(profile, Arc::new(SilentGuests), script).unwrap());
        let mut machine = harness.machine("a", json!({}));
        if script.contains(SNIPPETS) {
            machine.use_snippets(SNIPPETS);
        }
        for (joined, deleting) in [(false, false), (true, false), (true, true)] {
            (machine.joined, machine.deleting) = (joined, deleting);
            let has_ended = |progress: &Progress| !matches!(progress, Progress::Working(_));
            let report = machine.until(|report| has_ended(&report.progress)).await;
            if let Some(trouble) = obstacle(&report.progress) {
                return Err(trouble.message);
            }
            if let Some(vm) = report.vm.filter(|_| !joined) {
                let mut lookup = AddressLookup::new(Vec::new(), Arc::new(|| ()));
                sleep(Duration::from_secs(60)).await;
                lookup.refresh(&harness.site(), &vm, false, &first_nic()).await;
                if let Addresses::Denied(error) = lookup.addresses() {
                    return Err(error.to_string());
                }
            }
        }
        assert_nothing_left(&harness.proxmox);
        Ok(())
    })
}

async fn live_in(profile: Profile, script: String) -> Result<(), String> {
    tokio::task::spawn_blocking(move || live(profile, &script)).await.unwrap()
}

#[tokio::test]
async fn the_role_is_enough_on_both_releases_and_each_of_its_privileges_is_needed_and_checked() {
    for (release, flag) in [(Release::V8, "--pve 8.4"), (Release::V9, "--pve 9")] {
        let (profile, whole) = (Profile::cluster(release, 3), script(flag).await);
        live_in(profile.clone(), whole.clone()).await.unwrap();

        let printed =
            run(&format!("capve role {flag} -o json"), &Variables::new(), b"").await.json();
        let mut tried = 0;
        for role in printed["roles"].as_array().unwrap() {
            for privilege in role["privileges"].as_array().unwrap() {
                let privilege = privilege.as_str().unwrap();
                // Only clones need these; `site::sources` and `commands::plan` try them.
                if ["VM.Clone", "VM.Config.Cloudinit"].contains(&privilege) {
                    continue;
                }
                let less = without(&whole, role["name"].as_str().unwrap(), privilege);
                let life = live_in(profile.clone(), less.clone()).await;
                // This life has no drain and no prepared image. `moves::hindrances` and `prepared` try those.
                if privilege == "VM.Migrate" {
                    life.unwrap();
                } else {
                    assert_contains(life.expect_err(privilege), privilege);
                }

                let operator = Operator::new(profile.clone(), &less).await;
                // Only machines on DHCP need the guest agent's privilege.
                let manifest = operator.generate_from("-dhcp", 1).await.expect(0, &[]).out;
                let checked = operator.capve("check -f -", &manifest).await;
                checked.expect(1, &[privilege, "capve role"]);
                tried += 1;
            }
        }
        assert_eq!(tried, 21);
    }
}

#[tokio::test]
async fn each_likely_set_up_passes_the_check_and_runs_a_machine_after_one_paste() {
    for (profile, flags, disks) in [
        (Profile::standalone(), "", "local-zfs"),
        (Profile::stock_8_4(), "--pve 8.4", "local-lvm"),
        (Profile::shared_storage(), "--disk-storage ceph --file-storage nfs", "ceph"),
        (Profile::shared_storage(), "--disk-storage ceph --directory /mnt/a --shared", "ceph"),
    ] {
        let script = script(flags).await;
        let operator = Operator::new(profile.clone(), &script).await;
        let manifest = operator.generate(2).await;
        for (arguments, input) in [("check", ""), ("check -f -", &manifest)] {
            let ran = operator.capve(arguments, input).await;
            let ran = ran.expect(0, &[&format!("VM disks go to {disks}"), "Proxmox is ready"]);
            assert!(!ran.out.contains("WARNING"), "{}", ran.out);
        }
        operator.assert_only_read();
        live_in(profile, script).await.unwrap();
    }
}

#[tokio::test]
async fn the_features_change_the_privileges_and_the_script_is_sound_shell() {
    let all = script(
        "--pool k8s --template-pool golden --see-all-vms --bootstrap-results --bridge vmbr1,zone/net --pci-mapping gpu --user ci@pve",
    )
    .await;
    for part in [
        "VM.GuestAgent.FileRead",
        "pveum pool add k8s",
        "pvesm add dir capve-k8s --path /var/lib/capve-k8s",
        "modify /pool/k8s --users ci@pve --roles capve-ci-pve-vms",
        "delete /vms --users ci@pve --roles capve-ci-pve-vms",
        "modify /pool/golden --users ci@pve --roles capve-ci-pve-templates",
        "modify /vms --users ci@pve --roles capve-ci-pve-audit",
        "/mapping/pci/gpu",
        "/localnetwork/vmbr1",
        "/sdn/zones/zone/net",
        "capve-ci-pve-vms",
    ] {
        assert_contains(&all, part);
    }
    let least = script("--pve 8.4 --static-addresses").await;
    assert!(!least.contains("VM.Monitor") && !least.contains("GuestAgent"));
    assert!(Command::new("sh").args(["-nc", &all]).status().unwrap().success());

    for (flags, cause) in [
        ("--pve 7.4", "8.4 or 9"),
        ("--user root@pam", "every privilege"),
        ("--user capve", "name@realm"),
        ("--bridge a;reboot", "letters, digits"),
        ("--directory here", "absolute"),
    ] {
        run(&format!("capve role {flags}"), &Variables::new(), b"").await.expect(2, &[cause]);
    }
}

#[tokio::test]
async fn each_privilege_that_snippets_add_is_needed_and_checked_and_so_is_the_login() {
    let Some(host) = SnippetHost::start("check").await else { return };
    let whole = script(&format!("--snippet-storage {SNIPPETS}")).await;
    let whole = whole.replace("/var/lib/vz/snips", &host.storage.display().to_string());
    std::fs::create_dir_all(host.storage.join("snippets")).unwrap();
    live_in(three_nodes(), whole.clone()).await.unwrap();

    let check = async |script: &str, fingerprint: &str| {
        let operator = Operator::new(three_nodes(), script).await;
        let mut objects: Vec<Value> =
            serde_saphyr::from_multiple(&operator.generate(1).await).unwrap();
        let ssh = json!({"port": host.sshd.port, "fingerprints": [fingerprint]});
        let spec = json!({"bootstrapDelivery": "Snippets", "storage": {"name": SNIPPETS}, "serverRef": {"ssh": ssh}});
        for object in &mut objects {
            match object["kind"].as_str() {
                Some("ProxmoxCluster") => merge(&mut object["spec"], spec.clone()),
                Some("Secret") => merge(&mut object["stringData"], host.login()),
                _ => {}
            }
        }
        let ran = operator.capve("check -f -", &json!({"items": objects}).to_string()).await;
        operator.assert_only_read();
        ran
    };
    let known = &*host.sshd.fingerprint;
    check(&whole, known).await.expect(0, &["snippets go to snips", "the SSH login works on pve3"]);
    check(&whole, "SHA256:0123456789abcdefghijklmnopqrstuvwxyzABCDEFG")
        .await
        .expect(1, &[known, "serverRef.ssh.fingerprints"]);
    check(&script("--any-snippet-storage").await, known).await.expect(0, &["snips will be made"]);
    for (role, privilege) in [
        ("vms", "VM.Config.Cloudinit"),
        ("snippets", "Datastore.Audit"),
        ("snippets", "Datastore.Allocate"),
    ] {
        let less = without(&whole, role, privilege);
        assert_contains(
            live_in(three_nodes(), less.clone()).await.expect_err(privilege),
            privilege,
        );
        check(&less, known).await.expect(1, &[privilege, "--snippet-storage snips"]);
    }
    assert_eq!(host.files(), [""; 0]);
}
