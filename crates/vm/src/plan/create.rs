//! The steps that make a VM, and that turn a clone into what its spec says.

use std::time::Duration;

use capve_proxmox::{
    Fingerprint, InvalidValue, Params, Power, PropertyString, StorageId, VmConfig, VolumeId,
};
use capve_scheduler::{Placement, Storages};

use super::seed::store_seed;
use crate::{
    BlockReason, Claim, CloneMark, Desired, History, INHERITED_KEYS, Inherited, NewVm, Observed,
    Origin, SeedForm, SeedRecord, Step, Vm, Write, copied_keys, disk::is_own_copy,
};

/// Proxmox picks an EFI disk by what the config had before the request that asks for one.
const EARLY_KEYS: [&str; 3] = ["arch", "amd-sev", "intel-tdx"];

/// Settings that most templates have, and on which no other key depends. Logins are not among them:
/// they must be gone before the clone gets its seed, in case someone starts it just then.
const PLAIN_KEYS: [&str; 12] = [
    "agent",
    "citype",
    "ciupgrade",
    "cores",
    "memory",
    "nameserver",
    "numa",
    "onboot",
    "searchdomain",
    "serial0",
    "sockets",
    "tags",
];

fn write(write: Result<Write, InvalidValue>) -> Step {
    write.map_or_else(
        |invalid| Step::Blocked(BlockReason::Malformed(invalid.to_string())),
        Step::Write,
    )
}

/// The claim of a VM that is to be made at `placement`. `seed_disk_storage` is a storage of that
/// node that a seed disk can be imported from.
pub fn first_claim(
    want: &Desired,
    new_vm: &NewVm,
    site: Fingerprint,
    placement: Placement,
    seed_disk_storage: Option<StorageId>,
) -> Claim {
    let record = |storage, form| Some(SeedRecord::new(storage, form, want.seed_removable));
    let seed = match (new_vm.seed_form(), seed_disk_storage) {
        (None, _) => None,
        // A ProxmoxVM's seed holds no cluster's keys, so it can be the VM's own from the start.
        (Some(SeedForm::Iso), Some(storage)) if want.is_kept_in_sync() => {
            record(storage, SeedForm::Disk)
        }
        (Some(form), _) => record(placement.storages.seed.clone(), form),
    };
    let nics = want.planned_nics();
    Claim {
        seed,
        storages: Some(placement.storages),
        disks: Some(Vec::new()),
        first_boot: want.first_boot_for(&nics, None),
        nics: Some(nics),
        ..Claim::new(want, want.uuid(), site, placement.node, placement.vmid)
    }
}

pub fn create_vm(new_vm: &NewVm, claim: &Claim, storages: &Storages, origin: &Origin) -> Step {
    match origin {
        Origin::Import { volume, format, inherited } => {
            let new_vm = new_vm.inheriting(inherited);
            write(
                new_vm.config(claim, storages, Some(volume), *format, inherited).map(Write::Create),
            )
        }
        Origin::Blank => {
            let format = new_vm.spec.root_disk.format;
            let nothing = Inherited::default();
            write(new_vm.config(claim, storages, None, format, &nothing).map(Write::Create))
        }
        Origin::Clone { node, vmid, full, format, key } => {
            let mark = CloneMark { uuid: claim.uuid, key: key.clone() };
            let params = Params::new()
                .with("name", &claim.owner.name)
                .with("description", mark.description(claim))
                .with("full", *full)
                .with("format", *format)
                .with("target", (*node != claim.node).then_some(claim.node.as_str()))
                .with("pool", new_vm.pool.as_ref());
            Step::Write(Write::Clone { node: node.clone(), source: *vmid, params })
        }
    }
}

/// The next step for a clone that still has its `mark`. The template's other settings are deleted
/// before the request that gives it our UUID, or in that request. So whatever else a clone has is the
/// template's while its UUID is random, and ours afterwards.
pub fn finish_clone(
    new_vm: &NewVm,
    claim: &Claim,
    seen: &Observed,
    history: &History,
    vm: &Vm,
    mark: &CloneMark,
) -> Step {
    let is_raw = vm.config.uuid() != Some(claim.uuid);
    let is_of_another_source = is_raw && mark.key.is_some() && vm.config.smbios("sku") != mark.key;
    let root = vm.config.boot_disk().and_then(|disk| Some((disk.key, disk.volume?)));
    let root = root.filter(|_| !is_of_another_source);
    let (Some(storages), Some((key, root))) = (&claim.storages, root) else { return discard(vm) };
    let finish = || Step::configure(Params::new().with("description", new_vm.description(claim)));
    match (vm.power, is_raw) {
        (Power::Stopped, _) => {}
        // It has booted with its template's users and passwords. No source has this key.
        (_, true) => {
            let contaminated = CloneMark { uuid: claim.uuid, key: Some("spoilt".to_owned()) };
            return Step::configure(
                Params::new().with("description", contaminated.description(claim)),
            );
        }
        // It has booted our seed, which runs only once.
        (_, false) => return finish(),
    }

    // A base template has nothing of a user's to pass on.
    let inherited =
        if mark.key.is_some() { Inherited::default() } else { Inherited::of(&vm.config) };
    let new_vm = &new_vm.inheriting(&inherited);
    let mut leftovers = Vec::new();
    if is_raw {
        match strip(new_vm, claim, storages, vm, &inherited, &root) {
            Ok(Stripping::Next(next)) => return Step::Write(next),
            Ok(Stripping::Left(keys)) => leftovers = keys,
            Err(invalid) => return write(Err(invalid)),
        }
    }
    if root.storage != storages.disk {
        let to = storages.disk.clone();
        let format = new_vm.format_for(&root);
        Step::Write(Write::MoveDisk { key, to, format })
    } else if is_raw || !history.is_clone_configured {
        let clone_config = || {
            let config = new_vm.clone_config(claim, storages, &vm.config, &root);
            write(config.map(|config| Write::ConfigureClone(deleting(config, leftovers))))
        };
        store_seed(claim, seen, history).unwrap_or_else(clone_config)
    } else {
        // Proxmox writes keys one at a time, so the mark goes only after all have been written.
        finish()
    }
}

