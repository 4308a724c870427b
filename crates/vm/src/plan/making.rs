//! The steps that make a VM, and that turn a clone into what its spec says.

use std::time::Duration;

use capve_proxmox::{InvalidValue, Params, Power, PropertyString, VmConfig};
use capve_scheduler::Storages;

use super::seed::store_seed;
use crate::{
    Blueprint, Claim, CloneMark, Observed, Obstacle, Origin, Step, Vm, Write, source::FIRMWARE_KEYS,
};

/// What a clone keeps, besides its firmware: what is its own, or what Proxmox maintains.
const OWN_KEYS: [&str; 8] =
    ["boot", "description", "digest", "lock", "meta", "name", "smbios1", "vmgenid"];

/// Proxmox picks an EFI disk by what the config had before the request that asks for one.
const EARLY_KEYS: [&str; 3] = ["arch", "amd-sev", "intel-tdx"];

fn write(write: Result<Write, InvalidValue>) -> Step {
    write
        .map_or_else(|invalid| Step::Blocked(Obstacle::Malformed(invalid.to_string())), Step::Write)
}

pub fn make(blueprint: &Blueprint, claim: &Claim, storages: &Storages, origin: &Origin) -> Step {
    match origin {
        Origin::Import { volume, inherited } => {
            write(blueprint.config(claim, storages, Some(volume), inherited).map(Write::Create))
        }
        Origin::Blank => {
            write(blueprint.config(claim, storages, None, &Default::default()).map(Write::Create))
        }
        Origin::Clone { node, vmid, full, key } => {
            let mark = CloneMark { uuid: claim.uuid, key: key.clone() };
            let params = Params::new()
                .with("name", &claim.owner.name)
                .with("description", mark.description(claim))
                .with("full", *full)
                .with("target", (*node != claim.node).then_some(claim.node.as_str()))
                .with("pool", blueprint.pool.as_ref());
            Step::Write(Write::Clone { node: node.clone(), source: *vmid, params })
        }
    }
}

/// The keys of a template's `config` that a clone of it must lose, if its disk is at `root`.
pub fn inheritance<'a>(
    config: &'a VmConfig,
    root: &'a str,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    config.iter().filter(move |(key, _)| {
        *key != root && !OWN_KEYS.contains(key) && !FIRMWARE_KEYS.contains(key)
    })
}

/// For a clone that still has its `mark`. It is stripped while it has a random UUID, and gets ours
/// with its fittings: so all that it has besides is inherited in the one case, and ours in the other.
pub fn finish_clone(
    blueprint: &Blueprint,
    claim: &Claim,
    seen: &Observed,
    vm: &Vm,
    mark: &CloneMark,
) -> Step {
    let root_key = &blueprint.root_key;
    let is_raw = vm.config.uuid() != Some(claim.uuid);
    let is_of_another_source = is_raw && mark.key.is_some() && vm.config.smbios("sku") != mark.key;
    let root = vm.config.boot_disk().and_then(|disk| Some((disk.key, disk.volume?)));
    let root = root.filter(|_| !is_of_another_source);
    let (Some(storages), Some((key, root))) = (&claim.storages, root) else { return discard(vm) };
    let finish = || {
        Step::configure(
            Params::new().with("description", claim.owner_line().after(&blueprint.description)),
        )
    };
    match (vm.power, is_raw) {
        (Power::Stopped, _) => {}
        // It has booted with its template's users and passwords. No source has this key.
        (_, true) => {
            let spoilt = CloneMark { uuid: claim.uuid, key: Some("spoilt".to_owned()) };
            return Step::configure(Params::new().with("description", spoilt.description(claim)));
        }
        // It has booted our seed, which runs only once.
        (_, false) => return finish(),
    }

    if is_raw {
        let early =
            EARLY_KEYS.into_iter().filter_map(|key| Some((key, blueprint.settings.get(key)?)));
        let early = Vec::from_iter(early);
        let inherited = inheritance(&vm.config, root_key).filter(|pair| !early.contains(pair));
        let inherited = Vec::from_iter(inherited.map(|(key, _)| key));
        if vm.config.is_set("protection") {
            return unprotect();
        } else if key != *root_key {
            let drive = PropertyString::new().with("file", root);
            let order = Params::new().with("boot", format!("order={root_key}"));
            return write(drive.map(|drive| Write::Configure(order.with(root_key.clone(), drive))));
        } else if !inherited.is_empty() {
            // A disk first turns `unused`, and is freed by the next round.
            return Step::configure(Params::new().with("delete", inherited.join(",")));
        } else if let Some((key, value)) =
            early.into_iter().find(|(key, _)| vm.config.get(key).is_none())
        {
            return Step::configure(Params::new().with(key, value));
        }
    }
    if root.storage != storages.disk {
        Step::Write(Write::MoveDisk(key, storages.disk.clone()))
    } else if is_raw || !seen.is_fitted {
        let fittings =
            || write(blueprint.fittings(claim, storages, &vm.config, &root).map(Write::Fit));
        store_seed(claim, seen).unwrap_or_else(fittings)
    } else {
        // Proxmox writes keys one at a time, so the mark goes only after all have been written.
        finish()
    }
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
