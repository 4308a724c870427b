//! Gives a machine of CAPMOX's what ours have: a claim that records its VM and that VM's own disks,
//! and our names for its address claims.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use capve_api::{disk::ROOT, keys};
use capve_proxmox::{Drive, VmConfig, VmId, is_drive};
use capve_site::{Site, intervals::SETTINGS_TTL};
use capve_vm::{
    Claim, INHERITED_KEYS, OwnDisk, Owner, Source, Stage, Vm, capmox_seed, copied_keys,
    uuid_of_provider_id,
};
use serde_json::{Value, json};

use crate::commands::{
    capmox::network::nic_name,
    findings::Finding,
    manifest::objects::{items, name, namespace},
};

/// How the keys of a VM template begin that a new machine gets from its spec, or has no use for.
const REPLACED_KEYS: [&str; 14] = [
    "agent",
    "bootdisk",
    "ci",
    "cores",
    "efidisk",
    "ipconfig",
    "memory",
    "nameserver",
    "onboot",
    "searchdomain",
    "serial0",
    "sockets",
    "sshkeys",
    "template",
];

/// Records its VM in the converted `machine`, if that VM is there. `old` is CAPMOX's form of it.
pub async fn claim_vm(
    site: &Site,
    old: &Value,
    machine: &mut Value,
    findings: &mut Vec<Finding>,
) -> Result<bool> {
    let uuid = uuid_of_provider_id(machine["spec"]["providerID"].as_str().unwrap_or_default())?;
    let vmid: VmId =
        serde_json::from_value(machine["spec"]["vmID"].clone()).context("it has no VMID")?;
    let inventory = site.reader.inventory(SETTINGS_TTL).await?;
    let mut vm = None;
    if let Some(entry) = inventory.vms.get(&vmid) {
        let read = site.reader.read_vm(&entry.node, vmid).await;
        vm = Some(read.with_context(|| {
            format!("cannot read VM {vmid} on {}; bring that node back", entry.node)
        })?);
    }
    let Some(vm) = vm.filter(|vm| vm.config.uuid() == Some(uuid)) else {
        findings.push(Finding::note(format_args!("the token sees no VM {vmid} with its provider ID; CAPVE will search for that, and touch no other VM")));
        return Ok(false);
    };

    let mut templates = Vec::new();
    let image = serde_json::from_value(machine["spec"]["image"].clone())?;
    if let Ok(Source::Template(selector)) = capve_spec::source(&image, None, 0) {
        for entry in selector.select(inventory.vms.values()) {
            let read = site.client.vm_config(&entry.node, entry.vmid).await;
            templates.push(read.with_context(|| {
                format!("cannot read its VM template {}; bring {} back", entry.vmid, entry.node)
            })?);
        }
    }
    findings.extend(lost_settings(&templates, items(&machine["spec"]["networkDevices"]).count()));
    let disks = own_disks(&vm, &templates, &old["spec"]["disks"]["bootVolume"]["disk"], findings);
    if let Some(seed) = capmox_seed(&vm) {
        let storage = seed.volume.storage;
        if !site
            .reader
            .permissions()
            .await?
            .allows(&format!("/storage/{storage}"), "Datastore.Allocate")
        {
            findings.push(Finding::obstacle(format_args!("its seed is on {storage}, where the token could not delete it; grant Datastore.Allocate on /storage/{storage}")));
        }
    }

    let claim = Claim {
        owner: Owner {
            kind: "ProxmoxMachine".into(),
            namespace: namespace(machine).into(),
            name: name(machine).into(),
        },
        uuid,
        site: site.reader.identity().await?,
        domain: None,
        node: vm.node,
        vmid,
        stage: Stage::Started,
        storages: None,
        seed: None,
        disk_bytes: None,
        enrolled: false,
        managed: None,
        revision: 0,
        adopted: false,
        // The manager fills in its own.
        installation: String::new(),
        holder: None,
        disks: Some(disks),
        nics: None,
        first_boot: None,
    };
    machine["metadata"]["annotations"][keys::CLAIM] = json!(claim.to_string());
    Ok(true)
}

