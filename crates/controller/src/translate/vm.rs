//! A ProxmoxVM, by way of the machine that has its fields.

use std::{collections::BTreeMap, time::Duration};

use capve_api::{
    ProxmoxMachine, ProxmoxVM,
    cloud_init::CloudInit,
    disk::ROOT,
    machine::ProxmoxMachineSpec,
    site::SiteSpec,
    vm::ProxmoxVMSpec,
    vm_parts::{DeletionPolicy, DriftPolicy, PowerState},
};
use capve_proxmox::{ByteSize, Params, Power, VmId, split_tags};
use capve_scheduler::{CloneMode, Footprint};
use capve_vm::{
    Blueprint, DiskSize, Disposal, ISO_DRIVE, SEED_DRIVE, Source, Target, Teardown,
    TemplateSelector,
};
use kube::ResourceExt;

use super::{SpecContext, hardware, network, placement, vm_disks};
use crate::{
    ConditionDetail, ResolvedFailureDomain,
    fields::{duration, given, parse},
};

/// What Proxmox gives a guest when its node shuts down. Nothing has drained this one.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(180);
const DRIFT_INTERVAL: Duration = Duration::from_secs(300);

/// It belongs to no cluster, whatever the VM's labels say.
pub fn as_machine(vm: &ProxmoxVM) -> ProxmoxMachine {
    let (own, mut spec) = (vm.spec.clone(), ProxmoxMachineSpec::default());
    (spec.node, spec.vm_id, spec.storage, spec.pool) = (own.node, own.vm_id, own.storage, own.pool);
    (spec.image, spec.placement) = (own.image.unwrap_or_default(), own.placement);
    (spec.hardware, spec.options) = (own.hardware, own.options);
    (spec.network, spec.network_devices) = (own.network, own.network_devices);
    spec.disks = own.disks.map(|disks| disks.into_iter().map(|it| it.disk).collect());
    spec.ssh_authorized_keys = own.ssh_authorized_keys;
    if let Some(user) = own.cloud_init.and_then(|it| it.user) {
        spec.cloud_init.insert(CloudInit::default()).user = Some(user);
    }
    spec.options.get_or_insert_default().cluster_tags = Some(false);
    let mut machine = ProxmoxMachine::new(&vm.name_any(), spec);
    machine.metadata.annotations = vm.metadata.annotations.clone();
    machine
}

pub fn has_seed(spec: &ProxmoxVMSpec) -> bool {
    spec.image.is_some() || spec.cloud_init.is_some()
}

fn is_blank(spec: &ProxmoxVMSpec) -> bool {
    spec.image.is_none() && spec.copy_of.is_none() && spec.adopt.is_none()
}

/// An adopted VM counts as what Proxmox says it is.
pub fn footprint(vm: &ProxmoxVM) -> Footprint {
    let whole = super::footprint(&as_machine(vm), None, false);
    match vm.spec.adopt {
        Some(_) => Footprint { affinity: whole.affinity, ..Footprint::default() },
        None => whole,
    }
}

pub fn blueprint(
    vm: &ProxmoxVM,
    site: &SiteSpec,
    spec_context: SpecContext,
) -> Result<Blueprint, ConditionDetail> {
    let (spec, machine) = (&vm.spec, as_machine(vm));
    let domain = ResolvedFailureDomain { site: site.clone(), ..ResolvedFailureDomain::default() };
    let mut blueprint =
        super::blueprint_from(source(spec, spec_context.now)?, &machine, &domain, spec_context)?;
    blueprint.settings = settings(spec, &machine.spec)?;
    blueprint.nics.iter_mut().for_each(|nic| nic.has_named_mac = true);
    blueprint.inherits_root_key &= !vm_disks::is_root_placed(spec);
    blueprint.data_disks.clear();
    for disk in vm_disks::target_disks(spec, &machine.spec)? {
        match disk.blank {
            Some(blank) => blueprint.data_disks.push(blank),
            None => (blueprint.root_key, blueprint.disk_options) = (disk.key, disk.options),
        }
    }
    match (blueprint.disk_size, &spec.copy_of) {
        (DiskSize::Extra(_), _) if is_blank(spec) => {
            return Err(ConditionDetail::invalid(
                "the root disk's size",
                "a blank disk has none to add to; remove the +",
            ));
        }
        (_, Some(_)) if !vm_disks::is_root_sized(spec) => {
            blueprint.disk_size = DiskSize::Absolute(ByteSize(0))
        }
        _ => {}
    }
    let storages = &mut blueprint.request.storages;
    (storages.is_seedless, storages.is_blank) = (!has_seed(spec), is_blank(spec));
    if spec.image.is_none() {
        storages.clone_mode = CloneMode::Full;
    }
    Ok(blueprint)
}

fn source(spec: &ProxmoxVMSpec, now: u64) -> Result<Source, ConditionDetail> {
    match (&spec.image, &spec.copy_of) {
        (Some(image), _) => super::source(image, None, now),
        (None, Some(original)) => Ok(Source::Template(TemplateSelector {
            name: original.name.clone(),
            vmid: original.vm_id.map(|number| vmid("copyOf.vmID", number)).transpose()?,
            tags: Vec::new(),
            is_ordinary: true,
        })),
        (None, None) => parse("iso", given(&spec.iso)).map(Source::Blank),
    }
}

pub fn vmid(field: &str, number: u32) -> Result<VmId, ConditionDetail> {
    VmId::try_from(number).map_err(|problem| ConditionDetail::invalid(field, problem))
}

