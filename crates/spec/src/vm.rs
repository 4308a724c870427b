//! What is particular to a ProxmoxVM: its sources, its drift policy and its deletion policy.

use std::{collections::BTreeMap, time::Duration};

use capve_api::{
    ProxmoxVM,
    disk::ROOT,
    keys,
    site::SiteSpec,
    vm::ProxmoxVMSpec,
    vm_parts::{self, DeletionPolicy, PowerState},
};
use capve_cloudinit::{Bootstrap, Network};
use capve_proxmox::{ByteSize, Params, Power};
use capve_scheduler::Footprint;
use capve_vm::{
    DiskEntry, DiskSize, Disposal, DriftPolicy, FirstBoot, FirstBootField as Field, HaSpec,
    ISO_DRIVE, NewVm, Owner, ROOT_DISK, SEED_DRIVE, Source, Teardown, TemplateSelector, VmSpec,
};
use kube::ResourceExt;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{
    CommonSpec, ResolvedFailureDomain, SpecContext, SpecError, disks,
    fields::{duration, given, is_annotated_true, namespace, parse, vmid},
    hardware,
};

/// What Proxmox gives a guest when its node shuts down. Nothing has drained this one.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(180);
const DRIFT_INTERVAL: Duration = Duration::from_secs(300);

pub fn has_seed(spec: &ProxmoxVMSpec) -> bool {
    spec.image.is_some() || spec.cloud_init.is_some()
}

fn is_blank(spec: &ProxmoxVMSpec) -> bool {
    spec.image.is_none() && spec.copy_of.is_none() && spec.adopt.is_none()
}

/// What the VM of `object` is to be like.
pub fn vm_spec(object: &ProxmoxVM) -> Result<VmSpec, SpecError> {
    let own = &object.spec;
    let common = CommonSpec::of_vm(own);
    let has_template = own.image.as_ref().is_some_and(|image| image.template.is_some());
    let is_from_template = own.adopt.is_none() && (has_template || own.copy_of.is_some());
    let mut spec = common.vm_spec(settings(object, &common)?, is_from_template)?;

    for nic in &mut spec.nics {
        nic.has_named_mac = true;
    }
    // A ProxmoxVM's root disk is made with Proxmox's defaults written out.
    for option in &mut spec.root_disk.options {
        option.default.get_or_insert(option.proxmox_default);
    }
    let is_root_sized = !matches!(spec.root_disk.size, DiskSize::Default(_));
    if own.copy_of.is_some() && !is_root_sized {
        spec.root_disk.size = DiskSize::Default(ByteSize(0));
    }
    if own.adopt.is_some() {
        spec.is_adopted = true;
        spec.ignores_root_disk = !is_root_sized && common.root_entry().is_none();
        if !common.lists_nics && common.hardware.network_device.is_none() {
            spec.nics.clear();
        }
    }
    check_slots(&spec)?;
    if !common.mounts()?.is_empty() && (spec.is_adopted || !has_seed(own)) {
        let problem =
            "only a VM that is made with an image or with cloudInit can be told that; remove it";
        return Err(SpecError::invalid("a disk's mountPoint", problem));
    }

    spec.iso = parse("iso", given(&own.iso))?;
    spec.boot_order = boot_order(own, &common, &spec)?;
    // The fields have Proxmox's names.
    spec.smbios = serde_json::from_value(json!(own.smbios)).unwrap_or_default();
    spec.power = match own.power_state {
        Some(PowerState::Running) => Some(Power::Running),
        Some(PowerState::Stopped) => Some(Power::Stopped),
        None if !spec.is_adopted => Some(Power::Running),
        _ => None,
    };
    spec.grace = SHUTDOWN_GRACE;
    let drift = own.drift.clone().unwrap_or_default();
    spec.drift = match drift.policy {
        Some(vm_parts::DriftPolicy::Report) => DriftPolicy::Report,
        _ => DriftPolicy::Correct,
    };
    spec.may_restart = drift.allow_restart.unwrap_or(false);
    spec.drift_interval = duration(&drift.interval).unwrap_or(DRIFT_INTERVAL);
    Ok(spec)
}

