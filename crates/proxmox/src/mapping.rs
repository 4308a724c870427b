//! Resource mappings: the names by which a token may pass a host's devices through.

use serde::Deserialize;

use crate::{Client, Error, NodeName, PropertyString, Route, client::Call};

/// Interchangeable PCI devices, on any number of nodes.
#[derive(Clone, Debug, Deserialize)]
pub struct PciMapping {
    pub id: String,
    /// A property string for each device.
    #[serde(default)]
    map: Vec<String>,
}

impl PciMapping {
    pub fn devices_on(&self, node: &NodeName) -> impl Iterator<Item = PropertyString> {
        let devices = self.map.iter().map(|device| PropertyString::parse(device, ""));
        devices.filter(|device| device.get("node") == Some(node.as_str()))
    }

    /// Whether a VM on `node` with the `hostpci` setting `device` takes one of these.
    pub fn provides(&self, node: &NodeName, device: &PropertyString) -> bool {
        // An address may leave out its domain, and its function to mean all of them.
        let whole = |address: &str| {
            format!("{}{address}", if address.matches(':').count() < 2 { "0000:" } else { "" })
                .to_lowercase()
        };
        let addresses = |list: Option<&str>| {
            Vec::from_iter(list.into_iter().flat_map(|list| list.split(';')).map(whole))
        };
        let taken = addresses(device.get("host"));
        let mut own = self.devices_on(node).flat_map(|device| addresses(device.get("path")));
        device.get("mapping") == Some(&self.id)
            || own.any(|own| {
                taken.iter().any(|taken| own.starts_with(taken) || taken.starts_with(&own))
            })
    }
}

impl Client {
    /// The PCI mappings that the caller may see.
    pub async fn pci_mappings(&self) -> Result<Vec<PciMapping>, Error> {
        self.send(Call::new(Route::PciMappings)).await
    }
}
