//! The host's devices that tie a VM to it (`check_local_resources` in `QemuMigrate/Helpers.pm`).

use std::collections::BTreeMap;

use crate::{
    api::mappings,
    error::{Result, die},
    model::{
        State, property,
        vm::{Config, family},
    },
};

pub struct Devices {
    /// The config keys of devices that are named by their address or path.
    pub raw: Vec<String>,
    /// The mapping of each mapped device, by config key.
    pub mapped: BTreeMap<String, String>,
}

impl Devices {
    pub fn of(config: &Config) -> Self {
        let mut devices = Self { raw: Vec::new(), mapped: BTreeMap::new() };
        for (key, value) in config {
            match family(key) {
                "serial" if value != "socket" => devices.raw.push(key.clone()),
                "hostpci" => match property::read(value, "host").remove("mapping") {
                    Some(mapping) => drop(devices.mapped.insert(key.clone(), mapping)),
                    None => devices.raw.push(key.clone()),
                },
                _ => {}
            }
        }
        devices
    }

    /// The config keys of the mapped devices that `node` has none for.
    pub fn missing_on(&self, state: &State, node: &str) -> Vec<&str> {
        let missing = self.mapped.iter().filter(|(_, id)| mappings::count(state, id, node) == 0);
        missing.map(|(key, _)| key.as_str()).collect()
    }

    /// Checks that the mapped devices let the VM go to `target` (`prepare` in `QemuMigrate.pm`).
    /// No simulated mapping is `live-migration-capable`.
    pub fn check_mapped(&self, state: &State, target: &str, is_live: bool) -> Result<()> {
        let missing = self.missing_on(state, target);
        if !missing.is_empty() {
            die!("can't migrate to '{target}': missing mapped devices {}", missing.join(", "));
        }
        let names = Vec::from_iter(self.mapped.iter().map(|(key, id)| format!("{key}:{id}")));
        if is_live && !names.is_empty() {
            let names = names.join(", ");
            die!("can't live migrate running VM which uses following mapped devices: {names}");
        }
        Ok(())
    }
}