/// The disks that `vm` got from one of `templates`. CAPMOX adds none, and grows only the one in `grown`.
fn own_disks(
    vm: &Vm,
    templates: &[VmConfig],
    grown: &Value,
    findings: &mut Vec<Finding>,
) -> Vec<OwnDisk> {
    let boot_key = vm.config.boot_disk().map(|disk| disk.key);
    let mut disks = Vec::new();
    for drive in vm.config.drives().filter(|drive| drive.is_disk() || drive.is_unused()) {
        let Some(volume) = &drive.volume else { continue };
        // A volume that is named for another VMID, as those of the CSI driver are, outlives the VM.
        if volume.owner().is_some_and(|owner| owner != vm.vmid) {
            continue;
        }
        let is_boot = boot_key.as_ref() == Some(&drive.key);
        let is_original = |original: Drive| {
            let has_its_size =
                original.size.zip(drive.size).is_some_and(|(one, other)| one.is_about(other));
            original.is_disk()
                && original.serial == drive.serial
                && (has_its_size || is_boot || *grown == drive.key)
        };
        let is_own = match templates {
            [] => is_boot,
            _ => templates.iter().filter_map(|it| it.drive(&drive.key)).any(is_original),
        };
        if is_own {
            disks.push(OwnDisk::new(if is_boot { ROOT } else { &drive.key }, &drive));
        } else {
            findings.push(Finding::note(format_args!(
                "nothing shows that its disk {} came from its VM template, so a deletion will wait until that is moved away or the machine is annotated with {}",
                drive.key, keys::DESTROY_ATTACHED_DISKS
            )));
        }
    }
    disks
}

/// A note on the settings of `templates` that CAPMOX's clones kept, and that ours do not get.
fn lost_settings(templates: &[VmConfig], nic_count: usize) -> Option<Finding> {
    let mut lost = BTreeSet::new();
    for (key, value) in templates.iter().flat_map(copied_keys) {
        let is_listed_nic = key
            .strip_prefix("net")
            .and_then(|it| it.parse().ok())
            .is_some_and(|slot: usize| slot < nic_count);
        let is_replaced = REPLACED_KEYS.iter().any(|start| key.starts_with(start));
        if !(is_drive(key)
            || is_listed_nic
            || is_replaced
            || INHERITED_KEYS.contains(&key)
            || (key, value) == ("numa", "0"))
        {
            lost.insert(key);
        }
    }
    let keys = Vec::from_iter(lost).join(", ");
    (!keys.is_empty()).then(|| Finding::note(format_args!("new machines will not get the VM template's {keys}; state what they need in a new machine template")))
}

/// Gives each of the converted machine's `claims` our name for an alias, and returns how many those are.
/// A pool that the machine has no claim from, as the cluster got it later, leaves its spec.
pub fn alias_addresses(machine: &mut Value, claims: &mut [&mut Value]) -> usize {
    let (own_name, uid) = (name(machine).to_owned(), machine["metadata"]["uid"].clone());
    let Some(Value::Array(nics)) = machine.pointer_mut("/spec/networkDevices") else { return 0 };
    let mut count = 0;
    for nic in nics {
        for family in ["ipv4", "ipv6"] {
            let pool = &nic[family]["fromPool"];
            if pool.is_null() {
                continue;
            }
            let is_it = |claim: &Value| {
                let rest = name(claim).strip_prefix(&own_name).unwrap_or_default();
                let own_pool = &claim["spec"]["poolRef"];
                rest.split('-').nth(1).is_some_and(|key| nic["name"] == nic_name(key))
                    && (&own_pool["kind"], &own_pool["name"]) == (&pool["kind"], &pool["name"])
                    && items(&claim["metadata"]["ownerReferences"]).any(|owner| owner["uid"] == uid)
            };
            match claims.iter_mut().find(|claim| is_it(claim)) {
                Some(claim) => {
                    let alias =
                        format!("{own_name}-{}-{family}", nic["name"].as_str().unwrap_or_default());
                    claim["metadata"]["annotations"][keys::CLAIM_ALIAS] = json!(alias);
                    count += 1;
                }
                None => nic[family] = json!({}),
            }
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use capve_proxmox::Power;

    use super::*;

    #[test]
    fn only_the_disks_that_its_template_has_are_a_vms_own() {
        let template = VmConfig::from_iter([
            ("virtio0", "ceph:base-900-disk-0,size=4G"),
            ("scsi1", "ceph:base-900-disk-1,size=8G"),
            ("scsi2", "ceph:base-900-disk-2,size=8G"),
        ]);
        let config = VmConfig::from_iter([
            ("virtio0", "ceph:vm-100-disk-0,size=100G"),
            ("scsi1", "ceph:vm-100-disk-1,size=8G"),
            ("scsi2", "ceph:vm-100-disk-7,size=500G"),
            ("scsi3", "ceph:vm-100-disk-3,size=8G"),
            ("scsi4", "ceph:vm-9999-pvc-1,size=8G"),
        ]);
        let (vmid, node) = (100.try_into().unwrap(), "pve1".parse().unwrap());
        let vm = Vm { vmid, node, config, power: Power::Running, pending: Vec::new() };
        for (templates, own, unproven) in
            [(vec![template], vec!["scsi1", "root"], 2), (vec![], vec!["root"], 3)]
        {
            let mut findings = Vec::new();
            let disks = own_disks(&vm, &templates, &Value::Null, &mut findings);
            assert_eq!(Vec::from_iter(disks.iter().map(|disk| &*disk.name)), own);
            assert_eq!(findings.len(), unproven);
        }
    }
}
