//! Tells what is known to hinder a migration (`migrate_vm_precondition` in `API2/Qemu.pm`).

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::{
    Call,
    devices::Devices,
    volumes::{self, Reference},
};
use crate::{
    error::Result,
    model::{State, ha::sid, ha_placement::Blocker, storage::storage_of},
};

/// Answers for every other node, be it offline, and ignores `target`. An allowed node is among
/// the `not_allowed_nodes` too, with an empty object.
pub async fn read(call: Call) -> Result {
    let mut state = call.state();
    state.check_quorum()?;
    let vm = state.vm(call.node(), call.vmid())?;
    vm.check_lock()?;
    let is_running = vm.is_running();
    let devices = Devices::of(&vm.config);
    let references = volumes::references(vm);

    let (mut allowed, mut not_allowed) = (Vec::new(), Map::new());
    let names = state.nodes.iter().map(|node| &node.profile.name);
    for node in names.filter(|name| *name != call.node()) {
        let mut causes = Map::new();
        for (name, list) in [
            ("unavailable_storages", json!(unavailable_storages(&state, &references, node)?)),
            ("unavailable-resources", json!(devices.missing_on(&state, node))),
            ("blocking-ha-resources", blocking_resources(&call, &state, node)),
        ] {
            if list != json!([]) {
                causes.insert(name.to_owned(), list);
            }
        }
        if causes.is_empty() {
            allowed.push(node);
        }
        not_allowed.insert(node.clone(), causes.into());
    }

    let local_disks = references.iter().filter(|it| it.is_local(&state.storages));
    let local_resources = devices.raw.iter().chain(devices.mapped.keys().filter(|_| is_running));
    let mapped = devices.mapped.iter().map(|(key, id)| (key.clone(), json!({"name": id})));
    let mut reply = json!({
        "running": u8::from(is_running),
        "allowed_nodes": allowed,
        "not_allowed_nodes": not_allowed,
        "local_disks": Vec::from_iter(local_disks.map(|it| describe(it, call.is_v8()))),
        "local_resources": Vec::from_iter(local_resources),
        "mapped-resources": Vec::from_iter(devices.mapped.keys()),
        "mapped-resource-info": Map::from_iter(mapped),
    });
    if !call.is_v8() {
        reply["has-dbus-vmstate"] = json!(1);
    }
    if !call.is_v8() && state.ha.manages(call.vmid()) {
        let partners = state.partners(call.vmid(), "positive");
        reply["dependent-ha-resources"] = partners.into_iter().map(sid).collect();
    }
    Ok(reply)
}

/// What HA's rules hold against `node`. 8.4 does not look at groups here.
fn blocking_resources(call: &Call, state: &State, node: &str) -> Value {
    let blockers = if call.is_v8() { Vec::new() } else { state.blockers(call.vmid(), node) };
    let entries = blockers.into_iter().map(|blocker| match blocker {
        Blocker::NodeAffinity => json!({"sid": sid(call.vmid()), "cause": "node-affinity"}),
        Blocker::ResourceAffinity(other) => json!({"sid": other, "cause": "resource-affinity"}),
    });
    entries.collect()
}

/// The storages of attached drives that are not configured for `node`. One that is only inactive
/// or full is not among them (`check_local_storage_availability` in `QemuServer.pm`).
fn unavailable_storages(
    state: &State,
    references: &[Reference],
    node: &str,
) -> Result<BTreeSet<String>> {
    let mut unavailable = BTreeSet::new();
    for volid in references.iter().filter(|it| it.is_attached).filter_map(Reference::volid) {
        let storage = state.storages.definition(storage_of(volid))?;
        if !storage.is_enabled_on(node) {
            unavailable.insert(storage.name);
        }
    }
    Ok(unavailable)
}

/// An entry of `local_disks`, which has more than the schema tells.
fn describe(reference: &Reference, is_v8: bool) -> Value {
    let mut entry = json!({
        "volid": reference.file,
        "cdrom": u8::from(reference.is_cdrom),
        "is_attached": u8::from(reference.is_attached),
        "is_unused": u8::from(reference.is_unused),
        "is_tpmstate": u8::from(reference.is_tpm_state()),
        "is_vmstate": 0,
        "replicate": u8::from(reference.may_replicate),
        "shared": 0,
    });
    if !is_v8 {
        entry["is_cloudinit"] = json!(u8::from(reference.is_cloud_init));
    }
    if let Some(key) = &reference.key {
        entry["drivename"] = json!(key);
    }
    if let Some(size) = reference.size {
        entry["size"] = json!(size);
    }
    if reference.is_pending {
        entry["referenced_in_pending"] = json!(1);
    }
    for name in &reference.snapshots {
        entry["referenced_in_snapshot"][name] = json!(1);
    }
    entry
}
