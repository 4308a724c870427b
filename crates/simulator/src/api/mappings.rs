//! PCI resource mappings (`PVE::API2::Cluster::Mapping::PCI`), and the devices that VMs take from them.

use http::Method;
use serde_json::{Value, json};

use super::{Call, Route};
use crate::{
    error::{Result, die},
    model::{
        State, property,
        vm::{Config, family},
    },
    schema::Kind::{Pattern, Required, Text},
};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/cluster/mapping/pci", list),
        Route::new(Method::POST, "/cluster/mapping/pci", create)
            .needs(|call| call.require("/mapping/pci", &["Mapping.Modify"]))
            .takes(&[("id", Required(&Pattern("(?i)[a-z][a-z0-9_-]+"))), ("map", Required(&Text))]),
    ]
}

async fn list(call: Call) -> Result {
    let mappings = call.state().pci_mappings.clone();
    let may_see = |id: &str| {
        call.require(
            &format!("/mapping/pci/{id}"),
            &["Mapping.Modify", "Mapping.Use", "Mapping.Audit"],
        )
        .is_ok()
    };
    Ok(mappings
        .iter()
        .filter(|(id, _)| may_see(id))
        .map(|(id, map)| json!({"id": id, "type": "pci", "map": map}))
        .collect())
}

/// Adds a mapping. The items of `map` arrive joined by null bytes.
async fn create(call: Call) -> Result {
    let (id, mappings) = (call.text("id"), &mut call.state().pci_mappings);
    if mappings.contains_key(id) {
        die!("create hardware mapping failed: pci ID '{id}' already defined");
    }
    mappings.insert(id.to_owned(), call.text("map").split('\0').map(String::from).collect());
    Ok(Value::Null)
}

/// Checks that the caller may use a PCI device (`check_hostpci_perm`).
pub fn check_access(call: &Call, key: &str, value: &str) -> Result<()> {
    if family(key) != "hostpci" || call.is_root() {
        return Ok(());
    }
    let device = property::read(value, "host");
    match device.get("mapping").filter(|_| !device.contains_key("host")) {
        Some(id) => call.require(&format!("/mapping/pci/{id}"), &["Mapping.Use"]),
        None => die!("only root can set '{key}' config for non-mapped devices"),
    }
}

fn devices(config: &Config) -> impl Iterator<Item = (&String, property::Properties)> {
    let devices = config.iter().filter(|(key, _)| family(key) == "hostpci");
    devices.map(|(key, value)| (key, property::read(value, "host")))
}

/// The number of devices that the mapping `id` has on `node`.
pub fn count(state: &State, id: &str, node: &str) -> usize {
    let is_here =
        |entry: &&String| property::read(entry, "path").get("node").is_some_and(|at| at == node);
    state.pci_mappings.get(id).into_iter().flatten().filter(is_here).count()
}

/// Whether a VM with `config` finds its devices as it starts on `node` (`choose_hostpci_devices`).
pub fn check_free(state: &State, node: &str, config: &Config) -> Result<()> {
    let running = state.vms.values().filter(|vm| vm.node == node && vm.is_running());
    let whole = running
        .flat_map(|vm| devices(&vm.config))
        .filter(|(_, device)| !device.contains_key("mdev"));
    let mut taken: Vec<_> = whole.filter_map(|(_, mut device)| device.remove("mapping")).collect();
    for (key, device) in devices(config) {
        if device.get("pcie").is_some_and(|on| on == "1")
            && !config.get("machine").is_some_and(|machine| machine.contains("q35"))
        {
            die!("q35 machine model is not enabled");
        }
        let Some(id) = device.get("mapping") else { continue };
        let present = count(state, id, node);
        if present == 0 {
            die!("PCI device mapping not found for '{id}'");
        }
        if taken.iter().filter(|other| *other == id).count() >= present {
            die!("could not find a free device for '{key}'");
        }
        taken.extend((!device.contains_key("mdev")).then(|| id.clone()));
    }
    Ok(())
}