/// How far a new clone is from having only what it inherits, each disk in its place.
enum Stripping<'a> {
    /// This write comes next.
    Next(Write),
    /// Only these keys are left, and they can go in the request that configures it.
    Left(Vec<&'a str>),
}

/// What is left to strip of a new clone, which has `root` for its root disk.
fn strip<'a>(
    new_vm: &NewVm,
    claim: &Claim,
    storages: &Storages,
    vm: &'a Vm,
    inherited: &Inherited,
    root: &VolumeId,
) -> Result<Stripping<'a>, InvalidValue> {
    let config = &vm.config;
    let root_key = &new_vm.spec.root_disk.key;
    let configure = |change| Ok(Stripping::Next(Write::Configure(change)));
    if config.is_set("protection") {
        return configure(Params::new().with("delete", "protection"));
    }
    let further = new_vm.further_disks(inherited)?;
    for (key, disk) in further.iter().filter(|(_, disk)| !disk.is_state()) {
        let is_marked = config.drive(key).is_some_and(|drive| is_own_copy(&drive, claim.uuid));
        if !is_marked {
            let file = PropertyString::new().with("file", &disk.volume)?;
            return configure(Params::new().with(key.clone(), disk.drive(file, key, claim.uuid)?));
        }
    }
    if config.boot_disk().is_some_and(|disk| disk.key != *root_key) {
        let drive = PropertyString::new().with("file", root)?;
        return configure(
            Params::new().with("boot", format!("order={root_key}")).with(root_key.clone(), drive),
        );
    }

    let early =
        EARLY_KEYS.into_iter().filter_map(|key| Some((key, new_vm.spec.settings.get(key)?)));
    let early = Vec::from_iter(early);
    // The first NIC is replaced when the clone is configured, which reads its model.
    let stays = |key: &str| {
        key == root_key
            || INHERITED_KEYS.contains(&key)
            || (key == "net0" && !new_vm.spec.nics.is_empty())
            || further.iter().any(|(kept, _)| kept == key)
    };
    let others = copied_keys(config).filter(|pair| !stays(pair.0) && !early.contains(pair));
    let others = Vec::from_iter(others.map(|(key, _)| key));
    if !others.iter().all(|key| can_go_with_own_config(key, new_vm, claim, config)) {
        // A disk first turns `unused`, and is freed by the next round.
        return configure(Params::new().with("delete", others.join(",")));
    }
    if let Some((key, value)) = early.into_iter().find(|(key, _)| config.get(key).is_none()) {
        return configure(Params::new().with(key, value));
    }
    let elsewhere = further.into_iter().find(|(_, disk)| disk.volume.storage != storages.disk);
    let to = storages.disk.clone();
    Ok(match elsewhere {
        Some((key, _)) => Stripping::Next(Write::MoveDisk { key, to, format: None }),
        None => Stripping::Left(others),
    })
}

/// Whether a template's `key` can be deleted or replaced by the request that configures the clone.
/// Proxmox checks some new values against the old config, such as the memory against the balloon,
/// so only what is known to do no harm is listed.
fn can_go_with_own_config(key: &str, new_vm: &NewVm, claim: &Claim, config: &VmConfig) -> bool {
    match config.drive(key) {
        Some(drive) => {
            let spec = &new_vm.spec;
            let is_wanted =
                spec.settings.get(key).is_some() || spec.disks().any(|disk| disk.key == key);
            // Snippets take a cloud-init drive, and a VM can have only one.
            let has_snippets = claim.seed_form() == Some(SeedForm::Snippets);
            drive.is_cdrom && key.starts_with("ide") && !is_wanted && !has_snippets
        }
        None => PLAIN_KEYS.contains(&key) || key.starts_with("ipconfig"),
    }
}

/// `config`, which also deletes those of `keys` that it does not set. Proxmox deletes first.
fn deleting(config: Params, mut keys: Vec<&str>) -> Params {
    keys.retain(|key| config.get(key).is_none());
    config.with("delete", (!keys.is_empty()).then(|| keys.join(",")))
}

/// Destroys an unfinished clone. Nothing on it is anyone's, whatever its template had.
pub fn discard(vm: &Vm) -> Step {
    if vm.power != Power::Stopped {
        Step::Write(Write::ShutDown(Duration::ZERO))
    } else if vm.config.is_set("protection") {
        unprotect()
    } else {
        Step::Write(Write::Destroy)
    }
}

fn unprotect() -> Step {
    Step::configure(Params::new().with("delete", "protection"))
}