fn settings(spec: &ProxmoxVMSpec, machine: &ProxmoxMachineSpec) -> Result<Params, ConditionDetail> {
    let (hardware, mut options) =
        (spec.hardware.clone().unwrap_or_default(), spec.options.clone().unwrap_or_default());
    options.tags = Some(placement::named_tags(machine));
    let stated = hardware::stated_settings(&hardware, &options)?;
    if spec.adopt.is_some() {
        return Ok(stated);
    }
    let all = Params::new().with("sockets", 1u8).and(&hardware::settings(&hardware, &options)?);
    // An installer needs a screen.
    Ok(if spec.image.is_some() { all } else { all.without("vga").and(&stated) })
}

pub fn target(vm: &ProxmoxVM) -> Result<Target, ConditionDetail> {
    let (spec, machine) = (&vm.spec, as_machine(vm).spec);
    let (is_adopted, drift) = (spec.adopt.is_some(), spec.drift.clone().unwrap_or_default());
    let (hardware, options) =
        (spec.hardware.clone().unwrap_or_default(), spec.options.clone().unwrap_or_default());
    let mut settings = settings(spec, &machine)?.with("name", (!is_adopted).then(|| vm.name_any()));
    let tags =
        split_tags(settings.get("tags").unwrap_or_default()).map(str::to_lowercase).collect();
    // It asks Proxmox for a random one.
    if settings.get("vmgenid") == Some("1") {
        settings = settings.without("vmgenid");
    }
    let has_template = spec.image.as_ref().is_some_and(|image| image.template.is_some());
    let inherits = !is_adopted && (has_template || spec.copy_of.is_some());
    let inherited_keys =
        if inherits { hardware::inherited_keys(&hardware, &options)? } else { Vec::new() };
    for key in &inherited_keys {
        settings = settings.without(key);
    }
    let has_nics =
        !is_adopted || spec.network_devices.is_some() || hardware.network_device.is_some();
    Ok(Target {
        settings: settings.without("tags"),
        is_adopted,
        inherited_keys,
        inherits_root_key: inherits && !vm_disks::is_root_placed(spec),
        nics: if has_nics {
            super::nics(&machine, &ResolvedFailureDomain::default(), inherits)?
        } else {
            Vec::new()
        },
        disks: vm_disks::target_disks(spec, &machine)?,
        tpm: hardware.tpm.unwrap_or(false),
        secure_boot: hardware.secure_boot,
        iso: parse("iso", given(&spec.iso))?,
        boot_order: boot_order(spec, &machine)?,
        tags,
        description: options.description,
        smbios: smbios(spec),
        power: match spec.power_state {
            Some(PowerState::Running) => Some(Power::Running),
            Some(PowerState::Stopped) => Some(Power::Stopped),
            None if !is_adopted => Some(Power::Running),
            _ => None,
        },
        grace: SHUTDOWN_GRACE,
        corrects: drift.policy != Some(DriftPolicy::Report),
        may_restart: drift.allow_restart.unwrap_or(false),
        interval: duration(&drift.interval).unwrap_or(DRIFT_INTERVAL),
    })
}

fn boot_order(
    spec: &ProxmoxVMSpec,
    machine: &ProxmoxMachineSpec,
) -> Result<Option<Vec<String>>, ConditionDetail> {
    let Some(names) = &spec.boot_order else {
        let others = [Some(ISO_DRIVE), is_blank(spec).then_some("net0"), Some(SEED_DRIVE)];
        let keys = vm_disks::key_of(spec, ROOT)
            .into_iter()
            .chain(others.into_iter().flatten().map(String::from));
        return Ok(spec.adopt.is_none().then(|| keys.collect()));
    };
    let (nics, mut keys) = (network::devices(machine), Vec::new());
    for name in names {
        let nic = nics.iter().position(|nic| nic.name == *name).map(|index| format!("net{index}"));
        let found =
            [vm_disks::key_of(spec, name), nic, (name == "iso").then(|| ISO_DRIVE.to_owned())];
        match &Vec::from_iter(found.into_iter().flatten())[..] {
            [key] if !keys.contains(key) => keys.push(key.clone()),
            _ => {
                let problem = format!(
                    "{name} must be `iso` or the name of one disk or NIC, and be listed once"
                );
                return Err(ConditionDetail::invalid("bootOrder", problem));
            }
        }
    }
    Ok(Some(keys))
}

fn smbios(spec: &ProxmoxVMSpec) -> BTreeMap<String, String> {
    // The fields have Proxmox's names.
    serde_json::from_value(serde_json::json!(spec.smbios)).unwrap_or_default()
}

pub fn teardown(vm: &ProxmoxVM) -> Teardown {
    let deletion = vm.spec.deletion.clone().unwrap_or_default();
    let destroys =
        deletion.policy.map_or(vm.spec.adopt.is_none(), |it| it == DeletionPolicy::Destroy);
    Teardown {
        disposal: match (destroys, deletion.shut_down) {
            (false, _) => Disposal::Retain,
            (true, Some(false)) => Disposal::DestroyOnceOff,
            (true, _) => Disposal::Destroy,
        },
        grace: SHUTDOWN_GRACE,
        // Nothing replaces this VM, so its protection holds against us too.
        lift_protection: false,
        disks: vm_disks::entries(&vm.spec),
        ..super::teardown(&as_machine(vm), None)
    }
}
