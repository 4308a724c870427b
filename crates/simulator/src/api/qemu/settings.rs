//! What creating, cloning and editing have in common: who may set a key, and how it is stored.

use std::collections::BTreeSet;

use uuid::Uuid;

use super::{Call, hardware, keys};
use crate::{
    api::{mappings, pools},
    error::{ApiError, Result, die},
    model::{
        property,
        vm::{Config, Drive, family, is_drive},
    },
};

/// The config keys among the call's parameters.
pub fn requested(call: &Call) -> Result<Config> {
    hardware::check_cpu_type(call, call.text("cpu"))?;
    let settings = call.values.iter().filter(|(name, _)| keys::find(name).is_some());
    Ok(settings.map(|(key, value)| (key.clone(), value.clone())).collect())
}

/// Whether the caller may set `key` to `value`, or remove it while it has that value.
pub fn check_permission(call: &Call, key: &str, value: &str) -> Result<()> {
    let require = |any: &[&str]| pools::require_for_new_vm(call, call.vmid(), any);
    match keys::find(key).and_then(|key| key.privilege) {
        _ if is_drive(key) && Drive::read(value).is_cdrom() => {
            if Drive::read(value).is_cloud_init() {
                require(&[keys::CLOUD_INIT])?;
            }
            require(&["VM.Config.CDROM"])?
        }
        Some(keys::CLOUD_INIT) => require(&[keys::CLOUD_INIT, "VM.Config.Network"])?,
        Some(privilege) => require(&[privilege])?,
        None if call.is_root() => {}
        None => die!("only root can set '{key}' config"),
    }
    if key == "startup" {
        call.require("/", &["Sys.Modify"])?;
    }
    if family(key) == "serial" && value.starts_with('/') && !call.is_root() {
        die!("only root can set '{key}' config for real devices");
    }
    hardware::check_access(call, key, value)?;
    mappings::check_access(call, key, value)?;
    check_bridge_access(call, key, value)
}

/// Whether the caller may add and remove the tags in which two lists differ (`assert_tag_permissions`).
pub fn check_tags(call: &Call, old: &str, new: &str) -> Result<()> {
    let [old, new] = [old, new].map(|list| BTreeSet::from_iter(property::split_list(list)));
    let restricted = old.symmetric_difference(&new).find(|tag| {
        let state = call.state();
        state.registered_tags.contains(**tag)
            || state.allowed_tags.as_ref().is_some_and(|allowed| !allowed.contains(**tag))
    });
    match restricted.filter(|_| call.require("/", &["Sys.Modify"]).is_err()) {
        Some(tag) => Err(ApiError::new(
            403,
            format!("Permission check failed (/, Sys.Modify for modifying tag '{tag}')"),
        )),
        None => Ok(()),
    }
}

/// Checks that the caller may use a NIC's bridge, which need not exist (`check_vnet_access`).
pub fn check_bridge_access(call: &Call, key: &str, value: &str) -> Result<()> {
    let nic = property::read(value, "model");
    let Some(bridge) = nic.get("bridge").filter(|_| family(key) == "net") else { return Ok(()) };
    let path = call.state().bridge_path(bridge);
    let trunks = nic.get("trunks").into_iter().flat_map(|list| list.split(';'));
    let mut paths = Vec::from_iter(
        nic.get("tag")
            .map(String::as_str)
            .into_iter()
            .chain(trunks)
            .map(|tag| format!("{path}/{tag}")),
    );
    paths.extend(paths.is_empty().then_some(path));
    paths.iter().try_for_each(|path| call.require(path, &["SDN.Use"]))
}

/// A value as it reads back. Drives are rewritten when their volumes are made.
pub fn normalize(key: &str, value: &str) -> String {
    match family(key) {
        "net" => print_nic(property::read(value, "model")),
        "cpuunits" => value.parse().map_or(10_000, |units: u32| units.min(10_000)).to_string(),
        "description" => value.trim_end().to_owned(),
        "vmgenid" if value == "1" => Uuid::new_v4().to_string(),
        "tags" => {
            let tags: BTreeSet<_> = property::split_list(value).map(str::to_lowercase).collect();
            Vec::from_iter(tags).join(";")
        }
        _ => value.to_owned(),
    }
}

/// Files the MAC under the model's name, and makes one up if there is none (`print_net`).
pub fn print_nic(mut nic: property::Properties) -> String {
    let [a, b, c, ..] = Uuid::new_v4().into_bytes();
    let mac = nic.remove("macaddr").unwrap_or_else(|| format!("BC:24:11:{a:02X}:{b:02X}:{c:02X}"));
    nic.entry("model".into()).and_modify(|model| *model = format!("{model}={mac}"));
    property::print(nic, "model")
}

/// Gives the config a random SMBIOS UUID, keeping the other SMBIOS fields.
pub fn renew_uuid(config: &mut Config) {
    let mut smbios = property::read(config.get("smbios1").map_or("", String::as_str), "");
    smbios.insert("uuid".into(), Uuid::new_v4().to_string());
    config.insert("smbios1".into(), property::print(smbios, ""));
}

/// Gives each NIC a random MAC address.
pub fn renew_macs(config: &mut Config) {
    for (_, value) in config.iter_mut().filter(|(key, _)| family(key) == "net") {
        let mut nic = property::read(value, "model");
        nic.remove("macaddr");
        *value = print_nic(nic);
    }
}