fn settings(object: &ProxmoxVM, common: &CommonSpec) -> Result<Params, SpecError> {
    let stated = hardware::stated_settings(&common.hardware, &common.options)?;
    if object.spec.adopt.is_some() {
        return Ok(stated);
    }
    let own_defaults = Params::new().with("sockets", 1u8).with("name", object.name_any());
    let all = own_defaults.and(&hardware::settings(&common.hardware, &common.options)?);
    // An installer needs a screen.
    Ok(if object.spec.image.is_some() { all } else { all.without("vga").and(&stated) })
}

fn check_slots(spec: &VmSpec) -> Result<(), SpecError> {
    for (index, disk) in spec.disks().enumerate() {
        if spec.disks().take(index).any(|earlier| earlier.key == disk.key) {
            let problem = format!("another disk is at {}; choose a free one", disk.key);
            return Err(SpecError::invalid(&format!("disks[{}].slot", disk.name), problem));
        }
    }
    Ok(())
}

fn boot_order(
    own: &ProxmoxVMSpec,
    common: &CommonSpec,
    spec: &VmSpec,
) -> Result<Option<Vec<String>>, SpecError> {
    let Some(names) = &own.boot_order else {
        if spec.is_adopted {
            return Ok(None);
        }
        let mut keys = vec![spec.root_disk.key.clone(), ISO_DRIVE.to_owned()];
        if is_blank(own) {
            keys.push("net0".to_owned());
        }
        keys.push(SEED_DRIVE.to_owned());
        return Ok(Some(keys));
    };
    let mut devices = BTreeMap::<&str, Vec<String>>::from([("iso", vec![ISO_DRIVE.to_owned()])]);
    for disk in [&spec.root_disk].into_iter().chain(&spec.data_disks) {
        devices.entry(&disk.name).or_default().push(disk.key.clone());
    }
    for (slot, nic) in common.nics.iter().enumerate() {
        devices.entry(&nic.name).or_default().push(format!("net{slot}"));
    }
    let mut keys = Vec::new();
    for name in names {
        match devices.get(name.as_str()).map(Vec::as_slice) {
            Some([key]) if !keys.contains(key) => keys.push(key.clone()),
            _ => {
                let problem = format!(
                    "{name} must be `iso` or the name of one disk or NIC, and be listed once"
                );
                return Err(SpecError::invalid("bootOrder", problem));
            }
        }
    }
    Ok(Some(keys))
}

/// The VM to make for `object` on `site`.
pub fn new_vm(
    object: &ProxmoxVM,
    site: &SiteSpec,
    context: SpecContext,
) -> Result<NewVm, SpecError> {
    let own = &object.spec;
    let spec = vm_spec(object)?;
    if is_blank(own) && matches!(spec.root_disk.size, DiskSize::Extra(_)) {
        let problem = "a blank disk has none to add to; remove the +";
        return Err(SpecError::invalid("the root disk's size", problem));
    }
    let domain = ResolvedFailureDomain { site: site.clone(), ..ResolvedFailureDomain::default() };
    let mut new_vm = CommonSpec::of_vm(own).new_vm(
        spec,
        source(object, context.now)?,
        own.image.as_ref(),
        object.annotations(),
        &domain,
        context,
    )?;
    new_vm.request.storages.is_seedless = !has_seed(own);
    new_vm.request.storages.is_blank = is_blank(own);
    Ok(new_vm)
}

fn source(object: &ProxmoxVM, now: u64) -> Result<Source, SpecError> {
    let spec = &object.spec;
    match (&spec.image, &spec.copy_of) {
        (Some(image), _) => crate::prepared_source(image, None, namespace(object), now),
        (None, Some(original)) => Ok(Source::Template(TemplateSelector {
            name: original.name.clone(),
            vmid: original.vm_id.map(|number| vmid("copyOf.vmID", number)).transpose()?,
            is_ordinary: true,
            ..TemplateSelector::default()
        })),
        (None, None) => parse("iso", given(&spec.iso)).map(Source::Blank),
    }
}

/// The HA entries that the VM is to have, if HA is enabled.
pub fn ha_spec(object: &ProxmoxVM) -> Option<HaSpec> {
    CommonSpec::of_vm(&object.spec).ha_spec(&ResolvedFailureDomain::default())
}

