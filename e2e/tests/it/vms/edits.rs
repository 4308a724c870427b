//! Random edits, to the spec and by hand, must end where the last spec would have begun.

use std::{collections::BTreeMap, time::Duration};

use capve_vm::Claim;
use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::vm_harness::{ISO, VmHarness};
use crate::{faults::matrix::Harness, support::on_paused_clock};

const EDITS: usize = 12;

/// A merge patch for the spec. Disks only come and grow.
fn edit(random: &mut Rng, disks: &mut BTreeMap<u8, Value>) -> Value {
    let mut pick = |choices: Value| random.choice(choices.as_array().unwrap()).unwrap().clone();
    let nic = |name, fields: Value| {
        let mut nic = fields;
        nic["name"] = json!(name);
        nic
    };
    let links = json!([{}, {"tag": 7}, {"model": "e1000", "firewall": false}, {"rate": "1.50", "mtu": 1400, "linkDown": false}, {"trunks": [2, 3]}]);
    let nics = [nic("a", pick(links.clone())), nic("b", pick(links))];
    let slot = pick(json!([1, 2, 3, 4])).as_u64().unwrap() as u8;
    let edits = json!([
        {"hardware": {"cpu": pick(json!([null, 1, 4])), "sockets": pick(json!([null, 1, 2]))}},
        {"hardware": {"memory": pick(json!([null, 1024, 8192])), "cpuLimit": pick(json!([null, 0, 2]))}},
        {"hardware": {"cpuType": pick(json!([null, "host"])), "machine": pick(json!([null, "q35"]))}},
        {"options": {"tags": pick(json!([null, ["a"], ["B", "a"], ["c;d"]])), "onBoot": pick(json!([null, false]))}},
        {"options": {"balloon": pick(json!([null, 0, 512])), "tablet": pick(json!([null, false, true]))}},
        {"options": {"extraConfig": pick(json!([null, {"hotplug": "usb,disk,network"}, {"watchdog": "i6300esb"}]))}},
        {"options": {"description": pick(json!([null, "a\n\nb ", "é: 100%"]))}},
        {"placement": pick(json!([null, {"antiAffinity": [{"group": "g"}]}]))},
        {"networkDevices": pick(json!([null, nics[..1], nics]))},
        {"smbios": {"serial": pick(json!([null, "a,b=c"])), "family": pick(json!([null, "é"]))}},
        {"bootOrder": pick(json!([null, ["root"]])), "iso": pick(json!([null, ISO]))},
        {"powerState": pick(json!([null, "Stopped", "Unmanaged"]))},
        {"drift": {"policy": pick(json!([null, "Report"])), "allowRestart": pick(json!([null, true]))}},
        "disk", "disk",
    ]);
    let (chosen, cache) = (pick(edits), pick(json!([null, "writeback"])));
    if chosen != "disk" {
        return chosen;
    }
    let size = disks
        .get(&slot)
        .map_or(0, |disk| disk["size"].as_str().unwrap().trim_end_matches('M').parse().unwrap());
    let bus = ["scsi", "virtio", "sata", "scsi"][usize::from(slot) - 1];
    let disk = json!({"name": format!("d{slot}"), "bus": bus, "slot": slot, "size": format!("{}M", size + 1000), "cache": cache, "keep": slot == 4});
    disks.insert(slot, disk);
    json!({"disks": Vec::from_iter(disks.values())})
}

/// The config, less what is a VM's own: its identity, volumes and MAC addresses; and less defaults.
fn likeness(harness: &VmHarness, name: &str) -> BTreeMap<String, Vec<String>> {
    let mut config = harness.vm(name).config;
    // A NIC keeps its slot, so it is compared by its name.
    let claim: Claim = harness.get(name)["status"]["claim"].as_str().unwrap().parse().unwrap();
    for nic in claim.nics.unwrap() {
        let (key, name) = (format!("net{}", nic.slot), format!("nic-{}", nic.name.unwrap()));
        let settings = config.remove(&key).unwrap();
        config.insert("boot".into(), config["boot"].replace(&key, &name));
        config.insert(name, settings);
    }
    config.retain(|key, value| {
        !["meta", "name", "vmgenid"].contains(&&**key) && !value.starts_with("none")
    });
    config.retain(|key, value| {
        ![("tablet", "1"), ("cpulimit", "0"), ("onboot", "0")].contains(&(key, value))
    });
    let is_own = |part: &str| {
        ["vm-", "wwn=", "uuid=", "base64=", "capve-owner"].iter().any(|sign| part.contains(sign))
            || ["ide2", "backup=1", "cache=none"].contains(&part)
    };
    let parts = |value: String| {
        let parts = value.split([',', ';', '\n']).filter(|part| !is_own(part));
        parts.map(|part| part.split("=02:").next().unwrap().trim().to_owned()).collect()
    };
    config.into_iter().map(|(key, value)| (key, parts(value))).collect()
}

async fn play(seed: u64) {
    let (harness, mut random, mut disks) =
        (VmHarness::new(), Rng::with_seed(seed), BTreeMap::new());
    harness.add_iso("pve1").await;
    harness.add("a", json!({"node": "pve1", "drift": {"interval": "30s"}}));
    for _ in 0..EDITS {
        sleep(Duration::from_millis(random.choice([0, 30, 300, 3000, 40_000]).unwrap())).await;
        let patch = edit(&mut random, &mut disks);
        println!("{patch}");
        harness.patch("a", json!({"spec": patch}));
        if random.u8(..4) == 0 && !harness.get("a")["status"]["sync"].is_null() {
            let by_hand =
                [json!({"cores": 7}), json!({"delete": "onboot"}), json!({"ostype": "other"})];
            harness.by_hand("a", "PUT config", random.choice(by_hand).unwrap()).await;
        }
        if random.u8(..8) == 0 {
            harness.injector().crash();
        }
    }
    let last = json!({"powerState": null, "drift": {"policy": null, "allowRestart": true}});
    harness.patch("a", json!({"spec": last}));
    harness.audit().await;
    assert_eq!(harness.settled("a").await["sync"], "InSync", "{}", harness.get("a"));
    harness.make("b", harness.get("a")["spec"].take()).await;
    assert_eq!(likeness(&harness, "a"), likeness(&harness, "b"));
}

#[test]
fn any_sequence_of_edits_ends_in_sync_and_at_rest() {
    let count = std::env::var("CAPVE_EDIT_SEEDS").map_or(25, |count| count.parse().unwrap());
    for seed in 0..count {
        println!("seed {seed}");
        on_paused_clock(play(seed));
    }
}