/// What the VM means to others once it is placed. An adopted one counts as what Proxmox says it is.
pub fn footprint(object: &ProxmoxVM) -> Footprint {
    let whole = CommonSpec::of_vm(&object.spec).footprint();
    match object.spec.adopt {
        Some(_) => Footprint { affinity: whole.affinity, ..Footprint::default() },
        None => whole,
    }
}

/// How the VM is to go. It never fails, so that a bad spec cannot hold a deletion.
pub fn teardown(object: &ProxmoxVM) -> Teardown {
    let common = CommonSpec::of_vm(&object.spec);
    let mut entries = Vec::new();
    for entry in &common.disks {
        let keep = entry.disk.keep == Some(true);
        entries.push(DiskEntry {
            name: entry.disk.name.clone(),
            key: Some(disks::key(entry)),
            keep,
        });
    }
    if common.hardware.disk.is_some() && common.root_entry().is_none() {
        entries.push(DiskEntry { name: ROOT.into(), key: Some(ROOT_DISK.into()), keep: false });
    }
    let deletion = object.spec.deletion.clone().unwrap_or_default();
    let destroys = match deletion.policy {
        Some(policy) => policy == DeletionPolicy::Destroy,
        None => object.spec.adopt.is_none(),
    };
    Teardown {
        disposal: match (destroys, deletion.shut_down) {
            (false, _) => Disposal::Retain,
            (true, Some(false)) => Disposal::DestroyOnceOff,
            (true, _) => Disposal::Destroy,
        },
        grace: SHUTDOWN_GRACE,
        // Nothing replaces this VM, so its protection holds against us too.
        lift_protection: false,
        destroy_attached_disks: is_annotated_true(object, keys::DESTROY_ATTACHED_DISKS),
        disks: entries,
    }
}

/// The parts of the spec that count only when the VM is made. With no `user_data`, as when its
/// Secret is gone, an edit to that goes unnoticed.
pub fn first_boot(
    object: &ProxmoxVM,
    owner: &Owner,
    network: &Network,
    user_data: Option<&Bootstrap>,
) -> Result<FirstBoot, SpecError> {
    let mut first_boot = FirstBoot::default();
    if object.spec.adopt.is_some() {
        return Ok(first_boot);
    }
    let common = CommonSpec::of_vm(&object.spec);
    let digest = |bytes: &[u8]| {
        let hash = Sha256::new().chain_update(owner.to_string()).chain_update(bytes);
        format!("digest:{}", hex::encode(&hash.finalize()[..4]))
    };
    let mut fields = vec![
        (Field::Node, common.node.clone()),
        (Field::VmId, common.vmid.map(|vmid| vmid.to_string())),
        (Field::Storage, common.storage.clone()),
        (Field::Pool, common.pool.clone()),
        (Field::PlacementNodes, common.placement.nodes.as_ref().map(|nodes| nodes.join(","))),
    ];
    if let DiskSize::Extra(extra) = common.root_disk()?.size {
        fields.push((Field::ExtraRootSize, Some(format!("+{extra}"))));
    }
    if has_seed(&object.spec) {
        first_boot.nics = common.guest_nics(&owner.namespace, network);
        let listed = object.spec.network_devices.iter().flatten();
        for (nic, device) in first_boot.nics.iter_mut().zip(listed) {
            nic.is_stated |= device.ipv4.is_some();
        }
        let keys = Vec::from_iter(common.ssh_keys.iter().map(|key| key.trim()));
        let mut mounts = Vec::new();
        for mount in common.mounts()? {
            mounts.push(format!("{} at {} as {}", mount.serial, mount.path, mount.filesystem));
        }
        fields.extend([
            (Field::Mounts, Some(mounts.join("; "))),
            (Field::SshKeys, Some(digest(keys.join("\n").as_bytes()))),
            (Field::User, Some(digest(json!(common.user_data).to_string().as_bytes()))),
            (Field::UserData, user_data.map(|data| digest(data.bytes()))),
        ]);
    }
    for (field, value) in fields {
        if let Some(value) = value.filter(|value| !value.is_empty()) {
            first_boot.fields.insert(field, value);
        }
    }
    Ok(first_boot)
}
